"""Running totals that devices keep, and the events that the engine reports to each open `tb.profile`."""

from __future__ import annotations

import functools
import time
from dataclasses import dataclass, field
from typing import Protocol

clock = functools.partial(time.clock_gettime, time.CLOCK_MONOTONIC)  # the one that generated code reads


class Timer(Protocol):
    def note_launch(self, kernel: str, seconds: float, start: float) -> None: ...
    def note_unbatched(self, origin: str, reason: str, calls: int) -> None: ...
    def note_forced_copies(self, origin: str, copies: int) -> None: ...


@dataclass(slots=True)
class Counters:
    launches: int = 0
    compilations: int = 0  # kernels generated, not those found in a cache
    timers: list[Timer] = field(default_factory=list)  # the open profiles; test this before preparing a report

    def time(self, kernel: str, seconds: float, start: float | None = None) -> None:
        """Reports a launch that began at `start` on `clock`. Without one, it ended just now."""
        for timer in tuple(self.timers):
            timer.note_launch(kernel, seconds, clock() - seconds if start is None else start)

    def note_unbatched(self, origin: str, reason: str, calls: int) -> None:
        """Reports calls from the source line `origin` that ran one by one, and why."""
        for timer in tuple(self.timers):
            timer.note_unbatched(origin, reason, calls)

    def note_forced_copies(self, origin: str, copies: int) -> None:
        """Reports Variables whose update could not overwrite the old value, because something still held it."""
        for timer in tuple(self.timers):
            timer.note_forced_copies(origin, copies)


counters = Counters()
