"""Attention, a block of queries and keys at a time, with the softmax taken online (Dao et al., 2022).

Scores are held transposed, with a query in each lane. The softmax then needs no work across lanes, and keys and
values are used where they lie. Only the keys that some query of the block sees are visited.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tabane import ir
from tabane.compiler.kernels import Whole
from tabane.devices.cpu.instructions import compute, fold_lanes
from tabane.devices.cpu.kernels.copy import copy_code
from tabane.devices.cpu.kernels.matrices import Matrix, Workspace, clear, matrix_words, read_matrices
from tabane.devices.cpu.kernels.tile import multiply_code
from tabane.devices.cpu.language import (
    Operand,
    Pointer,
    Value,
    Variable,
    blocks,
    constant,
    function,
    larger,
    loop,
    multiply_add,
    run,
    smaller,
    target,
    when,
    where,
)
from tabane.devices.cpu.launches import Code, Launch, Tasks, ceil_divide, read, round_up
from tabane.ir.softmax_attention import Extras, dropout_rule, extras_of
from tabane.ir.types import DType, bool_, int32, int64, uint32

_KEY_BLOCK = 64
_Given = tuple[tuple[str, DType], ...]  # the Extras that have a row for each query


class _Sizes(NamedTuple):
    multiply: Any
    copy: Any
    copy_mask: Any
    queries: Any
    keys: Any
    width: Any
    value_width: Any
    scale: Any  # its bits
    gain: Any  # likewise
    threshold: Any
    offset: Any
    query_block: Any
    segments: Any  # 0 unless the rows are those of several examples
    query_starts: Any
    key_starts: Any


class _Head:
    """One head's operands and results, the shared routines, and scratch memory to carve up."""

    def __init__(
        self, words: Pointer, scratch: Pointer, dtype: DType, given: _Given, of_keys: Sequence[int], task: Value
    ) -> None:
        sizes, rest = read(_Sizes, words)
        firsts, counts = [Variable(0), Variable(0)], [Variable(sizes.queries), Variable(sizes.keys)]
        with when(sizes.segments > 0):
            for first, count, starts in zip(firsts, counts, (sizes.query_starts, sizes.key_starts)):
                bounds = Pointer.at(starts, int64) + task % sizes.segments
                first.value, count.value = bounds[0], bounds[1] - bounds[0]
        self.sizes = sizes._replace(queries=counts[0].value, keys=counts[1].value)
        dtypes = [dtype] * len(of_keys) + [each for _, each in given]
        matrices = read_matrices(rest, task // larger(sizes.segments, 1), dtypes)
        matrices = [x.at(firsts[role].value) for x, role in zip(matrices, [*of_keys, *[0] * len(given)])]
        self.matrices, self.extras = matrices[: len(of_keys)], extras_of(matrices, [name for name, _ in given])
        self.dtype, self.lanes, self.space = dtype, target().lanes(dtype), Workspace(scratch, dtype)
        self.scale, self.gain = ((words + _Sizes._fields.index(name)).to(dtype)[0] for name in ("scale", "gain"))

    def copy(self, out: Matrix, source: Matrix, rows: Operand, columns: Value, pad: bool = True) -> None:
        run(self.sizes.copy, *out[:2], *source, rows, columns, int(pad))

    def multiply(
        self, out: Matrix, left: Matrix, right: Matrix, shape: tuple[Value, ...], add: Value | int = 0
    ) -> None:
        """`shape` is (rows, columns, depth)."""
        run(self.sizes.multiply, *out[:2], *left, *right[:2], *shape, add)

    def full(self, number: float) -> Value:
        return constant(number, self.dtype, self.lanes)


class _Sight:
    """What the queries of one block see."""

    def __init__(self, head: _Head) -> None:
        self._head, block = head, head.sizes.query_block
        self._firsts, self._stops = (head.space.matrix(1, block).start.to(int32) for _ in range(2))
        self._seeds, self._mask = head.space.matrix(2, block).start.to(int64), head.space.matrix(_KEY_BLOCK, block)

    def key_blocks(self, query: Value, count: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Each block's first key and length, and whether another came before it. There is at least one."""
        head, extras, total = self._head, self._head.extras, self._head.sizes.keys
        low, high = Variable(total - 1), Variable(0)
        for i in loop(0, round_up(count, head.lanes)):
            row = query + smaller(i, count - 1)
            first = larger(extras.first.place(row)[0], 0) if extras.first else constant(0, int64)
            stop = smaller(extras.stop.place(row)[0], total) if extras.stop else total
            first, stop = where(first < stop, first, total), where(first < stop, stop, 0)
            self._firsts[i], self._stops[i] = first.astype(int32), stop.astype(int32)
            low.value, high.value = smaller(low.value, first), larger(high.value, stop)
            if extras.seeds:
                self._seeds[i] = extras.seeds.place(row)[0]
        for key, keys in blocks(low.value, larger(high.value, low.value + 1), _KEY_BLOCK):
            if extras.mask:
                source = extras.mask.T._replace(start=extras.mask.place(query, key))
                run(head.sizes.copy_mask, *self._mask[:2], *source, keys, count, 1)
            self._key, self._keys = key, keys
            yield key, keys, (key > low.value).astype(int64)

    def narrow(self, lane: Value, *hidden: Matrix) -> tuple[Value, Value]:
        """Turns to one vector of queries. Gives the rows that any of them sees, and zeroes the others in `hidden`."""
        head, self._lane = self._head, lane
        self._first, self._stop = (
            (bounds + lane).load(head.lanes) - self._key.astype(int32) for bounds in (self._firsts, self._stops)
        )
        first, stop = (
            fold_lanes(*each).lane(0).astype(int64) for each in (("minimum", self._first), ("maximum", self._stop))
        )
        first = smaller(larger(first, 0), self._keys)
        stop = smaller(larger(stop, first), self._keys)
        for bounds in ((0, first), (stop, self._keys)):
            for row in loop(*bounds):
                for matrix in hidden:
                    matrix.place(row, lane).store(head.full(0))
        return first, stop

    def score(self, product: Value, row: Value) -> Value:
        head, extras = self._head, self._head.extras
        score, sees = product * head.scale, row.astype(int32) < self._stop
        if extras.first:
            sees &= row.astype(int32) >= self._first
        if extras.mask:
            given = self._mask.place(row, self._lane).load(head.lanes)
            is_bool = extras.mask.start.dtype == bool_
            score, sees = score if is_bool else score + given, sees & given.differs(0 if is_bool else -math.inf)
        return where(sees, score, -math.inf)

    def dropped(self, row: Value, *values: Value) -> Sequence[Value]:
        head = self._head
        if not head.extras.seeds:
            return values
        bits = compute(
            "threefry",
            (self._seeds + self._lane).load(head.lanes),
            (self._key + row + head.sizes.offset).spread(head.lanes),
        )
        return [where(bits.astype(uint32) > head.sizes.threshold.astype(uint32), x * head.gain, 0) for x in values]


def _finite(shift: Value) -> Value:
    return where(shift.equals(-math.inf), 0, shift)


def generate_forward(dtype: DType, given: _Given) -> None:
    @function
    def kernel(words: Pointer, first: Value, last: Value, scratch: Pointer) -> None:
        whole, _ = read(_Sizes, words)
        per_head = where(whole.segments > 0, 1, ceil_divide(whole.queries, whole.query_block))
        for task in loop(first, last):
            head = _Head(words, scratch, dtype, given, (0, 1, 1, 0, 0), task // per_head)
            query, block = task % per_head * whole.query_block, whole.query_block
            stop = where(whole.segments > 0, head.sizes.queries, smaller(query + block, whole.queries))
            sight = _Sight(head)
            for start, count in blocks(query, stop, block):
                _attend(head, sight, start, count)


def _attend(head: _Head, sight: _Sight, query: Value, count: Value) -> None:
    (q, k, v, out, log_totals), sizes, lanes = head.matrices, head.sizes, head.lanes
    heights = sizes.width, _KEY_BLOCK, sizes.value_width, 1, 1
    queries, scores, mixed, peaks, totals = (head.space.matrix(rows, count) for rows in heights)
    head.copy(queries, q.at(query).T, sizes.width, count)

    for key, keys, is_later in sight.key_blocks(query, count):
        head.multiply(scores, k.at(key), queries, (keys, count, sizes.width))
        for lane in loop(0, count, lanes):
            seen = sight.narrow(lane, scores)
            before = where(is_later > 0, (peaks.start + lane).load(lanes), -math.inf)
            peak = Variable(before)
            for row in loop(*seen):
                score = sight.score(scores.place(row, lane).load(lanes), row)
                scores.place(row, lane).store(score)
                peak.value = larger(score, peak.value)
            shift, total = _finite(peak.value), Variable(head.full(0))
            for row in loop(*seen):
                weight = compute("exp", scores.place(row, lane).load(lanes) - shift)
                scores.place(row, lane).store(sight.dropped(row, weight)[0])
                total.value += weight
            with when(is_later > 0):
                fade = compute("exp", before - shift)
                total.value = multiply_add((totals.start + lane).load(lanes), fade, total.value)
                with when(fade.differs(1).any()):
                    _scale_lanes(mixed, sizes.value_width, lane, fade)
            (peaks.start + lane).store(peak.value)
            (totals.start + lane).store(total.value)
        head.multiply(mixed, v.at(key).T, scores, (sizes.value_width, count, keys), is_later)

    for lane in loop(0, count, lanes):
        summed = (totals.start + lane).load(lanes)
        _scale_lanes(mixed, sizes.value_width, lane, where(summed.equals(0), 0, 1 / summed))
        (totals.start + lane).store((peaks.start + lane).load(lanes) + compute("log", summed))
    head.copy(out.at(query), mixed.T, count, sizes.value_width, pad=False)
    for row in loop(0, count):
        log_totals.place(query + row)[0] = totals.start[row]


def _scale_lanes(matrix: Matrix, rows: Value, lane: Value, factor: Value) -> None:
    for row in loop(0, rows):
        at = matrix.place(row, lane)
        at.store(at.load(factor.lanes) * factor)


def generate_backward(dtype: DType, given: _Given) -> None:
    @function
    def kernel(words: Pointer, first: Value, last: Value, scratch: Pointer) -> None:
        for task in loop(first, last):
            head = _Head(words, scratch, dtype, given, (0, 1, 1, 0, 0, 0, 0, 1, 1), task)
            (q, k, v, g, log_totals, baselines, to_q, to_k, to_v), sizes, lanes = head.matrices, head.sizes, head.lanes
            width, value_width, block, sight = sizes.width, sizes.value_width, sizes.query_block, _Sight(head)
            key_sums, value_sums = head.space.matrix(sizes.keys, width), head.space.matrix(sizes.keys, value_width)
            q_rows, g_rows = head.space.matrix(block, width), head.space.matrix(block, value_width)
            heights = width, value_width, width, _KEY_BLOCK, _KEY_BLOCK, 1, 1
            q_lanes, g_lanes, query_sums, weights, slopes, shifts, bases = (
                head.space.matrix(rows, block) for rows in heights
            )
            clear(key_sums.start, sizes.keys * (key_sums.row_stride + value_sums.row_stride))

            for query, count in blocks(0, sizes.queries, block):
                for source, as_rows, as_lanes, columns in (
                    (q, q_rows, q_lanes, width),
                    (g, g_rows, g_lanes, value_width),
                ):
                    head.copy(as_rows, source.at(query), count, columns)
                    head.copy(as_lanes, as_rows.T, columns, count)
                for source, row_vector in ((log_totals, shifts), (baselines, bases)):
                    head.copy(row_vector, source.at(query).T, 1, count)
                for key, keys, is_later in sight.key_blocks(query, count):
                    head.multiply(weights, k.at(key), q_lanes, (keys, count, width))
                    head.multiply(slopes, v.at(key), g_lanes, (keys, count, value_width))
                    for lane in loop(0, count, lanes):
                        shift, base = _finite((shifts.start + lane).load(lanes)), (bases.start + lane).load(lanes)
                        for row in loop(*sight.narrow(lane, weights, slopes)):
                            weight_at, slope_at = weights.place(row, lane), slopes.place(row, lane)
                            weight = compute("exp", sight.score(weight_at.load(lanes), row) - shift)
                            kept, slope = sight.dropped(row, weight, slope_at.load(lanes))
                            weight_at.store(kept)
                            slope_at.store(weight * ((slope - base) * head.scale))
                    head.multiply(value_sums.at(key), weights, g_rows, (keys, value_width, count), 1)
                    head.multiply(key_sums.at(key), slopes, q_rows, (keys, width, count), 1)
                    head.multiply(query_sums, k.at(key).T, slopes, (width, count, keys), is_later)
                head.copy(to_q.at(query), query_sums.T, count, width, pad=False)
            head.copy(to_k, key_sums, sizes.keys, width, pad=False)
            head.copy(to_v, value_sums, sizes.keys, value_width, pad=False)


def _bits(number: float, dtype: DType) -> int:
    return int.from_bytes(np.asarray(number, dtype).tobytes(), "little", signed=True)


def attention_launch(kernel: Whole) -> Launch:
    params, is_forward = kernel.node.params, kernel.node.primitive is ir.attention
    extras = extras_of(kernel.operands, params["given"])
    by_query, starts = Extras(*extras[:-2]).given(), extras.query_starts
    views = [*kernel.operands[: 3 if is_forward else 6], *kernel.results, *by_query.values()]
    dtype, (*lead, queries, width), (keys, value_width) = views[0].dtype, views[0].shape, views[2].shape[-2:]
    # Narrow blocks skip more of a short sequence's hidden half; wide ones reuse each key more.
    block = 32 if extras.stop and (starts or queries <= 128) else 64
    segments, (threshold, gain) = starts.size - 1 if starts else 0, dropout_rule(params["dropout"])
    sizes = _Sizes(
        *(multiply_code(dtype), copy_code(dtype), copy_code(dtype, extras.mask.dtype) if extras.mask else 0),
        *(queries, keys, width, value_width, _bits(params["scale"], dtype), _bits(gain, dtype), threshold),
        *(params.get("offset", 0), block, segments, starts or 0, extras.key_starts or 0),
    )
    heads, widths = math.prod(lead), round_up(width, 16) + round_up(value_width, 16)
    elements = block * (3 * widths + 3 * _KEY_BLOCK + 6) + (0 if is_forward else keys * widths)
    given = tuple((name, view.dtype) for name, view in by_query.items())
    return Launch(
        f"{kernel.node.primitive} {views[0].shape} x {keys} keys",
        Code("kernel", generate_forward if is_forward else generate_backward, (dtype, given)),
        [*sizes, *matrix_words(views)],
        Tasks(heads * (segments or 1), *((queries, block) if is_forward and not starts else ())),
        heads * (1 if starts else ceil_divide(queries, 16)) * keys * widths,
        elements * dtype.itemsize,
    )
