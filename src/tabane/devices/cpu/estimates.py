"""How long a product takes in each width, from its shapes alone. The unit is one multiply-add of float32 vectors.

The constants are fitted to a Zen 5; `benchmarks/widths.py` prints the estimates beside measured times.
"""

from __future__ import annotations

import math

from tabane import ir
from tabane.compiler import convolution
from tabane.devices.cpu.launches import ceil_divide
from tabane.devices.cpu.target import Target
from tabane.ir import Node
from tabane.ir.types import DType, bfloat16, float32, int8
from tabane.ir.windows import steps_of, taps_of

_ARITHMETIC = {None: 1.0, bfloat16: 0.55, int8: 0.27}
_FOR_EACH_ELEMENT = {None: 0.2, bfloat16: 0.4, int8: 1.6}  # of an operand: packing, rounding and finding scales
_WINOGRAD = (1.2, 1.7)  # beyond the compiler's price for it: forward, and for the weights
_FIXED = {None: 20_000, bfloat16: 20_000, int8: 170_000}  # its launch, and those that quantise


def product_time(node: Node, width: DType | None, target: Target) -> float:
    has_width = {None: True, bfloat16: target.multiplies_pairs, int8: target.multiplies_quads}
    if not has_width.get(width):
        return math.inf
    a, b = node.operands[:2]
    if "windows" in node.params:
        time = _convolution_time(node, width)
    else:
        arithmetic = a.size * ceil_divide(b.shape[-1], target.lanes(float32)) * _ARITHMETIC[width]
        time = arithmetic + (a.size + b.size) * _FOR_EACH_ELEMENT[width] + node.size / 4
    return time + _FIXED[width]


def _convolution_time(node: Node, width: DType | None) -> float:
    (a, b), windows = node.operands, node.params["windows"]
    *lead, examples = a.shape[: -len(windows) - 1]
    groups, inputs = math.prod(lead), a.shape[-1]
    outputs = node.shape[-1] if node.primitive is ir.convolution_transpose else b.shape[-1]
    costs = convolution.costs(groups, examples, inputs, outputs, windows, width)
    if width != int8:
        chosen = node.params["algorithm"] if node.params["algorithm"] in costs else min(costs, key=costs.__getitem__)
        return (
            groups
            * costs[chosen]
            * (_WINOGRAD[node.primitive is ir.convolution_weights] if chosen == "winograd" else 1)
        )
    if not convolution.suits_words(node):
        return math.inf
    packed = examples if node.primitive is ir.convolution_weights else inputs
    padded = inputs * ceil_divide(packed, 4) * 4 / packed
    patches = groups * examples * math.prod(steps_of(windows)) * math.prod(taps_of(windows))
    arithmetic = patches * (padded * ceil_divide(outputs, convolution.LANES) / 4 + padded / 8 + 3)
    return arithmetic + 1.2 * (a.size + b.size) + 0.5 * node.size
