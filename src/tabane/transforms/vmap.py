"""Batching: the Program for one example becomes the Program for many."""

from __future__ import annotations

from tabane import ir
from tabane.ir import Node, Program, per_program
from tabane.ir.types import FLOATS, Type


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


def summed_over_examples(x: Node) -> Node:
    """The sum over the leading axis, taken early, so that a weight's gradient is never held for each example."""
    shape, primitive, operands = x.shape[1:], x.primitive, x.operands
    if primitive is ir.add:
        return summed_over_examples(operands[0]) + summed_over_examples(operands[1])
    if primitive is ir.cast and x.dtype in FLOATS and operands[0].dtype in FLOATS:
        return summed_over_examples(operands[0]).astype(x.dtype)
    if primitive is ir.reshape and operands[0].shape[:1] == x.shape[:1]:
        return summed_over_examples(operands[0]).reshape(*shape)
    if primitive is ir.transpose and not x.params["axes"][0]:
        return ir.transpose(summed_over_examples(operands[0]), axes=tuple(axis - 1 for axis in x.params["axes"][1:]))
    if primitive in (ir.concat, ir.unslice) and x.params["axis"]:
        return primitive(*map(summed_over_examples, operands), **x.params | {"axis": x.params["axis"] - 1})
    # In a product, the examples join the axis that is summed anyway.
    if primitive is ir.matmul and x.ndim > 2:
        a, b = (ir.merged_into(each, x.ndim - 2) for each in (operands[0], operands[1].mT))
        return ir.matmul(a, b.mT, **x.params)
    if primitive in (ir.convolution_weights, ir.grouped_weights):
        summed_axis = x.ndim - 3 - len(x.params.get("windows", [None]))
        if summed_axis >= 0:
            return primitive(*(ir.merged_into(each, summed_axis) for each in operands), **x.params)
    if primitive is ir.scatter and x.params["mode"] == "add" and len(operands) > 3:
        return ir.scatter(summed_over_examples(operands[0]), operands[1], *operands[3:], mode="add")
    if primitive is ir.constant and ir.literal(x) == 0:
        return ir.full(shape, 0, x.dtype)
    return ir.reduce_sum(x, axes=(0,)).reshape(*shape)
