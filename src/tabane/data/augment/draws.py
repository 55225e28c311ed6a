"""The distributions that augmentations need beyond `tb.random`. Each gives one draw for each image.

A loop that rejects draws becomes a fixed number of attempts, made at once.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tabane.data.augment.arguments import Bounds
from tabane.data.augment.pixels import grid
from tabane.ir.types import int64
from tabane.tensors import functions as ops, random
from tabane.tensors.core import Tensor

_ATTEMPTS = 10


def uniform(images: Tensor, low: float = 0.0, high: float = 1.0, count: int = 1) -> Tensor:
    """(N, 1, 1, count)."""
    return random.uniform((len(images), 1, 1, count), low, high, device=images.device)


def below(images: Tensor, limit: int | Tensor) -> Tensor:
    """Integers (N, 1, 1, 1) from 0 up to, but not including, `limit`."""
    return random.randint((len(images), 1, 1, 1), 0, limit, device=images.device)


def _first(accepted: Tensor, attempts: Tensor, otherwise: float) -> Tensor:
    """The first accepted attempt along the last axis, which is kept."""
    turns = ops.arange(_ATTEMPTS, device=accepted.device)
    first = ops.where(accepted, turns, _ATTEMPTS).min(axis=-1, keepdims=True)
    return ops.where(first < _ATTEMPTS, ops.where(turns == first, attempts, 0).sum(-1, keepdims=True), otherwise)


def dirichlet(images: Tensor, alpha: float, count: int) -> Tensor:
    """Shares (N, count) that sum to 1. With a count of 2, each is Beta(alpha, alpha).

    The gammas are Marsaglia and Tsang's (2000) for alpha + 1, of which 95% or more are accepted, times U^(1/alpha).
    They are kept as logarithms, since with a small alpha they underflow.
    """
    shape, device, d = (len(images), count), images.device, alpha + 2 / 3
    x = random.normal((*shape, _ATTEMPTS), device=device)
    log_v = 3 * ops.log(ops.maximum(1 + x * (9 * d) ** -0.5, 1e-30))
    log_u = ops.log1p(-random.uniform(x.shape, device=device))
    accepted = log_u < x * x / 2 + d * (log_v - ops.expm1(log_v))
    boost = ops.log1p(-random.uniform(shape, device=device)) / alpha
    return ops.softmax(_first(accepted, log_v, 0.0)[..., 0] + boost, axis=-1)


class Box(NamedTuple):
    """A rectangle for each image, in pixels. It may reach outside the image."""

    top: Tensor
    left: Tensor
    height: Tensor
    width: Tensor

    def mask(self, images: Tensor) -> Tensor:
        rows, columns = grid(images)
        rows, columns = rows - self.top, columns - self.left
        return (rows >= 0) & (rows < self.height) & (columns >= 0) & (columns < self.width)


def box_around_a_pixel(images: Tensor, height: Tensor, width: Tensor) -> Box:
    """The centre is any pixel, so a box near an edge is cut off."""
    row, column = (below(images, size) for size in images.shape[-2:])
    return Box(row - height // 2, column - width // 2, height, width)


def box_inside(images: Tensor, scale: Bounds, ratio: Bounds, margin: int, otherwise: tuple[int, int]) -> Box:
    """A box with a share of the area in `scale` and a width over height in `ratio`, anywhere inside the image.

    Its sides are shorter than the image's by `margin` or more. If no attempt fits, it is a central one of a given size.
    """
    full_height, full_width = images.shape[-2:]
    area = uniform(images, *scale, _ATTEMPTS) * (full_height * full_width)
    aspect = ops.exp(uniform(images, math.log(ratio[0]), math.log(ratio[1]), _ATTEMPTS))
    heights, widths = (ops.rint(ops.sqrt(square)).astype(int64) for square in (area / aspect, area * aspect))
    fits = (heights > 0) & (heights <= full_height - margin) & (widths > 0) & (widths <= full_width - margin)
    height, width = _first(fits, heights, otherwise[0]), _first(fits, widths, otherwise[1])
    top, left = (
        ops.where(fits.any(-1, keepdims=True), below(images, slack + 1), slack // 2)
        for slack in (full_height - height, full_width - width)
    )
    return Box(top, left, height, width)
