"""What a language model remembers between calls while it generates, and what its layers share during one call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

import tabane as tb
from tabane import Tensor, nn
from tabane.ir.types import DType, Shape
from tabane.nn.functional import Routing
from tabane.runtime.device import Device


class Room(NamedTuple):
    """How much a Cache holds."""

    rows: int
    positions: int
    source_positions: int = 0  # for an encoder's output


class Remembering(nn.Module):
    """A layer that has arrays in the Cache."""

    recurrent = False  # whether every token changes them for good, so that a prompt cannot be padded

    def cache_shapes(self, room: Room) -> Sequence[Shape]:
        """Each begins with the axis of rows."""
        raise NotImplementedError


class Cache:
    """Buffers of a fixed size for each layer, with a row for each sequence. An atomic call overwrites them in place."""

    def __init__(self, shapes: Mapping[Remembering, Sequence[Shape]], dtype: DType, device: Device) -> None:
        self.buffers = {
            layer: [nn.Buffer(tb.tensor(np.zeros(shape, dtype), dtype, device)) for shape in each]
            for layer, each in shapes.items()
        }
        self.nbytes = sum(x.size for each in self.buffers.values() for x in each) * dtype.itemsize


@dataclass
class Pass:
    """One call of a model. With a cache, its ids are (rows, length), and continue the sequences that are there."""

    positions: Tensor  # of the ids: (length,), or with a cache (rows, length)
    cache: Cache | None = None
    row: Tensor | None = None  # the one row of the cache that the ids belong to, unless they are for all
    source: Tensor | None = None  # an encoder's output, unless the cache has it
    source_lengths: Tensor | None = None
    routings: list[Routing] = field(default_factory=list)  # from each mixture of experts

    def read(self, layer: Remembering) -> list[Tensor]:
        return [x if self.row is None else x[self.row][None] for x in self._buffers(layer)]

    def append(self, layer: Remembering, values: Sequence[Tensor]) -> None:
        """Writes (rows, length, ...) at the positions, whose axis is the second. The cost is that of `values`."""
        rows = tb.arange(len(self.positions), device=self.positions.device)[:, None] if self.row is None else self.row
        for x, new in zip(self._buffers(layer), values, strict=True):
            x.assign(x.at[rows, self.positions].set(new.astype(x.dtype)))

    def state(self, layer: Remembering) -> list[Tensor]:
        """A recurrent layer's arrays. They are zeros at position 0, whatever the row held before."""
        begins = self.positions[:, 0] == 0
        return [tb.where(begins.reshape(-1, *(1,) * (x.ndim - 1)), 0.0, x) for x in self.read(layer)]

    def replace(self, layer: Remembering, values: Sequence[Tensor]) -> None:
        for x, new in zip(self._buffers(layer), values, strict=True):
            x.assign(new if self.row is None else x.at[self.row].set(new[0].astype(x.dtype)))

    def _buffers(self, layer: Remembering) -> list[nn.Buffer]:
        assert self.cache
        return self.cache.buffers[layer]
