"""The frequencies of rotary position embeddings, and their fields in config.json."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from tabane.ir.types import Array
from tabane.models.model import HubFields
from tabane.nn import functional as F

_LLAMA3_NAMES = {
    "low_turns": "low_freq_factor",
    "high_turns": "high_freq_factor",
    "original_context": "original_max_position_embeddings",
}


@dataclass(frozen=True)
class Rope:
    """`scaling` stretches a model to a longer context. "linear" divides every frequency by `factor`.

    "llama3" divides those that make fewer than `low_turns` turns over the `original_context`, keeps those that make
    more than `high_turns`, and blends between.
    """

    base: float = 10_000.0
    scaling: Literal["default", "linear", "llama3"] = "default"
    factor: float = 1.0
    low_turns: float = 1.0
    high_turns: float = 4.0
    original_context: int = 8192

    def __post_init__(self) -> None:
        if self.scaling not in ("default", "linear", "llama3") or (self.scaling == "default" and self.factor != 1):
            raise ValueError(f"Rope's scaling is 'default', or with a factor 'linear' or 'llama3'; got {self}.")
        if not (min(self.base, self.factor, self.original_context) > 0 and self.low_turns < self.high_turns):
            raise ValueError(f"Rope needs positive numbers, and low_turns below high_turns; got {self}.")

    def frequencies(self, head_width: int) -> Array:
        plain: Array = F.rotary_frequencies(head_width, self.base)
        if self.scaling != "llama3":
            return plain / self.factor
        turns = plain * (self.original_context / math.tau)
        kept = np.clip((turns - self.low_turns) / (self.high_turns - self.low_turns), 0, 1)
        blended: Array = plain * (kept + (1 - kept) / self.factor)
        return blended

    @classmethod
    def from_hub_config(cls, fields: HubFields, base: float, context: int) -> Self:
        """transformers 4 writes `rope_theta` and `rope_scaling`, and transformers 5 both in `rope_parameters`."""
        is_old = fields.take("rope_scaling", None) or "rope_parameters" not in fields
        section = fields.section("rope_scaling" if is_old else "rope_parameters")
        for each in (fields, section):
            each.require("partial_rotary_factor", 1.0, None)
            base = each.take("rope_theta", base)
        scaling = section.require("rope_type" if "rope_type" in section else "type", "default", "linear", "llama3")
        section.require("type", scaling)
        if scaling == "default":
            return cls(base)
        factor = section.take("factor", kind=float)
        if scaling == "linear":
            return cls(base, scaling, factor)
        low, high, original = _LLAMA3_NAMES.values()
        turns = section.take(low, kind=float), section.take(high, kind=float)
        return cls(base, scaling, factor, *turns, section.take(original, context))

    def hub_config(self) -> dict[str, Any]:
        """The older spelling, which both versions read. transformers 4 would pass over the newer one."""
        scaling: dict[str, Any] = {"rope_type": self.scaling, "factor": self.factor}
        if self.scaling == "llama3":
            scaling |= {theirs: getattr(self, ours) for ours, theirs in _LLAMA3_NAMES.items()}
        return {"rope_theta": self.base, "rope_scaling": None if self.scaling == "default" else scaling}
