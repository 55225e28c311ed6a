"""Functions that combine the elements along axes. Sums of 16-bit floats are taken in float32."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from typing import Any

from tabane import ir
from tabane.ir import Node
from tabane.ir.errors import ShapeError
from tabane.ir.types import FLOATS, DType, Shape, bool_, int64, uint64, widened
from tabane.tensors.core import Axes, Tensor
from tabane.tensors.dtypes import as_dtype
from tabane.tensors.functions.arguments import axes_of, axis_of, integers, promoted, refuse_positional, result_dtype
from tabane.tensors.recording import apply


def _reduce(x: Node, fold: Callable[..., Node], axis: Shape | None, keepdims: bool, *options: Any) -> Node:
    axes = tuple(sorted(axes_of(fold.__name__.strip("_"), axis, x.shape)))
    folded = fold(*promoted(x), axes, *options)
    return folded if keepdims else folded.reshape(*(size for i, size in enumerate(x.shape) if i not in axes))


def reduced(fold: Callable[..., Node], x: Any, axis: Axes, keepdims: bool, *options: Any) -> Tensor:
    """Records `fold(node, axes, *options)`, which keeps the reduced axes with size 1."""
    if isinstance(x, Tensor) and not x.shape and x.batch_size is not None:
        raise ShapeError(
            f"{fold.__name__.strip('_')} works on each example, and these {x.batch_size} are scalars already; "
            "to reduce over the hidden batch use batch_mean() or batch_sum()."
        )
    axes = None if axis is None else (axis,) if type(axis) is int else integers("axis", axis)
    return apply(_reduce, (x,), fold, axes, bool(keepdims), *options)


def _optional(dtype: Any) -> str | None:
    # By name, because a dtype compares equal to None when it is float64.
    return None if dtype is None else as_dtype(dtype).name


def _total_dtype(x: Node, dtype: str | None) -> DType:
    return as_dtype(dtype) if dtype else x.dtype if x.dtype in FLOATS else uint64 if x.dtype.kind == "u" else int64


def _sum(x: Node, axes: Shape, dtype: str | None) -> Node:
    total = _total_dtype(x, dtype)
    return ir.reduce_sum(x.astype(widened(total)), axes=axes).astype(total)


def sum(x: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return reduced(_sum, x, axis, keepdims, _optional(dtype))


def _prod(x: Node, axes: Shape, dtype: str | None) -> Node:
    total = _total_dtype(x, dtype)
    return ir.reduce_prod(x.astype(widened(total)), axes=axes).astype(total)


def prod(x: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return reduced(_prod, x, axis, keepdims, _optional(dtype))


def _count(x: Node, axes: Shape) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _mean(x: Node, axes: Shape, dtype: str | None = None) -> Node:
    result = as_dtype(dtype) if dtype else result_dtype(x, floating=True)
    working = widened(result if result in FLOATS else result_dtype(x, floating=True))
    return (ir.reduce_sum(x.astype(working), axes=axes) / _count(x, axes)).astype(result)


def mean(x: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return reduced(_mean, x, axis, keepdims, _optional(dtype))


def in_float32(fold: Callable[..., Node]) -> Callable[..., Node]:
    """Runs `fold` on floats of 32 bits or more, and converts the result back."""

    def wide(x: Node, *args: Any) -> Node:
        dtype = result_dtype(x, floating=True)
        return fold(x.astype(widened(dtype)), *args).astype(dtype)

    wide.__name__ = fold.__name__
    return wide


@in_float32
def _var(x: Node, axes: Shape, ddof: int) -> Node:
    centred = x - _mean(x, axes)
    return ir.reduce_sum(centred * centred, axes=axes) / builtins.max(_count(x, axes) - ddof, 0)


def var(x: Any, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    return reduced(_var, x, axis, keepdims, ddof)


def safe_sqrt(x: Node) -> Node:
    """A square root whose gradient at 0 is 0, not infinite."""
    zero = ir.equal(x, 0)
    return ir.where(zero, 0, ir.sqrt(ir.where(zero, 1, x)))


@in_float32
def _std(x: Node, axes: Shape, ddof: int) -> Node:
    return safe_sqrt(_var(x, axes, ddof))


def std(x: Any, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    return reduced(_std, x, axis, keepdims, ddof)


def _max(x: Node, axes: Shape) -> Node:
    return ir.reduce_max(x, axes=axes)


def max(x: Any, *positional: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    refuse_positional("max", positional, "tb.argmax gives the positions, and tb.maximum compares two tensors")
    return reduced(_max, x, axis, keepdims)


def _min(x: Node, axes: Shape) -> Node:
    return ir.reduce_min(x, axes=axes)


def min(x: Any, *positional: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    refuse_positional("min", positional, "tb.argmin gives the positions, and tb.minimum compares two tensors")
    return reduced(_min, x, axis, keepdims)


def _position_of(extremum: ir.Reduction, x: Node, axes: Shape) -> Node:
    if len(axes) == 1:
        return ir.first_position(x, extremum(x, axes=axes), axes[0])
    return _position_of(extremum, x.reshape(x.size), (0,)).reshape(*(1,) * x.ndim)


def _argmax(x: Node, axes: Shape) -> Node:
    return _position_of(ir.reduce_max, x, axes)


def _argmin(x: Node, axes: Shape) -> Node:
    return _position_of(ir.reduce_min, x, axes)


def _single(name: str, axis: Any) -> int | None:
    if isinstance(axis, tuple | list):
        raise TypeError(f"{name} needs one axis or None, got {axis}.")
    return None if axis is None else integers(name, axis)[0]


def argmax(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    return reduced(_argmax, x, _single("argmax", axis), keepdims)


def argmin(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    return reduced(_argmin, x, _single("argmin", axis), keepdims)


def _any(x: Node, axes: Shape) -> Node:
    return ir.reduce_sum(x.astype(bool_), axes=axes)


def any(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return reduced(_any, x, axis, keepdims)


def _all(x: Node, axes: Shape) -> Node:
    return ir.reduce_prod(x.astype(bool_), axes=axes)


def all(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return reduced(_all, x, axis, keepdims)


def _peak(x: Node, axes: Shape) -> Node:
    """What to subtract before `exp` so that it cannot overflow. It cancels, so it needs no gradient."""
    top = ir.reduce_max(ir.stop_gradient(x), axes=axes) if _count(x, axes) else ir.reduce_sum(x, axes=axes)
    return ir.where(abs(top) < math.inf, top, 0)


def _log_total(shifted: Node, axes: Shape) -> Node:
    total = ir.reduce_sum(ir.exp(shifted), axes=axes)
    empty = ir.equal(total, 0)
    return ir.where(empty, -math.inf, ir.log(ir.where(empty, 1, total)))


@in_float32
def _logsumexp(x: Node, axes: Shape) -> Node:
    top = _peak(x, axes)
    return _log_total(x - top, axes) + top


def logsumexp(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))) without overflow. Of nothing but -inf it is -inf, with zero gradient."""
    return reduced(_logsumexp, x, axis, keepdims)


