"""A batch: calls that have been scheduled together, run forward, and can then be run backward."""

from __future__ import annotations

import itertools
import operator
import sys
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tabane.ir.types import Array
from tabane.runtime.buffers import Buffer
from tabane.runtime.counters import counters
from tabane.runtime.queue import queue
from tabane.tensors.autobatch.arrays import CallArrays, integers, picked
from tabane.tensors.autobatch.grouping import Grouping
from tabane.tensors.autobatch.memory import Blocks, Memory, roomy_buffer
from tabane.tensors.autobatch.runs import ProgramRun
from tabane.tensors.autobatch.schedule import Schedule
from tabane.tensors.graph import Call, Structure, Value, new_value
from tabane.tensors.regions import UNREFERENCED

FEWEST_CALLS = 8
_NOTHING_KEPT: dict[int, Any] = {}
_family = operator.attrgetter("traits.family")
_device = operator.attrgetter("device")
_batches = operator.attrgetter("batches")
_wanted = operator.attrgetter("wanted")
_data = operator.attrgetter("data")


def set_all(objects: Sequence[Any], name: str, values: Any) -> None:
    any(map(setattr, objects, itertools.repeat(name), values))


class Batch:
    """It holds no computed Value, so that keeping it for a backward pass keeps no result alive.

    Attributes:
        active: which calls a backward pass goes through.
    """

    def __init__(self, calls: Sequence[Call], arrays: CallArrays, schedule: Schedule, active: Array) -> None:
        self.calls, self.active, self._arrays, self._schedule = calls, active, arrays, schedule
        self._grouping = Grouping(arrays, schedule)
        self._device = arrays.operations[0].device

    @staticmethod
    def worth_making(
        calls: Sequence[Call], structure: Structure, values: list[Any], active: Collection[Call] | None = None, roots: Sequence[int] = ()
    ) -> Batch | None:
        """A batch, if it at least halves the number of calls. Otherwise one fused Program serves them better."""
        operations = set(structure[0])
        if not all(map(_batches, operations)) or len(set(map(id, map(_device, operations)))) > 1:
            return None
        if 2 * len(set(map(_family, operations))) > len(calls):
            return None
        arrays = CallArrays(structure)
        if active is None:
            flags = (integers(map(bool, map(_wanted, arrays.operations))) > 0)[arrays.operation_of]
        else:
            flags = np.fromiter(map(active.__contains__, calls), bool, len(calls))
        schedule = Schedule(arrays, values, flags, np.array(roots, int))
        return Batch(calls, arrays, schedule, flags) if 2 * len(schedule.groups) <= len(calls) else None

    def forward(self, values: list[Any]) -> None:
        """Runs every call, and stores the results that are held. `values` must be the only list of them."""
        arrays, runs = self._arrays, self._grouping.runs
        outputs = slice(arrays.output_count)
        counts = integers(map(sys.getrefcount, values), arrays.output_count)
        uses = np.bincount(arrays.sources, minlength=len(values))[outputs]
        held = np.flatnonzero(arrays.alive & (counts > UNREFERENCED + 2 * uses))  # each use is also in `values`

        self._memory = memory = Memory(arrays, values)
        memory.keep.append(list(map(_data, picked(values, arrays.buffers))))
        for run in runs:
            run.place_results(memory)
        self._results_size = memory.size
        for run in runs:
            run.place_operands(memory)
        memory.keep.append(piece := roomy_buffer(memory.size))
        memory.base = piece.address
        memory.addresses[outputs] = memory.addresses[self._schedule.same_as[outputs]] + memory.base
        for run in runs:
            run.link(memory)
        queue.synchronize()
        for run, group in self._grouping.steps:
            run.forward(group)
        self._store(values, held)
        if counters.timers:
            self._report()

    def _store(self, values: list[Any], held: Array) -> None:
        arrays = self._arrays
        held = held[np.fromiter(map(operator.is_, map(_data, picked(values, held)), itertools.repeat(None)), bool, len(held))]
        buffers = list(map(Buffer, arrays.nbytes[held].tolist()))
        places = integers(map(operator.attrgetter("address"), buffers), len(held))
        Blocks(self._device, self._memory.addresses[held], places, arrays.nbytes[held]).move()
        # What is not stored stays pending: if it is on the tape, a backward pass may come to compute it again.
        set_all(self.calls, "kept", itertools.repeat(_NOTHING_KEPT))
        self.stored = picked(values, held)
        set_all(self.stored, "data", buffers)
        set_all(picked(values, held[~arrays.flows[held]]), "call", itertools.repeat(None))

    def backward(self, seeds: Sequence[tuple[int, Value]]) -> list[tuple[Value, Value]]:
        """From computed cotangents at some positions, those of the values at which the active calls start."""
        arrays, schedule, memory = self._arrays, self._schedule, self._memory
        inner = np.zeros(len(arrays.nbytes), bool)
        inner[: arrays.output_count] = self.active[arrays.makers] & arrays.flows[: arrays.output_count]
        entries = np.flatnonzero(arrays.flows[arrays.output_count :] & self.active[arrays.consumers] & ~inner[arrays.sources])
        # Repeats of a call on weights alone share one result, but each start has a cotangent of its own.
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
        for at, seed in seeds:
            at = schedule.same_as[at]
            schedule.seeded[at] = True
            Blocks(self._device, [seed.data.address], memory.cotangents[at], arrays.nbytes[at], seed.kind.dtype).move()
        for run, group in reversed(self._grouping.steps):
            if self.active[run.calls[0]]:
                run.backward(group)

        found = []
        for at, entry, buffer in zip(starts.tolist(), firsts[starts].tolist(), results):
            if at not in memory.unwritten:
                call = arrays.consumers[entry]
                value = self.calls[call].operands[entry - arrays.first_operand[call]]
                found.append((value, new_value(value.kind.but(tracked=False), buffer)))
        return found

    def _only_shared(self, starts: set[int]) -> set[int]:
        """Those that no run collects into rows, so that their first cotangent can simply be written."""
        uses = np.bincount(self._schedule.sources[self.active[self._arrays.consumers]], minlength=len(self._arrays.nbytes))
        shared: Counter[int] = Counter()
        for run in self._grouping.runs:
            if isinstance(run, ProgramRun) and self.active[run.calls[0]]:
                for at in run.shared:
                    shared[at] += len(run.calls)
        return {at for at in starts if shared[at] == uses[at]}

    def _report(self) -> None:
        def origins(calls: Array) -> Counter[str]:
            return Counter(getattr(call, "origin", "a line before the profile began") for call in picked(self.calls, calls))

        for calls, reason in self._grouping.refusals:
            for origin, count in origins(calls).items():
                counters.note_unbatched(origin, reason, count)
        alone: dict[str, list[int]] = {}
        for calls in self._schedule.groups:
            if len(calls) == 1:
                alone.setdefault(next(iter(origins(calls))), []).append(int(calls[0]))
        for origin, indices in alone.items():
            if len(indices) > 1:
                differ = len(set(self._schedule.classes[indices].tolist())) > 1
                reason = "they use different weights, or are large" if differ else "each one waits for the one before"
                counters.note_unbatched(origin, reason, len(indices))
