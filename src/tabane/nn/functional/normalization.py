"""Batch, instance and group normalization, which scale and shift each channel.

The channel axis is never merged with another, so that the device is free to keep it last in memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tabane.ir.errors import ShapeError
from tabane.ir.types import float64
from tabane.nn.functional.arguments import narrow, wide
from tabane.nn.functional.spatial import along, channel_axis, check_groups
from tabane.tensors import functions as ops
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor
from tabane.tensors.variables import Variable


class Running(NamedTuple):
    """Running statistics, with the number of batches that they have seen. Each may be None."""

    mean: Any = None
    var: Any = None
    batches: Any = None


def _per_channel(name: str, x: Tensor, axis: int, **vectors: Any) -> list[Tensor | None]:
    """The vectors in the dtype of `x`, shaped to broadcast along its channels."""
    found = [None if given is None else ops.asarray(given, x.dtype, x.device) for given in vectors.values()]
    for what, vector in zip(vectors, found):
        if vector is not None and vector.shape != x.shape[axis : axis + 1]:
            raise ShapeError(
                f"{name} needs a {what} for each of the {x.shape[axis]} channels on axis {axis} of shape {x.shape}, "
                f"got shape {vector.shape}; if the channels are on another axis, give it as axis=."
            )
    return [None if vector is None else along(vector, axis, x) for vector in found]


def _moments(x: Tensor, average: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """The mean and the variance. In float64, squares of float32 are exact enough to take both in one pass."""
    exact = x.astype(float64)
    mean = average(exact)
    if x.dtype == float64:
        return mean, average(ops.square(x - mean))
    return mean.astype(x.dtype), ops.maximum(average(exact * exact) - mean * mean, 0).astype(x.dtype)


def _scale(var: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return ops.rsqrt(var + eps) if weight is None else weight * ops.rsqrt(var + eps)


def _normalized(x: Tensor, mean: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    return (x - mean) * scale if bias is None else (x - mean) * scale + bias


def _spatial_axes(x: Tensor, axis: int) -> list[int]:
    """All but the channels and the examples, which are on the first axis unless the channels are."""
    return [each for each in range(1, x.ndim) if each != axis]


def _mean_of_all(x: Tensor, axis: int) -> Tensor:
    """Each channel's mean over all other axes, the hidden one too, which broadcasts against `x`."""
    hidden = x.batch_size is not None
    shown = x.unbatched() if hidden else x
    mean = shown.mean([each for each in range(shown.ndim) if each != axis + hidden], keepdims=True)
    return mean.reshape(mean.shape[hidden:])


def _tracked(running: Running, mean: Tensor, var: Tensor, axis: int, momentum: float | None) -> Running:
    """`running`, moved toward the mean of these statistics over their examples."""
    batches = None if running.batches is None else running.batches + 1
    share = 1 / ops.asarray(batches, mean.dtype) if momentum is None else momentum

    def moved(old: Tensor, new: Tensor) -> Tensor:
        return (old * (1 - share) + _mean_of_all(new, axis).flatten() * share).detach()

    return Running(moved(running.mean, mean), moved(running.var, var), batches)


@compile
def _by_input(
    name: str,
    input: Any,
    running: Running,
    weight: Any,
    bias: Any,
    momentum: float | None,
    eps: float,
    axis: int | None,
) -> tuple[Tensor, Running]:
    x = wide(input)
    axis = channel_axis(name, x, axis)
    *_, w, b = _per_channel(name, x, axis, running_mean=running.mean, running_var=running.var, weight=weight, bias=bias)
    pooled, spatial = name == "batch_norm", _spatial_axes(x, axis)
    count = math.prod(x.shape[each] for each in spatial)
    if pooled:
        count *= (1 if x.batch_size is None else x.batch_size) * (len(x) if axis else 1)
    if count < 2:
        raise ShapeError(
            f"{name} needs more than one value for each channel to take statistics, got shape {x.shape} with channels "
            f"on axis {axis}; {'use a larger batch, or eval()' if pooled else 'use a larger input, or group_norm'}."
        )
    mean, var = _moments(x, lambda x: _mean_of_all(x, axis) if pooled else x.mean(spatial, keepdims=True))
    y = narrow(_normalized(x, mean, _scale(var, w, eps), b), input)
    return y, Running() if running.mean is None else _tracked(running, mean, var * count / (count - 1), axis, momentum)


