"""Fused loops: the blocks of rows and columns are the tasks, and one driver serves every body."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from tabane.compiler.kernels import Loop
from tabane.devices.cpu.kernels.body import body_of
from tabane.devices.cpu.language import Pointer, Value, function, loop, run, smaller, where
from tabane.devices.cpu.launches import Code, Launch, Tasks, ceil_divide, read, vector_count, working_space
from tabane.ir.lengths import typical
from tabane.ir.types import int64

_TASK_ELEMENTS = 4096


class _Grid(NamedTuple):
    """An axis with totals is cut into a given number of parts, and any other into blocks of a given size."""

    body: Any
    rows: Any
    row_parts: Any
    row_block: Any
    columns: Any
    column_parts: Any
    column_block: Any


def _cut(extent: Value, parts: Value, block: Value) -> tuple[Value, Value]:
    """The number of blocks, and their size."""
    either = ceil_divide(extent, where(parts > 0, parts, block))
    return where(parts > 0, parts, either), where(parts > 0, either, block)


def generate_driver() -> None:
    @function
    def driver(words: Pointer, first: Value, last: Value, scratch: Pointer) -> None:
        grid, body_words = read(_Grid, words)
        down, height = _cut(grid.rows, grid.row_parts, grid.row_block)
        across, width = _cut(grid.columns, grid.column_parts, grid.column_block)
        for task in loop(first, last):
            matrix, row_part, column_part = task // across // down, task // across % down, task % across
            rows = (smaller((row_part + i) * height, grid.rows) for i in (0, 1))
            columns = (smaller((column_part + i) * width, grid.columns) for i in (0, 1))
            run(grid.body, body_words, matrix, *rows, *columns, row_part, column_part, working_space(scratch, int64), 0)


def loop_launch(kernel: Loop) -> Launch:
    body, (*lead, rows, columns) = body_of(kernel), kernel.shape
    strided = any(abs(view.strides[-1]) > 1 for view in (*kernel.reads(), *kernel.writes()))
    # Narrow blocks let a transposed access use the rest of each cache line before it is evicted.
    column_block = 64 if strided and rows >= 16 and not kernel.column_parts else _TASK_ELEMENTS
    row_block = ceil_divide(_TASK_ELEMENTS, min(typical(columns), column_block))
    down = (kernel.row_parts, 1) if kernel.row_parts else (rows, row_block)
    across = (kernel.column_parts, 1) if kernel.column_parts else (columns, column_block)
    grid = _Grid(body.code, rows, kernel.row_parts, row_block, columns, kernel.column_parts, column_block)
    return Launch(
        f"loop {kernel.shape} {body.name or 'copy'}",
        Code("driver", generate_driver),
        [*grid, *body.words],
        Tasks(math.prod(lead), *down, *across),
        body.cost * math.prod(lead) * rows * vector_count(columns, 16),
        body.scratch * (columns + 16) if kernel.column_parts == 1 else 0,
    )
