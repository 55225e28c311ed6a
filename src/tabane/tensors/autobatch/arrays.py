"""A set of calls as arrays. A value is known by its first position among all their outputs, then all their operands."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence

import numpy as np

from tabane.ir.types import Array, int64
from tabane.tensors.autobatch.traits import BUFFER
from tabane.tensors.graph import Call, operands_of, visible_outputs
from tabane.tensors.operations import Operation

_operation = operator.attrgetter("operation")
_traits = operator.attrgetter("traits")


def integers(items: Iterable[int], count: int = -1) -> Array:
    return np.fromiter(items, int64, count)


def starts_of(counts: Array) -> Array:
    """Where each of several runs of these lengths begins, and last where they end."""
    starts = np.zeros(len(counts) + 1, int64)
    np.cumsum(counts, out=starts[1:])
    return starts


def ranges(starts: Array, counts: Array) -> Array:
    """All of `range(start, start + count)`, one after another."""
    ends = starts_of(counts)
    found: Array = np.repeat(starts - ends[:-1], counts) + np.arange(ends[-1])
    return found


def _first_positions(values: Array) -> Array:
    """For each of an array of objects, where that same object first occurs."""
    identities = np.frombuffer(values.tobytes(), np.intp)  # such an array holds the objects' addresses
    order = np.argsort(identities)
    ordered = identities[order]
    begins = np.ones(len(values), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=begins[1:])
    firsts = np.empty(len(values), int64)
    firsts[order] = np.minimum.reduceat(order, np.flatnonzero(begins))[np.cumsum(begins) - 1]
    return firsts


class CallArrays:
    """
    Attributes:
        values: the Value at each position; None for an output that nothing holds.
        operations: the distinct ones; `operation_of` gives each call's.
        first_output, first_operand: where each call's begin, among the positions and in `sources`.
        sources: each operand's position. `consumers` has its call, and `makers` has each output's.
        nbytes, codes, flows: for each position. An operand's own position tells whether its gradient is wanted there.
        externals: the positions of the values that come from outside.
    """

    def __init__(self, calls: Sequence[Call]) -> None:
        self.count = len(calls)
        every_operation = np.fromiter(map(_operation, calls), object, self.count)
        firsts = _first_positions(every_operation)
        is_first = firsts == np.arange(self.count)
        self.operations: list[Operation] = every_operation[is_first].tolist()
        self.operation_of = (np.cumsum(is_first) - 1)[firsts]
        self.traits = list(map(_traits, self.operations))
        self.first_output, self.makers, outputs = self._spread([each.outputs for each in self.traits])
        self.first_operand, self.consumers, operands = self._spread([each.operands for each in self.traits])
        self.output_count = len(outputs)
        packed = np.concatenate([outputs, operands])
        self.nbytes, self.codes, self.flows = packed >> 3, packed >> 1 & 3, (packed & 1).astype(bool)
        self.values = np.fromiter(itertools.chain(visible_outputs(calls), operands_of(calls)), object, len(packed))
        self.sources = _first_positions(self.values)[self.output_count :]
        self.externals = np.flatnonzero(self.sources == np.arange(self.output_count, len(packed))) + self.output_count
        self.buffers = self.externals[self.codes[self.externals] == BUFFER]

    def _spread(self, lists: list[list[int]]) -> tuple[Array, Array, Array]:
        """From a list for each Operation: where each call's entries start, each entry's call, and the entries."""
        lengths = integers(map(len, lists), len(lists))
        table, counts = integers(itertools.chain.from_iterable(lists)), lengths[self.operation_of]
        entries = table[ranges(starts_of(lengths)[self.operation_of], counts)]
        return starts_of(counts), np.repeat(np.arange(self.count), counts), entries

    def by_operation(self, attribute: str) -> Array:
        """A trait, for each call."""
        found: Array = integers(map(operator.attrgetter(attribute), self.traits), len(self.traits))[self.operation_of]
        return found

    def summed_by_call(self, terms: Array, starts: Array) -> Array:
        """Totals of one term for each output or operand. They wrap around, as hashes should."""
        running = starts_of(terms)[starts]
        found: Array = running[1:] - running[:-1]
        return found
