"""Changing the dtype and the range of images."""

from __future__ import annotations

from typing import Any

from tabane.data.augment.arguments import Numbers, numbers
from tabane.data.augment.pixels import from_unit, per_channel, to_unit
from tabane.data.augment.transform import Transform
from tabane.ir.errors import DTypeError
from tabane.ir.types import FLOATS, uint8
from tabane.nn.functional.arguments import wide
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor
from tabane.tensors.dtypes import as_dtype


class ToDtype(Transform):
    """Converts to uint8 or a float dtype. With `scale`, white stays white: 255 in uint8, and 1 in floats."""

    def __init__(self, dtype: Any, scale: bool = False) -> None:
        self.dtype, self.scale = as_dtype(dtype), scale
        if self.dtype != uint8 and self.dtype not in FLOATS:
            raise DTypeError(f"ToDtype needs uint8 or a float dtype, got {self.dtype}.")

    def forward(self, images: Tensor) -> Tensor:
        return _rescaled(images, self.dtype.name) if self.scale else images.astype(self.dtype)


@compile
def _rescaled(images: Tensor, dtype: str) -> Tensor:
    return from_unit(to_unit(images), as_dtype(dtype))


class Normalize(Transform):
    """(x - mean) / std, with one number of each or one for each channel."""

    def __init__(self, mean: Numbers, std: Numbers) -> None:
        self.mean, self.std = numbers("Normalize's mean", mean), numbers("Normalize's std", std)
        if min(self.std) <= 0:
            raise ValueError(f"Normalize's std must be above 0, got {std}.")

    def forward(self, images: Tensor) -> Tensor:
        if images.dtype not in FLOATS:
            raise DTypeError(f"Normalize needs floats, got {images.dtype}; put ToDtype(tb.float32, scale=True) first.")
        return _normalized(images, self.mean, self.std)


@compile
def _normalized(images: Tensor, mean: tuple[float, ...], std: tuple[float, ...]) -> Tensor:
    centred = wide(images) - per_channel("Normalize's mean", mean, images)
    return (centred / per_channel("Normalize's std", std, images)).astype(images.dtype)
