"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

from tabane.ir.errors import DTypeError, ShapeError
from tabane.ir.types import FLOATS, bool_
from tabane.nn.functional.arguments import check_fits, check_probability, narrow, wide
from tabane.nn.functional.layers import dropout
from tabane.tensors import functions as ops
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor

_NAME = "scaled_dot_product_attention"


def attention_weights(query: Tensor, key: Tensor, mask: Any, is_causal: bool, scale: float | None) -> Tensor:
    """How much each query takes from each key, (..., L, S), in float32 or wider."""
    scores = wide(query) @ wide(key).mT * (1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale)
    if mask is not None:
        mask = ops.asarray(mask)
        if mask.dtype != bool_ and mask.dtype not in FLOATS:
            raise DTypeError(f"{_NAME} needs a mask of bools, or of floats to add, got {mask.dtype}; use mask != 0.")
        check_fits(_NAME, "a mask", mask, scores.shape)
        scores = ops.where(mask, scores, -math.inf) if mask.dtype == bool_ else scores + mask.astype(scores.dtype)
    if is_causal:
        queries, keys = (ops.arange(length, device=scores.device) for length in scores.shape[-2:])
        scores = ops.where(keys <= queries[:, None], scores, -math.inf)
    return ops.softmax(scores)


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """Repeats each head of keys or values for the group of query heads that share it."""
    if min(x.ndim, query.ndim) < 3 or not x.shape[-3] or query.shape[-3] % x.shape[-3]:
        raise ShapeError(
            f"{_NAME} with enable_gqa needs heads on axis -3 whose number divides that of the query's, "
            f"got {x.shape} for a query of {query.shape}."
        )
    *lead, heads, length, width = x.shape
    repeated = ops.broadcast_to(ops.expand_dims(x, -3), (*lead, heads, query.shape[-3] // heads, length, width))
    return repeated.flatten(-4, -3)


@compile
def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """softmax(scale · query @ key.mT) @ value, from (..., L, E), (..., S, E) and (..., S, V) to (..., L, V).

    `attn_mask` broadcasts to (..., L, S): True where a query may attend, or floats to add to the scores. With
    `is_causal`, query i sees only keys 0 to i. A query that sees no key gives zeros and gets no gradient. With
    `enable_gqa`, key and value may have fewer heads (axis -3). Without a mask or dropout, the scores are never stored.
    """
    check_probability("dropout_p", dropout_p)
    q, k, v = map(ops.asarray, (query, key, value))
    if enable_gqa:
        k, v = _for_each_head(k, q), _for_each_head(v, q)
    fused = ops.attention(q, k, v, causal=is_causal, scale=scale)  # checks the shapes; if unused, it never runs
    if attn_mask is None and not dropout_p:
        return fused
    return narrow(dropout(attention_weights(q, k, attn_mask, is_causal, scale), dropout_p) @ wide(v), fused)
