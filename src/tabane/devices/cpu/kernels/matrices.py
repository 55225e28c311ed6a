"""Strided matrices as generated code sees them: a kernel's operands, and temporaries in its scratch memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tabane.compiler.views import View
from tabane.devices.cpu.language import Operand, Pointer, Value, constant, loop, target
from tabane.devices.cpu.launches import Word, leading_axes, leading_offsets, round_up, view_words, working_space
from tabane.ir.types import DType


class Matrix(NamedTuple):
    start: Pointer
    row_stride: Operand
    column_stride: Operand = 1

    def at(self, row: Value | int) -> Matrix:
        return self._replace(start=self.start + row * self.row_stride)  # type: ignore[operator]

    def place(self, row: Value | int, column: Value | int = 0) -> Pointer:
        return self.at(row).start + column * self.column_stride  # type: ignore[operator]

    @property
    def T(self) -> Matrix:
        return Matrix(self.start, self.column_stride, self.row_stride)


def matrix_words(views: Sequence[View]) -> list[Word]:
    """What `read_matrices` reads, for views with the same leading axes."""
    return [*(word for view in views for word in view_words(view)), *leading_axes(views[0].shape, views)]


def read_matrices(words: Pointer, index: Value, dtypes: Sequence[DType]) -> list[Matrix]:
    """Matrix number `index` of each view."""
    offsets = leading_offsets(words + 3 * len(dtypes), index, len(dtypes))
    return [
        Matrix(Pointer.at(words[3 * i], dtype) + offset, words[3 * i + 1], words[3 * i + 2])
        for i, (dtype, offset) in enumerate(zip(dtypes, offsets))
    ]


class Workspace:
    """A thread's scratch memory, to carve up."""

    def __init__(self, scratch: Pointer, dtype: DType) -> None:
        self.free, self._lanes = working_space(scratch, dtype), target().lanes(dtype)

    def matrix(self, rows: Operand, columns: Value) -> Matrix:
        """Its rows are whole vectors."""
        start, padded = self.free, round_up(columns, self._lanes)
        self.free += padded * rows
        return Matrix(start, padded)


def clear(start: Pointer, count: Value) -> None:
    """Zeroes whole vectors."""
    lanes = target().lanes(start.dtype)
    for at in loop(0, count, lanes):
        (start + at).store(constant(0, start.dtype, lanes))
