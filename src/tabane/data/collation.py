"""From a list of examples to a batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tabane.tensors.core import Tensor


def default_collate(examples: Sequence[Any]) -> Any:
    """Tuples give a tuple and dicts a dict, with a column for each field.

    A column of numbers, or of arrays of one shape, is an array. Any other is a plain list: arrays of several shapes,
    strings, lists, and tuples, which may be trees.
    """
    first = examples[0]
    if not isinstance(first, tuple):
        return _column(examples)
    if not all(isinstance(example, tuple) and len(example) == len(first) for example in examples):
        raise _unlike(f"some examples are tuples of {len(first)} fields, and others are not")
    columns = map(_column, zip(*examples))
    return type(first)(*columns) if hasattr(first, "_fields") else tuple(columns)


def _column(values: Sequence[Any]) -> Any:
    if all(isinstance(value, int | float | np.number | np.bool_) for value in values):
        return np.array(values)
    if all(isinstance(value, np.ndarray | np.generic | Tensor) and not isinstance(value, str) for value in values):
        arrays = list(map(np.asarray, values))
        return np.stack(arrays) if len({array.shape for array in arrays}) == 1 else arrays
    if all(isinstance(value, Mapping) for value in values):
        for value in values:
            if value.keys() != values[0].keys():
                raise _unlike(f"one example has the keys {list(values[0])}, and another {list(value)}")
        return {key: _column([value[key] for value in values]) for key in values[0]}
    return list(values)


def _unlike(difference: str) -> ValueError:
    return ValueError(f"a batch has no columns if {difference}; for a plain list of examples, use collate_fn=list.")
