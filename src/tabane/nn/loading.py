"""Checking saved values against the Variables that they are meant for, before any of those changes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from tabane.ir.errors import DTypeError, ShapeError
from tabane.ir.types import DType, widened
from tabane.tensors import functions as ops
from tabane.tensors.core import Tensor, eval
from tabane.tensors.variables import Variable


def listed(names: Collection[str], shown: int = 8) -> str:
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(map(repr, list(names)[:shown])) + more if names else "none"


def fitted(key: str, saved: Any, shape: tuple[int, ...], dtype: DType, like: Tensor) -> Tensor:
    """`saved` as a tensor of this shape and dtype, on the device of `like`."""
    try:
        value = ops.tensor(saved, dtype, like.device)
    except (DTypeError, ShapeError) as error:
        raise type(error)(f"load_state_dict cannot read {key!r}: {error} Nothing was loaded.") from None
    if value.shape != shape or value.batch_size is not None:
        found = value.shape if value.batch_size is None else f"a hidden batch of {value.batch_size}"
        raise ShapeError(f"load_state_dict needs shape {shape} for {key!r}, got {found}. Nothing was loaded.")
    return value


def restacked(stack: Tensor, keys: list[str], saved: Mapping[str, Any]) -> Tensor:
    """`stack`, with each slice of its axis 0 replaced if `saved` has that slice's key."""
    return ops.stack(
        [fitted(key, saved.get(key, old), old.shape, old.dtype, old) for key, old in zip(keys, stack, strict=True)]
    )


def load(variables: Mapping[str, Variable], saved: Mapping[str, Any]) -> None:
    """Assigns every Variable that has a saved value or, if one of those does not fit, none."""
    values: dict[Variable, tuple[str, Tensor]] = {}
    for key, variable in variables.items():
        if key in saved:
            value = fitted(key, saved[key], variable.shape, variable.dtype, variable)
            first_key, first = values.setdefault(variable, (key, value))
            if first is not value and not _same(first, value):
                raise ValueError(
                    f"load_state_dict got different values for {first_key!r} and {key!r}, which are tied; "
                    "untie them, or drop one of the keys. Nothing was loaded."
                )
    eval(list(values.values()))  # a lazy value can still fail
    for variable, (_, value) in values.items():
        variable.assign(value)


def _same(a: Tensor, b: Tensor) -> bool:
    dtype = widened(a.dtype)
    return np.array_equal(np.asarray(a, dtype), np.asarray(b, dtype), equal_nan=True)
