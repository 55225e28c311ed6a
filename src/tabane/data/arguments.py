"""Checks that the datasets and the loader share."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from tabane.ir.types import Array


def at_least(least: int, name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be {least} or more, got {value}.")
    return operator.index(value)


def checked_indices(indices: Any, count: int) -> Array:
    """Indices into `count` examples, with the negative ones counted from the end."""
    given = np.asarray(indices)
    if given.ndim != 1 or given.dtype.kind not in "iu":
        raise TypeError(f"examples are chosen by integers, got {indices!r:.60}.")
    if (outside := (given < -count) | (given >= count)).any():
        raise IndexError(f"there is no example {given[outside][0]} among {count}.")
    checked: Array = given.astype(np.int64) % count
    return checked
