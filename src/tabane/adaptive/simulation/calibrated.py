"""What the stopping rule and the surrogate share: a reliability that held-out cases must prove, a log, and state."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tabane.adaptive.policy import Policy
from tabane.tensors.serialization import FormatError

_RISK = 0.05  # that held-out cases prove a reliability which does not hold
_DECISIONS_KEPT = 1000
_FORMAT = 1


def check_share(name: str, value: float) -> None:
    if not 0 < value < 1:
        raise ValueError(f"{name} must lie between 0 and 1, as 0.01 does for 1%; got {value!r}.")


def failures_allowed(cases: int, reliability: float) -> int:
    """The most that still prove the reliability, by the exact binomial test; -1 if the cases are too few."""
    count = np.arange(1, cases + 1)
    ratios = np.log((cases - count + 1) / count * (1 - reliability) / reliability)
    chances = np.exp(cases * math.log(reliability) + np.append(0, np.cumsum(ratios)))
    return int(np.sum(np.cumsum(chances) <= _RISK)) - 1


class Calibrated(Policy):
    """A step is one solve or one call, and there may be millions, so `decisions` keeps only the last 1,000."""

    def __init__(self, reliability: float, seed: int) -> None:
        super().__init__()
        check_share("reliability", reliability)
        self.reliability = reliability
        self._fewest_held_out = math.ceil(math.log(_RISK) / math.log(reliability))
        self._rng = np.random.default_rng(seed)

    @property
    def settings(self) -> dict[str, Any]:
        return {"reliability": self.reliability}

    def _decide(self, subject: str, action: str, reason: str) -> None:
        super()._decide(subject, action, reason)
        del self.decisions[:-_DECISIONS_KEPT]

    def state_dict(self) -> dict[str, Any]:
        own = {"format": _FORMAT, "settings": self.settings, "rng": self._rng.bit_generator.state}
        return super().state_dict() | own

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("policy") == self.name:  # the base class refuses any other
            if (found := state.get("format")) != _FORMAT:
                raise FormatError(f"this {self.name} has format {found}, and this Tabane reads only {_FORMAT}.")
            if (saved := state["settings"]) != self.settings:
                raise ValueError(f"this {self.name} was calibrated for {saved}, not {self.settings}; pass the former.")
        super().load_state_dict(state)
        self._rng.bit_generator.state = state["rng"]
