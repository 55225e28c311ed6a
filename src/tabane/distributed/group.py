"""A group of ranks, and what they can do together with NumPy arrays."""

from __future__ import annotations

import json
import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from tabane.distributed import collectives
from tabane.distributed.channel import Channel
from tabane.distributed.engine import Steps, Work, at_once
from tabane.ir.errors import DTypeError, ShapeError
from tabane.ir.types import DTYPES, Array, Shape, Type

traffic: Counter[str] = Counter()
"""The bytes of arrays that this rank has sent, by operation. Collectives count what a ring would send."""

_COLLECTIVE_TAG = 0  # those of `send` follow it


class Group:
    """Some ranks, numbered from 0. `init` gives the group of them all.

    Operations take C-contiguous arrays, and return at once. All but `send` and `receive` are collective: every rank of
    the group makes the same calls, with the same `name`, and they run in that order.
    """

    def __init__(self, name: str, rank: int = 0, channel: Channel | None = None) -> None:
        self.name, self.rank, self._channel = name, rank, channel
        self.size = len(channel.members) if channel else 1
        self.crosses_nodes = bool(channel and not channel.is_on_one_node)

    def __repr__(self) -> str:
        return f"<Group {self.name!r}: rank {self.rank} of {self.size}>"

    def __deepcopy__(self, memo: object) -> Group:
        return self

    @property
    def waited(self) -> float:
        """The seconds that this rank has spent waiting for operations, in any group."""
        return self._channel.engine.waited if self._channel else 0.0

    def split(self, color: int, key: int, name: str) -> Group:
        """The group of the ranks that give the same color, numbered in the order of their keys. It blocks."""
        choices = self.gather_objects([operator.index(color), operator.index(key)], name=f"split into {name}")
        members = sorted((x for x in range(self.size) if choices[x][0] == color), key=lambda x: choices[x][1])
        if not (channel := self._channel):
            return Group(name)
        part = channel.collective(_call("split", name), lambda: channel.split(members, name)).wait()
        return Group(name, members.index(self.rank), part if len(members) > 1 else None)

    def subgroup(self, members: Sequence[int], name: str) -> Group:
        """The group of these ranks. Only they call it, and it has no time limit, so they must just have agreed to."""
        if self.rank not in members or len({self._peer("subgroup", x) for x in members}) < len(members):
            raise ValueError(f"subgroup needs different ranks, and this one, {self.rank}, among them; got {members}.")
        if not (channel := self._channel) or len(members) == 1:
            return Group(name)
        part = channel.engine.issue(channel.subset(members, name), _call("subgroup", name), (), ordered=True).wait()
        return Group(name, members.index(self.rank), part)

    def close(self) -> None:
        """Gives back its communicator, of which MPI has few. It blocks, and nothing may use the group afterwards."""
        if channel := self._channel:
            channel.collective("close", channel.close).wait()

    def all_reduce(self, array: Array, op: str = "sum", *, name: str = "") -> Work[Array]:
        """In place. Every rank gets the same bits, in every run."""
        _check("all_reduce", array, is_written=True)
        if op not in collectives.REDUCTIONS:
            raise ValueError(f"all_reduce needs op to be 'sum' or 'max', got {op!r}.")
        if not (channel := self._channel):
            return at_once(array)
        traffic["all_reduce"] += 2 * array.nbytes * (self.size - 1) // self.size
        return channel.collective(
            f"{_call('all_reduce', name, array)} by {op}",
            lambda: collectives.all_reduce(channel.route(array.nbytes), self.rank, self.size, array, op),
        )

    def broadcast(self, array: Array, root: int = 0, *, name: str = "") -> Work[Array]:
        """In place."""
        _check("broadcast", array, is_written=self._peer("broadcast", root) != self.rank)
        if not (channel := self._channel):
            return at_once(array)
        traffic["broadcast"] += 0 if (self.rank + 1) % self.size == root else array.nbytes
        what = f"{_call('broadcast', name, array)} from its rank {root}"
        return channel.collective(what, lambda: channel.broadcast(array, root))

    def all_gather(self, array: Array, out: Array | None = None, *, name: str = "") -> Work[Array]:
        """Every rank's array, stacked. `array` may be `out[rank]`."""
        _check("all_gather", array)
        whole = _output("all_gather", out, (self.size, *array.shape), array)
        if not (channel := self._channel):
            whole[0] = array
            return at_once(whole)
        traffic["all_gather"] += array.nbytes * (self.size - 1)
        return channel.collective(
            _call("all_gather", name, array),
            lambda: collectives.all_gather(channel.route(whole.nbytes), self.rank, self.size, array, whole),
        )

    def reduce_scatter(self, array: Array, out: Array | None = None, *, name: str = "") -> Work[Array]:
        """The sum of every rank's `array[self.rank]`. `out` may be that row."""
        _check("reduce_scatter", array)
        if array.shape[:1] != (self.size,):
            raise ShapeError(f"reduce_scatter needs a row for each of {self.size} ranks, got shape {array.shape}.")
        own = _output("reduce_scatter", out, array.shape[1:], array)
        if not (channel := self._channel):
            own[...] = array[0]
            return at_once(own)
        traffic["reduce_scatter"] += own.nbytes * (self.size - 1)
        return channel.collective(
            _call("reduce_scatter", name, array),
            lambda: collectives.reduce_scatter(channel.route(array.nbytes), self.rank, self.size, array, own),
        )

    def all_to_all(self, arrays: Sequence[Array], rows: Sequence[int], *, name: str = "") -> Work[list[Array]]:
        """Sends each rank its array, and gives the one from each, which has so many rows."""
        for array in arrays:
            _check("all_to_all", array)
        kinds = {Type(x.shape[1:], x.dtype) if x.ndim else None for x in arrays}
        if not len(arrays) == len(rows) == self.size or len(kinds) > 1 or (row := kinds.pop()) is None:
            raise ShapeError(
                f"all_to_all needs {self.size} counts, and {self.size} arrays that differ only in their first axis; "
                f"got {len(rows)} counts and {[Type(x.shape, x.dtype) for x in arrays]}."
            )
        if rows[self.rank] != len(arrays[self.rank]):
            raise ShapeError(f"all_to_all expects {rows[self.rank]} rows from itself, got {len(arrays[self.rank])}.")
        received = [np.empty((count, *row.shape), row.dtype) for count in rows]
        received[self.rank][...] = arrays[self.rank]
        outgoing, incoming = ({r: x for r, x in enumerate(each) if r != self.rank} for each in (arrays, received))
        traffic["all_to_all"] += sum(x.nbytes for x in outgoing.values())
        return self._transfer(f"{_call('all_to_all', name)} of rows of {row}", outgoing, incoming, received)

    def exchange(self, array: Array, to: int | None, source: int | None, *, name: str = "") -> Work[Array | None]:
        """Sends an array to one rank, and gives the one of the same shape from another. Either rank may be None."""
        _check("exchange", array)
        outgoing = {} if to is None else {self._peer("exchange", to): array}
        incoming = {} if source is None else {self._peer("exchange", source): np.empty_like(array)}
        if (to == self.rank) != (source == self.rank):
            raise ValueError(f"exchange on rank {self.rank} needs both or neither of {to=} and {source=} to be it.")
        if to == self.rank:
            return self._transfer(f"{_call('exchange', name)} of {array.dtype}", {}, {}, array.copy())
        traffic["exchange"] += array.nbytes * len(outgoing)
        received = None if source is None else incoming[source]
        return self._transfer(f"{_call('exchange', name)} of {array.dtype}", outgoing, incoming, received)

    def send(self, array: Array, to: int, tag: int = 0, *, name: str = "") -> Work[Array]:
        """To the `receive` with the same tag. It holds up no other operation. Equal tags arrive in order."""
        _check("send", array)
        work = self._message("send", name, array, to, tag)
        traffic["send"] += array.nbytes
        return work

    def receive(self, shape: Shape, dtype: npt.DTypeLike, source: int, tag: int = 0, *, name: str = "") -> Work[Array]:
        _check("receive", array := np.empty(shape, dtype))
        return self._message("receive", name, array, source, tag)

    def has_message(self, source: int, tag: int = 0) -> bool:
        """Whether a `send` waits to be received. It raises if none does, and the sender's program has ended."""
        source, channel = self._peer("has_message", source), self._channel
        return bool(channel and channel.has_message(source, _COLLECTIVE_TAG + 1 + tag))

    def gather_objects(self, x: Any, *, name: str = "") -> list[Any]:
        """Every rank's value, after a round trip through JSON. It blocks."""
        text = np.frombuffer(json.dumps(x).encode(), np.uint8)
        if not (channel := self._channel):
            return [json.loads(text.tobytes())]

        def steps() -> Steps[list[Any]]:
            route, lengths = channel.route(0), np.empty(self.size, np.int64)
            yield from collectives.all_gather(route, self.rank, self.size, np.array(len(text), np.int64), lengths)
            texts = np.zeros((self.size, lengths.max()), np.uint8)
            texts[self.rank, : len(text)] = text
            yield from collectives.all_gather(route, self.rank, self.size, texts[self.rank], texts)
            return [json.loads(row[:length].tobytes()) for row, length in zip(texts, lengths)]

        return channel.collective(_call("gather_objects", name), steps).wait()

    def barrier(self, *, name: str = "") -> None:
        """Returns once every rank has called it."""
        self._transfer(_call("barrier", name), {}, {}, None).wait()

    def _transfer(self, what: str, outgoing: dict[int, Array], incoming: dict[int, Array], result: Any) -> Work[Any]:
        if not (channel := self._channel):
            return at_once(result)
        return channel.collective(
            what, lambda: _giving(result, channel.transfer(what, outgoing, incoming, _COLLECTIVE_TAG))
        )

    def _message(self, operation: str, name: str, array: Array, peer: int, tag: int) -> Work[Array]:
        if self._peer(operation, peer) == self.rank or not (channel := self._channel):
            raise ValueError(f"{operation} needs another rank of the group {self.name!r}, got its own, {peer}.")
        if operator.index(tag) < 0:
            raise ValueError(f"{operation} needs a tag of 0 or more, got {tag}.")
        what = f"{_call(operation, name, array)} with tag {tag}"
        outgoing, incoming = ({peer: array}, {}) if operation == "send" else ({}, {peer: array})
        steps = channel.transfer(what, outgoing, incoming, _COLLECTIVE_TAG + 1 + tag)
        return channel.message(what, peer, _giving(array, steps))

    def _peer(self, operation: str, rank: int) -> int:
        if not 0 <= operator.index(rank) < self.size:
            raise ValueError(f"{operation} needs a rank of the group {self.name!r}, below {self.size}; got {rank}.")
        return rank


def _giving(result: Any, steps: Steps[None]) -> Steps[Any]:
    yield from steps
    return result


def _call(operation: str, name: str, array: Array | None = None) -> str:
    of = "" if array is None else f" of {Type(array.shape, array.dtype)}"
    return f"{operation} {name!r}{of}" if name else operation + of


def _check(operation: str, array: Array, is_written: bool = False) -> None:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"{operation} needs a NumPy array, got a {type(array).__name__}; use np.array(x).")
    if array.dtype not in DTYPES:
        raise DTypeError(f"{operation} cannot send the dtype {array.dtype}; convert it with astype().")
    if not array.flags.c_contiguous or (is_written and not array.flags.writeable):
        problem = "is read-only" if array.flags.c_contiguous else "is not C-contiguous"
        raise ValueError(f"{operation} got an array of shape {array.shape} that {problem}; pass a copy.")


def _output(operation: str, out: Array | None, shape: Shape, like: Array) -> Array:
    if out is None:
        return np.empty(shape, like.dtype)
    _check(operation, out, is_written=True)
    if (given := Type(out.shape, out.dtype)) != (needed := Type(shape, like.dtype)):
        raise ShapeError(f"{operation} needs `out` to be {needed}, got {given}.")
    return out
