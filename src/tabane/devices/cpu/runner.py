"""The native code that runs a list of launches on the pool's threads.

A launch's tasks are dealt out in equal, contiguous shares, so each thread keeps meeting the rows that are in its
own cache. A thread that finishes early takes from the far end of another's share. Nobody ever waits for a thread
that has not started, so a sleeping or descheduled one costs only its help. No result depends on who runs a task.

Thread 0 is the caller. It can leave the tail of a list for thread 1 to lead, and `join` in again later.
"""

from __future__ import annotations

import time
from typing import Any, NamedTuple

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
from tabane.devices.cpu.launches import THREAD_NUMBER, ceil_divide, read
from tabane.ir.types import int32, int64, uint8

WORTH_SHARING = 12_000  # cycles
_CHUNKS_PER_THREAD = 16
_SPINS = 1 << 21  # some tens of milliseconds: longer than Python takes to record a batch of examples
_SPINS_PER_YIELD = 256
_VICTIMS = 4

# Words of the pool's state. Those that different threads write are in different cache lines.
LINE = 16
THREADS, CLOSED = 0, 1
BUSY, _TIME = 16, 18
_LAUNCH, _TASKS, _GRAIN, _SCRATCH, _SCRATCH_STRIDE = range(32, 37)
_DONE = 48
_TAIL, _TAIL_LIST, _TAIL_FIRST = 64, 65, 66
SHARES = 80
_NO_TAIL, _OFFERED, _CLAIMED = range(3)

# Words of a list's table, which is what changes from run to run. The addresses of its buffers follow.
FINISHED, TIMED, ONE, OWN_ADDRESS, ARENA_ADDRESS, FIRST_SLOT = range(6)


class Header(NamedTuple):
    """The start of a launch list. Its Entries follow."""

    state: Any
    table: Any
    launches: Any
    terms: Any
    term_count: Any
    scratch: Any
    scratch_stride: Any


class Entry(NamedTuple):
    function: Any
    words: Any
    number: Any  # this and the next four are its Tasks
    rows: Any
    row_block: Any
    columns: Any
    column_block: Any
    work: Any
    nanoseconds: Any  # how long it took, in the last timed run
    began: Any = 0  # and when, in nanoseconds


class Term(NamedTuple):
    """A word that changes from run to run is a sum of terms. The last of them says which word it is."""

    entry: Any  # of the table
    factor: Any
    word: Any  # its address, or 0


def _tasks(launch: Entry) -> Value:
    down: Value = ceil_divide(launch.rows, launch.row_block)
    across: Value = ceil_divide(launch.columns, launch.column_block)
    number: Value = launch.number
    return number * down * across


def _pause(spins: Variable) -> None:
    if target().is_x86:
        call("llvm.x86.sse2.pause")
    else:
        call("llvm.aarch64.isb", "i32 15")
    spins.value += 1
    with when((spins.value % _SPINS_PER_YIELD).equals(0)):
        call("sched_yield", returns=int32)


def _clock(state: Pointer) -> Value:
    call("clock_gettime", f"i32 {time.CLOCK_MONOTONIC}", state + _TIME, returns=int32)
    return state[_TIME] * 1_000_000_000 + state[_TIME + 1]


def _share(state: Pointer, thread: Value | int) -> Pointer:
    """One word: the share's next chunk in the low half, and its end in the high half."""
    return state + SHARES + thread * LINE


def _bounds(share: Value) -> tuple[Value, Value]:
    return share.astype(int32).astype(int64), share >> 32


def _has_work(share: Pointer) -> Value:
    start, end = _bounds(share.atomic_load())
    return start < end


def _fresh_scratch(start: Value, stride: Value, me: Value) -> Pointer:
    scratch = (Pointer.at(start, uint8) + me * stride).to(int64)
    scratch[0], scratch[THREAD_NUMBER] = -1, me
    return scratch