@in_float32
def _softmax(x: Node, axes: Shape) -> Node:
    weights = ir.exp(x - _peak(x, axes))
    total = ir.reduce_sum(weights, axes=axes)
    return weights * (1 / ir.where(ir.equal(total, 0), 1, total))


def softmax(x: Any, axis: Axes = -1) -> Tensor:
    """exp(x) / sum(exp(x)). A row of nothing but -inf, as a full mask leaves, gives zeros."""
    return reduced(_softmax, x, axis, True)


@in_float32
def _log_softmax(x: Node, axes: Shape) -> Node:
    shifted = x - _peak(x, axes)
    total = ir.reduce_sum(ir.exp(shifted), axes=axes)
    return shifted - ir.log(ir.where(ir.equal(total, 0), 1, total))


def log_softmax(x: Any, axis: Axes = -1) -> Tensor:
    return reduced(_log_softmax, x, axis, True)


def _running(x: Node, primitive: ir.Primitive, axis: int | None) -> Node:
    (x,) = promoted(x)
    dtype = _total_dtype(x, None)
    x = x.reshape(x.size) if axis is None else x
    return primitive(x.astype(widened(dtype)), axis=axis_of(primitive.name, axis or 0, x.shape)).astype(dtype)


def cumsum(x: Any, axis: int | None = None) -> Tensor:
    return apply(_running, (x,), ir.cumsum, _single("cumsum", axis))


def cumprod(x: Any, axis: int | None = None) -> Tensor:
    return apply(_running, (x,), ir.cumprod, _single("cumprod", axis))
