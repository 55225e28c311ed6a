"""Placements: how the ranks of a group share out an array. With no Split, each has the whole."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from tabane import ir
from tabane.distributed.group import Group
from tabane.distributed.operators import all_gather, gather_weight, reduce_scatter
from tabane.ir import Node, Primitive
from tabane.ir.types import Shape, Type


class Split(NamedTuple):
    """`axis` consists of `outer` blocks, and each rank has an equal run of every block.

    So a fused projection of queries, keys and values is split by heads with `outer` 3. If `mirrored`, the ranks take
    every second block in reverse order, which balances causal attention.
    """

    axis: int
    outer: int = 1
    mirrored: bool = False

    def fits(self, shape: Shape, ranks: int) -> bool:
        return shape[self.axis] > 0 and shape[self.axis] % (self.outer * ranks) == 0 and not self.mirrored & self.outer

    def local(self, shape: Shape, ranks: int) -> Shape:
        return ir.replaced(shape, self.axis, shape[self.axis] // ranks)

    def whole(self, shape: Shape, ranks: int) -> Shape:
        return ir.replaced(shape, self.axis, shape[self.axis] * ranks)

    def by_rank(self, shape: Shape, ranks: int) -> Shape:
        """The whole shape with the ranks as an axis, which comes right after `axis`."""
        return ir.replaced(shape, self.axis, self.outer, ranks, shape[self.axis] // (self.outer * ranks))

    def reshaped(self, old: Shape, new: Shape, ranks: int) -> Split | None:
        before = math.prod(old[: self.axis]) * self.outer
        for axis in range(len(new)):
            outer, rest = divmod(before, math.prod(new[:axis]))
            if outer and not rest and (found := Split(axis, outer, self.mirrored)).fits(new, ranks):
                return found
        return None


def _one(x: Node, axis: int, at: int) -> Node:
    return ir.slice(x, axis=axis, start=at, count=1, step=1)


def _mirror(x: Node, split: Split) -> Node:
    """Of an array `by_rank`. It is its own inverse."""
    if not split.mirrored:
        return x
    axis, pairs = split.axis + 1, x.reshape(*ir.replaced(x.shape, split.axis, split.outer // 2, 2))
    return ir.concat(_one(pairs, axis, 0), ir.flipped(_one(pairs, axis, 1), axis + 1), axis=axis).reshape(*x.shape)


def own_part(x: Node, split: Split, ranks: int, rank: int) -> Node:
    axis, shape = split.axis + 1, split.by_rank(x.shape, ranks)
    if not split.mirrored:
        return _one(x.reshape(*shape), axis, rank).reshape(*split.local(x.shape, ranks))
    pairs = x.reshape(*ir.replaced(shape, split.axis, split.outer // 2, 2))
    halves = (_one(_one(pairs, axis, i), axis + 1, at) for i, at in enumerate((rank, ranks - 1 - rank)))
    return ir.concat(*halves, axis=axis).reshape(*split.local(x.shape, ranks))


def joined(local: Node, split: Split, group: Group, gather: Primitive = all_gather) -> Node:
    shape = split.whole(local.shape, group.size)
    parts = gather(local, group=group).reshape(
        group.size, *ir.replaced(split.by_rank(shape, group.size), split.axis + 1)
    )
    return _mirror(ir.moveaxis(parts, 0, split.axis + 1), split).reshape(*shape)


def scattered_sum(partial: Node, split: Split, group: Group) -> Node:
    parts = ir.moveaxis(_mirror(partial.reshape(*split.by_rank(partial.shape, group.size)), split), split.axis + 1, 0)
    return reduce_scatter(parts, group=group).reshape(*split.local(partial.shape, group.size))


Splits = tuple[tuple[Group, Split], ...]


def _whole_type(x: Type, number: int, splits: Splits) -> Type:
    for group, split in splits:
        x = Type(split.whole(x.shape, group.size), x.dtype)
    return x


def _whole_weight(x: Node, number: int, splits: Splits) -> Node:
    for group, split in splits:
        x = joined(x, split, group, gather_weight)
    return x


def _unused(*arrays: Any, **params: Any) -> Any:
    raise AssertionError("a weight marker outlived partitioning")


# Parameter `number` in its whole shape, from the part that this rank stores. Partitioning finds weights by it.
weight = Primitive("weight", _whole_type, _unused, expansion=_whole_weight, listed=False)
