"""Sliding windows, which convolution and pooling share. Arrays are (..., *spatial axes, channels)."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tabane.ir.movement import concat, replaced, slice as sliced
from tabane.ir.node import Node
from tabane.ir.sources import full
from tabane.ir.types import Array, Shape


class Window(NamedTuple):
    """Along one axis, tap `t` of step `i` is at `i * stride + t * dilation - before`, which may be outside `size`."""

    size: int
    taps: int
    steps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0

    @property
    def span(self) -> int:
        """From the first tap of the first step to the last tap of the last."""
        return (self.steps - 1) * self.stride + (self.taps - 1) * self.dilation + 1


Windows = tuple[Window, ...]


def sizes_of(windows: Windows) -> Shape:
    return tuple(window.size for window in windows)


def taps_of(windows: Windows) -> Shape:
    return tuple(window.taps for window in windows)


def steps_of(windows: Windows) -> Shape:
    return tuple(window.steps for window in windows)


def each_tap(windows: Windows) -> Iterator[Shape]:
    return itertools.product(*map(range, taps_of(windows)))


def overlap(windows: Windows, tap: Shape) -> tuple[Any, Any]:
    """NumPy indices of the steps at which a tap is inside the array, and of the places where it then is."""
    steps, places = [], []
    for window, t in zip(windows, tap):
        at: Array = np.arange(window.steps) * window.stride + t * window.dilation - window.before
        (inside,) = np.nonzero((at >= 0) & (at < window.size))
        steps.append(slice(inside[0], inside[-1] + 1) if inside.size else slice(0))
        places.append(slice(at[inside[0]], at[inside[-1]] + 1, window.stride) if inside.size else slice(0))
    return (..., *steps, slice(None)), (..., *places, slice(None))


def framed(x: Node, axis: int, before: int, size: int) -> Node:
    """`size` elements along `axis`, of which `x` starts at `before`. Zeros are added, and what overhangs is cut."""
    start, stop = max(before, 0), min(before + x.shape[axis], size)
    if start >= stop:
        return full(replaced(x.shape, axis, size), 0, x.dtype)
    head, tail = ([full(replaced(x.shape, axis, n), 0, x.dtype)] if n else [] for n in (start, size - stop))
    return concat(*head, sliced(x, axis=axis, start=start - before, count=stop - start, step=1), *tail, axis=axis)
