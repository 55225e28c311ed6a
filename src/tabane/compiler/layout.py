"""Looking ahead: which values must be in memory, and where a later transpose or concatenation wants them."""

from __future__ import annotations

from collections import Counter

from tabane import ir
from tabane.compiler import routines
from tabane.compiler.views import View
from tabane.ir import Node, Program
from tabane.ir.types import HALVES

PRODUCTS = (ir.matmul, ir.convolution, ir.convolution_weights, routines.sorted_matmul, routines.sorted_weights)


def runs_whole(node: Node) -> bool:
    """Whether a kernel takes the node's operands from memory, instead of computing them as it goes."""
    assert node.primitive
    return node.primitive.heavy and not isinstance(node.primitive, ir.Reduction)


class Layout:
    """
    Attributes:
        uses: how many nodes and outputs use each node.
        stored: nodes that will be needed in memory, so every use may as well load them.
        homes: where a node should be written, so that no copy has to follow.
    """

    def __init__(self, program: Program) -> None:
        self.uses = Counter(operand for node in program.nodes for operand in set(node.operands))
        self.uses.update(program.outputs)
        self.stored: set[Node] = set()
        self.homes: dict[Node, View] = {}
        for output in program.outputs:
            self._need(output)
            if output.size:
                self._propose(output, View.fresh(output.type))
        for node in reversed(program.nodes):
            if not node.size:
                continue
            if runs_whole(node):
                for operand in node.operands[node.primitive is ir.scatter :]:
                    self._need(operand, may_be_narrow=node.primitive in PRODUCTS)
            elif node.primitive is ir.concat:
                home, axis = self.homes.setdefault(node, View.fresh(node.type)), node.params["axis"]
                for part, start in zip(node.operands, ir.concat_offsets(node.operands, axis)):
                    if part.size:
                        self._propose(part, home.sliced(axis, start, part.shape[axis], 1))
            elif node.primitive is ir.reshape and node.operands[0].primitive is ir.transpose:
                source = node.operands[0].operands[0]
                merges_axes = node.ndim < source.ndim
                if merges_axes and (source.primitive is ir.result or source.primitive in PRODUCTS):
                    self._propose(node, View.fresh(node.type))

    def _need(self, node: Node, may_be_narrow: bool = False) -> None:
        while node.primitive in ir.VIEWS:
            if node.primitive is ir.slice and node.size < node.operands[0].size and self.uses[node.operands[0]] == 1:
                break  # only this part has to be computed
            node = node.operands[0]
        if may_be_narrow and node.primitive is ir.cast and node.operands[0].dtype in HALVES:
            return self._need(node.operands[0])
        self.stored.add(node)

    def _propose(self, node: Node, home: View | None) -> None:
        while home and node.primitive in (ir.reshape, ir.transpose):
            (source,) = node.operands
            if node.primitive is ir.reshape:
                home = home.reshaped(source.shape)
            else:
                home = home.transposed(ir.inverse_permutation(node.params["axes"]))
            node = source
        if home and node.operands and node.primitive not in ir.VIEWS:
            self.homes.setdefault(node, home)
