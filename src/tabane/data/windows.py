"""Batches for predicting the next token: inputs of shape (batch, length), and the same shifted by one as targets."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tabane.ir.types import Array

PADDING = -100  # the target that cross_entropy ignores
Batch = tuple[Array, Array]


def windows_at(tokens: Array, starts: Array, length: int) -> Batch:
    """Where a window runs past the last target, its inputs are 0 and its targets `PADDING`."""
    positions = starts[:, None] + np.arange(length + 1)
    windows = tokens.take(positions, mode="clip").astype(np.int64)
    has_target = positions[:, 1:] < len(tokens)
    return np.where(has_target, windows[:, :-1], 0), np.where(has_target, windows[:, 1:], PADDING)


def padded(examples: Sequence[Batch]) -> Batch:
    """A `collate_fn` for inputs and targets of many lengths. It pads them at the end, with 0 and `PADDING`."""
    shape = len(examples), max(len(inputs) for inputs, _ in examples)
    batch = np.zeros(shape, np.int64), np.full(shape, PADDING, np.int64)
    for row, example in enumerate(examples):
        for array, tokens in zip(batch, example):
            array[row, : len(tokens)] = tokens
    return batch
