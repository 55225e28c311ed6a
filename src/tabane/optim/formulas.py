"""The update formulas, which primitiv's dialect shares. Each assigns the state that it is given."""

from __future__ import annotations

import math

import numpy as np

from tabane.tensors import functions as ops
from tabane.tensors.core import Tensor
from tabane.tensors.variables import Variable

Shares = tuple[float, float]


def shares(decay: float) -> Shares:
    """The weights of a running mean's old value and of the new one. float32 would take the second too coarsely."""
    return float(decay), 1 - float(decay)


def penalized(gradient: Tensor, weight: Tensor, decay: float | None, maximize: bool) -> Tensor:
    """The gradient of what is minimized, with the L2 penalty's."""
    if maximize:
        gradient = -gradient
    return gradient if decay is None else gradient + weight * decay


def descended(weight: Tensor, direction: Tensor, rate: float, shrink: float | None = None) -> Tensor:
    """The weight after a step against `direction`. Decoupled weight decay multiplies it by `shrink` first."""
    return (weight if shrink is None else weight * shrink) - direction * rate


def _without_dust(x: Tensor, margin: int) -> Tensor:
    """State whose gradient has stopped would decay into subnormals, which are slow and move no weight."""
    return ops.where(abs(x) < float(np.finfo(x.dtype).tiny) * margin, 0.0, x)


def running_sum(total: Variable, x: Tensor, momentum: float) -> Tensor:
    return total.assign(_without_dust(total * momentum + x, 2**24))


def running_mean(mean: Variable, x: Tensor, decay: Shares) -> Tensor:
    return mean.assign(_without_dust(mean + (x - mean) * decay[1], 2**24))


def looking_ahead(mean: Variable, x: Tensor, decay: Shares) -> Tensor:
    """Nesterov's form of `running_mean`: where it would be after another `x`."""
    return running_mean(mean, x, decay) * decay[0] + x * decay[1]


def running_square(square: Variable, x: Tensor, decay: Shares) -> Tensor:
    return square.assign(_without_dust(square * decay[0] + x * decay[1] * x, 1))


def _over_root(x: Tensor, square: Tensor, eps: float) -> Tensor:
    return x / (ops.sqrt(square) + eps)


def adagrad(gradient: Tensor, total: Variable, eps: float) -> Tensor:
    """This and the functions below return a direction for `descended`."""
    return _over_root(gradient, total.assign(total + gradient * gradient), eps)


def rmsprop(gradient: Tensor, square: Variable, alpha: Shares, eps: float, mean: Variable | None = None) -> Tensor:
    spread = running_square(square, gradient, alpha)
    if mean is not None:  # rounding can take the variance of a steady gradient below zero
        spread = ops.maximum(spread - ops.square(running_mean(mean, gradient, alpha)), 0)
    return _over_root(gradient, spread, eps)


def adadelta(gradient: Tensor, square: Variable, moved: Variable, rho: Shares, eps: float) -> Tensor:
    direction = gradient * ops.sqrt((moved + eps) / (running_square(square, gradient, rho) + eps))
    running_square(moved, direction, rho)
    return direction


def adam_corrected(lr: float, beta1: float, beta2: float, eps: float, step: int) -> tuple[float, float]:
    """The rate and eps with both bias corrections folded in, which leaves the kernel one root and one division."""
    root = math.sqrt(1 - beta2**step)
    return lr * root / (1 - beta1**step), eps * root


def adam(
    gradient: Tensor,
    mean: Variable,
    square: Variable,
    beta1: Shares,
    beta2: Shares,
    eps: float,
    peak: Variable | None = None,
) -> Tensor:
    spread = running_square(square, gradient, beta2)
    if peak is not None:
        spread = peak.assign(ops.maximum(peak, spread))
    return _over_root(running_mean(mean, gradient, beta1), spread, eps)
