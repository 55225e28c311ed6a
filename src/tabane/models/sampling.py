"""Choosing the next token from its logits."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tabane.ir.types import Array

_NEVER = -1e4  # a log-probability that no draw reaches


@dataclass(frozen=True)
class Sampler:
    temperature: float
    top_k: int | None
    top_p: float

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"generate needs a finite temperature of 0 or more, got {self.temperature}.")
        if self.top_k is not None and not (isinstance(self.top_k, int | np.integer) and self.top_k >= 1):
            raise ValueError(f"generate needs a top_k that is a whole number, 1 or more, got {self.top_k}.")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"generate needs a top_p above 0 and at most 1, got {self.top_p}.")

    def choose(self, logits: Array, rng: np.random.Generator) -> int:
        if self.temperature == 0:
            return int(logits.argmax())
        tokens = np.arange(len(logits))
        if self.top_k is not None and self.top_k < len(logits):
            tokens = np.sort(np.argpartition(logits, -self.top_k)[-self.top_k :])
        gaps = logits[tokens].astype(np.float64) - logits.max()
        weights = np.exp(np.maximum(gaps, _NEVER * self.temperature) / self.temperature)  # cannot overflow
        if self.top_p < 1:
            kept = _nucleus(weights / weights.sum(), self.top_p)
            tokens, weights = tokens[kept], weights[kept]
        totals = weights.cumsum()
        return int(tokens[totals.searchsorted(rng.random() * totals[-1], side="right")])


def _nucleus(probabilities: Array, share: float) -> Array:
    """The fewest places whose probabilities add up to `share` or more."""
    # Those below this bound hold less than the rest together, so they need no sorting.
    candidates = np.flatnonzero(probabilities >= (1 - share) / (2 * len(probabilities)))
    order = candidates[np.argsort(-probabilities[candidates], kind="stable")]
    return order[: probabilities[order].cumsum().searchsorted(share) + 1]
