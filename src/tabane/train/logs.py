"""A run's logs of metrics and decisions, which one rank at a time writes. See docs/formats.md."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from tabane.adaptive import Policy
from tabane.tensors.serialization import replacing
from tabane.train.events import Events
from tabane.train.metrics import FILE_NAME as METRICS, Metrics, append_line

DECISIONS = "decisions.jsonl"


class Logs:
    """While they are closed, nothing is written."""

    def __init__(self, folder: Path, policies: Sequence[Policy], has_events: bool) -> None:
        self._folder, self._policies, self._has_events = folder, policies, has_events
        self._held = contextlib.ExitStack()
        self._metrics: BinaryIO | None = None
        self._events: Events | None = None

    @property
    def is_open(self) -> bool:
        return self._metrics is not None

    def open(self) -> None:
        self._metrics = self._held.enter_context(open(self._folder / METRICS, "ab", buffering=0))  # noqa: SIM115
        self._events = self._held.enter_context(contextlib.closing(Events(self._folder))) if self._has_events else None
        self._decisions_written = -1
        self._copy_decisions()

    def close(self) -> None:
        self._metrics = self._events = None
        self._held.close()

    def add(self, step: int, metrics: Metrics) -> None:
        if self._metrics:
            append_line(self._metrics, step, metrics)
            self._copy_decisions()
        if self._events:
            self._events.add(step, metrics)

    def sync(self) -> None:
        """The metrics go to disk first, so that they are never behind the checkpoint."""
        if self._metrics:
            os.fsync(self._metrics.fileno())

    def _copy_decisions(self) -> None:
        """They are rare, and a checkpoint holds them all. Replacing the file drops those that a kill has undone."""
        if self._policies and (count := sum(len(x.decisions) for x in self._policies)) != self._decisions_written:
            decisions = sorted((x for policy in self._policies for x in policy.decisions), key=lambda x: x.step)
            with replacing(self._folder / DECISIONS) as draft:
                draft.write_text("".join(json.dumps(x._asdict()) + "\n" for x in decisions))
            self._decisions_written = count
