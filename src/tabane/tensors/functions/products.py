"""Products of vectors, matrices and tensors."""

from __future__ import annotations

import math
from typing import Any

from tabane import ir
from tabane.ir import Node
from tabane.ir.errors import ShapeError
from tabane.ir.types import Shape, widened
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


def _attention(q: Node, k: Node, v: Node, causal: bool, scale: float | None) -> Node:
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ShapeError(
            "attention needs queries (..., L, E), keys (..., S, E) and values (..., S, V), "
            f"got {q.shape}, {k.shape} and {v.shape}."
        )
    dtype = result_dtype(q, k, v, floating=True)
    lead = ir.broadcast_shapes("attention, on the axes before the last two,", *(x.shape[:-2] for x in (q, k, v)))
    q, k, v = (ir.broadcast(x.astype(widened(dtype)), shape=lead + x.shape[-2:]) for x in (q, k, v))
    if not q.shape[-1]:  # every score is 0
        q, k = (ir.full((*x.shape[:-1], 1), 0, x.dtype) for x in (q, k))
    if not (q.size and v.size):
        return (q @ k.mT @ v).astype(dtype)
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    return ir.attention(q, k, v, scale=scale, causal=causal).results[0].astype(dtype)


def attention(q: Any, k: Any, v: Any, *, causal: bool = False, scale: float | None = None) -> Tensor:
    """softmax(scale * q @ k.mT) @ v, without ever holding all the scores. With `causal`, query i sees keys 0 to i."""
    return apply(_attention, (q, k, v), bool(causal), None if scale is None else float(scale))
