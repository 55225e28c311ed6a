"""Attention, a block of queries and keys at a time, with the softmax taken online (Dao et al., 2022).

Scores are held transposed, with a query in each lane. The softmax then needs no work across lanes, and keys and
values are used where they lie.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tabane.compiler.kernels import Whole
from tabane.devices.cpu.instructions import compute
from tabane.devices.cpu.kernels.tile import copy_code, multiply_code
from tabane.devices.cpu.language import (
    Operand,
    Pointer,
    Value,
    Variable,
    blocks,
    constant,
    function,
    lane_numbers,
    larger,
    loop,
    multiply_add,
    run,
    smaller,
    target,
    when,
    where,
)
from tabane.devices.cpu.launches import (
    Code,
    Launch,
    Tasks,
    Word,
    ceil_divide,
    leading_axes,
    leading_offsets,
    read,
    round_up,
    view_words,
    working_space,
)
from tabane.ir import attention
from tabane.ir.types import DType, int32, int64

_KEY_BLOCK = 64


class _Sizes(NamedTuple):
    multiply: Any
    copy: Any
    queries: Any
    keys: Any
    width: Any
    value_width: Any
    causal: Any
    scale: Any  # its bits
    query_block: Any
    segments: Any  # 0 unless the rows are those of several examples
    query_starts: Any
    key_starts: Any


class _Matrix(NamedTuple):
    start: Pointer
    row_stride: Operand
    column_stride: Operand = 1

    def at(self, row: Value) -> _Matrix:
        return self._replace(start=self.start + row * self.row_stride)

    @property
    def T(self) -> _Matrix:
        return _Matrix(self.start, self.column_stride, self.row_stride)


class _Head:
    """One head's operands and results, the shared routines, and scratch memory to carve up."""

    def __init__(self, words: Pointer, scratch: Pointer, dtype: DType, of_keys: Sequence[int], task: Value) -> None:
        sizes, rest = read(_Sizes, words)
        firsts, counts = [Variable(0), Variable(0)], [Variable(sizes.queries), Variable(sizes.keys)]
        with when(sizes.segments > 0):
            for first, count, starts in zip(firsts, counts, (sizes.query_starts, sizes.key_starts)):
                bounds = Pointer.at(starts, int64) + task % sizes.segments
                first.value, count.value = bounds[0], bounds[1] - bounds[0]
        self.sizes = sizes._replace(queries=counts[0].value, keys=counts[1].value)
        offsets = leading_offsets(rest + 3 * len(of_keys), task // larger(sizes.segments, 1), len(of_keys))
        self.matrices = [
            _Matrix(Pointer.at(rest[3 * i], dtype) + offsets[i], rest[3 * i + 1], rest[3 * i + 2]).at(
                firsts[role].value
            )
            for i, role in enumerate(of_keys)
        ]
        self.dtype, self.lanes = dtype, target().lanes(dtype)
        self.scale = (words + _Sizes._fields.index("scale")).to(dtype)[0]
        self._free = working_space(scratch, dtype)

    def temporary(self, rows: Operand, columns: Value) -> _Matrix:
        padded = round_up(columns, self.lanes)
        start, self._free = self._free, self._free + padded * rows
        return _Matrix(start, padded)

    def copy(self, out: _Matrix, source: _Matrix, rows: Operand, columns: Value, pad: bool = True) -> None:
        run(self.sizes.copy, *out[:2], *source, rows, columns, int(pad))

    def multiply(
        self, out: _Matrix, left: _Matrix, right: _Matrix, shape: tuple[Value, ...], add: Value | int = 0
    ) -> None:
        """`shape` is (rows, columns, depth)."""
        run(self.sizes.multiply, *out[:2], *left, *right[:2], *shape, add)

    def key_blocks(self, query: Value, count: Value) -> Iterator[tuple[Value, Value]]:
        seen = where(self.sizes.causal.differs(0), smaller(self.sizes.keys, query + count), self.sizes.keys)
        return blocks(0, seen, _KEY_BLOCK)

    def keys_seen(self, query: Value, key: Value, keys: Value) -> tuple[Value, Value]:
        """For a vector of queries: how many of the block's keys any of them sees, and the last that each one sees."""
        last = where(self.sizes.causal.differs(0), smaller(query - key, keys), keys)
        return larger(smaller(last + self.lanes, keys), 0), lane_numbers(self.lanes) + last.astype(int32)

    def full(self, number: float) -> Value:
        return constant(number, self.dtype, self.lanes)


def generate_forward(dtype: DType) -> None:
    @function
    def forward(words: Pointer, first: Value, last: Value, scratch: Pointer) -> None:
        whole, _ = read(_Sizes, words)
        per_head = where(whole.segments > 0, 1, ceil_divide(whole.queries, whole.query_block))
        for task in loop(first, last):
            head = _Head(words, scratch, dtype, (0, 1, 1, 0, 0), task // per_head)
            query, block = task % per_head * whole.query_block, whole.query_block
            stop = where(whole.segments > 0, head.sizes.queries, smaller(query + block, whole.queries))
            for start, count in blocks(query, stop, block):
                _attend(head, start, count)


def _attend(head: _Head, query: Value, count: Value) -> None:
    (q, k, v, out, log_totals), sizes, lanes = head.matrices, head.sizes, head.lanes
    heights = sizes.width, _KEY_BLOCK, sizes.value_width, 1, 1
    queries, scores, mixed, peaks, totals = (head.temporary(rows, count) for rows in heights)
    head.copy(queries, q.at(query).T, sizes.width, count)

    for key, keys in head.key_blocks(query, count):
        head.multiply(scores, k.at(key), queries, (keys, count, sizes.width))
        for lane in loop(0, count, lanes):
            seen, limits = head.keys_seen(query + lane, key, keys)
            before = where(key > 0, (peaks.start + lane).load(lanes), -math.inf)
            peak = Variable(before)
            for row in loop(0, seen):
                score = (scores.at(row).start + lane).load(lanes) * head.scale
                score = where(row.astype(int32) <= limits, score, -math.inf)
                (scores.at(row).start + lane).store(score)
                peak.value = larger(score, peak.value)
            shift, total = where(peak.value > -math.inf, peak.value, 0), Variable(head.full(0))
            for row in loop(0, seen):
                weight = compute("exp", (scores.at(row).start + lane).load(lanes) - shift)
                (scores.at(row).start + lane).store(weight)
                total.value += weight
            for row in loop(seen, keys):
                (scores.at(row).start + lane).store(head.full(0))
            with when(key > 0):
                fade = compute("exp", before - shift)
                total.value = multiply_add((totals.start + lane).load(lanes), fade, total.value)
                _scale_lanes(mixed, sizes.value_width, lane, fade)
            (peaks.start + lane).store(peak.value)
            (totals.start + lane).store(total.value)
        head.multiply(mixed, v.at(key).T, scores, (sizes.value_width, count, keys), key)

    for lane in loop(0, count, lanes):
        summed = (totals.start + lane).load(lanes)
        _scale_lanes(mixed, sizes.value_width, lane, 1 / summed)
        (totals.start + lane).store((peaks.start + lane).load(lanes) + compute("log", summed))
    head.copy(out.at(query), mixed.T, count, sizes.value_width, pad=False)
    for row in loop(0, count):
        log_totals.at(query + row).start[0] = totals.start[row]


def _scale_lanes(matrix: _Matrix, rows: Value, lane: Value, factor: Value) -> None:
    for row in loop(0, rows):
        at = matrix.at(row).start + lane
        at.store(at.load(factor.lanes) * factor)


def generate_backward(dtype: DType) -> None:
    @function
    def backward(words: Pointer, first: Value, last: Value, scratch: Pointer) -> None:
        for task in loop(first, last):
            head = _Head(words, scratch, dtype, (0, 1, 1, 0, 0, 0, 0, 1, 1), task)
            (q, k, v, g, log_totals, baselines, to_q, to_k, to_v), sizes, lanes = head.matrices, head.sizes, head.lanes
            width, value_width, block = sizes.width, sizes.value_width, sizes.query_block
            key_sums, value_sums = head.temporary(sizes.keys, width), head.temporary(sizes.keys, value_width)
            q_rows, g_rows = head.temporary(block, width), head.temporary(block, value_width)
            heights = width, value_width, width, _KEY_BLOCK, _KEY_BLOCK, 1, 1
            q_lanes, g_lanes, query_sums, weights, slopes, shifts, bases = (
                head.temporary(rows, block) for rows in heights
            )
            for at in loop(0, sizes.keys * (key_sums.row_stride + value_sums.row_stride), lanes):
                (key_sums.start + at).store(head.full(0))

            for query, count in blocks(0, sizes.queries, block):
                for source, as_rows, as_lanes, columns in (
                    (q, q_rows, q_lanes, width),
                    (g, g_rows, g_lanes, value_width),
                ):
                    head.copy(as_rows, source.at(query), count, columns)
                    head.copy(as_lanes, as_rows.T, columns, count)
                for source, row_vector in ((log_totals, shifts), (baselines, bases)):
                    head.copy(row_vector, source.at(query).T, 1, count)
                for key, keys in head.key_blocks(query, count):
                    head.multiply(weights, k.at(key), q_lanes, (keys, count, width))
                    head.multiply(slopes, v.at(key), g_lanes, (keys, count, value_width))
                    for lane in loop(0, count, lanes):
                        seen, limits = head.keys_seen(query + lane, key, keys)
                        shift, base = (shifts.start + lane).load(lanes), (bases.start + lane).load(lanes)
                        for row in loop(0, seen):
                            weight_at, slope_at = weights.at(row).start + lane, slopes.at(row).start + lane
                            weight = compute("exp", weight_at.load(lanes) * head.scale - shift)
                            weight = where(row.astype(int32) <= limits, weight, 0)
                            weight_at.store(weight)
                            slope_at.store(weight * ((slope_at.load(lanes) - base) * head.scale))
                        for row in loop(seen, keys):
                            for matrix in (weights, slopes):
                                (matrix.at(row).start + lane).store(head.full(0))
                    head.multiply(value_sums.at(key), weights, g_rows, (keys, value_width, count), 1)
                    head.multiply(key_sums.at(key), slopes, q_rows, (keys, width, count), 1)
                    head.multiply(query_sums, k.at(key).T, slopes, (width, count, keys), key)
                head.copy(to_q.at(query), query_sums.T, count, width, pad=False)
            head.copy(to_k, key_sums, sizes.keys, width, pad=False)
            head.copy(to_v, value_sums, sizes.keys, value_width, pad=False)


def attention_launch(kernel: Whole) -> Launch:
    params, is_forward = kernel.node.params, kernel.node.primitive is attention
    count = 3 if is_forward else 6
    views, starts = kernel.operands[:count] + kernel.results, kernel.operands[count:]
    dtype, (*lead, queries, width), (keys, value_width) = views[0].dtype, views[0].shape, views[2].shape[-2:]
    # Narrow blocks skip more of a short sequence's masked half; wide ones reuse each key more.
    block = 32 if params["causal"] and (starts or queries <= 128) else 64
    scale = int.from_bytes(np.asarray(params["scale"], dtype).tobytes(), "little", signed=True)
    segments = starts[0].size - 1 if starts else 0
    words: list[Word] = [multiply_code(dtype), copy_code(dtype), queries, keys, width, value_width]
    words += [int(params["causal"]), scale, block, segments, *(starts or (0, 0))]
    heads, widths = math.prod(lead), round_up(width, 16) + round_up(value_width, 16)
    elements = block * (3 * widths + 2 * _KEY_BLOCK + 2) + (0 if is_forward else keys * widths)
    return Launch(
        f"{kernel.node.primitive} {views[0].shape} x {keys} keys",
        Code("forward", generate_forward, (dtype,)) if is_forward else Code("backward", generate_backward, (dtype,)),
        [*_Sizes(*words), *(word for view in views for word in view_words(view)), *leading_axes(views[0].shape, views)],
        Tasks(heads * (segments or 1), *((queries, block) if is_forward and not starts else ())),
        heads * (1 if starts else ceil_divide(queries, 16)) * keys * widths,
        elements * dtype.itemsize,
    )
