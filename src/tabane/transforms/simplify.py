"""The form of a Program that devices run.

Algebraic rules live with each primitive and apply whenever a node is built; `Program.between` removes dead code
and common subexpressions. What is left for here is what only transforms need to see: markers, precisions
that round nothing here, and operations on empty arrays.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tabane import ir
from tabane.ir import Node, Program, per_program
from tabane.ir.rounding import at_precision
from tabane.transforms.hoist import hoisted
from tabane.transforms.scan import scan


def _without_empties(node: Node, operands: tuple[Node, ...]) -> Node | None:
    """Folded only now, since an empty tensor's gradient is zeros and a constant has none."""
    if node.results or (node.size and all(x.size for x in operands)):
        return None
    if node.size and node.primitive is ir.scatter:
        return operands[0]
    if node.size and node.primitive is ir.concat:
        return ir.concat(*(x for x in operands if x.size), **node.params)
    return ir.full_like(node, node.primitive.identity(node.dtype) if isinstance(node.primitive, ir.Reduction) else 0)


def _with_final_body(operands: tuple[Node, ...], body: Program, **params: Any) -> list[Node]:
    per_row = params["carries"] + params["sequences"]
    prepare, body = hoisted(without_markers(body), tuple(i >= per_row for i in range(len(body.inputs))))
    node = scan(*operands, *prepare(*operands[1 + per_row :]), body=body, **params)
    if operands[0].size and operands[1].shape[0]:  # some steps, and some examples
        return list(node.results)
    return [*operands[1 : 1 + params["carries"]], *(ir.full_like(y, 0) for y in node.results[params["carries"] :])]


def _as_run(node: Node, operands: tuple[Node, ...]) -> Node | Sequence[Node] | None:
    assert node.primitive is not None
    if node.primitive.marker:
        assert node.primitive.expansion is not None
        expanded: Node | Sequence[Node] = node.primitive.expansion(*operands, **node.params)
        return expanded
    if "precision" in node.params or "gradients" in node.params:
        precision = node.params.get("precision")
        node = node.primitive(*operands, **at_precision(node.params, None if precision == node.dtype else precision))
        return _without_empties(node, operands) or node
    return _with_final_body(operands, **node.params) if node.primitive is scan else _without_empties(node, operands)


@per_program
def without_markers(program: Program) -> Program:
    return program.rewritten(_as_run)
