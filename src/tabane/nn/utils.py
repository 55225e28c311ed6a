"""Gradient clipping."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

from tabane.tensors import functions as ops
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor
from tabane.tensors.sharing import sharings_of
from tabane.tensors.variables import Leaf

__all__ = ["clip_grad_norm_", "clip_grad_value_"]


def _gradients(parameters: Leaf | Iterable[Leaf]) -> dict[Leaf, Tensor]:
    given = [parameters] if isinstance(parameters, Tensor) else parameters
    return {p: gradient for p in given if (gradient := p.grad) is not None}


def _replace(parameters: Iterable[Leaf], gradients: list[Tensor]) -> None:
    for parameter, gradient in zip(parameters, gradients):
        parameter._grad = gradient  # it fits already, and the property would record a call for each


def _norm(gradients: list[Tensor], order: float) -> Tensor:
    if not order > 0:
        raise ValueError(f"clip_grad_norm_ needs a norm_type above 0, got {order}.")
    gradients = [g for g in gradients if g.size]
    if not gradients:
        return ops.zeros(())
    if order == math.inf:
        return functools.reduce(ops.maximum, [abs(g).max() for g in gradients])
    return functools.reduce(ops.add, [(g * g if order == 2 else abs(g) ** order).sum() for g in gradients]) ** (
        1 / order
    )


@compile
def _scaled(gradients: list[Tensor], norm: Tensor | None, max_norm: float, order: float) -> tuple[Tensor, list[Tensor]]:
    gradients = [g.detach() for g in gradients]
    norm = _norm(gradients, float(order)) if norm is None else norm
    factor = (max_norm / (norm + 1e-6)).clip(max=1.0)
    return norm, [g * factor.astype(g.dtype) for g in gradients]


@compile
def _compiled_norm(gradients: list[Tensor], order: float) -> Tensor:
    return _norm(gradients, float(order))


def _norm_over_ranks(parameters: list[Any], order: float) -> Tensor | None:
    """None if this rank has all of every gradient. Otherwise each element counts once, wherever it is."""
    if not (split := [sharing for sharing in sharings_of(parameters) if sharing.is_split]):
        return None
    gradients = _gradients(parameters)
    norms = [_compiled_norm([g for p, g in gradients.items() if p.sharing not in split], order)]
    for sharing in split:
        own = [gradients[p] for p in parameters if p in gradients and p.sharing is sharing and sharing.is_primary(p)]
        norms.append(sharing.joint_norm(_compiled_norm(own, order), order))
    return _norm(norms, order)


def clip_grad_norm_(
    parameters: Leaf | Iterable[Leaf], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Scales the gradients so that their joint norm is at most `max_norm`, and returns the norm that they had.

    It records one lazy call, which runs with the optimizer's step. Only `error_if_nonfinite` reads the norm.
    """
    if not max_norm >= 0:
        raise ValueError(f"clip_grad_norm_ needs a max_norm of 0 or more, got {max_norm}.")
    given = list(dict.fromkeys([parameters] if isinstance(parameters, Tensor) else parameters))
    gradients, order = _gradients(given), float(norm_type)
    norm, scaled = _scaled(list(gradients.values()), _norm_over_ranks(given, order), max_norm, order)
    if error_if_nonfinite and not math.isfinite(norm):
        raise RuntimeError(f"the gradients' norm is {norm.item()}, so they cannot be clipped; they are unchanged.")
    _replace(gradients, scaled)
    return norm


@compile
def _clipped(gradients: list[Tensor], limit: float) -> list[Tensor]:
    return [g.detach().clip(-limit, limit) for g in gradients]


def clip_grad_value_(parameters: Leaf | Iterable[Leaf], clip_value: float) -> None:
    """Limits every element of the gradients to [-clip_value, clip_value]."""
    if not clip_value >= 0:
        raise ValueError(f"clip_grad_value_ needs a clip_value of 0 or more, got {clip_value}.")
    gradients = _gradients(parameters)
    _replace(gradients, _clipped(list(gradients.values()), clip_value))
