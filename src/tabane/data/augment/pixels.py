"""Pixel values. White is 255 in uint8 and 1 in floats, and arithmetic is in floats of 32 bits or more."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tabane import ir
from tabane.ir.errors import ShapeError
from tabane.ir.types import DType, int64, uint8
from tabane.nn.functional.arguments import wide
from tabane.tensors import functions as ops
from tabane.tensors.core import Tensor
from tabane.tensors.functions.indexing import along_axis
from tabane.tensors.recording import apply


def white(dtype: DType) -> int:
    return 255 if dtype == uint8 else 1


def stored_as(values: Tensor, dtype: DType) -> Tensor:
    return (ops.rint(ops.clip(values, 0, 255)) if dtype == uint8 else values).astype(dtype)


def to_unit(images: Tensor) -> Tensor:
    return wide(images) / white(images.dtype)


def from_unit(values: Tensor, dtype: DType) -> Tensor:
    return stored_as(values * white(dtype), dtype)


def per_image(values: Any, images: Tensor) -> Tensor:
    """A number, or one for each image, as floats that broadcast against the images."""
    return ops.asarray(values, wide(images).dtype, images.device).reshape(-1, 1, 1, 1)


def per_channel(what: str, values: Sequence[float], images: Tensor) -> Tensor:
    if len(values) not in (1, images.shape[1]):
        raise ShapeError(f"{what} needs one number, or one for each channel of {images.shape}, got {len(values)}.")
    return ops.concat([per_image(value, images) for value in values], axis=1)


def filled(images: Tensor, mask: Tensor, fill: Sequence[float]) -> Tensor:
    return ops.where(mask, stored_as(per_channel("fill", fill, images), images.dtype), images)


def grid(images: Tensor) -> tuple[Tensor, Tensor]:
    """Each pixel's row (H, 1) and column (W,)."""
    rows, columns = (ops.arange(size, device=images.device) for size in images.shape[-2:])
    return rows[:, None], columns


def _take_clamped(x: ir.Node, places: ir.Node, axis: int) -> ir.Node:
    return along_axis(x, ir.minimum(ir.maximum(places.astype(int64), 0), x.shape[axis] - 1), axis)


def take_clamped(x: Tensor, places: Tensor, axis: int) -> Tensor:
    """`take_along_axis`, where a place beyond an end reads that end. With no check to make, it fuses."""
    return apply(_take_clamped, (x, places), axis)
