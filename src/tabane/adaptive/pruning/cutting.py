"""Cutting channels out of a model, and checking that its code still records the same work on what is left."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic

import numpy as np

from tabane import Tensor, ir
from tabane.adaptive.pruning.coupling import Axis, coupled
from tabane.adaptive.pruning.graph import Graph, arguments_of, recorded, variables_of
from tabane.adaptive.pruning.groups import Member, length_without
from tabane.adaptive.pruning.resizing import Model, copied, layer_sizes
from tabane.ir import Node
from tabane.ir.types import FLOATS, Array, Shape
from tabane.tensors.variables import Variable

Attribute = tuple[str, str]  # a module's path, and a name in it
Bindings = Mapping[Attribute, Array]  # attributes that are the lengths of these axes


def _constants(graph: Graph) -> set[bytes]:
    return {x.params["bits"] for x in graph.program.nodes if x.primitive is ir.constant and x.dtype in FLOATS}


def _heavy(graph: Graph) -> Iterator[Node]:
    return (node for node in graph.program.nodes if node.primitive and node.primitive.heavy)


def _outline(node: Node, operand: Shape, result: Shape) -> str:
    """Leaves out the rank, which changes when an axis shrinks to 1."""
    scale = f", scaled by {node.params['scale']}" if "scale" in node.params else ""
    rows = "" if isinstance(node.primitive, ir.Reduction) or not result else f" in rows of {result[-1]}"
    return f"{node.primitive} from {np.prod(operand)} to {np.prod(result)} numbers{rows}{scale}"


class Cutter(Generic[Model]):
    """Holds a copy of the model, so that later training of the original changes nothing here."""

    def __init__(self, model: Model, example: Any) -> None:
        self.model, self._arguments = copied(model), arguments_of(example)
        self.graph = recorded(self.model, self._arguments)
        self.coupling = coupled(self.graph)
        nodes = {name: node for node, name in self.graph.variables.items()}
        self.axes: dict[Member, Array] = {
            (name, at): axis
            for name in variables_of(self.model)
            if name in nodes
            for at, axis in enumerate(self.coupling.axes[nodes[name]])
            if axis is not None and axis.any()
        }

    def cut(self, removed: Array, bindings: Bindings) -> Model:
        """Without the channels that have these labels. The new weights are lazy."""
        masks = {member: mask for member, axis in self.axes.items() if not (mask := ~np.isin(axis, removed)).all()}

        def remainder(name: str, variable: Variable) -> Tensor:
            x = variable.detach()
            for at in range(x.ndim):
                if (name, at) in masks:
                    x = x[(slice(None),) * at + (np.flatnonzero(masks[name, at]),)]
            return x

        model = copied(self.model, remainder)
        rows = {id(x): masks[name, 0] for name, x in variables_of(model).items() if (name, 0) in masks}
        modules = dict(model.named_modules())
        for module in modules.values():
            for name, size in layer_sizes(module, rows.get(id(vars(module).get("weight")))).items():
                setattr(module, name, size)
        for (path, name), axis in bindings.items():
            size = length_without(removed, axis, len(axis))
            setattr(modules[path], name, (size,) if isinstance(getattr(modules[path], name), tuple) else size)
        return model

    def fault(self, model: Model, removed: Array) -> str | None:
        """How the code of a cut model departs from the original's, if it does."""
        try:
            graph = recorded(model, self._arguments)
        except Exception as error:  # the user's code may object in any way
            return f"it raises {type(error).__name__}: {error}"

        def shortened(axes: Sequence[Axis], shape: Shape) -> Shape:
            return tuple(length_without(removed, axis, size) for axis, size in zip(axes, shape))

        axes, operands = self.coupling.axes, self.coupling.operands
        expected = [
            _outline(x, shortened(operands[x], x.operands[0].shape), shortened(axes[x], x.shape))
            for x in _heavy(self.graph)
        ]
        found = [_outline(x, x.operands[0].shape, x.shape) for x in _heavy(graph)]
        for ours, theirs in zip([*expected, "nothing more"], [*found, "nothing more"]):
            if ours != theirs:
                return f"it records {theirs} in place of {ours}"
        if [x.shape for x in graph.program.outputs] != [x.shape for x in self.graph.program.outputs]:
            return "its result has another shape"
        # A mean over channels rightly divides by another number.
        if not np.isin(removed, self.coupling.summed).any() and _constants(graph) != _constants(self.graph):
            return "it uses a number that depends on the width"
        return None
