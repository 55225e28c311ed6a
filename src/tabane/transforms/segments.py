"""Examples of different lengths, packed one after another: the tables that tell them apart, as a Program's inputs."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from tabane import ir
from tabane.ir import Node
from tabane.ir.lengths import length
from tabane.ir.types import Array, Type, int64

_ROWS_PER_EXAMPLE = 16  # only to tune for


class Tables:
    """The tables for given lengths, each at least 1, made when first asked for."""

    def __init__(self, lengths: Array) -> None:
        self.lengths = lengths
        self.starts = np.zeros(len(lengths) + 1, int64)
        np.cumsum(lengths, out=self.starts[1:])
        self.offsets = self.starts[:-1]
        self.total, self.longest = int(self.starts[-1]), int(lengths.max())

    @functools.cached_property
    def examples(self) -> Array:
        """Each row's example."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @functools.cached_property
    def positions(self) -> Array:
        """Each row's place within its example."""
        found: Array = np.arange(self.total) - self.offsets[self.examples]
        return found

    @functools.cached_property
    def longest_first(self) -> Array:
        return np.argsort(-self.lengths, kind="stable")

    @functools.cached_property
    def ranks(self) -> Array:
        return _inverse(self.longest_first)

    @functools.cached_property
    def counts(self) -> Array:
        """How many examples reach each position."""
        return np.bincount(self.positions)

    @functools.cached_property
    def from_steps(self) -> Array:
        """Each row's place in the order of `scan`: by position, and then longest example first."""
        found: Array = (np.cumsum(self.counts) - self.counts)[self.positions] + self.ranks[self.examples]
        return found

    @functools.cached_property
    def by_steps(self) -> Array:
        return _inverse(self.from_steps)


def _inverse(permutation: Array) -> Array:
    inverse = np.empty_like(permutation)
    inverse[permutation] = np.arange(len(permutation))
    return inverse


class Segments:
    """One kind of length in a packed Program, such as that of the source sentences.

    Length 0 of a run is the number of examples. Each Segments adds two: its total, and its longest example.
    """

    def __init__(self, number: int, own_length: int, examples: int, inputs: dict[tuple[int, Any], Node]) -> None:
        self.number, self.own_length, self._inputs = number, own_length, inputs
        self.examples = examples
        self.total = length(1 + 2 * number, examples * _ROWS_PER_EXAMPLE)
        self.longest = length(2 + 2 * number, _ROWS_PER_EXAMPLE)

    def table(self, name: str) -> Node:
        """The input that holds this attribute of Tables."""
        sizes = dict.fromkeys(("lengths", "offsets", "longest_first", "ranks"), self.examples)
        sizes |= {"starts": self.examples + 1, "counts": self.longest}
        type = Type((sizes.get(name, self.total),), int64)
        return self._inputs.setdefault((self.number, name), ir.placeholder(type))

    def per_row(self, each: Node) -> Node:
        """A value for each example, repeated for each of its rows."""
        return ir.gather(each, self.table("examples"))
