"""Showing a run's progress: a live bar on a terminal, and occasional plain lines anywhere else."""

from __future__ import annotations

import statistics
import time
from collections import deque
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from tabane.train import Step

_AVERAGED_STEPS = 20
_PLAIN_LINES = 10
_LONGEST_SILENCE = 30  # seconds


class Display:
    def __init__(self, steps_done: int, steps: int, tokens_per_step: int) -> None:
        self._steps, self._tokens_per_step = steps, tokens_per_step
        self._losses: deque[float] = deque(maxlen=_AVERAGED_STEPS)
        self._durations: deque[float] = deque(maxlen=_AVERAGED_STEPS)
        self._stepped_at = self._printed_at = time.perf_counter()
        console = Console()
        self._live = console.is_interactive
        columns = BarColumn(bar_width=16), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=console, refresh_per_second=4)
        self._task = self._bar.add_task("compiling", total=steps, completed=steps_done)

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._live:
            self._bar.stop()

    def show(self, step: Step) -> None:
        now = time.perf_counter()
        self._losses.append(step.loss)
        self._durations.append(now - self._stepped_at)
        self._stepped_at = now
        due = step.step % -(-self._steps // _PLAIN_LINES) == 0 or step.step == self._steps
        if self._live:
            self._bar.update(self._task, completed=step.step, description=self._status(step.step))
        elif due or now - self._printed_at > _LONGEST_SILENCE:
            self._printed_at = now
            print(self._status(step.step), flush=True)

    def _status(self, step: int) -> str:
        duration = statistics.median_low(self._durations)  # leaves out the steps that compiled or saved
        left = timedelta(seconds=round(duration * (self._steps - step)))
        return (
            f"step {step}/{self._steps}  loss {statistics.fmean(self._losses):.3f}  "
            f"{self._tokens_per_step / duration:,.0f} tokens/s  {left} left"
        )
