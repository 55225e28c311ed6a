"""The `scan` primitive: a loop whose body is a Program for one example.

Its operands are `counts`, the carries, the sequences and the shared operands. It always runs several examples, whose
sequences may differ in length: step t has `counts[t]` rows, which belong to the first that many examples, and a
sequence holds all its steps' rows one after another. An example whose rows have ended, or in reverse have not yet
begun, keeps its carry. One plain example is the case where every count is 1.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tabane import ir
from tabane.ir import Node, Primitive, Program, per_program
from tabane.ir.interpreter import interpret
from tabane.ir.lengths import is_fixed
from tabane.ir.types import FLOATS, Array, Type
from tabane.transforms.grad import cotangents_of, with_residuals
from tabane.transforms.vmap import summed_over_examples, vmap

_VIEWS = (ir.reshape, ir.transpose, ir.broadcast)


def _infer(counts: Type, *operands: Type, body: Program, carries: int, sequences: int, reverse: bool) -> list[Type]:
    rows = operands[carries].shape[0]
    return [*operands[:carries], *(Type((rows, *y.shape), y.dtype) for y in body.outputs[carries:])]


def over_rows(body: Program, rows: int, per_row: int) -> Program:
    """`body` for `rows` examples. Its first `per_row` inputs differ between them."""
    return vmap(body, rows, tuple(i < per_row for i in range(len(body.inputs))))


def _reference(
    counts: Array, *operands: Array, body: Program, carries: int, sequences: int, reverse: bool
) -> list[Array]:
    state, xs, shared = (
        [x.copy() for x in operands[:carries]],
        operands[carries:][:sequences],
        operands[carries + sequences :],
    )
    ys = [np.empty((len(xs[0]), *y.shape), y.dtype) for y in body.outputs[carries:]]
    steps = list(itertools.pairwise([0, *np.cumsum(counts).tolist()]))
    for start, stop in reversed(steps) if reverse else steps:
        count = stop - start
        inputs = [*(x[:count].copy() for x in state), *(x[start:stop] for x in xs), *shared]
        places = [*(x[:count] for x in state), *(y[start:stop] for y in ys)]
        for place, value in zip(places, interpret(over_rows(body, count, carries + sequences), inputs)):
            place[...] = value
    return state + ys


def _batch(
    size: int,
    batched: Sequence[bool],
    counts: Node,
    *operands: Node,
    body: Program,
    carries: int,
    sequences: int,
    reverse: bool,
) -> list[Node]:
    """Each row becomes `size` rows. A shared operand that differs between the examples becomes a carry."""
    assert not batched[0], "examples of different lengths are put together last"
    per_row = carries + sequences

    def interleaved(x: Node) -> Node:
        return ir.moveaxis(x, 0, 1).reshape(x.shape[1] * size, *x.shape[2:])

    rows = list(map(interleaved, ir.all_batched(size, batched[1:], operands[:per_row])))
    examples = operands[0].shape[batched[1]]
    own = [i for i in range(per_row, len(operands)) if batched[1 + i]]
    riders = [ir.broadcast(operands[i], shape=(examples, *operands[i].shape)) for i in own]
    body, shared = (
        carrying(body, carries, tuple(own)),
        [x for i, x in enumerate(operands) if i >= per_row and i not in own],
    )
    factor = size if is_fixed(size) else ir.reduce_sum(ir.full((size,), 1, counts.dtype), axes=(0,))
    given = [*rows[:carries], *(x.reshape(examples * size, *x.shape[2:]) for x in riders), *rows[carries:], *shared]
    found = scan(
        counts * factor, *given, body=body, carries=carries + len(own), sequences=sequences, reverse=reverse
    ).results
    return [
        ir.moveaxis(x.reshape(x.shape[0] // size, size, *x.shape[1:]), 1, 0)
        for x in (*found[:carries], *found[carries + len(own) :])
    ]


@per_program
def carrying(body: Program, carries: int, moved: tuple[int, ...]) -> Program:
    """`body` with the shared operands at `moved` as further carries, which it leaves unchanged."""
    riders = [body.inputs[i] for i in moved]
    rest = [x for x in body.inputs[carries:] if x not in riders]
    return Program.between(
        [*body.inputs[:carries], *riders, *rest], [*body.outputs[:carries], *riders, *body.outputs[carries:]]
    )


@per_program
def giving_only(body: Program, outputs: tuple[int, ...]) -> Program:
    return Program.between(body.inputs, [body.outputs[i] for i in outputs])


class _Backward(NamedTuple):
    body: Program  # (riders, carries' cotangents, sequences, ys, ys' cotangents, shared) to (riders, cotangents)
    riders: list[int]  # the carries that never change, so that their first value serves every step
    reached: list[int]  # the inputs that the cotangents belong to


@per_program
def _backward(body: Program, carries: int, sequences: int, seeded: tuple[bool, ...]) -> _Backward:
    seeds = [ir.placeholder(y.type) if has else None for y, has in zip(body.outputs, seeded)]
    found = cotangents_of(body, (1 << len(body.inputs)) - 1, seeds)
    riders = [i for i in range(carries) if body.inputs[i] is body.outputs[i]]
    reached = [i for i, x in enumerate(found) if (seeded[i] if i < carries else x)]
    unchanged = [body.inputs[i] for i in riders]
    given = [*unchanged, *filter(None, seeds[:carries]), *body.inputs[carries:][:sequences], *body.outputs[carries:]]
    given += [*filter(None, seeds[carries:]), *body.inputs[carries + sequences :]]
    cotangents = [found[i] or ir.full_like(body.inputs[i], 0) for i in reached]
    return _Backward(Program.between(given, unchanged + cotangents), riders, reached)


def _gradient(
    g: Sequence[Node | None],
    y: Sequence[Node],
    counts: Node,
    *operands: Node,
    body: Program,
    carries: int,
    sequences: int,
    reverse: bool,
) -> list[Node | None]:
    flowing = [x.dtype in FLOATS for x in operands[:carries]]
    backward, riders, reached = _backward(body, carries, sequences, (*flowing, *(x is not None for x in g[carries:])))
    init = [operands[i] for i in riders] + [g[i] or ir.full_like(operands[i], 0) for i in range(carries) if flowing[i]]
    xs = [*operands[carries:][:sequences], *y[carries:], *filter(None, g[carries:])]
    totals = sum(i >= carries + sequences for i in reached)
    results = scanned(backward, counts, init, xs, operands[carries + sequences :], not reverse, totals)
    return [None, *map(dict(zip(reached, results[len(riders) :])).get, range(len(operands)))]


# Built by `scanned`, whose body gives as further results all that the gradient reads. Devices skip the unused ones.
scan: Primitive = Primitive("scan", _infer, _reference, _gradient, _batch, heavy=True)


class _Parts(NamedTuple):
    """A body cut into what can be done for all steps at once, before and after the loop, and the loop itself."""

    before: Program  # (sequences, shared) to the loop's sequences
    once: Program  # shared to the loop's shared operands
    loop: Program
    after: Program  # (the loop's ys, sequences, shared) to the body's results, but for the carries


def _base(node: Node) -> Node:
    while node.primitive in _VIEWS:
        node = node.operands[0]
    return node


@per_program
def _parts(body: Program, carries: int, sequences: int, totals: int) -> _Parts:
    """Only heavy work is moved out: light work is cheaper to fuse into the loop than to store for every step."""
    state, xs, shared = body.inputs[:carries], body.inputs[carries:][:sequences], body.inputs[carries + sequences :]
    sequential, varying = set(state), {*state, *xs}
    for node in body.nodes:
        for found in (sequential, varying):
            if not found.isdisjoint(node.operands):
                found.add(node)

    recurrent, late = set(ir.ancestors(body.outputs[:carries])), set[Node]()
    for node in body.nodes:
        if node not in recurrent and node.primitive and (node.primitive.heavy or not late.isdisjoint(node.operands)):
            late.add(node)
    stacked = [y for y in body.outputs[carries : len(body.outputs) - totals] if y in sequential and y not in late]
    inside = {_base(x) for x in ir.ancestors([*body.outputs[:carries], *stacked]) if x in sequential} | set(state)
    after_nodes = ir.ancestors(body.outputs[carries:], inside)
    ys = [
        x
        for x in dict.fromkeys((*body.outputs[carries:], *(x for node in after_nodes for x in node.operands)))
        if x in inside
    ]
    ys = list(dict.fromkeys(each for x in ys for each in (x.results or [x])))

    def is_hoisted(node: Node) -> bool:
        if node in sequential or node.results or not node.primitive:
            return node not in sequential and not node.primitive
        if node in varying:
            return node.primitive.heavy or node.primitive is ir.result
        return bool(node.operands) and node.primitive not in _VIEWS and bool(_base(node).operands)

    outputs, hoisted = [*body.outputs[:carries], *ys], {x for x in (*body.inputs, *body.nodes) if is_hoisted(x)}
    used = [
        x
        for x in dict.fromkeys((*outputs, *(x for node in ir.ancestors(outputs, hoisted) for x in node.operands)))
        if x in hoisted
    ]
    rows, once = [x for x in used if x in varying] or [xs[0]], [x for x in used if x not in varying]
    loop = Program.between([*state, *rows, *once], outputs)
    loop = with_residuals(loop, (1 << len(loop.inputs)) - 1, len(state))
    return _Parts(
        Program.between([*xs, *shared], rows),
        Program.between(shared, once),
        loop,
        Program.between([*ys, *xs, *shared], body.outputs[carries:]),
    )


def scanned(
    body: Program,
    counts: Node,
    init: Sequence[Node],
    xs: Sequence[Node],
    shared: Sequence[Node],
    reverse: bool,
    totals: int = 0,
) -> list[Node]:
    """The final carries, then each other output of `body` for every row. The last `totals` are summed over the rows."""
    carries, rows = len(init), xs[0].shape[0]
    parts = _parts(body, carries, len(xs), totals)
    results: Sequence[Node] = ()
    if carries:
        sequences = over_rows(parts.before, rows, len(xs))(*xs, *shared)
        params: dict[str, Any] = {
            "body": parts.loop,
            "carries": carries,
            "sequences": len(sequences),
            "reverse": reverse,
        }
        results = scan(counts, *init, *sequences, *parts.once(*shared), **params).results
    ys = results[carries:][: len(parts.after.inputs) - len(xs) - len(shared)]
    after = over_rows(parts.after, rows, len(ys) + len(xs))(*ys, *xs, *shared)
    first_total = len(after) - totals
    return [*results[:carries], *after[:first_total], *map(summed_over_examples, after[first_total:])]
