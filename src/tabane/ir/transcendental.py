"""Transcendental elementwise primitives, each with the vector formula that kernels compute it by."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tabane.ir.elementwise import Elementwise, elementwise, equal, sqrt, where
from tabane.ir.formulas import arithmetic, exponential, logarithmic, trigonometric
from tabane.ir.formulas.trigonometric import REDUCTION_LIMIT
from tabane.ir.node import Node
from tabane.ir.types import Array


def _vectorized(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return lambda x: np.vectorize(function, otypes=[x.dtype])(x)


def _sigmoid_reference(x: Array) -> Array:
    decay = np.exp(-np.abs(x))
    return np.asarray(np.where(x < 0, decay, 1) / (1 + decay))


def _erf_slope(x: Node) -> Node:
    return 2 / math.sqrt(math.pi) * exp(-(x * x))


def _arcsinh_gradient(g: Node, y: Node, x: Node) -> Node:
    # Far out, x² overflows long before the slope underflows.
    return g / where(abs(x) > 2.0**30, abs(x), sqrt(1 + x * x))


def _power_gradient(g: Node, y: Node, base: Node, exponent: Node) -> tuple[Node, Node]:
    # The guards give 0, not NaN, for d(x⁰)/dx and d(0ˣ)/dx.
    lowered = power(base, where(equal(exponent, 0), 0, exponent - 1))
    return g * exponent * lowered, g * y * log(where(equal(base, 0), 1, base))


# x·2ⁿ, for a float n that holds an integer: at most 252 in magnitude in float32, and 2044 in float64.
scale_by_power_of_two: Elementwise = elementwise(
    "scale_by_power_of_two",
    lambda x, n: np.ldexp(x, np.nan_to_num(n).astype(np.int32)),
    lambda g, y, x, n: (scale_by_power_of_two(g, n), None),
    formula=arithmetic.scale_by_power_of_two,
)

exp: Elementwise = elementwise("exp", np.exp, lambda g, y, x: g * y, formula=exponential.exp, libm="exp")
exp2: Elementwise = elementwise(
    "exp2", np.exp2, lambda g, y, x: g * y * math.log(2), formula=exponential.exp2, libm="exp2"
)
expm1: Elementwise = elementwise("expm1", np.expm1, lambda g, y, x: g * exp(x), formula=exponential.expm1, libm="expm1")
sigmoid: Elementwise = elementwise(
    "sigmoid", _sigmoid_reference, lambda g, y, x: g * (y * (1 - y)), formula=exponential.sigmoid
)
sinh: Elementwise = elementwise("sinh", np.sinh, lambda g, y, x: g * cosh(x), formula=exponential.sinh, libm="sinh")
cosh: Elementwise = elementwise("cosh", np.cosh, lambda g, y, x: g * sinh(x), formula=exponential.cosh, libm="cosh")
tanh: Elementwise = elementwise("tanh", np.tanh, lambda g, y, x: g * (1 - y * y), formula=exponential.tanh, libm="tanh")
erf: Elementwise = elementwise(
    "erf", _vectorized(math.erf), lambda g, y, x: g * _erf_slope(x), formula=exponential.erf, libm="erf"
)
erfc: Elementwise = elementwise(
    "erfc", _vectorized(math.erfc), lambda g, y, x: -g * _erf_slope(x), formula=exponential.erfc, libm="erfc"
)

log: Elementwise = elementwise("log", np.log, lambda g, y, x: g / x, formula=logarithmic.log, libm="log")
log2: Elementwise = elementwise(
    "log2", np.log2, lambda g, y, x: g * math.log2(math.e) / x, formula=logarithmic.log2, libm="log2"
)
log10: Elementwise = elementwise(
    "log10", np.log10, lambda g, y, x: g * math.log10(math.e) / x, formula=logarithmic.log10, libm="log10"
)
log1p: Elementwise = elementwise(
    "log1p", np.log1p, lambda g, y, x: g / (1 + x), formula=logarithmic.log1p, libm="log1p"
)
arcsinh: Elementwise = elementwise("arcsinh", np.arcsinh, _arcsinh_gradient, formula=logarithmic.arcsinh, libm="asinh")
arccosh: Elementwise = elementwise(
    "arccosh", np.arccosh, lambda g, y, x: g / (sqrt(x - 1) * sqrt(x + 1)), formula=logarithmic.arccosh, libm="acosh"
)
arctanh: Elementwise = elementwise(
    "arctanh", np.arctanh, lambda g, y, x: g / ((1 - x) * (1 + x)), formula=logarithmic.arctanh, libm="atanh"
)
power: Elementwise = elementwise("power", np.power, _power_gradient, formula=logarithmic.power, libm="pow")

sin: Elementwise = elementwise(
    "sin", np.sin, lambda g, y, x: g * cos(x), formula=trigonometric.sin, formula_limit=REDUCTION_LIMIT, libm="sin"
)
cos: Elementwise = elementwise(
    "cos", np.cos, lambda g, y, x: -g * sin(x), formula=trigonometric.cos, formula_limit=REDUCTION_LIMIT, libm="cos"
)
tan: Elementwise = elementwise(
    "tan", np.tan, lambda g, y, x: g * (1 + y * y), formula=trigonometric.tan, formula_limit=REDUCTION_LIMIT, libm="tan"
)
arcsin: Elementwise = elementwise(
    "arcsin", np.arcsin, lambda g, y, x: g / sqrt((1 - x) * (1 + x)), formula=trigonometric.arcsin, libm="asin"
)
arccos: Elementwise = elementwise(
    "arccos", np.arccos, lambda g, y, x: -g / sqrt((1 - x) * (1 + x)), formula=trigonometric.arccos, libm="acos"
)
arctan: Elementwise = elementwise(
    "arctan", np.arctan, lambda g, y, x: g / (1 + x * x), formula=trigonometric.arctan, libm="atan"
)
arctan2: Elementwise = elementwise(
    "arctan2",
    np.arctan2,
    lambda g, y, a, b: (g * b / (a * a + b * b), -g * a / (a * a + b * b)),
    formula=trigonometric.arctan2,
    libm="atan2",
)
