"""Which examples make each batch. It follows from the settings and the position alone, so resuming replays nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, zip_longest
from typing import NamedTuple

import numpy as np

from tabane.ir.types import Array

_MOST_MIXED = 8  # blocks that are shuffled together


@dataclass(frozen=True)
class Order:
    """One order of all the examples, cut into global batches, of which each rank takes a consecutive part."""

    examples: int
    batch_size: int
    shuffle: bool
    drop_last: bool
    seed: int
    rank: int
    world_size: int

    @property
    def share(self) -> int:
        """How many examples each rank reads in an epoch. All read equally many, or some would wait for ever."""
        if self.drop_last:
            return self.examples // (self.world_size * self.batch_size) * self.batch_size
        return -(-self.examples // self.world_size)

    def __len__(self) -> int:
        return -(-self.share // self.batch_size)

    def batches(self, epoch: int, first: int) -> Iterator[Array]:
        order = None
        if self.shuffle:
            order = np.arange(self.examples, dtype=np.min_scalar_type(self.examples))
            self._generator(epoch).shuffle(order)
        for done in range(first * self.batch_size, self.share, self.batch_size):
            size = min(self.batch_size, self.share - done)
            places = (done * self.world_size + self.rank * size + np.arange(size)) % self.examples
            yield places if order is None else order[places].astype(np.int64)

    def blocks_needed(self, epoch: int, first: int) -> list[int]:
        """The blocks that this rank reads, soonest first."""
        return []

    def _generator(self, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))


class Cover(NamedTuple):
    """A rank's batches, each with its part of those of some absent ranks. So the global batches stay the same."""

    order: Order
    absent: tuple[int, ...] = ()

    def batches(self, epoch: int, first: int) -> Iterator[Array]:
        for own, *others in zip(*(order.batches(epoch, first) for order in self._orders())):
            yield np.concatenate([own, np.concatenate(others)[self._part(len(own))]]) if others else own

    def blocks_needed(self, epoch: int, first: int) -> list[int]:
        needs = zip_longest(*(order.blocks_needed(epoch, first) for order in self._orders()))
        return list(dict.fromkeys(block for blocks in needs for block in blocks if block is not None))

    def weight(self, batch: int) -> float:
        """The size of a batch, over the mean of those of the ranks that are present."""
        order = self.order
        size = min(order.batch_size, order.share - batch * order.batch_size)
        return (size + len(self._part(size))) * (order.world_size - len(self.absent)) / (size * order.world_size)

    def _orders(self) -> list[Order]:
        return [replace(self.order, rank=rank) for rank in (self.order.rank, *self.absent)]

    def _part(self, size: int) -> range:
        place = sum(rank not in self.absent for rank in range(self.order.rank))
        present = self.order.world_size - len(self.absent)
        return range(place % present, size * len(self.absent), present)


class _Piece(NamedTuple):
    block: int
    examples: range


@dataclass(frozen=True)
class BlockOrder(Order):
    """Each rank keeps one run of examples for all epochs, so that it never needs another rank's blocks.

    An epoch shuffles the blocks, and then the examples within groups of 1, 2, 4, ... blocks: the first batch waits for
    one block, and later ones are well mixed.
    """

    blocks: Sequence[int]

    def batches(self, epoch: int, first: int) -> Iterator[Array]:
        left, waiting = self.share - first * self.batch_size, np.empty(0, np.int64)
        for number, group, skipped in self._groups(epoch, first):
            order = np.concatenate([np.arange(piece.examples.start, piece.examples.stop) for piece in group])
            if self.shuffle:
                self._generator(epoch, self.rank, number).shuffle(order)
            waiting = np.concatenate([waiting, order[skipped:]])
            while 0 < (size := min(self.batch_size, left)) <= len(waiting):
                yield waiting[:size]
                left, waiting = left - size, waiting[size:]
        if left:  # this rank has one example fewer than others, so it reads its last twice
            yield np.append(waiting, order[-1])

    def blocks_needed(self, epoch: int, first: int) -> list[int]:
        groups = [*self._groups(epoch, first), *self._groups(epoch + 1, 0)]
        return list(dict.fromkeys(piece.block for _, group, _ in groups for piece in group))

    def _groups(self, epoch: int, first: int) -> Iterator[tuple[int, list[_Piece], int]]:
        """The groups from batch `first` on, each with its number and how many of its examples come before that."""
        pieces = self._own_pieces()
        if self.shuffle:
            pieces = [pieces[i] for i in self._generator(epoch, self.rank).permutation(len(pieces))]
        before, start, width = first * self.batch_size, 0, 1
        while group := pieces[start : start + width]:
            size = sum(len(piece.examples) for piece in group)
            if before < size or start + width >= len(pieces):
                yield start, group, max(before, 0)
            before, start = before - size, start + width
            width = min(2 * width, _MOST_MIXED if self.shuffle else 1)

    def _own_pieces(self) -> list[_Piece]:
        start, stop = (rank * self.examples // self.world_size for rank in (self.rank, self.rank + 1))
        edges = np.cumsum((0, *self.blocks)).clip(start, stop).tolist()
        return [_Piece(block, range(*ends)) for block, ends in enumerate(pairwise(edges)) if ends[0] < ends[1]]
