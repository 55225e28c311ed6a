"""Runs: one or more groups that share a Program, with their rows laid out one after another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tabane.ir import Program
from tabane.ir.lengths import evaluated
from tabane.ir.types import Array
from tabane.runtime.device import PlacedExecutable
from tabane.tensors.autobatch.arrays import CallArrays, ranges, starts_of
from tabane.tensors.autobatch.memory import Blocks, Memory
from tabane.tensors.autobatch.recipes import compiled, gradient_of, over_group, size_class
from tabane.tensors.autobatch.schedule import Schedule
from tabane.tensors.operations import Operation

Slot = tuple[int, int]  # an address, and the bytes by which it moves on for each row


class Run:
    """A batch calls `place_results`, `place_operands` and `link` on all runs in turn, and then runs their groups."""

    def __init__(self, arrays: CallArrays, schedule: Schedule, operation: Operation, calls: Array) -> None:
        self.arrays, self.schedule, self.operation = arrays, schedule, operation
        self.groups, self.bounds = [calls], [0, len(calls)]

    def add_group(self, calls: Array) -> None:
        self.groups.append(calls)
        self.bounds.append(self.bounds[-1] + len(calls))

    def place_results(self, memory: Memory) -> None:
        self.calls = self.groups[0] if len(self.groups) == 1 else np.concatenate(self.groups)
        self.first_outputs = self.arrays.first_output[self.calls]
        self.results: list[int] = []
        for i in range(len(self.operation.kinds)):
            starts = starts_of(self.arrays.nbytes[self.first_outputs + i])
            self.results.append(memory.reserve(int(starts[-1])))
            memory.addresses[self.first_outputs + i] = starts[:-1] + self.results[-1]

    def place_operands(self, memory: Memory) -> None:
        """Reserves whatever else the run needs."""

    def link(self, memory: Memory) -> None:
        raise NotImplementedError

    def forward(self, group: int) -> None:
        raise NotImplementedError

    def backward(self, group: int) -> None:
        """Groups come in reverse order."""
        raise NotImplementedError


class JoinRun(Run):
    """Stacks, reshapes and leading concatenations, of any sizes and numbers of operands, are only copies."""

    def link(self, memory: Memory) -> None:
        arrays, self._memory = self.arrays, memory
        firsts = arrays.first_operand[self.calls]
        self._entries = ranges(firsts, arrays.first_operand[self.calls + 1] - firsts)
        self._sources = self.schedule.sources[self._entries]
        self._nbytes = arrays.nbytes[self._sources]
        self._places = starts_of(self._nbytes)[:-1] + (memory.base + self.results[0])

    def forward(self, group: int) -> None:
        Blocks(self.operation.device, self._memory.addresses[self._sources], self._places, self._nbytes).move()

    def backward(self, group: int) -> None:
        memory, nbytes = self._memory, self._nbytes * self.arrays.flows[self._entries + self.arrays.output_count]
        targets = memory.cotangents[self._sources]
        Blocks(
            self.operation.device, self._places + memory.mirror, targets, nbytes, self.operation.kinds[0].dtype
        ).move()


class ProgramRun(Run):
    """One group, and a Program for all of it.

    Attributes:
        shared: for each operand its position, if every call has the same there, or else -1.
        tables: the Program's further inputs, and `lengths` the values of its Lengths.
    """

    program: Program
    shared: tuple[int, ...]
    tables: Sequence[Array] = ()
    lengths: Sequence[int] = ()

    def place_operands(self, memory: Memory) -> None:
        self._collected = [i for i, at in enumerate(self.shared) if at < 0]
        firsts = self.arrays.first_operand[self.calls]
        self._sources = self.schedule.sources[firsts[:, None] + np.array(self._collected, int)]
        self._nbytes = self.arrays.nbytes[self._sources]
        ends = np.cumsum(self._nbytes, 0)
        self._staging = [memory.reserve(total) for total in ends[-1].tolist()]
        self._places = ends - self._nbytes + np.array(self._staging, int)
        self._residuals = list(map(memory.reserve, self._residual_bytes()))

    def _residual_bytes(self) -> list[int]:
        return [evaluated(x.type.nbytes, self.lengths) for x in self.program.outputs[len(self.results) :]]

    def link(self, memory: Memory) -> None:
        self._memory = memory
        self._places += memory.base
        sources, nbytes = memory.addresses[self._sources], self._nbytes
        self.inputs = [int(memory.addresses[at]) for at in self.shared]
        # Rows that already lie one after another are used where they are.
        shifts = sources - self._places
        in_place = (shifts == shifts[0]).all(0) if len(self.groups) == 1 else np.zeros(len(self._collected), bool)
        for i, offset, shift, stays in zip(self._collected, self._staging, shifts[0].tolist(), in_place.tolist()):
            self.inputs[i] = memory.base + offset + shift * stays
        self._collect = (
            None if in_place.all() else Blocks(self.operation.device, sources, self._places, nbytes * ~in_place)
        )
        self.inputs += map(memory.hold, self.tables)
        self.outputs = [memory.base + offset for offset in self.results + self._residuals]

    def forward(self, group: int) -> None:
        if self._collect:
            self._collect.move()
        compiled(self.program, self.operation.device, None).run(self.inputs + self.outputs, self.lengths)

    def _seeded(self) -> tuple[bool, ...]:
        first = int(self.first_outputs[0])
        return tuple(self.schedule.seeded[first : first + len(self.results)].tolist())

    def _seeds(self, seeded: Sequence[bool]) -> list[int]:
        return [address + self._memory.mirror for address, has in zip(self.outputs, seeded) if has]

    def _destinations(self, reached: Sequence[int]) -> tuple[list[int], list[Blocks], list[Blocks]]:
        """Where to write these operands' cotangents, and the additions that then hand back the rows and the shared."""
        memory, device, kinds = self._memory, self.operation.device, self.operation.operands
        addresses, of_rows, of_shared = [], [], []
        columns: dict[Any, list[int]] = {}
        for i in reached:
            if (at := self.shared[i]) < 0:
                columns.setdefault(kinds[i].dtype, []).append(column := self._collected.index(i))
                addresses.append(memory.base + memory.mirror + self._staging[column])
            elif at in memory.unwritten:
                memory.unwritten.remove(at)
                addresses.append(int(memory.cotangents[at]))
            else:
                addresses.append(memory.temporary(nbytes := kinds[i].type.nbytes))
                of_shared.append(Blocks(device, addresses[-1:], memory.cotangents[at], nbytes, kinds[i].dtype))
        for dtype, chosen in columns.items():
            targets = memory.cotangents[self._sources[:, chosen]]
            of_rows.append(
                Blocks(device, self._places[:, chosen] + memory.mirror, targets, self._nbytes[:, chosen], dtype)
            )
        return addresses, of_rows, of_shared

    def _gradient(self, wanted: int, seeded: tuple[bool, ...]) -> tuple[Program, tuple[int, ...]]:
        return gradient_of(self.program, wanted, seeded)

    def backward(self, group: int) -> None:
        self._backward_all_rows(self.operation.wanted)

    def _backward_all_rows(self, wanted: int) -> None:
        seeded = self._seeded()
        program, reached = self._gradient(wanted, seeded)
        if reached:
            addresses, of_rows, of_shared = self._destinations(reached)
            run = compiled(program, self.operation.device, None).run
            run(self.inputs + self.outputs + self._seeds(seeded) + addresses, self.lengths)
            for blocks in of_rows + of_shared:
                blocks.move()


