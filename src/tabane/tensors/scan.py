"""`tb.scan`: a loop that is recorded as one call."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from tabane import ir
from tabane.ir import Node, Program, per_program
from tabane.ir.errors import ShapeError
from tabane.ir.types import Type, int64
from tabane.tensors import functions
from tabane.tensors.core import Tensor
from tabane.tensors.graph import Value, new_value
from tabane.tensors.kinds import Kind
from tabane.tensors.modes import current_modes
from tabane.tensors.operations import operation
from tabane.tensors.recording import record, wrap
from tabane.tensors.tracing import lift, tracing
from tabane.tensors.trees import leaves, leaves_like, refill
from tabane.transforms.scan import scanned


def _length(xs: list[Tensor], length: int | None) -> int:
    if any(not x.shape for x in xs):
        raise ShapeError("scan needs sequences with a leading axis, got a scalar.")
    lengths = dict.fromkeys([x.shape[0] for x in xs] + ([] if length is None else [operator.index(length)]))
    if len(lengths) != 1 or min(lengths) < 0:
        raise ShapeError(f"scan needs one length of 0 or more, from xs or length=, got {list(lengths) or 'none'}.")
    return min(lengths)


def _widened(kind: Kind, updated: Kind) -> Kind:
    """The kind that a carry must have from the start, given what one step makes of it."""
    if (kind.shape, kind.dtype) != (updated.shape, updated.dtype):
        before, after = (Type(each.shape, each.dtype) for each in (kind, updated))
        raise ShapeError(f"scan needs a step that keeps each carry's shape and dtype, got {before} and then {after}.")
    return kind.but(batch=updated.batch if kind.batch is None else kind.batch, tracked=kind.tracked or updated.tracked)


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Runs `carry, y = step(carry, x)` along the leading axis of `xs`. Returns the last carry, and the ys stacked.

    Carries, xs and ys may be nested tuples, lists and dicts, or None. `step` is traced, so it cannot read values. Work
    that does not depend on the carry is done for all steps at once, and each step has its own random numbers.
    """
    start_values, sequences = (list(map(functions.asarray, leaves(tree))) for tree in (init, xs))
    steps, kinds = _length(sequences, length), [x._value.kind for x in start_values]
    while True:  # a carry that starts out shared by the examples, or untracked, may not stay so
        carries = list(map(new_value, kinds))
        slices = [new_value(x._value.kind.but(shape=x.shape[1:])) for x in sequences]
        with tracing("tb.scan") as start:
            result = step(refill(init, map(wrap, carries)), refill(xs, map(wrap, slices)))
            if not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError(f"scan needs a step that returns (carry, y), got {type(result).__name__}.")
            updated = [
                functions.asarray(x)._value for x in leaves_like(init, result[0], "the carry that a step returns")
            ]
            ys = [functions.asarray(y)._value for y in leaves(result[1])]
        if kinds == (kinds := [_widened(kind, value.kind) for kind, value in zip(kinds, updated)]):
            break
    if not updated and not ys:
        return init, result[1]
    body, captured = lift([*carries, *slices], [*updated, *ys], start)
    operands: list[Value] = [*(x._value for x in (*start_values, *sequences)), *captured]
    given = tuple(value.kind for value in operands)
    results = (
        *(kind.but(tracked=False) for kind in kinds),
        *(y.kind.but(shape=(steps, *y.kind.shape), tracked=False) for y in ys),
    )
    program = _whole_loop(body, given, results, len(carries), len(slices), steps, bool(reverse))
    modes = current_modes()
    found = list(map(wrap, record(operation(program, given, results, modes.grad, modes.autobatch), operands, modes)))
    return refill(init, found[: len(carries)]), refill(result[1], found[len(carries) :])


@per_program
def _whole_loop(
    body: Program,
    operands: tuple[Kind, ...],
    results: tuple[Kind, ...],
    carries: int,
    sequences: int,
    steps: int,
    reverse: bool,
) -> Program:
    per_row = carries + sequences
    draws = [node for node in body.nodes if node.primitive is ir.random_bits]
    next_carries = [ir.broadcast(y, shape=x.shape) for x, y in zip(body.inputs[:carries], body.outputs)]
    # The step number makes sure that there is a sequence, to tell the length.
    rows = [*body.inputs[carries:per_row], *draws, ir.placeholder(Type((), int64))]
    loop = Program.between(
        [*body.inputs[:carries], *rows, *body.inputs[per_row:]], [*next_carries, *body.outputs[carries:]]
    )

    def whole(*given: Node) -> list[Node]:
        init = [ir.broadcast(x, shape=(1, *kind.type.shape)) for x, kind in zip(given[:carries], results)]
        if not steps:
            return [x.reshape(*x.shape[1:]) for x in init] + [
                ir.full(kind.type.shape, 0, kind.dtype) for kind in results[carries:]
            ]
        xs = [
            ir.moveaxis(x, int(kind.batch is not None), 0)
            for x, kind in zip(given[carries:per_row], operands[carries:])
        ]
        keys = Program.between(body.inputs[per_row:], [node.operands[0] for node in draws])(*given[per_row:])
        xs += [ir.random_bits(key, *given, shape=(steps, *node.shape)) for key, node in zip(keys, draws)]
        found = scanned(loop, ir.full((steps,), 1, int64), init, [*xs, ir.iota(size=steps)], given[per_row:], reverse)
        stacked = [
            ir.moveaxis(y, 0, int(kind.batch is not None)) for y, kind in zip(found[carries:], results[carries:])
        ]
        return [x.reshape(*x.shape[1:]) for x in found[:carries]] + stacked

    return Program.trace(whole, [kind.type for kind in operands])
