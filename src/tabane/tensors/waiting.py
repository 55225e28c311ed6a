"""Reading values. An example of `tb.map` waits here for the others, so that all their reads run as one."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING

from tabane.ir.errors import TraceError
from tabane.tensors.flush import evaluate
from tabane.tensors.graph import Value, lock

if TYPE_CHECKING:
    from greenlet import greenlet

_holds_lock = lock._is_owned  # type: ignore[attr-defined]


class Meeting:
    """Where the examples of one `tb.map` wait.

    Attributes:
        host: the greenlet that called `tb.map`, and is the parent of each example's.
        outer: the meeting that the host itself attends, when maps are nested.
        is_open: whether examples may wait. They may not while they are being unwound.
    """

    __slots__ = ("awaited", "host", "is_open", "outer", "running")

    def __init__(self) -> None:
        from greenlet import getcurrent

        self.running = getcurrent
        self.host: greenlet = getcurrent()
        self.outer = attended_meeting()
        self.awaited: list[Value] = []
        self.is_open = True

    def serve(self) -> None:
        """Computes all that the examples wait for."""
        awaited, self.awaited = self.awaited, []
        # Such an error belongs to one example. It meets it again, at its own line, when it finds its value missing.
        with contextlib.suppress(IndexError, MemoryError, TraceError):
            compute(awaited)


meeting: ContextVar[Meeting | None] = ContextVar("meeting", default=None)


def attended_meeting() -> Meeting | None:
    """The meeting of the example that is running. A thread or greenlet that only copied its context has none."""
    found = meeting.get()
    return found if found and found.running().parent is found.host else None


def compute(values: Sequence[Value]) -> None:
    """Returns once `values` have their data."""
    found = attended_meeting()
    # Greenlets of one thread share its locks, so the graph's would not keep the next example out.
    if found and found.is_open and not _holds_lock():
        missing = [value for value in values if value.data is None]
        if missing:
            found.awaited += missing
            found.host.switch()
        for value in missing:
            if value.data is None:
                break
        else:
            return
    evaluate(values)
