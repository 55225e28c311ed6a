"""Matrix products. A task packs some columns of the right operand, runs the tile down its rows, and hands each
finished strip, still in cache, to the fused body that stores it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from tabane.compiler.kernels import Loop
from tabane.devices.cpu.kernels.body import body_of
from tabane.devices.cpu.kernels.tile import copy_code, multiply_code, panel_vectors
from tabane.devices.cpu.language import Pointer, Value, blocks, function, loop, run, smaller, target, when, where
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
    vector_count,
    view_words,
    working_space,
)
from tabane.devices.cpu.target import Target
from tabane.ir.lengths import is_fixed, typical
from tabane.ir.types import DType

_PACKED_BYTES = 256 << 10  # stays in a core's second-level cache beside the left operand
_DEEPEST = 1024
_ALIASING_BYTES = 4096  # lines this far apart compete for few cache sets, so fewer of them stay
_STRIP = 12  # rows that go from the tile to the body at a time
_TASK_ROWS = 24
_FEW_ROWS = 64  # too few to repay packing


class _Plan(NamedTuple):
    multiply: Any
    copy: Any
    body: Any
    body_words: Any  # where they start, among the words after these
    left: Any
    left_row_stride: Any
    left_depth_stride: Any
    right: Any
    right_depth_stride: Any
    right_column_stride: Any
    rows: Any
    columns: Any
    depth: Any
    row_block: Any
    column_block: Any
    depth_block: Any
    packs: Any  # otherwise the right operand is used where it lies


def generate_product(dtype: DType) -> None:
    panel = panel_vectors(target()) * target().lanes(dtype)

    @function
    def product(words: Pointer, first: Value, last: Value, scratch: Pointer) -> None:
        plan, rest = read(_Plan, words)
        down, across = ceil_divide(plan.rows, plan.row_block), ceil_divide(plan.columns, plan.column_block)
        packed, sums_stride = working_space(scratch, dtype), round_up(plan.column_block, panel)
        sums = packed + plan.depth_block * sums_stride
        in_stages, packs = plan.depth > plan.depth_block, plan.packs.differs(0)
        left_strides = plan.left_row_stride, plan.left_depth_stride
        right_strides = plan.right_depth_stride, plan.right_column_stride
        for task in loop(first, last):
            block, top = task // down, task % down * plan.row_block
            matrix, start = block // across, block % across * plan.column_block
            rows, columns = smaller(plan.rows - top, plan.row_block), smaller(plan.columns - start, plan.column_block)
            left_offset, right_offset = leading_offsets(rest, matrix, 2)
            for k, depth in blocks(0, plan.depth, plan.depth_block):
                left = Pointer.at(plan.left, dtype) + left_offset + top * left_strides[0] + k * left_strides[1]
                right = Pointer.at(plan.right, dtype) + right_offset + k * right_strides[0] + start * right_strides[1]
                with when(packs & (in_stages | scratch[0].differs(block))):
                    scratch[0] = block
                    for column, width in blocks(0, columns, panel):
                        source = right + column * right_strides[1]
                        run(plan.copy, packed + column * depth, panel, source, *right_strides, depth, width, 1)
                for row, height in blocks(0, rows, _STRIP):
                    strip, a = sums + where(in_stages, row * sums_stride, 0), left + row * left_strides[0]
                    for column, width in blocks(0, columns, panel):
                        b = Pointer.either(packs, packed + column * depth, right + column)
                        operands = a, *left_strides, b, where(packs, panel, right_strides[0])
                        run(plan.multiply, strip + column, sums_stride, *operands, height, width, depth, k)
                    with when((k + depth).equals(plan.depth)):
                        bounds = top + row, top + row + height, start, start + columns
                        run(plan.body, rest + plan.body_words, matrix, *bounds, 0, 0, strip, sums_stride)


def _evenly(size: int, limit: int, multiple: int) -> int:
    """A block size near `limit`, or below, that cuts `size` into nearly equal blocks."""
    return round_up(ceil_divide(size, ceil_divide(size, max(limit, multiple))), multiple)


def product_launch(kernel: Loop, target: Target, threads: int) -> Launch:
    assert kernel.product
    (left, right), body = kernel.product, body_of(kernel)
    dtype, (rows, columns), depth = left.dtype, kernel.shape[-2:], left.shape[-1]
    lanes, matrices = target.lanes(dtype), math.prod(kernel.shape[:-2])
    panel = panel_vectors(target) * lanes
    deepest = _DEEPEST if is_fixed(depth) else _DEEPEST // 2
    if is_fixed(stride := left.strides[-1]) and stride * dtype.itemsize % _ALIASING_BYTES == 0:
        deepest = _DEEPEST // 4
    depth_block = _evenly(depth, deepest, 16) if is_fixed(depth) else deepest
    widest = _PACKED_BYTES // (depth_block * dtype.itemsize) // panel * panel
    column_block = _evenly(typical(columns), widest, panel)
    # Threads that divide the rows each pack all the columns, which takes enough rows to repay.
    sharers, is_plain = ceil_divide(threads, typical(matrices)), right.strides[-1] == 1
    if sharers > 1 and rows < sharers * (48 if is_plain and column_block >= columns else 128):
        column_block = min(column_block, _evenly(typical(columns), ceil_divide(typical(columns), 4 * sharers), panel))
    row_block = _TASK_ROWS if is_fixed(depth) and depth <= depth_block else 16 * _TASK_ROWS
    if is_fixed(rows):
        down, across = ceil_divide(rows, row_block), typical(matrices) * ceil_divide(typical(columns), column_block)
        down = round_up(down, threads // math.gcd(threads, across)) if row_block > _TASK_ROWS else down
        row_block = round_up(ceil_divide(rows, down), _STRIP)
    lead = leading_axes(kernel.shape, kernel.product)
    words: list[Word] = [
        multiply_code(dtype),
        copy_code(dtype),
        body.code,
        len(lead),
        *view_words(left),
        *view_words(right),
    ]
    words += [rows, columns, depth, row_block, column_block, depth_block]
    words.append(int(not is_plain or columns % lanes != 0 or rows > _FEW_ROWS))
    return Launch(
        f"matmul {left.shape} @ {right.shape} {body.name}",
        Code("product", generate_product, (dtype,)),
        [*_Plan(*words), *lead, *body.words],
        Tasks(matrices, rows, row_block, columns, column_block),
        matrices * vector_count(columns, lanes) * (rows + 4) * (vector_count(depth, 2) + body.cost),
        (depth_block + row_block) * round_up(column_block, panel) * dtype.itemsize,
    )
