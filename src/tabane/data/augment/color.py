"""Operations on the values of images (N, C, H, W) that run from 0 to 1. Amounts broadcast against them.

Those that move in steps pass gradients straight through: they give the exact value, with a smooth stand-in's slope.
"""

from __future__ import annotations

from tabane.data.augment.pixels import take_clamped
from tabane.ir.types import int32
from tabane.tensors import functions as ops
from tabane.tensors.core import Tensor
from tabane.tensors.modes import autocast

_LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601
_LEVELS = 256
_SOFTNESS = 0.05  # the width of the stand-in for a threshold


def _straight_through(exact: Tensor, smooth: Tensor) -> Tensor:
    return exact.detach() + (smooth - smooth.detach()) if smooth.requires_grad else exact


def _level(x: Tensor) -> Tensor:
    return _straight_through(ops.rint(ops.clip(x, 0, 1) * 255), x * 255)


def _gray(x: Tensor) -> Tensor:
    if x.shape[1] == 1:
        return x
    red, green, blue = (weight * channel for weight, channel in zip(_LUMA, ops.split(x, 3, axis=1)))
    return red + green + blue


def _away_from(plain: Tensor | float, x: Tensor, change: Tensor) -> Tensor:
    """A change of -1 gives `plain`, and 0 gives `x`."""
    return ops.clip(x + (x - plain) * change, 0, 1)


def brightness(x: Tensor, change: Tensor) -> Tensor:
    return _away_from(0.0, x, change)


def saturation(x: Tensor, change: Tensor) -> Tensor:
    return _away_from(_gray(x), x, change)


def contrast(x: Tensor, change: Tensor) -> Tensor:
    return _away_from(_gray(x).mean((2, 3), keepdims=True), x, change)


def sharpness(x: Tensor, change: Tensor) -> Tensor:
    """Away from a 3 × 3 blur whose centre weighs five times as much as a neighbour. The border is kept."""
    if min(x.shape[2:]) < 3:
        return x
    inner = (..., slice(1, -1), slice(1, -1))
    columns = x[:, :, :-2] + x[:, :, 1:-1] + x[:, :, 2:]
    blurred = (columns[..., :-2] + columns[..., 1:-1] + columns[..., 2:] + 4 * x[inner]) / 13
    return _away_from(x.at[inner].set(blurred), x, change)


def invert(x: Tensor, _: Tensor) -> Tensor:
    return 1 - x


def solarize(x: Tensor, threshold: Tensor) -> Tensor:
    """Inverts the values from `threshold` up."""
    inverted = _straight_through((x >= threshold).astype(x.dtype), ops.sigmoid((x - threshold) / _SOFTNESS))
    return x + inverted * (1 - 2 * x)


def posterize(x: Tensor, bits: Tensor) -> Tensor:
    """Keeps the highest `bits` of 8."""
    kept = ops.rint(bits).astype(int32)
    step = _straight_through((_LEVELS >> kept).astype(x.dtype), ops.exp2(8 - bits))
    steps = _level(x) / step
    return _straight_through(ops.floor(steps), steps) * step / 255


def autocontrast(x: Tensor, _: Tensor) -> Tensor:
    """Stretches each channel to run from black to white, unless it is flat."""
    low, high = x.min(axis=(2, 3), keepdims=True), x.max(axis=(2, 3), keepdims=True)
    return (x - ops.where(high > low, low, 0)) / ops.where(high > low, high - low, 1)


def equalize(x: Tensor, _: Tensor) -> Tensor:
    """Flattens each channel's histogram of 256 levels, as Pillow does."""
    planes, area = x.shape[0] * x.shape[1], x.shape[2] * x.shape[3]
    levels = ops.clip(_level(x.detach()).astype(int32), 0, 255).reshape(planes, area)
    bins = levels + _LEVELS * ops.arange(planes, device=x.device)[:, None]
    counts = ops.segment_sum(ops.ones_like(levels), bins, planes * _LEVELS).reshape(planes, _LEVELS).astype(x.dtype)
    each = ops.arange(_LEVELS, device=x.device)
    with autocast(enabled=False):
        darker = counts @ (each[:, None] < each).astype(x.dtype)
    step = ops.floor(ops.where(counts > 0, darker, 0).max(axis=1, keepdims=True) / 255)
    table = ops.minimum(ops.floor((darker + ops.floor(step / 2)) / ops.maximum(step, 1)), 255)
    table = ops.where(step > 0, table, each) / 255
    return _straight_through(take_clamped(table, levels, 1).reshape(x.shape), x)
