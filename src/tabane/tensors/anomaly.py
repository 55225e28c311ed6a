"""`tb.detect_anomaly`: each call is computed at once, and searched for values that are not finite."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from tabane import ir
from tabane.ir import Node, Program
from tabane.ir.types import FLOATS, Array
from tabane.runtime.buffers import Buffer
from tabane.tensors.flush import evaluate
from tabane.tensors.graph import Call, Value
from tabane.tensors.labels import label
from tabane.tensors.modes import changed, current_modes
from tabane.tensors.origins import running_module, user_line
from tabane.transforms.simplify import without_markers

_Propagate = Callable[..., Any]
_differentiated: ContextVar[Call | None] = ContextVar("differentiated", default=None)


class AnomalyError(FloatingPointError):
    """Under `tb.detect_anomaly`, a call or its gradient gave a value that is not finite."""


def detect_anomaly() -> changed:
    """Raises AnomalyError at the first call that goes wrong, with its source line and module path. It is slow.

    A forward call goes wrong if its result holds a NaN, or an infinity that it made from finite numbers. Infinities
    that only flow on from an operand or a constant, as a mask's do, pass. In a backward pass every NaN and infinity
    counts, and the error names the forward call whose gradient it is.
    """
    return changed(eager=True, anomaly=True)


def is_stepped_into(function: Callable[..., Any]) -> bool:
    """Whether a compiled function runs as plain Python, so that each of its lines is checked. Built-in ones do not."""
    return not (inspect.isfunction(function) and (function.__module__ or "").startswith("tabane."))


def call_by_call(propagate: _Propagate) -> _Propagate:
    """Makes a backward pass, under `detect_anomaly`, record a separate gradient for each forward call."""

    @functools.wraps(propagate)
    def checked(
        calls: Sequence[Call], cotangents: dict[Value, Value], masks: Sequence[int] | None, *flags: bool
    ) -> Any:
        if not current_modes().anomaly:
            return propagate(calls, cotangents, masks, *flags)
        for i in reversed(range(len(calls))):
            token = _differentiated.set(calls[i])
            try:
                propagate(calls[i : i + 1], cotangents, masks and masks[i : i + 1], *flags)
            finally:
                _differentiated.reset(token)
        return None

    return checked


def _array(value: Value) -> Array:
    data, stored = value.data, value.kind.type
    return data.view(stored) if type(data) is Buffer else np.asarray(data, stored.dtype)


def _with_new_infinities_as_nan(program: Program, operands: Sequence[Array]) -> list[Array]:
    """Runs a Program so that the only infinities left in its results are those that it was given.

    It does not do to ask whether any step makes one: steps do so harmlessly, in the branch of a `where` not taken.
    """
    program = without_markers(program)
    values: dict[Node, Any] = dict(zip(program.inputs, operands))
    for node in program.nodes:
        assert node.primitive is not None
        arguments = [values[x] for x in node.operands]
        found = node.primitive.reference(*arguments, **node.params)
        if node.dtype in FLOATS and not node.results and node.primitive not in (ir.constant, ir.result):
            given = [np.isinf(x) for x in arguments]
            excused = np.any(given, axis=0) if isinstance(node.primitive, ir.Elementwise) else any(map(np.any, given))
            found = np.where(np.isinf(found) & np.logical_not(excused), np.asarray(np.nan, node.dtype), found)
        values[node] = found
    return [values[x] for x in program.outputs]


def _first_fault(call: Call, outputs: Sequence[Value], excuses_infinities: bool) -> tuple[Value, Array] | None:
    """An output that went wrong, and the mask of where."""
    inherited = None
    for i, value in enumerate(outputs):
        if value.kind.dtype in FLOATS and (wrong := ~np.isfinite(array := _array(value))).any():
            if excuses_infinities:
                inherited = inherited or _with_new_infinities_as_nan(
                    call.operation.program, [_array(x) for x in call.operands]
                )
                wrong &= np.isnan(array) | ~np.isinf(inherited[i])
            if wrong.any():
                return value, wrong
    return None


def _described(operands: Sequence[Value]) -> str:
    def describe(value: Value) -> str:
        if value.kind.device is None:
            return repr(value.data)
        if value.data is None or value.kind.dtype not in FLOATS or not value.kind.type.size:
            return str(value.kind.type)
        array = _array(value).astype(np.float64)
        if np.isnan(array).any():
            return f"{value.kind.type} that already holds nan"
        return f"{value.kind.type} from {array.min():.4g} to {array.max():.4g}"

    return "; ".join(map(describe, operands[:8])) + "; ..." * (len(operands) > 8) or "none"


def check(call: Call, outputs: list[Value]) -> None:
    """Computes a call that has just been recorded, and raises if it went wrong."""
    forward = _differentiated.get()
    if forward:
        call.origin = getattr(forward, "origin", "a line outside tb.detect_anomaly()")
    else:
        call.origin = f"{user_line()}, in module {module}" if (module := running_module()) else user_line()
    evaluate([*call.operands, *outputs])
    with np.errstate(all="ignore"):
        if not (fault := _first_fault(call, outputs, forward is None)):
            return
        value, wrong = fault
        index = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
        culprit = f"the gradient of {label(forward.operation)}" if forward else label(call.operation)
        where = f" at index {index}, the first of {np.count_nonzero(wrong)} in {value.kind.type}" if index else ""
        raise AnomalyError(
            f"{culprit} gave {float(_array(value)[index])}{where}.\n"
            f"  called at {call.origin}\n"
            f"  operands: {_described((forward or call).operands)}"
        )
