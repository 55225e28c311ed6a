"""Choosing each product's width from its measured error."""

from __future__ import annotations

import contextlib
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tabane import nn, parallel
from tabane.adaptive.policy import Policy, from_all_ranks
from tabane.adaptive.sites import Widths
from tabane.adaptive.widths import float8
from tabane.adaptive.widths.measurement import LADDER, LEAST_GAIN, ROLES, Figures, measured
from tabane.adaptive.widths.narrowing import Narrower
from tabane.adaptive.widths.probe import Probe
from tabane.data.arguments import at_least
from tabane.ir.types import bfloat16, float32
from tabane.tensors.interception import intercepting
from tabane.tensors.modes import changed, no_grad
from tabane.tensors.variables import Variable

_FIRST_GAP = 25  # steps between probes, at first and after a product has been widened
_NARROWING = 0.7  # of the tolerance. The gap keeps a width from flickering.
_LENIENCE = (1, 1, 3)  # by role. A weight gradient's error stays in its layer, and the others' add up over the layers.
_BFLOAT16_ERROR = 2.0**-9  # the root mean square of its relative rounding is below this
_NO_PEAKS = np.zeros((1, 3), np.float32)
_MESSAGES = "gradients between ranks"


class AutoPrecision(Policy):
    """Runs each layer's forward product, input gradient and weight gradient in the fastest width that is exact enough.

    Now and then a step runs at full width, as a probe. Each product is then computed again on that step's tensors, in
    every width that the device has and would be faster in, and its error is set against the noise of the gradient.

    Args:
        tolerance: the largest error of one product, as a share of the gradient's noise. A weight gradient may have
            three times as much.
        every: the most steps from one probe to the next.

    Attributes:
        widths: for each weight that has been probed, the names of its three products' widths.
    """

    name = "widths"

    def __init__(self, model: nn.Module, *, tolerance: float = 0.1, every: int = 400) -> None:
        super().__init__()
        if not 0 < tolerance < math.inf:
            raise ValueError(f"tolerance must be positive and finite, got {tolerance!r}.")
        self.model, self.tolerance, self.every = model, tolerance, at_least(1, "every", every)
        self.widths: dict[str, tuple[str, ...]] = {}
        self._names: dict[Variable, str] = {p: name for name, p in model.named_parameters()}
        self._applied: dict[str, Widths] = {}
        self._narrower = Narrower(self._names, self._applied)
        self._probe: Probe | None = None
        self._next_probe, self._gap, self._narrows_messages = 0, min(_FIRST_GAP, every), False

    @property
    def settings(self) -> dict[str, Any]:
        return {"tolerance": self.tolerance, "every": self.every}

    def trial(self) -> contextlib.AbstractContextManager[object]:
        return self._during_step(may_probe=False)

    @contextlib.contextmanager
    def _during_step(self, may_probe: bool = True) -> Iterator[None]:
        self._probe = Probe(self._names) if may_probe and self.steps_done >= self._next_probe else None
        self._narrower.begin_step()
        if sharing := parallel.sharing_of(self.model):
            if sharing.layout.pp > 1:
                raise ValueError(f"automatic widths cannot probe the stages of {sharing.layout}; use bfloat16 there.")
            sharing.travelling_dtype = bfloat16 if self._narrows_messages else None
        try:
            with changed(precision=float32), intercepting(self._probe or self._narrower):
                yield
        finally:
            if sharing:
                sharing.travelling_dtype = None

    def _after_step(self) -> None:
        self._narrower.end_step()
        probe, self._probe = self._probe, None
        if probe:
            self._choose(self._figures(probe))

    @no_grad()
    def _figures(self, probe: Probe) -> dict[str, Figures]:
        """By layer, summed over the ranks."""
        own: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for sample in probe.samples():
            figures, peaks = measured(sample)
            own[sample.layer].update(figures)
            history = self._narrower.histories.get(sample.layer, _NO_PEAKS)
            self._narrower.histories[sample.layer] = float8.pushed(history, peaks)
        totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for each in from_all_ranks(self.model, own, "the errors of the widths"):
            for layer, figures in each.items():
                totals[layer].update(figures)
        return dict(totals)  # type: ignore[arg-type]

    def _choose(self, layers: Mapping[str, Figures]) -> None:
        sharing = parallel.sharing_of(self.model)
        # Each rank has measured its own batch's noise, and their mean has less.
        signals = [x["2 size"] / x["2 noise"] - 1 for x in layers.values() if x.get("2 noise", 0) != 0]
        signal = statistics.median([x for x in signals if math.isfinite(x)] or [0])
        strength = math.sqrt(1 + max(signal, 0) * (sharing.mesh.sizes["dp"] if sharing else 1))  # over the noise
        has_widened = False
        for layer, figures in layers.items():
            chosen = list(self.widths.get(layer, ["float32"] * 3))
            for role, present in enumerate(chosen):
                # A step without gradients tells nothing, and nor do the zeros behind a layer that starts at zero.
                if signals and f"{role} time float32" in figures and figures.get(f"{role} size") != 0:
                    chosen[role], is_forced = self._width_for(layer, role, present, figures, strength)
                    has_widened |= is_forced
            self._set(layer, tuple(chosen))
        if sharing and sharing.crosses_nodes:
            self._choose_messages(_BFLOAT16_ERROR * strength)
        self._gap = min(_FIRST_GAP if has_widened else self._gap, self.every)
        self._next_probe, self._gap = self.steps_done - 1 + self._gap, 2 * self._gap

    def _width_for(self, layer: str, role: int, present: str, figures: Figures, strength: float) -> tuple[str, bool]:
        """With whether the present one had grown too inexact."""
        times, size = {name: figures[f"{role} time {name}"] for name in LADDER}, figures.get(f"{role} size", math.nan)
        errors = {"float32": 0.0} | {
            name: strength * math.sqrt(error / size)
            for name in LADDER
            if (error := figures.get(f"{role} error {name}")) is not None
            and times[name] * LEAST_GAIN <= times["float32"]
        }
        limit = self.tolerance * _LENIENCE[role]
        fit = [name for name, x in errors.items() if x <= limit * (1 if name == present else _NARROWING)]
        best = min(fit, key=times.__getitem__)
        is_forced = present in errors and present not in fit
        if best != present:
            if is_forced:
                reason = f"the error of {present} is {errors[present]:.3g} of the gradient's noise"
            elif best == "float32":
                reason = f"{present} is not faster at these sizes"
            else:
                gain = times["float32"] / times[best]
                reason = (
                    f"its error is {errors[best]:.3g} of the gradient's noise, and it should be {gain:.1f}× as fast"
                )
            self._decide(f"{layer}, {ROLES[role]}", f"from {present} to {best}", reason)
        return best, is_forced

    def _choose_messages(self, error: float) -> None:
        narrows = error <= self.tolerance * (1 if self._narrows_messages else _NARROWING)
        if narrows != self._narrows_messages:
            self._narrows_messages = narrows
            reason = f"the error of bfloat16 is {error:.3g} of the gradient's noise"
            self._decide(_MESSAGES, "to bfloat16" if narrows else "to float32", reason)

    def _set(self, layer: str, names: tuple[str, ...]) -> None:
        self.widths[layer], self._applied[layer] = names, Widths(*(LADDER[name] for name in names))

    def state_dict(self) -> dict[str, Any]:
        histories = self._narrower.histories
        return super().state_dict() | {
            "layers": [
                [layer, list(names), histories.get(layer, _NO_PEAKS).tolist()] for layer, names in self.widths.items()
            ],
            "next_probe": self._next_probe,
            "gap": self._gap,
            "narrows_messages": self._narrows_messages,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        for table in (self.widths, self._applied, self._narrower.histories):
            table.clear()
        for layer, names, history in state["layers"]:
            self._set(layer, tuple(names))
            self._narrower.histories[layer] = np.array(history, np.float32)
        self._next_probe, self._gap, self._narrows_messages = (
            state["next_probe"],
            state["gap"],
            state["narrows_messages"],
        )