def _generate_sharing() -> None:
    @function
    def drain(state: Pointer, me: Value, victims: Value) -> None:
        count, scratch = Variable(0), Variable(0)
        for distance in loop(0, victims):
            share, is_mine = _share(state, (me + distance) % state[THREADS]), distance.equals(0)
            with repeat(lambda: _has_work(share)):  # noqa: B023
                start, end = _bounds(share.atomic_add(where(is_mine, 1, -1 << 32)))
                with when(start < end):  # the launch cannot end, or be replaced, before this chunk is reported
                    launch, _ = read(Entry, Pointer.at(state[_LAUNCH], int64))
                    with when(count.value.equals(0)):
                        scratch.value = _fresh_scratch(state[_SCRATCH], state[_SCRATCH_STRIDE], me).address
                    first = where(is_mine, start, end - 1) * state[_GRAIN]
                    tasks = first, smaller(first + state[_GRAIN], state[_TASKS])
                    run(launch.function, Pointer.at(launch.words, int64), *tasks, Pointer.at(scratch.value, int64))
                    count.value += 1
        with when(count.value > 0):
            (state + _DONE).atomic_add(count.value)

    @function
    def share_out(words: Pointer, entry: Pointer, tasks: Value, me: Value) -> None:
        (header, _), (launch, _) = read(Header, words), read(Entry, entry)
        state = Pointer.at(header.state, int64)
        threads = state[THREADS]
        grain = ceil_divide(tasks, smaller(threads * _CHUNKS_PER_THREAD, 4 * launch.work // WORTH_SHARING))
        state[_LAUNCH], state[_TASKS], state[_GRAIN] = entry.address, tasks, grain
        state[_SCRATCH], state[_SCRATCH_STRIDE] = header.scratch, header.scratch_stride
        chunks = ceil_divide(tasks, grain)
        goal, sharers = (state + _DONE).atomic_load() + chunks, smaller(threads, chunks)
        for later in loop(0, sharers):
            thread = sharers - 1 - later
            _share(state, thread).atomic_store(chunks * thread // sharers | (chunks * (thread + 1) // sharers << 32))
        run("drain", state, me, where(me.equals(0), sharers, threads))
        spins = Variable(0)
        with repeat(lambda: (state + _DONE).atomic_load() < goal):
            _pause(spins)


def _generate_leading() -> None:
    @function
    def lead(words: Pointer, first: Value, last: Value, me: Value) -> None:
        """Runs launches `first` to `last`. Returns 0, or one more than the number of the launch that failed."""
        header, entries = read(Header, words)
        state, timed = Pointer.at(header.state, int64), Pointer.at(header.table, int64)[TIMED].differs(0)
        for i in loop(first, last):
            entry = entries + i * len(Entry._fields)
            launch, duration = read(Entry, entry)[0], entry + Entry._fields.index("nanoseconds")
            with when(timed):
                entry[Entry._fields.index("began")] = _clock(state)
            tasks = _tasks(launch)
            shared = (launch.work >= WORTH_SHARING) & (tasks > 1) & (state[THREADS] > 1)
            with when(shared):
                run("share_out", words, entry, tasks, me)
            with when(~shared):
                scratch = _fresh_scratch(header.scratch, header.scratch_stride, me)
                with when(run(launch.function, Pointer.at(launch.words, int64), 0, tasks, scratch).differs(0)):
                    leave(i + 1)
            with when(timed):
                duration[0] = _clock(state) - entry[Entry._fields.index("began")]

    @function
    def bind(words: Pointer) -> None:
        """Works out the words that depend on the table."""
        header, _ = read(Header, words)
        table, total = Pointer.at(header.table, int64), Variable(0)
        for i in loop(0, header.term_count):
            term, _ = read(Term, Pointer.at(header.terms, int64) + i * len(Term._fields))
            total.value += table[term.entry] * term.factor
            with when(term.word.differs(0)):
                word = Pointer.at(term.word, int64)
                with when(word[0].differs(total.value)):  # an untouched line stays in the other threads' caches
                    word[0] = total.value
                total.value = 0

    @function
    def start(words: Pointer, first: Value, last: Value, offer: Value) -> None:
        """Runs launches `first` to `last` as thread 0. With `offer`, the rest are left to thread 1."""
        with when(first.equals(0)):
            run("bind", words)
        failed = run("lead", words, first, last, 0)
        with when(failed.differs(0)):
            leave(failed)
        header, _ = read(Header, words)
        with when(offer.differs(0)):
            state = Pointer.at(header.state, int64)
            state[_TAIL_LIST], state[_TAIL_FIRST] = words.address, last
            (state + _TAIL).atomic_store(_OFFERED)
        Pointer.at(header.table, int64)[FINISHED] = (last.equals(header.launches) | offer.differs(0)).astype(int64)

    @function
    def take_tail(state: Pointer, me: Value) -> None:
        with when((state + _TAIL).atomic_load().equals(_OFFERED)), when((state + _TAIL).replace(_OFFERED, _CLAIMED)):
            words = Pointer.at(state[_TAIL_LIST], int64)
            run("lead", words, state[_TAIL_FIRST], read(Header, words)[0].launches, me)
            (state + _TAIL).atomic_store(_NO_TAIL)
            leave(1)


def generate_runner() -> None:
    _generate_sharing()
    _generate_leading()

    def help_out(state: Pointer, me: Value | int, spins: Variable) -> None:
        with when(_has_work(_share(state, me))):
            run("drain", state, me, smaller(state[THREADS], _VICTIMS))
            spins.value = 0
        _pause(spins)

    @function
    def join(state: Pointer) -> None:
        """Returns once no tail is left, helping with it meanwhile."""
        run("take_tail", state, 0)
        spins = Variable(0)
        with repeat(lambda: (state + _TAIL).atomic_load().differs(_NO_TAIL)):
            help_out(state, 0, spins)

    @function
    def work(state: Pointer, me: Value) -> None:
        """Helps with launches, and returns once there have been none for a while."""
        spins = Variable(0)
        with repeat(lambda: (state + CLOSED).atomic_load().equals(0)):
            with when(me.equals(1)), when(run("take_tail", state, me).differs(0)):
                spins.value = 0
            help_out(state, me, spins)
            with when(spins.value > _SPINS):
                with when((state + BUSY).atomic_load().equals(0) & (state + _TAIL).atomic_load().equals(_NO_TAIL)):
                    leave()
                spins.value = 0
