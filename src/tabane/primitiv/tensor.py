"""Tensors: values outside any graph, which can be changed in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import tabane as tb
from tabane.primitiv import rules
from tabane.primitiv.arguments import instance, real
from tabane.primitiv.device import Device
from tabane.primitiv.layout import from_flat, shape_of, stored
from tabane.primitiv.rules import Rule
from tabane.primitiv.shape import ShapeLike
from tabane.primitiv.value import Value, mixed_devices

if TYPE_CHECKING:
    from tabane.primitiv.graph import Graph


class Tensor(Value):
    """Points to an immutable engine tensor, so a copy is free, and changing one leaves the other as it was."""

    __slots__ = ()

    def __init__(self, src: Tensor | None = None) -> None:
        if src is not None and instance("Tensor", src, Tensor).valid():
            self._array, self._device = src._array, src._device

    @classmethod
    def _apply(cls, name: str, rule: Rule, operands: Sequence[Any], *settings: Any) -> Tensor:
        arrays = [instance(name, x, Tensor)._readable(name) for x in operands]
        device = operands[0]._device
        if any(x._device is not device for x in operands):
            raise RuntimeError(mixed_devices(name))
        try:
            return Tensor._source(name, rule(*arrays, *settings), device)
        except ValueError as error:
            raise rules.refusal(name, error, arrays) from None

    @classmethod
    def _source(cls, name: str, array: tb.Tensor, device: Device, graph: Graph | None = None) -> Tensor:
        if graph is not None:
            raise TypeError(f"tensor_functions.{name} takes no graph; use functions.{name} for a Node.")
        tensor = Tensor()
        tensor._array, tensor._device = array, device
        return tensor

    def valid(self) -> bool:
        return hasattr(self, "_device")

    def _check(self, caller: str) -> None:
        if not self.valid():
            raise RuntimeError(f"{caller} got an empty Tensor(); get one with values from tensor_functions.")

    def reset(self, k: float) -> None:
        """Sets every element to `k`."""
        self._array = rules.constant(real("reset", k), stored(self.shape()), self._device._engine)

    def reset_by_vector(self, values: Sequence[float]) -> None:
        """Sets the elements, given in the order of `to_list`."""
        self._array = from_flat("reset_by_vector", self.shape(), values, self._device._engine)

    def reshape(self, new_shape: ShapeLike) -> Tensor:
        return self._apply("reshape", rules.reshape, (self,), stored(new_shape))

    def flatten(self) -> Tensor:
        return self._apply("flatten", rules.flatten, (self,))

    def __imul__(self, k: float) -> Self:  # type: ignore[misc, override]
        self._array = self._readable("*=") * real("*=", k)
        return self

    def __iadd__(self, other: Tensor) -> Self:  # type: ignore[misc, override]
        self._array = self._apply("+=", _accumulated, (self, other), "+=", tb.add)._array
        return self

    def __isub__(self, other: Tensor) -> Self:  # type: ignore[misc, override]
        self._array = self._apply("-=", _accumulated, (self, other), "-=", tb.subtract)._array
        return self


def _accumulated(x: tb.Tensor, term: tb.Tensor, name: str, combine: Rule) -> tb.Tensor:
    """The shape stays as it is, so a single example collects the whole of a batch."""
    if x.shape != term.shape:
        raise RuntimeError(f"{name} needs equal dimensions, got {shape_of(x)} and {shape_of(term)}.")
    return combine(x, term if x.batch_size else rules.batch_sum(term))
