"""The one ordered queue. The end of a run may still be on it while Python records what comes next."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Unfinished(NamedTuple):
    finish: Callable[[], object]  # returns once the run is over; calling it again is harmless
    writes: Sequence[object]  # the buffers that cannot be read until then
    uses: object  # whatever must stay alive until then


class _Queue:
    __slots__ = ("_waiting", "unfinished")

    def __init__(self) -> None:
        self.unfinished: Unfinished | None = None
        self._waiting = threading.RLock()
        os.register_at_fork(before=self._hold, after_in_parent=self._release, after_in_child=self._release)

    def synchronize(self) -> None:
        """Returns once everything on the queue has run."""
        with self._waiting:
            if self.unfinished:
                self.unfinished.finish()
                self.unfinished = None

    def _hold(self) -> None:
        self._waiting.acquire()
        self.synchronize()  # the child has no thread to finish it

    def _release(self) -> None:
        self._waiting.release()


queue = _Queue()
