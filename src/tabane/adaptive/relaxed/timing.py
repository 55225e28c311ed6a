"""How long a rank's own work takes, and which ranks are not worth waiting for."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Mapping, Sequence
from statistics import median_low
from typing import NamedTuple

from tabane.distributed import Group
from tabane.runtime.counters import counters


class Times(NamedTuple):
    """In seconds."""

    work: float
    waiting: float

    @classmethod
    def pace(cls, ranks: Sequence[Times]) -> Times:
        """The step of the median rank if none were slower. Even the slowest waits while the messages travel."""
        return cls(median_low(x.work for x in ranks), min(x.waiting for x in ranks))

    def slowdown(self, work: float) -> float:
        """How many times longer this step gets if it waits for a rank with so much work."""
        return (work + self.waiting) / sum(self)


def clocks(world: Group) -> Times:
    return Times(time.perf_counter() - world.waited, world.waited)


class Stopwatch:
    def __init__(self, world: Group, window: int) -> None:
        self._world, self.window = world, window
        self._laps: deque[Times] = deque(maxlen=window)
        self._start, self._compilations = clocks(world), counters.compilations

    def lap(self) -> Times | None:
        """Ends a step, which does not count if it compiled. Gives the medians of the last ones, if there are enough."""
        now = clocks(self._world)
        if self._compilations == counters.compilations:
            self._laps.append(Times(now.work - self._start.work, now.waiting - self._start.waiting))
        self._start, self._compilations = now, counters.compilations
        return Times(*map(median_low, zip(*self._laps))) if len(self._laps) == self.window else None


def stragglers(work: Mapping[int, float], pace: Times, slowness: float, most: int) -> list[int]:
    """The slowest ranks, so many that the others have the shortest step when they take over their examples."""
    ranks = sorted(work, key=lambda rank: -work[rank])
    slow = sum(pace.slowdown(work[rank]) > slowness for rank in ranks[:most])
    return ranks[: min(range(slow + 1), key=lambda count: work[ranks[count]] / (len(ranks) - count))]
