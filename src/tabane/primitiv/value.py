"""What Nodes and Tensors share: reading, and the arithmetic operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

import tabane as tb
from tabane.ir.types import Array
from tabane.primitiv import rules
from tabane.primitiv.arguments import REALS, Uncopyable
from tabane.primitiv.device import Device
from tabane.primitiv.layout import shape_of, to_arrays
from tabane.primitiv.rules import Rule
from tabane.primitiv.shape import Shape, dimension

if TYPE_CHECKING:
    from tabane.primitiv.graph import Graph

V = TypeVar("V", bound="Value")


def _operators(name: str, function: Rule) -> tuple[Callable[[V, V | float], V], Callable[[V, float], V]]:
    """An elementwise operator, and its reflection."""

    def paired(a: tb.Tensor, b: tb.Tensor) -> tb.Tensor:
        rules.check_elementwise(name, a, b)
        return function(a, b)

    def swapped(x: tb.Tensor, number: float) -> tb.Tensor:
        return function(number, x)

    def forward(self: V, other: Any) -> V:
        if isinstance(other, REALS):
            return self._apply(name, function, (self,), float(other))
        return self._apply(name, paired, (self, other))

    def reflected(self: V, other: Any) -> V:
        if isinstance(other, REALS):
            return self._apply(name, swapped, (self,), float(other))
        return self._apply(name, paired, (other, self))

    return forward, reflected


class Value(Uncopyable):
    """An engine tensor on a Device."""

    __slots__ = ("_array", "_device")
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to the reflected operators
    _array: tb.Tensor
    _device: Device

    @classmethod
    def _apply(cls, name: str, rule: Rule, operands: Sequence[Any], *settings: Any) -> Self:
        """Checks that the operands belong together, and wraps `rule(*their engine tensors, *settings)`."""
        raise NotImplementedError

    @classmethod
    def _source(cls, name: str, array: tb.Tensor, device: Device, graph: Graph | None = None) -> Self:
        """Wraps the result of an operator that has no operands."""
        raise NotImplementedError

    def valid(self) -> bool:
        raise NotImplementedError

    def _check(self, caller: str) -> None:
        """Raises unless this is valid."""
        raise NotImplementedError

    def _readable(self, caller: str) -> tb.Tensor:
        self._check(caller)
        return self._array

    def shape(self) -> Shape:
        self._check("shape")
        return shape_of(self._array)

    def device(self) -> Device:
        self._check("device")
        return self._device

    def to_float(self) -> float:
        x = self._readable("to_float")
        if x.shape or x.batch_size:
            raise RuntimeError(f"to_float needs exactly one value, got shape {shape_of(x)}; use to_list().")
        return float(x)

    def to_list(self) -> list[float]:
        """The elements in column-major order, one example after another."""
        return _flat(self._readable("to_list"))

    def to_ndarrays(self) -> list[Array]:
        """One array for each example, indexed as this value is."""
        return to_arrays(self._readable("to_ndarrays"))

    def argmax(self, dim: int) -> list[int]:
        """The first position of each maximum along `dim`, in the order of `to_list`."""
        return _flat(rules.argmax(self._readable("argmax"), dimension("argmax", dim)))

    def argmin(self, dim: int) -> list[int]:
        """The first position of each minimum along `dim`, in the order of `to_list`."""
        return _flat(rules.argmin(self._readable("argmin"), dimension("argmin", dim)))

    def __pos__(self) -> Self:
        return self._apply("positive", tb.Tensor.__pos__, (self,))

    def __neg__(self) -> Self:
        return self._apply("negative", tb.negative, (self,))

    def __matmul__(self, other: Self) -> Self:
        return self._apply("matmul", rules.matmul, (self, other))

    __add__, __radd__ = _operators("add", tb.add)
    __sub__, __rsub__ = _operators("subtract", tb.subtract)
    __mul__, __rmul__ = _operators("multiply", tb.multiply)
    __truediv__, __rtruediv__ = _operators("divide", tb.divide)
    __pow__, __rpow__ = _operators("pow", rules.power)


def _flat(x: tb.Tensor) -> list[Any]:
    elements: list[Any] = x.numpy().ravel().tolist()
    return elements


def mixed_devices(name: str) -> str:
    return f"{name} needs its operands on one Device, got two; move one with copy(x, device)."
