"""The memory of one batch: an address for each value, and for each cotangent."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from tabane.ir.types import Array, DType, int64
from tabane.runtime.buffers import ALIGNMENT, Buffer
from tabane.runtime.device import BLOCK_BYTES, Device
from tabane.tensors.autobatch.arrays import CallArrays, integers
from tabane.tensors.autobatch.traits import NUMBER_DTYPES

_data = operator.attrgetter("data")
_data_address = operator.attrgetter("data.address")


def roomy_buffer(nbytes: int) -> Buffer:
    """Sizes are rounded up by at most a quarter, so that the pool has one that a similar batch left."""
    return Buffer(nbytes + -nbytes % max(1 << nbytes.bit_length() >> 3, 4096))


def address_of(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


class Blocks:
    """A table of blocks to copy or add, of which any range can be done."""

    def __init__(
        self, device: Device, sources: Any, destinations: Any, nbytes: Any, adding: DType | None = None
    ) -> None:
        self._table = table = np.empty((*np.shape(sources), 3), int64)
        table[..., 0], table[..., 1], table[..., 2] = sources, destinations, nbytes
        self._address, self._move, self._adding = address_of(table), device.move_blocks, adding
        self._width = table.shape[1] if table.ndim == 3 else 1

    def move(self, start: int = 0, stop: int | None = None) -> None:
        if count := ((len(self._table) if stop is None else stop) - start) * self._width:
            self._move(self._address + start * self._width * BLOCK_BYTES, count, self._adding)


class Memory:
    """Space is first reserved, as offsets, and then allocated in one piece.

    Attributes:
        addresses: each position's value.
        cotangents: where each position's cotangent is added up. For what lies in the piece, that is `mirror` away.
    """

    def __init__(self, arrays: CallArrays) -> None:
        self.size = self.base = self.mirror = 0
        self.addresses = np.zeros(len(arrays.nbytes), int64)
        self.cotangents = self.addresses
        self.unwritten: set[int] = set()  # cotangents that have not been zeroed, since one write may be all they get
        self.keep: list[object] = []
        self.addresses[arrays.buffers] = integers(
            map(_data_address, arrays.values[arrays.buffers]), len(arrays.buffers)
        )
        codes = arrays.codes[arrays.externals]
        for code, dtype in NUMBER_DTYPES.items():
            if len(positions := arrays.externals[codes == code]):
                numbers = np.fromiter(map(_data, arrays.values[positions]), dtype, len(positions))
                self.addresses[positions] = np.arange(len(positions)) * dtype.itemsize + self.hold(numbers)

    def hold(self, array: Array) -> int:
        self.keep.append(array)
        return address_of(array)

    def temporary(self, nbytes: int) -> int:
        self.keep.append(buffer := Buffer(nbytes))
        return buffer.address

    def reserve(self, nbytes: int) -> int:
        start = self.size
        self.size += nbytes + -nbytes % ALIGNMENT
        return start
