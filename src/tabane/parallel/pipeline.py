"""The one executor of pipeline schedules."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tabane.distributed import Work
from tabane.ir import Program
from tabane.ir.errors import GradientError
from tabane.ir.types import Type, widened
from tabane.parallel.schedules import Action, schedule, stage_ranks
from tabane.parallel.sharing import Sharing
from tabane.parallel.stages import Backward, Stage, backward_of_stage, stages_of
from tabane.parallel.tracing import call_behind
from tabane.runtime.buffers import Buffer
from tabane.tensors import functions as ops
from tabane.tensors.core import Tensor
from tabane.tensors.graph import Value, new_value
from tabane.tensors.kinds import kind_of
from tabane.tensors.modes import current_modes
from tabane.tensors.operations import operation
from tabane.tensors.recording import record, wrap
from tabane.tensors.trees import leaves, tree_map

_TAGS = 32_768  # as many as MPI promises


def loss_of(result: Any) -> Tensor:
    loss = result.get("loss") if isinstance(result, Mapping) else result
    if not isinstance(loss, Tensor) or loss.shape or loss.batch_size is not None:
        raise TypeError(f'a loss function returns a scalar Tensor, or a dict with one as "loss"; got {result!r:.80}.')
    return loss


class _MicroBatch:
    """One stage's part in one micro-batch. Values never change, so its operands are the stashed weights."""

    def __init__(self, sharing: Sharing, result: Any, number: int) -> None:
        call = call_behind(result)
        self.result, self.device = result, call.operation.device
        self.stage: Stage = stages_of(sharing, call)[number]
        self.operands = [call.operands[at] for at in self.stage.operands]
        self.leaves = [x.owner and x.owner() for x in self.operands]
        if any(x.data is None and x.call is None for x in self.operands):
            raise ValueError("this function needs a weight on another stage than the model's first call did.")
        self.kept: list[Value] = []
        self.backward: Backward

    def run(self, program: Program, operands: Sequence[Value]) -> list[Value]:
        if not program.outputs:
            return []
        kinds = tuple(kind_of(*x.type, self.device) for x in program.outputs)
        return record(
            operation(program, tuple(x.kind for x in operands), kinds, False, False), list(operands), current_modes()
        )


