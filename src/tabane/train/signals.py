"""Putting off the signals that ask a process to end, until the step in hand is saved."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class Stopped(SystemExit):
    """A signal has ended a run, whose checkpoint is of `step`. Uncaught, it exits with 128 plus the signal's number."""

    def __init__(self, number: int, step: int) -> None:
        super().__init__(128 + number)
        self.signal, self.step = signal.Signals(number), step


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Gives the list of those received. Only a second Ctrl-C acts at once: launchers often send SIGTERM twice."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with contextlib.ExitStack() as restoring:
        if threading.current_thread() is threading.main_thread():  # Python lets no other thread handle signals
            for number in _STOPPING:
                restoring.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
        yield received
