"""Regions: neighbouring calls joined into one Program, with the choice of what to store and what to overwrite."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tabane import ir
from tabane.ir import Program, per_program
from tabane.runtime.buffers import Buffer
from tabane.runtime.cache import Cache
from tabane.runtime.device import Convention, Device, Executable
from tabane.tensors.graph import Call, Structure, Wiring, picker
from tabane.transforms.grad import read_by_gradient
from tabane.transforms.simplify import without_markers

_NODE_LIMIT = 20_000

# What `getrefcount`, mapped over a tuple, reports for an item that nothing else refers to.
UNREFERENCED = next(map(sys.getrefcount, (object(),)))


@per_program
def _prepared(program: Program, device: Device, convention: Convention) -> Executable:
    return device.prepare(program, convention)


class Region:
    """What is the same for every flush of one structure. Its values are ordered: outputs, buffers, numbers."""

    def __init__(self, structure: Structure) -> None:
        self.wiring = wiring = Wiring(structure)
        self.is_a_part = False  # it has been met only inside a larger flush, so batching it was never considered
        self.length = _leading_run(wiring)
        self.buffers = [at for at in wiring.inputs if wiring.kinds[at].device]
        self.numbers = [at for at in wiring.inputs if not wiring.kinds[at].device]
        self.pick = picker(wiring.live + self.buffers + self.numbers)
        self.inputs = slice(len(wiring.live), None)
        self.buffer_count = len(self.buffers)
        uses = Counter(at for operands in wiring.operands for at in operands)
        # A value, or an input's Buffer, is held from outside if its reference count is above this.
        self.own_references = [UNREFERENCED + uses[at] for at in wiring.live + self.buffers]
        self.own_references += [UNREFERENCED + 1] * len(self.buffers)
        self.counted = slice(len(wiring.live) + len(self.buffers))
        self.plans: Cache[tuple[bool, ...], Plan] = Cache(16)


def _leading_run(wiring: Wiring) -> int:
    """How many of the calls can be one region: they share a device, and planning them takes bounded time."""
    nodes = 0
    for i, operation in enumerate(wiring.operations):
        nodes += len(operation.program.nodes)
        if i and (nodes > _NODE_LIMIT or operation.device is not wiring.operations[0].device):
            return i
    return len(wiring.operations)


def _choose_stored(wiring: Wiring, held: set[int]) -> tuple[list[int], list[int]]:
    """The outputs to store, and the calls that outlive the flush because they are on the tape.

    What Python or other calls hold is stored. What only a gradient will read is stored if it is next to a heavy
    call; otherwise it stays pending, and the backward pass recomputes it.
    """
    stored, survivors = set(held), []
    reachable, needed, beside_heavy = set(held), set[int](), set[int]()
    for i in reversed(range(len(wiring.operations))):
        operation, operands, outputs = wiring.operations[i], wiring.operands[i], wiring.outputs[i]
        if not any(at in reachable and flows for at, flows in zip(outputs, operation.differentiable)):
            stored.update(reachable.intersection(outputs))
            continue
        survivors.append(i)
        reachable.update(operands)
        reads = read_by_gradient(operation.program, operation.wanted, len(operation.kinds))
        needed.update(at for at, read in zip((*operands, *outputs), reads) if read)
        if operation.heavy:
            beside_heavy.update(operands, outputs)
        stored.update(needed.intersection(outputs) & beside_heavy)
        if needed.intersection(outputs) - stored:
            needed.update(operands)
    return sorted(at for at in stored if at < wiring.output_count), survivors


class Plan:
    """How to run a Region, given which of its values are held from outside."""

    def __init__(self, region: Region, held_flags: tuple[bool, ...], device: Device | None = None) -> None:
        wiring = region.wiring
        held = {at for at, flag in zip(wiring.live + region.buffers * 2, held_flags) if flag}
        stored, self.survivors = _choose_stored(wiring, held)
        held.update(at for i in self.survivors for at in wiring.operands[i])

        nodes = {at: ir.placeholder(wiring.kinds[at].type) for at in region.buffers + region.numbers}
        inputs = list(nodes.values())
        for operation, operands, outputs in zip(wiring.operations, wiring.operands, wiring.outputs):
            nodes.update(zip(outputs, without_markers(operation.program)(*(nodes[at] for at in operands))))

        place = {at: i for i, at in enumerate(wiring.live)}
        on_tape = {at for i in self.survivors for at in wiring.outputs[i]}
        values = [at for at in stored if at in place]
        self.pick_stored = picker([place[at] for at in values])
        self.pick_finished = picker([place[at] for at in values if at not in on_tape])
        residuals = set(stored) - set(values)
        self.residuals = [
            (i, at - wiring.outputs[i].start) for i in self.survivors for at in wiring.outputs[i] if at in residuals
        ]
        order = values + [wiring.outputs[i][index] for i, index in self.residuals]
        donated = frozenset(i for i, at in enumerate(region.buffers) if at not in held)
        program = Program.between(inputs, [nodes[at] for at in order])
        device = device or wiring.operations[0].device
        self.execute = _prepared(program, device, Convention(len(region.numbers), donated))

    def commit(self, calls: Sequence[Call], values: Sequence[Any], results: Sequence[Buffer]) -> None:
        for value, buffer in zip(self.pick_stored(values), results):
            value.data = buffer
        if self.survivors:
            kept: dict[int, dict[int, Buffer]] = {i: calls[i].kept or {} for i in self.survivors}
            for (i, index), buffer in zip(self.residuals, results[len(results) - len(self.residuals) :]):
                kept[i][index] = buffer
            for i, each in kept.items():
                calls[i].kept = each
        for value in self.pick_finished(values):
            value.call = None
