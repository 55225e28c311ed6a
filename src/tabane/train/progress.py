"""Showing a run's progress: a live bar on a terminal, and occasional plain lines anywhere else."""

from __future__ import annotations

import statistics
import time
from collections import deque
from datetime import timedelta
from typing import Self

from tabane.train.metrics import Metrics

_AVERAGED_STEPS = 20
_PLAIN_LINES = 10
_LONGEST_SILENCE = 30  # seconds
_REFRESHES = 4  # each second


class Progress:
    """The speed is in tokens if the metrics count `tokens`, and otherwise in steps."""

    def __init__(self, steps_done: int, steps: int, shown: bool = True) -> None:
        from rich import console, progress

        self._steps, self._shown = steps, shown and steps_done < steps
        self._recent: deque[tuple[Metrics, float]] = deque(maxlen=_AVERAGED_STEPS)  # each with its duration
        self._stepped_at = self._printed_at = time.perf_counter()
        terminal = console.Console()
        self._live = self._shown and terminal.is_interactive
        columns = progress.BarColumn(bar_width=16), progress.TextColumn("{task.description}")
        self._bar = progress.Progress(*columns, console=terminal, refresh_per_second=_REFRESHES)
        self._task = self._bar.add_task("compiling", total=steps, completed=steps_done)

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._live:
            self._bar.stop()

    def show(self, step: int, metrics: Metrics) -> None:
        if not self._shown:
            return
        now = time.perf_counter()
        self._recent.append((metrics, now - self._stepped_at))
        self._stepped_at = now
        scores = "".join(f"  {name} {x:.4f}" for name, x in metrics.items() if name.startswith("validation_"))
        is_due = step % -(-self._steps // _PLAIN_LINES) == 0 or step == self._steps
        if is_due or now - self._printed_at > (1 / _REFRESHES if self._live else _LONGEST_SILENCE):
            self._printed_at = now
            if self._live:
                self._bar.update(self._task, completed=step, description=self._status(step))
            else:
                print(self._status(step), flush=True)
        if scores:
            print(f"step {step}{scores}", flush=True)

    def _status(self, step: int) -> str:
        recent, durations = zip(*self._recent)
        duration = statistics.median_low(durations)  # leaves out the steps that compiled or saved
        if "tokens" in recent[-1]:
            speed = f"{statistics.fmean(x.get('tokens', 0) for x in recent) / duration:,.0f} tokens/s"
        else:
            speed = f"{1 / duration:,.2f} steps/s"
        loss, left = statistics.fmean(x["loss"] for x in recent), round(duration * (self._steps - step))
        return f"step {step}/{self._steps}  loss {loss:.3f}  {speed}  {timedelta(seconds=left)} left"
