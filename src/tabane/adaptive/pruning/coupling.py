"""Which positions of which axes can only go together.

Each position along each axis of a weight gets a label. Labels flow through the Program, and those that meet become
one. A label that meets WHOLE must stay: it reached an input, an output, or a use that no rule here explains.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from tabane import ir
from tabane.adaptive.pruning.graph import Graph
from tabane.distributed.steps import ties_of
from tabane.ir import Node
from tabane.ir.types import Array, Shape
from tabane.transforms.precision import PRODUCTS

WHOLE = 0
Axis: TypeAlias = "Array | None"  # None: it was broadcast, and takes any length
Site = tuple[Node, int]  # a reshape, and the first axis of a run in its result
_MOST_PASSES = 4


def _whole(size: int) -> Array:
    return np.full(size, WHOLE)


def _runs(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements before and after a reshape, without axes of size 1."""
    sources, targets = (iter([axis for axis, size in enumerate(shape) if size > 1]) for shape in (old, new))
    for first in zip(sources, targets):
        before, after = [first[0]], [first[1]]
        while excess := math.prod(old[axis] for axis in before) - math.prod(new[axis] for axis in after):
            (after if excess > 0 else before).append(next(targets if excess > 0 else sources))
        yield before, after


class Coupling:
    """One pass over a Graph. At its end, positions that go together have the same label.

    Attributes:
        axes: the labels of each node.
        operands: for each heavy node, those of its first operand, with broadcast axes filled in.
        summed: labels that a sum runs over, as in a layer norm.
    """

    def __init__(self, graph: Graph, skipped: dict[Site, int]) -> None:
        self._graph, self._skipped, self._count = graph, skipped, WHOLE + 1
        self._pairs: list[Array] = [np.zeros((2, 0), int)]
        self._splits: dict[Site, Array] = {}
        self.axes: dict[Node, list[Axis]] = {}
        self.operands: dict[Node, list[Axis]] = {}
        self.summed = _whole(0)
        for node in graph.program.inputs:
            self.axes[node] = list(map(self._fresh if node in graph.variables else _whole, node.shape))
        for node in graph.program.nodes:
            self.axes[node] = self._through(node)
        for node in graph.program.outputs:
            self._keep(self.axes[node])
        self._roots = roots = self._merged()
        for table in (self.axes, self.operands):
            for node, axes in table.items():
                table[node] = [None if axis is None else roots[axis] for axis in axes]
        self.summed = roots[self.summed]

    def collapsed(self) -> list[Site]:
        """The splits whose chosen axis turned out to be all one, as the 3 of (3, heads, width) does."""
        return [site for site, axis in self._splits.items() if (x := self._roots[axis]).min() == x.max() != WHOLE]

    def _fresh(self, size: int) -> Array:
        self._count += size
        return np.arange(self._count - size, self._count)

    def _join(self, axes: Sequence[Axis] | Array) -> Axis:
        if not len(known := [axis for axis in axes if axis is not None]):
            return None
        rows = np.stack(known)
        least: Array = rows.min(0)
        self._pairs.append(np.stack(np.broadcast_arrays(rows, least))[:, rows != least])
        return least

    def _keep(self, axes: Sequence[Axis]) -> None:
        for axis in axes:
            if axis is not None:
                self._join([axis, _whole(len(axis))])

    def _merged(self) -> Array:
        """For each label, the least that it is joined to."""
        roots, pairs = np.arange(self._count), np.concatenate(self._pairs, 1)
        while (pairs := pairs[:, roots[pairs[0]] != roots[pairs[1]]]).size:
            np.minimum.at(roots, roots[pairs].max(0), roots[pairs].min(0))
            while (roots[roots] != roots).any():
                roots = roots[roots]
        return roots

    def _through(self, node: Node) -> list[Axis]:
        primitive = node.primitive
        if primitive is ir.random_bits:
            return [None] * node.ndim
        if primitive is ir.reshape and node.size:
            return self._reshaped(node)
        if primitive is ir.result:
            return self._one_of_several(node)
        given = [list(self.axes[x]) for x in node.operands]
        result: list[Axis] = [_whole(size) for size in node.shape]
        unexplained = {(i, axis) for i, x in enumerate(node.operands) for axis in range(x.ndim)}
        if primitive in (ir.slice, ir.concat):
            at = node.params["axis"]
            result[at] = self._sliced(node, given[0][at]) if primitive is ir.slice else self._concatenated(node, at)
            unexplained -= {(i, at) for i in range(len(given))}
        for *sources, target in ties_of(node):
            if target is None and not self._can_shorten_sum(node):
                continue
            places = [(i, axis) for i, axis in enumerate(sources) if axis is not None]
            joined = self._join([given[i][axis] for i, axis in places])
            unexplained.difference_update(places)
            for i, axis in places:
                given[i][axis] = joined
            if target is not None:
                result[target] = joined
            elif primitive is ir.reduce_sum and joined is not None:
                self.summed = np.union1d(self.summed, joined)
        self._keep([given[i][axis] for i, axis in unexplained])
        if primitive and primitive.heavy:
            self.operands[node] = given[0]
        return result

    def _one_of_several(self, node: Node) -> list[Axis]:
        """The ties of a primitive with several results hold for all of them."""
        (parent,) = node.operands
        axes = self.axes[parent] if parent.ndim == node.ndim else map(_whole, node.shape)
        return [x if x is None or len(x) == size else _whole(size) for x, size in zip(axes, node.shape)]

    def _can_shorten_sum(self, node: Node) -> bool:
        """A product of two activations, such as attention's scores, is scaled for its depth."""
        is_layer = node.primitive in PRODUCTS and not self._graph.from_data.issuperset(node.operands[:2])
        return is_layer or node.primitive is ir.reduce_sum

    def _sliced(self, node: Node, axis: Axis) -> Axis:
        """One of several equal parts is taken to come from `split`, so all of them must shrink alike."""
        start, count, step = (node.params[name] for name in ("start", "count", "step"))
        if axis is None:
            return None
        if count and step == 1 and len(axis) % count == start % count == 0:
            return self._join(axis.reshape(-1, count))
        self._keep([axis])
        return _whole(count)

    def _concatenated(self, node: Node, at: int) -> Array:
        return np.concatenate(
            [_whole(x.shape[at]) if (own := self.axes[x][at]) is None else own for x in node.operands]
        )

    def _reshaped(self, node: Node) -> list[Axis]:
        """In each run, one axis hands its labels on to one axis. For a split that is the outermost: heads or groups."""
        (x,), result = node.operands, list[Axis]([None] * node.ndim)
        for before, after in _runs(x.shape, node.shape):
            known = {at: axis for at in before if (axis := self.axes[x][at]) is not None}
            if not known:
                continue
            for at in after:
                result[at] = _whole(node.shape[at])
            if (source := next((at for at, axis in known.items() if axis.any()), None)) is None:
                continue
            self._keep([axis for at, axis in known.items() if at != source])
            along = known[source].reshape([-1 if at == source else 1 for at in before])
            labels = np.broadcast_to(along, [x.shape[at] for at in before]).reshape([node.shape[at] for at in after])
            varying = [i for i in range(len(after)) if (labels.take(0, i) != labels.take(-1, i)).any()] or [0]
            chosen = varying[min(self._skipped.get((node, after[0]), 0), len(varying) - 1)]
            result[after[chosen]] = joined = self._join_across(labels, chosen)
            if chosen != varying[-1]:
                self._splits[node, after[0]] = joined
        return result

    def _join_across(self, labels: Array, kept: int) -> Array:
        rows = np.moveaxis(labels, kept, -1).reshape(-1, labels.shape[kept])
        joined = self._join(rows[:1] if (rows == rows[0]).all() else rows)
        assert joined is not None
        return joined


def coupled(graph: Graph) -> Coupling:
    skipped: dict[Site, int] = {}
    for _ in range(_MOST_PASSES):
        coupling = Coupling(graph, skipped)
        if not (sites := coupling.collapsed()):
            break
        skipped = skipped | {site: skipped.get(site, 0) + 1 for site in sites}
    return coupling
