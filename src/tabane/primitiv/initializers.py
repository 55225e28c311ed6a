"""Initializers, which fill a Tensor from its device's random stream."""

from __future__ import annotations

import math
from typing import ClassVar

from tabane.primitiv import rules
from tabane.primitiv.arguments import Uncopyable, instance, real
from tabane.primitiv.layout import stored
from tabane.primitiv.rules import Rule
from tabane.primitiv.tensor import Tensor

__all__ = [
    "Constant",
    "Identity",
    "Normal",
    "Uniform",
    "XavierNormal",
    "XavierNormalConv2D",
    "XavierUniform",
    "XavierUniformConv2D",
]


class Initializer(Uncopyable):
    def apply(self, x: Tensor) -> None:
        """Overwrites `x`."""
        raise NotImplementedError(f"{type(self).__name__} must define apply(x).")


def _fill(x: Tensor, rule: Rule, *numbers: float) -> None:
    device = instance("apply", x, Tensor).device()
    try:
        x._array = device._draw(rule, *numbers, stored(x.shape()), device._engine)
    except ValueError as error:
        raise rules.refusal("apply", error, []) from None


class Constant(Initializer):
    def __init__(self, k: float) -> None:
        self._k = real("Constant", k)

    def apply(self, x: Tensor) -> None:
        _fill(x, rules.constant, self._k)


class Uniform(Initializer):
    """Uniform on (lower, upper]."""

    def __init__(self, lower: float, upper: float) -> None:
        self._bounds = real("Uniform", lower), real("Uniform", upper)

    def apply(self, x: Tensor) -> None:
        _fill(x, rules.uniform, *self._bounds)


class Normal(Initializer):
    def __init__(self, mean: float, sd: float) -> None:
        self._moments = real("Normal", mean), real("Normal", sd)

    def apply(self, x: Tensor) -> None:
        _fill(x, rules.normal, *self._moments)


class Identity(Initializer):
    def apply(self, x: Tensor) -> None:
        shape = instance("apply", x, Tensor).shape()
        if not shape.is_matrix() or shape[0] != shape[1] or shape.has_batch():
            raise RuntimeError(f"Identity needs one square matrix, got {shape}.")
        _fill(x, rules.identity)


class _Xavier(Initializer):
    """Variance scale² · 2 / (fan-in + fan-out) (Glorot and Bengio, 2010)."""

    _depth: ClassVar[int] = 2  # the last two dimensions are the channels, and any before them a window

    def __init__(self, scale: float = 1.0) -> None:
        self._scale = real(type(self).__name__, scale)

    def _deviation(self, x: Tensor) -> float:
        shape, depth = instance("apply", x, Tensor).shape(), self._depth
        if shape.depth() > depth:
            raise RuntimeError(f"{type(self).__name__} needs at most {depth} dimensions, got {shape}.")
        return self._scale * math.sqrt(2 / (shape.lower_volume(depth - 2) * (shape[depth - 2] + shape[depth - 1])))


class XavierUniform(_Xavier):
    """For a matrix."""

    def apply(self, x: Tensor) -> None:
        bound = math.sqrt(3) * self._deviation(x)
        _fill(x, rules.uniform, -bound, bound)


class XavierNormal(_Xavier):
    """For a matrix."""

    def apply(self, x: Tensor) -> None:
        _fill(x, rules.normal, 0.0, self._deviation(x))


class XavierUniformConv2D(XavierUniform):
    """For a kernel [height, width, inputs, outputs]."""

    _depth = 4


class XavierNormalConv2D(XavierNormal):
    """For a kernel [height, width, inputs, outputs]."""

    _depth = 4
