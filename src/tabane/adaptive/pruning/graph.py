"""Recording a model's calls as one Program, without running them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import tabane as tb
from tabane import Tensor, ir, nn
from tabane.ir import Node, Program
from tabane.tensors import random_stream
from tabane.tensors.modes import changed
from tabane.tensors.tracing import Trace, lift, tracing
from tabane.tensors.trees import leaves, tree_map
from tabane.tensors.variables import Variable, private_variables
from tabane.transforms.custom import custom_gradient


class Graph(NamedTuple):
    """A call in eval mode, and one in training mode, which may use more layers."""

    program: Program
    variables: dict[Node, str]  # the inputs that are Parameters and buffers, with their names
    from_data: set[Node]  # what depends on the example
    inference: list[Node]  # what the call in eval mode needs


def variables_of(model: nn.Module) -> dict[str, Variable]:
    """Each once, under its first name."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def arguments_of(example: Any) -> tuple[Any, ...]:
    given = example if isinstance(example, tuple) else (example,)
    arguments: tuple[Any, ...] = tree_map(lambda x: tb.asarray(x) if isinstance(x, np.ndarray) else x, given)
    return arguments


def _results(model: nn.Module, arguments: Sequence[Any]) -> list[Tensor]:
    found = leaves(result := model(*arguments))
    tensors = [x for x in found if isinstance(x, Tensor)]
    if not tensors or not all(isinstance(x, Tensor | int | float | str) for x in found):
        raise TypeError(f"pruning needs a model that returns tensors, or tuples or dicts of them; got {result!r:.80}.")
    return tensors


def _without_custom_gradient(node: Node, operands: tuple[Node, ...]) -> Sequence[Node] | None:
    return operands[: len(node.results)] if node.primitive is custom_gradient else None


def recorded(model: nn.Module, arguments: Sequence[Any]) -> Graph:
    """The model, its buffers and the random stream stay as they were."""
    modes, position, trace = [(x, x.training) for x in model.modules()], random_stream.get_state(), Trace()
    try:
        with tb.no_grad(), changed(eager=False), tracing("tb.compile", trace) as start, private_variables:
            inference = _results(model.eval(), arguments)
            outputs = [x._value for x in (*inference, *_results(model.train(), arguments))]
    except (tb.TraceError, tb.ShapeError) as error:
        error.add_note("Pruning traces the model on the example, as tb.compile would, in eval and in training mode.")
        raise
    finally:
        random_stream.set_state(position)
        for module, was_training in modes:
            module.training = was_training
    names = {trace.before[x]: name for name, x in variables_of(model).items() if x in trace.before}
    inputs = [x._value for x in leaves(arguments) if isinstance(x, Tensor)]
    program, captured = lift(inputs, outputs, start, lambda x: x.kind.device is None and x.data is not None)
    program = program.rewritten(_without_custom_gradient)
    variables = {node: names[x] for node, x in zip(program.inputs, (*inputs, *captured)) if x in names}
    from_data = {node for node in program.inputs if node.ndim and node not in variables}
    for node in program.nodes:
        if not from_data.isdisjoint(node.operands):
            from_data.add(node)
    return Graph(program, variables, from_data, ir.ancestors(program.outputs[: len(inference)]))
