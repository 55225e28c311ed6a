"""Storage, and strided views of it. Movement primitives become views, so they cost nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tabane.ir import inverse_permutation
from tabane.ir.types import DType, Shape, Type, int64


class Storage:
    """Memory that has no address yet."""

    __slots__ = ("nbytes",)

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


class View(NamedTuple):
    """Element `i` is at `offset + i · strides`, counted in elements. Without storage, that position is the element.

    An axis of size 1 always has stride 0, so that equal views compare equal.
    """

    storage: Storage | None
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def dense(storage: Storage | None, type: Type) -> View:
        strides, step = [], 1
        for size in reversed(type.shape):
            strides.append(0 if size == 1 else step)
            step *= size
        return View(storage, type.dtype, type.shape, tuple(reversed(strides)))

    @staticmethod
    def fresh(type: Type) -> View:
        return View.dense(Storage(type.nbytes), type)

    @staticmethod
    def iota(size: int) -> View:
        return View.dense(None, Type((size,), int64))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return self.storage is not None and self.strides == View.dense(None, Type(self.shape, self.dtype)).strides

    @property
    def has_rows(self) -> bool:
        """Whether the last axis is contiguous."""
        return self.strides[-1:] == (1,) or self.shape[-1:] in ((), (1,))

    @property
    def covers_storage(self) -> bool:
        return self.storage is not None and self.footprint * self.dtype.itemsize == self.storage.nbytes

    @property
    def footprint(self) -> int:
        """How many distinct elements it reaches."""
        return math.prod(size for size, stride in zip(self.shape, self.strides) if stride)

    @property
    def order(self) -> list[int]:
        """The axes as they lie in memory, slowest first. Those that it does not move along lead."""
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]) or -(1 << 62))

    def fresh_alike(self, dtype: DType) -> View:
        """New storage for the same shape, with the axes in the same order."""
        stored = View.fresh(Type(self.transposed(self.order).shape, dtype))
        return stored.transposed(inverse_permutation(self.order))

    def with_axes(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> View:
        strides = tuple([0 if size == 1 else stride for size, stride in zip(shape, strides)])
        return View(self.storage, self.dtype, tuple(shape), strides, self.offset + shift)

    def transposed(self, axes: Sequence[int]) -> View:
        return self.with_axes([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    @property
    def mT(self) -> View:
        rank = len(self.shape)
        return self.transposed([*range(rank - 2), rank - 1, rank - 2])

    def broadcast(self, shape: Shape) -> View:
        return self.with_axes(shape, (0,) * (len(shape) - len(self.shape)) + self.strides)

    def sliced(self, axis: int, start: int, count: int, step: int) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return self.with_axes(shape, strides, start * self.strides[axis])

    def reshaped(self, shape: Shape) -> View | None:
        """The same elements in row-major order, or None if strides cannot describe that."""
        if shape == self.shape:
            return self
        old = [(size, stride) for size, stride in zip(self.shape, self.strides) if size != 1]
        strides, left, stride = [], 1, 0  # `left` elements remain of the current run, `stride` apart
        for size in reversed(shape):
            while left % size:
                more, next_stride = old.pop()
                if left == 1:
                    stride = next_stride
                elif next_stride != stride * left:
                    return None
                left *= more
            strides.append(stride)
            left, stride = left // size, stride * size
        return self.with_axes(shape, strides[::-1])


def coalesced(shape: Shape, strides: Sequence[Shape]) -> Shape:
    """`shape` without its axes of size 1, and with neighbours merged wherever all of `strides` allow it."""
    merged: list[int] = []
    previous = -1
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        if merged and all(each[previous] == each[axis] * size for each in strides):
            merged[-1] *= size
        else:
            merged.append(size)
        previous = axis
    return tuple(merged)
