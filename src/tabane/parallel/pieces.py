"""The part of a parameter that one rank updates."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tabane import ir
from tabane.distributed.placement import Split, own_part
from tabane.ir import Node
from tabane.ir.types import Array, Shape
from tabane.ir.windows import framed
from tabane.tensors.core import Tensor
from tabane.tensors.recording import apply


class Share(NamedTuple):
    ranks: int
    rank: int


class Piece(NamedTuple):
    """The parameter is cut by `splits`. With `flat`, what is left is then flattened, padded and cut again, for ZeRO."""

    shape: Shape
    splits: tuple[tuple[Split, Share], ...] = ()
    flat: Share | None = None
    is_primary: bool = True  # whether this rank is the first of those that have it

    @property
    def split_shape(self) -> Shape:
        shape = self.shape
        for split, share in self.splits:
            shape = split.local(shape, share.ranks)
        return shape

    @property
    def local_shape(self) -> Shape:
        return (-(-math.prod(self.split_shape) // self.flat.ranks),) if self.flat else self.split_shape

    def cut(self, whole: Tensor) -> Tensor:
        return apply(_cut, (whole,), self)

    def fill(self, whole: Array, local: Array) -> None:
        """Writes `local` to its place in `whole`."""
        indices = [np.arange(size) for size in self.shape]
        for split, (ranks, rank) in self.splits:
            indices[split.axis] = indices[split.axis].reshape(split.outer, ranks, -1)[:, rank].ravel()
        place: Any = np.ix_(*indices) if self.splits else ...
        if self.flat:
            part, start = np.array(whole[place]), self.flat.rank * len(local)
            run = part.reshape(-1)[start : start + len(local)]
            run[:], local = local[: len(run)], part
        whole[place] = local

    def as_json(self) -> dict[str, Any]:
        splits = [[split.axis, split.outer, *share] for split, share in self.splits]
        return {"shape": list(self.shape), "splits": splits, "flat": self.flat and list(self.flat)}

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> Piece:
        splits = tuple((Split(axis, outer), Share(ranks, rank)) for axis, outer, ranks, rank in fields["splits"])
        return Piece(tuple(fields["shape"]), splits, Share(*fields["flat"]) if fields["flat"] else None)


def by_rank(x: Node, ranks: int) -> Node:
    """`x` flattened, padded with zeros, and with a row for each rank."""
    each = -(-x.size // ranks)
    return framed(x.reshape(x.size), 0, 0, ranks * each).reshape(ranks, each)


def from_ranks(rows: Node, shape: Shape) -> Node:
    """The inverse of `by_rank`."""
    return ir.slice(rows.reshape(rows.size), axis=0, start=0, count=math.prod(shape), step=1).reshape(*shape)


def _cut(x: Node, piece: Piece) -> Node:
    for split, share in piece.splits:
        x = own_part(x, split, *share)
    if piece.flat:
        x = own_part(by_rank(x, piece.flat.ranks), Split(0), *piece.flat).reshape(*piece.local_shape)
    return ir.stop_gradient(x)
