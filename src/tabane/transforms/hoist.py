"""Taking out of a Program that runs many times the work on operands that stay the same."""

from __future__ import annotations

from tabane import ir
from tabane.ir import Node, Program, per_program
from tabane.ir.lengths import is_fixed

_CACHE_LINE = 64
_CONFLICTING = 1024  # rows this many bytes apart fall into too few of a cache's sets
_WORTH_LAYING_OUT = 4096  # elements


def _padding(weight: Node) -> int | None:
    """By how many columns to widen a copy of a product's right operand, or None if it is best as it lies."""
    if weight.ndim != 2 or not is_fixed(weight.size) or weight.size < _WORTH_LAYING_OUT:
        return None
    if weight.shape[1] * weight.dtype.itemsize % _CONFLICTING == 0:
        return _CACHE_LINE // weight.dtype.itemsize
    return 0 if weight.primitive is ir.transpose else None


@per_program
def hoisted(program: Program, steady: tuple[bool, ...]) -> tuple[Program, Program]:
    """A Program from the `steady` inputs to further operands, and `program` with those as its last inputs.

    They are what it computes from the steady inputs alone, and weights laid out as products read them.
    """
    same = {x for x, is_steady in zip(program.inputs, steady) if is_steady}
    same_inputs = [x for x in program.inputs if x in same]
    for node in program.nodes:
        if (
            node.operands
            and same.issuperset(x for x in node.operands if x.primitive is not ir.constant)
            and is_fixed(node.size)
        ):
            same.add(node)
    values = {x: x for x in program.inputs}
    extras: dict[tuple[Node, int], Node] = {}

    def extra(node: Node, padding: int) -> Node:
        shape = (*node.shape[:-1], node.shape[-1] + padding) if padding else node.shape
        given = extras.setdefault((node, padding), ir.placeholder(node.type._replace(shape=shape)))
        return ir.slice(given, axis=1, start=0, count=node.shape[1], step=1) if padding else given

    for node in program.nodes:
        operands = [values[x] for x in node.operands]
        if node.primitive is ir.matmul and node not in same:
            left, right = node.operands
            if right in same and (padding := _padding(right)) is not None:
                operands[1] = extra(right, padding)
            elif left in same and right.shape[-1] == 1 and (padding := _padding(left.mT)) is not None:
                values[node] = ir.matmul(
                    operands[1].mT, extra(left.mT, padding), **node.params
                ).mT  # as batching will turn it
                continue
        is_work = (
            node in same and not node.results and node.primitive not in ir.VIEWS and node.size >= _WORTH_LAYING_OUT
        )
        values[node] = extra(node, 0) if is_work else node.rebuilt(tuple(operands))
    outputs = [values[x] for x in program.outputs]
    needed = set(ir.ancestors(outputs))
    kept = {key: given for key, given in extras.items() if given in needed}
    prepared = [
        ir.concat(node, ir.full((node.shape[0], padding), 0, node.dtype), axis=1) if padding else node
        for node, padding in kept
    ]
    return Program.between(same_inputs, prepared), Program.between([*program.inputs, *kept.values()], outputs)
