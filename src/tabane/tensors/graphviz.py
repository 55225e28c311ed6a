"""`tb.graphviz`: the calls behind some tensors, in the DOT language."""

from __future__ import annotations

from typing import Any

from tabane.tensors.core import Tensor
from tabane.tensors.graph import Call, Value, by_serial, lock
from tabane.tensors.labels import label
from tabane.tensors.trees import leaves

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\n", "&": "&amp;"})


def _quoted(*lines: str) -> str:
    return '"' + "\n".join(filter(None, lines)).translate(_ESCAPES) + '"'


def _type(value: Value) -> str:
    kind = value.kind
    return str(kind.type) if kind.batch is None else f"{kind.batch} of {kind.but(batch=None).type}"


def _source(value: Value) -> str:
    if value.kind.device is None and value.data is not None:
        return f"label={_quoted(repr(value.data))}, shape=plaintext"
    owner = value.owner and value.owner()
    name = type(owner).__name__ if owner is not None else "argument" if value.data is None else "data"
    return f"label={_quoted(name, _type(value))}, shape=ellipse"


def graphviz(*tensors: Any) -> str:
    """DOT for the pending work and the tape behind tensors, or nested lists and dicts of them. It computes nothing.

    A box is a call: dashed while it is pending, solid once it has run and only its gradient needs it. An ellipse is a
    value with no history. Each edge carries the type of what flows along it.
    """
    given = leaves(tensors)
    for x in given:
        if not isinstance(x, Tensor):
            raise TypeError(f"graphviz draws tensors, or lists and dicts of them; got a {type(x).__name__}.")
    roots = [x._value for x in given]
    with lock:
        sources: dict[Value, None] = {}
        pending: dict[Call, bool] = {}
        queue = list(roots)
        for value in queue:
            if (call := value.call) is None:
                sources[value] = None
                continue
            if call not in pending:
                pending[call] = call.kept is None
                queue += call.operands
            pending[call] &= value.data is None
        calls = sorted(pending, key=by_serial)
        names: dict[Value | Call, str] = {value: f"value{i}" for i, value in enumerate(sources)}
        names.update((call, f"call{i}") for i, call in enumerate(calls))

        def edge(value: Value, target: str) -> str:
            if value.call is None:
                return f"{names[value]} -> {target}"
            return f"{names[value.call]} -> {target} [label={_quoted(_type(value))}]"

        lines = ["node [shape=box]", *(f"{names[value]} [{_source(value)}]" for value in sources)]
        for call in calls:
            text = _quoted(label(call.operation), getattr(call, "origin", ""))
            lines.append(f"{names[call]} [label={text}, style={'dashed' if pending[call] else 'solid'}]")
            lines += [edge(value, names[call]) for value in call.operands]
        for i, value in enumerate(roots):
            lines += [f'result{i} [label="result {i}", shape=ellipse, peripheries=2]', edge(value, f"result{i}")]
    return "digraph tabane {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"
