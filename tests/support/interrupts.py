"""Signal handlers and Ctrl-C, delivered at a chosen point."""

import itertools
import sys
from pathlib import Path

import tabane as tb

PACKAGE = str(Path(tb.__file__).parent)
ENGINE = tuple(f"{PACKAGE}/{name}" for name in ("tensors/flush", "tensors/regions", "runtime/", "devices/"))


def handled(action, handler, point, files=ENGINE):
    """Runs `action`, and `handler` before the given one of the lines that it runs in `files`, if there are so many."""
    points = itertools.count()

    def on_line(frame, event, argument):
        if event == "line" and next(points) == point:
            handler()
        return on_line

    previous = sys.gettrace()
    try:
        sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(files) else None)
        action()
    finally:
        sys.settrace(previous)
    return next(points) > point


def at_every_line(trial, stride=1):
    """Calls `trial(point)` until it says that there is no such point. Its first runs fill the caches."""
    trial(-1), trial(-1)
    assert sum(itertools.takewhile(bool, map(trial, itertools.count(0, stride)))) > 5


def interrupted(action, point):
    """Runs `action` with a KeyboardInterrupt at the given one of the places where Python could deliver a signal: on
    entering one of the package's functions, or on coming back to it from a built-in. Tells whether that happened."""
    points = itertools.count()

    def interrupt(frame, event, argument):
        code = frame.f_code
        exempt = code.co_name in ("__enter__", "__exit__")  # no pure-Python context manager survives one there
        eligible = event in ("call", "c_return") and code.co_filename.startswith(PACKAGE) and not exempt
        if eligible and next(points) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert next(points) <= point, "the interrupt was swallowed"
    return False
