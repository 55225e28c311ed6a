"""Losses, in float32 or wider.

`reduction` is "mean", "sum" or "none", and covers the visible axes. A hidden batch keeps one loss for each example,
for `batch_mean()` to reduce.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

from tabane.ir.errors import DTypeError, ShapeError
from tabane.ir.types import FLOATS, INTEGERS, bool_, int64
from tabane.nn.functional.activations import logsigmoid
from tabane.nn.functional.arguments import as_operand, check_fits, check_probability, class_axis, wide
from tabane.tensors import functions as ops
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor

_Loss = TypeVar("_Loss", bound=Callable[..., Tensor])


def loss(formula: _Loss) -> _Loss:
    """Makes one call of a formula, whose target may be a list."""
    compiled = compile(formula)

    @functools.wraps(formula)
    def call(input: Any, target: Any, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(target, (list, tuple)):
            target = as_operand(target)
        return compiled(input, target, *args, **kwargs)

    return cast(_Loss, call)


def _total(x: Tensor) -> Tensor:
    return x.sum() if x.ndim else x


def _reduced(losses: Tensor, reduction: str, shares: Tensor | None = None) -> Tensor:
    """A mean divides by the total of `shares`, if given, and is 0 when those are."""
    if reduction == "none":
        return losses
    if reduction == "sum":
        return _total(losses)
    if reduction != "mean":
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}.")
    if shares is None:
        return losses.mean() if losses.ndim else losses
    total = _total(shares)
    return _total(losses) / ops.where(total == 0, 1.0, total)


def _weighted(name: str, losses: Tensor, weight: Any) -> Tensor:
    if weight is None:
        return losses
    weight = ops.asarray(weight)
    check_fits(name, "a weight", weight, losses.shape)
    return losses * wide(weight)


def _paired(name: str, input: Any, target: Any) -> tuple[Tensor, Tensor]:
    x = wide(input)
    y = ops.asarray(target, device=x.device, dtype=x.dtype)
    if y.shape not in (x.shape, ()):
        raise ShapeError(
            f"{name} needs a target of the input's shape {x.shape}, got {y.shape}; "
            "reshape one, or use tb.broadcast_to if every pair is meant."
        )
    return x, y


def _class_weights(name: str, weight: Any, scores: Tensor) -> Tensor | None:
    if weight is None:
        return None
    found = ops.asarray(weight, scores.dtype, scores.device)
    if found.shape != scores.shape[-1:]:
        raise ShapeError(f"{name} needs a weight for each of {scores.shape[-1]} classes, got shape {found.shape}.")
    return found


def _label_loss(
    name: str, log_p: Tensor, labels: Tensor, weight: Any, ignore_index: int, reduction: str, smoothing: float
) -> Tensor:
    """The loss of class indices, given log-probabilities along the last axis."""
    if labels.dtype not in INTEGERS:
        raise DTypeError(f"{name} needs integer class indices, got {labels.dtype}; convert with astype(tb.int64).")
    classes, weights = log_p.shape[-1], _class_weights(name, weight, log_p)
    if labels.shape != log_p.shape[:-1]:
        raise ShapeError(
            f"{name} needs class indices of shape {log_p.shape[:-1]}, one for each row of {classes} scores, "
            f"got {labels.shape}."
        )
    # Selecting fuses with the softmax, which a gather would not; multiplying by a one-hot row would turn -inf to NaN.
    chosen = ops.one_hot(labels, classes, bool_, ignore=ignore_index)
    counted = labels.astype(int64) != ignore_index
    losses = -ops.where(chosen, log_p, 0.0).sum(-1)
    if weights is None:
        shares = counted.astype(log_p.dtype)
    else:
        shares = ops.where(chosen, weights, 0.0).sum(-1)
        losses = losses * shares
    if smoothing:
        spread = -(log_p if weights is None else log_p * weights).mean(-1)
        losses = (1 - smoothing) * losses + smoothing * ops.where(counted, spread, 0.0)
    return _reduced(losses, reduction, shares)


def _times(p: Tensor, log: Tensor) -> Tensor:
    """p·log, where 0·∞ is 0."""
    return p * ops.where((p == 0) & ops.isinf(log), 0.0, log)


def _distribution_loss(x: Tensor, target: Tensor, axis: int, weight: Any, reduction: str, smoothing: float) -> Tensor:
    if target.shape != x.shape:
        raise ShapeError(
            f"cross_entropy takes a float target as probabilities, which need the input's shape {x.shape}, "
            f"got {target.shape}; class indices must be integers."
        )
    log_p, p = ops.log_softmax(ops.moveaxis(x, axis, -1)), ops.moveaxis(target.astype(x.dtype), axis, -1)
    if smoothing:
        p = p * (1 - smoothing) + smoothing / log_p.shape[-1]
    weights = _class_weights("cross_entropy", weight, log_p)
    return _reduced(-_times(p if weights is None else p * weights, log_p).sum(-1), reduction)


@loss
def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dim: int | None = None,
    axis: int | None = None,
) -> Tensor:
    """The cross-entropy of logits (C,) or (N, C), or of any shape with the classes along `axis`.

    `target` holds class indices, without that axis, or probabilities, with it. Indices out of range raise, except
    `ignore_index`, which adds nothing and is not counted in a mean. The mean of nothing but those is 0.
    """
    check_probability("label_smoothing", label_smoothing)
    x = wide(input)
    y, axis = ops.asarray(target, device=x.device), class_axis("cross_entropy", x, dim, axis)
    if y.dtype in FLOATS:
        return _distribution_loss(x, y, axis, weight, reduction, label_smoothing)
    log_p = ops.log_softmax(ops.moveaxis(x, axis, -1))
    return _label_loss("cross_entropy", log_p, y, weight, ignore_index, reduction, label_smoothing)


@loss
def nll_loss(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    dim: int | None = None,
    axis: int | None = None,
) -> Tensor:
    """`cross_entropy` of class indices, for an input that holds log-probabilities."""
    x = wide(input)
    log_p = ops.moveaxis(x, class_axis("nll_loss", x, dim, axis), -1)
    return _label_loss("nll_loss", log_p, ops.asarray(target, device=x.device), weight, ignore_index, reduction, 0.0)


@loss
def mse_loss(input: Any, target: Any, *, reduction: str = "mean") -> Tensor:
    x, y = _paired("mse_loss", input, target)
    return _reduced(ops.square(x - y), reduction)


@loss
def l1_loss(input: Any, target: Any, *, reduction: str = "mean") -> Tensor:
    x, y = _paired("l1_loss", input, target)
    return _reduced(abs(x - y), reduction)


def _huber(error: Tensor, delta: float) -> Tensor:
    near = error.clip(-delta, delta)
    return near * (error - 0.5 * near)


@loss
def huber_loss(input: Any, target: Any, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    """Half the squared error up to `delta`, and a straight line beyond."""
    if not delta > 0:
        raise ValueError(f"huber_loss needs a delta above 0, got {delta}.")
    x, y = _paired("huber_loss", input, target)
    return _reduced(_huber(x - y, delta), reduction)


@loss
def smooth_l1_loss(input: Any, target: Any, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """The absolute error, rounded off within `beta` of 0."""
    if not beta >= 0:
        raise ValueError(f"smooth_l1_loss needs a beta of 0 or more, got {beta}.")
    x, y = _paired("smooth_l1_loss", input, target)
    return _reduced(_huber(x - y, beta) / beta if beta else abs(x - y), reduction)


def _bounded_log(p: Tensor) -> Tensor:
    """log p, but at least -100 and with a slope of at most 1e12, so that a saturated sigmoid stays finite."""
    fixed = p.detach()
    return ops.where(p < 1e-12, ops.log(fixed).clip(-100.0) + (p - fixed) * 1e12, ops.log(p.clip(1e-12)))


@loss
def binary_cross_entropy(input: Any, target: Any, weight: Any = None, *, reduction: str = "mean") -> Tensor:
    """The cross-entropy of probabilities; any outside [0, 1] give NaN. The form with logits is more accurate."""
    p, y = _paired("binary_cross_entropy", input, target)
    losses = -(y * _bounded_log(p) + (1 - y) * _bounded_log(1 - p))
    return _reduced(_weighted("binary_cross_entropy", losses, weight), reduction)


@loss
def binary_cross_entropy_with_logits(
    input: Any, target: Any, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
) -> Tensor:
    """The cross-entropy of sigmoid(input). `pos_weight` scales the term of the positive class."""
    name = "binary_cross_entropy_with_logits"
    x, y = _paired(name, input, target)
    losses = -(_weighted(name, _times(y, logsigmoid(x)), pos_weight) + _times(1 - y, logsigmoid(-x)))
    return _reduced(_weighted(name, losses, weight), reduction)


@loss
def kl_div(input: Any, target: Any, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """target·(log target - input), for an input of log-probabilities.

    The divergence itself is reduction="batchmean": the sum, divided by the length of the batch axis if there is one.
    """
    log_q, y = _paired("kl_div", input, target)
    absent = y == (-math.inf if log_target else 0.0)
    p, log_p = (ops.exp(y), y) if log_target else (y, ops.log(ops.where(absent, 1.0, y)))
    losses = p * ops.where(absent, 0.0, log_p - log_q)
    if reduction == "batchmean":
        return _total(losses) / (len(losses) if losses.ndim > 1 else 1)
    return _reduced(losses, reduction)
