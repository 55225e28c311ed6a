"""The thread pool, and the native loop that runs a list of launches on it.

A launch's tasks are dealt out in equal, contiguous shares, so each thread keeps meeting the rows that are in its
own cache. A thread that finishes early takes from the far end of another's share. Nobody ever waits for a thread
that has not started, so a sleeping or descheduled one costs only its help. No result depends on who runs a task.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import threading
import time
from typing import Any, NamedTuple

import numpy as np

from tabane.devices.cpu.jit import Jit
from tabane.devices.cpu.language import (
    Pointer,
    Value,
    Variable,
    call,
    function,
    leave,
    loop,
    repeat,
    run,
    smaller,
    target,
    when,
    where,
)
from tabane.devices.cpu.launches import Code, ceil_divide, read
from tabane.ir.types import int32, int64, uint8
from tabane.runtime.buffers import aligned_block

# Words of the shared state. Those that different threads write are in different cache lines.
_THREADS, _CLOSED = 0, 1
_BUSY, _TIME = 16, 18
_LAUNCH, _SCRATCH, _SCRATCH_STRIDE = 32, 33, 34
_DONE, _SHARES = 48, 64
_LINE = 16
_SPINS = 1 << 16  # a few milliseconds: longer than Python takes between two steps
_SPINS_PER_YIELD = 256
_VICTIMS = 4

# Words of a run's table; the addresses of its buffers follow.
FINISHED, TIMED, OWN_ADDRESS, ARENA_ADDRESS, FIRST_SLOT = range(5)


class Header(NamedTuple):
    """The start of a launch list. Launches follow it, then relocations: (word's address, table entry, offset)."""

    state: Any
    launches: Any
    relocations: Any
    scratch_offset: Any
    scratch_stride: Any


class Entry(NamedTuple):
    function: Any
    words: Any
    tasks: Any
    grain: Any  # tasks claimed at a time; 0 runs them all on the calling thread
    nanoseconds: Any  # how long it took, in the last timed run


def _pause(spins: Value) -> None:
    if target().is_x86:
        call("llvm.x86.sse2.pause")
    else:
        call("llvm.aarch64.isb", "i32 15")
    with when((spins % _SPINS_PER_YIELD).equals(_SPINS_PER_YIELD - 1)):
        call("sched_yield", returns=int32)


def _clock(state: Pointer) -> Value:
    call("clock_gettime", f"i32 {time.CLOCK_MONOTONIC}", state + _TIME, returns=int32)
    return state[_TIME] * 1_000_000_000 + state[_TIME + 1]


def _bounds(share: Value) -> tuple[Value, Value]:
    """A share is one word: its next chunk in the low half, and its end in the high half."""
    return share.astype(int32).astype(int64), share >> 32


def _has_work(share: Pointer) -> Value:
    start, end = _bounds(share.atomic_load())
    return start < end


def generate_pool() -> None:
    @function
    def drain(state: Pointer, me: Value, victims: Value) -> None:
        count = Variable(0)
        for distance in loop(0, victims):
            share, is_mine = state + _SHARES + (me + distance) % state[_THREADS] * _LINE, distance.equals(0)
            with repeat(lambda: _has_work(share)):  # noqa: B023
                start, end = _bounds(share.atomic_add(where(is_mine, 1, -1 << 32)))
                with when(start < end):  # the launch cannot end, or be replaced, before this chunk is reported
                    launch, _ = read(Entry, Pointer.at(state[_LAUNCH], int64))
                    scratch = (Pointer.at(state[_SCRATCH], uint8) + me * state[_SCRATCH_STRIDE]).to(int64)
                    with when(count.value.equals(0)):
                        scratch[0] = -1
                    first = where(is_mine, start, end - 1) * launch.grain
                    run(
                        launch.function,
                        Pointer.at(launch.words, int64),
                        first,
                        smaller(first + launch.grain, launch.tasks),
                        scratch,
                    )
                    count.value += 1
        with when(count.value > 0):
            (state + _DONE).atomic_add(count.value)

    @function
    def work(state: Pointer, me: Value) -> None:
        """Helps with launches, and returns once there have been none for a while."""
        spins = Variable(0)
        with repeat(lambda: (state + _CLOSED).atomic_load().equals(0)):
            with when(_has_work(state + _SHARES + me * _LINE)):
                run("drain", state, me, smaller(state[_THREADS], _VICTIMS))
                spins.value = 0
            _pause(spins.value)
            spins.value += 1
            with when(spins.value > _SPINS):
                with when((state + _BUSY).atomic_load().equals(0)):
                    leave()
                spins.value = 0

    @function
    def run_list(words: Pointer, table: Pointer, first: Value, last: Value) -> None:
        """Runs launches `first` to `last`. Returns 0, or one more than the number of the launch that failed."""
        header, entries = read(Header, words)
        state, size = Pointer.at(header.state, int64), len(Entry._fields)
        with when(first.equals(0)):
            for i in loop(0, header.relocations):
                relocation = entries + header.launches * size + 3 * i
                word, address = Pointer.at(relocation[0], int64), table[relocation[1]] + relocation[2]
                with when(word[0].differs(address)):  # an untouched line stays in the other threads' caches
                    word[0] = address
        scratch, threads = table[ARENA_ADDRESS] + header.scratch_offset, state[_THREADS]
        for i in loop(first, last):
            launch, _ = read(Entry, entries + i * size)
            duration = entries + i * size + Entry._fields.index("nanoseconds")
            with when(table[TIMED].differs(0)):
                duration[0] = _clock(state)
            with when(launch.grain.equals(0)):
                Pointer.at(scratch, int64)[0] = -1
                with when(
                    run(
                        launch.function, Pointer.at(launch.words, int64), 0, launch.tasks, Pointer.at(scratch, int64)
                    ).differs(0)
                ):
                    leave(i + 1)
            with when(launch.grain.differs(0)):
                state[_LAUNCH], state[_SCRATCH], state[_SCRATCH_STRIDE] = (
                    (entries + i * size).address,
                    scratch,
                    header.scratch_stride,
                )
                chunks = ceil_divide(launch.tasks, launch.grain)
                goal, sharers = (state + _DONE).atomic_load() + chunks, smaller(threads, chunks)
                for later in loop(0, sharers):
                    thread = sharers - 1 - later
                    start, end = chunks * thread // sharers, chunks * (thread + 1) // sharers
                    (state + _SHARES + thread * _LINE).atomic_store(start | (end << 32))
                run("drain", state, 0, sharers)
                spins = Variable(0)
                with repeat(lambda: (state + _DONE).atomic_load() < goal):  # noqa: B023
                    _pause(spins.value)
                    spins.value += 1
            with when(table[TIMED].differs(0)):
                duration[0] = _clock(state) - duration[0]
        table[FINISHED] = last.equals(header.launches).astype(int64)


class Pool:
    """The workers are Python threads that spin in native code, without the GIL, and sleep in Python."""

    def __init__(self, jit: Jit, threads: int) -> None:
        self.threads = threads
        (run_list, self._runner), (work, self._worker) = (
            jit.load(Code(name, generate_pool)) for name in ("run_list", "work")
        )
        word = ctypes.c_int64
        self.run_list = ctypes.CFUNCTYPE(word, word, word, word, word)(run_list)
        self._work = ctypes.CFUNCTYPE(word, word, word)(work)
        self._block, self.address = aligned_block(8 * (_SHARES + threads * _LINE))
        self._state = self._block.data.cast("q")
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self._close)

    def _reset(self) -> None:
        self._block.view(np.int64)[:] = 0
        self._state[_THREADS] = self.threads
        self._workers: list[threading.Thread] = []
        self._asleep: list[threading.Lock] = []

    def _serve(self, me: int) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        while not self._state[_CLOSED]:
            self._work(self.address, me)
            self._asleep.append(alarm)
            if self._state[_BUSY] or self._state[_CLOSED]:  # a run began just now, and may not have seen this thread
                self._wake()
            alarm.acquire()

    def _wake(self) -> None:
        try:
            while True:
                self._asleep.pop().release()
        except IndexError:
            pass

    def begin(self) -> None:
        """Readies the workers for a run with parallel launches."""
        self._state[_BUSY] = 1
        if self._asleep:
            self._wake()
        while len(self._workers) + 1 < self.threads and not self._state[_CLOSED]:
            self._workers.append(
                threading.Thread(target=self._serve, args=(len(self._workers) + 1,), name="tabane", daemon=True)
            )
            self._workers[-1].start()

    def end(self) -> None:
        self._state[_BUSY] = 0

    def _close(self) -> None:
        """Workers must have left the generated code before the interpreter frees it."""
        self._state[_CLOSED] = 1
        self._wake()
        for worker in self._workers:
            if worker.is_alive():
                worker.join(1)
