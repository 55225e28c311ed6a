"""Products of vectors, matrices and tensors."""

from __future__ import annotations

from typing import Any

from tabane import ir
from tabane.ir import Node
from tabane.ir.errors import DTypeError, ShapeError
from tabane.ir.types import INTEGERS, Shape, widened
from tabane.tensors.core import Tensor
from tabane.tensors.functions.arguments import axes_of, integers, is_sequence, promoted, result_dtype, size_of
from tabane.tensors.functions.contraction import contract
from tabane.tensors.recording import apply


def _matmul(a: Node, b: Node) -> Node:
    return ir.matrix_product(*promoted(a, b))


def matmul(a: Any, b: Any, /) -> Tensor:
    return apply(_matmul, (a, b))


def _contracted(name: str, a: Node, b: Node, left: Shape, right: Shape) -> Node:
    left, right = axes_of(name, left, a.shape), axes_of(name, right, b.shape)
    if [a.shape[axis] for axis in left] != [b.shape[axis] for axis in right]:
        raise ShapeError(
            f"{name} needs axes {left} of the left operand to match axes {right} of the right, "
            f"got {a.shape} and {b.shape}."
        )
    shared = dict(zip(right, left))
    first, second = tuple(range(a.ndim)), tuple(shared.get(axis, a.ndim + axis) for axis in range(b.ndim))
    return contract([a, b], [first, second], tuple(label for label in first + second if label not in left))


def _tensordot(a: Node, b: Node, left: Shape, right: Shape) -> Node:
    return _contracted("tensordot", a, b, left, right)


def tensordot(a: Any, b: Any, /, axes: Any = 2) -> Tensor:
    """Sums products over the last `axes` axes of `a` and the first of `b`, or over a pair of lists of axes."""
    if not is_sequence(axes):
        count = size_of("tensordot", axes, "number of axes")
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise ValueError(f"tensordot needs a number of axes, or a pair with those of each operand, got {axes}.")
    return apply(_tensordot, (a, b), *(integers("tensordot", each) for each in axes))


def _dot(a: Node, b: Node) -> Node:
    axes = ((-1,), (max(b.ndim - 2, 0),)) if a.ndim and b.ndim else ((), ())
    return _contracted("dot", a, b, *axes)


def dot(a: Any, b: Any, /) -> Tensor:
    """Sums products over the last axis of `a` and the second-to-last (or only) axis of `b`."""
    return apply(_dot, (a, b))


def _inner(a: Node, b: Node) -> Node:
    axes = (-1,) if a.ndim and b.ndim else ()
    return _contracted("inner", a, b, axes, axes)


def inner(a: Any, b: Any, /) -> Tensor:
    """Sums products over the last axis of both."""
    return apply(_inner, (a, b))


def _outer(a: Node, b: Node) -> Node:
    return _contracted("outer", a, b, (), ()).reshape(a.size, b.size)


def outer(a: Any, b: Any, /) -> Tensor:
    """The matrix of each element of `a` times each element of `b`."""
    return apply(_outer, (a, b))


def _grouped_matmul(x: Node, w: Node, choices: Node) -> Node:
    if choices.dtype not in INTEGERS:
        raise DTypeError(f"grouped_matmul needs integer choices, got {choices.dtype}.")
    if w.ndim != 3 or x.shape != (*choices.shape, w.shape[1]):
        raise ShapeError(
            "grouped_matmul needs rows (..., in), matrices (groups, in, out) and a choice for each row (...), "
            f"got {x.shape}, {w.shape} and {choices.shape}."
        )
    dtype = result_dtype(x, w, floating=True)
    checked = ir.check_index(choices, size=w.shape[0], wrap=False, ignore=None).reshape(choices.size)
    x, w = x.astype(widened(dtype)).reshape(choices.size, w.shape[1]), w.astype(widened(dtype))
    y = ir.grouped_matmul(x, w, checked, **ir.exact_precision(dtype))
    return y.reshape(*choices.shape, w.shape[2]).astype(dtype)


def grouped_matmul(x: Any, matrices: Any, choices: Any, /) -> Tensor:
    """Each row of `x` (..., in) times the one of `matrices` (groups, in, out) that `choices` (...) names for it.

    The rows may come in any order, and only the chosen products are computed.
    """
    return apply(_grouped_matmul, (x, matrices, choices))
