"""Interceptors: functions that see each call that a program records, and may record something else in its place."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

from tabane.tensors.graph import Value
from tabane.tensors.operations import Operation

Record = Callable[[Operation, Sequence[Value]], list[Value]]
Interceptor = Callable[[Record, Operation, Sequence[Value]], list[Value]]  # the first argument records for it

in_use: list[Interceptor] = []  # by any thread, so that the hot path has only this to test
_own: ContextVar[tuple[Interceptor, ...]] = ContextVar("interceptors", default=())


@contextlib.contextmanager
def intercepting(interceptor: Interceptor) -> Iterator[None]:
    """It sees neither the calls inside a trace nor those of a backward pass."""
    token = _own.set((*_own.get(), interceptor))
    in_use.append(interceptor)
    try:
        yield
    finally:
        in_use.remove(interceptor)
        _own.reset(token)


def intercepted(record: Record) -> Record:
    for interceptor in _own.get():
        record = functools.partial(interceptor, record)
    return record
