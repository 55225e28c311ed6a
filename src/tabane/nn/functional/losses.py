"""Losses, in float32 or wider.

`reduction` is "mean", "sum" or "none", and covers the visible axes. A hidden batch keeps one loss for each example,
for `batch_mean()` to reduce.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from tabane.ir.errors import ShapeError
from tabane.ir.types import FLOATS, bool_
from tabane.nn.functional.activations import logsigmoid
from tabane.nn.functional.arguments import check_fits, check_probability, class_axis, integers_of, operand_if_list, wide
from tabane.tensors import functions as ops
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor

_Loss = TypeVar("_Loss", bound=Callable[..., Tensor])


def loss(formula: _Loss) -> _Loss:
    """Makes one call of a formula, whose target may be a list."""
    compiled = compile(formula)

    @functools.wraps(formula)
    def call(input: Any, target: Any, *args: Any, **kwargs: Any) -> Tensor:
        return compiled(input, operand_if_list(target), *args, **kwargs)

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


def _z_term(log_total: Tensor, z_loss: float) -> Tensor:
    if not z_loss > 0:
        raise ValueError(f"z_loss must be 0 or more, got {z_loss}.")
    return z_loss * ops.square(log_total)


class Predictions(NamedTuple):
    """All that a loss of class indices needs to know of each row's scores."""

    of_label: Tensor  # the label's log-probability
    mean: Tensor  # the mean of the log-probabilities
    log_total: Tensor  # the log-sum-exp of the logits


class LabelLoss(NamedTuple):
    """The settings of a loss of class indices."""

    name: str
    ignore_index: int
    reduction: str
    smoothing: float = 0.0
    z_loss: float = 0.0

    def read_labels(self, target: Tensor, scores: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """The labels of scores of that shape, as int64, and which of them count."""
        labels = integers_of(self.name, "class indices", target, target)
        if labels.shape != scores[:-1]:
            raise ShapeError(
                f"{self.name} needs class indices of shape {scores[:-1]}, one for each row of {scores[-1]} scores, "
                f"got {labels.shape}."
            )
        return labels, labels != self.ignore_index

    def of(self, predictions: Predictions, counted: Tensor, shares: Tensor | None = None) -> Tensor:
        """`shares` are the weights of the labels' classes, if they have any."""
        check_probability("label_smoothing", self.smoothing)

        def weighted(x: Tensor) -> Tensor:
            return x if shares is None else x * shares

        losses = weighted(-predictions.of_label)
        if self.smoothing:
            losses = (1 - self.smoothing) * losses - self.smoothing * predictions.mean
        if self.z_loss:
            losses = losses + weighted(_z_term(predictions.log_total, self.z_loss))
        return _reduced(ops.where(counted, losses, 0.0), self.reduction, weighted(counted.astype(losses.dtype)))

    def of_scores(self, logits: Tensor, log_p: Tensor, target: Tensor, weight: Any) -> Tensor:
        """The loss, given every class's score along the last axis."""
        (_, counted), weights = self.read_labels(target, log_p.shape), _class_weights(self.name, weight, log_p)
        # Selecting fuses with the softmax, which a gather would not; multiplying by a one-hot row turns -inf to NaN.
        chosen = ops.one_hot(target, log_p.shape[-1], bool_, ignore=self.ignore_index)
        mean = (log_p if weights is None else log_p * weights).mean(-1)
        predictions = Predictions(ops.where(chosen, log_p, 0.0).sum(-1), mean, ops.logsumexp(logits, -1))
        return self.of(predictions, counted, None if weights is None else ops.where(chosen, weights, 0.0).sum(-1))


def _times(p: Tensor, log: Tensor) -> Tensor:
    """p·log, where 0·∞ is 0."""
    return p * ops.where((p == 0) & ops.isinf(log), 0.0, log)


def _distribution_loss(x: Tensor, target: Tensor, axis: int, weight: Any, loss: LabelLoss) -> Tensor:
    check_probability("label_smoothing", loss.smoothing)
    if target.shape != x.shape:
        raise ShapeError(
            f"cross_entropy takes a float target as probabilities, which need the input's shape {x.shape}, "
            f"got {target.shape}; class indices must be integers."
        )
    log_p, p = ops.log_softmax(ops.moveaxis(x, axis, -1)), ops.moveaxis(target.astype(x.dtype), axis, -1)
    if loss.smoothing:
        p = p * (1 - loss.smoothing) + loss.smoothing / log_p.shape[-1]
    weights = _class_weights("cross_entropy", weight, log_p)
    p = p if weights is None else p * weights
    losses = -_times(p, log_p).sum(-1)
    if loss.z_loss:
        losses = losses + p.sum(-1) * _z_term(ops.logsumexp(x, axis), loss.z_loss)
    return _reduced(losses, loss.reduction)


@loss
def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    dim: int | None = None,
    axis: int | None = None,
) -> Tensor:
    """The cross-entropy of logits (C,) or (N, C), or of any shape with the classes along `axis`.

    `target` holds class indices, without that axis, or probabilities, with it. Indices out of range raise, except
    `ignore_index`, which adds nothing and is not counted in a mean. The mean of nothing but those is 0.
    `z_loss` adds that multiple of each row's squared log-sum-exp, which keeps the logits from drifting.
    """
    x, settings = wide(input), LabelLoss("cross_entropy", ignore_index, reduction, label_smoothing, z_loss)
    y, axis = ops.asarray(target, device=x.device), class_axis("cross_entropy", x, dim, axis)
    if y.dtype in FLOATS:
        return _distribution_loss(x, y, axis, weight, settings)
    logits = ops.moveaxis(x, axis, -1)
    return settings.of_scores(logits, ops.log_softmax(logits), y, weight)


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
    labels = ops.asarray(target, device=x.device)
    return LabelLoss("nll_loss", ignore_index, reduction).of_scores(log_p, log_p, labels, weight)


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
