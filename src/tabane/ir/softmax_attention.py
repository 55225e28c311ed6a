"""Attention and its gradient, which are primitives so that a kernel never holds all the scores.

The operands have equal leading axes and no empty axis. After those that are always there come the fields of `Extras`
that the parameter `given` names. Dropout numbers the keys from the parameter `offset`, if there is one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from tabane.ir.contraction import matmul
from tabane.ir.elementwise import equal, where
from tabane.ir.interpreter import interpreted
from tabane.ir.movement import all_batched, positions
from tabane.ir.node import Node, Primitive
from tabane.ir.random import threefry
from tabane.ir.reduction import reduce_max, reduce_sum
from tabane.ir.sources import full_like
from tabane.ir.transcendental import exp, log
from tabane.ir.types import Array, Type, bool_, uint32

_Operand = TypeVar("_Operand")


class Extras(NamedTuple, Generic[_Operand]):
    first: _Operand | None = None  # int64 (..., queries, 1): the first key that each query sees
    stop: _Operand | None = None  # likewise, one past the last
    mask: _Operand | None = None  # (..., queries, keys): bools that are True where it sees, or floats to add
    seeds: _Operand | None = None  # int64 (..., queries, 1): the key of each query's dropout
    # With these, the rows are those of several examples, each attending within itself and counting its own keys.
    query_starts: _Operand | None = None  # where each example's queries start, followed by their total
    key_starts: _Operand | None = None

    def given(self) -> dict[str, _Operand]:
        return {name: x for name, x in zip(self._fields, self) if x is not None}


def extras_of(operands: Sequence[_Operand], given: Sequence[str]) -> Extras[_Operand]:
    return Extras(**dict(zip(given, operands[len(operands) - len(given) :])))


def dropout_rule(dropout: float) -> tuple[int, float]:
    """A weight is kept if the low 32 of its random bits exceed the first, and is then multiplied by the second."""
    return min(round(dropout * 2**32), 2**32 - 1), 1 / (1 - dropout) if dropout < 1 else 0


def _scores(q: Node, k: Node, extras: Extras[Node], scale: float) -> Node:
    scores = matmul(q, k.mT) * scale
    keys = positions(scores.shape, scores.ndim - 1)
    if mask := extras.mask:
        is_bool = mask.dtype == bool_
        scores = where(mask, scores, -math.inf) if is_bool else where(equal(mask, -math.inf), mask, scores + mask)
    if extras.first:
        scores = where(keys >= extras.first, scores, -math.inf)
    return where(keys < extras.stop, scores, -math.inf) if extras.stop else scores


def _dropped(x: Node, extras: Extras[Node], dropout: float, offset: int) -> Node:
    if not extras.seeds:
        return x
    threshold, gain = dropout_rule(dropout)
    return where(
        threefry(extras.seeds, positions(x.shape, x.ndim - 1) + offset).astype(uint32) > threshold, x * gain, 0
    )


def _finite(shift: Node) -> Node:
    """A query that sees no key has nothing to shift by."""
    return where(equal(shift, -math.inf), 0, shift)


def _expansion(
    q: Node, k: Node, v: Node, *rest: Node, scale: float, dropout: float, given: tuple[str], offset: int = 0
) -> list[Node]:
    extras, last = extras_of(rest, given), (q.ndim - 1,)
    scores = _scores(q, k, extras, scale)
    top = _finite(reduce_max(scores, axes=last))
    total = reduce_sum(weights := exp(scores - top), axes=last)
    return [matmul(_dropped(weights / where(equal(total, 0), 1, total), extras, dropout, offset), v), top + log(total)]


def _weights_and_slopes(
    *operands: Node, scale: float, dropout: float, given: tuple[str], offset: int = 0
) -> tuple[Node, Node]:
    """What multiplied the values, and the cotangent of the scores."""
    (q, k, v, g, log_total, baseline), extras = operands[:6], extras_of(operands, given)
    weights = exp(_scores(q, k, extras, scale) - _finite(log_total))
    return _dropped(weights, extras, dropout, offset), weights * (
        _dropped(matmul(g, v.mT), extras, dropout, offset) - baseline
    )


def _gradient_expansion(q: Node, k: Node, v: Node, g: Node, *rest: Node, **params: Any) -> list[Node]:
    weights, slopes = _weights_and_slopes(q, k, v, g, *rest, **params)
    slopes = slopes * params["scale"]
    return [matmul(slopes, k), matmul(slopes.mT, q), matmul(weights.mT, g)]


def _by_example(expansion: Callable[..., list[Node]]) -> Callable[..., list[Array]]:
    """The NumPy rule of an expansion, extended to packed examples."""

    def reference(*operands: Array, given: tuple[str, ...], **params: Any) -> list[Array]:
        extras = extras_of(operands, given)
        if extras.query_starts is None or extras.key_starts is None:
            return interpreted(functools.partial(expansion, given=given, **params), operands)
        starts = [extras.key_starts if i in (1, 2) else extras.query_starts for i in range(len(operands) - 2)]
        pieces = [np.split(x, at[1:-1], -2) for x, at in zip(operands, starts)]
        found = (reference(*each, given=given[:-2], **params) for each in zip(*pieces))
        return [np.concatenate(parts, -2) for parts in zip(*found)]

    return reference


def _gradient(g: Sequence[Node | None], y: Sequence[Node], *operands: Node, **params: Any) -> list[Node | None]:
    (q, k, v, *rest), (out, log_total) = operands, y
    to_out = g[0] or full_like(out, 0)
    baseline = reduce_sum(to_out * out, axes=(out.ndim - 1,))
    needed = q, k, v, to_out, log_total, baseline - g[1] if g[1] else baseline, *rest
    # Only a bias that is being learned needs all the slopes at once.
    to_rest = [_weights_and_slopes(*needed, **params)[1] if name == "mask" else None for name in params["given"]]
    return [*attention_gradient(*needed, **params).results, *to_rest]


# softmax(scale * q @ k.mT) @ v, and each query's log-sum-exp. A query that sees no key gives zeros and -inf.
attention: Primitive = Primitive(
    "attention",
    infer=lambda q, k, v, *rest, **params: [Type((*q.shape[:-1], width), q.dtype) for width in (v.shape[-1], 1)],
    reference=_by_example(_expansion),
    gradient=_gradient,
    batch=lambda size, batched, *operands, **params: attention(*all_batched(size, batched, operands), **params).results,
    heavy=True,
)

# From q, k, v, the output's cotangent, the log-sum-exps and each query's cotangent · output, to those of q, k and v.
attention_gradient: Primitive = Primitive(
    "attention_gradient",
    infer=lambda q, k, v, *rest, **params: [q, k, v],
    reference=_by_example(_gradient_expansion),
    batch=lambda size, batched, *xs, **params: attention_gradient(*all_batched(size, batched, xs), **params).results,
    expansion=_gradient_expansion,
    heavy=True,
)
