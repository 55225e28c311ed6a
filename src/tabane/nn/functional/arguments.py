"""What the functions share: the precision that they work in, and the reading of their arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tabane.ir.errors import DTypeError, ShapeError
from tabane.ir.types import FLOATS, HALVES, INTEGERS, Array, int64, widened
from tabane.tensors import functions as ops
from tabane.tensors.core import Tensor
from tabane.tensors.operands import holds_tensors, host_array


def wide(x: Any) -> Tensor:
    """`x` as floats of 32 bits or more."""
    found = ops.asarray(x)
    if found.dtype not in FLOATS:
        found = found * 1.0
    return found.astype(widened(found.dtype))


def narrow(result: Tensor, input: Any) -> Tensor:
    """Rounds a result once, back to the 16 bits that `input` came in."""
    dtype = getattr(input, "dtype", None)
    return result.astype(dtype) if dtype in HALVES else result


def as_operand(items: Sequence[Any]) -> Tensor | Array:
    """A list as one operand. A compiled function would take its numbers one by one, and be traced for each list."""
    if holds_tensors(items):
        return ops.stack(items)
    return host_array(items or np.zeros(0, int64))


def operand_if_list(given: Any) -> Any:
    return as_operand(given) if isinstance(given, (list, tuple, range)) else given


def integers_of(name: str, what: str, given: Any, beside: Tensor) -> Tensor:
    """`given` as int64, on the device of `beside`."""
    found = ops.asarray(given, device=beside.device)
    if found.dtype not in INTEGERS:
        raise DTypeError(f"{name} needs integer {what}, got {found.dtype}; convert with astype(tb.int64).")
    return found.astype(int64)


def either(name: str, dim: int | None, axis: int | None) -> int | None:
    """The axis, by PyTorch's name for it or by NumPy's."""
    if dim is not None and axis is not None:
        raise TypeError(f"{name} takes dim or axis, which mean the same, got both: dim={dim} and axis={axis}.")
    return dim if axis is None else axis


def class_axis(name: str, x: Tensor, dim: int | None, axis: int | None) -> int:
    """The axis of the classes. Above rank 2, PyTorch's habit is not the last axis, so none is assumed."""
    axis = either(name, dim, axis)
    if not x.ndim:
        raise ShapeError(f"{name} needs an axis of classes, got a scalar.")
    if axis is None and x.ndim > 2:
        raise ShapeError(
            f"{name} needs axis= above rank 2, got shape {x.shape}; "
            "pass axis=-1 if the classes come last, or axis=1 for PyTorch's (N, C, ...)."
        )
    return -1 if axis is None else axis


def check_probability(name: str, p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {p}.")


def check_sizes(name: str, **sizes: int) -> None:
    for what, size in sizes.items():
        if not isinstance(size, int | np.integer) or size < 1:
            raise ValueError(f"{name} needs {what} to be an integer of 1 or more, got {size!r}.")


def check_fits(name: str, what: str, given: Tensor, shape: tuple[int, ...]) -> None:
    """Raises unless `given` broadcasts to `shape` without enlarging it."""
    if given.ndim > len(shape) or any(a not in (1, b) for a, b in zip(given.shape[::-1], shape[::-1])):
        raise ShapeError(f"{name} needs {what} that broadcasts to {shape}, got {given.shape}.")
