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
from typing import Any

from tabane.devices import get_device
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
_last_batch: dict[weakref.ref[Value], Batch] = {}
# None unless the thread that holds the lock is flushing. Then, the values that this flush must not overwrite.
_spared: list[Value] | None = None


def _pending_calls(values: Iterable[Value]) -> list[Call]:
    """The calls that `values` wait for, last first."""
    found: dict[Call, None] = {}
    waiting = list(values)
    for value in waiting:
        if value.data is None and (call := value.call) not in found:
            if call is None:
                raise TraceError(
                    "this tensor has no value: it stands for an argument of a function under tb.compile, tb.vmap or "
                    "tb.custom_vjp. Return it from that function, or use tb.where in place of a branch. Or it is "
                    "a weight that tb.parallel.shard has split: use tb.parallel.across or whole_state_dict."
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
        batch.forward(_flush)
    except IndexError:  # without batching, only the reads that need that index fail, and with its line
        return False
    _last_batch.clear()
    # After a nested flush the batch may lack the results that were stored there, and so their gradients.
    if batch.taped[-1] and not _spared and (result := calls[-1].outputs[0]()):
        _last_batch[weakref.ref(result, _last_batch.pop)] = batch  # a callback in Python could swallow Ctrl-C
    return True


def take_last_batch() -> Batch | None:
    """The batch that last computed a taped result which is still held. It has what a backward pass from there needs."""
    batches = list(_last_batch.values())
    _last_batch.clear()
    return batches[0] if batches else None


def _references(data: tuple[object, ...]) -> Iterable[int]:
    """Reference counts without those of the queue, which holds its buffers until its runs are over."""
    if (unfinished := queue.unfinished) and unfinished.is_open:
        return list(map(operator.sub, map(sys.getrefcount, data), map(unfinished.writes.__contains__, data)))
    del unfinished
    queue.synchronize()
    return map(sys.getrefcount, data)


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
    counts += _references(data) if queue.unfinished else map(sys.getrefcount, data)
    held = tuple(map(operator.gt, counts, region.own_references))
    plan = region.plans.get(held) or region.plans.put(held, Plan(region, held))
    _execute(region, plan, calls, values, data)
    return len(calls)


def _execute(region: Region, plan: Plan, calls: list[Call], values: tuple[Value, ...], data: tuple[Any, ...]) -> None:
    split = region.buffer_count
    try:
        plan.execute(data[:split], data[split:], functools.partial(plan.commit, calls, values))
    except IndexError as error:
        indexing = [call for call in calls if call.operation.computes_indices or call.operation.checks]
        origins = dict.fromkeys(call.origin for call in indexing if hasattr(call, "origin"))
        raise IndexError(f"{error} The index was computed, and used at {' or '.join(origins)}.") from None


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


def _flush(values: Iterable[Value], alone: bool = False) -> None:
    global _flushed_at
    calls = _pending_calls(values := list(values))
    if shortened(calls):
        calls = _pending_calls(values)
    if calls and not alone and len(backlog) - _flushed_at >= max(2 * len(calls), FEWEST_CALLS):
        try:
            together = _with_siblings(calls)
        except TraceError:  # a sibling has no value, which concerns only whoever reads that one
            together = []
        if len(together) > len(calls) and _ran_as_batch(together):
            calls.clear()
        del together
    _run(calls)
    _flushed_at = len(backlog)


def _flush_nested(values: Iterable[Value]) -> None:
    """For a signal handler or finalizer that has interrupted a flush, which goes on afterwards.

    It overwrites nothing and stores whatever is live. While the device is in mid-run, `reference` stands in for it.
    """
    if queue.settle:
        queue.settle()
    if not (calls := _pending_calls(values)[::-1]):
        return
    everything = [None if value is None or value.data is not None else value for value in live_outputs(calls)]
    region = Region(structure_of(calls, everything))
    picked = region.pick(everything)
    if _spared is not None:  # the other flush will not see that the results stored here keep their calls on the tape
        _spared.extend(picked)
    stand_in = get_device("reference") if queue.settle or region.length < len(calls) else None
    plan = Plan(region, (True,) * len(region.own_references), stand_in)
    _execute(region, plan, calls, picked, tuple(map(_data, picked[region.inputs])))


def evaluate(values: Iterable[Value], alone: bool = False) -> None:
    """Computes `values`, and whatever else is held among the results of the calls that they need.

    With `alone`, no other pending work is looked at: neither like work of other examples, nor what has piled up.
    """
    global _spared
    with lock:
        if _spared is not None or queue.is_interrupted():
            return _flush_nested(values)
        try:
            _spared = []
            _flush(values, alone)
        finally:
            _spared = None
    if not alone and (len(backlog) > _STALE_CALLS or pool.allocated - _swept_at > _BACKLOG_BYTES):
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
    global _spared
    with lock:
        if _spared is not None or queue.is_interrupted():
            return
        try:
            _spared = []
            _sweep(call_limit)
        finally:
            _spared = None


def _sweep(call_limit: int) -> None:
    global _swept_at, _flushed_at
    _swept_at, _flushed_at, seen = pool.allocated, 0, len(backlog)
    calls = _waiting_calls(backlog[:seen])
    if 2 * len(calls) <= call_limit and 2 * _pinned_bytes(calls) <= _BACKLOG_BYTES:
        backlog[:seen] = [call.outputs for call in calls]
        return
    del backlog[:seen]
    with contextlib.suppress(IndexError, MemoryError, TraceError):  # these belong to whoever reads the value
        calls = _pending_calls(filter(None, live_outputs(calls)))
        _run(calls)
