"""Scaled dot-product attention."""

from __future__ import annotations

import functools
from typing import Any

from tabane import ir
from tabane.ir.errors import ShapeError
from tabane.ir.types import Shape
from tabane.nn.functional.arguments import check_fits, check_probability, check_sizes, integers_of, operand_if_list
from tabane.tensors import functions as ops
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor

_NAME = "scaled_dot_product_attention"


def _queries_shape(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> Shape:
    """The result's shape without its last axis, (..., L)."""
    own = 3 if grouped else 2
    got = f"got {q.shape}, {k.shape} and {v.shape}"
    if min(q.ndim, k.ndim, v.ndim) < own or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        lead = "..., heads" if grouped else "..."
        raise ShapeError(f"{_NAME} needs queries ({lead}, L, E), keys ({lead}, S, E) and values ({lead}, S, V), {got}.")
    if grouped and (k.shape[-3] != v.shape[-3] or not 0 < k.shape[-3] <= q.shape[-3] or q.shape[-3] % k.shape[-3]):
        raise ShapeError(
            f"{_NAME} with enable_gqa needs as many heads (axis -3) of values as of keys, "
            f"and a multiple of that of queries, {got}."
        )
    try:
        return ir.broadcast_shapes(_NAME, *(x.shape[:-own] for x in (q, k, v))) + q.shape[-own:-1]
    except ShapeError:
        remedy = "" if grouped else "; for fewer heads of keys than of queries, pass enable_gqa=True"
        raise ShapeError(f"{_NAME} needs leading axes that broadcast, {got}{remedy}.") from None


def _for_each_sequence(what: str, given: Any, q: Tensor, queries: Shape) -> Tensor:
    """Integers for the first of the leading axes, with more axes to broadcast over the others and the queries."""
    x, lead = integers_of(_NAME, what, given, q), queries[:-1]
    if x.ndim > len(lead) or any(a not in (1, b) for a, b in zip(x.shape, lead)):
        raise ShapeError(
            f"{_NAME} needs {what} to be one number, or to have the first of the leading axes {lead}, "
            f"got shape {x.shape}."
        )
    return x.reshape(*x.shape, *(1,) * (len(queries) - x.ndim)) if x.ndim else x


def _key_ranges(
    q: Tensor, queries: Shape, is_causal: bool, window: int | None, key_lengths: Any, query_offset: Any
) -> dict[str, Tensor]:
    """The keys that each query sees, as arguments of `tb.attention`."""
    positions, ranges, stops = ops.arange(queries[-1], device=q.device), {}, []
    if query_offset is not None:
        positions = positions + _for_each_sequence("query_offset", query_offset, q, queries)
    if key_lengths is not None:
        stops.append(_for_each_sequence("key_lengths", key_lengths, q, queries))
    if window is not None:
        check_sizes(_NAME, window=window)
        ranges["first_key"] = positions - (window - 1)
    if is_causal or window is not None:
        stops.append(positions + (1 if is_causal else window))
    return ranges | ({"stop_key": functools.reduce(ops.minimum, stops)} if stops else {})


def _in_groups(x: Tensor, axis: int, groups: int, swapped: bool) -> Tensor:
    """Splits the heads at `axis`, if x has them, into (groups, heads in each). `swapped` moves the latter one later."""
    if x.ndim < -axis:
        return x
    heads = (1, 1) if x.shape[axis] == 1 else (groups, x.shape[axis] // groups)
    x = x.reshape(*x.shape[:axis], *heads, *x.shape[axis + 1 :])
    return x.swapaxes(axis, axis + 1) if swapped else x


@compile
def _attend(
    operands: tuple[Any, ...], mask: Any, dropout: float, scale: float | None, grouped: bool, *limits: Any
) -> Tensor:
    check_probability("dropout_p", dropout)
    q, k, v = map(ops.asarray, operands)
    queries = _queries_shape(q, k, v, grouped)
    extras = _key_ranges(q, queries, *limits)
    if mask is not None:
        extras["mask"] = ops.asarray(mask, device=q.device)
        check_fits(_NAME, "a mask", extras["mask"], (*queries, k.shape[-2]))
    # With one query, a group's heads take the place of the queries, so that its keys are read once.
    heads_as_queries = grouped and queries[-1] == 1
    if grouped:
        split = functools.partial(_in_groups, groups=k.shape[-3], swapped=heads_as_queries)
        extras = {name: split(x, -3 if name == "mask" else -2) for name, x in extras.items()}
        q, k, v = split(q, -3), ops.expand_dims(k, -3), ops.expand_dims(v, -3)
    found = ops.attention(q, k, v, causal=False, scale=scale, dropout=dropout, **extras)
    return found.reshape(*queries, v.shape[-1])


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

    The scores are never stored, and keys that `is_causal`, `window` or `key_lengths` hide cost no time. A query sees
    the keys that every argument allows. One that sees none gives zeros and gets no gradient.

    Args:
        attn_mask: broadcasts to (..., L, S). True where a query may attend, or floats to add to the scores.
        is_causal: the query at position i sees only keys 0 to i.
        enable_gqa: key and value may have fewer heads (axis -3) than the query.
        window: a query sees only keys fewer than so many positions from its own.
        key_lengths: how many keys count, before the padding. One number, or one for each sequence: an array with the
            first of the leading axes, such as (batch,) for keys (batch, heads, S, E).
        query_offset: the first query's position, given likewise. For a key-value cache.
    """
    limits = is_causal, window, operand_if_list(key_lengths), operand_if_list(query_offset)
    return _attend((query, key, value), attn_mask, dropout_p, scale, enable_gqa, *limits)
