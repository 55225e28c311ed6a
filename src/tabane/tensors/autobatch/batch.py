"""A batch: calls that have been scheduled together, run forward, and can then be run backward."""

from __future__ import annotations

import bisect
import gc
import itertools
import operator
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from tabane.ir.types import Array
from tabane.runtime.buffers import Buffer
from tabane.runtime.counters import counters
from tabane.runtime.queue import queue
from tabane.tensors.autobatch.arrays import CallArrays, integers
from tabane.tensors.autobatch.grouping import Grouping
from tabane.tensors.autobatch.memory import Blocks, Memory, roomy_buffer
from tabane.tensors.autobatch.recurring import scheduled
from tabane.tensors.autobatch.runs import ProgramRun
from tabane.tensors.autobatch.schedule import Schedule
from tabane.tensors.graph import NOTHING_KEPT, Call, Value, by_serial, new_value, set_all, visible_outputs
from tabane.tensors.regions import UNREFERENCED

FEWEST_CALLS = 8
SMALL_GRAPH = 256  # calls; up to here, looking a structure up is quicker than scheduling it
_LARGE_RESULT = 16 << 10  # bytes, on average
_HIGHEST_THRESHOLD = 1_000_000
_operation = operator.attrgetter("operation")
_family = operator.attrgetter("traits.family")
_is_bound_by_weights = operator.attrgetter("traits.is_bound_by_weights")
_device = operator.attrgetter("device")
_batches = operator.attrgetter("batches")
_wanted = operator.attrgetter("wanted")
_residuals = operator.attrgetter("residuals")
_data = operator.attrgetter("data")


def may_batch(calls: Sequence[Call]) -> bool:
    """A quick test that most graphs of a fixed shape fail."""
    operations = set(map(_operation, calls))
    if len(calls) < FEWEST_CALLS and not all(map(_is_bound_by_weights, operations)):
        return False
    if 2 * len(set(map(_family, operations))) > len(calls):
        return False
    if not all(map(_batches, operations)) or len(set(map(id, map(_device, operations)))) > 1:
        return False
    # A recorded gradient reads residuals as Values. A batch neither stores those nor takes cotangents for them.
    revived = [each for each in map(_residuals, calls) if type(each) is list]
    return not any(map(operator.call, itertools.chain.from_iterable(revived)))


def _position(calls: Sequence[Call], arrays: CallArrays, output: Value) -> int:
    assert output.call
    first = arrays.first_output[bisect.bisect_left(calls, output.call.serial, key=by_serial)]
    return int(first) + list(visible_outputs([output.call])).index(output)


def _spare_the_collector(objects: int) -> None:
    """Python's cycle collector starts after every few hundred new objects, and would go through each step's graph
    many times, in vain: it has no cycles. So its threshold is raised until a graph of this size stays below it."""
    threshold, *others = gc.get_threshold()
    if 0 < threshold < (wanted := min(2 * objects, _HIGHEST_THRESHOLD)):
        gc.set_threshold(wanted, *others)


def _is_large_and_ungrouped(arrays: CallArrays, schedule: Schedule) -> bool:
    """As in a fixed model, whose only like calls are small ones beside it. A batch would store every large result."""
    sizes = integers(each.traits.result_bytes for each in arrays.operations)[arrays.operation_of]
    total = sizes.sum()
    return bool(total > _LARGE_RESULT * len(sizes) and 2 * sum(sizes[calls].max() for calls in schedule.groups) > total)


