"""Work that threads do before it is asked for. They end with the block that started them."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# One for each `read_ahead` that this thread works for, directly or through another worker.
_endings: contextvars.ContextVar[tuple[threading.Event, ...]] = contextvars.ContextVar("endings", default=())


def stop_if_unwanted() -> None:
    """Long work calls this often. It raises in a worker whose result will never be read."""
    if any(ending.is_set() for ending in _endings.get()):
        raise CancelledError


@contextlib.contextmanager
def read_ahead(
    function: Callable[[_Item], _Result], items: Iterable[_Item], workers: int, depth: int
) -> Iterator[Iterator[_Result]]:
    """Gives `map(function, items)`, with `depth` calls under way in threads. An error is raised at its turn."""
    if not workers:
        yield (function(item) for item in items)
        return
    ending, waiting = threading.Event(), iter(items)
    started: deque[Future[_Result]] = deque()
    pool = ThreadPoolExecutor(workers, "tabane-read-ahead")

    def start(count: int) -> None:
        for item in itertools.islice(waiting, count):
            context = contextvars.copy_context()
            context.run(_endings.set, (*_endings.get(), ending))
            started.append(pool.submit(context.run, function, item))

    def results() -> Iterator[_Result]:
        while started:
            result = started.popleft().result()
            start(1)
            yield result

    try:
        start(depth)
        yield results()
    finally:
        ending.set()
        pool.shutdown(cancel_futures=True)
