"""One trace of a compiled function: taking it, checking that it still holds, and recording a call of it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Never

import numpy as np

from tabane.ir import Program
from tabane.ir.errors import TraceError
from tabane.ir.types import DTYPES
from tabane.runtime.counters import counters
from tabane.tensors.core import Tensor
from tabane.tensors.flush import evaluate
from tabane.tensors.forced_copies import CopyWatch
from tabane.tensors.graph import Value, new_value, set_all
from tabane.tensors.guards import UNBOUND, Guards, cell_contents
from tabane.tensors.labels import name_function
from tabane.tensors.modes import Modes
from tabane.tensors.numbers import TracedNumber, pinned
from tabane.tensors.operands import as_value
from tabane.tensors.operations import common_device, operation
from tabane.tensors.random_stream import redraw
from tabane.tensors.recording import record, wrap
from tabane.tensors.shortcuts import TENSOR, Shortcut
from tabane.tensors.tracing import Trace, lift, tracing
from tabane.tensors.trees import leaves, tree_map
from tabane.tensors.variables import Leaf, Variable, private_variables, unsettled

_value = operator.attrgetter("_value")
_kind = operator.attrgetter("kind")


def is_number(x: Any) -> bool:
    return type(x) in (int, float, TracedNumber) or (
        isinstance(x, np.generic) and x.dtype in DTYPES and x.dtype != bool
    )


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


class Variant:
    """One trace of a function, and how to make a call of it from the arguments."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Any,
        values: Sequence[Value],
        numbers: Sequence[Any],
        modes: Modes,
        atomic: bool,
        transform: Callable[[Program], Program] | None,
    ) -> None:
        self.atomic, self.uses, self._first_variable = atomic, 0, len(values)
        self.shortcut: Shortcut | None = None
        trace, guards = Trace(), Guards()
        inputs = [new_value(value.kind) for value in values]
        tensors, positions = iter(inputs), itertools.count()
        self.objects: list[Any] = []

        def stand_in(x: Any) -> Any:
            if isinstance(x, Tensor | np.ndarray):
                return (_PassedLeaf if isinstance(x, Leaf) else wrap)(next(tensors))
            if is_number(x):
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
        self.result = tree_map(lambda x: TENSOR if isinstance(x, Tensor) else pinned(x), result)
        self.guards, self.conditions = guards, trace.numbers.conditions
        self.assigned: list[Variable] = list(trace.assigned)

        if atomic and any(variable.held is not variable for variable in self.assigned):
            raise TraceError("an atomic function cannot assign a weight that shard() has split; leave out atomic=True.")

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
        program = transform(program) if transform else program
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

    def call(self, operands: list[Value], numbers: Sequence[Any], modes: Modes) -> Any:
        operands += map(_value, self.variables)
        operands += self.constants
        for formula in self.formulas:
            operands.append(as_value(formula(numbers)))
        if self.draws:
            operands += redraw(self.draws, self.routes)
        if modes.tracing:
            self.guards.share()
        outputs = record(self.operation, operands, modes) if self.operation else []
        operands.clear()
        return self.finish(outputs, modes)

    def finish(self, outputs: list[Value], modes: Modes) -> Any:
        """Makes the assignments, and builds the result."""
        if modes.tracing or not self.atomic:
            for variable, value in zip(self.assigned, outputs[self.visible :]):
                variable.assign(wrap(value))
        elif outputs:
            watch = CopyWatch(self.assigned) if counters.timers else None
            self._commit(outputs)
            if watch:
                watch.report(outputs)
        if self.result is None:
            return None
        if self.result is TENSOR:
            return wrap(outputs[0])
        tensors = map(wrap, outputs)
        return tree_map(lambda x: next(tensors) if x is TENSOR else x, self.result)

    def _commit(self, outputs: list[Value]) -> None:
        """Assigns and computes at once. The Variables let go of their old values first, so those can be overwritten."""
        targets = outputs
        if unsettled:
            targets = [*outputs, *unsettled]
            unsettled.clear()
        try:
            for variable, value in zip(self.assigned, outputs[self.visible :]):
                value.owner = variable._value.owner
            set_all(self.assigned, "_value", outputs[self.visible :])  # all at once, even for a signal handler
            evaluate(targets)
        except BaseException:
            if outputs[-1].data is None and (call := outputs[-1].call):
                for variable, before in zip(self.assigned, call.operands[self._first_variable :]):
                    variable._value = before
            raise
