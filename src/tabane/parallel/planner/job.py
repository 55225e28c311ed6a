"""What is to be trained, and the rules that a layout must keep for it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tabane.parallel import schedules
from tabane.parallel.layout import Layout
from tabane.parallel.planner.architecture import Architecture


@dataclass(frozen=True)
class Job:
    model: Architecture
    batch: int  # sequences in each step, over all data ranks; the planner never changes it
    sequence: int
    ranks: int

    def __post_init__(self) -> None:
        for name in ("batch", "sequence", "ranks"):
            if getattr(self, name) < 1:
                raise ValueError(f"a job's {name} must be 1 or more, got {getattr(self, name)}.")
        if self.sequence > self.model.context:
            raise ValueError(
                f"the sequence must fit the model's positions, and {self.sequence} > {self.model.context}; shorten it."
            )

    def layout_faults(self, layout: Layout) -> Iterator[str]:
        """The arithmetic that fails, whatever the micro-batch."""
        model, tp, cp = self.model, layout.tp, layout.cp
        rules = [
            ("the heads", model.heads, "tp", tp),
            ("the key and value heads", model.kv_heads if model.kv_heads < model.heads else 0, "tp", tp),
            ("the width", model.width, "tp", tp),
            ("the MLP's width", model.hidden, "tp", tp),
            ("the layers", model.layers, "pp × virtual stages", layout.pp * layout.virtual),
            ("the experts", model.experts, "ep", layout.ep),
            ("the sequence", self.sequence, "2 × cp, for balanced causal chunks", 2 * cp if cp > 1 else 1),
            ("the sequence", self.sequence, "cp × tp, for sequence parallelism", cp * tp if layout.sp else 1),
            ("the global batch", self.batch, "dp", layout.dp),
        ]
        for what, whole, by, part in rules:
            if whole % part:
                yield f"{what} must divide by {by}, and {whole} % {part} = {whole % part}."
        if layout.ep > 1 and not model.experts:
            yield f"ep={layout.ep} needs a mixture of experts, and this model is dense."

    def batch_fault(self, layout: Layout, micro_batch: int) -> str | None:
        accumulation, left = divmod(self.batch, micro_batch * layout.dp)
        if left:
            return (
                f"the global batch must equal micro-batch × accumulation × dp, and {self.batch} is not a multiple of "
                f"micro-batch × dp = {micro_batch} × {layout.dp} = {micro_batch * layout.dp}."
            )
        if layout.schedule == "chimera" and accumulation % layout.pp:
            return f"chimera is priced in whole rounds of pp micro-batches, and {accumulation} % {layout.pp} ≠ 0."
        try:
            schedules.check(layout.schedule, layout.pp, layout.virtual, accumulation)
        except ValueError as error:
            return str(error)
        return None
