"""Initializers. Each assigns to a Parameter or buffer and returns it. Values that are replaced unread cost nothing."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tabane.ir.errors import ShapeError
from tabane.ir.types import float64, widened
from tabane.tensors import functions as ops, random
from tabane.tensors.core import Tensor
from tabane.tensors.variables import Variable

__all__ = [
    "calculate_gain",
    "constant_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_Target = TypeVar("_Target", bound=Variable)
_LINEAR = ("linear", "sigmoid", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)))
_GAINS = dict.fromkeys(_LINEAR, 1.0) | {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on the weights that keeps the variance through `nonlinearity`. `param` is a leaky ReLU's slope."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(f"calculate_gain knows {', '.join(_GAINS)} and leaky_relu, got {nonlinearity!r}.")
    return _GAINS[nonlinearity]


def _fill(tensor: _Target, make: Callable[..., Tensor], *settings: Any) -> _Target:
    if not isinstance(tensor, Variable):
        raise TypeError(
            f"an initializer assigns to a Parameter or buffer, got a {type(tensor).__name__}, which cannot change; "
            "wrap it in nn.Parameter first, or use p.assign(p.at[i].set(v)) for a part of one."
        )
    return tensor.assign(make(tensor.shape, *settings, dtype=widened(tensor.dtype), device=tensor.device))


def constant_(tensor: _Target, val: float) -> _Target:
    return _fill(tensor, ops.full, val)


def zeros_(tensor: _Target) -> _Target:
    return _fill(tensor, ops.zeros)


def ones_(tensor: _Target) -> _Target:
    return _fill(tensor, ops.ones)


def eye_(tensor: _Target) -> _Target:
    if tensor.ndim != 2:
        raise ShapeError(f"eye_ needs a matrix, got shape {tensor.shape}.")
    return _fill(tensor, lambda shape, **place: ops.tensor(np.eye(*shape), **place))


def uniform_(tensor: _Target, a: float = 0.0, b: float = 1.0) -> _Target:
    if not a <= b:
        raise ValueError(f"uniform_ needs a <= b, got {a} and {b}.")
    return _fill(tensor, random.uniform, float(a), float(b))


def normal_(tensor: _Target, mean: float = 0.0, std: float = 1.0) -> _Target:
    if not std >= 0:
        raise ValueError(f"normal_ needs a std of 0 or more, got {std}.")
    return _fill(tensor, random.normal, float(mean), float(std))


def trunc_normal_(tensor: _Target, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0) -> _Target:
    """Normal, limited to [a, b]. The bounds are values, not multiples of `std`."""
    if not (std > 0 and a < b):
        raise ValueError(f"trunc_normal_ needs std > 0 and a < b, got std={std}, a={a} and b={b}.")

    def draw(shape: tuple[int, ...], **place: Any) -> Tensor:
        return (mean + std * random.truncated_normal(shape, (a - mean) / std, (b - mean) / std, **place)).clip(a, b)

    return _fill(tensor, draw)


def _fans(tensor: Tensor) -> dict[str, int]:
    """How many inputs each output has, and the reverse, for a weight of shape (out, in, *window)."""
    if tensor.ndim < 2:
        raise ShapeError(f"this initializer needs a weight of shape (out, in, ...), got {tensor.shape}.")
    outputs, inputs, *window = tensor.shape
    return {"fan_in": inputs * math.prod(window), "fan_out": outputs * math.prod(window)}


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(sum(_fans(tensor).values()), 1))


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    fans = _fans(tensor)
    if mode not in fans:
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', got {mode!r}.")
    return calculate_gain(nonlinearity, a) / math.sqrt(max(fans[mode], 1))


def _uniform_with_std(tensor: _Target, std: float) -> _Target:
    return uniform_(tensor, -math.sqrt(3) * std, math.sqrt(3) * std)


def xavier_uniform_(tensor: _Target, gain: float = 1.0) -> _Target:
    """Uniform, with variance 2 gain² / (fan_in + fan_out)."""
    return _uniform_with_std(tensor, _xavier_std(tensor, gain))


def xavier_normal_(tensor: _Target, gain: float = 1.0) -> _Target:
    """Normal, with variance 2 gain² / (fan_in + fan_out)."""
    return normal_(tensor, std=_xavier_std(tensor, gain))


def kaiming_uniform_(tensor: _Target, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> _Target:
    """Uniform, with variance gain² / fan."""
    return _uniform_with_std(tensor, _kaiming_std(tensor, a, mode, nonlinearity))


def kaiming_normal_(tensor: _Target, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> _Target:
    """Normal, with variance gain² / fan."""
    return normal_(tensor, std=_kaiming_std(tensor, a, mode, nonlinearity))


def orthogonal_(tensor: _Target, gain: float = 1) -> _Target:
    """Orthonormal rows or columns, whichever are fewer, times `gain`. Axes after the first count as one."""
    columns, rows = _fans(tensor)["fan_in"], tensor.shape[0]

    def draw(shape: tuple[int, ...], **place: Any) -> Tensor:
        q, r = np.linalg.qr(random.normal((max(rows, columns), min(rows, columns)), dtype=float64).numpy())
        q *= gain * np.sign(np.diagonal(r))  # QR's choice of signs would bias the distribution
        return ops.tensor((q.T if rows < columns else q).reshape(shape), **place)

    return _fill(tensor, draw)
