"""Sorting and order statistics. Every sort is stable, and NaN counts as larger than any number."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from tabane import ir
from tabane.ir import Node
from tabane.ir.errors import ShapeError
from tabane.ir.types import FLOATS, Shape, float64, int32, int64, uint64, widened
from tabane.tensors.core import Axes, Tensor
from tabane.tensors.functions.arguments import along, integer, optional_axis, refuse_positional
from tabane.tensors.functions.indexing import along_axis
from tabane.tensors.functions.reductions import in_float32, reduced
from tabane.tensors.recording import apply, apply_many, wrap

_FEW = 128  # up to so many of the best are picked out; more are found by sorting


def _order(x: Node, axis: int, descending: bool) -> Node:
    if not descending:
        return ir.argsort(x, axis=axis)
    # Reversing before and after keeps ties in their first order. Negating would fail for unsigned integers and NaN.
    return x.shape[axis] - 1 - ir.flipped(ir.argsort(ir.flipped(x, axis), axis=axis), axis)


def _argsort(x: Node, axis: int | None, descending: bool) -> Node:
    return _order(*along("argsort", x, axis), descending)


def argsort(x: Any, *positional: Any, axis: int | None = -1, descending: bool = False) -> Tensor:
    """The indices that sort `x` along `axis`. Equal elements keep their order."""
    refuse_positional("argsort", positional, "descending=True reverses the order")
    return apply(_argsort, (x,), optional_axis("argsort", axis), bool(descending))


def _sort(x: Node, axis: int | None, descending: bool) -> Node:
    x, axis = along("sort", x, axis)
    return along_axis(x, _order(x, axis, descending), axis)


def sort(x: Any, *positional: Any, axis: int | None = -1, descending: bool = False) -> Tensor:
    refuse_positional("sort", positional, "it returns only the values, and tb.argsort gives the indices")
    return apply(_sort, (x,), optional_axis("sort", axis), bool(descending))


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


def _keys(x: Node) -> Node:
    """Signed integers in the same order as `x`."""
    if x.dtype not in FLOATS:
        return x.astype(int64) ^ np.iinfo(int64).min if x.dtype == uint64 else x.astype(int64)
    x = x.astype(widened(x.dtype))
    bits = ir.bitcast(x + 0.0, dtype=int64 if x.dtype == float64 else int32)  # the sum makes -0.0 the same as 0.0
    top = np.iinfo(bits.dtype).max
    return ir.where(ir.is_nan(x), top, ir.where(bits < 0, bits ^ top, bits))


def _topk(x: Node, k: int, axis: int, largest: bool) -> list[Node]:
    x, axis = along("topk", x, axis)
    if not 0 <= k <= x.shape[axis]:
        raise ShapeError(f"topk needs k from 0 to {x.shape[axis]}, got {k} for axis {axis} of shape {x.shape}.")
    if k > _FEW:
        indices = ir.slice(_order(x, axis, largest), axis=axis, start=0, count=k, step=1)
    else:
        keys = ir.moveaxis(_keys(x), axis, x.ndim - 1)
        indices = ir.moveaxis(ir.largest(keys if largest else ~keys, k=k), x.ndim - 1, axis)
    return [along_axis(x, indices, axis), indices]


def topk(x: Any, k: int, axis: int = -1, *, largest: bool = True) -> TopK:
    """The `k` largest (or smallest) elements along `axis`, best first, and their indices. Ties go to the earliest."""
    return TopK(*map(wrap, apply_many(_topk, (x,), integer("topk", k, "k"), integer("topk", axis), bool(largest))))


@in_float32
def _median(x: Node, axes: Shape) -> Node:
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    count = math.prod(x.shape[axis] for axis in axes)
    if not count:
        return ir.full(kept, math.nan, x.dtype)
    others = (axis for axis in range(x.ndim) if axis not in axes)
    rows = ir.transpose(x, axes=(*others, *axes)).reshape(math.prod(kept), count)
    order = ir.argsort(rows, axis=1)
    low, high, last = (
        along_axis(rows, ir.slice(order, axis=1, start=rank, count=1, step=1), 1)
        for rank in ((count - 1) // 2, count // 2, count - 1)
    )
    middle = low if count % 2 else 0.5 * low + 0.5 * high
    return ir.where(ir.is_nan(last), last, middle).reshape(*kept)


def median(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The middle element, or as in NumPy the mean of the two middle ones. With any NaN it is NaN."""
    return reduced(_median, x, axis, keepdims)
