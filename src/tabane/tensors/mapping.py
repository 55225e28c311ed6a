"""`tb.map`: examples that branch on values take turns on greenlets, so that their reads are batched."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from tabane.tensors.random_stream import Stream, next_key, stream
from tabane.tensors.waiting import Meeting, meeting

if TYPE_CHECKING:
    from greenlet import greenlet

_Example = TypeVar("_Example")
_Result = TypeVar("_Result")


def map(function: Callable[[_Example], _Result], examples: Iterable[_Example]) -> list[_Result]:
    """`[function(e) for e in examples]`, batched even where `function` branches on values.

    An example that reads a value (`item`, `numpy`, `if`, `tb.eval`, a mask index) waits until every other has finished
    or waits too. Then all those values are computed together, and the examples go on, in order, on this thread. So
    whatever they share may change at each read, and a lock must not be held across one.

    Each example starts from the caller's modes and has a random stream of its own, which depends only on its position
    and on one draw from the caller's. The first exception gets a note that names its example; the other examples are
    unwound before it reaches the caller.
    """
    from greenlet import greenlet

    if not callable(function):
        raise TypeError(f"map takes the function first, as in tb.map(f, examples); got a {type(function).__name__}.")
    items = list(examples)
    results: list[Any] = [None] * len(items)
    here, root = Meeting(), next_key()

    def run(index: int) -> None:
        meeting.set(here)
        stream.set(Stream.of_example(root, index))
        try:
            results[index] = function(items[index])
        except Exception as error:
            error.add_note(f"Raised by example {index} of tb.map (of {len(items)}, counting from 0).")
            raise

    waiting: list[greenlet] = []
    try:
        for index in range(len(items)):
            example = greenlet(run)
            example.gr_context = contextvars.copy_context()
            waiting.append(example)
            example.switch(index)
            if example.dead:
                waiting.pop()
        while waiting:
            here.serve()
            for example in waiting:
                example.switch()
            waiting = list(filter(None, waiting))
    except BaseException as error:
        here.is_open = False
        _unwind(waiting, error)
        raise
    finally:
        here.is_open = False
        here.awaited.clear()
    return results


def _unwind(examples: list[greenlet], cause: BaseException) -> None:
    """Ends every suspended example, which runs its `finally` blocks. Only an interrupt there replaces `cause`."""
    interrupt = None
    for example in filter(None, examples):
        try:
            example.throw()
        except Exception as error:
            notes = " ".join(getattr(error, "__notes__", ()))
            cause.add_note(f"While the other examples were unwound, there was also {error!r}. {notes}")
        except BaseException as error:
            interrupt = error
    if interrupt:
        raise interrupt
