"""Mixed precision: products round their operands, and everything else stays as it is."""

from __future__ import annotations

from tabane import ir
from tabane.ir import Node, Program, per_program
from tabane.ir.types import DType, float32

PRODUCTS = (ir.matmul, ir.grouped_matmul, ir.convolution, ir.convolution_transpose)


@per_program
def with_precision(program: Program, precision: DType) -> Program:
    """`program` with its float32 products taken from operands rounded to `precision`. Their gradients follow suit.

    float32 rounds nothing. It marks the products for which a policy may choose a precision.
    """

    def lowered(node: Node, operands: tuple[Node, ...]) -> Node | None:
        if node.primitive not in PRODUCTS or node.dtype != float32:
            return None
        if precision == float32 and "precision" in node.params:
            return None
        return node.primitive(*operands, **node.params | {"precision": precision})

    return program.rewritten(lowered)
