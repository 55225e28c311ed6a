"""`tb.custom_vjp`: a function with a hand-written gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tabane import ir
from tabane.ir import Node, Program
from tabane.ir.errors import ShapeError
from tabane.ir.types import FLOATS
from tabane.tensors import functions
from tabane.tensors.core import Tensor
from tabane.tensors.graph import Value, new_value
from tabane.tensors.modes import current_modes
from tabane.tensors.operations import operation
from tabane.tensors.recording import record, wrap
from tabane.tensors.tracing import lift, tracing
from tabane.tensors.trees import leaves, leaves_like, refill, tree_map
from tabane.transforms.custom import custom_gradient


class custom_vjp:
    """Decorates a function whose gradient is given by `defvjp(forward, backward)`, as in JAX.

    `forward(*args)` returns `(result, residuals)`, and `backward(residuals, cotangent)` returns a tuple with one
    cotangent, or None, for each argument. Both are traced, so they cannot read values. Parameters that `forward`
    captures get their ordinary gradients.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
        self._rules = forward, backward

    def __call__(self, *args: Any) -> Any:
        if self._rules is None:
            raise TypeError("a custom_vjp function needs defvjp(forward, backward) before it is called.")
        args = tree_map(lambda x: functions.asarray(x) if hasattr(x, "ndim") else x, args)
        given = [x._value for x in leaves(args) if isinstance(x, Tensor)]
        modes = current_modes()
        if not (modes.grad and any(value.kind.tracked for value in given)):
            return self._function(*args)

        inputs = [new_value(value.kind) for value in given]
        with tracing("tb.custom_vjp") as start:
            pair = self._rules[0](*_with_tensors(args, inputs))
            if not (isinstance(pair, tuple | list) and len(pair) == 2):
                raise TypeError(
                    f"a custom forward function must return (result, residuals), got {type(pair).__name__}."
                )
            result, residuals = pair
            outputs = [functions.asarray(x)._value for x in leaves(result)]
        backward, needed = self._trace_backward(args, result, outputs, residuals)
        forward, captured = lift(inputs, outputs + needed, start)

        def attached(*operands: Node) -> tuple[Node, ...]:
            arguments, rest = operands[: len(inputs)], operands[len(inputs) :]
            # Inlined twice, and merged again before it runs: the outputs owe the arguments only the custom gradient,
            # while the residuals stay differentiable for higher derivatives.
            primal = forward(*map(ir.stop_gradient, arguments), *rest)[: len(outputs)]
            kept = forward(*operands)[len(outputs) :]
            return custom_gradient(*primal, *arguments, *kept, count=len(outputs), backward=backward).results

        program = Program.trace(attached, [x.type for x in forward.inputs])
        operands = given + captured
        kinds = tuple(value.kind.but(tracked=False) for value in outputs)
        found = record(operation(program, tuple(x.kind for x in operands), kinds, True), operands, modes)
        return refill(result, map(wrap, found))

    def _trace_backward(
        self, args: Any, result: Any, outputs: list[Value], residuals: Any
    ) -> tuple[Program, list[Value]]:
        """The Program from cotangents and the returned values to a cotangent for each tensor among `args`."""
        assert self._rules is not None
        seeds = [
            new_value(value.kind.but(tracked=True) if value.kind.dtype in FLOATS else value.kind) for value in outputs
        ]
        with tracing("tb.custom_vjp") as start:
            returned = self._rules[1](residuals, refill(result, map(wrap, seeds)))
            cotangents = []
            for x, g in zip(leaves(args), leaves_like(args, returned, "what a custom backward function returns")):
                if isinstance(x, Tensor):
                    cotangents.append(_fitted(x, g))
        return lift(seeds, cotangents, start)


def _with_tensors(tree: Any, values: list[Value]) -> Any:
    remaining = iter(values)
    return tree_map(lambda x: wrap(next(remaining)) if isinstance(x, Tensor) else x, tree)


def _fitted(x: Tensor, cotangent: Any) -> Value:
    if cotangent is None:
        return functions.zeros_like(x)._value
    g = functions.asarray(cotangent)
    if g.shape != x.shape:
        raise ShapeError(f"a custom backward function must return the argument's shape {x.shape}, got {g.shape}.")
    if x.batch_size is None and g.batch_size is not None:
        g = g.batch_sum()
    elif g.batch_size is None and x.batch_size is not None:
        g = g + functions.zeros_like(x)
    return g.astype(x.dtype)._value
