"""Running pending calls: when a value is read, and when too much work has piled up unread."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import weakref
from collections import Counter
from collections.abc import Iterable

from tabane.ir.errors import TraceError
from tabane.runtime.buffers import pool
from tabane.runtime.cache import Cache
from tabane.runtime.queue import queue
from tabane.tensors.graph import Call, Structure, Value, by_serial, live_outputs, lock, structure_of
from tabane.tensors.regions import UNREFERENCED, Plan, Region

REGION_CALLS = 1024
BACKLOG_CALLS = 32_768
_STALE_CALLS = 2048  # what may outlive a flush: no batch is waiting for it to grow
_BACKLOG_BYTES = 64 << 20

_regions: Cache[Structure, Region] = Cache(512)
_data = operator.attrgetter("data")

backlog: list[weakref.ref[Call]] = []  # every call recorded since the last sweep, and those that it left pending
_swept_at = 0


def _pending_calls(values: Iterable[Value]) -> list[Call]:
    """The calls that `values` wait for, last first."""
    found: dict[Call, None] = {}
    waiting = list(values)
    for value in waiting:
        if value.data is None and (call := value.call) not in found:
            if call is None:
                raise TraceError(
                    "this tensor has no value: it stands for an argument of a function under tb.compile, tb.vmap or "
                    "tb.custom_vjp. Return it from that function, or use tb.where in place of a branch."
                )
            found[call] = None
            waiting += call.operands
    return sorted(found, key=by_serial, reverse=True)


def _run_region(calls: list[Call]) -> int:
    """Runs as many of `calls` as make one region, and returns that number."""
    everything = live_outputs(calls)
    for call in calls:
        if call.kept is not None:  # it runs again, for an output that was not stored the first time
            everything = [None if value is None or value.data is not None else value for value in everything]
            break
    structure = structure_of(calls, everything)
    region = _regions.get(structure) or _regions.put(structure, Region(structure))
    values = region.pick(everything)
    del everything
    if region.length < len(calls):
        del values
        return _run_region(calls[: region.length])

    data = tuple(map(_data, values[region.inputs]))
    counts = [*map(sys.getrefcount, values)][region.counted]
    if queue.unfinished:  # the last run holds its buffers until it is over
        queue.synchronize()
    counts += map(sys.getrefcount, data)
    held = tuple(map(operator.gt, counts, region.own_references))
    plan = region.plans.get(held) or region.plans.put(held, Plan(region, held))
    try:
        split = region.buffer_count
        plan.execute(data[:split], data[split:], functools.partial(plan.commit, calls, values))
    except IndexError as error:
        indexing = [call for call in calls if call.operation.computes_indices or call.operation.checks]
        origins = dict.fromkeys(call.origin for call in indexing if hasattr(call, "origin"))
        raise IndexError(f"{error} The index was computed, and used at {' or '.join(origins)}.") from None
    return len(calls)


def _run(calls: list[Call]) -> None:
    # Calls leave the list as they run, since a call that is still referenced keeps its operands alive.
    while calls:
        del calls[-_run_region(calls[: -REGION_CALLS - 1 : -1]) :]


def evaluate(values: Iterable[Value]) -> None:
    """Computes `values`, and whatever else is held among the results of the calls that they need."""
    with lock:
        _run(_pending_calls(values))
    if len(backlog) > _STALE_CALLS or pool.allocated - _swept_at > _BACKLOG_BYTES:
        sweep(_STALE_CALLS)


def note_upload() -> None:
    """Called when host data has entered the graph, which is the other way for pending work to pin memory."""
    if pool.allocated - _swept_at > _BACKLOG_BYTES:
        sweep(BACKLOG_CALLS)


def _pinned_bytes(calls: list[Call]) -> int:
    """The memory that only these pending calls keep alive."""
    uses = Counter(value for call in calls for value in call.operands if value.data is not None)
    values, own = tuple(uses), list(uses.values())
    del uses
    counts = list(map(sys.getrefcount, values))
    return sum(
        value.kind.type.nbytes for value, count, mine in zip(values, counts, own) if count <= mine + UNREFERENCED
    )


def sweep(call_limit: int) -> None:
    """Forgets dead calls, and runs the live ones if they are too many or pin too much memory."""
    global _swept_at
    with lock:
        _swept_at, seen = pool.allocated, len(backlog)
        calls = [call for reference in backlog[:seen] if (call := reference()) and call.kept is None]
        call = None
        if 2 * len(calls) <= call_limit and 2 * _pinned_bytes(calls) <= _BACKLOG_BYTES:
            backlog[:seen] = map(weakref.ref, calls)
            return
        del backlog[:seen]
        calls = _pending_calls(filter(None, live_outputs(calls)))
        with contextlib.suppress(IndexError, MemoryError, TraceError):  # these belong to whoever reads the value
            _run(calls)
