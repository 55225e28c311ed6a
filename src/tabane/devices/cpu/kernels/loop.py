"""Fused loops: the blocks of rows and columns are the tasks, and one driver serves every body."""

from __future__ import annotations

from typing import Any, NamedTuple

from tabane.compiler.kernels import Loop
from tabane.devices.cpu.kernels.body import body_of
from tabane.devices.cpu.language import Pointer, Value, function, loop, run, smaller
from tabane.devices.cpu.launches import Code, Launch, ceil_divide, read, round_up, working_space
from tabane.ir.types import int64

_TASK_ELEMENTS = 4096


class _Blocks(NamedTuple):
    body: Any
    rows: Any
    columns: Any
    row_block: Any
    column_block: Any


def generate_driver() -> None:
    @function
    def driver(words: Pointer, first: Value, last: Value, scratch: Pointer) -> None:
        grid, body_words = read(_Blocks, words)
        across, down = ceil_divide(grid.columns, grid.column_block), ceil_divide(grid.rows, grid.row_block)
        for task in loop(first, last):
            matrix, row_part, column_part = task // across // down, task // across % down, task % across
            row, column = row_part * grid.row_block, column_part * grid.column_block
            last_row, last_column = (
                smaller(row + grid.row_block, grid.rows),
                smaller(column + grid.column_block, grid.columns),
            )
            space = working_space(scratch, int64)
            run(grid.body, body_words, matrix, row, last_row, column, last_column, row_part, column_part, space, 0)


def loop_launch(kernel: Loop) -> Launch:
    body, (rows, columns) = body_of(kernel), kernel.shape[-2:]
    strided = any(abs(view.strides[-1]) > 1 for view in (*kernel.reads(), *kernel.writes()))
    # Narrow blocks let a transposed access use the rest of each cache line before it is evicted.
    column_block = kernel.column_block or min(columns, 64 if strided and rows >= 16 else _TASK_ELEMENTS)
    row_block = kernel.row_block or ceil_divide(_TASK_ELEMENTS, column_block)
    tasks = kernel.size // (rows * columns) * ceil_divide(rows, row_block) * ceil_divide(columns, column_block)
    return Launch(
        f"loop {kernel.shape} {body.name or 'copy'}",
        Code("driver", generate_driver),
        [*_Blocks(body.code, rows, columns, row_block, column_block), *body.words],
        tasks,
        body.cost * (kernel.size // columns) * ceil_divide(columns, 16),
        body.scratch * round_up(column_block, 16),
    )