class Pipeline:
    """Runs `count` micro-batches, each of which `recorded(number)` gives as a lazy result."""

    def __init__(self, sharing: Sharing, recorded: Callable[[int], Any], count: int, trains: bool) -> None:
        layout, self._group = sharing.layout, sharing.mesh.group("pp")
        self._sharing, self._recorded, self._count, self._trains = sharing, recorded, count, trains
        self._last = layout.pp * layout.virtual - 1
        if trains:
            actions: Sequence[Sequence[Action]] = schedule(layout.schedule, layout.pp, count, layout.virtual)
        else:
            ranks = stage_ranks(layout.schedule, layout.pp, layout.virtual)
            forward = [Action("forward", stage, i) for i in range(count) for stage in range(len(ranks))]
            actions = [[x for x in forward if ranks[x.stage][0] == rank] for rank in range(layout.pp)]
        self._actions = actions[self._group.rank]
        self._rank_of = {(x.stage, x.micro_batch): rank for rank, own in enumerate(actions) for x in own}
        self._active: dict[tuple[int, int], _MicroBatch] = {}
        self._results: dict[int, Any] = {}
        self._sends: list[Work[Any]] = []

    def run(self, shares: Sequence[float] = (), update: Callable[[], object] | None = None) -> list[Any]:
        for kind, stage, number in self._actions:
            if kind == "forward":
                self._forward(stage, number)
            if kind in ("backward", "input"):
                self._to_inputs(stage, number, shares[number], is_whole=kind == "backward")
            if kind == "weight":
                self._to_weights(stage, number)
                self._sharing.settle()
            if kind == "update":
                assert update
                self._sharing.reduce({})
                update()
        for work in self._sends:
            work.wait()
        return list(map(self._shared_result, range(self._count)))

    def _tag(self, stage: int, number: int, backward: bool) -> int:
        return (2 * (number * (self._last + 1) + stage) + backward) % _TAGS

    def _send(self, values: Sequence[Value], stage: int, number: int, backward: bool) -> None:
        for work in [work for work in self._sends if work.is_done]:  # each holds its array
            work.wait()
            self._sends.remove(work)
        for x in values:
            array = x.data.export(x.kind.type)
            self._sends.append(
                self._group.send(array, self._rank_of[stage, number], self._tag(stage, number, backward))
            )

    def _receive(self, types: Sequence[Type], stage: int, number: int, backward: bool) -> list[Value]:
        tag, device = self._tag(stage, number, backward), self._active[stage, number].device
        works = [self._group.receive(*x, self._rank_of[stage + (1 if backward else -1), number], tag) for x in types]
        return [new_value(kind_of(*x, device), Buffer.holding(work.wait(), x)) for x, work in zip(types, works)]

    def _forward(self, stage: int, number: int) -> None:
        part = self._active[stage, number] = _MicroBatch(self._sharing, self._recorded(number), stage)
        if self._trains and not loss_of(part.result).requires_grad:
            raise GradientError("backward found nothing to differentiate: all is frozen, detached or under no_grad().")
        program, leaving = part.stage.forward, len(part.stage.leaving)
        inputs = part.operands + self._receive(
            [x.type for x in program.inputs[len(part.operands) :]], stage, number, False
        )
        outputs = part.run(program, inputs)
        self._sharing.settle(list(map(wrap, outputs)))
        part.kept = inputs + outputs
        if stage < self._last:
            self._send(outputs[:leaving], stage + 1, number, False)
        else:
            self._results[number] = outputs[:leaving]

    def _to_inputs(self, stage: int, number: int, share: float, is_whole: bool) -> None:
        part = self._active[stage, number]
        seeded, types = part.stage.leaving, [x.type for x in part.stage.forward.outputs]
        if stage < self._last:
            seeds = self._receive([x for x, flows in zip(types, seeded) if flows], stage, number, True)
        else:
            loss, tensors = loss_of(part.result), [x for x in leaves(part.result) if isinstance(x, Tensor)]
            at = next(i for i, x in enumerate(tensors) if x is loss)
            seeded, seeds = (
                tuple(i == at for i in range(len(seeded))),
                [ops.tensor(share, loss.dtype, part.device)._value],
            )
        part.backward = backward_of_stage(part.stage, seeded)
        found, count = part.run(part.backward.to_inputs, part.kept + seeds), sum(part.stage.arriving)
        going_back, part.kept = found[:count], found[count:]
        del found
        if is_whole:
            self._to_weights(stage, number)
        self._sharing.settle(list(map(wrap, going_back + part.kept)))
        self._send(going_back, stage - 1, number, True)

    def _to_weights(self, stage: int, number: int) -> None:
        part = self._active.pop((stage, number))
        found, part.kept = part.run(part.backward.to_weights, part.kept), []
        gradients = {
            part.leaves[at]: wrap(x).astype(widened(x.kind.dtype)) for at, x in zip(part.backward.reached, found)
        }
        self._sharing.accumulate(gradients)
        if gradients:
            raise ValueError("a pipeline gives gradients only to the model's own Parameters, and the loss has others.")

    def _shared_result(self, number: int) -> Any:
        """The last stage's, on every rank."""
        own, root = iter(self._results.get(number, ())), self._rank_of[self._last, number]

        def shared(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            kind = x._value.kind.but(tracked=False)
            array = wrap(next(own)).numpy() if root == self._group.rank else np.empty(*kind.type)
            return wrap(
                new_value(kind, Buffer.holding(self._group.broadcast(array, root, name="the loss").wait(), kind.type))
            )

        return tree_map(shared, self._recorded(number))
