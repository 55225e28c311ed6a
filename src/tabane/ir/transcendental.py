"""Transcendental elementwise primitives, each with the vector formula that kernels compute it by."""

from __future__ import annotations

import math

import numpy as np

from tabane.ir.elementwise import Elementwise, elementwise, equal, sqrt, where
from tabane.ir.node import Node

exp: Elementwise = elementwise("exp", np.exp, lambda g, y, x: g * y, libm="exp")
expm1: Elementwise = elementwise("expm1", np.expm1, lambda g, y, x: g * exp(x), libm="expm1")
log: Elementwise = elementwise("log", np.log, lambda g, y, x: g / x, libm="log")
log1p: Elementwise = elementwise("log1p", np.log1p, lambda g, y, x: g / (1 + x), libm="log1p")
tanh: Elementwise = elementwise("tanh", np.tanh, lambda g, y, x: g * (1 - y * y), libm="tanh")
sigmoid: Elementwise = elementwise(
    "sigmoid",
    lambda x: np.exp(-np.logaddexp(x.dtype.type(0), -x)),
    lambda g, y, x: g * (y * (1 - y)),
    formula=lambda x: 1 / (1 + exp(-x)),
)
erf: Elementwise = elementwise(
    "erf",
    lambda x: np.vectorize(math.erf, otypes=[x.dtype])(x),
    lambda g, y, x: g * (2 / math.sqrt(math.pi)) * exp(-(x * x)),
    libm="erf",
)
sin: Elementwise = elementwise("sin", np.sin, lambda g, y, x: g * cos(x), libm="sin")
cos: Elementwise = elementwise("cos", np.cos, lambda g, y, x: -g * sin(x), libm="cos")
tan: Elementwise = elementwise("tan", np.tan, lambda g, y, x: g * (1 + y * y), libm="tan")
sinh: Elementwise = elementwise("sinh", np.sinh, lambda g, y, x: g * cosh(x), libm="sinh")
cosh: Elementwise = elementwise("cosh", np.cosh, lambda g, y, x: g * sinh(x), libm="cosh")
arcsin: Elementwise = elementwise("arcsin", np.arcsin, lambda g, y, x: g / sqrt((1 - x) * (1 + x)), libm="asin")
arccos: Elementwise = elementwise("arccos", np.arccos, lambda g, y, x: -g / sqrt((1 - x) * (1 + x)), libm="acos")
arctan: Elementwise = elementwise("arctan", np.arctan, lambda g, y, x: g / (1 + x * x), libm="atan")
arctan2: Elementwise = elementwise(
    "arctan2", np.arctan2, lambda g, y, a, b: (g * b / (a * a + b * b), -g * a / (a * a + b * b)), libm="atan2"
)


def _power_gradient(g: Node, y: Node, base: Node, exponent: Node) -> tuple[Node, Node]:
    # The guards give 0, not NaN, for d(x⁰)/dx and d(0ˣ)/dx.
    lowered = power(base, where(equal(exponent, 0), 0, exponent - 1))
    return g * exponent * lowered, g * y * log(where(equal(base, 0), 1, base))


power: Elementwise = elementwise("power", np.power, _power_gradient, libm="pow")
