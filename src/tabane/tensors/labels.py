"""What to call an Operation, for people."""

from __future__ import annotations

import weakref

from tabane import ir
from tabane.ir import Program
from tabane.tensors.operations import Operation

_SHOWN = 5
_PLUMBING = (ir.result, ir.constant, ir.broadcast, ir.reshape, ir.cast, ir.stop_gradient, ir.check_index)
_names: weakref.WeakKeyDictionary[Program, str] = weakref.WeakKeyDictionary()


def name_operator(operation: Operation, name: str) -> None:
    _names[operation.program] = name


def name_function(operation: Operation, function: object) -> None:
    """Equal Programs are one object, so a compiled function must not rename the operator that it merely wraps."""
    _names.setdefault(operation.program, getattr(function, "__name__", type(function).__name__).strip("_"))


def label(operation: Operation) -> str:
    """Its name, then its primitives where those say more: `tanh`, `linear [transpose, matmul, add]`."""
    primitives = dict.fromkeys(node.primitive for node in operation.program.nodes)
    parts = [str(each) for each in primitives if each not in _PLUMBING] or [str(each) for each in primitives]
    listed = ", ".join(parts[:_SHOWN] + ["..."] * (len(parts) > _SHOWN))
    name = _names.get(operation.program)
    if name and listed and name != listed:
        return f"{name} [{listed}]"
    return name or listed or "identity"
