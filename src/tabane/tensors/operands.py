"""From what users pass (numbers, arrays, nested lists) to Values."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from tabane.ir.errors import DTypeError, ShapeError
from tabane.ir.types import DTYPES, FLOATS, Array, float64
from tabane.runtime.buffers import Buffer
from tabane.tensors import core, functions
from tabane.tensors.flush import note_upload
from tabane.tensors.graph import Value, new_value
from tabane.tensors.kinds import NUMBER_KINDS, Kind, kind_of
from tabane.tensors.modes import current_modes
from tabane.tensors.numbers import TracedNumber


def host_array(data: Any) -> Array:
    """`data` as a NumPy array of numbers, without a copy where it is one already."""
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ShapeError(f"a tensor needs rows of equal length: {error}") from None
    if array.dtype not in DTYPES:
        if array.dtype.newbyteorder() not in DTYPES:
            found = f"{type(data).__name__} of {array.dtype}" if array.ndim else repr(data)[:80]
            raise DTypeError(f"a tensor holds floats, integers of up to 64 bits, or bools; got {found}.")
        return array.astype(array.dtype.newbyteorder())
    return array


def upload(array: Array, kind: Kind) -> Value:
    """A copy of `array`, so that later writes to it change nothing."""
    if kind.dtype is array.dtype:
        buffer = Buffer.holding(array, kind.type)
    else:
        with np.errstate(over="ignore"):
            buffer = Buffer.holding(array, kind.type)
    note_upload()
    return new_value(kind, buffer)


def holds_tensors(x: Any) -> bool:
    if not isinstance(x, list | tuple):
        return False
    classes = set(map(type, x))
    nested = not classes.isdisjoint((list, tuple))
    return any(issubclass(cls, core.Tensor) for cls in classes) or (nested and any(map(holds_tensors, x)))


def as_value(x: Any, beside: Iterable[Any] = ()) -> Value:
    """The Value of an operand that is not a Tensor. Arrays go to the device of the Tensors `beside` them."""
    cls = type(x)
    if cls is not np.ndarray:
        if cls is float or cls is bool or (cls is int and -(1 << 63) <= x < 1 << 63):
            return new_value(NUMBER_KINDS[cls], x)
        if cls is TracedNumber:
            found: Value = x.as_operand()
            return found
        if isinstance(x, np.generic) and x.dtype in DTYPES:
            return as_value(float(x) if x.dtype in FLOATS else x.item())
        if holds_tensors(x):  # through NumPy they would be read, and lose their gradients
            return functions.stack(x)._value
    array = x if cls is np.ndarray and x.dtype in DTYPES else host_array(x)
    modes = current_modes()
    device, dtype = None, modes.float_dtype if array.dtype == float64 else array.dtype
    for other in beside:
        if (value := getattr(other, "_value", None)) is not None:
            device = value.kind.device
            if value.kind.dtype == float64 == array.dtype:  # a float64 computation must not be fed rounded data
                dtype = float64
    return upload(array, kind_of(array.shape, dtype, device or modes.device))
