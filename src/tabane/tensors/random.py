"""Reproducible random numbers. Every function takes a shape, or `like=x` to draw for each example of `x`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tabane import ir
from tabane.ir import Node
from tabane.ir.errors import DTypeError, ShapeError
from tabane.ir.types import FLOATS, INTEGERS, DType, Shape, bool_, float32, float64, int32, int64, uint64, widened
from tabane.tensors.core import Tensor
from tabane.tensors.dtypes import as_dtype, float_info
from tabane.tensors.functions.arguments import axis_of, integer, is_sequence, promoted, shape_of, size_of
from tabane.tensors.functions.creation import Place, asarray, created, float_or, operand
from tabane.tensors.functions.indexing import take
from tabane.tensors.random_stream import get_state, next_key, seed, seeded, set_state
from tabane.tensors.recording import wrap

__all__ = [
    "bernoulli",
    "categorical",
    "get_state",
    "gumbel",
    "normal",
    "permutation",
    "randint",
    "seed",
    "seeded",
    "set_state",
    "truncated_normal",
    "uniform",
]


def _random(key: Node, *arguments: Any) -> Node:
    *operands, distribution, count, shape, dtype = arguments
    name = distribution.__name__.strip("_")
    settings = operands[:count]
    shapes = [x.shape for x in settings]
    if shape is None:
        shape = ir.broadcast_shapes(name, *shapes)
    elif ir.broadcast_shapes(name, shape, *shapes) != shape:
        raise ShapeError(f"{name} needs settings that broadcast to {shape}, got {shapes}.")
    drawn: Node = distribution(ir.random_bits(key, *operands, shape=shape), dtype, *settings)
    return drawn.astype(dtype)


def _draw(
    distribution: Callable[..., Node], settings: tuple[Any, ...], shape: Any, like: Any, dtype: DType, device: Place
) -> Tensor:
    extra = () if like is None else (asarray(like, device=device),)
    if device is not None or dtype == float64:
        settings = tuple(operand(x, dtype if dtype == float64 else None, device) for x in settings)
    if shape is not None:
        shape = shape_of(distribution.__name__.strip("_"), shape)
    elif extra:
        shape = extra[0].shape
    return created(_random, (wrap(next_key()), *settings, *extra), device, distribution, len(settings), shape, dtype)


def _are_numbers(*settings: Any) -> bool:
    """Whether the settings can be checked without reading a tensor."""
    return all(isinstance(x, int | float | np.number) for x in settings)


def _check_bounds(name: str, low: Any, high: Any) -> None:
    if _are_numbers(low, high) and not low <= high:
        raise ValueError(f"{name}(shape, low, high) needs low <= high, got {low} and {high}.")


def _float_dtype(dtype: Any, like: Any) -> DType:
    if dtype is None and isinstance(like, Tensor) and like.dtype in FLOATS:
        return like.dtype
    if (found := float_or(dtype)) not in FLOATS:
        raise DTypeError(f"this distribution needs a float dtype, got {found}; for integers use randint.")
    return found


def _unit(bits: Node, dtype: DType, digits: int | None = None) -> Node:
    """Uniform on [0, 1), from the lowest bits."""
    digits = digits or float_info(dtype).nmant + 1
    kept = bits if dtype == float64 else bits.astype(int32)
    return (kept & ((1 << digits) - 1)).astype(widened(dtype)) * 2.0**-digits


def _open_unit(bits: Node, dtype: DType) -> Node:
    """Uniform on (0, 1), so that its logarithm is finite and not 0."""
    digits = 32 if dtype == float64 else 23
    return _unit(bits, widened(dtype), digits) + 2.0 ** -(digits + 1)


def _uniform(bits: Node, dtype: DType, low: Node, high: Node) -> Node:
    low, high = low.astype(widened(dtype)), high.astype(widened(dtype))
    drawn = low + (high - low) * _unit(bits, dtype)
    return ir.where(ir.equal(drawn.astype(dtype), high.astype(dtype)), low, drawn)  # rounding must not reach `high`


def uniform(
    shape: Any = None, low: Any = 0.0, high: Any = 1.0, *, like: Any = None, dtype: Any = None, device: Place = None
) -> Tensor:
    """Uniform on [low, high)."""
    _check_bounds("uniform", low, high)
    return _draw(_uniform, (low, high), shape, like, _float_dtype(dtype, like), device)


def _normal(bits: Node, dtype: DType, mean: Node, std: Node) -> Node:
    radius = ir.sqrt(-2 * ir.log(_open_unit(bits, dtype)))  # Box and Muller, on the two halves of the bits
    standard = radius * ir.cos(2 * math.pi * _open_unit(bits >> 32, dtype))
    return mean.astype(standard.dtype) + std.astype(standard.dtype) * standard


def normal(
    shape: Any = None, mean: Any = 0.0, std: Any = 1.0, *, like: Any = None, dtype: Any = None, device: Place = None
) -> Tensor:
    if _are_numbers(std) and not std >= 0:
        raise ValueError(f"normal(shape, mean, std) needs a standard deviation of 0 or more, got {std}.")
    return _draw(_normal, (mean, std), shape, like, _float_dtype(dtype, like), device)


def _truncated_normal(bits: Node, dtype: DType, low: Node, high: Node) -> Node:
    # Inverts the distribution function. In the lower half, where it keeps its relative accuracy, log Φ is concave,
    # so Newton's method converges from any start.
    low, high, unit = low.astype(float64), high.astype(float64), _open_unit(bits, float64)

    def below(x: Node) -> Node:
        return 0.5 * ir.erfc(x * -math.sqrt(0.5))

    lower, upper = below(low) * (1 - unit) + below(high) * unit, below(-low) * (1 - unit) + below(-high) * unit
    target = ir.log(ir.maximum(ir.minimum(lower, upper), 1e-290))  # a tail too far for float64 gives its near bound
    x = -ir.sqrt(-2 * (target + math.log(2)) * 0.75 + 1e-12)
    for _ in range(5):
        x = x - (ir.log(below(x)) - target) * below(x) * ir.exp(0.5 * x * x) * math.sqrt(2 * math.pi)
    return ir.minimum(ir.maximum(ir.where(lower < upper, x, -x), low), high)


def truncated_normal(
    shape: Any = None, low: Any = -2.0, high: Any = 2.0, *, like: Any = None, dtype: Any = None, device: Place = None
) -> Tensor:
    """The standard normal distribution, limited to [low, high]."""
    _check_bounds("truncated_normal", low, high)
    return _draw(_truncated_normal, (low, high), shape, like, _float_dtype(dtype, like), device)


def _gumbel(bits: Node, dtype: DType) -> Node:
    return -ir.log(-ir.log(_open_unit(bits, dtype)))


def gumbel(shape: Any = None, *, like: Any = None, dtype: Any = None, device: Place = None) -> Tensor:
    return _draw(_gumbel, (), shape, like, _float_dtype(dtype, like), device)


def _bernoulli(bits: Node, dtype: DType, p: Node) -> Node:
    return _unit(bits, float32) < p.astype(float32)


def bernoulli(shape: Any = None, p: Any = 0.5, *, like: Any = None, dtype: Any = bool_, device: Place = None) -> Tensor:
    """True with probability `p`."""
    if isinstance(shape, float | Tensor):
        raise TypeError("bernoulli takes the shape first; pass probabilities as p=...")
    if _are_numbers(p) and not 0 <= p <= 1:
        raise ValueError(f"bernoulli needs a probability from 0 to 1, got {p}.")
    return _draw(_bernoulli, (p,), shape, like, as_dtype(dtype), device)


def _randint(bits: Node, dtype: DType, low: Node, high: Node) -> Node:
    if not {low.dtype, high.dtype, dtype} <= INTEGERS:
        raise DTypeError(
            f"randint needs integer bounds and an integer dtype, got {low.dtype}, {high.dtype} and {dtype}."
        )
    span = (high.astype(int64) - low.astype(int64)).astype(uint64)
    return low.astype(int64) + ir.fmod(bits.astype(uint64), span).astype(int64)


def randint(
    shape: Any = None, low: Any = 0, high: Any = None, *, like: Any = None, dtype: Any = int64, device: Place = None
) -> Tensor:
    """Integers from `low` up to, but not including, `high`. With one bound, from 0 up to that."""
    low, high = (0, low) if high is None else (low, high)
    dtype = as_dtype(dtype)
    if _are_numbers(low, high) and dtype in INTEGERS:
        if low >= high:
            raise ValueError(f"randint(shape, low, high) needs low < high, got {low} and {high}.")
        if low < np.iinfo(dtype).min or high - 1 > np.iinfo(dtype).max:
            raise OverflowError(f"randint needs bounds that fit {dtype}, got {low} and {high}; pass a wider dtype.")
    return _draw(_randint, (low, high), shape, like, dtype, device)


def _categorical(key: Node, logits: Node, axis: int, shape: Shape | None) -> Node:
    (logits,) = promoted(logits, floating=True)
    scores = ir.moveaxis(logits, axis_of("categorical", axis, logits.shape), logits.ndim - 1)
    full = scores.shape if shape is None else (*shape, scores.shape[-1])
    if not scores.shape[-1]:
        raise ShapeError(f"categorical needs at least one class, got shape {logits.shape} with axis {axis}.")
    if ir.broadcast_shapes("categorical", full, scores.shape) != full:
        raise ShapeError(
            f"categorical needs a shape that ends with the logits' other axes {scores.shape[:-1]}, got {shape}."
        )
    scores = ir.broadcast(scores.astype(widened(scores.dtype)), shape=full)
    noisy = scores + _gumbel(ir.random_bits(key, logits, shape=full), scores.dtype)
    return ir.first_position(noisy, ir.reduce_max(noisy, axes=(len(full) - 1,)), len(full) - 1).reshape(*full[:-1])


def categorical(logits: Any, axis: int = -1, shape: Any = None) -> Tensor:
    """Indices along `axis`, drawn with the probabilities softmax(logits). `shape` asks for several draws."""
    shape = None if shape is None else shape_of("categorical", shape)
    return created(_categorical, (wrap(next_key()), logits), None, integer("categorical", axis), shape)


def _permutation(bits: Node, dtype: DType) -> Node:
    return ir.argsort(bits, axis=0)


def permutation(x: Any, *, like: Any = None, device: Place = None) -> Tensor:
    """`arange(x)` in random order, or the tensor `x` shuffled along its first axis."""
    if not is_sequence(x):
        return _draw(_permutation, (), size_of("permutation", x, "length"), like, int64, device)
    x = asarray(x, device=device)
    return take(x, _draw(_permutation, (), len(x), x if like is None else like, int64, x.device), 0)
