"""Host memory: aligned, untyped buffers from a bounded pool."""

from __future__ import annotations

import contextlib
import ctypes
from collections import deque
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tabane.ir.types import Array, Type
from tabane.runtime.queue import queue

ALIGNMENT = 64
_IDLE_LIMIT = 512 << 20
_TRIM_EVERY = 16 << 20  # bytes allocated


class _Pool:
    """Freed blocks by size class. Reusing one saves its page faults, which cost more than most kernels.

    A class never holds more than the limit. Their total is brought back under it by `trim`.
    """

    __slots__ = ("allocated", "blocks", "trim_at")

    def __init__(self) -> None:
        self.blocks: dict[int, deque[tuple[Array, int]]] = {}
        self.allocated = 0  # a running total, never decreased
        self.trim_at = 0

    @property
    def idle(self) -> int:
        return sum(size * len(free) for size, free in self.blocks.copy().items())

    def trim(self) -> None:
        """Halves every class until they fit, so that the sizes which are no longer used die out."""
        self.trim_at = self.allocated + _TRIM_EVERY
        while self.idle > _IDLE_LIMIT:
            for free in list(self.blocks.values()):
                with contextlib.suppress(IndexError):  # another thread took the rest
                    for _ in range((len(free) + 1) // 2):
                        free.popleft()


pool = _Pool()


@lru_cache(4096)
def _size_class(nbytes: int) -> tuple[int, deque[tuple[Array, int]]]:
    """The size of the block for `nbytes`, which is at most an eighth or a cache line more, and the idle ones."""
    size = nbytes + -nbytes % max(1 << nbytes.bit_length() >> 4, ALIGNMENT) or ALIGNMENT
    if size > _IDLE_LIMIT:
        return nbytes, deque(maxlen=0)
    return size, pool.blocks.setdefault(size, deque(maxlen=min(_IDLE_LIMIT // size, 8192)))


class Buffer:
    """At least `nbytes` of uninitialised memory. Values share one only when none of them will be overwritten."""

    # Python discards what a finalizer raises, even Ctrl-C. So each Buffer's is a built-in, which runs no bytecode.
    __slots__ = ("__del__", "__weakref__", "address", "block", "nbytes")

    def __init__(self, nbytes: int) -> None:
        size, free = _size_class(nbytes)
        try:
            self.block, self.address = entry = free.pop()
        except IndexError:
            self.block, self.address = entry = aligned_block(size)
        self.nbytes = nbytes
        self.__del__ = partial(free.append, entry)
        pool.allocated += nbytes
        if pool.allocated > pool.trim_at:
            pool.trim()

    def view(self, type: Type) -> Array:
        """The contents as an array, which is valid only while the Buffer lives."""
        if (unfinished := queue.unfinished) and self in unfinished.writes:
            queue.synchronize()
        return np.ndarray(type.shape, type.dtype, self.block)

    def export(self, type: Type) -> Array:
        """The contents as a read-only array that keeps the Buffer alive, and so unchanged."""
        self.view(type)  # waits until it has been written
        return np.asarray(_Export(self)).view(type.dtype).reshape(type.shape)

    @staticmethod
    def holding(array: Array, type: Type) -> Buffer:
        """A copy of `array`, converted to `type`."""
        buffer = Buffer(array.size * type.dtype.itemsize)
        np.ndarray(type.shape, type.dtype, buffer.block)[...] = array
        return buffer


class _Export:
    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self.__array_interface__: dict[str, Any] = {
            "shape": (buffer.nbytes,),
            "typestr": "|u1",
            "data": (buffer.address, True),
            "version": 3,
        }


def array_at(address: int, type: Type) -> Array:
    """The memory at an address, as an array that does not keep it alive."""
    return np.ndarray(type.shape, type.dtype, memoryview((ctypes.c_char * type.nbytes).from_address(address)))


def size_in_words(nbytes: int) -> str:
    units = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
    power = min(max(nbytes.bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{nbytes / 1024**power:.4g} {units[power]}"


def aligned_block(nbytes: int) -> tuple[Array, int]:
    """Fresh memory that starts on a cache line, and its address."""
    try:
        raw = np.empty(nbytes + ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):  # NumPy raises the second for a size beyond 63 bits
        raise MemoryError(
            f"there is not enough memory for another {size_in_words(nbytes)}; "
            "check the shapes for an unintended broadcast, or use a smaller batch or model."
        ) from None
    address = raw.ctypes.data
    skip = -address % ALIGNMENT
    return raw[skip : skip + nbytes], address + skip


class Arena:
    """Memory for one run's temporaries, shared by all the runs on a queue. It shrinks when it has long been too big."""

    _PATIENCE = 256  # runs

    def __init__(self) -> None:
        self._resize(0)

    def _resize(self, nbytes: int) -> None:
        self._nbytes, self._block = -1, None  # freed first, so that two are never held
        self._block, self._address = aligned_block(nbytes)
        self._nbytes, self._small_runs = nbytes, 0

    def reserve(self, nbytes: int) -> int:
        """The address of at least `nbytes`, which are the caller's until the next call."""
        if nbytes > self._nbytes or self._small_runs > self._PATIENCE:
            self._resize(nbytes)
        self._small_runs = self._small_runs + 1 if self._nbytes > 4 * nbytes + (32 << 20) else 0
        return self._address
