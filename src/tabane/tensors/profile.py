"""`tb.profile`: what was recorded, compiled and launched, the time of each kernel, and what was slower than need be."""

from __future__ import annotations

import json
import os
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple, Self

from tabane.runtime.counters import clock, counters
from tabane.tensors.graph import serials

_SHOWN = 30
_TRACED_LAUNCHES = 1_000_000


class Unbatched(NamedTuple):
    origin: str  # file:line
    reason: str
    calls: int


class profile:
    """Measures what a `with` block does. Work is counted when it runs, so read the results inside the block.

    Attributes:
        calls: calls recorded.
        launches: kernels run.
        compilations: kernels generated; those found in the disk cache do not count.
        seconds: total time by kernel. Timing runs the launches one by one, which adds about a microsecond to each.
        forced_copies: by source line, how many times an atomic update, such as an optimizer's step, could not
            overwrite a Variable's old value because something still held it.
    """

    def __init__(self) -> None:
        self.calls = self.launches = self.compilations = 0
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.forced_copies: Counter[str] = Counter()
        self._runs: Counter[str] = Counter()
        self._unbatched: Counter[tuple[str, str]] = Counter()
        self._timeline: list[tuple[str, float, float]] = []
        self._began = clock()

    def __enter__(self) -> Self:
        if self in counters.timers:
            raise RuntimeError("this profile is already open; make another with tb.profile() to nest them.")
        self._start = next(serials) + 1, counters.launches, counters.compilations
        counters.timers.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        counters.timers.remove(self)
        self.calls += next(serials) - self._start[0]
        self.launches += counters.launches - self._start[1]
        self.compilations += counters.compilations - self._start[2]

    def note_launch(self, kernel: str, seconds: float, start: float) -> None:
        self.seconds[kernel] += seconds
        self._runs[kernel] += 1
        if len(self._timeline) < _TRACED_LAUNCHES:
            self._timeline.append((kernel, start, seconds))

    def note_unbatched(self, origin: str, reason: str, calls: int) -> None:
        self._unbatched[origin, reason] += calls

    def note_forced_copies(self, origin: str, copies: int) -> None:
        self.forced_copies[origin] += copies

    @property
    def unbatched(self) -> list[Unbatched]:
        """The calls that ran one by one, by source line and reason, the most numerous first."""
        return [Unbatched(*key, calls) for key, calls in self._unbatched.most_common()]

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the first million launches as a Chrome trace, which Perfetto and chrome://tracing open."""
        track = {"pid": 0, "tid": 0}
        events: list[dict[str, Any]] = [{"name": "thread_name", "ph": "M", "args": {"name": "kernels"}} | track]
        end = 0.0
        for kernel, start, seconds in sorted(self._timeline, key=lambda launch: launch[1]):
            # The queue runs one launch at a time, so those whose start a device could only guess go end to end.
            begin, length = max((start - self._began) * 1e6, end), seconds * 1e6
            events.append({"name": kernel, "cat": "kernel", "ph": "X", "ts": begin, "dur": length} | track)
            end = begin + length
        omitted = self._runs.total() - len(self._timeline)
        trace = {"traceEvents": events, "displayTimeUnit": "ns", "otherData": {"omitted launches": omitted}}
        Path(path).write_text(json.dumps(trace), encoding="utf-8")

    def __str__(self) -> str:
        total = sum(self.seconds.values())
        lines = [
            f"{self.calls} calls, {self.launches} launches, {self.compilations} compilations, "
            f"{total * 1e3:.2f} ms in kernels",
            f"{'ms':>10} {'share':>6} {'runs':>7}  kernel",
        ]
        ranked = sorted(self.seconds.items(), key=lambda item: -item[1])
        for kernel, seconds in ranked[:_SHOWN]:
            lines.append(f"{seconds * 1e3:10.3f} {seconds / (total or 1):6.1%} {self._runs[kernel]:7}  {kernel}")
        if len(ranked) > _SHOWN:
            lines.append(f"{sum(s for _, s in ranked[_SHOWN:]) * 1e3:10.3f} in {len(ranked) - _SHOWN} more kernels")
        lines += _counted("calls", "not batched", [(f"{x.origin}: {x.reason}", x.calls) for x in self.unbatched])
        lines += _counted("copies", "forced, as the old value was still held", self.forced_copies.most_common())
        return "\n".join(lines)


def _counted(unit: str, heading: str, rows: list[tuple[str, int]]) -> list[str]:
    lines = [f"{count:10}  {text}" for text, count in rows[:_SHOWN]]
    if len(rows) > _SHOWN:
        lines.append(f"{sum(count for _, count in rows[_SHOWN:]):10}  in {len(rows) - _SHOWN} more places")
    return ["", f"{unit:>10}  {heading}", *lines] if rows else []
