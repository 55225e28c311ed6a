"""From the scheduler's groups, whose calls only look alike, to runs of calls that truly share a Program."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tabane.ir.types import Array, Shape
from tabane.tensors.autobatch.arrays import CallArrays
from tabane.tensors.autobatch.recipes import size_class
from tabane.tensors.autobatch.runs import JoinRun, ProgramRun, Run, UniformRun
from tabane.tensors.autobatch.schedule import Schedule
from tabane.tensors.operations import Operation
from tabane.transforms.grad import with_residuals
from tabane.transforms.pack import EACH, SHARED, Packed, pack
from tabane.transforms.scan import giving_only
from tabane.transforms.segments import Tables

_FEW = 4  # more ways for one group to fall apart are worth reporting
_MANY_PARTS = 4  # a join of more is taken to have another length in the next batch


def _varying_axes(shapes: Sequence[Sequence[Shape]]) -> list[int] | None:
    """For each operand and result of several Operations, the axis along which they differ. None if there are two."""
    axes = []
    for column in zip(*shapes):
        differing = [axis for axis, sizes in enumerate(zip(*set(column))) if len(set(sizes)) > 1]
        if len(differing) > 1:
            return None
        axes.append(differing[0] if differing else EACH)
    return axes


def _clusters(operations: list[Operation]) -> Iterator[tuple[list[int], list[int]]]:
    """Sets of Operations whose every operand and result differs along one axis at most, each with those axes."""
    shapes = [[kind.type.shape for kind in each.operands + each.kinds] for each in operations]
    if (axes := _varying_axes(shapes)) is not None:
        yield list(range(len(operations))), axes
        return
    clusters: list[list[int]] = []
    for i, own in enumerate(shapes):
        fitting = (each for each in clusters if _varying_axes([own, *(shapes[j] for j in each)]) is not None)
        if (cluster := next(fitting, None)) is None:
            clusters.append(cluster := [])
        cluster.append(i)
    for cluster in clusters:
        yield cluster, _varying_axes([shapes[i] for i in cluster]) or []


class Grouping:
    """
    Attributes:
        steps: each group's run and its number there, in the order to run them.
        refusals: calls that ran apart from others of their kind, and why.
    """

    def __init__(self, arrays: CallArrays, schedule: Schedule) -> None:
        self._arrays, self._schedule = arrays, schedule
        self.runs: list[Run] = []
        self.steps: list[tuple[Run, int]] = []
        self.refusals: list[tuple[Array, str]] = []
        self._uniform: dict[tuple[Any, ...], UniformRun] = {}
        self._tables: dict[bytes, Tables] = {}
        # For a lone call, the axis of each value that is likely to have another length next time.
        self._changing: dict[int, int] = {}
        for calls in schedule.groups:
            self._add(calls)

    def _begin(self, run: Run) -> None:
        self.runs.append(run)
        self.steps.append((run, 0))

    def _add(self, calls: Array) -> None:
        arrays, first = self._arrays, int(calls[0])
        numbers = arrays.operation_of[calls]
        operation = arrays.operations[numbers[0]]
        if operation.traits.joins:
            self._begin(JoinRun(arrays, self._schedule, operation, calls))
            if len(calls) == 1 and operation.kinds[0].type.shape:
                parts = self._sources(calls, operation)[0].tolist()
                if len(parts) > _MANY_PARTS or (len(parts) > 1 and not self._changing.keys().isdisjoint(parts)):
                    self._changing[int(arrays.first_output[first])] = 0
            return
        sources = self._sources(calls, operation)
        row = sources[0]
        same = self._schedule.anchors[row] if len(calls) == 1 else (sources == row).all(0)
        shared = tuple(np.where(same, row, -1).tolist())
        if len(calls) == 1:
            if not self._add_changing(calls, operation, row.tolist(), shared):
                self._add_uniform(calls, operation, shared)
        elif (numbers == numbers[0]).all():
            self._add_uniform(calls, operation, shared)
        else:
            self._add_mixed(calls, numbers, shared)

    def _sources(self, calls: Array, operation: Operation) -> Array:
        found: Array = self._schedule.sources[
            self._arrays.first_operand[calls, None] + np.arange(len(operation.operands))
        ]
        return found

    def _add_uniform(self, calls: Array, operation: Operation, shared: tuple[int, ...]) -> None:
        key = (operation, shared, self._schedule.classes[calls[0]])
        if run := self._uniform.get(key):
            self.steps.append((run, len(run.groups)))
            run.add_group(calls)
        else:
            run = self._uniform[key] = UniformRun(self._arrays, self._schedule, operation, calls)
            run.shared = shared
            self._begin(run)

    def _add_changing(self, calls: Array, operation: Operation, sources: list[int], shared: tuple[int, ...]) -> bool:
        """Packs a lone call on a value of changing length, such as the mean of the losses, so one plan serves."""
        shapes = [kind.type.shape for kind in operation.operands]
        lengths = {shape[self._changing[at]] for shape, at in zip(shapes, sources) if at in self._changing}
        if not lengths:
            return False
        roles = tuple(
            SHARED if same >= 0 else self._changing.get(at, 0 if lengths.intersection(shape[:1]) else EACH)
            for shape, at, same in zip(shapes, sources, shared)
        )
        packed = _packed(operation, 1, roles, (EACH,) * len(operation.kinds))
        if isinstance(packed, str):
            return False
        first = int(self._arrays.first_output[calls[0]])
        self._changing.update((first + i, axis) for i, axis in enumerate(packed.output_axes) if axis >= 0)
        self._add_packed(calls, operation, shared, [packed], np.zeros(1, int))
        return True

    def _add_mixed(self, calls: Array, numbers: Array, shared: tuple[int, ...]) -> None:
        distinct, members = np.unique(numbers, return_inverse=True)
        operations = [self._arrays.operations[number] for number in distinct.tolist()]
        alike: defaultdict[Any, dict[int, Packed]] = defaultdict(dict)
        clusters = list(_clusters(operations))
        for cluster, axes in clusters:
            roles = tuple(SHARED if at >= 0 else axis for at, axis in zip(shared, axes))
            for i in cluster:
                packed = _packed(operations[i], len(calls), roles, tuple(axes[len(shared) :])) if max(axes) >= 0 else ""
                if isinstance(packed, Packed):
                    alike[packed.program, packed.tables][i] = packed
                    continue
                self._add_uniform(calls[members == i], operations[i], shared)
                if packed or len(clusters) > _FEW:
                    reason = packed or "a value has two axes of varying length"
                    self.refusals.append((calls[members == i], f"their lengths differ, and {reason}"))
        for packs in alike.values():
            chosen = np.full(len(operations), -1)
            chosen[list(packs)] = np.arange(len(packs))
            which = chosen[members]
            part, operation = calls[which >= 0], operations[next(iter(packs))]
            if len(packs) == 1 and len(alike) > _FEW:
                self.refusals.append((part, "they differ in more than a length, such as in a number fixed by tracing"))
            self._add_packed(part, operation, shared, list(packs.values()), which[which >= 0])

    def _add_packed(
        self, calls: Array, operation: Operation, shared: tuple[int, ...], packs: list[Packed], which: Array
    ) -> None:
        """`which` gives each call's own Packed."""
        first, run = packs[0], ProgramRun(self._arrays, self._schedule, operation, calls)
        tables = []
        for lengths in zip(*(each.lengths for each in packs)):
            key = (own := np.array(lengths)[which]).tobytes()
            tables.append(self._tables.get(key) or self._tables.setdefault(key, Tables(own)))
        run.shared, run.lengths = (
            shared,
            [len(calls), *(size for each in tables for size in (each.total, each.longest))],
        )
        run.tables = [
            getattr(tables[i], name)
            if isinstance(name, str)
            else np.array([each.numbers[i] for each in packs], name)[which]
            for i, name in first.tables
        ]
        run.program = with_residuals(first.program, operation.wanted) if operation.wanted else first.program
        self._begin(run)


def _packed(operation: Operation, rows: int, roles: tuple[int, ...], output_roles: tuple[int, ...]) -> Packed | str:
    visible = giving_only(operation.program, tuple(range(len(operation.kinds))))
    return pack(visible, size_class(rows), roles, output_roles)
