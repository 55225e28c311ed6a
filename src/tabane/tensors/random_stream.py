"""The stream of random keys. Each draw takes the next one, so a draw depends only on the seed and its turn."""

from __future__ import annotations

import contextlib
import operator
import os
import threading
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

from tabane.ir.errors import TraceError
from tabane.tensors.graph import Value, new_value
from tabane.tensors.kinds import NUMBER_KINDS
from tabane.tensors.tracing import Route, Trace, current_trace

_MASK = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15


def _mix(x: int) -> int:
    """SplitMix64's finalizer (Steele et al., 2014), a bijection on 64-bit words."""
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return x ^ x >> 31


class Stream:
    """The process has one, and so has each example of `tb.map`.

    An example's stream that was made during a trace has no state yet: its `route` tells `redraw` how to make it.
    """

    __slots__ = ("route", "state", "trace")

    def __init__(self, state: int, trace: Trace | None = None, route: Route | None = None) -> None:
        self.state, self.trace, self.route = state, trace, route

    @staticmethod
    def of_example(root: Value, index: int) -> Stream:
        """The stream of the example at `index`, in a map that drew the key `root`."""
        if root.data is None:
            return Stream(0, current_trace(), (root, index))
        return Stream(_mix(root.data + (index + 1) * _GOLDEN & _MASK))

    def next_key(self) -> Value:
        if trace := current_trace():
            key = new_value(NUMBER_KINDS[int])
            trace.draws.append(key)
            if self.route and self.trace is trace:
                trace.routes[key] = self.route
            return key
        with _advancing:
            self.state = state = self.state + _GOLDEN & _MASK
        return new_value(NUMBER_KINDS[int], _mix(state) - (1 << 63))


stream = ContextVar("stream", default=Stream(int.from_bytes(os.urandom(8))))  # noqa: B039
_advancing = threading.RLock()


def _renew_lock() -> None:
    """A fork must not wait for the lock: an atomic update takes it while holding the graph's."""
    global _advancing
    _advancing = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def seed(n: int) -> None:
    """Restarts the random stream. Without a call to this, each process starts from the system's entropy.

    In an example of `tb.map`, it restarts only that example's stream.
    """
    set_state(_mix(operator.index(n) & _MASK))


@contextlib.contextmanager
def seeded(n: int, *branch: int) -> Iterator[None]:
    """Gives a block, in this thread, a stream of its own that depends only on these integers.

    The stream outside does not move.
    """
    if current_trace():
        raise TraceError("a traced function draws from its caller's stream; put tb.random.seeded around the call.")
    state = _mix(operator.index(n) & _MASK)
    for index in branch:
        state = _mix(state + (operator.index(index) + 1) * _GOLDEN & _MASK)
    outside = stream.set(Stream(state))
    try:
        yield
    finally:
        stream.reset(outside)


def get_state() -> int:
    """The stream's position, for `set_state` to return to."""
    return stream.get().state


def set_state(state: int) -> None:
    stream.get().state = operator.index(state) & _MASK


def next_key() -> Value:
    return stream.get().next_key()


def redraw(draws: Sequence[Value], routes: dict[Value, Route]) -> list[Value]:
    """For the placeholders that a trace drew, the keys that its function would draw if it ran now."""
    own = stream.get()
    keys: dict[Value, Value] = {}
    examples: dict[Route, Stream] = {}
    for draw in draws:
        if (route := routes.get(draw)) and route not in examples:
            examples[route] = Stream.of_example(keys[route[0]], route[1])
        keys[draw] = (examples[route] if route else own).next_key()
    return list(keys.values())
