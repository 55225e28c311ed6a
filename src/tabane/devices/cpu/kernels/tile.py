"""The register tile that every product is made of, and its counterpart for a few rows against unpacked weights."""

from __future__ import annotations

from tabane.devices.cpu.instructions import add_pair_products, add_quad_products, fold_lanes, paired, widen
from tabane.devices.cpu.language import (
    Pointer,
    Value,
    Variable,
    blocks,
    constant,
    first_lanes,
    function,
    loop,
    multiply_add,
    repeat,
    smaller,
    spans,
    target,
    when,
)
from tabane.devices.cpu.launches import Code
from tabane.devices.cpu.target import Target
from tabane.ir.types import DType, int32

_DOT_COLUMNS = 4


def panel_vectors(target: Target) -> int:
    """How many vectors wide the tile is. Six rows of sums then leave just enough registers for the operands."""
    return target.registers // 8


def multiply_code(dtype: DType, terms: int = 1) -> Code:
    """Each element of the operands holds so many `terms` of a sum: one number, two of bfloat16 or four of int8."""
    return Code("multiply", generate_tile, (dtype, terms))


def write_starts(right: Pointer, right_stride: Value | int, depth: Value) -> None:
    """Adds the row that sums of int8 start from, after the last of a packed panel. It cancels their offset."""
    lanes = target().lanes(int32)
    zeros = constant(0, int32, lanes)
    totals = [Variable(zeros) for _ in range(panel_vectors(target()))]
    for k in loop(0, depth):
        for v, total in enumerate(totals):
            total.value = add_quad_products(zeros, (right + k * right_stride + v * lanes).load(lanes), total.value)
    for v, total in enumerate(totals):
        (right + depth * right_stride + v * lanes).to(int32).store(-total.value)


def generate_tile(dtype: DType, terms: int) -> None:
    lanes, widest = target().lanes(dtype), panel_vectors(target())
    accumulated = {1: multiply_add, 2: add_pair_products, 4: add_quad_products}[terms]

    @function
    def multiply(
        out: Pointer,
        out_stride: Value,
        left: Pointer,
        row_stride: Value,
        depth_stride: Value,
        right: Pointer,
        right_stride: Value,
        rows: Value,
        columns: Value,
        depth: Value,
        accumulate: Value,
    ) -> None:
        """out (+)= left @ right. The rows of `right` and `out` are contiguous, and padded to whole vectors."""
        out, left, right = out.to(dtype), left.to(dtype), right.to(dtype)

        def tile(row: Value, column: Value, height: int, width: int) -> None:
            corners = [[out + (row + r) * out_stride + column + v * lanes for v in range(width)] for r in range(height)]
            zeros = [constant(0, dtype, lanes)] * width
            if terms == 4:
                zeros = [
                    (right + column + depth * right_stride + v * lanes).to(int32).load(lanes) for v in range(width)
                ]
            sums = {corner: Variable(zero) for line in corners for corner, zero in zip(line, zeros)}
            starts = [left + (row + r) * row_stride for r in range(height)]
            for k in loop(0, depth):
                across = [(right + column + k * right_stride + v * lanes).load(lanes) for v in range(width)]
                for start, line in zip(starts, corners):
                    factor = start[k * depth_stride].spread(lanes)
                    for corner, vector in zip(line, across):
                        sums[corner].value = accumulated(factor, vector, sums[corner].value)
            if terms == 4:
                sums = {corner: Variable(total.value.astype(dtype)) for corner, total in sums.items()}
            with when(accumulate.differs(0)):  # last, so that a deep product is a sum of short sums
                for corner, total in sums.items():
                    total.value += corner.load(lanes)
            for corner, total in sums.items():
                corner.store(total.value)

        for column, count in blocks(0, columns, widest * lanes):
            for width in range(1, widest + 1):
                with when(((count + lanes - 1) // lanes).equals(width)):
                    row = Variable(0)
                    for height in (6 if width == widest else 8, 4, 2, 1):
                        with repeat(lambda: row.value + height <= rows):  # noqa: B023
                            tile(row.value, column, height, width)
                            row.value += height


def dots_code(dtype: DType, stored: DType, precision: DType | None, in_pairs: bool) -> Code:
    return Code("dots", generate_dots, (dtype, stored, precision, in_pairs))


def generate_dots(dtype: DType, stored: DType, precision: DType | None, in_pairs: bool) -> None:
    lanes, accumulated = target().lanes(dtype), add_pair_products if in_pairs else multiply_add

    @function
    def dots(
        out: Pointer,
        out_stride: Value,
        left: Pointer,
        row_stride: Value,
        depth_stride: Value,
        right: Pointer,
        column_stride: Value,
        rows: Value,
        columns: Value,
        depth: Value,
        accumulate: Value,
    ) -> None:
        """As `multiply`, for operands that are contiguous in depth. `right` and `depth` are never in pairs."""
        out, left, right = out.to(dtype), left.to(dtype), right.to(stored)

        def tile(row: Value, column: Value, height: int) -> None:
            lines = [right + smaller(column + c, columns - 1) * column_stride for c in range(_DOT_COLUMNS)]
            sums = [[Variable(constant(0, dtype, lanes)) for _ in lines] for _ in range(height)]
            for k, count, mask in spans(0, depth, lanes << in_pairs):
                found = [(line + k).load(count, mask) for line in lines]
                weights = [paired(x) if in_pairs else widen(x, dtype, precision) for x in found]
                for line in lines if mask is None else ():
                    (line + k + 2 * _DOT_COLUMNS * column_stride).prefetch()
                if mask is not None:
                    mask = first_lanes((depth - k + in_pairs) >> int(in_pairs), lanes)
                for r, totals in enumerate(sums):
                    factor = (left + (row + r) * row_stride + (k >> int(in_pairs))).load(lanes, mask)
                    for total, weight in zip(totals, weights):
                        total.value = accumulated(factor, weight, total.value)
            for r, totals in enumerate(sums):
                corner = out + (row + r) * out_stride + column
                results = Variable(constant(0, dtype, _DOT_COLUMNS))
                for c, total in enumerate(totals):
                    results.value = results.value.with_lane(c, fold_lanes("add", total.value).lane(0))
                with when(accumulate.differs(0)):
                    results.value += corner.load(_DOT_COLUMNS)
                corner.store(results.value)

        for column in loop(0, columns, _DOT_COLUMNS):
            row = Variable(0)
            for height in (target().registers // 8, 1):
                with repeat(lambda: row.value + height <= rows):  # noqa: B023
                    tile(row.value, column, height)
                    row.value += height
