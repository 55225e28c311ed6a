"""Gather and scatter. Their int64 indices must be in range: by construction, or through `check_index`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tabane import ir
from tabane.ir.elementwise import equal, where
from tabane.ir.movement import VIEWS, all_batched, broadcast, moveaxis, positions, slice
from tabane.ir.node import Node, Primitive
from tabane.ir.sources import constant, full, full_like, iota, literal
from tabane.ir.types import Array, Shape, Type, int64, widened


def validate_indices(indices: Array | int, size: int, wrap: bool, ignore: int | None) -> None:
    """Raises IndexError unless every index is in range for an axis of `size`, or is `ignore`."""
    low = -size if wrap else 0
    if isinstance(indices, int):
        if low <= indices < size:
            return
    elif indices.ndim == 1 and 0 < len(indices) <= 32:  # a NumPy reduction takes longer than this to start
        if min(listed := indices.tolist()) >= low and max(listed) < size:
            return
    elif not indices.size or (indices.dtype == int64 and np.maximum.reduce(indices.view(np.uint64), None) < size):
        return
    indices = np.asarray(indices)
    bad = (indices < low) | (indices >= size)
    if ignore is not None:
        bad &= indices != ignore
    if bad.any():
        valid = f"valid indices run from {low} to {size - 1}" if size else "the axis is empty"
        raise IndexError(f"index {indices[bad].flat[0]} is out of range for an axis of size {size}: {valid}.")


def _check_reference(x: Array, size: int, wrap: bool, ignore: int | None) -> Array:
    validate_indices(x, size, wrap, ignore)
    x = x.astype(int64)
    return np.where(x < 0, x + size, x) if ignore is None else np.where(x == ignore, -1, x)


def _simplify_check(x: Node, size: int, wrap: bool, ignore: int | None) -> Node | None:
    if x.primitive is constant and x.size:
        return full(x.shape, _check_reference(np.asarray(literal(x)), size, wrap, ignore), int64)
    source = x
    while source.primitive in VIEWS:
        source = source.operands[0]
    is_in_range = source.primitive is ir.largest and ignore is None and source.operands[0].shape[-1] == size
    return x if is_in_range else None


# Any integers to int64 indices in range(size). With `wrap`, negative ones count from the end. `ignore` becomes -1,
# so a result that allows it may be compared but never used as an address.
check_index: Primitive = Primitive(
    "check_index",
    infer=lambda x, size, wrap, ignore: Type(x.shape, int64),
    reference=_check_reference,
    batch=lambda _, batched, x, **params: check_index(x, **params),
    simplify=_simplify_check,
    heavy=True,
)


def _simplify_gather(x: Node, *indices: Node) -> Node | None:
    shape = indices[0].shape + x.shape[len(indices) :]
    if x.primitive is iota and "start" not in x.params:
        return indices[0]
    if x.size and all(index.primitive is constant for index in indices):
        for axis, index in enumerate(indices):
            x = slice(x, axis=axis, start=int(literal(index)), count=1, step=1)
        return broadcast(x.reshape(*x.shape[len(indices) :]), shape=shape)
    return None


def _batch_gather(size: int, batched: Sequence[bool], x: Node, *indices: Node) -> Node:
    if not any(batched[1:]):
        return moveaxis(gather(moveaxis(x, 0, len(indices)), *indices), indices[0].ndim, 0)
    each = all_batched(size, batched[1:], indices)
    return gather(x, positions(each[0].shape, 0), *each) if batched[0] else gather(x, *each)


# x[indices], where the indices have one shape and address the leading axes.
gather: Primitive = Primitive(
    "gather",
    infer=lambda x, *indices: Type(indices[0].shape + x.shape[len(indices) :], x.dtype),
    reference=lambda x, *indices: x[indices],
    gradient=lambda g, y, x, *indices: [scattered(full_like(x, 0), g, indices, "add"), *[None] * len(indices)],
    batch=_batch_gather,
    simplify=_simplify_gather,
)


def _scatter_reference(x: Array, updates: Array, *indices: Array, mode: str) -> Array:
    out = x.copy()
    if mode == "set":
        out[tuple(np.ravel(index) for index in indices)] = updates.reshape(indices[0].size, *x.shape[len(indices) :])
    else:
        {"add": np.add, "max": np.maximum, "min": np.minimum}[mode].at(out, indices, updates)
    return out


def _scatter_gradient(g: Node, y: Node, x: Node, updates: Node, *indices: Node, mode: str) -> list[Node | None]:
    if mode == "add":
        to_x, to_updates = g, gather(g, *indices)
    elif mode == "set":
        order = iota(size=indices[0].size).reshape(*indices[0].shape)
        last_writer = scatter(full(x.shape[: len(indices)], -1, int64), order, *indices, mode="set")
        survives = equal(gather(last_writer, *indices), order)
        trailing: Shape = (1,) * (x.ndim - len(indices))
        to_x = scatter(g, full_like(updates, 0), *indices, mode="set")
        to_updates = where(survives.reshape(*order.shape, *trailing), gather(g, *indices), 0)
    else:
        x_wins, update_wins = equal(x, y), equal(updates, gather(y, *indices))
        share = g / scattered(x_wins.astype(g.dtype), update_wins.astype(g.dtype), indices, "add")
        to_x, to_updates = where(x_wins, share, 0), where(update_wins, gather(share, *indices), 0)
    return [to_x, to_updates, *[None] * len(indices)]


def _batch_scatter(size: int, batched: Sequence[bool], *operands: Node, mode: str) -> Node:
    x, updates, *indices = all_batched(size, batched, operands)
    return scatter(x, updates, positions(indices[0].shape, 0), *indices, mode=mode)


# A copy of x with `updates` set, added, or compared ("max", "min") at x[indices], in order.
scatter: Primitive = Primitive(
    "scatter",
    infer=lambda x, updates, *indices, mode: x,
    reference=_scatter_reference,
    gradient=_scatter_gradient,
    batch=_batch_scatter,
    heavy=True,
)


def scattered(x: Node, updates: Node, indices: Sequence[Node], mode: str) -> Node:
    """`scatter`, accumulating 16-bit floats in float32."""
    working = x.dtype if mode == "set" else widened(x.dtype)
    return scatter(x.astype(working), updates.astype(working), *indices, mode=mode).astype(x.dtype)
