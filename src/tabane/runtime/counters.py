"""Running totals that devices keep, and `tb.profile` reads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(slots=True)
class Counters:
    launches: int = 0
    compilations: int = 0  # kernels generated, not those found in a cache
    forced_copies: int = 0  # updates that could not overwrite the old value, because something still held it
    timers: list[Callable[[str, float], None]] = field(default_factory=list)  # each gets (kernel, seconds)

    def time(self, kernel: str, seconds: float) -> None:
        for timer in self.timers:
            timer(kernel, seconds)


counters = Counters()
