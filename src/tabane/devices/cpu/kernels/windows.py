"""What the kernels of sliding windows share. Arrays are (..., examples, *spatial axes, contiguous channels)."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tabane.compiler.views import View
from tabane.devices.cpu.language import Operand, Pointer, Value, loop
from tabane.devices.cpu.launches import Word, read
from tabane.ir.types import DType, uint64
from tabane.ir.windows import Window, Windows

Axis = Any  # a Window whose fields are Values


class Image(NamedTuple):
    start: Pointer
    strides: list[Value]  # of the examples, and of each spatial axis

    def at(self, *index: Value | int) -> Pointer:
        pointer = self.start
        for position, stride in zip(index, self.strides):
            pointer += stride * position
        return pointer

    def moved(self, offset: Value) -> Image:
        return Image(self.start + offset, self.strides)


def window_words(windows: Windows, views: Sequence[View]) -> list[Word]:
    """What `read_windows` reads."""
    words: list[Word] = [word for window in windows for word in window]
    for view in views:
        words += [view, *view.strides[-len(windows) - 2 : -1]]
    return words


def read_windows(words: Pointer, rank: int, dtypes: Sequence[DType]) -> tuple[list[Axis], list[Image], Pointer]:
    axes, images = [], []
    for _ in range(rank):
        axis, words = read(Window, words)
        axes.append(axis)
    for dtype in dtypes:
        images.append(Image(Pointer.at(words[0], dtype), [words[1 + i] for i in range(rank + 1)]))
        words += rank + 2
    return axes, images, words


def unravelled(index: Value, extents: Sequence[Value]) -> list[Value]:
    """A row-major index as one position more than there are `extents`: the first is unbounded."""
    positions = []
    for extent in reversed(extents):
        positions.append(index % extent)
        index //= extent
    return [index, *reversed(positions)]


def nested(extents: Sequence[Operand]) -> Iterator[tuple[Value, ...]]:
    """Loops within loops."""
    if not extents:
        yield ()
        return
    for outer in loop(0, extents[0]):
        for inner in nested(extents[1:]):
            yield outer, *inner


def place_of(axis: Axis, step: Value | int, tap: Value | int) -> Value:
    place: Value = axis.stride * step + axis.dilation * tap - axis.before
    return place


def is_within(place: Value, size: Value) -> Value:
    """0 <= place < size, in one comparison."""
    return place.astype(uint64) < size.astype(uint64)


def all_within(places: Sequence[Value], sizes: Sequence[Value], start: Value) -> Value:
    for place, size in zip(places, sizes):
        start &= is_within(place, size)
    return start
