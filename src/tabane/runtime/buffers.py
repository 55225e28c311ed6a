"""Host memory: aligned, untyped buffers from a bounded pool."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from tabane.ir.types import Array, Type
from tabane.runtime.queue import queue

ALIGNMENT = 64
_IDLE_LIMIT = 512 << 20


class _Pool:
    """Freed blocks by size. Reusing one saves its page faults, which cost more than most kernels."""

    __slots__ = ("allocated", "blocks", "idle")

    def __init__(self) -> None:
        self.blocks: dict[int, list[tuple[Array, int]]] = {}
        self.idle = 0
        self.allocated = 0  # a running total, never decreased


pool = _Pool()


class Buffer:
    """At least `nbytes` of uninitialised memory. Values share one only when none of them will be overwritten."""

    __slots__ = ("__weakref__", "address", "block", "nbytes")

    def __init__(self, nbytes: int) -> None:
        try:
            self.block, self.address = pool.blocks[nbytes].pop()
            pool.idle -= nbytes
        except LookupError:
            if pool.idle > _IDLE_LIMIT // 2 or len(pool.blocks) > 1024:  # the sizes in use have changed
                pool.blocks, pool.idle = {}, 0
            self.block, self.address = aligned_block(nbytes)
        self.nbytes = nbytes
        pool.allocated += nbytes

    def __del__(self, pool: _Pool = pool, limit: int = _IDLE_LIMIT) -> None:
        try:
            nbytes = self.nbytes
        except AttributeError:  # the allocation failed
            return
        if pool.idle + nbytes <= limit:
            free = pool.blocks.setdefault(nbytes, [])
            if len(free) < 1024:
                pool.idle += nbytes
                free.append((self.block, self.address))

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


def aligned_block(nbytes: int) -> tuple[Array, int]:
    """Fresh memory that starts on a cache line, and its address."""
    raw = np.empty(nbytes + ALIGNMENT, np.uint8)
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
