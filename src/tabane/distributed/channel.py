"""A group's MPI communicator, and the checks that turn a disagreement between ranks into an error."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np

from tabane.distributed.collectives import as_bytes
from tabane.distributed.engine import CommunicationError, Engine, Steps, Work
from tabane.distributed.routes import Messages, Route, SharedMemory
from tabane.ir.types import Array, Type

if TYPE_CHECKING:
    from mpi4py import MPI

T = TypeVar("T")

_HEADER, _DIGEST = 192, 8  # bytes
_SHARED_FROM = 32 << 10  # bytes; a group that only sends less never maps memory
_LONGEST_MESSAGE = 1 << 30  # before version 4, MPI counts in 32 bits
shared_routes: list[SharedMemory] = []  # in the order of their making, which is the one to close them in


class Channel:
    """
    Args:
        members: each one's rank in the world.
        nodes: for each rank of the world, a number that those on its node share.
    """

    def __init__(
        self, engine: Engine, communicator: MPI.Intracomm, name: str, members: Sequence[int], nodes: Sequence[int]
    ) -> None:
        self.engine, self.name, self.members, self._nodes = engine, name, members, nodes
        self._communicator, self._rank = communicator, communicator.rank
        self._others = frozenset(members) - {members[self._rank]}
        self._messages = Messages(communicator)
        self._shared: SharedMemory | None = None
        self.is_on_one_node = len({nodes[member] for member in members}) == 1

    def collective(self, what: str, body: Callable[[], Steps[T]]) -> Work[T]:
        """Runs `body` once every rank has come with the same `what`."""

        def steps() -> Steps[T]:
            yield from self._agree(what)
            return (yield from body())

        return self.engine.issue(steps(), f"{what} in the group {self.name!r}", self._others, ordered=True)

    def message(self, what: str, peer: int, steps: Steps[T]) -> Work[T]:
        return self.engine.issue(steps, f"{what} in the group {self.name!r}", [self.members[peer]], ordered=False)

    def route(self, nbytes: int) -> Route:
        """The first call for many bytes is collective."""
        if nbytes < _SHARED_FROM or not self.is_on_one_node:
            return self._messages
        if self._shared is None:
            self._shared = SharedMemory(self._communicator)
            shared_routes.append(self._shared)
        return self._shared

    def broadcast(self, array: Array, root: int) -> Steps[Array]:
        for piece in _pieces(array):
            yield [self._communicator.Ibcast(piece, root)]
        return array

    def transfer(
        self, what: str, outgoing: Mapping[int, Array], incoming: Mapping[int, Array], tag: int
    ) -> Steps[None]:
        """Sends arrays to some ranks, and fills others from some. What arrives must be of the expected size."""
        from mpi4py import MPI

        communicator = self._communicator
        sends = [communicator.Isend(piece, to, tag) for to, array in outgoing.items() for piece in _pieces(array)]
        receipts = [
            _Receipt(communicator.Irecv(piece, source, tag), MPI.Status(), source, len(piece))
            for source, array in incoming.items()
            for piece in _pieces(array)
        ]
        yield [*sends, *receipts]  # type: ignore[list-item]
        if failure := next((receipt for receipt in receipts if receipt.problem), None):
            expected = incoming[failure.source]
            raise CommunicationError(
                f"{what} in the group {self.name!r} expected {Type(expected.shape, expected.dtype)} "
                f"({expected.nbytes} bytes) from rank {self.members[failure.source]}, which sent {failure.problem}."
            )

    def split(self, members: Sequence[int], name: str) -> Steps[Channel]:
        """The channel of these ranks of the group, among which is this one."""
        yield from ()
        communicator = cast("MPI.Intracomm", self._communicator.Split(members[0], members.index(self._rank)))
        return Channel(self.engine, communicator, name, [self.members[x] for x in members], self._nodes)

    def subset(self, members: Sequence[int], name: str) -> Steps[Channel]:
        """The same, but only those ranks call it."""
        yield from ()
        everyone = self._communicator.Get_group()
        communicator = self._communicator.Create_group(chosen := everyone.Incl(list(members)))
        everyone.Free()
        chosen.Free()
        return Channel(self.engine, communicator, name, [self.members[x] for x in members], self._nodes)

    def close(self) -> Steps[None]:
        yield from ()
        if self._shared:
            shared_routes.remove(self._shared)
            self._shared.close()
        self._communicator.Free()

    def has_message(self, source: int, tag: int) -> bool:
        what = f"a message in the group {self.name!r}"
        return self.engine.probe(lambda: self._communicator.Iprobe(source, tag), what, self.members[source])

    def _agree(self, what: str) -> Steps[None]:
        """Every collective starts with this same one, so different ones meet here and not inside MPI."""
        text = what.encode()
        if len(text) > _HEADER:
            text = text[: _HEADER - 3 * _DIGEST] + b"... " + hashlib.sha256(text).hexdigest()[: 2 * _DIGEST].encode()
        own, headers = text.ljust(_HEADER), bytearray(_HEADER * len(self.members))
        yield [self._communicator.Iallgather(own, headers)]
        if headers != own * len(self.members):
            callers: dict[str, int] = {}
            for member, start in zip(self.members, range(0, len(headers), _HEADER)):
                callers.setdefault(headers[start : start + _HEADER].decode(errors="replace").rstrip(), member)
            calls = ", but ".join(f"rank {member} called {call}" for call, member in list(callers.items())[:3])
            raise CommunicationError(
                f"the ranks of the group {self.name!r} disagree: {calls}. All must make the same calls in one order."
            )


class _Receipt:
    """A receive's request, which notes a message of the wrong size."""

    def __init__(self, request: MPI.Request, status: MPI.Status, source: int, nbytes: int) -> None:
        self.source, self.problem = source, ""
        self._request, self._status, self._nbytes = request, status, nbytes

    def Test(self) -> bool:
        from mpi4py import MPI

        try:
            if not self._request.Test(self._status):
                return False
        except MPI.Exception as error:
            if error.Get_error_class() != MPI.ERR_TRUNCATE:
                raise
            self.problem = "more"
        else:
            self.problem = "" if self._status.count == self._nbytes else f"{self._status.count} bytes"
        return True


def _pieces(array: Array) -> list[Array]:
    """The last is short, or even empty, so that two arrays of different sizes differ in some piece."""
    return np.split(as_bytes(array), range(_LONGEST_MESSAGE, array.nbytes + 1, _LONGEST_MESSAGE))
