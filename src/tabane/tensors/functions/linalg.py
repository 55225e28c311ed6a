"""Norms of vectors and matrices. This module is `tb.linalg`."""

from __future__ import annotations

import math
from typing import Any

from tabane import ir
from tabane.ir import Node
from tabane.ir.errors import ShapeError
from tabane.ir.types import Shape
from tabane.tensors.core import Axes, Tensor
from tabane.tensors.functions.arguments import axes_of, integers
from tabane.tensors.functions.elementwise import safe_sqrt
from tabane.tensors.functions.reductions import in_float32, reduced

__all__ = ["norm"]


def _vector_norm(x: Node, axes: Shape, ord: float) -> Node:
    if ord == 2 or (ord == math.inf and not x.size):
        return safe_sqrt(ir.reduce_sum(x * x, axes=axes))
    if math.isinf(ord):
        return (ir.reduce_max if ord > 0 else ir.reduce_min)(abs(x), axes=axes)
    if ord in (0, 1):
        return ir.reduce_sum(abs(x) if ord else ir.not_equal(x, 0).astype(x.dtype), axes=axes)

    def power(base: Node, exponent: float) -> Node:
        """With a zero gradient at 0, where the true one may be infinite."""
        zero = ir.equal(base, 0)
        return ir.where(zero, 0 if exponent > 0 else math.inf, ir.power(ir.where(zero, 1, base), exponent))

    return power(ir.reduce_sum(power(abs(x), ord), axes=axes), 1 / ord)


@in_float32
def _norm(x: Node, axes: Shape, ord: float | str | None, given: Shape | None) -> Node:
    if ord is None or (ord == "fro" and len(axes) == 2):
        return _vector_norm(x, axes, 2)
    if len(axes) == 1 and not isinstance(ord, str):
        return _vector_norm(x, axes, ord)
    if len(axes) != 2 or isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise ShapeError(
            f"norm takes any number for ord on one axis, and 'fro', ±1 or ±inf on two; got ord={ord!r} on axes {axes} "
            f"of shape {x.shape}. For a norm of all the elements, use tb.norm(x.ravel(), ord)."
        )
    rows, columns = axes_of("norm", given, x.shape)
    summed, compared = (rows, columns) if abs(ord) == 1 else (columns, rows)
    return _vector_norm(_vector_norm(x, (summed,), 1), (compared,), math.copysign(math.inf, ord))


def norm(x: Any, ord: float | str | None = None, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """A vector norm along one axis, or a matrix norm along two; by default, the root of the sum of squares.

    Its gradient at 0 is 0. The matrix norms that need singular values (±2 and "nuc") raise.
    """
    axes = None if axis is None else integers("norm", axis)
    return reduced(_norm, x, axes, keepdims, ord if ord is None or isinstance(ord, str) else float(ord), axes)
