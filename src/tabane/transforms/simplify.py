"""The form of a Program that devices run.

Algebraic rules live with each primitive and apply whenever a node is built; `Program.between` removes dead code
and common subexpressions. What is left for here is to remove the markers that only transforms need to see.
"""

from __future__ import annotations

from tabane import ir
from tabane.ir import Node, Program, per_program


@per_program
def without_markers(program: Program) -> Program:
    values = {x: x for x in program.inputs}
    several: dict[Node, list[Node]] = {}
    for node in program.nodes:
        assert node.primitive is not None
        if node.primitive is ir.result and node.operands[0] in several:
            values[node] = several[node.operands[0]][node.params["index"]]
            continue
        operands = tuple(values[x] for x in node.operands)
        if node.primitive.marker:
            assert node.primitive.expansion is not None
            (several if node.results else values)[node] = node.primitive.expansion(*operands, **node.params)
        else:
            values[node] = node.rebuilt(operands)
    return Program.between(program.inputs, [values[x] for x in program.outputs])
