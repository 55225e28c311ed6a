"""Products in 8-bit floats with delayed scaling: each operand is scaled by its peaks in earlier steps, so that no pass
over it has to come first. Activations and weights take E4M3, and gradients E5M2, which has the wider range.

Both fit bfloat16, so any device computes these products. One with FP8 units finds the roundings as the operands.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tabane import ir
from tabane.adaptive.sites import Extension, Site, Width, Widths, operand_gradient
from tabane.ir import Node, Program
from tabane.ir.rounding import LARGEST_FLOAT8, LEAST_PEAK, ROUND_TO_FLOAT8, at_precision, float8_e4m3, float8_e5m2
from tabane.ir.types import Array, Type, bfloat16, float32
from tabane.transforms.custom import custom_gradient

FLOAT8 = float8_e4m3  # as a width, it stands for both formats
HISTORY = 64  # steps
_FORMATS = (float8_e4m3, float8_e4m3, float8_e5m2)  # of the input, the weight and the result's cotangent
_HEADROOM = 2  # a peak may grow so much in one step before it is clipped


def peak_of(x: Node) -> Node:
    return ir.reduce_max(abs(x), axes=tuple(range(x.ndim))).reshape(1)


def pushed(history: Array, peaks: Sequence[float]) -> Array:
    """A history (steps, 3) after one more step. A peak that is not finite would spoil every scale while it stayed."""
    return np.vstack([np.nan_to_num(np.asarray(peaks, np.float32), posinf=0), history[: HISTORY - 1]])


def product_in(width: Width, role: int, site: Site, x: Node, w: Node, g: Node, peaks: Node, *rest: Node) -> Node:
    """One of a layer's three products, in the order of `Widths`. Only FP8 reads `peaks`, those of x, w and g."""
    assert site.node.primitive
    values, scales = [x, w, g], []
    for i in ((0, 1), (1, 2), (0, 2))[role] if width == FLOAT8 else ():
        peak = ir.maximum(ir.slice(peaks, axis=0, start=i, count=1, step=1).reshape(), LEAST_PEAK)
        scales.append(peak * (_HEADROOM / LARGEST_FLOAT8[_FORMATS[i]]))
        values[i] = ROUND_TO_FLOAT8[_FORMATS[i]](values[i] / scales[-1])
    params = at_precision(site.node.params, bfloat16 if scales else width)
    found = site.node.primitive(*site.in_roles([*values[:2], *rest]), **params)
    if role:
        found = operand_gradient(found, site.side if role == 2 else 1 - site.side, values[2])
    return found * scales[0] * scales[1] if scales else found


def with_delayed_scaling(site: Site, widths: Widths, operands: Sequence[Node], extension: Extension) -> Node:
    """Adds the operand `peaks` and a result, the new peaks of x and w. With a gradient, it also adds an operand whose
    cotangent is the new peak of g."""
    x, w, *rest = site.in_roles(operands)
    peaks = extension.operand(Type((3,), float32))
    extension.result(ir.concat(peak_of(x), peak_of(w), axis=0))
    y = ir.stop_gradient(product_in(widths.forward, 0, site, x, w, x, peaks, *rest))
    if not any(site.has_gradients):
        return y

    def backward(g: Node, x: Node, w: Node, *others: Node) -> list[Node]:
        return [*(product_in(widths[role], role, site, x, w, g, *others) for role in (1, 2)), peak_of(g)]

    residuals, sink = (x, w, peaks, *rest), extension.operand(Type((1,), float32), tracked=True)
    program = Program.trace(backward, [each.type for each in (y, *residuals)])
    return custom_gradient(y, x, w, sink, *residuals, count=1, backward=program).results[0]
