"""The functions behind Linear, Embedding, LayerNorm, RMSNorm and Dropout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tabane.ir.errors import DTypeError, ShapeError
from tabane.ir.types import INTEGERS, int64
from tabane.nn.functional.arguments import as_operand, check_probability, narrow, wide
from tabane.tensors import functions as ops, random
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor


def check_linear(name: str, input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if weight.ndim not in (1, 2) or input.shape[-1:] != weight.shape[-1:]:
        raise ShapeError(
            f"{name} needs an input (..., in) and a weight (out, in), got {input.shape} and {weight.shape}."
        )
    if bias is not None and bias.shape not in (weight.shape[:-1], ()):
        raise ShapeError(f"{name} needs a bias of shape {weight.shape[:-1]} for {weight.shape}, got {bias.shape}.")


@compile
def linear(input: Any, weight: Any, bias: Any = None) -> Tensor:
    """input @ weight.T + bias, from (..., in) to (..., out), with a weight of shape (out, in)."""
    x, w, b = ops.asarray(input), ops.asarray(weight), None if bias is None else ops.asarray(bias)
    check_linear("linear", x, w, b)
    return x @ w.T if b is None else x @ w.T + b


def padding_row(padding_idx: int, rows: int) -> int:
    if not -rows <= padding_idx < rows:
        raise IndexError(f"padding_idx must be from {-rows} to {rows - 1}, got {padding_idx}.")
    return padding_idx % rows


@compile
def _embedding(input: Any, weight: Any, padding_idx: int | None) -> Tensor:
    table = ops.asarray(weight)
    ids = ops.asarray(input, device=table.device)
    if table.ndim != 2:
        raise ShapeError(f"embedding(input, weight) needs a weight (rows, width), got shape {table.shape}.")
    if ids.dtype not in INTEGERS:
        raise DTypeError(f"embedding needs integer ids, got {ids.dtype}; convert them with astype(tb.int64).")
    rows = ops.take(table, ids, 0, allow_negative=False)
    if padding_idx is None:
        return rows
    is_padding = ids.astype(int64) == padding_row(padding_idx, len(table))
    return ops.where(is_padding[..., None], rows.detach(), rows)


def embedding(input: Any, weight: Any, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` at the ids in `input`. Negative ids raise, and row `padding_idx` gets no gradient."""
    if isinstance(input, (list, tuple)):
        input = as_operand(input)
    return _embedding(input, weight, padding_idx)


def _normalized_axes(name: str, x: Tensor, normalized_shape: int | Sequence[int], **affine: Any) -> range:
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ShapeError(f"{name} needs an input whose last axes are normalized_shape {shape}, got {x.shape}.")
    for what, given in affine.items():
        if given is not None and (found := ops.asarray(given).shape) != shape:
            raise ShapeError(f"{name} needs a {what} of shape {shape}, got {found}.")
    return range(-len(shape), 0)


@compile
def layer_norm(
    input: Any, normalized_shape: int | Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """Gives the last axes mean 0 and variance 1, then scales and shifts them. Statistics are float32 or wider."""
    x = wide(input)
    axes = _normalized_axes("layer_norm", x, normalized_shape, weight=weight, bias=bias)
    centred = x - x.mean(axes, keepdims=True)
    y = centred * ops.rsqrt((centred * centred).mean(axes, keepdims=True) + eps)
    y = y if weight is None else y * weight
    return narrow(y if bias is None else y + bias, input)


@compile
def rms_norm(input: Any, normalized_shape: int | Sequence[int], weight: Any = None, eps: float | None = None) -> Tensor:
    """Gives the last axes a mean square of 1, then scales them. `eps` defaults to float32's or float64's epsilon."""
    x = wide(input)
    axes = _normalized_axes("rms_norm", x, normalized_shape, weight=weight)
    y = x * ops.rsqrt((x * x).mean(axes, keepdims=True) + (float(np.finfo(x.dtype).eps) if eps is None else eps))
    return narrow(y if weight is None else y * weight, input)


def dropped(input: Any, mask: Tensor, p: float) -> Tensor:
    """Zeros where `mask` is true, as it is with probability `p`. The rest is scaled to keep the expected value."""
    return narrow(ops.where(mask, 0.0, wide(input) * (1 / (1 - p) if p < 1 else 0.0)), input)


@compile
def _dropout(input: Any, p: float) -> Tensor:
    return dropped(input, random.bernoulli(p=p, like=input), p)


def dropout(input: Any, p: float = 0.5, training: bool = True) -> Tensor:
    """Zeroes each element with probability `p`, and scales the others by 1 / (1 - p).

    Every example of a hidden batch gets its own mask. When nothing is to be dropped, no call is recorded.
    """
    check_probability("dropout's p", p)
    return _dropout(input, p) if training and p else +ops.asarray(input)
