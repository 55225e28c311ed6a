"""What the scheduler needs to know about an Operation, worked out once."""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING

from tabane import ir
from tabane.ir import Program
from tabane.ir.types import FLOATS, bool_, float64, int64
from tabane.transforms.grad import dependence

if TYPE_CHECKING:
    from tabane.tensors.operations import Operation

LARGE_OPERAND = 256 << 10  # bytes
BUFFER, INTEGER, FLOAT, BOOL = range(4)
NUMBER_DTYPES = {INTEGER: int64, FLOAT: float64, BOOL: bool_}
_CODES = {dtype: code for code, dtype in NUMBER_DTYPES.items()}
_PLUMBING = (ir.reshape, ir.transpose, ir.broadcast, ir.constant, ir.iota, ir.result)


def _only_joins(program: Program) -> bool:
    """Whether the one output is just the inputs' elements, in order: a reshape, a stack or a leading concatenation."""
    if len(program.outputs) != 1:
        return False

    def source(node: ir.Node) -> ir.Node:
        return node.operands[0] if node.primitive is ir.reshape else node

    whole = source(program.outputs[0])
    is_leading = whole.primitive is ir.concat and all(size == 1 for size in whole.shape[: whole.params["axis"]])
    return tuple(map(source, whole.operands if is_leading else [whole])) == program.inputs


def _only_adds(program: Program) -> bool:
    (total, *others) = program.outputs
    is_small_float = total.dtype in FLOATS and total.type.nbytes <= 4096
    return not others and total.primitive is ir.add and total.operands == program.inputs and is_small_float


class Traits:
    """
    Attributes:
        family: equal for calls that may be able to run together, whatever their sizes. It is a hash, so the grouping
            checks what it suggests.
        is_bound_by_weights: even two such calls gain from running together, since the weights are then read once.
        outputs, operands: one integer for each, holding its bytes, its code and whether a gradient flows through it.
        reaches: for each output, the operands that its gradient flows to, as a bit mask.
    """

    __slots__ = ("adds", "family", "is_bound_by_weights", "joins", "operands", "outputs", "reaches", "result_bytes")

    def __init__(self, operation: Operation) -> None:
        program, kinds = operation.program, operation.operands
        self.joins = _only_joins(program) and bool(kinds)
        self.outputs = [x.type.nbytes << 3 | flows for x, flows in zip(operation.kinds, operation.differentiable)]
        self.result_bytes = sum(x.type.nbytes for x in operation.kinds)
        self.operands = [
            kind.type.nbytes << 3 | (BUFFER if kind.device else _CODES[kind.dtype]) << 1 | operation.wanted >> i & 1
            for i, kind in enumerate(kinds)
        ]
        self.is_bound_by_weights = operation.heavy and any(kind.type.nbytes >= LARGE_OPERAND for kind in kinds)
        self.reaches = dependence(program)[: len(operation.kinds)]
        self.adds = operation.batches and _only_adds(program) and all(kind.device for kind in kinds)
        if self.joins:
            outline: list[object] = [operation.kinds[0].dtype.name, len(operation.kinds[0].type.shape)]
        else:
            outline = [f"{kind.dtype.name}{len(kind.type.shape)}" for kind in (*kinds, *operation.kinds)]
            outline += sorted({str(node.primitive) for node in program.nodes if node.primitive not in _PLUMBING})
            outline.append(operation.wanted)
        self.family = int.from_bytes(hashlib.blake2b(repr(outline).encode(), digest_size=8).digest(), signed=True)
