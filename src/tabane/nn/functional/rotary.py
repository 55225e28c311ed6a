"""Rotary position embeddings (Su et al., 2021)."""

from __future__ import annotations

from typing import Any

import numpy as np

from tabane.ir.errors import ShapeError
from tabane.ir.types import Array
from tabane.nn.functional.arguments import check_fits, integers_of, narrow, operand_if_list, wide
from tabane.tensors import functions as ops
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor


def rotary_frequencies(width: int, base: float = 10000.0) -> Array:
    """The radians by which each of a head's `width` / 2 pairs turns from one position to the next, in float32."""
    if width < 2 or width % 2 or not base > 0:
        raise ValueError(
            f"rotary_frequencies needs an even width of 2 or more and a base above 0, got {width}, {base}."
        )
    frequencies: Array = base ** (-np.arange(0, width, 2) / width)
    return frequencies.astype(np.float32)


@compile
def _rotary_embedding(input: Any, positions: Any, frequencies: Any, interleaved: bool) -> Tensor:
    x = wide(input)
    rates = ops.asarray(frequencies, x.dtype, x.device)
    if rates.ndim != 1 or x.shape[-1:] != (2 * len(rates),):
        raise ShapeError(
            f"rotary_embedding needs x (..., D) and frequencies (D/2,), got {x.shape} and {rates.shape}; "
            "make them with F.rotary_frequencies(D), and slice x to turn only a part of it."
        )
    at = integers_of("rotary_embedding", "positions", positions, x)
    check_fits("rotary_embedding", "an array of positions", at, x.shape[:-1])
    angles = at[..., None].astype(x.dtype) * rates
    cos, sin = ops.cos(angles), ops.sin(angles)
    a, b = ops.unstack(x.reshape(*x.shape[:-1], len(rates), 2), axis=-1) if interleaved else ops.split(x, 2, -1)
    turned = [a * cos - b * sin, b * cos + a * sin]
    return narrow(ops.stack(turned, -1).reshape(x.shape) if interleaved else ops.concat(turned, -1), input)


def rotary_embedding(x: Any, positions: Any, frequencies: Any, *, interleaved: bool = False) -> Tensor:
    """Turns each pair of features of x (..., L, D) by its position times its frequency.

    The integer `positions` broadcast to (..., L), and `frequencies` is (D/2,). Feature i is paired with i + D/2, as in
    Llama, or if `interleaved` with its neighbour, as in GPT-J. Angles are float32 or wider.
    """
    return _rotary_embedding(x, operand_if_list(positions), operand_if_list(frequencies), interleaved)
