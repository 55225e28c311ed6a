"""Products in 8-bit integers, as ordinary products of *words*: 32-bit elements that each hold four of a sum's terms.

The four come from the four quarters of the summed axis. So making words is elementwise work on slices, which fuses like
any other, and patches, packing and blocking are those of a float32 product a quarter as deep.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from tabane import ir
from tabane.compiler.convolution import suits_words
from tabane.ir import Node
from tabane.ir.convolutions import summed_axes
from tabane.ir.lengths import is_fixed
from tabane.ir.rounding import LARGEST_BYTE, LEAST_PEAK, at_precision
from tabane.ir.types import bfloat16, float32, int32
from tabane.ir.windows import framed

TAKES_MADE_WEIGHTS = (ir.matmul, ir.convolution)
_ROUNDER = 1.5 * 2**23  # added to a small float32, it leaves the nearest integer in the lowest bits


class Quantised(NamedTuple):
    words: Node
    scales: Node


def _packed_axis(primitive: ir.Primitive, rank: int, operand: int) -> int:
    """The examples for a convolution's weights, and otherwise the inputs."""
    return summed_axes(primitive, rank, operand)[0 if primitive is ir.convolution_weights else -1]


def quantised(x: Node, primitive: ir.Primitive, rank: int, operand: int) -> Quantised:
    """One operand of `matmul`, whose rank is 0, or of a convolution along `rank` axes."""
    axis = x.ndim + _packed_axis(primitive, rank, operand)
    together = tuple(x.ndim + each for each in summed_axes(primitive, rank, operand))
    sizes = ir.bitcast(x, dtype=int32) & 0x7FFFFFFF  # as integers they have the same order, with NaN last
    if primitive is ir.convolution_transpose and operand:  # the taps lie innermost, and are too few to fill a vector
        sizes = ir.reduce_max(sizes, axes=(axis,))
    peak = ir.maximum(ir.bitcast(ir.reduce_max(sizes, axes=together), dtype=float32), LEAST_PEAK)
    quarter = -(-x.shape[axis] // 4)
    x, factor = framed(x, axis, 0, 4 * quarter), LARGEST_BYTE / peak
    parts = (ir.slice(x, axis=axis, start=i * quarter, count=quarter, step=1) for i in range(4))
    lowest = (ir.bitcast(part * factor + _ROUNDER, dtype=int32) for part in parts)
    placed = [(bits if i == 3 else bits & 0xFF) << 8 * i for i, bits in enumerate(lowest)]
    return Quantised(ir.bitcast(functools.reduce(ir.bitwise_or, placed), dtype=float32), peak * (1 / LARGEST_BYTE))


class Quantiser:
    """Rewrites the products of one Program."""

    def __init__(self) -> None:
        self._made_earlier: dict[Node, Quantised] = {}

    def note(self, w: Node, words: Node, scales: Node) -> Node:
        self._made_earlier[w] = Quantised(words, scales)
        return w

    def product(self, node: Node, run: Callable[..., Node], a: Node, b: Node) -> Node:
        """An int8 product on new operands, through `run`, which takes those and its parameters."""
        primitive, params, rank = node.primitive, node.params, len(node.params.get("windows", ()))
        assert primitive
        has_quarters = is_fixed(a.shape[_packed_axis(primitive, rank, 0)])
        if not has_quarters or (rank and not suits_words(node)):
            return run(a, b, **at_precision(params, bfloat16))
        left = quantised(a, primitive, rank, 0)
        right = self._made_earlier.get(b) if primitive in TAKES_MADE_WEIGHTS else None
        right = right or quantised(b, primitive, rank, 1)
        sums = run(left.words, right.words, **at_precision(params, None), in_words=True)
        by_row = left.scales.mT if primitive is ir.convolution_weights else left.scales
        # As matrices, whatever reads the result needs no more axes than it did.
        lead = sums.shape[: -rank - 2]
        matrices = (*lead, math.prod(sums.shape[len(lead) : -1]), sums.shape[-1])
        by_row = ir.broadcast(by_row, shape=(*sums.shape[:-1], 1)).reshape(*matrices[:-1], 1)
        by_column = right.scales.reshape(*lead, 1, sums.shape[-1])
        return (sums.reshape(*matrices) * by_row * by_column).reshape(*sums.shape)
