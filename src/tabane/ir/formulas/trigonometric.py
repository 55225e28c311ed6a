"""The circular functions and their inverses."""

from __future__ import annotations

import math

from tabane.ir.elementwise import bitcast, copysign, equal, fma, not_equal, sqrt, where
from tabane.ir.formulas.arithmetic import bits, float32_only, polynomial, shifter
from tabane.ir.node import Node
from tabane.ir.types import float32

# Three float32 parts of π/2 reduce arguments up to here. All are positive, which keeps the sign of a zero.
REDUCTION_LIMIT = 2.0**20
_HALF_PI_PARTS = tuple(map(float.fromhex, ("0x1.921fb4p+0", "0x1.4442dp-24", "0x1.846988p-48")))

# sin r / r and cos r in r², on |r| ≤ 0.83: π/4, and what rounding 2/π adds to it at the limit.
_SIN = (1, -0.1666665, 0.008331838, -0.00019473341)
_COS = (1, -0.5, 0.041666638, -0.0013886951, 2.4392224e-05)
# (arctan t − t) / t³ in t² on [0, 1], and the same of arcsin on [0, 1/2].
_ARCTAN = (-0.33333153, 0.19993767, -0.14211002, 0.1066577, -0.07551664, 0.0432048, -0.016363245, 0.0029194376)
_ARCSIN = (0.16666752, 0.074953094, 0.04546915, 0.024184778, 0.042158306)


def _reduced(x: Node) -> tuple[Node, Node, Node]:
    """For x = n·π/2 + r: an integer whose low bits are n's, sin r and cos r."""
    shifted = fma(x, 2 / math.pi, shifter(float32))
    n, r = shifted - shifter(float32), x
    for part in _HALF_PI_PARTS:
        r = fma(n, -part, r)
    square = r * r
    return bits(shifted), r * polynomial(square, _SIN), polynomial(square, _COS)


def _is_odd(n: Node) -> Node:
    return not_equal(n & 1, 0)


def _rotated_sine(quadrant: Node, sine: Node, cosine: Node) -> Node:
    return bitcast(bits(where(_is_odd(quadrant), cosine, sine)) ^ ((quadrant & 2) << 30), dtype=float32)


@float32_only
def sin(x: Node) -> Node:
    return _rotated_sine(*_reduced(x))


@float32_only
def cos(x: Node) -> Node:
    quadrant, sine, cosine = _reduced(x)
    return _rotated_sine(quadrant + 1, sine, cosine)


@float32_only
def tan(x: Node) -> Node:
    quadrant, sine, cosine = _reduced(x)
    odd = _is_odd(quadrant)
    return where(odd, -cosine, sine) / where(odd, sine, cosine)


def _angle(tangent: Node, complement: Node) -> Node:
    """The arctangent of a number in [0, 1], or π/2 less it where `complement` holds."""
    square = tangent * tangent
    angle = fma(tangent * square, polynomial(square, _ARCTAN), tangent)
    return where(complement, math.pi / 2 - angle, angle)


@float32_only
def arctan(x: Node) -> Node:
    a = abs(x)
    steep = a > 1
    return copysign(_angle(where(steep, 1 / a, a), steep), x)


@float32_only
def arctan2(y: Node, x: Node) -> Node:
    rise, run = abs(y), abs(x)
    steep = rise > run
    tangent = where(steep, run, rise) / where(steep, rise, run)
    # 0/0 counts as 0, and ∞/∞ as 1.
    tangent = where(equal(rise, run), where(equal(run, 0), run, 1), tangent)
    angle = _angle(tangent, steep)
    return copysign(where(bits(x) < 0, math.pi - angle, angle), y)


def _folded_arcsin(x: Node) -> tuple[Node, Node]:
    """Whether |x| > 1/2, and an angle: half of arccos |x| if so, and arcsin |x| if not."""
    a = abs(x)
    folded = a > 0.5
    square = where(folded, fma(a, -0.5, 0.5), a * a)
    sine = where(folded, sqrt(square), a)
    return folded, fma(sine * square, polynomial(square, _ARCSIN), sine)


@float32_only
def arcsin(x: Node) -> Node:
    folded, angle = _folded_arcsin(x)
    return copysign(where(folded, fma(angle, -2, math.pi / 2), angle), x)


@float32_only
def arccos(x: Node) -> Node:
    folded, angle = _folded_arcsin(x)
    return where(folded, where(x < 0, fma(angle, -2, math.pi), angle + angle), math.pi / 2 - copysign(angle, x))
