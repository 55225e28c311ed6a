"""Functions that combine the elements along axes. Sums of 16-bit floats are taken in float32."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from typing import Any

from tabane import ir
from tabane.ir import Node
from tabane.ir.errors import ShapeError
from tabane.ir.types import FLOATS, DType, Shape, bool_, float64, int64, uint64, widened
from tabane.tensors.core import Axes, Tensor
from tabane.tensors.functions.arguments import (
    along,
    axes_of,
    integer,
    integers,
    optional_axis,
    promoted,
    refuse_positional,
    result_dtype,
    size_of,
)
from tabane.tensors.functions.creation import asarray, optional_dtype
from tabane.tensors.functions.elementwise import safe_sqrt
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
    axes = None if axis is None else (axis,) if type(axis) is int else integers(fold.__name__.strip("_"), axis)
    return apply(_reduce, (x,), fold, axes, bool(keepdims), *options)


def _reduced_as(fold: Callable[..., Node], x: Any, axis: Axes, keepdims: bool, dtype: Any) -> Tensor:
    dtype = optional_dtype(dtype)
    if dtype is not None and dtype == float64:  # host data must not pass through the default float
        x = asarray(x, dtype)
    return reduced(fold, x, axis, keepdims, dtype)


def total_dtype(x: Node, dtype: DType | None = None) -> DType:
    """The dtype of a sum or product of the elements of `x`."""
    if dtype is not None:
        return dtype
    return x.dtype if x.dtype in FLOATS else uint64 if x.dtype.kind == "u" else int64


def _sum(x: Node, axes: Shape, dtype: DType | None) -> Node:
    total = total_dtype(x, dtype)
    return ir.reduce_sum(x.astype(widened(total)), axes=axes).astype(total)


def sum(x: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return _reduced_as(_sum, x, axis, keepdims, dtype)


def _prod(x: Node, axes: Shape, dtype: DType | None) -> Node:
    total = total_dtype(x, dtype)
    return ir.reduce_prod(x.astype(widened(total)), axes=axes).astype(total)


def prod(x: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return _reduced_as(_prod, x, axis, keepdims, dtype)


def _count(x: Node, axes: Shape) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _mean(x: Node, axes: Shape, dtype: DType | None = None) -> Node:
    result = result_dtype(x, floating=True) if dtype is None else dtype
    working = widened(result if result in FLOATS else result_dtype(x, floating=True))
    return (ir.reduce_sum(x.astype(working), axes=axes) / _count(x, axes)).astype(result)


def mean(x: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return _reduced_as(_mean, x, axis, keepdims, dtype)


def in_float32(fold: Callable[..., Node]) -> Callable[..., Node]:
    """Runs `fold` on floats of 32 bits or more, and converts the result back."""

    def wide(x: Node, *args: Any) -> Node:
        dtype = result_dtype(x, floating=True)
        return fold(x.astype(widened(dtype)), *args).astype(dtype)

    wide.__name__, wide.__doc__ = fold.__name__, fold.__doc__
    return wide


@in_float32
def _var(x: Node, axes: Shape, ddof: int) -> Node:
    centred = x - _mean(x, axes)
    return ir.reduce_sum(centred * centred, axes=axes) / builtins.max(_count(x, axes) - ddof, 0)


def var(x: Any, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    return reduced(_var, x, axis, keepdims, ddof)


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
    if not _count(x, axes):
        name = extremum.name.replace("reduce_", "arg")
        raise ShapeError(f"{name} needs at least one element, got shape {x.shape} with axes {axes}.")
    if len(axes) == 1:
        return ir.first_position(x, extremum(x, axes=axes), axes[0])
    return _position_of(extremum, x.reshape(x.size), (0,)).reshape(*(1,) * x.ndim)


def _argmax(x: Node, axes: Shape) -> Node:
    return _position_of(ir.reduce_max, x, axes)


def _argmin(x: Node, axes: Shape) -> Node:
    return _position_of(ir.reduce_min, x, axes)


def argmax(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    return reduced(_argmax, x, optional_axis("argmax", axis), keepdims)


def argmin(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    return reduced(_argmin, x, optional_axis("argmin", axis), keepdims)


def _any(x: Node, axes: Shape) -> Node:
    return ir.reduce_sum(x.astype(bool_), axes=axes)


def any(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return reduced(_any, x, axis, keepdims)


def _all(x: Node, axes: Shape) -> Node:
    return ir.reduce_prod(x.astype(bool_), axes=axes)


def all(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return reduced(_all, x, axis, keepdims)


def _count_nonzero(x: Node, axes: Shape) -> Node:
    return _sum(x.astype(bool_), axes, int64)


def count_nonzero(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return reduced(_count_nonzero, x, axis, keepdims)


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
    x, axis = along(primitive.name, x, axis)
    dtype = total_dtype(x)
    return primitive(x.astype(widened(dtype)), axis=axis).astype(dtype)


def cumsum(x: Any, axis: int | None = None) -> Tensor:
    return apply(_running, (x,), ir.cumsum, optional_axis("cumsum", axis))


def cumprod(x: Any, axis: int | None = None) -> Tensor:
    return apply(_running, (x,), ir.cumprod, optional_axis("cumprod", axis))


def _diff(x: Node, order: int, axis: int) -> Node:
    x, axis = along("diff", x, axis)
    dtype = x.dtype
    x = x.astype(widened(dtype))
    for _ in range(builtins.min(order, x.shape[axis])):
        earlier, later = (ir.slice(x, axis=axis, start=at, count=x.shape[axis] - 1, step=1) for at in (0, 1))
        x = later ^ earlier if dtype == bool_ else later - earlier
    return x.astype(dtype)


def diff(x: Any, n: int = 1, axis: int = -1) -> Tensor:
    """The differences between neighbours, taken `n` times. It undoes `cumsum`."""
    return apply(_diff, (x,), size_of("diff", n, "number of differences"), integer("diff", axis))
