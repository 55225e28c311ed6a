"""Primitives that combine elements along axes: reductions, running totals and sorting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tabane.ir.elementwise import Elementwise, add, equal, is_nan, maximum, minimum, multiply, where
from tabane.ir.errors import ShapeError
from tabane.ir.movement import broadcast, concat, flipped, positions, replaced, slice
from tabane.ir.node import Node, Primitive
from tabane.ir.sources import full
from tabane.ir.types import FLOATS, INTEGERS, Array, DType, Shape, Type, int64, widened


@dataclass(eq=False, repr=False, kw_only=True)
class Reduction(Primitive):
    """Folds `combine` over the sorted `axes`, which stay in the result with size 1."""

    combine: Elementwise
    identity: Callable[[DType], Any]

    def __call__(self, *operands: Node, **params: Any) -> Node:
        (x,) = operands
        return Primitive.__call__(self, x.astype(widened(x.dtype)), **params).astype(x.dtype)


def _reduction(
    name: str,
    ufunc: np.ufunc,
    combine: Elementwise,
    identity: Callable[[DType], Any],
    gradient: Callable[..., Node],
) -> Reduction:
    def kept(shape: Shape, axes: Shape) -> Shape:
        return tuple(1 if axis in axes else size for axis, size in enumerate(shape))

    def infer(x: Type, axes: Shape) -> Type:
        if ufunc.identity is None and any(x.shape[axis] == 0 for axis in axes):
            raise ShapeError(f"{name} needs at least one element, got shape {x.shape} with axes {axes}.")
        return Type(kept(x.shape, axes), x.dtype)

    def reference(x: Array, axes: Shape) -> Array:
        # NumPy adds naively along leading axes, and the oracle must not be the less accurate side.
        total: Array = ufunc.reduce(x, axes, np.float64 if x.dtype in FLOATS else x.dtype, keepdims=True)
        return total.astype(x.dtype)

    primitive: Reduction = Reduction(
        f"reduce_{name}",
        infer,
        reference,
        gradient=lambda g, y, x, axes: [gradient(g, y, x, axes)],
        batch=lambda size, batched, x, axes: primitive(x, axes=tuple(axis + 1 for axis in axes)),
        simplify=lambda x, axes: None if axes else x,
        heavy=True,
        combine=combine,
        identity=identity,
    )
    return primitive


def _extremum_gradient(g: Node, y: Node, x: Node, axes: Shape) -> Node:
    """Ties share the gradient equally."""
    wins = equal(x, y) | is_nan(x)
    return where(wins, g / reduce_sum(wins.astype(g.dtype), axes=axes), 0)


def _product_gradient(g: Node, y: Node, x: Node, axes: Shape) -> Node:
    """The product of all the other elements, found without dividing so that zeros are right."""
    for axis in axes:
        before = _shifted(cumprod(x, axis=axis), axis, 1, 1)
        after = flipped(_shifted(cumprod(flipped(x, axis), axis=axis), axis, 1, 1), axis)
        g = g * before * after
        x = reduce_prod(x, axes=(axis,))
    return g


def _lowest(dtype: DType) -> Any:
    return -math.inf if dtype in FLOATS else np.iinfo(dtype).min if dtype in INTEGERS else False


def _highest(dtype: DType) -> Any:
    return math.inf if dtype in FLOATS else np.iinfo(dtype).max if dtype in INTEGERS else True


reduce_sum = _reduction("sum", np.add, add, lambda dtype: 0, lambda g, y, x, axes: broadcast(g, shape=x.shape))
reduce_prod = _reduction("prod", np.multiply, multiply, lambda dtype: 1, _product_gradient)
reduce_max = _reduction("max", np.maximum, maximum, _lowest, _extremum_gradient)
reduce_min = _reduction("min", np.minimum, minimum, _highest, _extremum_gradient)


def first_position(x: Node, best: Node, axis: int) -> Node:
    """The first index along `axis` at which `x` is `best` or NaN. The axis stays, with size 1."""
    return reduce_min(where(equal(x, best) | is_nan(x), positions(x.shape, axis), np.iinfo(int64).max), axes=(axis,))


def _shifted(x: Node, axis: int, by: int, fill: float) -> Node:
    """`x` moved `by` places toward the end of `axis`."""
    rest = slice(x, axis=axis, start=0, count=x.shape[axis] - by, step=1)
    return concat(full(replaced(x.shape, axis, by), fill, x.dtype), rest, axis=axis)


def _along_axis(
    name: str, reference: Callable[..., Array], gradient: Any = None, returns: DType | None = None
) -> Primitive:
    def batch(size: int, batched: Sequence[bool], x: Node, axis: int) -> Node:
        return primitive(x, axis=axis + 1)

    def infer(x: Type, axis: int) -> Type:
        return x if returns is None else Type(x.shape, returns)

    primitive = Primitive(name, infer, reference, gradient, batch, heavy=True)
    return primitive


def _running(ufunc: np.ufunc) -> Callable[..., Array]:
    return lambda x, axis: ufunc.accumulate(x, axis, np.float64 if x.dtype in FLOATS else x.dtype).astype(x.dtype)


def solved_recurrence(factors: Node, terms: Node, axis: int) -> Node:
    """total[i] = terms[i] + factors[i] * total[i - 1], by doubling, which needs no division by a possible zero."""
    reach = 1
    while reach < terms.shape[axis]:
        terms, factors = terms + factors * _shifted(terms, axis, reach, 0), factors * _shifted(factors, axis, reach, 0)
        reach *= 2
    return terms


def _cumprod_gradient(g: Node, y: Node, x: Node, axis: int) -> list[Node]:
    total = solved_recurrence(_shifted(flipped(x, axis), axis, 1, 0), flipped(g, axis), axis)
    return [flipped(total, axis) * _shifted(y, axis, 1, 1)]


cumsum: Primitive = _along_axis(
    "cumsum", _running(np.add), lambda g, y, x, axis: [flipped(cumsum(flipped(g, axis), axis=axis), axis)]
)
cumprod: Primitive = _along_axis("cumprod", _running(np.multiply), _cumprod_gradient)
argsort = _along_axis("argsort", lambda x, axis: np.argsort(x.astype(widened(x.dtype)), axis, "stable"), returns=int64)


# The positions of the k largest along the last axis, best first and ties by position. The keys are int32 or int64.
largest: Primitive = Primitive(
    "largest",
    infer=lambda keys, k: Type((*keys.shape[:-1], k), int64),
    reference=lambda keys, k: np.argsort(~keys, -1, "stable")[..., :k],
    batch=lambda size, batched, keys, k: largest(keys, k=k),
    heavy=True,
)
