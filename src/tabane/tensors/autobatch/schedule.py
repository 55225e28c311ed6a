"""Which calls run together, and in what order."""

from __future__ import annotations

import functools
import heapq
import itertools
import operator
from collections import defaultdict
from typing import Any

import numpy as np

from tabane.ir.types import Array, int64
from tabane.tensors.autobatch.arrays import CallArrays, starts_of
from tabane.tensors.autobatch.traits import FLOAT, LARGE_OPERAND

_LARGE_CALL = 4 << 20  # bytes: it fills the machine alone, and collecting its operands would only cost
_ANCHOR, _NEUTRAL = -1, -2  # as depths: a call on nothing deeper is the same for every example
_owner = operator.attrgetter("owner")


def _scrambled(x: Array) -> Array:
    x = (x ^ x >> 29) * np.int64(0x2545F4914F6CDD1D)
    found: Array = (x ^ x >> 32) * np.int64(0x1E3779B97F4A7C15)
    return found


def _is_weight(owner: Any) -> bool:
    """Variables are, and the arguments of `tb.grad`. A tensor that merely requires a gradient may be an example."""
    return owner is not None and ((holder := owner()) is None or hasattr(holder, "assign"))


def weights_among_buffers(arrays: CallArrays) -> Array:
    return np.fromiter(map(_is_weight, map(_owner, arrays.values[arrays.buffers])), bool, len(arrays.buffers))


def _call_depths(made_by: Array, consumers: Array, count: int) -> Array:
    """`made_by` has each operand's call, or from `count` on: data, a weight, a float."""
    depths = [0] * count + [0, _ANCHOR, _NEUTRAL]
    # This is the one loop over calls, so it is kept to two operands each: mostly, no more than two matter.
    internal = made_by < count
    internal[1:] &= (made_by[1:] != made_by[:-1]) | (consumers[1:] != consumers[:-1])
    makers, counts = made_by[internal], np.bincount(consumers[internal], minlength=count)
    bounds = starts_of(counts)
    floors = np.full(count, _NEUTRAL)
    floors[consumers[made_by == count + 1]] = _ANCHOR
    floors[consumers[made_by == count]] = 0
    neutral = np.append(makers, count + 2)
    firsts = neutral[np.where(counts > 0, bounds[:-1], -1)]
    seconds = np.where(counts > 2, -1, neutral[np.where(counts == 2, bounds[:-1] + 1, -1)])
    for i, first, second, deepest in zip(range(count), firsts.tolist(), seconds.tolist(), floors.tolist()):
        other = (
            depths[second] if second >= 0 else max(map(depths.__getitem__, makers[bounds[i] : bounds[i + 1]].tolist()))
        )
        if other > deepest:
            deepest = other
        if depths[first] > deepest:
            deepest = depths[first]
        depths[i] = deepest + 1 if deepest >= 0 else deepest if deepest == _ANCHOR else 0
    return np.array(depths[:count])


