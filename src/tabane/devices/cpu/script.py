"""Runs that are put off, and then left to the pool together, so that they overlap the Python that comes next."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tabane.devices.cpu.language import Pointer, Value, call, function, repeat, run, when
from tabane.devices.cpu.launches import THREAD_NUMBER, Code, read
from tabane.devices.cpu.runner import ARENA_ADDRESS, FIRST_SLOT, LINE, Entry, Header, generate_runner
from tabane.ir.types import Array, int64, uint8
from tabane.runtime.buffers import Buffer
from tabane.runtime.queue import Unfinished, queue

if TYPE_CHECKING:
    from tabane.devices.cpu.launch_list import LaunchList, Machine


class _Replay(NamedTuple):
    bind: Any
    lead: Any
    arena: Any
    steps: Any
    nbytes: Any
    done: Any  # the address of a count of bytes. It is why a step runs once, however often it is submitted.


class _Step(NamedTuple):
    """Its table follows it."""

    nbytes: Any  # of the table
    launch_list: Any  # or 0, for a table of blocks
    mover: Any
    blocks: Any


_STEP = struct.Struct(f"={len(_Step._fields)}q")


def generate_replay() -> None:
    @function
    def replay(words: Pointer, first: Value, last: Value, scratch: Pointer) -> None:
        given, _ = read(_Replay, words)
        done = Pointer.at(given.done, int64)
        with repeat(lambda: done[0] < given.nbytes):
            step, table = read(_Step, Pointer.at(given.steps + done[0], int64))
            with when(step.launch_list.equals(0)):
                run(step.mover, table, step.blocks)
            with when(step.launch_list.differs(0)):
                listed = Pointer.at(step.launch_list, int64)
                header, _ = read(Header, listed)
                call("memcpy", Pointer.at(header.table, uint8), table.to(uint8), step.nbytes, returns=int64)
                Pointer.at(header.table, int64)[ARENA_ADDRESS] = given.arena
                run(given.bind, listed)
                run(given.lead, listed, 0, header.launches, scratch[THREAD_NUMBER])
            done[0] = done[0] + _STEP.size + step.nbytes


class Script:
    """Only runs that cannot fail belong in one.

    Attributes:
        buffers: those of its Buffers that others can reach. It holds each of them once.
        work: an estimate of the cycles that are waiting.
    """

    def __init__(self, machine: Machine, buffers: set[Buffer], uses: object) -> None:
        self.machine, self.buffers, self.work = machine, buffers, 0
        self.steps: list[bytes] = []
        self._uses, self._arena_bytes = [uses], 0
        # The count of bytes done, the table of the list that runs the script, and each thread's scratch memory.
        self._words = np.zeros(LINE * (2 + machine.pool.threads) + FIRST_SLOT, int64)

    def add_run(self, listed: LaunchList, arena_bytes: int, *words: float) -> None:
        """`words` are those of its table, from the first slot on. It is added whole, by the last statement."""
        table = listed.pack(0, 0, 1, listed.table_address, 0, *words)
        self._uses.append(listed)
        self._arena_bytes = max(self._arena_bytes, arena_bytes)
        self.steps.append(_STEP.pack(len(table), listed.address, 0, 0) + table)

    def add_move(self, mover: int, table: bytes, blocks: int) -> None:
        self.steps.append(_STEP.pack(len(table), 0, mover, blocks) + table)

    def put_on_queue(self) -> None:
        """Nothing starts yet, so that the run which usually follows, an update, can still join."""
        queue.unfinished = Unfinished(self.finish, self.buffers, self, is_open=True)

    def _as_one_launch(self, steps: Array) -> int:
        """The address of a launch list that runs them."""
        machine, own = self.machine, self._words.ctypes.data
        codes = Code("bind", generate_runner), Code("lead", generate_runner), Code("replay", generate_replay)
        (bind, lead, replay), libraries = zip(*map(machine.jit.load, codes))
        listed = np.empty(len(Header._fields + Entry._fields + _Replay._fields), int64)
        address: int = listed.ctypes.data
        listed[:] = (
            *Header(machine.pool.address, own + 8 * LINE, 1, 0, 0, own + 16 * LINE, 8 * LINE),
            *Entry(replay, address + 8 * len(Header._fields + Entry._fields), 1, 1, 1, 1, 1, 0, 0),
            *_Replay(bind, lead, machine.arena.reserve(self._arena_bytes), steps.ctypes.data, len(steps), own),
        )
        self._uses.append((steps, listed, libraries))
        return address

    def _submit(self) -> None:
        """Leaves the steps that have not run to the pool. It bears being interrupted, and called again."""
        pool, outer = self.machine.pool, queue.settle
        try:
            queue.settle = outer or queue.synchronize
            pool.join()
            steps = np.frombuffer(b"".join(self.steps), uint8)
            if self._words[0] < len(steps):
                pool.begin()
                pool.start(self._as_one_launch(steps), 0, 0, 1)
        finally:
            queue.settle = outer
            pool.end()

    def start(self) -> None:
        self._submit()  # first, since a signal handler that interrupts it empties the queue
        queue.unfinished = Unfinished(self.finish, self.buffers, self)

    def finish(self) -> None:
        self._submit()
        self.machine.pool.join()

    def catch_up(self) -> None:
        """Runs the steps so far, and forgets them. Only for a script that is not on the queue yet."""
        self.finish()
        del self.steps[:], self._uses[1:]
        self._words[0] = self.work = 0
