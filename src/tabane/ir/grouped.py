"""Products in which each row chooses its matrix, as a token chooses an expert. A row
whose choice is the number of groups has none, gives zeros and costs nothing; no other may be out of range.

With equal leading axes, the arrays are x (..., rows, inputs), w (..., groups, inputs, outputs), y (..., rows, outputs)
and the int64 choices (..., rows). `precision` is as for `matmul`, but never int8.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tabane.ir.movement import all_batched, merged_into, split_from
from tabane.ir.node import Node, Primitive
from tabane.ir.rounding import for_gradient, rounded
from tabane.ir.types import Array, DType, Shape, Type


def _members(choices: Array, groups: int) -> Iterator[tuple[Shape, tuple[Any, ...]]]:
    """For each matrix, its index and that of the rows that chose it."""
    for *lead, group in np.ndindex(*choices.shape[:-1], groups):
        yield (*lead, group), (*lead, choices[*lead] == group)


def _product_reference(x: Array, w: Array, choices: Array, precision: DType | None = None) -> Array:
    y = np.zeros((*x.shape[:-1], w.shape[-1]), x.dtype)
    for matrix, rows in _members(choices, w.shape[-3]):
        y[rows] = rounded(x[rows], precision) @ rounded(w[matrix], precision)
    return y


def _weights_reference(x: Array, y: Array, choices: Array, groups: int, precision: DType | None = None) -> Array:
    w = np.empty((*x.shape[:-2], groups, x.shape[-1], y.shape[-1]), x.dtype)
    for matrix, rows in _members(choices, groups):
        w[matrix] = rounded(x[rows], precision).T @ rounded(y[rows], precision)
    return w


def _product_gradient(g: Node, y: Node, x: Node, w: Node, choices: Node, **params: Any) -> list[Node | None]:
    # Weights are stored as (outputs, inputs), so their cotangent is computed that way round.
    to_w = grouped_weights(g, x, choices, groups=w.shape[-3], **for_gradient(params, 1)).mT
    return [grouped_matmul(g, w.mT, choices, **for_gradient(params, 0)), to_w, None]


def _weights_gradient(
    g: Node, w: Node, x: Node, y: Node, choices: Node, groups: int, **params: Any
) -> list[Node | None]:
    return [grouped_matmul(y, g.mT, choices, **params), grouped_matmul(x, g, choices, **params), None]


def _product_batch(size: int, batched: Sequence[bool], *operands: Node, **params: Any) -> Node:
    x, w, choices = all_batched(size, batched, operands)
    if batched[1]:
        return grouped_matmul(x, w, choices, **params)
    axis = x.ndim - 3
    y = grouped_matmul(merged_into(x, axis), operands[1], merged_into(choices, axis), **params)
    return split_from(y, axis, size, x.shape[-2])


# y[row] = x[row] @ w[choices[row]]
grouped_matmul: Primitive = Primitive(
    "grouped_matmul",
    infer=lambda x, w, choices, **params: Type((*x.shape[:-1], w.shape[-1]), x.dtype),
    reference=_product_reference,
    gradient=_product_gradient,
    batch=_product_batch,
    heavy=True,
)

# w[group] = x[rows].T @ y[rows], over the rows that chose that group
grouped_weights: Primitive = Primitive(
    "grouped_weights",
    infer=lambda x, y, choices, groups, **params: Type((*x.shape[:-2], groups, x.shape[-1], y.shape[-1]), x.dtype),
    reference=_weights_reference,
    gradient=_weights_gradient,
    batch=lambda size, batched, *operands, **params: grouped_weights(*all_batched(size, batched, operands), **params),
    heavy=True,
)
