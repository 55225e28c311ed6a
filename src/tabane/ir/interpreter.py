"""Evaluating a Program by its primitives' NumPy rules."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tabane.ir.lengths import Length, evaluated
from tabane.ir.node import Node
from tabane.ir.program import Program
from tabane.ir.types import Array, Type


def with_lengths(x: Any, lengths: Sequence[int]) -> Any:
    """A size, shape, Type or other parameter, with each Length in it replaced by its value."""
    if type(x) is Length:
        return evaluated(x, lengths)
    if type(x) is Type:
        return Type(with_lengths(x.shape, lengths), x.dtype)
    return tuple(with_lengths(each, lengths) for each in x) if type(x) is tuple else x


def interpret(
    program: Program,
    inputs: Sequence[Array],
    lengths: Sequence[int] = (),
    report: Callable[[str, float], None] = lambda name, seconds: None,
) -> list[Array]:
    values: dict[Node, Any] = dict(zip(program.inputs, inputs, strict=True))
    last_reader = {x: node for node in program.nodes for x in node.operands} | dict.fromkeys(program.outputs)
    with np.errstate(all="ignore"):
        for node in program.nodes:
            assert node.primitive is not None
            start = time.perf_counter()
            params = {name: with_lengths(x, lengths) for name, x in node.params.items()} if lengths else node.params
            value = node.primitive.reference(*[values[x] for x in node.operands], **params)
            report(node.primitive.name, time.perf_counter() - start)
            values[node] = value if node.results else np.asarray(value)
            for operand in node.operands:
                if last_reader[operand] is node:
                    values.pop(operand, None)
    return [values[x] for x in program.outputs]


def interpreted(function: Callable[..., Sequence[Node]], inputs: Sequence[Array]) -> list[Array]:
    """The value of a function of Nodes."""
    return interpret(Program.trace(function, [Type(x.shape, x.dtype) for x in inputs]), inputs)
