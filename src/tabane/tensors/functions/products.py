"""Matrix products."""

from __future__ import annotations

import math
from typing import Any

from tabane import ir
from tabane.ir import Node
from tabane.ir.errors import ShapeError
from tabane.ir.types import widened
from tabane.tensors.core import Tensor
from tabane.tensors.functions.arguments import promoted, result_dtype
from tabane.tensors.recording import apply


def _matmul(a: Node, b: Node) -> Node:
    return ir.matrix_product(*promoted(a, b))


def matmul(a: Any, b: Any, /) -> Tensor:
    return apply(_matmul, (a, b))


def _attention(q: Node, k: Node, v: Node, causal: bool, scale: float | None) -> Node:
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ShapeError(
            "attention needs queries (..., L, E), keys (..., S, E) and values (..., S, V), "
            f"got {q.shape}, {k.shape} and {v.shape}."
        )
    dtype = result_dtype(q, k, v, floating=True)
    lead = ir.broadcast_shapes("attention, on the axes before the last two,", *(x.shape[:-2] for x in (q, k, v)))
    q, k, v = (ir.broadcast(x.astype(widened(dtype)), shape=lead + x.shape[-2:]) for x in (q, k, v))
    if not q.shape[-1]:  # every score is 0
        q, k = (ir.full((*x.shape[:-1], 1), 0, x.dtype) for x in (q, k))
    if not (q.size and v.size):
        return (q @ k.mT @ v).astype(dtype)
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else float(scale)
    return ir.attention(q, k, v, scale=scale, causal=causal).results[0].astype(dtype)


def attention(q: Any, k: Any, v: Any, *, causal: bool = False, scale: float | None = None) -> Tensor:
    """softmax(scale * q @ k.mT) @ v, without ever holding all the scores. With `causal`, query i sees keys 0 to i."""
    return apply(_attention, (q, k, v), bool(causal), scale)
