"""Scaled dot-product attention."""

from __future__ import annotations

import functools
import math
from typing import Any

from tabane.ir.errors import DTypeError, ShapeError
from tabane.ir.types import FLOATS, bool_
from tabane.nn.functional.arguments import check_fits, check_probability, wide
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


def _in_groups(x: Tensor, groups: int, what: str) -> Tensor:
    """Splits axis -3, the heads, into (groups, heads in each). An axis that is only broadcast stays so."""
    if x.ndim < 3:
        return x
    *lead, heads, length, width = x.shape
    if heads != 1 and (not groups or heads % groups):
        raise ShapeError(f"{_NAME} with enable_gqa needs {what} whose heads form {groups} groups, got {x.shape}.")
    return x.reshape(*lead, *((1, 1) if heads == 1 else (groups, heads // groups)), length, width)


def _for_each_query(given: Any, batch_axes: int) -> Tensor:
    """A number for each sequence of the batch, with axes to broadcast over heads and queries."""
    x = ops.asarray(given)
    if x.ndim > batch_axes:
        raise ShapeError(f"{_NAME} needs one length or offset, or one for each sequence, got shape {x.shape}.")
    return x.reshape(*x.shape, *(1,) * (batch_axes - x.ndim + 2)) if x.ndim else x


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
    window: int | None = None,
    key_lengths: Any = None,
    query_offset: Any = None,
) -> Tensor:
    """softmax(scale · query @ key.mT) @ value, from (..., L, E), (..., S, E) and (..., S, V) to (..., L, V).

    The scores are never stored, and keys that the last three arguments or `is_causal` hide cost no time. A query that
    sees no key gives zeros and gets no gradient.

    Args:
        attn_mask: broadcasts to (..., L, S). True where a query may attend, or floats to add to the scores.
        is_causal: the query at position i sees only keys 0 to i.
        enable_gqa: key and value may have fewer heads (axis -3) than the query.
        window: it sees only keys fewer than so many positions from its own.
        key_lengths: how many keys each sequence of a padded batch (batch, heads, S, E) has.
        query_offset: the first query's position, as one number or one for each sequence. For a key-value cache.
    """
    check_probability("dropout_p", dropout_p)
    q, k, v = map(ops.asarray, (query, key, value))
    if min(q.ndim, k.ndim, v.ndim) < (3 if enable_gqa else 2):
        axes = "(..., heads, length, width)" if enable_gqa else "(..., length, width)"
        raise ShapeError(f"{_NAME} needs a query, key and value {axes}, got {q.shape}, {k.shape} and {v.shape}.")
    limits = _limits(q, is_causal, window, key_lengths, query_offset)
    mask = None if attn_mask is None else ops.asarray(attn_mask)
    if not enable_gqa:
        return ops.attention(q, k, v, scale=scale, mask=mask, dropout=dropout_p, **limits)
    groups = k.shape[-3]
    if q.shape[-3] < groups:
        raise ShapeError(
            f"{_NAME} with enable_gqa needs no more heads of keys than of queries, got {k.shape} and {q.shape}."
        )
    q, k, v = (_in_groups(x, groups, what) for x, what in ((q, "a query"), (k, "a key"), (v, "a value")))
    mask = None if mask is None else _in_groups(mask, groups, "a mask")
    limits = {name: ops.expand_dims(x, -2) if x.ndim else x for name, x in limits.items()}
    if q.shape[-2] > 1:
        return ops.attention(q, k, v, scale=scale, mask=mask, dropout=dropout_p, **limits).flatten(-4, -3)
    # With one query, a group's heads take the place of the queries, so that its keys are read once.
    mask = mask.swapaxes(-2, -3) if mask is not None and mask.ndim > 2 else mask
    found = ops.attention(q.swapaxes(-2, -3), k, v, scale=scale, mask=mask, dropout=dropout_p, **limits)
    return found.swapaxes(-2, -3).flatten(-4, -3)


def _limits(q: Tensor, is_causal: bool, window: int | None, key_lengths: Any, query_offset: Any) -> dict[str, Any]:
    """The range of keys that each query sees, as arguments of `tb.attention`."""
    if window is not None and window < 1:
        raise ValueError(f"{_NAME} needs a window of 1 or more, got {window}.")
    batch_axes, positions = max(q.ndim - 3, 0), ops.arange(q.shape[-2], device=q.device)
    if query_offset is not None:
        positions = positions + _for_each_query(query_offset, batch_axes)
    stops = [] if key_lengths is None else [_for_each_query(key_lengths, batch_axes)]
    if is_causal or window is not None:
        stops.append(positions + (1 if is_causal else window))
    limits = {} if window is None else {"first_key": positions - (window - 1)}
    return limits | ({"stop_key": functools.reduce(ops.minimum, stops)} if stops else {})