class Schedule:
    """Calls with one family, depth and set of anchors form a group, and groups that can wait for each other merge.

    Attributes:
        weights: for each buffer from outside, whether it is one.
        anchors: for each position, whether it is a weight, or computed from weights alone. Those are never collected
            into rows. Calls on them alone are done once: `same_as` maps the repeats' outputs to the first's.
        classes: for each call, a hash that is equal along a group.
        groups: the calls of each, in the order to run them.
    """

    def __init__(self, arrays: CallArrays, taped: Array, roots: Array) -> None:
        """`taped` marks the calls on the tape, and `roots` are the positions that a backward pass starts from."""
        self._arrays = arrays
        self.anchors = np.zeros(len(arrays.nbytes), bool)
        self.weights = weights = weights_among_buffers(arrays)
        self.anchors[arrays.buffers] = weights | (arrays.nbytes[arrays.buffers] >= LARGE_OPERAND)
        self.same_as = np.arange(len(arrays.nbytes))
        depths, kept = self._depths(arrays.buffers[weights], taped)
        self.sources = self.same_as[arrays.sources]
        self._wanted = arrays.flows[arrays.output_count :] & (taped & kept)[arrays.consumers]
        self._uses = np.bincount(self.sources[self._wanted], minlength=len(arrays.nbytes))
        self.seeded = (self.reached_from(roots)[0] if len(roots) else self._uses) > 0
        self.classes = self._classes(taped)
        self.groups = self._merged(depths, np.flatnonzero(kept))

    def reached_from(self, roots: Array) -> tuple[Array, bool]:
        """How many cotangents each position gets, and whether every wanted operand passes one on.

        One does not if it feeds only outputs that are unused, or only a comparison.
        """
        arrays, uses, outputs = self._arrays, self._uses.copy(), slice(self._arrays.output_count)
        uses[self.same_as[roots]] += 1
        unused = np.flatnonzero(arrays.flows[outputs] & (uses[outputs] == 0))
        waiting, cut = arrays.makers[unused[self.same_as[unused] == unused]].tolist(), set[int]()
        for call in waiting:
            reaches, first = arrays.traits[arrays.operation_of[call]].reaches, int(arrays.first_output[call])
            mask = functools.reduce(operator.or_, itertools.compress(reaches, uses[first : first + len(reaches)]), 0)
            for i, entry in enumerate(range(*arrays.first_operand[call : call + 2])):
                if not mask >> i & 1 and self._wanted[entry] and entry not in cut:
                    cut.add(entry)
                    uses[at := self.sources[entry]] -= 1
                    if not uses[at] and at < arrays.output_count:
                        waiting.append(arrays.makers[at])
        return uses, not cut

    def _depths(self, weights: Array, taped: Array) -> tuple[Array, Array]:
        """Each call's depth, and whether it is not a repeat."""
        arrays, count = self._arrays, self._arrays.count
        maker = np.full(len(arrays.nbytes), count)
        maker[: arrays.output_count], maker[weights], maker[arrays.codes == FLOAT] = arrays.makers, count + 1, count + 2
        made_by = maker[arrays.sources]
        on_weights = arrays.summed_by_call(made_by <= count, arrays.first_operand) == 0
        made_by[self._pieces_of_weights(np.flatnonzero(on_weights & (np.diff(arrays.first_operand) > 0)))] = count
        found, kept, bounds = _call_depths(made_by, arrays.consumers, count), np.ones(count, bool), arrays.first_operand
        constants = np.flatnonzero(found == _ANCHOR).tolist()
        firsts: dict[tuple[Any, ...], int] = {}
        for i in constants:
            positions = self.same_as[arrays.sources[bounds[i] : bounds[i + 1]]].tolist()
            operands = (repr(arrays.values[at].data) if arrays.codes[at] == FLOAT else at for at in positions)
            operation = arrays.operations[arrays.operation_of[i]]
            starts_a_gradient = not taped[i] and any(kind.tracked for kind in operation.kinds)
            first = i if starts_a_gradient else firsts.setdefault((operation, *operands), i)
            outputs, theirs = (slice(*arrays.first_output[j : j + 2]) for j in (i, first))
            self.same_as[outputs], self.anchors[outputs] = self.same_as[theirs], True
            kept[i], found[i] = first == i, i - count  # before all the others, in their own order
        return found, kept

    def _pieces_of_weights(self, calls: Array) -> list[int]:
        """The first operands of those calls that take a weight to many shapes, as `positions[:length]` does.

        Their results belong to the examples, so they are not anchors.
        """
        arrays, entries = self._arrays, self._arrays.first_operand[calls]
        alike: defaultdict[tuple[int, int], dict[int, Any]] = defaultdict(dict)
        for entry, source, number in zip(
            entries.tolist(), arrays.sources[entries].tolist(), arrays.operation_of[calls].tolist()
        ):
            alike[source, arrays.traits[number].family][entry] = arrays.operations[number].kinds[0].shape
        return [entry for shapes in alike.values() if len(set(shapes.values())) > 2 for entry in shapes]

    def _classes(self, taped: Array) -> Array:
        arrays, outputs = self._arrays, slice(self._arrays.output_count)
        is_anchor = self.anchors[self.sources]
        slots = np.arange(len(self.sources)) - arrays.first_operand[arrays.consumers]
        anchored = arrays.summed_by_call(_scrambled(self.sources << 20 | slots) * is_anchor, arrays.first_operand)
        # An output that no gradient reaches must not be given zeros, which would spread its NaNs to the weights.
        seeded = self.seeded[outputs] * _scrambled(
            1 + np.arange(arrays.output_count) - arrays.first_output[arrays.makers]
        )
        classes = arrays.by_operation("family") + anchored * (1 - arrays.by_operation("joins")) + taped
        classes += arrays.summed_by_call(seeded, arrays.first_output) * taped
        traffic = arrays.summed_by_call(arrays.nbytes[self.sources] * ~is_anchor, arrays.first_operand)
        alone = traffic + arrays.summed_by_call(arrays.nbytes[outputs], arrays.first_output) > _LARGE_CALL
        alone[arrays.makers[self.anchors[outputs]]] = True
        found: Array = np.where(alone, _scrambled(np.arange(1, arrays.count + 1)), classes)
        return found

    def _merged(self, depths: Array, calls: Array) -> list[Array]:
        """The group with the longest way to go runs next, and with it every ready group of its class."""
        arrays = self._arrays
        order = calls[np.lexsort((self.classes[calls], depths[calls]))]
        begins = np.ones(len(order), bool)
        begins[1:] = (np.diff(self.classes[order]) != 0) | (np.diff(depths[order]) != 0)
        firsts = np.flatnonzero(begins)
        count, group_of = len(firsts), np.full(arrays.count, -1)
        group_of[order] = np.cumsum(begins) - 1
        internal = np.flatnonzero((self.sources < arrays.output_count) & (group_of[arrays.consumers] >= 0))
        edges = group_of[arrays.makers[self.sources[internal]]] * count + group_of[arrays.consumers[internal]]
        is_dense = count * count < 16 * len(edges)
        edges = np.flatnonzero(np.bincount(edges)) if is_dense else np.unique(edges)
        before, after = (each.tolist() for each in np.divmod(edges, count))

        followers: list[list[int]] = [[] for _ in range(count)]
        waits, heights = [0] * count, [0] * count
        for earlier, later in zip(reversed(before), reversed(after)):
            followers[earlier].append(later)
            waits[later] += 1
            heights[earlier] = max(heights[earlier], heights[later] + 1)
        classes, bounds = self.classes[order[firsts]].tolist(), [*firsts.tolist(), len(order)]
        ready: defaultdict[int, list[int]] = defaultdict(list)
        agenda: list[tuple[int, int]] = []

        def announce(group: int) -> None:
            ready[classes[group]].append(group)
            heapq.heappush(agenda, (-heights[group], group))

        for group in range(count):
            if not waits[group]:
                announce(group)
        groups = []
        while agenda:
            _, group = heapq.heappop(agenda)
            if waits[group]:  # it has run with another
                continue
            members = ready.pop(classes[group])
            pieces = [order[bounds[each] : bounds[each + 1]] for each in members]
            groups.append(pieces[0] if len(pieces) == 1 else np.sort(np.concatenate(pieces, dtype=int64)))
            for each in members:
                waits[each] = -1
                for later in followers[each]:
                    waits[later] -= 1
                    if not waits[later]:
                        announce(later)
        return groups
