"""Batching: the Program for one example becomes the Program for many."""

from __future__ import annotations

from tabane import ir
from tabane.ir import Node, Program, per_program
from tabane.ir.types import Type


@per_program
def vmap(program: Program, size: int, batched: tuple[bool, ...]) -> Program:
    """Maps over a leading axis of the `batched` inputs. Every output gets that axis."""
    inputs = [
        ir.placeholder(Type((size, *x.shape), x.dtype) if has else x.type) for x, has in zip(program.inputs, batched)
    ]
    values = dict(zip(program.inputs, inputs))
    several: dict[Node, tuple[Node, ...]] = {}
    has_axis = {x for x, has in zip(program.inputs, batched) if has}
    for node in program.nodes:
        flags = [x in has_axis for x in node.operands]
        if not any(flags):
            values[node] = node.rebuilt(tuple(values[x] for x in node.operands))
            continue
        has_axis.add(node)
        if node.primitive is ir.result:
            values[node] = several[node.operands[0]][node.params["index"]]
            continue
        assert node.primitive is not None and node.primitive.batch is not None
        mapped = node.primitive.batch(size, flags, *(values[x] for x in node.operands), **node.params)
        (several if node.results else values)[node] = mapped
    outputs = ir.all_batched(size, [x in has_axis for x in program.outputs], [values[x] for x in program.outputs])
    return Program.between(inputs, outputs)