class Batch:
    """It holds no computed Value, so that keeping it for a backward pass keeps no result alive.

    Attributes:
        taped: which of the calls are on the tape.
    """

    def __init__(self, calls: Sequence[Call], arrays: CallArrays, schedule: Schedule, taped: Array) -> None:
        self.calls, self.taped, self._arrays, self._schedule = calls, taped, arrays, schedule
        self._grouping = Grouping(arrays, schedule)
        self._device = arrays.operations[0].device

    @staticmethod
    def worth_making(calls: Sequence[Call], roots: Sequence[Value] = ()) -> Batch | None:
        """A batch, if it at least halves the number of calls. Otherwise one fused Program serves them better."""
        if len(calls) <= SMALL_GRAPH and not any(map(_wanted, map(_operation, calls))):
            arrays, schedule = scheduled(calls, taped := np.zeros(len(calls), bool))
        else:
            arrays = CallArrays(calls)
            taped = (integers(map(bool, map(_wanted, arrays.operations))) > 0)[arrays.operation_of]
            schedule = Schedule(arrays, taped, np.array([_position(calls, arrays, root) for root in roots], int))
        if 2 * len(schedule.groups) > len(calls) or _is_large_and_ungrouped(arrays, schedule):
            return None
        return Batch(calls, arrays, schedule, taped)

    def forward(self, evaluate: Callable[[list[Value]], None]) -> None:
        """Runs every call, and stores the results that are held."""
        arrays, runs, values = self._arrays, self._grouping.runs, self._arrays.values
        outputs = slice(arrays.output_count)
        _spare_the_collector(4 * arrays.count + 3 * arrays.output_count + len(arrays.externals))
        counts = integers(map(sys.getrefcount, values), arrays.output_count)
        uses = np.bincount(arrays.sources, minlength=len(values))[outputs]
        held = np.flatnonzero(counts > UNREFERENCED + 2 * uses)  # each use is also in `values`
        held = held[values[held].astype(bool)]

        inputs = values[arrays.buffers].tolist()
        if not all(map(_data, inputs)):  # a backward pass brings only the taped calls
            evaluate(inputs)
        self._memory = memory = Memory(arrays)
        self._inputs = list(map(_data, inputs))
        for run in runs:
            run.place_results(memory)
        self._results_size = memory.size
        for run in runs:
            run.place_operands(memory)
        queue.synchronize()  # which also frees the last batch's memory for this one
        memory.keep.append(piece := roomy_buffer(memory.size))
        memory.base = piece.address
        memory.addresses[outputs] = memory.addresses[self._schedule.same_as[outputs]] + memory.base
        for run in runs:
            run.link(memory)
        for run, group in self._grouping.steps:
            run.forward(group)
        self._store(values, held)
        del arrays.values
        if counters.timers:
            self._report()

    def _store(self, values: Array, held: Array) -> None:
        arrays = self._arrays
        self._held = list(map(weakref.ref, values[held]))
        held = held[np.fromiter(map(operator.is_, map(_data, values[held]), itertools.repeat(None)), bool, len(held))]
        buffers = list(map(Buffer, arrays.nbytes[held].tolist()))
        places = integers(map(operator.attrgetter("address"), buffers), len(held))
        Blocks(self._device, self._memory.addresses[held], places, arrays.nbytes[held]).move()
        # What is not stored stays pending: if it is on the tape, a backward pass may come to compute it again.
        set_all(self.calls, "kept", itertools.repeat(NOTHING_KEPT))
        set_all(values[held], "data", buffers)
        set_all(values[held[~arrays.flows[held]]], "call", itertools.repeat(None))

    def is_all_reached_from(self, root: Value) -> bool:
        """A batch that was scheduled without roots has assumed so."""
        return self._schedule.reached_from(np.array([_position(self.calls, self._arrays, root)]))[1]

    def backward(self, seeds: dict[Value, Value]) -> list[tuple[Value, Value]]:
        """From some outputs' cotangents, which are computed, those of the values at which the taped calls start."""
        arrays, schedule, memory = self._arrays, self._schedule, self._memory
        inner = np.zeros(len(arrays.nbytes), bool)
        inner[: arrays.output_count] = self.taped[arrays.makers] & arrays.flows[: arrays.output_count]
        entries = np.flatnonzero(
            arrays.flows[arrays.output_count :] & self.taped[arrays.consumers] & ~inner[arrays.sources]
        )
        firsts = np.full(len(inner), -1)
        firsts[schedule.sources[entries]] = entries
        starts = np.flatnonzero(firsts >= 0)
        results = list(map(Buffer, arrays.nbytes[starts].tolist()))

        mirror = roomy_buffer(memory.size)
        mirror.block[: self._results_size] = 0
        memory.mirror = mirror.address - memory.base
        memory.cotangents = memory.addresses + memory.mirror
        memory.cotangents[starts] = [buffer.address for buffer in results]
        memory.unwritten = self._only_shared(set(starts.tolist()))
        queue.synchronize()
        for at, buffer in zip(starts.tolist(), results):
            if at not in memory.unwritten:
                buffer.block[:] = 0
        for root, seed in seeds.items():
            at = schedule.same_as[_position(self.calls, arrays, root)]
            schedule.seeded[at] = True
            Blocks(self._device, [seed.data.address], memory.cotangents[at], arrays.nbytes[at], seed.kind.dtype).move()
        self._device.put_off(self._run_backward, {*self._inputs, *results}, (memory.keep, mirror))

        found = []
        for at, entry, buffer in zip(starts.tolist(), firsts[starts].tolist(), results):
            if schedule.seeded[at] and at not in memory.unwritten:
                call = arrays.consumers[entry]
                value = self.calls[call].operands[entry - arrays.first_operand[call]]
                found.append((value, new_value(value.kind.but(tracked=False), buffer)))
        return found

    def _run_backward(self) -> None:
        for run, group in reversed(self._grouping.steps):
            if self.taped[run.calls[0]]:
                run.backward(group)

    def release(self) -> None:
        """Takes the calls off the tape. Only the values that were held can still lead to them."""
        set_all(list(filter(None, map(operator.call, self._held))), "call", itertools.repeat(None))

    def _only_shared(self, starts: set[int]) -> set[int]:
        """Those that no run collects into rows, so that their first cotangent can simply be written."""
        uses = np.bincount(
            self._schedule.sources[self.taped[self._arrays.consumers]], minlength=len(self._arrays.nbytes)
        )
        shared: Counter[int] = Counter()
        for run in self._grouping.runs:
            if isinstance(run, ProgramRun) and self.taped[run.calls[0]]:
                for at in run.shared:
                    shared[at] += len(run.calls)
        return {at for at in starts if shared[at] == uses[at]}

    def _report(self) -> None:
        def origins(calls: Array) -> Counter[str]:
            return Counter(
                getattr(call, "origin", "a line before the profile began")
                for call in map(self.calls.__getitem__, calls.tolist())
            )

        for calls, reason in self._grouping.refusals:
            for origin, count in origins(calls).items():
                counters.note_unbatched(origin, reason, count)
        alone: defaultdict[tuple[str, int], list[int]] = defaultdict(list)
        for calls in self._schedule.groups:
            if len(calls) == 1 and not (traits := self.calls[calls[0]].operation.traits).joins:
                alone[next(iter(origins(calls))), traits.family].append(int(calls[0]))
        for (origin, _), indices in alone.items():
            if len(indices) > 2:
                differ = len(set(self._schedule.classes[indices].tolist())) > 2
                reason = "they use different weights, or are large" if differ else "each one waits for the one before"
                counters.note_unbatched(origin, reason, len(indices))
