"""The exponential, and the functions that are built on its range reduction."""

from __future__ import annotations

import math

from tabane import ir
from tabane.ir.elementwise import copysign, fma, rint, where
from tabane.ir.formulas.arithmetic import BIAS, at_least, at_most, float32_only, nearest_integer, polynomial
from tabane.ir.node import Node
from tabane.ir.types import float32, float64

LN2 = math.log(2)

# ln 2 as a sum whose first term is short enough that its product with any exponent is exact.
_LN2_PARTS = {
    float32: (0.693145751953125, 1.4286068203094173e-06),
    float64: (0.6931471805592082, 7.371002565167799e-13),
}

# eˣ rounds to 0 below the first and overflows above the second.
_UNDERFLOW = {float32: -150, float64: -1000}
_OVERFLOW = {float32: 90, float64: 710}
# e⁻ˣ vanishes beside 1.
_SATURATION = {float32: 20, float64: 40}

# fmt: off
# eʳ on |r| ≤ ln 2 / 2.
_EXP = {
    float32: (1, 0.99999946, 0.49999145, 0.16668174, 0.041898534, 0.008262636),
    float64: (
        1, 1, 0.5000000000000011, 0.1666666666666646, 0.041666666666528504, 0.00833333333347267,
        0.0013888888943815435, 0.000198412695423934, 2.4801493028356295e-05, 2.7557560990568978e-06,
        2.763025159379459e-07, 2.5006649543852708e-08,
    ),
}
# (eʳ − 1 − r) / r² on |r| ≤ ln 2 / 2.
_EXPM1 = {
    float32: (0.49999997, 0.16666546, 0.041667435, 0.008366261, 0.001387066),
    float64: (
        0.5, 0.16666666666666677, 0.04166666666666668, 0.008333333333321763, 0.0013888888888895089,
        0.00019841269885438994, 2.4801587279630774e-05, 2.7557245061606312e-06, 2.7557326841711605e-07,
        2.510871411045485e-08, 2.0895233513751248e-09,
    ),
}
# r·coth r in r², on |r| ≤ ln 2 / 4.
_COTH = {
    float32: (1, 0.3333325, -0.02213368),
    float64: (
        1, 0.33333333333333204, -0.022222222221610716, 0.0021164020226585502, -0.000211633938893559,
        2.1187112242387035e-05,
    ),
}
# 2ʳ, and (2ʳ − 1) / r, on |r| ≤ 1/2.
_EXP2 = (1, 0.6931468, 0.24022238, 0.05550896, 0.009671721, 0.0013224551)
_EXP2M1 = (0.6931472, 0.24022649, 0.055503678, 0.009618306, 0.0013387221, 0.00015384452)
# (sinh r − r) / r³ and cosh r in r², on |r| ≤ ln 2 / 2.
_SINH = (0.16666543, 0.00836654)
_COSH = (1, 0.5, 0.04166646, 0.0013935452)
# log₂(erfc a) / a on [0, 4], weighted by its effect on erf.
_ERF = (-1.627907, -0.91844463, -0.14832108, 0.027850445, -0.0002643243, -0.0018269223, 0.0005562521, -5.9521313e-05)
# exp(−a²) / erfc a − 2a as a ratio on [0, 10.1], linearised and reweighted until the denominator settled.
_ERFC_NUMERATOR = (1, 0.36485946, -0.0750297, -0.1375754, -0.05189091, -0.007409018)
_ERFC_DENOMINATOR = (1, 1.2364799, 0.7294797, 0.22816397, 0.03255737)
# fmt: on


def _reduced(x: Node) -> tuple[Node, Node]:
    """n and r such that x = n·ln 2 + r."""
    high, low = _LN2_PARTS[x.dtype]
    n, _ = nearest_integer(x, 1 / LN2)
    return n, fma(n, -low, fma(n, -high, x))


def _small_expm1(r: Node) -> Node:
    return fma(r * r, polynomial(r, _EXPM1[r.dtype]), r)


