"""Dropping whole channels, or a whole residual branch."""

from __future__ import annotations

from typing import Any

from tabane.nn.functional.arguments import check_probability
from tabane.nn.functional.layers import dropped
from tabane.nn.functional.spatial import Space, for_each_rank
from tabane.tensors import functions as ops, random
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor


def _dropout(space: Space, input: Any, p: float = 0.5, training: bool = True) -> Tensor:
    """Zeroes each channel of (N, C, *sizes) with probability `p`, and scales the others up. N is optional."""
    check_probability(f"{space.name}'s p", p)
    x = ops.asarray(input)
    shape = x.shape[: space.channel_axis(x) + 1] + (1,) * space.rank
    return dropped(x, random.bernoulli(shape, p, like=x), p) if training and p else x


dropout1d, dropout2d, dropout3d = for_each_rank(_dropout)


def check_stochastic_depth(name: str, p: float, mode: str) -> None:
    check_probability(f"{name}'s p", p)
    if mode not in ("row", "batch"):
        raise ValueError(f"{name}'s mode is 'row' or 'batch', got {mode!r}.")


@compile
def _stochastic_depth(input: Any, p: float, mode: str) -> Tensor:
    x = ops.asarray(input)
    if mode == "batch":
        return dropped(x, random.bernoulli((), p, device=x.device), p)
    rows = x.shape[:1] + (1,) * (x.ndim - 1) if x.batch_size is None else ()
    return dropped(x, random.bernoulli(rows, p, like=x), p)


def stochastic_depth(input: Any, p: float, mode: str, training: bool = True) -> Tensor:
    """Zeroes a residual branch with probability `p`, or else scales it by 1 / (1 - p) (Huang et al., 2016).

    Mode "row" draws for each example: along the hidden batch axis, or else along the first. Mode "batch" draws once
    for the call, so it is also the mode for one example with no batch axis.
    """
    check_stochastic_depth("stochastic_depth", p, mode)
    return _stochastic_depth(input, p, mode) if training and p else +ops.asarray(input)
