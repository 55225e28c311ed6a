"""Polynomials, clamps and exponent fields: the pieces that the formulas share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tabane.ir.elementwise import bitcast, fma, where
from tabane.ir.node import Node
from tabane.ir.types import DType, float32, float64, int32, int64

INTEGER = {float32: int32, float64: int64}
FRACTION_BITS = {float32: 23, float64: 52}
BIAS = {float32: 127, float64: 1023}


def float32_only(formula: Callable[..., Node]) -> Callable[..., Node | None]:
    return lambda *operands: formula(*operands) if operands[0].dtype == float32 else None


def polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    *lower, second, first = coefficients
    total = fma(x, first, second)
    for coefficient in reversed(lower):
        total = fma(total, x, coefficient)
    return total


def at_most(x: Node, limit: float) -> Node:
    """One instruction, unlike `minimum`. NaN passes through."""
    return where(x > limit, limit, x)


def at_least(x: Node, limit: float) -> Node:
    return where(x < limit, limit, x)


def bits(x: Node) -> Node:
    return bitcast(x, dtype=INTEGER[x.dtype])


def bits_of(value: float, dtype: DType) -> int:
    return int(np.asarray(value, dtype).view(INTEGER[dtype]))


def shifter(dtype: DType) -> float:
    """Adding this rounds a small float to an integer, and leaves that integer in the sum's low bits."""
    return 1.5 * (1 << FRACTION_BITS[dtype])


def nearest_integer(x: Node, factor: Node | float) -> tuple[Node, Node]:
    """The integer n nearest to x·factor, as a float, and 2ⁿ where that is a normal number."""
    offset = shifter(x.dtype) + BIAS[x.dtype]
    shifted = fma(x, factor, offset)
    return shifted - offset, bitcast(bits(shifted) << FRACTION_BITS[x.dtype], dtype=x.dtype)


def scale_by_power_of_two(x: Node, n: Node) -> Node:
    """Two factors, because 2ⁿ itself is out of range when the result is subnormal or nearly overflows."""
    both = bits(n + (shifter(x.dtype) + 2 * BIAS[x.dtype]))
    half = both >> 1
    first, second = (bitcast(each << FRACTION_BITS[x.dtype], dtype=x.dtype) for each in (half, both - half))
    return x * first * second
