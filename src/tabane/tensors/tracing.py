"""Tracing: running a function on placeholders, and lifting the calls that it recorded into a Program."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tabane import ir
from tabane.ir import Node, Program
from tabane.ir.types import FLOATS
from tabane.runtime.cache import Cache
from tabane.tensors.graph import Call, Value, by_serial, serials
from tabane.tensors.modes import changed
from tabane.tensors.numbers import NumberLog

Route = tuple[Value, int]  # an example of `tb.map`: the key that the map drew, and the example's position


class Trace:
    """What a function under `tb.compile` did beyond its result, which must be done anew for every call."""

    def __init__(self) -> None:
        self.numbers = NumberLog()
        self.draws: list[Value] = []  # the keys of its random draws
        self.routes: dict[Value, Route] = {}  # for those of them that an example of `tb.map` drew
        self.outer = current_trace()
        # By Variable: its value when first used, its value as the function sees it now, and what was last assigned.
        self.before: dict[Any, Value] = {}
        self.now: dict[Any, Value] = {}
        self.assigned: dict[Any, Value] = {}


_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)
current_trace = _trace.get
# What is derived from a Program lives only as long as it does, and `vmap` and `scan` lift theirs anew on every call.
_recent: Cache[Program, None] = Cache(256)


@contextmanager
def tracing(transform: str, trace: Trace | None = None) -> Iterator[int]:
    """Records without running. Gives the serial after which calls belong to this trace."""
    token = _trace.set(trace or _trace.get())
    try:
        with changed(tracing=transform):
            yield next(serials)
    finally:
        _trace.reset(token)


def lift(
    inputs: Sequence[Value], outputs: Sequence[Value], start: int, fixed: Callable[[Value], bool] = lambda _: False
) -> tuple[Program, list[Value]]:
    """The Program of the calls since `start`, and the other values that it takes after `inputs`.

    Python numbers for which `fixed` holds become constants instead.
    """
    nodes: dict[Value, Node] = {value: ir.placeholder(value.kind.type) for value in inputs}
    captured: list[Value] = []
    calls: dict[Call, None] = {}
    queue = list(outputs)
    for value in queue:
        call = value.call
        if value in nodes:
            continue
        if call is not None and call.serial > start and value.data is None:
            if call not in calls:
                calls[call] = None
                queue += call.operands
        elif fixed(value):
            nodes[value] = ir.full((), value.data, value.kind.dtype)
        else:
            nodes[value] = ir.placeholder(value.kind.type)
            captured.append(value)
    for call in sorted(calls, key=by_serial):
        wanted = call.operation.wanted
        operands = [
            ir.stop_gradient(nodes[x])
            if x.kind.tracked and x.kind.dtype in FLOATS and not wanted >> i & 1
            else nodes[x]
            for i, x in enumerate(call.operands)
        ]
        for reference, node in zip((*call.outputs, *call.residuals), call.operation.program(*operands)):
            if (output := reference()) is not None:
                nodes.setdefault(output, node)
    program = Program.between([nodes[x] for x in (*inputs, *captured)], [nodes[x] for x in outputs])
    _recent.put(program, None)
    return program, captured
