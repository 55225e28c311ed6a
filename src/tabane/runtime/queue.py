"""The one ordered queue. The end of a run may still be on it while Python records what comes next."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Container
from typing import NamedTuple


class Unfinished(NamedTuple):
    finish: Callable[[], object]  # returns once the run is over; calling it again is harmless
    writes: Container[object]  # the buffers that cannot be read until then
    uses: object  # whatever must stay alive until then
    is_open: bool = False  # the next run may be put behind it; then, `writes` has its only reference to each of those


class _Queue:
    """
    Attributes:
        settle: set while a device is in the midst of a run, for a signal handler that interrupts it. It commits the
            run if it has finished; if it has not, its inputs are unchanged. The device itself is not free to be used.
    """

    __slots__ = ("lock", "settle", "unfinished")

    def __init__(self) -> None:
        self.unfinished: Unfinished | None = None
        self.settle: Callable[[], object] | None = None
        self.lock = threading.RLock()
        os.register_at_fork(before=self._hold, after_in_parent=self._release, after_in_child=self._release)

    def is_interrupted(self) -> bool:
        """Whether this thread is in the midst of a run. Another, which only reads, sets `settle` under the lock."""
        if not self.settle:
            return False
        with self.lock:
            return self.settle is not None

    def synchronize(self) -> None:
        """Returns once everything on the queue has run."""
        with self.lock:
            while unfinished := self.unfinished:
                unfinished.finish()
                if self.unfinished is unfinished:  # a signal handler may have left another
                    self.unfinished = None

    def _hold(self) -> None:
        self.lock.acquire()
        self.synchronize()  # the child has no thread to finish it

    def _release(self) -> None:
        self.lock.release()


queue = _Queue()