def _capped_exp(x: Node, cap: float) -> Node:
    n, r = _reduced(at_most(at_least(x, _UNDERFLOW[x.dtype]), cap))
    return ir.scale_by_power_of_two(polynomial(r, _EXP[x.dtype]), n)


def exp(x: Node) -> Node:
    return _capped_exp(x, _OVERFLOW[x.dtype])


def sigmoid(x: Node) -> Node:
    # 1 / (1 + e⁻ˣ) would lose the subnormal end of the lower tail to overflow.
    growth = _capped_exp(x, _SATURATION[x.dtype])
    return growth / (1 + growth)


@float32_only
def exp2(x: Node) -> Node:
    x = at_most(at_least(x, -200), 129)
    n = rint(x)
    return ir.scale_by_power_of_two(polynomial(x - n, _EXP2), n)


def expm1(x: Node) -> Node:
    # 2ⁿ·(eʳ − 1 + 1 − 2⁻ⁿ), which overflows only when the result does.
    n, r = _reduced(at_most(at_least(x, -_SATURATION[x.dtype]), _OVERFLOW[x.dtype]))
    _, inverse = nearest_integer(at_most(n, BIAS[x.dtype] - 1), -1)
    return copysign(ir.scale_by_power_of_two(_small_expm1(r) + (1 - inverse), n), x)


def tanh(x: Node) -> Node:
    # With |x| = n·ln 2 / 2 + r and c = r·coth r, exp(2|x|) is 2ⁿ(c + r) / (c − r), so one division serves both it
    # and tanh. One part of ln 2 is enough: tanh flattens faster than the error in r grows.
    a = at_most(abs(x), _SATURATION[x.dtype] / 2)
    n, scale = nearest_integer(a, 2 / LN2)
    r = fma(n, -LN2 / 2, a)
    c = polynomial(r * r, _COTH[x.dtype])
    half, total = fma(scale, 0.5, -0.5), c + r
    return copysign(fma(half, total, r) / fma(half, total, c), x)


def _hyperbolic(x: Node, sign: int) -> Node:
    """(exp |x| + sign·exp −|x|) / 2, from the even and odd parts of eʳ, which needs no division."""
    n, r = _reduced(at_most(abs(x), _OVERFLOW[float32]))
    square = r * r
    even, odd = polynomial(square, _COSH), fma(r * square, polynomial(square, _SINH), r)
    _, ratio = nearest_integer(at_most(n, 30), -2)
    return ir.scale_by_power_of_two(fma(fma(ratio, sign, 1), even, fma(ratio, -sign, 1) * odd), n - 1)


@float32_only
def sinh(x: Node) -> Node:
    return copysign(_hyperbolic(x, -1), x)


@float32_only
def cosh(x: Node) -> Node:
    return _hyperbolic(x, 1)


@float32_only
def erf(x: Node) -> Node:
    # |2^log₂(erfc a) − 1|, taken as expm1 is, so that one polynomial serves from 0 to saturation.
    a = at_most(abs(x), 4)
    slope = polynomial(a, _ERF)
    n, scale = nearest_integer(a, slope)
    r = fma(a, slope, -n)
    return copysign(fma(scale * r, polynomial(r, _EXP2M1), scale - 1), x)


@float32_only
def erfc(x: Node) -> Node:
    a = at_most(abs(x), 10.1)
    # The square enters r unrounded: half an ULP of it would be up to 64 in the result.
    high, low = _LN2_PARTS[float32]
    n, _ = nearest_integer(a * a, -1 / LN2)
    r = fma(n, -low, fma(-a, a, n * -high))
    # Adding 2a outside the ratio keeps most of the polynomials' rounding out of the result.
    above, below = polynomial(a, _ERFC_NUMERATOR), polynomial(a, _ERFC_DENOMINATOR)
    tail = ir.scale_by_power_of_two(fma(_small_expm1(r), below, below) / fma(a + a, below, above), n)
    return where(x < 0, 2 - tail, tail)
