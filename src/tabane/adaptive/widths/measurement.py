"""Measuring a layer's products in each width that would be faster: their errors, and the gradient's noise."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tabane import ir
from tabane.adaptive.sites import Site, Width
from tabane.adaptive.widths.float8 import FLOAT8, peak_of, product_in
from tabane.adaptive.widths.probe import Sample, row_axis
from tabane.ir import Node, Program
from tabane.ir.types import bfloat16, float32, float64, int8
from tabane.runtime.cache import Cache
from tabane.runtime.device import Device
from tabane.tensors.core import Tensor
from tabane.tensors.kinds import kind_of
from tabane.tensors.modes import current_modes
from tabane.tensors.operations import Operation, operation
from tabane.tensors.recording import record, wrap

LADDER: dict[str, Width] = {"float32": None, "bfloat16": bfloat16, "float8": FLOAT8, "int8": int8}
ROLES = ("forward", "input gradient", "weight gradient")
LEAST_GAIN = 1.1  # a smaller one is within the error of a device's estimates

# Sums that add up over a layer's products and over ranks, by such keys as "0 time int8" for a role and a width.
Figures = dict[str, float]


class _Plan(NamedTuple):
    operation: Operation  # gives the peaks of the operands, and then the figures at `keys`
    keys: list[str]
    times: Figures


_plans: Cache[tuple[Any, ...], _Plan] = Cache(256)


def _squares(x: Node) -> Node:
    return ir.reduce_sum(x * x, axes=tuple(range(x.ndim))).reshape(1)


def _variation(y: Node, axis: int) -> Node:
    """Without what all the examples have in common, which could hide that the rest is lost."""
    axes = tuple(range(y.ndim + axis, y.ndim - 1)) or (y.ndim - 1,)
    count = int(np.prod([y.shape[each] for each in axes]))
    return y - ir.reduce_sum(y, axes=axes) / count if count > 1 else y


def _with_half_negated(g: Node, axis: int) -> Node:
    """The weight gradient of this is one half's less the other's: the signal cancels, and the noise stays as large."""
    return ir.where(ir.positions(g.shape, g.ndim + axis) < g.shape[axis] // 2, -g, g)


def _time(device: Device, found: Node, width: Width) -> float:
    while found.primitive is ir.transpose:
        found = found.operands[0]
    is_possible = width != int8 or found.primitive not in (ir.grouped_matmul, ir.grouped_weights)
    return device.product_time(found, width) if is_possible else np.inf


def _plan(site: Site, given: list[Tensor], device: Device) -> _Plan:
    inputs = [ir.placeholder(x._value.kind.type) for x in given]
    has_cotangent = len(inputs) > len(site.node.operands)
    x, w, g, *rest = inputs if has_cotangent else [*inputs[:2], inputs[0], *inputs[2:]]
    peaks = ir.concat(*map(peak_of, (x, w, g)), axis=0)
    figures: dict[str, Node] = {}
    times: Figures = {}
    for role in (0, *(role for role in (1, 2) if has_cotangent and site.has_gradients[role - 1])):
        exact = product_in(None, role, site, x, w, g, peaks, *rest)
        own = {name: _time(device, exact, width) for name, width in LADDER.items()}
        faster = [name for name in LADDER if own[name] * LEAST_GAIN <= own["float32"]]
        times |= {f"{role} time {name}": own[name] if name in faster else own["float32"] for name in LADDER}
        for name in faster:
            narrow = product_in(LADDER[name], role, site, x, w, g, peaks, *rest)
            figures[f"{role} error {name}"] = _squares(narrow - exact)
        if faster or role == 2:
            figures[f"{role} size"] = _squares(exact if role else _variation(exact, row_axis(site)))
        if role == 2:
            figures["2 noise"] = _squares(
                product_in(None, 2, site, x, w, _with_half_negated(g, row_axis(site)), peaks, *rest)
            )
    result = ir.concat(peaks, *figures.values(), axis=0)
    kinds = tuple(x._value.kind for x in given), (kind_of(result.shape, float32, device, None),)
    return _Plan(operation(Program.between(inputs, [result]), *kinds, False, False), list(figures), times)


def measured(sample: Sample) -> tuple[Figures, list[float]]:
    """Its figures, and the peaks of its input, weight and cotangent."""
    given, site = sample.joined(), sample.site
    key = (
        site.node.primitive,
        *site.node.params.items(),
        site.side,
        site.has_gradients,
        *(x._value.kind for x in given),
    )
    plan = _plans.get(key) or _plans.put(key, _plan(site, given, given[0].device))
    [value] = record(plan.operation, [x._value for x in given], current_modes(), as_it_is=True)
    found = wrap(value).numpy().astype(float64).tolist()
    return plan.times | dict(zip(plan.keys, found[3:])), found[:3]
