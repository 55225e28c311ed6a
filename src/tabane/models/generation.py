"""Sampling text from a language model."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

import tabane as tb
from tabane.ir.types import Array
from tabane.models.gpt import GPT

_NEVER = -1e4  # a log-probability that no draw reaches


def generate(
    model: GPT, prompt: Iterable[int], count: int, *, temperature: float = 1.0, top_k: int | None = None
) -> Iterator[int]:
    """The `count` tokens that follow `prompt`, each computed when it is asked for. `tb.seed` makes them repeatable.

    Temperature 0 always takes the likeliest token. With `top_k`, only that many of the likeliest can be drawn.
    """
    recent = deque(map(int, prompt), maxlen=model.config.context)
    if not recent:
        raise ValueError("generate needs a prompt of at least one token.")
    if not 0 <= temperature < math.inf:
        raise ValueError(f"generate needs a finite temperature of 0 or more, got {temperature}.")
    if count < 0 or (top_k is not None and top_k < 1):
        raise ValueError(f"generate needs a count of 0 or more and a top_k of 1 or more, got {count} and {top_k}.")

    def extend() -> int:
        recent.append(_choose(_next_logits(model, recent), temperature, top_k))
        return recent[-1]

    return (extend() for _ in range(count))


@tb.no_grad()
def _next_logits(model: GPT, tokens: deque[int]) -> Array:
    # One shape for every length, so one compilation. Attention is causal, so the padding changes nothing.
    padded = np.pad(np.array(tokens), (0, model.config.context - len(tokens)))
    logits: Array = model(padded)[len(tokens) - 1].numpy().astype(np.float64)
    if not np.isfinite(logits).all():
        raise FloatingPointError("the model's logits are not finite; its weights have diverged.")
    return logits


def _choose(logits: Array, temperature: float, top_k: int | None) -> int:
    if temperature == 0:
        return int(logits.argmax())
    scores = np.maximum(logits - logits.max(), _NEVER * temperature) / temperature  # cannot overflow
    if top_k is not None:
        scores[np.argsort(-logits, kind="stable")[top_k:]] = _NEVER
    return int(tb.random.categorical(scores))
