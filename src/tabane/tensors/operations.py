"""Operations: a Program together with all that can be worked out once for every call of it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tabane import ir
from tabane.ir import Node, Program, per_program
from tabane.ir.errors import DeviceError
from tabane.ir.types import INTEGERS, DType, int64
from tabane.runtime.device import Device
from tabane.tensors.autobatch.traits import Traits
from tabane.tensors.kinds import Kind, kind_of
from tabane.transforms.grad import dependence, with_residuals

Check = tuple[int, int, int, Callable[[Any], None]]  # an operand, a range that surely passes, and the whole check


def nobody() -> None:
    """Stands for a weak reference whose target is gone."""


def _check_fits(number: int, dtype: DType) -> None:
    if not np.iinfo(dtype).min <= number <= np.iinfo(dtype).max:
        raise OverflowError(f"the Python integer {number} does not fit {dtype}; widen the tensor with astype().")


def _host_checks(program: Program, operands: Sequence[Kind]) -> tuple[list[Check], bool]:
    """The checks that can be made on an operand as soon as it is known, and whether any others remain."""
    position = {x: i for i, x in enumerate(program.inputs)}
    checks: list[Check] = []
    remaining = False

    def source(x: Node) -> int | None:
        while x.primitive in (ir.reshape, ir.broadcast, ir.transpose, ir.checkpoint_start):
            x = x.operands[0]
        return position.get(x)

    for node in program.nodes:
        if node.primitive is ir.check_index:
            if (at := source(node.operands[0])) is None:
                remaining = True
            else:
                checks.append((at, 0, node.params["size"], functools.partial(ir.validate_indices, **node.params)))
        elif node.primitive is ir.cast and node.dtype in INTEGERS and node.operands[0].dtype == int64:
            at = source(node.operands[0])
            if at is not None and operands[at].device is None:
                checks.append((at, 0, np.iinfo(node.dtype).max, functools.partial(_check_fits, dtype=node.dtype)))
    return checks, remaining


class Operation:
    """A Program on operands of known kinds.

    Attributes:
        program: when the call is taped, it has more outputs than `kinds`: residuals for the backward pass.
        kinds: those of the outputs that the caller gets.
        wanted: the operands that gradients flow to, as a bit mask. Zero: the call is not on the tape.
        differentiable: for each of the program's outputs, whether its gradient flows to one of those.
        batches: whether automatic batching was on.
        untaped: what a call becomes once the backward pass has released it.
    """

    __slots__ = (
        "batches",
        "checks",
        "computes_indices",
        "device",
        "differentiable",
        "heavy",
        "kinds",
        "no_residuals",
        "operands",
        "program",
        "residual_kinds",
        "traits",
        "untaped",
        "wanted",
    )

    def __init__(
        self,
        program: Program,
        operands: tuple[Kind, ...],
        kinds: tuple[Kind, ...],
        device: Device,
        wanted: int,
        batches: bool,
    ) -> None:
        self.program, self.operands, self.kinds, self.device, self.wanted = program, operands, kinds, device, wanted
        self.differentiable = tuple(bool(mask & wanted) for mask in dependence(program))
        self.residual_kinds = tuple(
            kind_of(*x.type, device, None, tracked)
            for x, tracked in list(zip(program.outputs, self.differentiable))[len(kinds) :]
        )
        self.no_residuals = (nobody,) * len(self.residual_kinds)
        self.heavy = any(node.primitive and node.primitive.heavy for node in program.nodes)
        self.checks, self.computes_indices = _host_checks(program, operands)
        self.batches = batches
        self.traits = Traits(self)
        self.untaped = Operation(program, operands, kinds, device, 0, batches) if wanted else self


@per_program
def operation(
    program: Program, operands: tuple[Kind, ...], kinds: tuple[Kind, ...], grad: bool, batches: bool = True
) -> Operation:
    """The interned Operation. Outputs become tracked where `grad` is on and they depend on a tracked operand."""
    tracked = sum(1 << i for i, kind in enumerate(operands) if kind.tracked) if grad else 0
    masks = [mask & tracked for mask in dependence(program)]
    wanted = functools.reduce(int.__or__, masks, 0)
    kinds = tuple(kind.but(tracked=True) if mask else kind for kind, mask in zip(kinds, masks, strict=True))
    device = kinds[0].device
    assert device is not None
    return Operation(with_residuals(program, wanted) if wanted else program, operands, kinds, device, wanted, batches)


def common_device(name: str, operands: Sequence[Kind]) -> Device | None:
    devices = list(dict.fromkeys(kind.device for kind in operands if kind.device))
    if len(devices) > 1:
        raise DeviceError(
            f"{name} needs its operands on one device, got {devices[0]} and {devices[1]}; move one with .to(device)."
        )
    return devices[0] if devices else None
