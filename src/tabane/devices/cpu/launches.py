"""Launches: a kernel with its arguments, which are 64-bit words. Python packs them and generated code reads them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from tabane.compiler.views import View
from tabane.devices.cpu.language import Pointer, Value, Variable, loop
from tabane.ir.lengths import padded
from tabane.ir.types import DType, Shape, int64, uint8

# Scratch memory starts with a tag, which is -1 whenever a thread joins a launch. A kernel can note there what the
# rest of its scratch holds, so that its next task finds it.
SCRATCH_HEADER = 64
THREAD_NUMBER = 1  # the word after the tag

_Count = TypeVar("_Count", int, Value)
_Fields = TypeVar("_Fields", bound=tuple[Any, ...])


class Code(NamedTuple):
    """A function, and how to generate the module that defines it: `generator(*arguments)`."""

    function: str
    generator: Callable[..., None]
    arguments: tuple[Any, ...] = ()


# A View stands for the address of its first element, and a Code for that of its function.
Word = int | View | Code


class Tasks(NamedTuple):
    """How many there are: `number` times the blocks of two extents. Only the blocks cannot be Lengths."""

    number: int
    rows: int = 1
    row_block: int = 1
    columns: int = 1
    column_block: int = 1


class Launch(NamedTuple):
    """`code(words, first task, last task, scratch)` does independent tasks, and returns 0 unless it fails."""

    name: str
    code: Code
    words: list[Word]
    tasks: Tasks
    work: int  # roughly, its cycles on one core
    scratch: int = 0  # bytes for each thread


def read(fields: type[_Fields], words: Pointer) -> tuple[_Fields, Pointer]:
    """A NamedTuple's fields from the start of `words`, and the words that follow."""
    record: Any = fields
    return record(*(words[i] for i in range(len(record._fields)))), words + len(record._fields)


def working_space(scratch: Pointer, dtype: DType) -> Pointer:
    return (scratch.to(uint8) + SCRATCH_HEADER).to(dtype)


def leading_axes(shape: Shape, views: Sequence[View]) -> list[Word]:
    """The words that `leading_offsets` reads: the axes before the last two, innermost first."""
    axes = [axis for axis in reversed(range(len(shape) - 2)) if shape[axis] > 1]
    return [len(axes), *(word for axis in axes for word in (shape[axis], *(view.strides[axis] for view in views)))]


def leading_offsets(words: Pointer, index: Value, count: int) -> list[Value]:
    """Where each of `count` views has matrix number `index`. The number of axes is not part of the code."""
    rest, offsets = Variable(index), [Variable(0) for _ in range(count)]
    for axis in loop(0, words[0]):
        entry = words.to(int64) + 1 + axis * (count + 1)
        position = rest.value % entry[0]
        rest.value //= entry[0]
        for i, offset in enumerate(offsets):
            offset.value += position * entry[1 + i]
    return [offset.value for offset in offsets]


def view_words(view: View) -> list[Word]:
    """Where a view starts, and the strides of its rows and columns."""
    return [view if view.storage else view.offset, *view.strides[-2:]]


def vector_count(size: int, lanes: int) -> int:
    """For estimates of work: the vectors that hold `size` elements, or for a Length at least that many."""
    return padded(size, lanes) // lanes


def ceil_divide(a: _Count, b: Any) -> _Count:
    quotient: _Count = (a + b - 1) // b
    return quotient


def round_up(a: _Count, multiple: Any) -> _Count:
    rounded: _Count = ceil_divide(a, multiple) * multiple
    return rounded
