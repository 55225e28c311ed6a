"""Activations. Their values and gradients stay finite for every finite input."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, cast

from tabane.ir.errors import ShapeError
from tabane.nn.functional.arguments import class_axis, either, narrow, wide
from tabane.tensors import functions as ops
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor

_Settings = ParamSpec("_Settings")


def activation(
    formula: Callable[Concatenate[Tensor, _Settings], Tensor],
) -> Callable[Concatenate[Any, _Settings], Tensor]:
    """Makes one call of a formula, which sees floats of 32 bits or more."""

    @functools.wraps(formula)
    def rounded_once(input: Any, *args: _Settings.args, **kwargs: _Settings.kwargs) -> Tensor:
        return narrow(formula(wide(input), *args, **kwargs), input)

    return cast("Callable[Concatenate[Any, _Settings], Tensor]", compile(rounded_once))


@activation
def leaky_relu(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    return ops.where(input > 0, input, input * negative_slope)


@activation
def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    """Clips to [min_val, max_val]. At the bounds the gradient is 0."""
    if min_val > max_val:
        raise ValueError(f"hardtanh needs min_val <= max_val, got {min_val} and {max_val}.")
    return ops.where(input <= min_val, min_val, ops.where(input >= max_val, max_val, input))


@activation
def relu6(input: Tensor) -> Tensor:
    return hardtanh(input, 0.0, 6.0)


@activation
def hardsigmoid(input: Tensor) -> Tensor:
    return relu6(input + 3) / 6


@activation
def hardswish(input: Tensor) -> Tensor:
    return input * hardsigmoid(input)


@activation
def elu(input: Tensor, alpha: float = 1.0) -> Tensor:
    """x above 0, and alpha·(exp(x) - 1) below."""
    return ops.where(input > 0, input, alpha * ops.expm1(input.clip(max=0.0)))


@activation
def selu(input: Tensor) -> Tensor:
    return 1.0507009873554805 * elu(input, 1.6732632423543772)


@activation
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """x·Φ(x), where Φ is the normal distribution function, or with approximate="tanh" the usual estimate of it."""
    if approximate == "none":
        return input * (0.5 * ops.erfc(input * -math.sqrt(0.5)))  # 1 + erf would cancel in the lower tail
    if approximate != "tanh":
        raise ValueError(f"gelu needs approximate='none' or 'tanh', got {approximate!r}.")
    # (1 + tanh u) / 2 is sigmoid(2u). That saturates long before the cap, which keeps 0·∞ out of the gradient.
    slope = 2 * math.sqrt(2 / math.pi)
    return input * ops.sigmoid(input * ((input * input).clip(max=1e3) * (0.044715 * slope) + slope))


@activation
def silu(input: Tensor) -> Tensor:
    return input * ops.sigmoid(input)


@activation
def logsigmoid(input: Tensor) -> Tensor:
    # One condition picks both terms, so that derivatives of every order are right at 0 too.
    negative = input < 0
    return ops.where(negative, input, 0.0) - ops.log1p(ops.exp(ops.where(negative, input, -input)))


@activation
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta·x)) / beta, and x itself where beta·x is above `threshold`."""
    scaled = input * beta
    return ops.where(scaled > threshold, input, logsigmoid(-scaled) * (-1 / beta))


@activation
def softsign(input: Tensor) -> Tensor:
    return input / (1 + abs(input))


@activation
def mish(input: Tensor) -> Tensor:
    return input * ops.tanh(-logsigmoid(-input))


@activation
def glu(input: Tensor, dim: int | None = None, *, axis: int | None = None) -> Tensor:
    """The first half of an axis, by default the last, times the sigmoid of its second half."""
    axis = either("glu", dim, axis)
    axis = -1 if axis is None else axis
    if -input.ndim <= axis < input.ndim and input.shape[axis] % 2:
        raise ShapeError(f"glu needs an axis of even length, got axis {axis} of {input.shape}.")
    values, gates = ops.split(input, 2, axis)
    return values * ops.sigmoid(gates)


@activation
def softmax(input: Tensor, dim: int | None = None, *, axis: int | None = None) -> Tensor:
    """Over the last axis of a vector or matrix; higher ranks must name the axis. A row of -inf gives zeros."""
    return ops.softmax(input, class_axis("softmax", input, dim, axis))


@activation
def log_softmax(input: Tensor, dim: int | None = None, *, axis: int | None = None) -> Tensor:
    """Over the last axis of a vector or matrix; higher ranks must name the axis."""
    return ops.log_softmax(input, class_axis("log_softmax", input, dim, axis))


@activation
def normalize(
    input: Tensor, p: float = 2.0, dim: int | None = None, eps: float = 1e-12, *, axis: int | None = None
) -> Tensor:
    """x / max(‖x‖ₚ, eps) along an axis: by default axis 1, or the only one."""
    if not p > 0:
        raise ValueError(f"normalize needs p above 0, got {p}.")
    axis = either("normalize", dim, axis)
    axis = min(1, input.ndim - 1) if axis is None else axis
    if p == math.inf:
        return input / abs(input).max(axis=axis, keepdims=True).clip(eps)
    total = (input * input if p == 2 else abs(input) ** p).sum(axis, keepdims=True)
    empty = total == 0  # the root has no finite slope there
    return input / ops.where(empty, eps, (ops.where(empty, 1.0, total) ** (1 / p)).clip(eps))
