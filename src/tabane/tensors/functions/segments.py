"""Reductions over the rows that share an id, as graphs and ragged batches need.

Each function takes `data`, integer `segment_ids` with the shape of its leading axes, and `num_segments`. Without
that number, the ids are read to find the largest. They need not be sorted, and one out of range raises IndexError.
JAX's hints `indices_are_sorted` and `unique_indices` are accepted, and change nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from tabane import ir
from tabane.ir import Node
from tabane.ir.errors import ShapeError, TraceError
from tabane.ir.types import INTEGERS, int64
from tabane.tensors.core import Tensor
from tabane.tensors.functions.arguments import promoted, size_of
from tabane.tensors.functions.creation import asarray
from tabane.tensors.functions.indexing import checked, index_operand
from tabane.tensors.functions.reductions import in_float32, total_dtype
from tabane.tensors.operands import holds_tensors, host_array
from tabane.tensors.recording import apply

Fold = Callable[[Node, Node, int], Node]  # of the data, ids that are in range, and the number of segments


class SegmentFunction(Protocol):
    def __call__(
        self,
        data: Any,
        segment_ids: Any,
        num_segments: int | None = None,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
    ) -> Tensor: ...


def _segments_in(name: str, segment_ids: Any) -> int:
    try:
        ids = host_array(asarray(segment_ids) if holds_tensors(segment_ids) else segment_ids)
    except TraceError:
        raise TraceError(f"{name} needs num_segments= where it cannot read the ids, as under tb.compile.") from None
    return int(np.max(ids, initial=0)) + 1 if ids.size and ids.dtype in INTEGERS else 0


def _segment_function(fold: Fold) -> SegmentFunction:
    name = fold.__name__

    def rule(data: Node, ids: Node, count: int) -> Node:
        if ids.shape != data.shape[: ids.ndim]:
            raise ShapeError(f"{name} needs one id for each row, got ids {ids.shape} for data {data.shape}.")
        return fold(promoted(data)[0], checked(name, ids, count, wrap=False), count)

    def function(
        data: Any,
        segment_ids: Any,
        num_segments: int | None = None,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
    ) -> Tensor:
        ids = index_operand(segment_ids)
        count = _segments_in(name, ids) if num_segments is None else size_of(name, num_segments, "number of segments")
        return apply(rule, (data, ids), count)

    rule.__name__ = function.__name__ = function.__qualname__ = name
    function.__doc__ = fold.__doc__
    return function


def _totals(data: Node, ids: Node, count: int) -> Node:
    return ir.scattered(ir.full((count, *data.shape[ids.ndim :]), 0, data.dtype), data, [ids], "add")


def _largest(data: Node, ids: Node, count: int) -> Node:
    lowest = ir.full((count, *data.shape[ids.ndim :]), ir.reduce_max.identity(data.dtype), data.dtype)
    return ir.scattered(lowest, data, [ids], "max")


@_segment_function
def segment_sum(data: Node, ids: Node, count: int) -> Node:
    """Row i is the sum of the rows of `data` whose id is i, or 0 if there are none."""
    return _totals(data.astype(total_dtype(data)), ids, count)


@_segment_function
@in_float32
def segment_mean(data: Node, ids: Node, count: int) -> Node:
    """Row i is the mean of the rows of `data` whose id is i, or 0 if there are none."""
    sizes = ir.maximum(_totals(ir.full(ids.shape, 1, int64), ids, count), 1)
    return _totals(data, ids, count) / sizes.reshape(count, *(1,) * (data.ndim - ids.ndim)).astype(data.dtype)


@_segment_function
def segment_max(data: Node, ids: Node, count: int) -> Node:
    """Row i is the maximum of the rows of `data` whose id is i. If there are none, it is -inf or the lowest integer."""
    return _largest(data, ids, count)


@_segment_function
@in_float32
def segment_softmax(data: Node, ids: Node, count: int) -> Node:
    """A softmax over each set of rows with one id, in the shape of `data`. A set of nothing but -inf gives zeros."""
    top = _largest(ir.stop_gradient(data), ids, count)
    weights = ir.exp(data - ir.gather(ir.where(abs(top) < math.inf, top, 0), ids))
    totals = _totals(weights, ids, count)
    return weights / ir.gather(ir.where(ir.equal(totals, 0), 1, totals), ids)
