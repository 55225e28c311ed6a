"""`tb.profile`: counts of calls, launches and compilations, and the time of each kernel."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Self

from tabane.runtime.counters import counters
from tabane.tensors.graph import serials

_SHOWN = 30


class profile:
    """Measures what a `with` block does. Work is counted when it runs, so read the results inside the block.

    Attributes:
        calls: calls recorded.
        launches: kernels run.
        compilations: kernels generated; those found in the disk cache do not count.
        seconds: total time by kernel. Timing runs the launches one by one, which adds about a microsecond to each.
    """

    def __init__(self) -> None:
        self.calls = self.launches = self.compilations = 0
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._runs: Counter[str] = Counter()

    def _time(self, kernel: str, seconds: float) -> None:
        self.seconds[kernel] += seconds
        self._runs[kernel] += 1

    def __enter__(self) -> Self:
        self._start = next(serials) + 1, counters.launches, counters.compilations
        counters.timers.append(self._time)
        return self

    def __exit__(self, *error: object) -> None:
        counters.timers.remove(self._time)
        self.calls += next(serials) - self._start[0]
        self.launches += counters.launches - self._start[1]
        self.compilations += counters.compilations - self._start[2]

    def __str__(self) -> str:
        total = sum(self.seconds.values())
        lines = [
            f"{self.calls} calls, {self.launches} launches, {self.compilations} compilations, "
            f"{total * 1e3:.2f} ms in kernels",
            f"{'ms':>10} {'share':>6} {'runs':>7}  kernel",
        ]
        ranked = sorted(self.seconds.items(), key=lambda item: -item[1])
        for kernel, seconds in ranked[:_SHOWN]:
            lines.append(f"{seconds * 1e3:10.3f} {seconds / total:6.1%} {self._runs[kernel]:7}  {kernel}")
        if len(ranked) > _SHOWN:
            lines.append(f"{sum(s for _, s in ranked[_SHOWN:]) * 1e3:10.3f} in {len(ranked) - _SHOWN} more kernels")
        return "\n".join(lines)
