"""The thread pool. Its workers are Python threads that spin in native code, without the GIL, and sleep in Python."""

from __future__ import annotations

import atexit
import functools
import os
import threading

from tabane.devices.cpu.jit import Jit
from tabane.devices.cpu.launches import Code
from tabane.devices.cpu.runner import BUSY, CLOSED, LINE, SHARES, THREADS, generate_runner
from tabane.runtime.buffers import aligned_block
from tabane.runtime.queue import queue


class Pool:
    def __init__(self, jit: Jit, threads: int) -> None:
        self.threads = threads
        self._jit = jit  # it owns the code that the workers run
        self._block, self.address = aligned_block(8 * (SHARES + threads * LINE))
        self._state = self._block.data.cast("q")
        self.start, self._work = (
            jit.function(Code("start", generate_runner), 4),
            jit.function(Code("work", generate_runner), 2),
        )
        self.join = functools.partial(jit.function(Code("join", generate_runner), 1), self.address)
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self._close)

    def _reset(self) -> None:
        self._block[:] = 0
        self._state[THREADS] = self.threads
        self._workers: list[threading.Thread] = []
        self._asleep: list[threading.Lock] = []

    def _serve(self, me: int) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        while not self._state[CLOSED]:
            self._work(self.address, me)
            self._asleep.append(alarm)
            if self._state[BUSY] or self._state[CLOSED]:  # a run began just now, and may not have seen this thread
                self._wake()
            alarm.acquire()

    def _wake(self) -> None:
        try:
            while True:
                self._asleep.pop().release()
        except IndexError:
            pass

    def begin(self) -> None:
        """Readies the workers for a run with launches to share."""
        self._state[BUSY] = 1
        if self._asleep:
            self._wake()
        while len(self._workers) + 1 < self.threads and not self._state[CLOSED]:
            worker = threading.Thread(target=self._serve, args=(len(self._workers) + 1,), name="tabane", daemon=True)
            self._workers.append(worker)
            worker.start()

    def end(self) -> None:
        self._state[BUSY] = 0

    def _close(self) -> None:
        """Workers must have left the generated code before the interpreter frees it."""
        queue.synchronize()
        self._state[CLOSED] = 1
        self._wake()
        for worker in self._workers:
            if worker.is_alive():
                worker.join(1)
