"""Terms and transforms of the loss that discourage overfitting."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from tabane.ir.errors import ShapeError
from tabane.ir.types import widened
from tabane.optim.optimizer import check_range
from tabane.tensors import functions as ops
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor


@compile
def _total(tensors: list[Tensor], squared: bool) -> Tensor:
    wide = [x.astype(widened(x.dtype)) for x in tensors]
    return functools.reduce(ops.add, [(x * x if squared else abs(x)).sum() for x in wide])


def _listed(name: str, parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not given:
        raise ValueError(f"{name} got no parameters; an iterator of them can be used only once.")
    if others := [x for x in given if not isinstance(x, Tensor)]:
        raise TypeError(f"{name} needs tensors, got a {type(others[0]).__name__}; pass model.parameters().")
    return given


def l1_penalty(parameters: Tensor | Iterable[Tensor]) -> Tensor:
    """The sum of the absolute values of all elements, in float32 or wider. Add a multiple of it to the loss."""
    return _total(_listed("l1_penalty", parameters), False)


def l2_penalty(parameters: Tensor | Iterable[Tensor]) -> Tensor:
    """The sum of the squares of all elements, in float32 or wider. λ times it acts as SGD's `weight_decay` of 2λ."""
    return _total(_listed("l2_penalty", parameters), True)


def flood(loss: Tensor, level: float = 0.0) -> Tensor:
    """|loss − level| + level, so that training climbs whenever a batch's mean loss is below `level`. 0 is off."""
    check_range("flood's level", level)
    if loss.batch_size is not None:
        raise ShapeError(f"flood needs the mean loss, got a hidden batch of {loss.batch_size}; use loss.batch_mean().")
    if loss.size != 1:
        raise ShapeError(f"flood needs the mean loss, got shape {loss.shape}; use loss.mean().")
    return abs(loss - level) + level if level else loss
