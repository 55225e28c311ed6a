"""Maximum and average pooling in 1, 2 and 3 dimensions, with a given window or a given output size."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tabane.ir.errors import ShapeError
from tabane.ir.types import Array, Shape
from tabane.ir.windows import Window, Windows, steps_of, taps_of
from tabane.nn.functional import resampling
from tabane.nn.functional.arguments import narrow, wide
from tabane.nn.functional.resizing import resampled
from tabane.nn.functional.spatial import Sizes, Space, for_each_rank
from tabane.tensors import functions as ops
from tabane.tensors.core import Tensor
from tabane.tensors.modes import autocast

OutputSize = int | Sequence[int | None] | None


def _windows(
    space: Space, x: Tensor, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> Windows:
    sizes, kernel = x.shape[space.channel_axis(x) + 1 :], space.sizes("kernel_size", kernel_size)
    strides = kernel if stride is None else space.sizes("stride", stride)
    settings = zip(sizes, kernel, strides, space.sizes("dilation", dilation), space.sizes("padding", padding, 0))
    windows = []
    for size, taps, step, apart, border in settings:
        if border > taps // 2:
            raise ValueError(f"{space.name} needs a padding of at most half of kernel_size {kernel}, got {padding}.")
        room = size + 2 * border - (taps - 1) * apart - 1
        steps = (room + (step - 1 if ceil_mode else 0)) // step + 1
        if (steps - 1) * step >= size + border:  # the last window would start past the input
            steps -= 1
        if min(size, steps) < 1:
            raise ShapeError(
                f"{space.name} needs a window that fits in the padded input, got kernel_size {kernel}, dilation "
                f"{dilation} and padding {padding} for spatial axes {sizes}."
            )
        windows.append(Window(size, taps, steps, step, apart, border))
    return tuple(windows)


def _sliding(windows: Windows) -> dict[str, Any]:
    """The settings with which `tb.window_max` and `tb.convolution` take just these steps."""
    return {
        "stride": [window.stride for window in windows],
        "dilation": [window.dilation for window in windows],
        "padding": [(window.before, max(window.span - window.size - window.before, 0)) for window in windows],
    }


def _max_pool(
    space: Space,
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest element of each window over (N, C, *sizes). N is optional, and `stride` defaults to `kernel_size`.

    `ceil_mode` keeps a last window that overhangs. `return_indices` also gives each one's row-major index in `sizes`.
    """
    x = ops.asarray(input)
    windows = _windows(space, x, kernel_size, stride, padding, dilation, ceil_mode)
    found = ops.window_max(space.with_batch_axis(x), taps_of(windows), **_sliding(windows))
    values, indices = (space.shaped_as(each, x) for each in found)
    return (values, indices) if return_indices else values


def _tile_means(x: Tensor, counts: Shape) -> Tensor:
    """Means over windows that cover the last axes exactly, `counts` of them along each."""
    first = x.ndim - len(counts)
    if max(counts) == 1:
        return x.mean(range(first, x.ndim), keepdims=True)
    tiles = x.reshape(sum(((count, size // count) for size, count in zip(x.shape[first:], counts)), x.shape[:first]))
    return tiles.mean(range(first + 1, tiles.ndim, 2))


def _covered(window: Window, with_padding: bool) -> Array:
    """How many elements each step averages. What overhangs the padding never counts."""
    starts, border = np.arange(window.steps) * window.stride - window.before, window.before * with_padding
    counts: Array = np.minimum(starts + window.taps, window.size + border) - np.maximum(starts, -border)
    return counts


def _avg_pool(
    space: Space,
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window over (N, C, *sizes). N is optional, and `stride` defaults to `kernel_size`.

    Padding counts as zeros, or not at all without `count_include_pad`. `divisor_override` replaces every count.
    """
    if divisor_override == 0:
        raise ValueError(f"{space.name} needs a divisor_override other than 0.")
    x = wide(input)
    windows = _windows(space, x, kernel_size, stride, padding, 1, ceil_mode)
    if not divisor_override and all(not w.before and w.span == w.size == w.steps * w.taps for w in windows):
        return narrow(_tile_means(x, steps_of(windows)), input)
    batch = space.with_batch_axis(x)
    ones = ops.ones((batch.shape[1], 1, *taps_of(windows)), x.dtype, x.device)
    with autocast(enabled=False):
        sums = ops.convolution(batch, ones, groups=len(ones), algorithm="direct", **_sliding(windows))
    counts = functools.reduce(np.multiply.outer, [_covered(window, count_include_pad) for window in windows])
    divisor = int(counts.max()) if counts.min() == counts.max() else ops.tensor(counts, x.dtype, x.device)
    return narrow(space.shaped_as(sums, x) / (divisor_override or divisor), input)


def _adaptive(space: Space, x: Tensor, output_size: OutputSize) -> tuple[Shape, Shape]:
    """The spatial sizes before and after."""
    sizes = x.shape[space.channel_axis(x) + 1 :]
    if not min(sizes):
        raise ShapeError(f"{space.name} needs spatial axes that are not empty, got shape {x.shape}.")
    counts = [size if count is None else count for size, count in zip(sizes, space.each("output_size", output_size))]
    return sizes, space.sizes("output_size", counts)


def _adaptive_avg_pool(space: Space, input: Any, output_size: OutputSize) -> Tensor:
    """Means over (N, C, *sizes), with windows that give `output_size`, where None keeps a size. N is optional."""
    x = wide(input)
    sizes, counts = _adaptive(space, x, output_size)
    for axis, (size, count) in enumerate(zip(sizes, counts), x.ndim - space.rank):
        if size % count:
            x = resampled(x, axis, resampling.bins(size, count))
    return narrow(_tile_means(x, counts), input)


def _adaptive_max_pool(space: Space, input: Any, output_size: OutputSize, return_indices: bool = False) -> Any:
    """Maxima over (N, C, *sizes), with windows that give `output_size`, where None keeps a size. N is optional."""
    x = ops.asarray(input)
    sizes, counts = _adaptive(space, x, output_size)
    origins = np.arange(math.prod(sizes)).reshape(sizes)
    for axis, (size, count) in enumerate(zip(sizes, counts), -space.rank):
        if size % count:  # lay the windows side by side, all of one length
            places = resampling.bins(size, count).places.ravel()
            x, origins = ops.take(x, places, axis), origins.take(places, axis)
    kernel = [size // count for size, count in zip(origins.shape, counts)]
    values, indices = _max_pool(space, x, kernel, return_indices=True)
    return (values, ops.take(ops.tensor(origins, device=x.device), indices)) if return_indices else values


max_pool1d, max_pool2d, max_pool3d = for_each_rank(_max_pool)
avg_pool1d, avg_pool2d, avg_pool3d = for_each_rank(_avg_pool)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = for_each_rank(_adaptive_avg_pool)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = for_each_rank(_adaptive_max_pool)
