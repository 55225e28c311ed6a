"""The matrix product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tabane.ir.errors import ShapeError
from tabane.ir.movement import all_batched, broadcast, broadcast_shapes, merged_into, split_from, transpose
from tabane.ir.node import Node, Primitive
from tabane.ir.reduction import reduce_sum
from tabane.ir.rounding import exchanged, for_gradient, rounded
from tabane.ir.types import FLOATS, DType, Type, bfloat16, int32, widened


def _is_flipped(x: Node) -> bool:
    """Whether `x` is stored with its last two axes exchanged."""
    return x.primitive is transpose and x.params["axes"][-2] == x.ndim - 1


def exact_precision(dtype: DType) -> dict[str, Any]:
    """The parameters of a product whose operands were widened from `dtype`, so that rounding them loses nothing."""
    return {"precision": dtype} if dtype == bfloat16 else {}


def _gradient(g: Node, y: Node, a: Node, b: Node, **params: Any) -> list[Node]:
    # Each cotangent is computed in its operand's stored orientation, so that no transposed copy follows.
    first, second = for_gradient(params, 0), for_gradient(params, 1)
    to_a = matmul(b, g.mT, **first).mT if _is_flipped(a) else matmul(g, b.mT, **first)
    to_b = matmul(g.mT, a, **second).mT if _is_flipped(b) else matmul(a.mT, g, **second)
    return [to_a, to_b]


def _batch(size: int, batched: Sequence[bool], a: Node, b: Node, **params: Any) -> Node:
    # A shared operand is never copied per example: the batch joins the other operand's rows.
    if not batched[1]:
        return split_from(matmul(merged_into(a, a.ndim - 3), b, **params), a.ndim - 3, size, a.shape[-2])
    if not batched[0]:
        return _batch(size, (True, False), b.mT, a.mT, **exchanged(params)).mT
    if (
        a.shape[-2] == b.shape[-1] == 1 and params.get("precision", a.dtype) == a.dtype and "gradients" not in params
    ):  # a dot product for each example
        return reduce_sum(a * b.mT, axes=(a.ndim - 1,))
    return matmul(*all_batched(size, batched, (a, b)), **params)


# (..., m, k) @ (..., k, n), with equal leading axes and one dtype of 32 or 64 bits. With the parameter `precision`,
# float32 operands are first rounded to that dtype. The sums are not. See `rounding`.
matmul: Primitive = Primitive(
    "matmul",
    infer=lambda a, b, **params: Type((*a.shape[:-1], b.shape[-1]), a.dtype),
    reference=lambda a, b, precision=None: rounded(a, precision, (-1,)) @ rounded(b, precision, (-2,)),
    gradient=_gradient,
    batch=_batch,
    heavy=True,
)


def matrix_product(a: Node, b: Node) -> Node:
    """NumPy's `a @ b` for operands of one dtype."""
    if not a.ndim or not b.ndim:
        raise ShapeError(f"matmul needs operands with at least one axis, got {a.shape} @ {b.shape}; use * to scale.")
    depth = a.shape[-1]
    if depth != b.shape[max(b.ndim - 2, 0)]:
        which = "first" if b.ndim <= 2 else "second-to-last"
        raise ShapeError(
            f"matmul needs the last axis of the left operand to equal the {which} of the right, "
            f"got {a.shape} @ {b.shape}."
        )
    dtype = a.dtype
    working = widened(dtype) if dtype in FLOATS or dtype.itemsize >= 4 else int32
    a, b, params = a.astype(working), b.astype(working), exact_precision(dtype)
    columns = b.shape[-1:] if b.ndim > 1 else ()
    if b.ndim <= 2:
        product = matmul(a.reshape(math.prod(a.shape[:-1]), depth), b.reshape(depth, math.prod(columns)), **params)
        return product.reshape(*a.shape[:-1], *columns).astype(dtype)
    rows = a.shape[-2:-1]
    lead = broadcast_shapes("matmul, on the axes before the last two,", a.shape[:-2], b.shape[:-2])
    a, b = broadcast(a, shape=(*lead, math.prod(rows), depth)), broadcast(b, shape=(*lead, *b.shape[-2:]))
    return matmul(a, b, **params).reshape(*lead, *rows, *columns).astype(dtype)
