"""Where a call comes from: the user's line, and the path of the Module that made it. Both are read off the stack."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from tabane.tensors.guards import Watched
from tabane.tensors.waiting import attended_meeting

_PACKAGE = str(Path(__file__).parents[1]) + os.sep


def _frames() -> Iterator[FrameType]:
    """The stack, innermost first. That of an example goes on at the `tb.map` that runs it."""
    frame: FrameType | None = sys._getframe(1)
    meeting = attended_meeting()
    while frame:
        yield frame
        frame = frame.f_back
        if frame is None and meeting:
            frame, meeting = meeting.host.gr_frame, meeting.outer


def user_line() -> str:
    """The innermost line outside this package, as `file:line`."""
    for frame in _frames():
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            break
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _names_between(holder: Watched, member: Watched) -> tuple[str, ...] | None:
    """The shortest chain of attributes that leads from one Module to another."""
    queue: list[tuple[Watched, tuple[str, ...]]] = [(holder, ())]
    seen = {id(holder)}
    for module, names in queue:
        if module is member:
            return names
        for name, child in vars(module).items():
            if isinstance(child, Watched) and id(child) not in seen:
                seen.add(id(child))
                queue.append((child, (*names, name)))
    return None


def running_module() -> str | None:
    """The innermost Module with a method under way, as `blocks.2.up (Linear)`: its path from the outermost one."""
    modules = []
    for frame in _frames():
        code = frame.f_code
        if code.co_argcount and code.co_varnames[0] == "self" and isinstance(x := frame.f_locals.get("self"), Watched):
            modules.append(x)
    if not modules:
        return None
    known: dict[int, tuple[Watched, tuple[str, ...]]] = {}
    for module in reversed(modules):
        if id(module) not in known:
            # Asking the nearest caller first gives a tied Module the name that it was called by.
            paths = (
                (*path, *names)
                for caller, path in reversed(known.values())
                if (names := _names_between(caller, module))
            )
            known[id(module)] = module, next(paths, ())
    module, path = known[id(modules[0])]
    return f"{'.'.join(path)} ({type(module).__name__})" if path else type(module).__name__
