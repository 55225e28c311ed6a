"""The two ways in which a group's ranks hand each other one round of bytes: messages, and memory that they share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from tabane.distributed.engine import Steps
from tabane.ir.types import Array

if TYPE_CHECKING:
    from mpi4py import MPI

_MESSAGE_ROUND, _LEAST_MESSAGE = 16 << 20, 16 << 10  # bytes for all ranks together, and for each
_SLOT = 1 << 20  # it stays in cache between its writer and its readers
_LINE = 64


class Route(Protocol):
    """Both operations give a row for each rank, which is valid until the next but one. A row may end in padding.

    Attributes:
        width: the most bytes in a row.
    """

    width: int

    def scatter(self, parts: Sequence[Array]) -> Steps[Sequence[Array]]:
        """Hands each other rank its part. The first part is the longest, and this rank's own row is undefined."""

    def share(self, part: Array, longest: int) -> Steps[Sequence[Array]]:
        """Hands every rank the same part."""


class Messages:
    def __init__(self, communicator: MPI.Intracomm) -> None:
        self._communicator, self._rank, self._size = communicator, communicator.rank, communicator.size
        self.width = max(_MESSAGE_ROUND // self._size // _LINE * _LINE, _LEAST_MESSAGE)

    def scatter(self, parts: Sequence[Array]) -> Steps[Sequence[Array]]:
        outgoing, rows = np.empty((2, self._size, len(parts[0])), np.uint8)
        _pack(outgoing, parts, self._rank)
        yield [self._communicator.Ialltoall(outgoing, rows)]
        return list(rows)

    def share(self, part: Array, longest: int) -> Steps[Sequence[Array]]:
        rows = np.empty((self._size + 1, longest), np.uint8)
        rows[-1, : len(part)] = part
        yield [self._communicator.Iallgather(rows[-1], rows[:-1])]
        return list(rows[:-1])


class SharedMemory:
    """For the ranks of one node. Each writes to a slot of its own, and after a barrier reads the others' in place.

    Rounds alternate between two slots, so one barrier is enough: whoever has passed it knows that all have finished
    reading the round before.
    """

    def __init__(self, communicator: MPI.Intracomm) -> None:
        from mpi4py import MPI

        self._communicator, self._rank, size = communicator, communicator.rank, communicator.size
        self.width = _SLOT // size // _LINE * _LINE
        self._window = MPI.Win.Allocate_shared(2 * size * self.width, comm=communicator)
        self._window.Lock_all(MPI.MODE_NOCHECK)
        memory = [np.asarray(self._window.Shared_query(rank)[0], np.uint8) for rank in range(size)]
        self._slots, self._other_slots = zip(*(x[: 2 * size * self.width].reshape(2, size, -1) for x in memory))

    def scatter(self, parts: Sequence[Array]) -> Steps[Sequence[Array]]:
        _pack(self._slots[self._rank], parts, self._rank)
        return (yield from self._turn(self._rank))

    def share(self, part: Array, longest: int) -> Steps[Sequence[Array]]:
        self._slots[self._rank][0, : len(part)] = part
        return (yield from self._turn(0))

    def close(self) -> None:
        self._window.Unlock_all()
        self._window.Free()

    def _turn(self, row: int) -> Steps[Sequence[Array]]:
        self._window.Sync()
        yield [self._communicator.Ibarrier()]
        self._window.Sync()
        self._slots, self._other_slots = self._other_slots, self._slots
        return [slot[row] for slot in self._other_slots]


def _pack(rows: Array, parts: Sequence[Array], own: int) -> None:
    for rank, part in enumerate(parts):
        if rank != own:
            rows[rank, : len(part)] = part
