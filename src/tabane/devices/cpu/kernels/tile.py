"""The register tile that every product is made of, and the copy that lays its right operand out."""

from __future__ import annotations

from tabane.devices.cpu.language import (
    Pointer,
    Value,
    Variable,
    blocks,
    constant,
    first_lanes,
    function,
    lane_numbers,
    leave,
    loop,
    multiply_add,
    repeat,
    spans,
    target,
    when,
)
from tabane.devices.cpu.launches import Code
from tabane.devices.cpu.target import Target
from tabane.ir.types import DType, int64


def panel_vectors(target: Target) -> int:
    """How many vectors wide the tile is. Six rows of sums then leave just enough registers for the operands."""
    return target.registers // 8


def multiply_code(dtype: DType) -> Code:
    return Code("multiply", generate_tile, (dtype,))


def copy_code(dtype: DType) -> Code:
    return Code("copy", generate_tile, (dtype,))


def _transposed(rows: list[Value]) -> list[Value]:
    """A square of spans, by exchanging ever smaller blocks across the diagonal."""
    count, half = len(rows), len(rows) // 2
    while half:
        low = [lane + (count - half if lane & half else 0) for lane in range(count)]
        high = [lane + (count if lane & half else half) for lane in range(count)]
        rows = [rows[i & ~half].shuffled(high if i & half else low, rows[i | half]) for i in range(count)]
        half //= 2
    return rows


def generate_tile(dtype: DType) -> None:
    lanes, widest = target().lanes(dtype), panel_vectors(target())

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
            sums = {corner: Variable(constant(0, dtype, lanes)) for line in corners for corner in line}
            starts = [left + (row + r) * row_stride for r in range(height)]
            for k in loop(0, depth):
                across = [(right + column + k * right_stride + v * lanes).load(lanes) for v in range(width)]
                for start, line in zip(starts, corners):
                    factor = start[k * depth_stride].spread(lanes)
                    for corner, vector in zip(line, across):
                        sums[corner].value = multiply_add(factor, vector, sums[corner].value)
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

    @function
    def copy(
        out: Pointer,
        out_stride: Value,
        source: Pointer,
        row_stride: Value,
        column_stride: Value,
        rows: Value,
        columns: Value,
        pad: Value,
    ) -> None:
        """Copies a strided matrix to contiguous rows. With `pad`, zeros fill each row's last vector."""
        out, source = out.to(dtype), source.to(dtype)

        def write(row: Value, column: Value, vector: Value, mask: Value | None) -> None:
            (out + row * out_stride + column).store(vector, None if mask is None else mask | pad.differs(0))

        with when(column_stride.equals(1) | columns.equals(1)):
            for row in loop(0, rows):
                for column, _, mask in spans(0, columns, lanes):
                    write(row, column, (source + row * row_stride + column).load(lanes, mask), mask)
            leave()
        with when(row_stride.equals(1)):
            for column, _, mask in spans(0, columns, lanes):
                for row, count in blocks(0, rows, lanes):
                    corner = source + column * column_stride + row
                    with when(count.equals(lanes) & (mask is None)):
                        square = [(corner + i * column_stride).load(lanes) for i in range(lanes)]
                        for i, vector in enumerate(_transposed(square) if mask is None else []):
                            write(row + i, column, vector, None)
                    with when(count.differs(lanes) | (mask is not None)):
                        inside = first_lanes(count, lanes)
                        square = [
                            (corner + i * column_stride).load(lanes, inside & (column + i < columns))
                            for i in range(lanes)
                        ]
                        for i, vector in enumerate(_transposed(square)):
                            with when(count > i):
                                write(row + i, column, vector, mask)
            leave()
        for row in loop(0, rows):
            for column, _, mask in spans(0, columns, lanes):
                offsets = (lane_numbers(lanes, int64) + column) * column_stride
                write(row, column, (source + row * row_stride).gather(offsets, mask), mask)