@compile
def _by_running(
    name: str, input: Any, running: Running, weight: Any, bias: Any, eps: float, axis: int | None
) -> Tensor:
    x = wide(input)
    axis = channel_axis(name, x, axis)
    mean, var, w, b = _per_channel(
        name, x, axis, running_mean=running.mean, running_var=running.var, weight=weight, bias=bias
    )
    if mean is None or var is None:
        raise ValueError(f"{name} needs running_mean and running_var unless it takes the statistics of its input.")
    scale = _scale(var, w, eps)
    return narrow(x * scale + (-mean * scale if b is None else b - mean * scale), input)


def tracking_norm(
    name: str,
    input: Any,
    running: Running,
    weight: Any,
    bias: Any,
    use_input_stats: bool,
    momentum: float | None,
    eps: float,
    axis: int | None,
) -> Tensor:
    """`batch_norm` or `instance_norm`. With a count of batches, a `momentum` of None weighs all of them alike."""
    if not use_input_stats:
        return _by_running(name, input, running, weight, bias, eps, axis)
    if running.mean is not None or running.var is not None:
        if not (isinstance(running.mean, Variable) and isinstance(running.var, Variable)):
            raise TypeError(
                f"{name} assigns to running_mean and running_var, so both must be an nn.Buffer or both None, got "
                f"{type(running.mean).__name__} and {type(running.var).__name__}. "
                "A compiled function must reach them through a Module or a closure."
            )
        if momentum is None and running.batches is None:
            raise ValueError(f"{name} needs a number as momentum; the layers, which count batches, also take None.")
    y, updated = _by_input(name, input, running, weight, bias, momentum, eps, axis)
    for buffer, value in zip(running, updated):
        if value is not None:
            buffer.assign(value)
    return y


def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    axis: int | None = None,
) -> Tensor:
    """Normalizes each channel over all other axes, a hidden batch axis included, then scales and shifts it.

    In training it uses the input's statistics, and moves the running ones toward them by `momentum`, unless they are
    None. Otherwise it uses the running ones. The channels are on `axis`: by default 1, or 0 in a hidden batch.
    """
    running = Running(running_mean, running_var)
    return tracking_norm("batch_norm", input, running, weight, bias, training, momentum, eps, axis)


def instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    axis: int | None = None,
) -> Tensor:
    """As `batch_norm`, but each example has statistics of its own. The running ones follow their mean."""
    running = Running(running_mean, running_var)
    return tracking_norm("instance_norm", input, running, weight, bias, use_input_stats, momentum, eps, axis)


@compile
def group_norm(
    input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, axis: int | None = None
) -> Tensor:
    """Normalizes each example over groups of neighbouring channels, then scales and shifts each channel.

    The channels are on `axis`: by default 1, or 0 in a hidden batch. For one example (C, *sizes), give axis=0.
    """
    x = wide(input)
    channels = channel_axis("group_norm", x, axis)
    w, b = _per_channel("group_norm", x, channels, weight=weight, bias=bias)
    check_groups("group_norm", num_groups, x.shape[channels])

    def average(x: Tensor) -> Tensor:
        means = x.mean(_spatial_axes(x, channels), keepdims=True)
        groups = means.reshape(*means.shape[:channels], num_groups, x.shape[channels] // num_groups)
        return ops.broadcast_to(groups.mean(-1, keepdims=True), groups.shape).reshape(means.shape)

    mean, var = _moments(x, average)
    return narrow(_normalized(x, mean, _scale(var, w, eps), b), input)
