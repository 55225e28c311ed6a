"""Rewriting the primitives that no single kernel runs as they stand, in terms of those that one does."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tabane import ir
from tabane.compiler import convolution, routines
from tabane.compiler.quantised import Quantiser
from tabane.ir import Node, Program, per_program
from tabane.ir.lengths import is_fixed
from tabane.ir.rounding import with_quantised
from tabane.ir.softmax_attention import extras_of
from tabane.ir.types import int8, int64
from tabane.ir.windows import Windows, framed
from tabane.transforms.rearranged import Rearranged

_FEW_HEADS = 8
_KEYS_PER_PART = 512
_MOST_PARTS = 4  # each adds a copy of the queries' cotangent


def _flat(x: Node, kept: int) -> Node:
    return x.reshape(math.prod(x.shape[:-kept]), *x.shape[-kept:])


def _pooling(primitive: ir.Primitive, *operands: Node, windows: Windows) -> Node | Sequence[Node]:
    kept = len(windows) + 1
    found = primitive(*(_flat(x, kept) for x in operands), windows=windows)
    results = [x.reshape(*operands[0].shape[:-kept], *x.shape[1:]) for x in found.results or [found]]
    return results if found.results else results[0]


class _Sorter:
    """Puts rows in the order of their choices, with those that made none last."""

    def __init__(self, choices: Node, groups: int) -> None:
        choices = _flat(choices, 1)
        total = groups * choices.shape[0]
        # The total may be a Length, which cannot be a constant.
        past = ir.broadcast(
            ir.slice(ir.iota(size=total + 1), axis=0, start=total, count=1, step=1), shape=choices.shape
        )
        flat = ir.where(choices < groups, choices + ir.positions(choices.shape, 0) * groups, past).reshape(choices.size)
        order, ranks, self.starts = routines.sort_choices(flat, groups=total + 1).results
        self.rows = Rearranged(lambda x: ir.gather(x, order), lambda y: ir.gather(y, ranks), flat)


def _split_by_keys(q: Node, k: Node, v: Node, *rest: Node, given: tuple[str, ...], **params: Any) -> list[Node] | None:
    """A head's gradient is one task, so a few long heads are cut into more."""
    (*lead, keys, _), extras = k.shape, extras_of(rest, given)
    if set(given) - {"first", "stop"} or not is_fixed(k.size) or not k.size:
        return None
    parts = min(-(-_FEW_HEADS // math.prod(lead)), keys // _KEYS_PER_PART, _MOST_PARTS)
    if parts < 2:
        return None
    share, axis = -(-keys // parts), len(lead)

    def repeated(x: Node) -> Node:
        return ir.broadcast(x.reshape(*lead, 1, *x.shape[-2:]), shape=(*lead, parts, *x.shape[-2:]))

    k, v = (framed(x, axis, 0, parts * share).reshape(*lead, parts, share, x.shape[-1]) for x in (k, v))
    rows = rest[1].shape
    first, stop = extras.first or ir.full(rows, 0, int64), extras.stop or ir.full(rows, keys, int64)
    bounds = (repeated(ir.minimum(ir.maximum(x, 0), keys)) for x in (first, stop))
    shifted = (x - ir.positions(x.shape, axis) * share for x in bounds)
    operands = repeated(q), k, v, *map(repeated, rest[:3]), *shifted
    to_q, *others = ir.attention_gradient(*operands, given=("first", "stop"), **params).results
    joined = (framed(x.reshape(*lead, parts * share, x.shape[-1]), axis, 0, keys) for x in others)
    return [ir.reduce_sum(to_q, axes=(axis,)).reshape(*q.shape), *joined]


@per_program
def expanded(program: Program) -> Program:
    sorter, quantiser = functools.cache(_Sorter), Quantiser()

    def grouped_matmul(x: Node, w: Node, choices: Node, **params: Any) -> Node:
        sort = sorter(choices, w.shape[-3])
        y = routines.sorted_matmul(sort.rows.there(x), _flat(w, 2), sort.starts, **params)
        return sort.rows.back(y).reshape(*x.shape[:-1], w.shape[-1])

    def grouped_weights(x: Node, y: Node, choices: Node, groups: int, **params: Any) -> Node:
        sort = sorter(choices, groups)
        w = routines.sorted_weights(sort.rows.there(x), sort.rows.there(y), sort.starts, **params)
        return w.reshape(*x.shape[:-2], groups, *w.shape[1:])

    rules: dict[ir.Primitive | None, Callable[..., Any]] = {
        with_quantised: quantiser.note,
        ir.convolution: convolution.forward,
        ir.convolution_transpose: convolution.to_input,
        ir.convolution_weights: convolution.to_weights,
        ir.max_pool: functools.partial(_pooling, ir.max_pool),
        ir.max_unpool: functools.partial(_pooling, ir.max_unpool),
        ir.grouped_matmul: grouped_matmul,
        ir.grouped_weights: grouped_weights,
        ir.attention_gradient: _split_by_keys,
    }

    def expand(node: Node, operands: tuple[Node, ...]) -> Any:
        if node.params.get("precision") == int8:
            return quantiser.product(node, rules.get(node.primitive, ir.matmul), *operands)
        return rules[node.primitive](*operands, **node.params) if node.primitive in rules else None

    is_ready = not any(node.primitive in rules or node.params.get("precision") == int8 for node in program.nodes)
    return program if is_ready else program.rewritten(expand)
