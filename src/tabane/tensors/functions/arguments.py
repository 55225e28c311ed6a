"""Checking and normalising the arguments of array functions: axes, shapes and dtypes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from tabane.ir import Node
from tabane.ir.errors import ShapeError
from tabane.ir.types import FLOATS, DType, Shape
from tabane.tensors.dtypes import common_dtype
from tabane.tensors.modes import current_modes
from tabane.tensors.recording import NumberNode


def integers(name: str, given: Any) -> Shape:
    """An integer or a sequence of them as a tuple, which can be a rule's static argument."""
    try:
        return (operator.index(given),) if not hasattr(given, "__len__") else tuple(map(operator.index, given))
    except TypeError:
        raise TypeError(f"{name} needs an integer or a sequence of integers, got {given!r}.") from None


def shape_of(name: str, given: Any) -> Shape:
    shape = integers(name, given)
    if any(size < 0 for size in shape):
        raise ShapeError(f"{name} needs sizes of 0 or more, got {shape}.")
    return shape


def axis_of(name: str, axis: Any, shape: Shape) -> int:
    """`axis` as a non-negative index into `shape`."""
    try:
        index = operator.index(axis)
    except TypeError:
        raise TypeError(f"{name} needs an integer axis, got {axis!r}.") from None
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


def refuse_positional(name: str, positional: tuple[Any, ...], other: str) -> None:
    """Where NumPy and PyTorch give a second positional argument different meanings, neither is guessed."""
    if positional:
        raise TypeError(f"{name} takes its axis by keyword only, as in {name}(x, axis=0); {other}.")


def result_dtype(*operands: Node, floating: bool = False) -> DType:
    """The dtype that the operands promote to. With `floating`, integers become the default float."""
    default = current_modes().float_dtype
    arrays = [x.dtype for x in operands if not isinstance(x, NumberNode)]
    dtype = common_dtype(arrays, [x.dtype for x in operands if isinstance(x, NumberNode)], default)
    return default if floating and dtype not in FLOATS else dtype


def promoted(*operands: Node, floating: bool = False) -> list[Node]:
    dtype = result_dtype(*operands, floating=floating)
    return [x.astype(dtype) for x in operands]
