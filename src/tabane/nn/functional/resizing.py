"""Resizing, one spatial axis at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tabane.ir.errors import ShapeError
from tabane.nn.functional import resampling
from tabane.nn.functional.arguments import narrow, wide
from tabane.nn.functional.spatial import Sizes, Space, along, channel_axis
from tabane.tensors import functions as ops
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor
from tabane.tensors.functions.arguments import is_sequence

_FILTERED = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}  # with their numbers of spatial axes
_NEAREST = {"nearest": 0.0, "nearest-exact": 0.5}  # with where in an output element they look
_MANY_CHANNELS = 8


def resampled(x: Tensor, axis: int, taps: resampling.Taps) -> Tensor:
    weights = along(ops.tensor(taps.weights.T, x.dtype, x.device), axis, x)
    return (ops.take(x, taps.places.T, axis) * weights).sum(axis)


def _filtered(x: Tensor, axis: int, count: int, step: float, mode: str, align_corners: bool, antialias: bool) -> Tensor:
    size, outputs = x.shape[axis], np.arange(count)
    if count == size and (step == 1 or antialias or mode != "bicubic"):  # as PyTorch has it
        return x
    if align_corners:
        step = (size - 1) / (count - 1) if count > 1 else 0.0
    # PyTorch follows Pillow when it antialiases, and OpenCV otherwise. Their cubics differ.
    filter = resampling.cubic(-0.5 if antialias else -0.75) if mode == "bicubic" else resampling.TENT
    centres = outputs * step if align_corners and not antialias else (outputs + 0.5) * step - 0.5
    if antialias:
        return resampled(x, axis, resampling.antialiased(size, centres, step, filter))
    return resampled(x, axis, resampling.interpolated(size, centres, filter))


def _nearest(x: Tensor, axis: int, count: int, step: float, mode: str) -> Tensor:
    size = x.shape[axis]
    places = resampling.nearest(size, count, step, _NEAREST[mode])
    if np.array_equal(places, np.arange(size).repeat(count // size)):
        return ops.repeat(x, count // size, axis=axis)  # a broadcast, whose gradient needs no scatter
    return ops.take(x, places, axis)


def _space(x: Tensor, target: Any, mode: str) -> Space:
    if mode in _FILTERED:
        rank = _FILTERED[mode]
    else:
        rank = len(target) if is_sequence(target) else x.ndim - 1 - channel_axis("interpolate", x, None)
    if not 1 <= rank <= 3:
        raise ShapeError(
            f"interpolate needs 1 to 3 spatial axes, got {rank} for shape {x.shape}; "
            "without a batch axis, give a size or a scale_factor for each spatial axis."
        )
    return Space(f"interpolate with mode={mode!r}", rank)


@compile
def interpolate(
    input: Any,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resizes the spatial axes of (N, C, *sizes) to `size`, or by `scale_factor` and rounded down.

    `mode` is "nearest", "nearest-exact", "area", "linear", "bilinear", "bicubic" or "trilinear". N may be left out if
    it is hidden, or if the mode or a setting for each axis tells how many spatial axes there are.
    """
    if mode not in (modes := (*_NEAREST, "area", *_FILTERED)):
        raise ValueError(f"interpolate's mode is one of {', '.join(modes)}, got {mode!r}.")
    if (size is None) == (scale_factor is None):
        raise ValueError(f"interpolate needs either size or scale_factor, got {size} and {scale_factor}.")
    if mode not in _FILTERED and (align_corners is not None or antialias):
        raise ValueError(f"align_corners and antialias need one of the modes {', '.join(_FILTERED)}, got {mode!r}.")
    if recompute_scale_factor and size is not None:
        raise ValueError(f"recompute_scale_factor needs a scale_factor, got size={size}.")
    x = ops.asarray(input) if mode in _NEAREST else wide(input)
    space = _space(x, scale_factor if size is None else size, mode)
    first = space.channel_axis(x) + 1
    sizes = x.shape[first:]
    factors = [] if scale_factor is None else list(map(float, space.each("scale_factor", scale_factor)))
    counts = [math.floor(n * factor) for n, factor in zip(sizes, factors)] or space.sizes("size", size)
    if min(*sizes, *counts) < 1:
        raise ShapeError(f"interpolate needs spatial axes that are not empty, got {sizes} to {tuple(counts)}.")
    steps = [1 / f for f in factors if not recompute_scale_factor] or [n / count for n, count in zip(sizes, counts)]
    # With the channels last, whole vectors move, and neighbouring convolutions have them there already.
    channels = x.ndim - 1 if x.shape[first - 1] >= _MANY_CHANNELS else first - 1
    x = ops.moveaxis(x, first - 1, channels)
    for axis, count, step in zip([each for each in range(first - 1, x.ndim) if each != channels], counts, steps):
        if mode in _NEAREST:
            x = _nearest(x, axis, count, step, mode)
        elif mode == "area":
            x = resampled(x, axis, resampling.bins(x.shape[axis], count))
        else:
            x = _filtered(x, axis, count, step, mode, bool(align_corners), antialias)
    return narrow(ops.moveaxis(x, channels, first - 1), input)
