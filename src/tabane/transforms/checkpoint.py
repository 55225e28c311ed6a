"""Checkpoints: stretches of a Program whose gradient computes their values again, instead of reading them.

The stretch is marked on the values that enter and leave it. Markers are elementwise, so they batch and pack freely.
"""

from __future__ import annotations

from tabane import ir
from tabane.ir import Node, Program, per_program

_KEEPING_TRANSIENT = (*ir.VIEWS, ir.cast, ir.checkpoint_start)


@per_program
def checkpointed(program: Program) -> Program:
    def marked(*inputs: Node) -> list[Node]:
        return list(map(ir.checkpoint_end, program(*map(ir.checkpoint_start, inputs))))

    return Program.trace(marked, [x.type for x in program.inputs])


def transients(program: Program) -> set[Node]:
    """The results of transient primitives, with their views."""
    found: set[Node] = set()
    for node in program.nodes:
        assert node.primitive
        if node.primitive.transient or (node.primitive in _KEEPING_TRANSIENT and node.operands[0] in found):
            found.add(node)
    return found


class Recomputation:
    """Gives a gradient rule a fresh copy of each node that is inside a checkpoint, or is transient.

    The copies are made when first asked for, which puts them just before their readers in the backward pass.
    """

    def __init__(self, program: Program) -> None:
        self._depths: dict[Node, int] = {}  # how many checkpoints enclose a node, if any do
        self._copies: dict[Node, Node] = {}
        for node in program.nodes if any(x.primitive is ir.checkpoint_start for x in program.nodes) else ():
            depth = max((self._depths.get(x, 0) for x in node.operands), default=0)
            depth += (node.primitive is ir.checkpoint_start) - (node.primitive is ir.checkpoint_end)
            if depth > 0:
                self._depths[node] = depth
        self._depths |= dict.fromkeys(transients(program), 1)

    def __contains__(self, node: object) -> bool:
        """Whether there is nothing to compute for `node`, as `ancestors` asks of its boundary."""
        return node not in self._depths or node in self._copies

    def __call__(self, node: Node) -> Node:
        for each in () if node in self else ir.ancestors([node], self):
            operands = tuple(self._copies.get(x, x) for x in each.operands)
            is_start = each.primitive is ir.checkpoint_start
            self._copies[each] = ir.barrier(*operands) if is_start else each.rebuilt(operands)
        return self._copies.get(node, node)
