"""Functions that mix the positions of a sequence in linear memory: attention and the selective scan."""

from __future__ import annotations

import math
from typing import Any

from tabane import ir
from tabane.ir import Node
from tabane.ir.errors import DTypeError, ShapeError
from tabane.ir.softmax_attention import Extras
from tabane.ir.types import FLOATS, INTEGERS, DType, Shape, bool_, int64, widened
from tabane.tensors.core import Tensor
from tabane.tensors.functions.arguments import result_dtype
from tabane.tensors.random_stream import next_key
from tabane.tensors.recording import apply, apply_many, wrap

_SCANNED_TOGETHER = 128  # channels. Each group of them is a task, and adds its share to the gradients that all share.


def _fitted(what: str, x: Node, shape: Shape, dtype: DType) -> Node:
    if x.ndim > len(shape) or any(a not in (1, b) for a, b in zip(x.shape[::-1], shape[::-1])):
        raise ShapeError(f"attention needs {what} that broadcasts to {shape}, got {x.shape}.")
    return ir.broadcast(x.astype(dtype), shape=shape)


def _bound(what: str, x: Node | None, rows: Shape) -> Node | None:
    if x and x.dtype not in INTEGERS:
        raise DTypeError(f"attention needs an integer {what}, got {x.dtype}.")
    return x and _fitted(f"a {what}", x, rows, int64).reshape(*rows, 1)


def _extras(q: Node, k: Node, given: Extras[Node], causal: bool) -> Extras[Node]:
    rows, mask = q.shape[:-1], given.mask
    first, stop = _bound("first_key", given.first, rows), _bound("stop_key", given.stop, rows)
    if causal:
        own = ir.broadcast(ir.iota(size=rows[-1]).reshape(rows[-1], 1) + 1, shape=(*rows, 1))
        stop = ir.minimum(stop, own) if stop else own
    if mask:
        if mask.dtype != bool_ and mask.dtype not in FLOATS:
            raise DTypeError(f"attention needs a mask of bools, or of floats to add, got {mask.dtype}; use mask != 0.")
        mask = _fitted("a mask", mask, (*rows, k.shape[-2]), bool_ if mask.dtype == bool_ else q.dtype)
    return Extras(first, stop, mask, given.seeds and ir.random_bits(given.seeds, q, k, shape=(*rows, 1)))


def _attention(q: Node, k: Node, v: Node, *rest: Any) -> Node:
    *optional, names, causal, scale, dropout = rest
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ShapeError(
            "attention needs queries (..., L, E), keys (..., S, E) and values (..., S, V), "
            f"got {q.shape}, {k.shape} and {v.shape}."
        )
    dtype = result_dtype(q, k, v, floating=True)
    lead = ir.broadcast_shapes("attention, on the axes before the last two,", *(x.shape[:-2] for x in (q, k, v)))
    q, k, v = (ir.broadcast(x.astype(widened(dtype)), shape=lead + x.shape[-2:]) for x in (q, k, v))
    extras = _extras(q, k, Extras(**dict(zip(names, optional))), causal).given()
    if not q.shape[-1]:  # every score is 0
        q, k = (ir.full((*x.shape[:-1], 1), 0, x.dtype) for x in (q, k))
    if not (q.size and v.size):
        return (q @ k.mT @ v).astype(dtype)
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    found = ir.attention(q, k, v, *extras.values(), scale=scale, dropout=dropout, given=tuple(extras))
    return found.results[0].astype(dtype)


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    mask: Any = None,
    first_key: Any = None,
    stop_key: Any = None,
    dropout: float = 0.0,
) -> Tensor:
    """softmax(scale * q @ k.mT) @ v, from (..., L, E), (..., S, E) and (..., S, V), without holding all the scores.

    A query sees the keys from its `first_key` to just before its `stop_key`, which broadcast to (..., L), and the
    others cost no time. With `causal`, query i sees none after key i. `mask` broadcasts to (..., L, S): True where a
    query may see, or floats to add to the scores. A query that sees no key gives zeros and gets no gradient.
    """
    if not 0 <= dropout <= 1:
        raise ValueError(f"attention's dropout must be from 0 to 1, got {dropout}.")
    given = Extras(first_key, stop_key, mask, wrap(next_key()) if dropout else None).given()
    statics = tuple(given), bool(causal), None if scale is None else float(scale), float(dropout)
    return apply(_attention, (q, k, v, *given.values()), *statics)


def _check_scan(x: Node, delta: Node, a: Node, b: Node, c: Node, state: Node | None) -> None:
    fits = x.ndim >= 2 and x.size and a.ndim == 2 and a.size and delta.shape == x.shape and a.shape[0] == x.shape[-1]
    fits = fits and b.shape == c.shape == (*x.shape[:-1], a.shape[1])
    if not fits or (state and state.shape != (*x.shape[:-2], *a.shape)):
        got = ", ".join(str(each.shape) for each in (x, delta, a, b, c, state) if each)
        raise ShapeError(
            "selective_scan needs x and delta (..., L, D), A (D, N), B and C (..., L, N) and a state (..., D, N), "
            f"none of them empty; got {got}."
        )


def _selective_scan(x: Node, delta: Node, a: Node, b: Node, c: Node, state: Node | None = None) -> list[Node]:
    _check_scan(x, delta, a, b, c, state)
    dtype = result_dtype(x, floating=True)
    working = widened(result_dtype(x, delta, a, b, c, floating=True))
    x, delta, a, b, c = (each.astype(working) for each in (x, delta, a, b, c))
    (*lead, length, channels), size = x.shape, a.shape[1]
    width = next((n for n in range(_SCANNED_TOGETHER, 0, -16) if channels % n == 0), channels)
    groups, axis = channels // width, len(lead)

    def grouped(each: Node) -> Node:
        split = ir.moveaxis(each.reshape(*each.shape[:-1], groups, width), each.ndim - 1, each.ndim - 2)
        return ir.broadcast(split, shape=(*lead, *split.shape[-3:]))

    def shared(each: Node) -> Node:
        return ir.broadcast(each.reshape(*lead, 1, length, size), shape=(*lead, groups, length, size))

    first = state.astype(working).mT if state else ir.full((size, channels), 0, working)
    found = ir.selective_scan(grouped(x * delta), grouped(delta), grouped(a.mT), shared(b), shared(c), grouped(first))
    y, last = (ir.moveaxis(each, axis, axis + 1).reshape(*lead, each.shape[-2], channels) for each in found.results)
    return [y.astype(dtype), last.mT]


def selective_scan(x: Any, delta: Any, A: Any, B: Any, C: Any, state: Any = None) -> tuple[Tensor, Tensor]:
    """Mamba's recurrence, for x and delta (..., L, D), A (D, N), and B and C (..., L, N). At each position t:

        state = exp(delta[t][:, None] * A) * state + (delta[t] * x[t])[:, None] * B[t]
        y[t] = state @ C[t]

    Returns y (..., L, D) and the last state (..., D, N), which starts as zeros unless given, and is float32 or wider.
    Neither this nor its gradient holds the states of all positions.
    """
    y, last = apply_many(_selective_scan, (x, delta, A, B, C, *(() if state is None else (state,))))
    return wrap(y), wrap(last)
