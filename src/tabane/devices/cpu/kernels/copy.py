"""Copying a strided matrix to contiguous rows: to lay out a product's operand, or as a kernel that transposes."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from tabane.compiler.kernels import Transposition
from tabane.devices.cpu.instructions import paired, widen
from tabane.devices.cpu.language import (
    Pointer,
    Value,
    blocks,
    first_lanes,
    function,
    lane_numbers,
    leave,
    loop,
    run,
    smaller,
    spans,
    target,
    when,
)
from tabane.devices.cpu.launches import (
    Code,
    Launch,
    Tasks,
    ceil_divide,
    leading_axes,
    leading_offsets,
    read,
    vector_count,
    view_words,
)
from tabane.ir.types import DType, float32, float64, int64

_BLOCK = 64
_AHEAD = 12  # rows


def copy_code(
    dtype: DType, stored: DType | None = None, precision: DType | None = None, paired_axis: int | None = None
) -> Code:
    """From a source that is `stored` in another dtype, rounding to `precision`.

    With `paired_axis`, each element of the result holds two bfloat16 neighbours along that axis.
    """
    return Code("copy", generate_copy, (dtype, dtype if stored is None else stored, precision, paired_axis))


def _transposed(rows: list[Value]) -> list[Value]:
    """A square of spans, by exchanging ever smaller blocks across the diagonal."""
    count, half = len(rows), len(rows) // 2
    while half:
        low = [lane + (count - half if lane & half else 0) for lane in range(count)]
        high = [lane + (count if lane & half else half) for lane in range(count)]
        rows = [rows[i & ~half].shuffled(high if i & half else low, rows[i | half]) for i in range(count)]
        half //= 2
    return rows


def generate_copy(dtype: DType, stored: DType, precision: DType | None, paired_axis: int | None) -> None:
    lanes = target().lanes(dtype)

    @function
    def copy(
        out: Pointer,
        out_stride: Value,
        source: Pointer,
        row_stride: Value,
        column_stride: Value,
        source_rows: Value,
        source_columns: Value,
        pad: Value,
    ) -> None:
        """With `pad`, zeros fill each row's last vector."""
        out, source = out.to(dtype), source.to(stored)
        strides, extents = (row_stride, column_stride), (source_rows, source_columns)
        rows, columns = (ceil_divide(n, 2) if axis == paired_axis else n for axis, n in enumerate(extents))

        def fetch(axis: int, row: Value, column: Value, is_whole: bool, is_dense: bool = True) -> Value:
            """A vector of results along `axis`."""
            at = [2 * place if i == paired_axis else place for i, place in enumerate((row, column))]
            other, width = 1 - axis, 2 * lanes if axis == paired_axis else lanes

            def load(shift: int) -> Value:
                line, mask = at[other] + shift, None
                if not is_whole or paired_axis is not None:
                    mask = first_lanes(extents[axis] - at[axis], width) & (line < extents[other])
                    line = smaller(line, extents[other] - 1)  # even masked out, a far address is slow to look up
                start = source + at[axis] * strides[axis] + line * strides[other]
                if is_dense:
                    for offset in range(0, width * stored.itemsize if axis else 0, 64):  # rows are often far apart
                        (start + _AHEAD * row_stride + offset // stored.itemsize).prefetch()
                    return start.load(width, mask)
                return start.gather(lane_numbers(width, int64) * strides[axis], mask)

            if paired_axis is None:
                return widen(load(0), dtype, precision)
            return paired(load(0)) if axis == paired_axis else paired(load(0), load(1))

        def write(row: Value, column: Value, vector: Value, mask: Value | None) -> None:
            (out + row * out_stride + column).store(vector, None if mask is None else mask | pad.differs(0))

        def row_by_row(is_dense: bool) -> None:
            for row in loop(0, rows):
                for column, _, mask in spans(0, columns, lanes):
                    write(row, column, fetch(1, row, column, mask is None, is_dense), mask)

        with when(column_stride.equals(1) | source_columns.equals(1)):
            row_by_row(True)
            leave()
        with when(row_stride.equals(1)):
            for column, _, mask in spans(0, columns, lanes):
                for row, count in blocks(0, rows, lanes):
                    with when(count.equals(lanes) & (mask is None)):
                        square = [fetch(0, row, column + i, True) for i in range(lanes * (mask is None))]
                        for i, vector in enumerate(_transposed(square)):
                            write(row + i, column, vector, None)
                    with when(count.differs(lanes) | (mask is not None)):
                        square = [fetch(0, row, column + i, False) for i in range(lanes)]
                        for i, vector in enumerate(_transposed(square)):
                            with when(count > i):
                                write(row + i, column, vector, mask)
            leave()
        row_by_row(False)


class _Matrices(NamedTuple):
    copy: Any
    out: Any
    out_stride: Any
    unit: Any
    source: Any
    row_stride: Any
    column_stride: Any
    rows: Any
    columns: Any


def generate_transposition(dtype: DType) -> None:
    @function
    def transposition(words: Pointer, first: Value, last: Value, scratch: Pointer) -> None:
        given, lead = read(_Matrices, words)
        down, across = ceil_divide(given.rows, _BLOCK), ceil_divide(given.columns, _BLOCK)
        for task in loop(first, last):
            top, start = task // across % down * _BLOCK, task % across * _BLOCK
            to, of = leading_offsets(lead, task // across // down, 2)
            out = Pointer.at(given.out, dtype) + to + top * given.out_stride + start
            source = Pointer.at(given.source, dtype) + of + top * given.row_stride + start * given.column_stride
            extents = smaller(given.rows - top, _BLOCK), smaller(given.columns - start, _BLOCK)
            run(given.copy, out, given.out_stride, source, given.row_stride, given.column_stride, *extents, 0)


def transposition_launch(kernel: Transposition) -> Launch:
    (*lead, rows, columns), dtype = kernel.source.shape, float32 if kernel.source.dtype.itemsize == 4 else float64
    words = _Matrices._make(
        [copy_code(dtype), *view_words(kernel.destination), *view_words(kernel.source), rows, columns]
    )
    return Launch(
        f"transpose {kernel.source.shape}",
        Code("transposition", generate_transposition, (dtype,)),
        [*words, *leading_axes(kernel.source.shape, kernel)],
        Tasks(math.prod(lead), rows, _BLOCK, columns, _BLOCK),
        100 * math.prod(lead) * vector_count(rows, 16) * vector_count(columns, 16),
    )
