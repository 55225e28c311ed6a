"""Matrix products. A task packs some columns of the right operand, runs the tile down its rows, and hands each
finished strip, still in cache, to the fused body that stores it."""

from __future__ import annotations

from typing import Any, NamedTuple

from tabane.compiler.kernels import Loop
from tabane.devices.cpu.kernels.body import body_of
from tabane.devices.cpu.kernels.tile import copy_code, multiply_code, panel_vectors
from tabane.devices.cpu.language import Pointer, Value, blocks, define, loop, run, smaller, target, when, where
from tabane.devices.cpu.launches import (
    Code,
    Launch,
    ceil_divide,
    leading_axes,
    leading_offsets,
    read,
    round_up,
    working_space,
)
from tabane.devices.cpu.target import Target
from tabane.ir.types import DType, int64

_PACKED_BYTES = 256 << 10  # stays in a core's second-level cache beside the left operand
_DEEPEST = 1024
_STRIP = 24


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
    strip: Any
    packs: Any  # otherwise the right operand is used where it lies


def generate_product(dtype: DType) -> None:
    panel = panel_vectors(target()) * target().lanes(dtype)

    def product(words: Pointer, first: Value, last: Value, scratch: Pointer) -> None:
        plan, rest = read(_Plan, words)
        down, across = ceil_divide(plan.rows, plan.row_block), ceil_divide(plan.columns, plan.column_block)
        packed = working_space(scratch, dtype)
        sums = packed + plan.depth_block * round_up(plan.column_block, panel)
        in_stages, packs = plan.depth > plan.depth_block, plan.packs.differs(0)
        for task in loop(first, last):
            matrix, top, start = (
                task // down // across,
                task % down * plan.row_block,
                task // down % across * plan.column_block,
            )
            rows, columns = smaller(plan.rows - top, plan.row_block), smaller(plan.columns - start, plan.column_block)
            left_offset, right_offset = leading_offsets(rest, matrix, 2)
            for k, depth in blocks(0, plan.depth, plan.depth_block):
                left = (
                    Pointer.at(plan.left, dtype) + left_offset + top * plan.left_row_stride + k * plan.left_depth_stride
                )
                right = (
                    Pointer.at(plan.right, dtype)
                    + right_offset
                    + k * plan.right_depth_stride
                    + start * plan.right_column_stride
                )
                with when(packs & (in_stages | scratch[0].differs(task // down))):
                    scratch[0] = task // down
                    for column, width in blocks(0, columns, panel):
                        strides = plan.right_depth_stride, plan.right_column_stride
                        run(
                            plan.copy,
                            packed + column * depth,
                            panel,
                            right + column * strides[1],
                            *strides,
                            depth,
                            width,
                            1,
                        )
                for row, height in blocks(0, rows, plan.strip):
                    for column, width in blocks(0, columns, panel):
                        out = sums + where(in_stages, column * plan.row_block + row * panel, 0)
                        a = left + row * plan.left_row_stride, plan.left_row_stride, plan.left_depth_stride
                        b = (
                            Pointer.either(packs, packed + column * depth, right + column),
                            where(packs, panel, plan.right_depth_stride),
                        )
                        run(plan.multiply, out, panel, *a, *b, height, width, depth, (k > 0).astype(int64))
                        with when((k + depth).equals(plan.depth)):
                            block = top + row, top + row + height, start + column, start + column + width
                            run(plan.body, rest + plan.body_words, matrix, *block, 0, 0, out, panel)

    define(product)


def _evenly(size: int, limit: int, multiple: int) -> int:
    """A block size near `limit`, or below, that cuts `size` into nearly equal blocks."""
    block: int = round_up(ceil_divide(size, ceil_divide(size, max(limit, multiple))), multiple)
    return block


def product_launch(kernel: Loop, target: Target, threads: int) -> Launch:
    assert kernel.product
    (left, right), body = kernel.product, body_of(kernel)
    dtype, (rows, columns), depth = left.dtype, kernel.shape[-2:], left.shape[-1]
    lanes, matrices = target.lanes(dtype), kernel.size // (rows * columns)
    panel = panel_vectors(target) * lanes
    depth_block = _evenly(depth, _DEEPEST, 16)
    column_block = _evenly(columns, _PACKED_BYTES // (depth_block * dtype.itemsize) // panel * panel, panel)
    sharers = ceil_divide(threads, matrices)
    if rows <= 128 * sharers:  # with so few rows, packing is too large a part to be repeated by each thread
        column_block = min(column_block, _evenly(columns, ceil_divide(columns, 2 * sharers), panel))
    row_block = _evenly(rows, 192 if depth > depth_block else _STRIP, _STRIP)
    packs = right.strides[-1] != 1 or columns % lanes != 0 or rows > _STRIP
    lead = leading_axes(kernel.shape, kernel.product)
    plan = _Plan(
        multiply_code(dtype),
        copy_code(dtype),
        body.code,
        len(lead),
        left,
        *left.strides[-2:],
        right,
        *right.strides[-2:],
        rows,
        columns,
        depth,
        row_block,
        column_block,
        depth_block,
        _STRIP,
        int(packs),
    )
    return Launch(
        f"matmul {left.shape} @ {right.shape} {body.name}",
        Code("product", generate_product, (dtype,)),
        [*plan, *lead, *body.words],
        matrices * ceil_divide(rows, row_block) * ceil_divide(columns, column_block),
        matrices * ceil_divide(columns, lanes) * ((rows + 4) * depth // 2 + rows * body.cost),
        (depth_block + row_block) * round_up(column_block, panel) * dtype.itemsize,
    )
