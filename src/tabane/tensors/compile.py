"""`tb.compile`: a function traced once per signature and then recorded as a single call."""

from __future__ import annotations

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Never, TypeVar, cast, overload

import numpy as np

from tabane.ir.errors import TraceError
from tabane.ir.types import DTYPES, FLOATS
from tabane.runtime.cache import Cache
from tabane.runtime.counters import counters
from tabane.tensors.anomaly import is_stepped_into
from tabane.tensors.core import Tensor
from tabane.tensors.flush import evaluate
from tabane.tensors.forced_copies import CopyWatch
from tabane.tensors.graph import Value, lock, new_value
from tabane.tensors.guards import UNBOUND, Guards, cell_contents
from tabane.tensors.labels import name_function
from tabane.tensors.modes import Modes, current_modes
from tabane.tensors.numbers import TracedNumber, pinned
from tabane.tensors.operands import as_value
from tabane.tensors.operations import common_device, operation
from tabane.tensors.random_stream import redraw
from tabane.tensors.recording import record, wrap
from tabane.tensors.tracing import Trace, lift, tracing
from tabane.tensors.trees import leaves, tree_map
from tabane.tensors.variables import Leaf, Variable, private_variables, unsettled

_Function = TypeVar("_Function", bound=Callable[..., Any])
_VARIANTS = 16  # traces kept for one signature, which differ in a pinned number or a guarded binding
_value = operator.attrgetter("_value")
_kind = operator.attrgetter("kind")
_TENSOR = object()


def _is_number(x: Any) -> bool:
    return type(x) in (int, float, TracedNumber) or (
        isinstance(x, np.generic) and x.dtype in DTYPES and x.dtype != bool
    )


def _flatten(items: Iterable[Any], key: list[Any], values: list[Value], numbers: list[Any]) -> None:
    """Sorts arguments into the signature, the operands, and the numbers, which may turn out to be either."""
    for x in items:
        if isinstance(x, Tensor):
            values.append(x._value)
            key.append(x._value.kind)
            continue
        cls = type(x)
        if cls is float or cls is int or cls is TracedNumber:
            numbers.append(x)
            key.append(x.__class__)
        elif x is None or cls is bool or cls is str:
            key.append(x)
        elif isinstance(x, np.ndarray):
            values.append(as_value(x, items))
            key.append(values[-1].kind)
        elif isinstance(x, tuple | list):
            key.append((cls, len(x)))
            _flatten(x, key, values, numbers)
        elif isinstance(x, dict):
            key.append((cls, *x))
            _flatten(x.values(), key, values, numbers)
        elif _is_number(x):
            _flatten([float(x) if x.dtype in FLOATS else int(x)], key, values, numbers)
        elif cls is slice:
            key.append((cls, (x.start, x.stop, x.step)))
        elif cls.__weakrefoffset__ or cls.__hash__ is None:
            key.append((id(x),))  # the entry is dropped when the object dies, or else keeps it alive
        else:
            key.append((cls, x))


class _PassedLeaf(Tensor):
    """What a traced function gets for a Parameter among its arguments: the value, and not the pointer."""

    __slots__ = ()

    def __init__(self, value: Value) -> None:
        self._value = value

    def assign(self, *data: Any) -> Never:
        raise TraceError(
            "a compiled function gets only the value of a Parameter that is an argument, without assign() or .grad; "
            "to assign it, reach it through a Module or a closure, and pass a gradient as an argument of its own."
        )

    grad = property(assign)


