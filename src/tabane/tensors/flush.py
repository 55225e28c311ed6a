"""Running pending calls: when a value is read, and when too much work has piled up unread."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable

from tabane.ir.errors import TraceError
from tabane.runtime.buffers import pool
from tabane.runtime.cache import Cache
from tabane.runtime.queue import queue
from tabane.tensors.autobatch.batch import FEWEST_CALLS, SMALL_GRAPH, Batch, may_batch
from tabane.tensors.autobatch.chains import shortened
from tabane.tensors.graph import Call, Structure, Value, by_serial, live_outputs, lock, structure_of
from tabane.tensors.regions import UNREFERENCED, Plan, Region

REGION_CALLS = 1024
BACKLOG_CALLS = 32_768
_STALE_CALLS = 2048  # what may outlive a flush: no batch is waiting for it to grow
_BACKLOG_BYTES = 64 << 20

_regions: Cache[Structure, Region] = Cache(512)
_data = operator.attrgetter("data")
_call = operator.attrgetter("call")
_kept = operator.attrgetter("kept")
_NONES = itertools.repeat(None)

# The outputs of every call recorded since the last sweep, and of those that it left pending.
backlog: list[list[Callable[[], Value | None]]] = []
_swept_at = _flushed_at = 0
_last_batch: list[tuple[Batch, object]] = []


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


def _waiting_calls(entries: list[list[Callable[[], Value | None]]]) -> list[Call]:
    """The calls of some backlog entries that are still held and have never run."""
    values = filter(None, map(operator.call, itertools.chain.from_iterable(entries)))
    return [call for call in dict.fromkeys(map(_call, values)) if call and call.kept is None]


def _pending_outputs(calls: list[Call]) -> list[Value | None]:
    outputs = live_outputs(calls)
    if any(map(operator.is_not, map(_kept, calls), _NONES)):  # some run again, for an output that was not stored
        return [None if value is None or value.data is not None else value for value in outputs]
    return outputs


def _ran_as_batch(calls: list[Call]) -> bool:
    batch = Batch.worth_making(calls) if may_batch(calls) else None
    if batch is None:
        return False
    try:
        batch.forward(evaluate)
    except IndexError:  # without batching, only the reads that need that index fail, and with its line
        return False
    _last_batch.clear()
    if batch.taped[-1] and (result := calls[-1].outputs[0]()):
        _last_batch.append((batch, weakref.ref(result, _forget_batch)))
    return True


def _forget_batch(reference: object) -> None:
    _last_batch[:] = [entry for entry in _last_batch if entry[1] is not reference]


def take_last_batch() -> Batch | None:
    """The batch that last computed a taped result which is still held. It has what a backward pass from there needs."""
    entries, _last_batch[:] = _last_batch[:], []
    return entries[0][0] if entries else None


def _run_region(calls: list[Call], try_batch: bool = False, is_whole: bool = False) -> int:
    """Runs as many of `calls` as make one region, and returns that number."""
    everything = _pending_outputs(calls)
    structure = structure_of(calls, everything)
    if (region := _regions.get(structure)) is None or region.is_a_part:
        if try_batch:
            del everything  # a batch tells what is held by counting references, too
            return len(calls) if _ran_as_batch(calls) else _run_region(calls, False, is_whole=True)
        region = region or _regions.put(structure, Region(structure))
        region.is_a_part = not is_whole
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
    is_small = len(calls) <= SMALL_GRAPH
    if not is_small and _ran_as_batch(calls[::-1]):
        return
    # Calls leave the list as they run, since a call that is still referenced keeps its operands alive.
    while calls:
        del calls[-_run_region(calls[: -REGION_CALLS - 1 : -1], is_small) :]
        is_small = False


def _with_siblings(calls: list[Call]) -> list[Call]:
    """`calls`, and first to last, with the work of other examples whose results are like the one being read.

    So a list of losses that is read one by one is still computed together.
    """
    family, needed = calls[0].operation.traits.family, set(calls)
    alike = [
        x for x in _waiting_calls(backlog[_flushed_at:]) if x.operation.traits.family == family and x not in needed
    ]
    later = {calls[0]}
    for call in reversed(_pending_calls(filter(None, live_outputs(alike)))):
        if any(x.call in later for x in call.operands):
            later.add(call)
    siblings = filter(None, live_outputs(x for x in alike if x not in later))
    return sorted(needed.union(_pending_calls(siblings)), key=by_serial)


def evaluate(values: Iterable[Value]) -> None:
    """Computes `values`, and whatever else is held among the results of the calls that they need."""
    global _flushed_at
    with lock:
        calls = _pending_calls(values := list(values))
        if shortened(calls):
            calls = _pending_calls(values)
        if calls and len(backlog) - _flushed_at >= max(2 * len(calls), FEWEST_CALLS):
            together = _with_siblings(calls)
            if len(together) > len(calls) and _ran_as_batch(together):
                calls.clear()
            del together
        _run(calls)
        _flushed_at = len(backlog)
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
    global _swept_at, _flushed_at
    with lock:
        _swept_at, _flushed_at, seen = pool.allocated, 0, len(backlog)
        calls = _waiting_calls(backlog[:seen])
        if 2 * len(calls) <= call_limit and 2 * _pinned_bytes(calls) <= _BACKLOG_BYTES:
            backlog[:seen] = [call.outputs for call in calls]
            return
        del backlog[:seen]
        calls = _pending_calls(filter(None, live_outputs(calls)))
        with contextlib.suppress(IndexError, MemoryError, TraceError):  # these belong to whoever reads the value
            _run(calls)
