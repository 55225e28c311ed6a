"""How each primitive can run on split operands. Most just tie axes together, as the letters of an einsum do."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tabane import ir
from tabane.distributed import operators
from tabane.distributed.group import Group
from tabane.distributed.placement import Split
from tabane.ir import Node
from tabane.transforms.precision import PRODUCTS

RESULT = -1
Tie = Sequence[int | None]  # an axis of each operand and then of the results, or None where one lacks it
_ALONG_AN_AXIS = (ir.slice, ir.unslice, ir.concat, ir.cumsum, ir.cumprod, ir.argsort)
_MATRICES = (ir.attention, ir.selective_scan)


class Step(NamedTuple):
    """`run(*operands)` gives this rank's part of the result, from operands that are placed as `wanted`."""

    wanted: tuple[Split | None, ...]
    result: Split | None
    run: Callable[..., Any]


def _product_ties(node: Node) -> Iterator[Tie]:
    rank = node.ndim
    if node.primitive is ir.matmul:
        yield from ((axis,) * 3 for axis in range(rank - 2))
        yield from ((rank - 2, None, rank - 2), (None, rank - 1, rank - 1), (rank - 1, rank - 2, None))
    elif node.primitive is ir.grouped_matmul:
        yield from (
            (rank - 2, None, rank - 2, rank - 2),
            (None, rank, None, rank - 1),
            (rank - 1, rank - 1, None, None),
        )
    else:
        lead, outputs = rank - len(node.params["windows"]) - 2, rank - 1
        summed, kept = (outputs - 1, outputs) if node.primitive is ir.convolution else (outputs, outputs - 1)
        yield from ((axis,) * 3 for axis in range(lead))
        yield from ((lead, None, lead), (None, kept, outputs), (outputs, summed, None))


def ties_of(node: Node) -> Iterator[Tie]:
    primitive, operands, axes = node.primitive, node.operands, range(node.ndim)

    def alike(*shared: int) -> Iterator[Tie]:
        return ((axis,) * (len(operands) + 1) for axis in shared)

    if (
        isinstance(primitive, ir.Elementwise)
        or primitive in (ir.check_index, ir.constant, operators.shift)
        or primitive is operators.all_reduce
    ):
        yield from alike(*axes)
    elif primitive is operators.all_gather:
        yield from ((axis - 1, axis) for axis in axes[1:])
    elif primitive in _ALONG_AN_AXIS:
        yield from alike(*(axis for axis in axes if axis != node.params["axis"]))
    elif isinstance(primitive, ir.Reduction):
        yield from ((axis, None if axis in node.params["axes"] else axis) for axis in axes)
    elif primitive is ir.transpose:
        yield from zip(node.params["axes"], axes)
    elif primitive is ir.broadcast:
        for axis in axes:
            source = axis - node.ndim + operands[0].ndim
            yield source if source >= 0 and operands[0].shape[source] == node.shape[axis] else None, axis
    elif primitive in PRODUCTS:
        yield from _product_ties(node)
    elif primitive is ir.gather:
        count, rank = len(operands) - 1, operands[1].ndim
        for axis in axes:
            yield (None, *[axis] * count, axis) if axis < rank else (axis - rank + count, *[None] * count, axis)
    elif primitive is ir.largest:
        yield from alike(*axes[:-1])
    elif primitive in _MATRICES:
        yield from alike(*axes[:-2])
    elif primitive is ir.max_pool:
        yield from alike(*axes[: -len(node.params["windows"]) - 1], axes[-1])


def _across_blocks(node: Node, at: int, split: Split, ranks: int) -> Step | None:
    """A slice or a concatenation along the split axis, of whole blocks."""
    sizes = [x.shape[split.axis] for x in (*node.operands, node)]
    block, params = sizes[at] // split.outer, dict(node.params)
    if params.get("step", 1) != 1 or any(n % (block << split.mirrored) for n in (*sizes, params.get("start", 0))):
        return None
    *wanted, result = (split._replace(outer=size // block) for size in sizes)
    params |= {name: params[name] // ranks for name in ("start", "count", "size") if name in params}
    return Step(tuple(wanted), result, lambda *operands: _applied(node, operands, params))


def _applied(node: Node, operands: Sequence[Node], params: dict[str, Any]) -> Node:
    assert node.primitive
    return node.primitive(*operands, **params)


def partial_step(node: Node, at: int, split: Split, group: Group) -> Step | None:
    """The way to run `node` with operand `at`, or its RESULT, so split. If the result is not split, it is partial."""
    shapes = [x.shape for x in (*node.operands, node)]
    if not all(x.size for x in (*node.operands, node)):
        return None
    if node.primitive is ir.reshape:
        if not (other := split.reshaped(shapes[at], shapes[~at], group.size)):
            return None
        placements: list[Split | None] = [other, split] if at == RESULT else [split, other]
    elif node.primitive in (ir.slice, ir.unslice, ir.concat) and node.params["axis"] == split.axis:
        return _across_blocks(node, at, split, group.size)
    elif tie := next((tie for tie in ties_of(node) if tie[at] == split.axis), None):
        placements = [None if axis is None else split._replace(axis=axis) for axis in tie]
    else:
        return None
    *wanted, result = placements
    params, shape = dict(node.params), result.local(node.shape, group.size) if result else node.shape
    params |= {
        name: new for name, new in (("shape", shape), ("type", node.type._replace(shape=shape))) if name in params
    }
    return Step(tuple(wanted), result, lambda *operands: _applied(node, operands, params))


def step(node: Node, at: int, split: Split, group: Group) -> Step | None:
    """`partial_step`, with a partial result completed on every rank."""
    found = partial_step(node, at, split, group)
    if found is None or found.result:
        return found

    def run(*operands: Node) -> Node:
        partial = found.run(*operands)
        if node.primitive is ir.reduce_sum or node.primitive in PRODUCTS:
            return operators.all_reduce(partial, group=group)
        return _applied(node, [operators.all_gather(partial, group=group)], {"axes": (0,)}).reshape(*node.shape)

    return found._replace(run=run)
