"""Running a launch list on Buffers: all or nothing, and with the end of an update left in the background."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

from tabane.devices.cpu.launch_list import WORK_BETWEEN_PAUSES, LaunchList, Machine
from tabane.devices.cpu.runner import FINISHED, WORTH_SHARING
from tabane.devices.cpu.script import Script
from tabane.ir import Program
from tabane.ir.lengths import terms_of, typical
from tabane.runtime.buffers import Buffer
from tabane.runtime.counters import counters
from tabane.runtime.device import Convention, PlacedExecutable
from tabane.runtime.queue import Unfinished, queue

_WORTH_LEAVING = 16 * WORTH_SHARING
_address = operator.attrgetter("address")


class CpuExecutable:
    def __init__(self, program: Program, convention: Convention, machine: Machine) -> None:
        self._list = listed = LaunchList(program, convention, machine)
        self._pool, self._arena = machine.pool, machine.arena
        # After an update, Python reads the loss and records the next step. So once every scalar is known, the other
        # threads go on alone.
        scalars = {slot for slot, x in zip(listed.results, program.outputs) if not x.shape}
        head = max([listed.committed, *(i + 1 for i, slots in enumerate(listed.writes) if slots & scalars)])
        self._late = sorted(set[int]().union(*listed.writes[head:]))
        is_long = sum(launch.work for launch in listed.launches[head:]) >= _WORTH_LEAVING
        leaves = listed.parallel and is_long and not convention.donated.isdisjoint(self._late)
        self._head = head if leaves else len(listed.launches)

    def __call__(
        self, buffers: Sequence[Buffer], numbers: Sequence[float], commit: Callable[[Sequence[Buffer]], None]
    ) -> None:
        listed = self._list
        slots = [*buffers, *map(Buffer, listed.fresh)]
        results = list(map(slots.__getitem__, listed.results))
        counters.launches += listed.kernel_count
        timed = len(counters.timers)
        if queue.unfinished:
            with queue.lock:
                script = queue.unfinished.uses if queue.unfinished and queue.unfinished.is_open else None
                if isinstance(script, Script) and script.machine.pool is self._pool and listed.can_wait and not timed:
                    return self._follow(script, slots, numbers, functools.partial(commit, results))
            queue.synchronize()
        head = len(listed.launches) if timed else self._head
        settle = functools.partial(self._settle, slots, results, commit)
        try:
            listed.table[FINISHED], queue.settle = 0, settle
            arena = self._arena.reserve(listed.arena_bytes)
            listed.fill(listed.table, 0, 0, timed, 1, listed.table_address, arena, *map(_address, slots), *numbers)
            if listed.parallel:
                self._pool.begin()
            listed.run(head)
            if head < len(listed.launches):
                queue.unfinished = Unfinished(self._pool.join, list(map(slots.__getitem__, self._late)), (self, slots))
            commit(results)
        except BaseException:
            settle()
            raise
        finally:
            queue.settle = None
            self._pool.end()

    def _follow(
        self, script: Script, slots: list[Buffer], numbers: Sequence[float], commit: Callable[[], None]
    ) -> None:
        """Ends the script with this run, and leaves all of it to the pool."""
        listed, count = self._list, len(script.steps)

        def settle() -> None:
            if len(script.steps) > count:
                script.start()
                commit()
            queue.synchronize()

        try:
            queue.settle = settle
            script.buffers.update(slots)
            script.add_run(listed, listed.arena_bytes, *map(_address, slots), *numbers)
            script.start()
            commit()
        except BaseException:
            settle()
            raise
        finally:
            queue.settle = None

    def _settle(self, slots: list[Buffer], results: list[Buffer], commit: Callable[[Sequence[Buffer]], None]) -> None:
        queue.unfinished = Unfinished(self._pool.join, slots, self)
        queue.synchronize()
        if self._list.has_finished:
            commit(results)


def placed_executable(program: Program, machine: Machine) -> PlacedExecutable:
    listed = LaunchList(program, Convention(0, frozenset(), placed=True), machine)
    pool, reserve, count = machine.pool, machine.arena.reserve, len(listed.launches)
    work = typical(listed.work)
    needs = [(factor, [symbol.number for symbol in key]) for key, factor in terms_of(listed.arena_bytes).items()]

    def run(addresses: Sequence[int], lengths: Sequence[int]) -> None:
        nbytes = 0
        for factor, numbers in needs:
            for number in numbers:
                factor *= lengths[number]
            nbytes += factor
        products = (
            [math.prod(lengths[number] for number in numbers) for numbers in listed.products] if listed.products else ()
        )
        counters.launches += listed.kernel_count
        if script := machine.script:
            script.work += work
            if listed.can_wait and script.work < WORK_BETWEEN_PAUSES:
                return script.add_run(listed, nbytes, *addresses, *lengths[: listed.symbols], *products)
            script.catch_up()
        outer = queue.settle
        try:
            queue.settle = pool.join
            if queue.unfinished:
                queue.synchronize()
            header = 0, len(counters.timers), 1, listed.table_address, reserve(nbytes)
            listed.fill(listed.table, 0, *header, *addresses, *lengths[: listed.symbols], *products)
            if listed.parallel:
                pool.begin()
            listed.run(count)
        finally:
            queue.settle = outer
            pool.end()

    return run
