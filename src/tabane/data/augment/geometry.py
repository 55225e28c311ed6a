"""Operations that move pixels, by other amounts in each image. They keep the images' dtype."""

from __future__ import annotations

import math
from typing import Any

from tabane.data.augment.arguments import Sampling
from tabane.data.augment.draws import Box
from tabane.data.augment.pixels import filled, grid, per_image, stored_as, take_clamped
from tabane.nn.functional.arguments import wide
from tabane.tensors import functions as ops
from tabane.tensors.core import Tensor


def _outside(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return (rows < 0) | (rows >= images.shape[2]) | (columns < 0) | (columns >= images.shape[3])


def _pixels_at(images: Tensor, rows: Tensor, columns: Tensor, fill: tuple[float, ...]) -> Tensor:
    count, channels, height, width = images.shape
    places = ops.broadcast_to(rows.astype("int32") * width + columns.astype("int32"), (count, 1, height, width))
    found = take_clamped(images.reshape(count, channels, height * width), places.reshape(count, 1, height * width), 2)
    return filled(found.reshape(images.shape), _outside(images, rows, columns), fill)


def _sampled(images: Tensor, rows: Tensor, columns: Tensor, sampling: Sampling) -> Tensor:
    if sampling.interpolation == "nearest":
        return _pixels_at(images, ops.rint(rows), ops.rint(columns), sampling.fill)
    top, left = ops.floor(rows), ops.floor(columns)

    def along(row: Tensor) -> Tensor:
        before, after = (wide(_pixels_at(images, row, column, sampling.fill)) for column in (left, left + 1))
        return before + (after - before) * (columns - left)

    above, under = along(top), along(top + 1)
    return stored_as(above + (under - above) * (rows - top), images.dtype)


def affine(
    images: Tensor,
    sampling: Sampling,
    *,
    degrees: Any = 0.0,
    shift: tuple[Any, Any] = (0.0, 0.0),
    scale: Any = 1.0,
    slopes: tuple[Any, Any] = (0.0, 0.0),
    center: tuple[float, ...] | None = None,
) -> Tensor:
    """Shears along x and then y, turns clockwise, scales and shifts. With "bilinear", each has a gradient.

    Pairs are (x, y) in pixels, from the top left corner. A setting is a number, or one for each image.
    """
    angle, scale, shift_x, shift_y, slope_x, slope_y = (
        per_image(setting, images) for setting in (degrees * (math.pi / 180), scale, *shift, *slopes)
    )
    center_x, center_y = (at - 0.5 for at in center or (images.shape[3] / 2, images.shape[2] / 2))
    # Each output pixel finds its source by undoing the steps, last first.
    rows, columns = (places.astype(angle.dtype) for places in grid(images))
    x, y = columns - center_x - shift_x, rows - center_y - shift_y
    cos, sin = ops.cos(angle) / scale, ops.sin(angle) / scale
    x, y = cos * x + sin * y, cos * y - sin * x
    y = y + slope_y * x
    x = x + slope_x * y
    return _sampled(images, y + center_y, x + center_x, sampling)


def _mirrored(places: Tensor, size: int, mode: str) -> Tensor:
    """Where the padding gets its pixels from, if it is no wider than one mirror image."""
    if mode in ("constant", "edge"):
        return places
    repeated = int(mode == "symmetric")
    return ops.minimum(ops.maximum(places, -places - repeated), 2 * (size - 1) + repeated - places)


def crop(
    images: Tensor, top: Tensor, left: Tensor, size: tuple[int, int], mode: str, fill: tuple[float, ...]
) -> Tensor:
    """A window that may reach outside, where `mode` says what it sees. No padded image is ever made."""
    rows = top + ops.arange(size[0], device=images.device)[:, None]
    columns = left + ops.arange(size[1], device=images.device)
    found = images
    for axis, places in ((2, rows), (3, columns)):
        found = take_clamped(found, _mirrored(places, images.shape[axis], mode), axis)
    return filled(found, _outside(images, rows, columns), fill) if mode == "constant" else found


def _resized(x: Tensor, axis: int, start: Tensor, length: Tensor, count: int, mode: str, antialias: bool) -> Tensor:
    """Resamples `length` pixels from `start` to `count`, seeing none beyond them."""
    outputs = ops.arange(count, device=x.device).reshape(count, *(1,) * (3 - axis))
    if mode == "nearest":
        return take_clamped(x, start + outputs * length // count, axis)
    step = per_image(length, x) / count
    centres = (outputs + 0.5).astype(step.dtype) * step - 0.5
    radius = ops.maximum(step, 1.0) if antialias else ops.ones_like(step)
    widest = max(x.shape[axis] / count, 1) if antialias else 1
    # The taps lie along a new axis before the one that is resized.
    start, length, centres, radius = (ops.expand_dims(each, axis) for each in (start, length, centres, radius))
    taps = ops.arange(math.ceil(2 * widest), device=x.device).reshape(-1, *(1,) * (4 - axis))
    places = ops.floor(centres - radius) + 1 + taps
    weights = ops.where((places >= 0) & (places < length), ops.relu(1 - abs(places - centres) / radius), 0)
    weights = weights / weights.sum(axis, keepdims=True)
    return (wide(take_clamped(ops.expand_dims(x, axis), start + places, axis + 1)) * weights).sum(axis)


def resized_crop(images: Tensor, box: Box, size: tuple[int, int], interpolation: str, antialias: bool) -> Tensor:
    x = _resized(images, 2, box.top, box.height, size[0], interpolation, antialias)
    x = _resized(x, 3, box.left, box.width, size[1], interpolation, antialias)
    return x if x.dtype == images.dtype else stored_as(x, images.dtype)
