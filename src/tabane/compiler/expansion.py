"""Rewriting the primitives that no single kernel runs as they stand, in terms of those that one does."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tabane import ir
from tabane.compiler import convolution, routines
from tabane.ir import Node, Program, per_program
from tabane.ir.lengths import is_fixed
from tabane.ir.softmax_attention import extras_of
from tabane.ir.types import int64
from tabane.ir.windows import Windows, framed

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
    """Puts rows in the order of their choices. What is computed row by row from sorted rows stays sorted."""

    def __init__(self, choices: Node, groups: int) -> None:
        if choices.ndim > 1:
            choices = _flat(choices, 1)
            choices, groups = choices + ir.positions(choices.shape, 0) * groups, groups * choices.shape[0]
        self._order, self._ranks, self.starts = routines.sort_choices(
            choices.reshape(choices.size), groups=groups
        ).results
        self._sorted: dict[Node, Node] = {}

    def unsorted(self, rows: Node) -> Node:
        found = ir.gather(rows, self._ranks)
        self._sorted[found] = rows
        return found

    def sorted(self, x: Node) -> Node:
        """`x` as a matrix of sorted rows."""
        queue, shape = [x], _flat(x, 1).shape
        for node in queue:
            if node not in self._sorted and self._is_row_wise(node, shape):
                queue += (each for each in node.operands if each not in queue)
        for node in sorted(set(queue) - self._sorted.keys(), key=lambda node: node.serial):
            if not self._is_row_wise(node, shape):
                found = ir.refilled(node, shape) or ir.gather(node.reshape(*shape), self._order)
            elif node.primitive is ir.reshape:
                found = self._sorted[node.operands[0]]
            else:
                assert node.primitive
                found = node.primitive(*map(self._sorted.__getitem__, node.operands), **node.params)
            self._sorted[node] = found
        return self._sorted[x]

    def _is_row_wise(self, node: Node, shape: Sequence[int]) -> bool:
        if node.serial < self.starts.serial:  # it cannot come from sorted rows
            return False
        if node.primitive is ir.reshape:
            return node.operands[0].shape[-1:] == shape[-1:]
        return isinstance(node.primitive, ir.Elementwise)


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
    sorter = functools.cache(_Sorter)

    def grouped_matmul(x: Node, w: Node, choices: Node, **params: Any) -> Node:
        rows = sorter(choices, w.shape[-3])
        y = routines.sorted_matmul(rows.sorted(x), _flat(w, 2), rows.starts, **params)
        return rows.unsorted(y).reshape(*x.shape[:-1], w.shape[-1])

    def grouped_weights(x: Node, y: Node, choices: Node, groups: int, **params: Any) -> Node:
        rows = sorter(choices, groups)
        w = routines.sorted_weights(rows.sorted(x), rows.sorted(y), rows.starts, **params)
        return w.reshape(*x.shape[:-2], groups, *w.shape[1:])

    rules: dict[ir.Primitive | None, Callable[..., Any]] = {
        ir.convolution: convolution.forward,
        ir.convolution_transpose: convolution.to_input,
        ir.convolution_weights: convolution.to_weights,
        ir.max_pool: functools.partial(_pooling, ir.max_pool),
        ir.max_unpool: functools.partial(_pooling, ir.max_unpool),
        ir.grouped_matmul: grouped_matmul,
        ir.grouped_weights: grouped_weights,
        ir.attention_gradient: _split_by_keys,
    }
    if not any(node.primitive in rules for node in program.nodes):
        return program
    return program.rewritten(
        lambda x, operands: rules[x.primitive](*operands, **x.params) if x.primitive in rules else None
    )
