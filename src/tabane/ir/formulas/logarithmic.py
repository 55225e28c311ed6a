"""Logarithms, the inverse hyperbolic functions, and powers."""

from __future__ import annotations

import math

from tabane.ir.elementwise import bitcast, copysign, equal, fma, not_equal, rint, sqrt, where
from tabane.ir.formulas.arithmetic import (
    BIAS,
    FRACTION_BITS,
    at_least,
    at_most,
    bits,
    bits_of,
    float32_only,
    nearest_integer,
    polynomial,
)
from tabane.ir.formulas.exponential import LN2
from tabane.ir.node import Node
from tabane.ir.sources import full_like, literal
from tabane.ir.types import DType, float32, float64, int32

# log₁₀ 2 as a float32 and the rest.
_LOG10_2_PARTS = (0.3010300099849701, math.log10(2) - 0.3010300099849701)
# Beyond this, 1 vanishes beside x, while x² is still finite.
_HUGE = 2.0**30

# fmt: off
# (log(1 + f) − f) / f² for 1 + f in [√½, √2].
_LOG = (-0.49999985, 0.33333874, -0.25002137, 0.19965406, -0.1656545, 0.14880636, -0.14321274, 0.08844822)
# (log(1 + f) − 2s) / s³ in s², where s = f / (2 + f), on the same interval.
_LOG_FLOAT64 = (
    0.6666666666666734, 0.39999999999416674, 0.2857142874202921, 0.2222219860342788, 0.18183563030354435,
    0.153140776578055, 0.14795732043619828,
)
# log₂(1 + f) / s likewise, to 37 bits, and 2ʳ on |r| ≤ 1/2, to 34.
_POWER_LOG2 = (2.885390081790098, 0.9617966733251693, 0.5770835883851576, 0.4116724999415819, 0.34073439212692497)
_POWER_EXP2 = (
    1, 0.6931471807045455, 0.2402265106651466, 0.05550410365953123, 0.009618038137292204, 0.00133339350952922,
    0.00015466754911586347, 1.51961457641083e-05,
)
# fmt: on


def _unpacked(pattern: Node, dtype: DType) -> tuple[Node, Node]:
    """n and f such that the float with these bits is 2ⁿ(1 + f), with 1 + f in [√½, √2)."""
    width, start = FRACTION_BITS[dtype], bits_of(math.sqrt(0.5), dtype)
    offset = pattern - start
    fraction = bitcast((offset & ((1 << width) - 1)) + start, dtype=dtype)
    # Through int32, because AVX2 cannot convert int64.
    return (offset >> width).astype(int32).astype(dtype), fraction - 1


def _reduced(x: Node) -> tuple[Node, Node]:
    """`_unpacked` for any positive number. A subnormal one is given a negative exponent field."""
    width = FRACTION_BITS[x.dtype]
    normalized = bits(x * 2.0**width) - (width << width)
    return _unpacked(where(x < 2.0 ** (1 - BIAS[x.dtype]), normalized, bits(x)), x.dtype)


def _small_log1p(f: Node) -> Node:
    if f.dtype == float32:
        return fma(f * f, polynomial(f, _LOG), f)
    s = f / (2 + f)
    square = s * s
    return fma(s, fma(square, polynomial(square, _LOG_FLOAT64), -f), f)


def _with_special_cases(x: Node, logarithm: Node) -> Node:
    return where(x < 0, math.nan, where(equal(x, 0), -math.inf, where(x < math.inf, logarithm, x)))


def log(x: Node) -> Node:
    n, f = _reduced(x)
    return _with_special_cases(x, fma(n, LN2, _small_log1p(f)))


@float32_only
def log2(x: Node) -> Node:
    n, f = _reduced(x)
    return _with_special_cases(x, fma(f, 1 / LN2, f * f * polynomial(f, [c / LN2 for c in _LOG])) + n)


@float32_only
def log10(x: Node) -> Node:
    n, f = _reduced(x)
    high, low = _LOG10_2_PARTS
    return _with_special_cases(x, fma(n, high, fma(_small_log1p(f), math.log10(math.e), n * low)))


def _unsigned_log1p(x: Node) -> Node:
    """log1p, but for the sign of a zero."""
    total = 1 + x
    n, f = _unpacked(bits(total), x.dtype)
    # Puts back what rounding the sum lost.
    _, inverse = nearest_integer(at_most(n, BIAS[x.dtype] - 1), -1)
    f = fma(x - (total - 1), inverse, f)
    return _with_special_cases(total, fma(n, LN2, _small_log1p(f)))


def log1p(x: Node) -> Node:
    return copysign(_unsigned_log1p(x), x)


def _inverse_hyperbolic(a: Node, excess: Node) -> Node:
    """log(1 + excess), or log 2a where `excess` may have overflowed."""
    huge = a > _HUGE
    logarithm = _unsigned_log1p(where(huge, a, excess))
    return where(huge, logarithm + LN2, logarithm)


@float32_only
def arcsinh(x: Node) -> Node:
    a = abs(x)
    return copysign(_inverse_hyperbolic(a, fma(a, a / (1 + sqrt(fma(a, a, 1))), a)), x)


@float32_only
def arccosh(x: Node) -> Node:
    d = x - 1
    return where(x < 1, math.nan, _inverse_hyperbolic(x, d + sqrt(fma(d, d, d + d))))


@float32_only
def arctanh(x: Node) -> Node:
    a = abs(x)
    return copysign(0.5 * _unsigned_log1p((a + a) / (1 - a)), x)


def _power_of_magnitude(a: Node, exponent: Node) -> Node:
    """2^(exponent·log₂ a) in float64, so closely that a result which float32 can hold comes out exact."""
    n, f = _reduced(a)
    n, f = _with_special_cases(a, n).astype(float64), f.astype(float64)
    s = f / (2 + f)
    product = exponent.astype(float64) * fma(s, polynomial(s * s, _POWER_LOG2), n)
    product = at_most(at_least(product, -200), 200)
    n, scale = nearest_integer(product, 1)
    return (scale * polynomial(product - n, _POWER_EXP2)).astype(float32)


def power(base: Node, exponent: Node) -> Node | None:
    if (fixed := literal(exponent)) in (1, 2, 3):
        return math.prod([base] * int(fixed), start=full_like(base, 1))
    if base.dtype != float32:
        return None
    a, half = abs(base), 0.5 * exponent
    magnitude = where(equal(exponent, 0) | equal(a, 1), 1, _power_of_magnitude(a, exponent))
    fractional = not_equal(rint(exponent), exponent)
    signed = where(~fractional & not_equal(rint(half), half), copysign(magnitude, base), magnitude)
    return where(fractional & (base < 0) & (a < math.inf), math.nan, signed)
