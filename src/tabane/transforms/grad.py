"""Reverse-mode differentiation. Sets of inputs or outputs are bit masks."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tabane import ir
from tabane.ir import Node, Program, per_program
from tabane.ir.rounding import with_quantised
from tabane.ir.types import FLOATS, widened
from tabane.transforms.checkpoint import Recomputation, transients

_VIEWS = (*ir.VIEWS, ir.cast, with_quantised)


def _passes_gradient(node: Node) -> bool:
    primitive = node.primitive
    assert primitive is not None
    has_rule = primitive is ir.result or primitive.gradient or (primitive.expansion and not primitive.marker)
    return bool(has_rule) and (node.dtype in FLOATS or bool(node.results))


def reach_of(program: Program) -> dict[Node, int]:
    """For each node, the inputs that its gradient flows to."""
    reach = {x: 1 << i if x.dtype in FLOATS else 0 for i, x in enumerate(program.inputs)}
    for node in program.nodes:
        reach[node] = 0
        if _passes_gradient(node):
            for operand in node.operands:
                reach[node] |= reach[operand]
    return reach


@per_program
def dependence(program: Program) -> tuple[int, ...]:
    """For each output, the inputs that its gradient flows to."""
    reach = reach_of(program)
    return tuple(reach[x] for x in program.outputs)


def _is_sparse(term: Node) -> bool:
    return term.primitive is ir.scatter and term.params["mode"] == "add" and ir.literal(term.operands[0]) == 0


def _summed_before_moving(terms: Sequence[Node]) -> list[Node]:
    """Scatters that are moved alike, as the cotangents of `x[:, t]` are, become one that is moved once."""
    groups = defaultdict(list)
    for i, term in enumerate(terms):
        core = term
        while core.primitive in (ir.transpose, ir.reshape, ir.unslice):
            core = core.operands[0]
        is_moved = core is not term and _is_sparse(core)
        groups[(term.primitive, term.operands[0].type, *term.params.items()) if is_moved else i].append(term)
    return [
        group[0].rebuilt((summed([term.operands[0] for term in group]),)) if len(group) > 1 else group[0]
        for group in groups.values()
    ]


def summed(terms: Sequence[Node]) -> Node:
    """The sum of cotangents. Those of slices and gathers are written in place instead of being added as zeros."""
    if len(terms) == 1:
        return terms[0]
    dense, sparse, by_axis = [], [], defaultdict(list)
    for term in _summed_before_moving(terms):
        if term.primitive is ir.unslice:
            by_axis[term.params["axis"]].append(term)
        elif _is_sparse(term):
            sparse.append(term)
        else:
            dense.append(term)
    for pieces in by_axis.values():
        dense += [joined] if (joined := ir.tiled(pieces)) else pieces
    dtype = terms[0].dtype
    total = functools.reduce(ir.add, [x.astype(widened(dtype)) for x in dense or [sparse.pop()]])
    for term in sparse:
        total = ir.scatter(total, *term.operands[1:], mode="add")
    return total.astype(dtype)


def _expansion_gradient(node: Node, cotangents: Sequence[Node | None]) -> list[Node | None]:
    assert node.primitive is not None and node.primitive.expansion is not None
    expanded = Program.trace(
        functools.partial(node.primitive.expansion, **node.params), [x.type for x in node.operands]
    )
    return pull_back(expanded, (1 << len(node.operands)) - 1, node.operands, node.results or [node], cotangents)


def cotangents_of(program: Program, wanted: int, seeds: Sequence[Node | None]) -> list[Node | None]:
    """The inputs' cotangents, as expressions of the seeds and the Program's own nodes."""
    reach, again = reach_of(program), Recomputation(program)
    terms: defaultdict[Node, list[Node]] = defaultdict(list)
    of_results: dict[Node, list[Node | None]] = {}

    def contribute(nodes: Sequence[Node], cotangents: Sequence[Node | None]) -> None:
        for node, cotangent in zip(nodes, cotangents, strict=True):
            if cotangent is not None and reach[node] & wanted:
                terms[node].append(cotangent)

    contribute(program.outputs, seeds)
    for node in reversed(program.nodes):
        if node not in terms and node not in of_results:
            continue
        assert node.primitive is not None
        g = of_results[node] if node.results else [summed(terms[node])]
        if node.primitive is ir.result:
            (parent,) = node.operands
            of_results.setdefault(parent, [None] * len(parent.results))[node.params["index"]] = g[0]
        elif not node.results and not node.size:
            contribute(node.operands, [ir.full_like(x, 0) for x in node.operands])
        elif rule := node.primitive.gradient:
            cotangent, value = (g, again(node).results) if node.results else (g[0], again(node))
            contribute(node.operands, rule(cotangent, value, *map(again, node.operands), **node.params))
        else:
            contribute(node.operands, _expansion_gradient(again(node), g))
    return [summed(terms[x]) if x in terms else None for x in program.inputs]


class Backward(NamedTuple):
    program: Program  # (inputs, outputs, seeds) to the cotangents of the inputs at `reached`
    reached: tuple[int, ...]


@per_program
def backward_of(program: Program, wanted: int, seeded: tuple[bool, ...]) -> Backward:
    seeds = [ir.placeholder(x.type) if has else None for x, has in zip(program.outputs, seeded)]
    found = cotangents_of(program, wanted, seeds)
    given = [*program.inputs, *program.outputs, *filter(None, seeds)]
    return Backward(Program.between(given, list(filter(None, found))), tuple(i for i, x in enumerate(found) if x))


def pull_back(
    program: Program, wanted: int, inputs: Sequence[Node], outputs: Sequence[Node], seeds: Sequence[Node | None]
) -> list[Node | None]:
    """The cotangents of one call's `wanted` inputs. What is not among its inputs and outputs is recomputed."""
    backward = backward_of(program, wanted, tuple(seed is not None for seed in seeds))
    found = dict(zip(backward.reached, backward.program(*inputs, *outputs, *filter(None, seeds))))
    return [found.get(i) for i in range(len(inputs))]