class UniformRun(ProgramRun):
    """Calls of one Operation. With several groups, as for a cell used at many depths, the weights are laid out for
    their products once, and their gradient is taken once, over all the rows."""

    def place_operands(self, memory: Memory) -> None:
        self.lengths = (len(self.calls),)
        if len(self.calls) == 1:  # nothing to batch: its own Program runs where its operands lie
            first = self.arrays.first_operand[self.calls[0]]
            self.shared = tuple(self.schedule.sources[first : first + len(self.shared)].tolist())
        self._is_shared = tuple(at >= 0 for at in self.shared)
        self.program = self._for_rows(self.operation.program, len(self.calls))
        super().place_operands(memory)

    def _for_rows(self, program: Program, rows: int, totals: tuple[bool, ...] = ()) -> Program:
        return program if len(self.calls) == 1 else over_group(program, size_class(rows), self._is_shared, totals)

    def _gradient(self, wanted: int, seeded: tuple[bool, ...], rows: int = 0) -> tuple[Program, tuple[int, ...]]:
        program, reached = gradient_of(self.operation.program, wanted, seeded)
        return self._for_rows(program, rows or len(self.calls), tuple(self._is_shared[i] for i in reached)), reached

    def link(self, memory: Memory) -> None:
        super().link(memory)
        if len(self.groups) > 1:
            kinds, results = self.operation.operands, self.operation.program.outputs
            steps = [0 if shared else kind.type.nbytes for kind, shared in zip(kinds, self._is_shared)]
            self._slots = list(zip(self.inputs + self.outputs, steps + [x.type.nbytes for x in results]))
            self._prepared: dict[Program, list[int]] = {}
            self._steps: dict[tuple[bool, int], tuple[PlacedExecutable, list[Slot]]] = {}

    def _step(self, program: Program, slots: list[Slot]) -> tuple[PlacedExecutable, list[Slot]]:
        count, device = len(program.inputs), self.operation.device
        run, prologue = compiled(program, device, (self._is_shared + (False,) * count)[:count])
        if not prologue:
            return run, slots
        if prologue not in self._prepared:
            self._prepared[prologue] = extras = [self._memory.temporary(x.type.nbytes) for x in prologue.outputs]
            shared = [address for address, is_shared in zip(self.inputs, self._is_shared) if is_shared]
            compiled(prologue, device, None).run(shared + extras, ())
        return run, [*slots[:count], *((address, 0) for address in self._prepared[prologue]), *slots[count:]]

    def forward(self, group: int) -> None:
        if len(self.groups) == 1:
            super().forward(group)
            return
        start, stop = self.bounds[group : group + 2]
        if (key := (False, size_class(stop - start))) not in self._steps:
            self._steps[key] = self._step(self._for_rows(self.operation.program, stop - start), self._slots)
        if self._collect:
            self._collect.move(start, stop)
        run, slots = self._steps[key]
        run([address + start * step for address, step in slots], (stop - start,))

    def backward(self, group: int) -> None:
        if len(self.groups) == 1:
            super().backward(group)
            return
        of_shared = sum(shared << i for i, shared in enumerate(self._is_shared))
        wanted, (start, stop) = self.operation.wanted & ~of_shared, self.bounds[group : group + 2]
        if group == len(self.groups) - 1:
            self._begin_backward(wanted)
        if self._hand_back:
            if (key := (True, size_class(stop - start))) not in self._steps:
                self._steps[key] = self._step(
                    self._gradient(wanted, self._seeded(), stop - start)[0], self._backward_slots
                )
            run, slots = self._steps[key]
            run([address + start * step for address, step in slots], (stop - start,))
            for blocks in self._hand_back:
                blocks.move(start, stop)
        if not group:  # whatever made a shared operand ran before the first group
            self._backward_all_rows(self.operation.wanted & of_shared)

    def _begin_backward(self, wanted: int) -> None:
        seeded, kinds = self._seeded(), self.operation.kinds
        _, reached = gradient_of(self.operation.program, wanted, seeded)
        addresses, self._hand_back, _ = self._destinations(reached)
        seeds = zip(self._seeds(seeded), [kind.type.nbytes for kind, has in zip(kinds, seeded) if has])
        self._backward_slots = [*self._slots, *seeds, *zip(addresses, (self._slots[i][1] for i in reached))]
        self._steps = {key: step for key, step in self._steps.items() if not key[0]}
