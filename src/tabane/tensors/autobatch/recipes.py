"""The Programs that run a group, forward and backward. Each takes addresses, in the order that its class states."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tabane.ir import Node, Program, per_program
from tabane.ir.lengths import length
from tabane.runtime.device import Device, PlacedExecutable
from tabane.transforms.grad import Backward, backward_of
from tabane.transforms.hoist import hoisted
from tabane.transforms.simplify import without_markers
from tabane.transforms.vmap import summed_over_examples, vmap


class Compiled(NamedTuple):
    run: PlacedExecutable
    prologue: Program | None = None  # from the shared inputs to further inputs, which go before the outputs


@per_program
def compiled(program: Program, device: Device, steady: tuple[bool, ...] | None) -> Compiled:
    """With `steady`, the work on those inputs alone is left to a prologue that several runs share."""
    program = without_markers(program)
    if steady:
        prologue, main = hoisted(program, steady)
        if prologue.outputs:
            return Compiled(device.prepare_placed(main), prologue)
    return Compiled(device.prepare_placed(program))


def gradient_of(program: Program, wanted: int, seeded: tuple[bool, ...]) -> Backward:
    """`seeded` leaves out the residuals, which get no cotangent."""
    return backward_of(program, wanted, seeded + (False,) * (len(program.outputs) - len(seeded)))


def size_class(rows: int) -> int:
    """The Length that stands for a group's rows."""
    return _SIZE_CLASSES[(rows > 48) + (rows > 384)]


_SIZE_CLASSES = [length(0, rows) for rows in (48, 384, 385)]


@per_program
def over_group(program: Program, rows: int, shared: tuple[bool, ...], totals: tuple[bool, ...] = ()) -> Program:
    """`program` for `rows` examples. Inputs beyond `shared` are not shared; the `totals` are summed over the rows."""
    mapped = vmap(program, rows, tuple(i >= len(shared) or not shared[i] for i in range(len(program.inputs))))
    if not any(totals):
        return mapped
    outputs: Sequence[Node] = [summed_over_examples(x) if total else x for x, total in zip(mapped.outputs, totals)]
    return Program.between(mapped.inputs, outputs)
