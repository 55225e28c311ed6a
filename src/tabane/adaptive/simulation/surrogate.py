"""A stand-in for a simulator, which learns from its calls and answers those that it is sure of."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tabane.adaptive.simulation.calibrated import Calibrated, check_share
from tabane.adaptive.simulation.emulator import Emulator, learn_emulator, relative_error
from tabane.ir.types import Array

_HELD_OUT_SHARE = 0.25  # of the calls, until there are enough of those
_ALARM = math.log(1e4)  # audits must make a high failure rate this much likelier than the promised one


class Surrogate(Calibrated):
    """Call it as you would the simulator.

    Args:
        simulator: a deterministic function from real arrays or numbers, of fixed shapes, to one float array.
        tolerance: the largest ‖answer − output‖ / ‖output‖ of a good answer.
        reliability: the share of its answers that are good, for inputs drawn like the earlier ones.
        audit: the share of calls that go to the simulator however sure it is, to check on it.
        capacity: how many of the latest simulated calls are kept to learn from.
        seed: for training and for picking audits. No other random stream is used.

    Attributes:
        answered: how many calls it has answered itself, of `steps_done`.
    """

    name = "surrogate"

    def __init__(
        self,
        simulator: Callable[..., Any],
        tolerance: float = 0.02,
        reliability: float = 0.99,
        *,
        audit: float = 0.02,
        capacity: int = 8192,
        seed: int = 0,
    ) -> None:
        super().__init__(reliability, seed)
        check_share("tolerance", tolerance)
        check_share("audit", audit)
        if capacity < 2:
            raise ValueError(f"capacity is a number of calls to learn from, and should be thousands; got {capacity}.")
        self.simulator, self.tolerance, self.audit, self.answered = simulator, tolerance, audit, 0
        self._training: deque[Array] = deque(maxlen=capacity)  # each call's inputs and output in one row
        self._held_out: deque[Array] = deque(maxlen=4 * self._fewest_held_out)
        self._shapes: list[tuple[int, ...]] = []  # of the output and then the inputs
        self._dtype = ""
        self._forget()

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"tolerance": self.tolerance}

    def _forget(self) -> None:
        self._training.clear()
        self._held_out.clear()
        self._emulator: Emulator | None = None
        self._due, self._suspicion = 1, 0.0  # the examples still to come before training; the evidence of the audits

    def __call__(self, *inputs: Any) -> Any:
        arrays = [np.asarray(each) for each in inputs]
        if not arrays or any(each.dtype.kind not in "biuf" for each in arrays):
            got = ", ".join(str(each.dtype) for each in arrays) or "nothing"
            raise TypeError(f"a surrogate takes real arrays or numbers, got {got}; bind the rest with `partial`.")
        x, shapes = np.concatenate(arrays, axis=None, dtype=float), [each.shape for each in arrays]
        self.steps_done += 1
        if (self._shapes and shapes != self._shapes[1:]) or not np.isfinite(x).all():
            self._decide("call", "simulated", "its inputs are not finite, or differ in shape from the first call's")
            return self.simulator(*inputs)
        # Drawn whatever the input, so that the held-out calls are a fair sample.
        held_out = self._rng.random() < self._share_to_hold_out()
        guess, reason = self._guess(x)
        if guess is not None and not held_out and not self._suspicion:
            self.answered += 1
            self._decide("call", "answered", reason)
            return guess.astype(self._dtype).reshape(self._shapes[0])[()]
        output = self.simulator(*inputs)
        y = self._flattened(output, shapes)
        if guess is None:
            self._decide("call", "simulated", reason)
        else:
            self._audit(relative_error(guess, y))
        self._remember(x, y, held_out)
        return output

    def _share_to_hold_out(self) -> float:
        filling = len(self._held_out) != self._held_out.maxlen
        return max(self.audit, _HELD_OUT_SHARE) if filling else self.audit

    def _guess(self, x: Array) -> tuple[Array | None, str]:
        """The answer if it is sure of one, and why it is or is not."""
        if self._emulator is None or self._emulator.threshold < 0:
            return None, "it has not yet proved reliable"
        if not self._emulator.familiar(x):
            return None, "the inputs are unlike those that it learned from"
        guess, spread = self._emulator.predict(x)
        reason = f"its ensemble disagrees by {spread:.2%}, and the limit is {self._emulator.threshold:.2%}"
        return guess if spread <= self._emulator.threshold else None, reason

    def _flattened(self, output: Any, shapes: list[tuple[int, ...]]) -> Array:
        """An output of another shape than the first becomes NaN, which no answer matches."""
        y = None if isinstance(output, tuple | list) else np.asarray(output)
        if y is None or y.dtype.kind != "f":
            got = type(output).__name__ if y is None else y.dtype
            raise TypeError(f"a surrogate's simulator must return one float array, got {got}; join or convert it.")
        if not self._shapes:
            self._shapes, self._dtype = [y.shape, *shapes], y.dtype.name
        return y.astype(float).ravel() if y.shape == self._shapes[0] else np.full(math.prod(self._shapes[0]), np.nan)

    def _audit(self, error: float) -> None:
        """Page's cumulative sum. While it is above 0, every call is audited, so a real fault is confirmed at once."""
        self._decide("call", "audited", f"its answers are spot-checked; this one was off by {error:.2%}")
        promised = 1 - self.reliability
        feared = min(20 * promised, (1 + promised) / 2)
        odds = (1 - feared) / (1 - promised) if error <= self.tolerance else feared / promised
        self._suspicion = max(0, self._suspicion + math.log(odds))
        if self._suspicion > _ALARM:
            self._forget()
            self._decide("model", "discarded", "too many audits failed, so the simulator or its inputs have changed")

    def _remember(self, x: Array, y: Array, held_out: bool) -> None:
        if held_out:
            self._held_out.append(np.append(x, y))
        elif 0 < np.linalg.norm(y) < math.inf:
            self._training.append(np.append(x, y))
            self._due -= 1
        if self._due <= 0 and len(self._held_out) >= self._fewest_held_out:
            self.learn()

    def learn(self) -> None:
        """Trains and calibrates afresh. This happens by itself each time that the examples have doubled."""
        if not self._training or len(self._held_out) < self._fewest_held_out:
            raise RuntimeError(
                f"a surrogate needs examples and {self._fewest_held_out} held-out calls, and has {len(self._training)} "
                f"and {len(self._held_out)}; call it more often first, or lower its reliability."
            )
        cut = [-math.prod(self._shapes[0])]
        inputs, outputs = np.hsplit(np.array(self._training), cut)
        emulator = learn_emulator(inputs, outputs, self.tolerance, self._rng)
        inputs, outputs = np.hsplit(np.array(self._held_out), cut)
        self._emulator, answered = emulator.calibrated(inputs, outputs, self.tolerance, self.reliability)
        self._due = len(self._training)
        reason = f"it has {self._due} examples; it can now answer {answered} of {len(inputs)} held-out calls"
        self._decide("model", "trained", reason)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "calls": [np.array(self._training), np.array(self._held_out)],
            "emulator": self._emulator,
            "progress": [self.answered, self._due, self._suspicion, list(self._shapes), self._dtype],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._forget()
        for calls, saved in zip([self._training, self._held_out], state["calls"]):
            calls.extend(np.array(saved))
        self._emulator = state["emulator"] and Emulator.restored(state["emulator"])
        self.answered, self._due, self._suspicion, self._shapes, self._dtype = state["progress"]
