"""The backward pass. Taped calls are differentiated a region at a time, and the result is recorded as a call."""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from tabane import ir
from tabane.ir import Node, Program
from tabane.runtime.cache import Cache
from tabane.tensors.anomaly import call_by_call
from tabane.tensors.autobatch.batch import Batch
from tabane.tensors.autobatch.chains import shortened
from tabane.tensors.autobatch.gradient import propagated_in_a_batch
from tabane.tensors.flush import REGION_CALLS, evaluate
from tabane.tensors.graph import (
    NOTHING_KEPT,
    Call,
    Structure,
    Value,
    Wiring,
    by_serial,
    live_outputs,
    picker,
    set_all,
    structure_of,
    visible_outputs,
)
from tabane.tensors.kinds import Kind
from tabane.tensors.modes import current_modes
from tabane.tensors.operations import operation
from tabane.tensors.recording import record
from tabane.transforms.grad import pull_back, summed

SHARED_PIECE_BYTES = 16 << 20  # of weights


def history(roots: Iterable[Value], after: int = -1) -> tuple[list[Call], list[Value]]:
    """The taped calls since serial `after` that `roots` depend on, and the tracked values at which those start."""
    calls: dict[Call, None] = {}
    starts: dict[Value, None] = {}
    queue = list(roots := list(roots))
    for value in queue:
        if value.kind.tracked:
            call = value.call
            if value.owner is not None or call is None or not call.operation.wanted or call.serial <= after:
                starts[value] = None
            elif call not in calls:
                calls[call] = None
                queue += call.operands
    ordered = sorted(calls, key=by_serial)
    queue.clear()  # `shortened` counts references
    return history(roots, after) if shortened(ordered) else (ordered, list(starts))


class _Gradient:
    """The gradient of one region, for given seeds and wanted operands."""

    def __init__(
        self, structure: Structure, seeds: Sequence[Kind | None], masks: Sequence[int] | None, grad: bool
    ) -> None:
        wiring = Wiring(structure)
        nodes = {at: ir.placeholder(kind.type) for at, kind in wiring.kinds.items()}
        seeded = {at: kind for at, kind in enumerate(seeds) if kind and at in nodes}
        seed_nodes = {at: ir.placeholder(kind.type) for at, kind in seeded.items()}
        terms = defaultdict(list, {at: [node] for at, node in seed_nodes.items()})
        for i in reversed(range(len(wiring.operations))):
            each, operands, outputs = wiring.operations[i], wiring.operands[i], wiring.outputs[i]
            cotangents = [
                summed(terms.pop(at)) if flows and at in terms else None
                for at, flows in zip(outputs, each.differentiable)
            ]
            if any(cotangents):
                wanted = masks[i] if masks else each.wanted
                found = pull_back(
                    each.program, wanted, [nodes[at] for at in operands], [nodes[at] for at in outputs], cotangents
                )
                for at, cotangent in zip(operands, found):
                    if cotangent:
                        terms[at].append(cotangent)

        results: list[Node] = [summed(each) for each in terms.values()]
        needed = set(ir.ancestors(results))
        read = [at for at, node in nodes.items() if node in needed]
        program = Program.between([*(nodes[at] for at in read), *seed_nodes.values()], results)
        operand_kinds = (*(wiring.kinds[at] for at in read), *seeded.values())
        kinds = tuple(wiring.kinds[at].but(tracked=False) for at in terms)
        self.is_collective = any(node.primitive and node.primitive.collective for node in program.nodes)
        self.operation = operation(program, operand_kinds, kinds, grad, not self.is_collective) if results else None
        self.pick_read, self.pick_seeded, self.pick_reached = picker(read), picker(list(seeded)), picker(list(terms))
        dead = set(read) - set(wiring.live)
        self.revived = [
            (at, i, index) for i, outputs in enumerate(wiring.outputs) for index, at in enumerate(outputs) if at in dead
        ]


_gradients: Cache[tuple[Any, ...], _Gradient] = Cache(256)
_untaped = operator.attrgetter("operation.untaped")
_data = operator.attrgetter("data")
_device = operator.attrgetter("operation.device")


def _last_region(calls: Sequence[Call], stop: int, in_pieces: bool) -> int:
    start = max(stop - REGION_CALLS, 0)
    if in_pieces:
        weights = (sum(x.kind.type.nbytes for x in call.operands if x.owner) for call in reversed(calls[start:stop]))
        full = (i for i, total in enumerate(itertools.accumulate(weights), 1) if total >= SHARED_PIECE_BYTES)
        start = stop - next(full, stop - start)
    devices = list(map(id, map(_device, calls[start:stop])))
    if devices.count(devices[-1]) < len(devices):
        start += 1 + max(i for i, device in enumerate(devices) if device != devices[-1])
    return start


@call_by_call
def propagate(
    calls: Sequence[Call],
    cotangents: dict[Value, Value],
    masks: Sequence[int] | None,
    grad: bool,
    in_pieces: bool = False,
) -> Batch | None:
    """Moves `cotangents` from the outputs of `calls` to the values at which they start.

    `masks` narrows each call's wanted operands. With `grad`, the recorded gradient is itself on the tape. Calls
    that are worth batching go straight to the device, and their Batch is returned. `in_pieces` keeps regions small,
    so that the first gradients can travel to other ranks while the rest are computed.
    """
    modes = current_modes()
    if not (grad or modes.tracing or modes.eager) and (batch := propagated_in_a_batch(calls, cotangents)):
        return batch
    stop = len(calls)
    while stop:
        start = _last_region(calls, stop, in_pieces)
        region = calls[start:stop]
        values = live_outputs(region)
        structure = structure_of(region, values)
        seeds = tuple([seed.kind if seed else None for seed in map(cotangents.get, values)])
        key = (structure, seeds, masks and tuple(masks[start:stop]), grad)
        gradient = _gradients.get(key) or _gradients.put(key, _Gradient(*key))
        for at, i, index in gradient.revived:
            values[at] = region[i].output(index)
        operands = [*gradient.pick_read(values), *map(cotangents.pop, gradient.pick_seeded(values))]
        if gradient.operation:
            cotangents.update(
                zip(gradient.pick_reached(values), record(gradient.operation, operands, modes, as_it_is=True))
            )
            if gradient.is_collective and not (in_pieces or modes.tracing):  # in pieces, the reduction computes it
                evaluate(map(cotangents.__getitem__, gradient.pick_reached(values)), alone=True)
        stop = start
    return None


def release(calls: Sequence[Call]) -> None:
    """Takes calls off the tape, so that what they saved can be freed or overwritten."""
    set_all(calls, "operation", map(_untaped, calls))
    if ran := [call for call in calls if call.kept is not None]:
        set_all(ran, "kept", itertools.repeat(NOTHING_KEPT))
        set_all(list(filter(_data, filter(None, visible_outputs(ran)))), "call", itertools.repeat(None))
