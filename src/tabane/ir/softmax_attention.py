"""Attention and its gradient, which are primitives so that a kernel never holds all the scores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tabane.ir.contraction import matmul
from tabane.ir.elementwise import where
from tabane.ir.movement import all_batched, positions
from tabane.ir.node import Node, Primitive
from tabane.ir.reduction import reduce_sum
from tabane.ir.sources import full_like
from tabane.ir.transcendental import exp
from tabane.ir.types import Array, Type


def _scores(q: Array, k: Array, scale: float, causal: bool) -> Array:
    scores: Array = q @ k.mT * q.dtype.type(scale)
    return np.where(np.tri(*scores.shape[-2:], dtype=np.bool_), scores, -np.inf) if causal else scores


def _reference(q: Array, k: Array, v: Array, scale: float, causal: bool) -> tuple[Array, Array]:
    scores = _scores(q, k, scale, causal)
    top = scores.max(-1, keepdims=True)
    weights = np.exp(scores - top)
    total = weights.sum(-1, keepdims=True)
    return weights / total @ v, top + np.log(total)


def _gradient(g: Sequence[Node | None], y: Sequence[Node], q: Node, k: Node, v: Node, **params: Any) -> Sequence[Node]:
    out, log_total = y
    to_out = g[0] or full_like(out, 0)
    baseline = reduce_sum(to_out * out, axes=(out.ndim - 1,))
    return attention_gradient(q, k, v, to_out, log_total, baseline - g[1] if g[1] else baseline, **params).results


# softmax(scale * q @ k.mT) @ v and each query's log-sum-exp, for operands with equal leading axes and no empty axis.
# With `causal`, query i sees keys 0 to i.
attention: Primitive = Primitive(
    "attention",
    infer=lambda q, k, v, scale, causal: [Type((*q.shape[:-1], width), q.dtype) for width in (v.shape[-1], 1)],
    reference=_reference,
    gradient=_gradient,
    batch=lambda size, batched, *operands, **params: attention(*all_batched(size, batched, operands), **params).results,
    heavy=True,
)


def _gradient_reference(
    q: Array, k: Array, v: Array, g: Array, log_total: Array, baseline: Array, scale: float, causal: bool
) -> tuple[Array, Array, Array]:
    weights = np.exp(_scores(q, k, scale, causal) - log_total)
    to_scores = weights * (g @ v.mT - baseline) * q.dtype.type(scale)
    return to_scores @ k, to_scores.mT @ q, weights.mT @ g


def _gradient_expansion(
    q: Node, k: Node, v: Node, g: Node, log_total: Node, baseline: Node, scale: float, causal: bool
) -> list[Node]:
    shifted = matmul(q, k.mT) * scale - log_total
    if causal:
        shifted = where(positions(shifted.shape, q.ndim - 1) <= positions(shifted.shape, q.ndim - 2), shifted, -np.inf)
    weights = exp(shifted)
    to_scores = weights * (matmul(g, v.mT) - baseline) * scale
    return [matmul(to_scores, k), matmul(to_scores.mT, q), matmul(weights.mT, g)]


attention_gradient: Primitive = Primitive(
    "attention_gradient",
    infer=lambda q, k, v, g, log_total, baseline, scale, causal: [q, k, v],
    reference=_gradient_reference,
    batch=lambda size, batched, *xs, **params: attention_gradient(*all_batched(size, batched, xs), **params).results,
    expansion=_gradient_expansion,
    heavy=True,
)
