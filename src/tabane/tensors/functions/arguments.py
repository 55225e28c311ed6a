"""Checking and normalising the arguments of array functions: axes, shapes and dtypes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from tabane.ir import Node
from tabane.ir.errors import DTypeError, ShapeError
from tabane.ir.types import FLOATS, INTEGERS, DType, Shape, int64
from tabane.tensors.dtypes import common_dtype
from tabane.tensors.modes import current_modes
from tabane.tensors.recording import NumberNode


def integer(name: str, given: Any, what: str = "axis") -> int:
    """A plain int. A rule's static arguments are cache keys, where 1.0 would pass for 1 and a list cannot go."""
    try:
        return operator.index(given)
    except TypeError:
        raise TypeError(f"{name} needs an integer {what}, got {given!r}.") from None


def optional_axis(name: str, axis: Any) -> int | None:
    return None if axis is None else integer(name, axis)


def is_sequence(given: Any) -> bool:
    return hasattr(given, "__len__") and getattr(given, "ndim", 1) > 0


def integers(name: str, given: Any) -> Shape:
    """An integer or a sequence of them as a tuple, which can be a rule's static argument."""
    try:
        return tuple(map(operator.index, given)) if is_sequence(given) else (operator.index(given),)
    except TypeError:
        raise TypeError(f"{name} needs an integer or a sequence of integers, got {given!r}.") from None


def shape_of(name: str, given: Any) -> Shape:
    shape = integers(name, given)
    if any(size < 0 for size in shape):
        raise ShapeError(f"{name} needs sizes of 0 or more, got {shape}.")
    return shape


def size_of(name: str, given: Any, what: str) -> int:
    if (size := integer(name, given, what)) < 0:
        raise ShapeError(f"{name} needs a {what} of 0 or more, got {size}.")
    return size


def axis_of(name: str, axis: Any, shape: Shape) -> int:
    """`axis` as a non-negative index into `shape`."""
    index = integer(name, axis)
    if not -len(shape) <= index < len(shape):
        valid = f"from {-len(shape)} to {len(shape) - 1}" if shape else "that exists"
        raise ShapeError(f"{name} needs an axis {valid}, got axis {index} for shape {shape}.")
    return index % len(shape)


def axes_of(name: str, axes: Sequence[int] | None, shape: Shape) -> Shape:
    """Distinct non-negative axes, in the order given. None means all."""
    found = tuple(range(len(shape)) if axes is None else [axis_of(name, axis, shape) for axis in axes])
    if len(set(found)) != len(found):
        raise ShapeError(f"{name} needs each axis at most once, got {axes} for shape {shape}.")
    return found


def refuse_positional(name: str, positional: tuple[Any, ...], other: str, operands: str = "x") -> None:
    """Where NumPy and PyTorch give a second positional argument different meanings, neither is guessed."""
    if positional:
        raise TypeError(f"{name} takes its axis by keyword only, as in {name}({operands}, axis=0); {other}.")


def result_dtype(*operands: Node, floating: bool = False) -> DType:
    """The dtype that the operands promote to. With `floating`, integers become the default float."""
    default = current_modes().float_dtype
    arrays = [x.dtype for x in operands if not isinstance(x, NumberNode)]
    dtype = common_dtype(arrays, [x.dtype for x in operands if isinstance(x, NumberNode)], default)
    return default if floating and dtype not in FLOATS else dtype


def promoted(*operands: Node, floating: bool = False) -> list[Node]:
    dtype = result_dtype(*operands, floating=floating)
    return [x.astype(dtype) for x in operands]


def offset_of(name: str, what: str, x: Node) -> Node:
    """An operand that must be one integer, as int64."""
    if x.shape or x.dtype not in INTEGERS:
        raise DTypeError(f"{name} needs an integer {what}, got {x.type}.")
    return x.astype(int64)


def stored_in(name: str, value: Node, x: Node) -> Node:
    """`value` in the dtype of `x`, whose elements it is about to join."""
    if value.dtype in FLOATS and x.dtype not in FLOATS:
        raise DTypeError(f"{name} would cut floats down to {x.dtype}; convert one side with astype().")
    return value.astype(x.dtype)


def along(name: str, x: Node, axis: int | None) -> tuple[Node, int]:
    """The operand and the non-negative axis of a function that flattens its operand when the axis is None."""
    (x,) = promoted(x)
    return (x.reshape(x.size), 0) if axis is None else (x, axis_of(name, axis, x.shape))
