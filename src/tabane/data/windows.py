"""Batches for predicting the next token: inputs of shape (batch, length), and the same shifted by one as targets."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tabane.ir.types import Array

PADDING = -100  # the target that cross_entropy ignores
Batch = tuple[Array, Array]


def random_windows(tokens: Array, batch: int, length: int, rng: np.random.Generator) -> Batch:
    if len(tokens) <= length:
        raise ValueError(f"a window of {length} and its targets need {length + 1} tokens, got {len(tokens)}.")
    positions = rng.integers(len(tokens) - length, size=(batch, 1)) + np.arange(length)
    return tokens[positions].astype(np.int64), tokens[positions + 1].astype(np.int64)


def all_windows(tokens: Array, batch: int, length: int) -> Iterator[Batch]:
    """Every token after the first is a target exactly once. The last batch is padded to the others' shape."""
    size = batch * length
    for start in range(0, len(tokens) - 1, size):
        part = tokens[start : start + size + 1].astype(np.int64)
        missing = (0, size + 1 - len(part))
        inputs, targets = np.pad(part[:-1], missing), np.pad(part[1:], missing, constant_values=PADDING)
        yield inputs.reshape(batch, length), targets.reshape(batch, length)
