"""Attention and its gradient, which are primitives so that a kernel never holds all the scores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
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


def _by_segment(rule: Callable[..., tuple[Array, ...]], of_keys: tuple[bool, ...]) -> Callable[..., Any]:
    """Extends a NumPy rule to packed examples. `of_keys` says which operands have a row for each key."""

    def reference(*operands: Array, **params: Any) -> Any:
        operands, starts = operands[: len(of_keys)], operands[len(of_keys) :]
        if not starts:
            return rule(*operands, **params)
        pieces = [np.split(x, starts[is_keys][1:-1], -2) for x, is_keys in zip(operands, of_keys)]
        return [np.concatenate(parts, -2) for parts in zip(*(rule(*each, **params) for each in zip(*pieces)))]

    return reference


def _reference(q: Array, k: Array, v: Array, scale: float, causal: bool) -> tuple[Array, Array]:
    scores = _scores(q, k, scale, causal)
    top = scores.max(-1, keepdims=True)
    weights = np.exp(scores - top)
    total = weights.sum(-1, keepdims=True)
    return weights / total @ v, top + np.log(total)


def _gradient(g: Sequence[Node | None], y: Sequence[Node], *operands: Node, **params: Any) -> list[Node | None]:
    (q, k, v, *starts), (out, log_total) = operands, y
    to_out = g[0] or full_like(out, 0)
    baseline = reduce_sum(to_out * out, axes=(out.ndim - 1,))
    found = attention_gradient(q, k, v, to_out, log_total, baseline - g[1] if g[1] else baseline, *starts, **params)
    return [*found.results, *[None] * len(starts)]


# softmax(scale * q @ k.mT) @ v and each query's log-sum-exp, for operands with equal leading axes and no empty axis.
# With `causal`, query i sees keys 0 to i. Two more operands make the rows those of several examples, each attending
# within itself: where each one's queries start, and where its keys do, both followed by the total.
attention: Primitive = Primitive(
    "attention",
    infer=lambda q, k, v, *starts, scale, causal: [Type((*q.shape[:-1], width), q.dtype) for width in (v.shape[-1], 1)],
    reference=_by_segment(_reference, (False, True, True)),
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
    infer=lambda q, k, v, g, log_total, baseline, *starts, scale, causal: [q, k, v],
    reference=_by_segment(_gradient_reference, (False, True, True, False, False, False)),
    batch=lambda size, batched, *xs, **params: attention_gradient(*all_batched(size, batched, xs), **params).results,
    expansion=_gradient_expansion,
    heavy=True,
)
