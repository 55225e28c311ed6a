"""An output layer fused with its loss, so that the logits of a large vocabulary are never all in memory."""

from __future__ import annotations

from typing import Any

from tabane.ir.errors import ShapeError
from tabane.nn.functional.arguments import operand_if_list, wide
from tabane.nn.functional.layers import check_linear, linear
from tabane.nn.functional.losses import LabelLoss, Predictions
from tabane.tensors import functions as ops
from tabane.tensors.compile import checkpoint, compile
from tabane.tensors.core import Tensor

_MOST_CHUNKS = 16
_NARROWEST = 512  # classes. A narrower product is slower for each.
_ALIGNMENT = 64  # chunks start at multiples of this, so that they fill whole register tiles


def _chunk_starts(classes: int) -> list[int]:
    count = max(1, min(_MOST_CHUNKS, classes // _NARROWEST))
    return [i * classes // count // _ALIGNMENT * _ALIGNMENT for i in range(count)]


@checkpoint
def _summary(x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of one chunk's logits, for each row: the log-sum-exp, the label's (0 if that is elsewhere) and the sum."""
    logits = wide(linear(x, weight, bias))
    is_label = labels[..., None] == ops.arange(len(weight), device=labels.device)
    return ops.logsumexp(logits, -1), ops.where(is_label, logits, 0.0).sum(-1), logits.sum(-1)


@compile
def _linear_cross_entropy(input: Any, weight: Any, target: Any, bias: Any, loss: LabelLoss) -> Tensor:
    x, w, b = ops.asarray(input), ops.asarray(weight), None if bias is None else ops.asarray(bias)
    if w.ndim != 2 or not len(w):
        raise ShapeError(f"{loss.name} needs a weight (classes, in) with at least one class, got {w.shape}.")
    check_linear(loss.name, x, w, b)
    classes = len(w)
    labels, counted = loss.read_labels(ops.asarray(target, device=x.device), (*x.shape[:-1], classes))
    # No chunk can tell a bad label from another chunk's, so this look-up is what raises for one.
    labels = ops.take(ops.arange(classes, device=x.device), ops.where(counted, labels, 0), allow_negative=False)
    starts = _chunk_starts(classes)
    biases = [None] * len(starts) if b is None else ops.split(ops.broadcast_to(b, classes), starts[1:])
    chunks = zip(ops.split(w, starts[1:]), biases, starts)
    summaries = [_summary(x, rows, offsets, labels - start) for rows, offsets, start in chunks]
    log_totals, labelled, totals = (ops.stack(each, -1) for each in zip(*summaries))
    log_total = ops.logsumexp(log_totals, -1)
    predictions = Predictions(labelled.sum(-1) - log_total, totals.sum(-1) / classes - log_total, log_total)
    return loss.of(predictions, counted)


def linear_cross_entropy(
    input: Any,
    weight: Any,
    target: Any,
    bias: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> Tensor:
    """`cross_entropy(linear(input, weight, bias), target, axis=-1)`, for an input (..., in) and class indices (...).

    The classes are taken in up to 16 chunks of 512 or more, and the backward pass computes each chunk's logits again.
    That is a third more arithmetic, for a fraction of the memory.
    """
    loss = LabelLoss("linear_cross_entropy", ignore_index, reduction, label_smoothing, z_loss)
    return _linear_cross_entropy(input, weight, operand_if_list(target), bias, loss)
