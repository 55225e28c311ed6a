"""The graph of calls and values. It is both the pending work and the tape.

References point only from a value to the call that made it, and from a call to its operands. So work that nobody
holds disappears by itself, and a value's reference count tells whether anything beyond a set of calls needs it.
"""

from __future__ import annotations

import itertools
import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tabane.tensors.kinds import Kind
from tabane.tensors.operations import Operation

# Held while the graph's structure is read or changed by a flush or a backward pass. Recording needs no lock.
lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

serials = itertools.count()
NOTHING_KEPT: dict[int, Any] = {}  # shared by many calls, and never written to
_ref = weakref.ref


class Value:
    """An immutable array. With neither data nor a call, it is a placeholder in a trace.

    Attributes:
        data: a Buffer or a Python number, once computed.
        call: what computes it. It is dropped once the value is computed and off the tape.
        owner: for the value of a Parameter, buffer or leaf Tensor, a weak reference to that.
    """

    __slots__ = ("__weakref__", "call", "data", "kind", "owner")
    kind: Kind
    data: Any
    call: Call | None
    owner: Callable[[], Any] | None


def new_value(kind: Kind, data: Any = None, call: Call | None = None) -> Value:
    value = Value()
    value.kind = kind
    value.data = data
    value.call = call
    value.owner = None
    return value


class Call:
    """One application of an Operation.

    Attributes:
        outputs: weak references, to what the caller got. `residuals` are those to the Program's other outputs.
        kept: None until the call has run; then the residuals that were saved for its gradient, by output.
        origin: the user's line, set if an index could not be checked at once, and under `profile` and `detect_anomaly`.
    """

    __slots__ = ("kept", "operands", "operation", "origin", "outputs", "residuals", "serial")
    operation: Operation
    operands: tuple[Value, ...]
    outputs: list[Callable[[], Value | None]]
    residuals: Sequence[Callable[[], Value | None]]
    serial: float
    kept: dict[int, Any] | None
    origin: str

    def output(self, index: int) -> Value:
        """The value of one of the Program's outputs, made anew if nothing holds it."""
        references = [*self.outputs, *self.residuals]
        value = references[index]()
        if value is None:
            kind = (self.operation.kinds + self.operation.residual_kinds)[index]
            value = new_value(kind, self.kept.get(index) if self.kept else None, self)
            references[index] = _ref(value)
            self.outputs[:], self.residuals = references[: len(self.outputs)], references[len(self.outputs) :]
        return value


by_serial = operator.attrgetter("serial")
_operation = operator.attrgetter("operation")
_operands = operator.attrgetter("operands")
_outputs = operator.attrgetter("outputs")
_all_outputs = operator.attrgetter("outputs", "residuals")
_flatten = itertools.chain.from_iterable

Structure = tuple[tuple[Operation, ...], tuple[int, ...]]


def live_outputs(calls: Iterable[Call]) -> list[Any]:
    """Every output of each call's Program, or None where nothing holds it."""
    return list(map(operator.call, _flatten(_flatten(map(_all_outputs, calls)))))


def visible_outputs(calls: Iterable[Call]) -> Iterator[Any]:
    return map(operator.call, _flatten(map(_outputs, calls)))


def operands_of(calls: Iterable[Call]) -> Iterator[Value]:
    return _flatten(map(_operands, calls))


def structure_of(calls: Sequence[Call], values: list[Any]) -> Structure:
    """A hashable description of how `calls` are wired, which is equal whenever the same work recurs.

    `values` holds their outputs, and their operands are appended to it. The description gives for each entry the
    position of its first occurrence, or -1 for None. This runs for every flush, so all loops are the interpreter's.
    """
    values += operands_of(calls)
    return tuple(map(_operation, calls)), tuple(map({None: -1}.setdefault, values, itertools.count()))


class Wiring:
    """A Structure unpacked: for each call, the positions of its operands and outputs."""

    def __init__(self, structure: Structure) -> None:
        self.operations, links = structure
        self.kinds: dict[int, Kind] = {}
        self.outputs: list[range] = []
        self.operands: list[tuple[int, ...]] = []
        at = 0
        for each in self.operations:
            self.outputs.append(range(at, at + len(each.program.outputs)))
            self.kinds.update(zip(self.outputs[-1], each.kinds + each.residual_kinds))
            at = self.outputs[-1].stop
        self.output_count = at
        self.live = [position for position in range(at) if links[position] >= 0]
        for each in self.operations:
            self.operands.append(links[at : at + len(each.operands)])
            self.kinds.update(zip(self.operands[-1], each.operands))
            at += len(each.operands)
        self.inputs = [position for position in self.kinds if position >= self.output_count]


def set_all(objects: Iterable[Any], name: str, values: Iterable[Any]) -> None:
    """Sets an attribute of each object, in a loop of the interpreter's own, which Ctrl-C cannot split."""
    any(map(setattr, objects, itertools.repeat(name), values))


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """A fast function from a sequence to the tuple of its items at `positions`."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return (lambda items: (items[positions[0]],)) if positions else (lambda items: ())