class _Variant:
    """One trace of a function, and how to make a call of it from the arguments."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Any,
        values: Sequence[Value],
        numbers: Sequence[Any],
        modes: Modes,
    ) -> None:
        trace, guards = Trace(), Guards()
        inputs = [new_value(value.kind) for value in values]
        tensors, positions = iter(inputs), itertools.count()
        self.objects: list[Any] = []

        def stand_in(x: Any) -> Any:
            if isinstance(x, Tensor | np.ndarray):
                return (_PassedLeaf if isinstance(x, Leaf) else wrap)(next(tensors))
            if _is_number(x):
                at = next(positions)
                return TracedNumber(numbers[at], operator.itemgetter(at), trace.numbers)
            self.objects.append(x)
            return x

        args, kwargs = tree_map(stand_in, arguments)
        guards.watch_code(function, self.objects)
        with tracing("tb.compile", trace) as start, private_variables, guards.watching_attributes():
            result = function(*args, **kwargs)
            outputs = [x._value for x in leaves(result) if isinstance(x, Tensor)]
        outputs += trace.assigned.values()
        self.result = tree_map(lambda x: _TENSOR if isinstance(x, Tensor) else pinned(x), result)
        self.guards, self.conditions = guards, trace.numbers.conditions
        self.assigned: list[Variable] = list(trace.assigned)

        def is_literal(value: Value) -> bool:
            return value.kind.device is None and value.data is not None

        # Every draw takes a key, used or not, so that compiling does not shift the random stream.
        replaced = [trace.before[variable] for variable in trace.assigned]
        program, captured = lift([*inputs, *replaced, *trace.draws], outputs, start, is_literal)
        owners = {value: variable for variable, value in trace.before.items()}
        variables = [value for value in captured if value in owners]
        formulas = [value for value in captured if value in trace.numbers.operands]
        self.constants = [value for value in captured if value not in owners and value not in trace.numbers.operands]
        self.variables = self.assigned + [owners[value] for value in variables]
        self.formulas = [trace.numbers.operands[value] for value in formulas]
        self.draws, self.routes = trace.draws, trace.routes
        operands = [*inputs, *replaced, *variables, *self.constants, *formulas, *trace.draws]
        program, _ = lift(operands, outputs, start, is_literal)
        self.variable_kinds = [value.kind for value in (*replaced, *variables)]
        kinds = [value.kind for value in outputs]
        self.visible = len(outputs) - len(self.assigned)
        kinds[: self.visible] = [kind.but(tracked=False) for kind in kinds[: self.visible]]
        common_device("a compiled function", kinds)
        self.operation = (
            operation(program, tuple(map(_kind, operands)), tuple(kinds), modes.grad, modes.autobatch)
            if outputs
            else None
        )
        if self.operation:
            name_function(self.operation, function)
        self.simple = not (self.variables or self.constants or self.draws)

    def holds(self, numbers: Sequence[Any]) -> bool:
        for formula, expected in self.conditions:
            if formula(numbers) != expected:
                return False
        guards = self.guards
        for namespace, name, bound in guards.bindings:
            if namespace.get(name, UNBOUND) is not bound:
                return False
        for cell, bound in guards.cells:
            if cell_contents(cell) is not bound:
                return False
        return not self.variables or self.variable_kinds == list(map(_kind, map(_value, self.variables)))

    def call(self, operands: list[Value], numbers: Sequence[Any], modes: Modes, atomic: bool) -> Any:
        first_variable = len(operands)
        if not self.simple:
            operands += map(_value, self.variables)
            operands += self.constants
        for formula in self.formulas:
            operands.append(as_value(formula(numbers)))
        if self.draws:
            operands += redraw(self.draws, self.routes)
        if modes.tracing:
            self.guards.share()
        outputs = record(self.operation, operands, modes) if self.operation else []
        if modes.tracing or not atomic:
            for variable, value in zip(self.assigned, outputs[self.visible :]):
                variable.assign(wrap(value))
        elif outputs:
            operands.clear()
            watch = CopyWatch(self.assigned) if counters.timers else None
            self._commit(outputs, first_variable)
            if watch:
                watch.report(outputs)
        if self.result is _TENSOR:
            return wrap(outputs[0])
        tensors = map(wrap, outputs)
        return tree_map(lambda x: next(tensors) if x is _TENSOR else x, self.result)

    def _commit(self, outputs: list[Value], first_variable: int) -> None:
        """Assigns and computes at once. The Variables let go of their old values first, so those can be overwritten."""
        targets = outputs
        if unsettled:
            targets = [*outputs, *unsettled]
            unsettled.clear()
        try:
            for variable, value in zip(self.assigned, outputs[self.visible :]):
                value.owner = variable._value.owner
                variable._value = value
            evaluate(targets)
        except BaseException:
            if outputs[-1].data is None and (call := outputs[-1].call):
                for variable, before in zip(self.assigned, call.operands[first_variable:]):
                    variable._value = before
            raise


@overload
def compile(function: _Function, *, atomic: bool = False) -> _Function: ...
@overload
def compile(*, atomic: bool = False) -> Callable[[_Function], _Function]: ...
def compile(function: _Function | None = None, *, atomic: bool = False) -> Any:
    """Traces a pure function or method once per signature, and from then on records it as one call.

    Everything is compiled and fused with or without this; it saves the Python time of recording each operator.
    Tensors, arrays and numbers among the arguments (also inside tuples, lists and dicts) are operands. A number turns
    static only if the function branches on it or uses it as a size. Parameters, buffers, `assign` and random draws
    stay live. The function is traced again when a Module attribute that it read, or a global or closure variable
    that its own code names, is rebound. Reading a tensor's value inside it raises.

    With `atomic`, each call runs at once and may overwrite the Variables that it assigns in place. If it fails, or
    is interrupted, either all of them have changed or none has. Optimizers are written this way.
    """
    if function is None:
        return functools.partial(compile, atomic=atomic)
    traces: Cache[tuple[Any, ...], list[_Variant]] = Cache(256)

    def trace_anew(
        key: tuple[Any, ...], arguments: Any, values: list[Value], numbers: list[Any], modes: Modes
    ) -> _Variant:
        variant = _Variant(function, arguments, values, numbers, modes)
        variant.holds(numbers)  # numbers that belong to an enclosing trace learn what was pinned
        variant.objects = [
            weakref.ref(x, lambda _: traces.pop(key, None)) if type(x).__weakrefoffset__ else x for x in variant.objects
        ]
        traces.put(key, [variant, *traces.get(key, ())][:_VARIANTS])
        return variant

    def compiled(*args: Any, **kwargs: Any) -> Any:
        modes = current_modes()
        parts: list[Any] = [modes]
        values: list[Value] = []
        numbers: list[Any] = []
        _flatten(args, parts, values, numbers)
        if kwargs:
            parts.append((dict, None, *kwargs))
            _flatten(kwargs.values(), parts, values, numbers)
        key = tuple(parts)
        for variant in traces.get(key, ()):
            if variant.holds(numbers):
                break
        else:
            if modes.anomaly and not (atomic or modes.tracing) and is_stepped_into(function):
                args, kwargs = tree_map(lambda x: wrap(as_value(x)) if isinstance(x, np.ndarray) else x, (args, kwargs))
                return function(*args, **kwargs)
            variant = trace_anew(key, (args, kwargs), values, numbers, modes)
        if not atomic:
            return variant.call(values, numbers, modes, False)
        with lock:  # from reading the Variables to writing them, so that no other thread's update is lost
            return variant.call(values, numbers, modes, True)

    return cast(_Function, functools.update_wrapper(compiled, function, updated=()))