def _unshaped(node: Node) -> Node:
    return node.operands[0] if node.primitive is ir.reshape else node


@per_program
def with_residuals(program: Program, wanted: int, carries: int = 0) -> Program:
    """The Program with more outputs: what its gradient reads of heavy primitives' results and products' operands.

    In a loop's body the first inputs and outputs are `carries`, which last only for one step unless they are added.
    """
    worth_keeping = set(program.inputs[:carries])
    for node in program.nodes:
        assert node.primitive is not None
        if node.primitive is ir.add and any(_unshaped(x) in worth_keeping for x in node.operands):
            worth_keeping.add(node)  # a sum of products is kept in place of its terms
        elif node.primitive is ir.checkpoint_end:
            worth_keeping.add(node)
        elif node.primitive.heavy:
            worth_keeping.update(node.results or [node])
            for operand in () if isinstance(node.primitive, ir.Reduction) else node.operands:
                while operand.primitive in _VIEWS:
                    operand = operand.operands[0]
                if operand.operands:
                    worth_keeping.add(operand)
    worth_keeping -= transients(program)
    known = {*program.inputs[carries:], *program.outputs[carries:]}
    known.update(x for x, y in zip(program.inputs[:carries], program.outputs) if x is y)
    gradients = list(filter(None, cotangents_of(program, wanted, [ir.placeholder(x.type) for x in program.outputs])))
    read = {x for node in ir.ancestors(gradients, known | worth_keeping) for x in node.operands} | set(gradients)
    residuals = sorted((read & worth_keeping) - known, key=lambda node: node.serial)
    return Program.between(program.inputs, [*program.outputs, *residuals])


@per_program
def read_by_gradient(program: Program, wanted: int, visible: int) -> tuple[bool, ...]:
    """Which inputs and outputs the gradient of the first `visible` outputs reads."""
    backward = backward_of(program, wanted, tuple(i < visible for i in range(len(program.outputs)))).program
    read = {x for node in backward.nodes for x in node.operands} | set(backward.outputs)
    return tuple(x in read for x in backward.inputs[: len(program.inputs) + len(program.outputs)])
