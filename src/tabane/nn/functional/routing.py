"""The routing of tokens to experts, and the losses that keep it healthy. All of it is float32 or wider.

The losses carry no coefficient. Each covers the visible tokens, or those where `mask` (...) is True, and a hidden batch
keeps one loss for each example.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from tabane.ir.errors import DTypeError, ShapeError
from tabane.ir.types import bool_
from tabane.nn.functional.activations import softplus
from tabane.nn.functional.arguments import wide
from tabane.nn.functional.layers import linear
from tabane.tensors import functions as ops, random
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor
from tabane.tensors.modes import autocast

_LEAST_NOISE = 0.01


class Routing(NamedTuple):
    """A gate's decision for tokens (...)."""

    choices: Tensor  # (..., k): each token's experts, best first
    weights: Tensor  # (..., k): what their outputs are multiplied by
    logits: Tensor  # (..., experts): the router's scores, without noise
    chances: Tensor | None = None  # (..., experts): under noise, the probability of each expert being chosen


def _chances(clean: Tensor, noisy: Tensor, spread: Tensor, k: int) -> Tensor:
    """How likely each expert is to be among the best k, if its own noise alone were drawn again."""
    if k == clean.shape[-1]:
        return ops.ones_like(clean)
    best = ops.topk(noisy, k + 1).values
    last_in, first_out = best[..., k - 1 : k], best[..., k:]
    to_beat = ops.where(noisy > first_out, first_out, last_in)
    return 0.5 * ops.erfc((to_beat - clean) / (spread * math.sqrt(2)))


@compile
def route(input: Any, weight: Any, noise_weight: Any, k: int, normalize: bool) -> Routing:
    """The best `k` experts for each token. A `noise_weight` adds noise of a learned size to the scores first."""
    x = wide(input)
    with autocast(enabled=False):  # rounding would make ties, and flip close choices
        scores = logits = linear(x, wide(weight))
        spread = None if noise_weight is None else softplus(linear(x, wide(noise_weight))) + _LEAST_NOISE
    if spread is not None:
        scores = logits + random.normal(like=logits) * spread
    best, choices = ops.topk(scores, k)
    weights = ops.softmax(best) if normalize else ops.exp(best - ops.logsumexp(scores, -1, keepdims=True))
    return Routing(choices, weights, logits, None if spread is None else _chances(logits, scores, spread, k))


def _token_mean(name: str, x: Tensor, mask: Any) -> Tensor:
    """From (..., n) to (n,)."""
    tokens = tuple(range(x.ndim - 1))
    if mask is None:
        return x.mean(tokens) if tokens else x
    counted = ops.asarray(mask, device=x.device)
    if counted.dtype != bool_:
        raise DTypeError(f"{name} needs a mask of bools, got {counted.dtype}; use mask != 0.")
    if counted.shape != x.shape[:-1]:
        raise ShapeError(f"{name} needs a mask of the tokens' shape {x.shape[:-1]}, got {counted.shape}.")
    counted = counted[..., None]
    total, count = ops.where(counted, x, 0.0), counted.astype(x.dtype)
    return total.sum(tokens) / count.sum(tokens).clip(1.0) if tokens else total


def _by_expert(routing: Routing, values: Tensor) -> Tensor:
    """Spreads a value for each choice (..., k) over all the experts (..., experts)."""
    experts = ops.arange(routing.logits.shape[-1], device=values.device)
    return ops.where(routing.choices[..., None] == experts, values[..., None], 0.0).sum(-2)


def _chosen(routing: Routing) -> Tensor:
    return _by_expert(routing, ops.ones_like(routing.weights))


@compile
def load_balancing_loss(routing: Routing, mask: Any = None) -> Tensor:
    """The number of experts times Σ (an expert's share of the choices) · (its mean probability). Even routing gives 1.

    This is the loss of the Switch Transformer (Fedus et al., 2021). A usual coefficient is 0.01.
    """
    chosen, probability = (
        _token_mean("load_balancing_loss", x, mask) for x in (_chosen(routing), ops.softmax(routing.logits))
    )
    return (chosen * probability).sum() * (len(chosen) / routing.choices.shape[-1])


@compile
def router_z_loss(routing: Routing, mask: Any = None) -> Tensor:
    """The mean squared log-sum-exp of the scores, which keeps them small. A usual coefficient is 0.001."""
    return _token_mean("router_z_loss", ops.square(ops.logsumexp(routing.logits, -1, keepdims=True)), mask)[0]


@compile
def importance_load_loss(routing: Routing, mask: Any = None) -> Tensor:
    """The squared coefficients of variation of the experts' total weights and of their loads (Shazeer et al., 2017).

    Even routing gives 0. The load has a gradient only under a noisy gate. A usual coefficient is 0.01.
    """

    def imbalance(by_token: Tensor) -> Tensor:
        x = _token_mean("importance_load_loss", by_token, mask)
        mean = x.mean()
        return x.var() / ops.where(mean == 0, 1.0, mean * mean)

    load = _chosen(routing) if routing.chances is None else routing.chances
    return imbalance(_by_expert(routing, routing.weights)) + imbalance(load)
