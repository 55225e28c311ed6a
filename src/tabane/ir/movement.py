"""Primitives that move elements without arithmetic. Axes are never negative here."""

from __future__ import annotations

import builtins
import itertools
import math
from collections.abc import Sequence

import numpy as np

from tabane import ir
from tabane.ir.errors import ShapeError
from tabane.ir.node import Node, Primitive
from tabane.ir.sources import full, iota, refilled
from tabane.ir.types import Array, Shape, Type


def replaced(shape: Shape, axis: int, *sizes: int) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _reshape_type(x: Type, shape: Shape) -> Type:
    if math.prod(shape) != x.size or any(size < 0 for size in shape):
        raise ShapeError(f"reshape needs the same number of elements, got {x.shape} with {x.size} to {shape}.")
    return Type(shape, x.dtype)


def _simplify_reshape(x: Node, shape: Shape) -> Node | None:
    if x.shape == shape:
        return x
    return reshape(x.operands[0], shape=shape) if x.primitive is reshape else refilled(x, shape)


reshape: Primitive = Primitive(
    "reshape",
    infer=_reshape_type,
    reference=lambda x, shape: x.reshape(shape),
    gradient=lambda g, y, x, shape: [g.reshape(*x.shape)],
    batch=lambda size, batched, x, shape: x.reshape(size, *shape),
    simplify=_simplify_reshape,
)


def _simplify_transpose(x: Node, axes: Shape) -> Node | None:
    if axes == tuple(range(x.ndim)):
        return x
    if x.primitive is transpose:
        return transpose(x.operands[0], axes=tuple(x.params["axes"][axis] for axis in axes))
    return refilled(x, tuple(x.shape[axis] for axis in axes))


def inverse_permutation(axes: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


transpose: Primitive = Primitive(
    "transpose",
    infer=lambda x, axes: Type(tuple(x.shape[axis] for axis in axes), x.dtype),
    reference=lambda x, axes: x.transpose(axes),
    gradient=lambda g, y, x, axes: [transpose(g, axes=inverse_permutation(axes))],
    batch=lambda size, batched, x, axes: transpose(x, axes=(0, *(axis + 1 for axis in axes))),
    simplify=_simplify_transpose,
)


def moveaxis(x: Node, source: int, destination: int) -> Node:
    axes = [axis for axis in range(x.ndim) if axis != source]
    axes.insert(destination, source)
    return transpose(x, axes=tuple(axes))


def merged_into(x: Node, axis: int) -> Node:
    """`x` with its leading axis as the slow part of `axis`, which counts the remaining axes."""
    return moveaxis(x, 0, axis).reshape(*replaced(x.shape[1:], axis, x.shape[0] * x.shape[axis + 1]))


def split_from(x: Node, axis: int, size: int, rest: int) -> Node:
    """The inverse of `merged_into`, for a leading axis of `size` and an `axis` of `rest`."""
    return moveaxis(x.reshape(*replaced(x.shape, axis, size, rest)), axis, 0)


def _broadcast_type(x: Type, shape: Shape) -> Type:
    if len(x.shape) > len(shape) or any(old not in (1, new) for old, new in zip(x.shape[::-1], shape[::-1])):
        raise ShapeError(
            f"broadcast_to can only add leading axes and stretch axes of size 1, got {x.shape} to {shape}."
        )
    return Type(shape, x.dtype)


def _simplify_broadcast(x: Node, shape: Shape) -> Node | None:
    if x.size == math.prod(shape):
        return x.reshape(*shape)
    return broadcast(x.operands[0], shape=shape) if x.primitive is broadcast else refilled(x, shape)


def _broadcast_gradient(g: Node, y: Node, x: Node, shape: Shape) -> list[Node]:
    padded = (1,) * (len(shape) - x.ndim) + x.shape
    stretched = tuple(axis for axis, size in enumerate(shape) if size != padded[axis])
    return [ir.reduce_sum(g, axes=stretched).reshape(*x.shape)]


def _batch_broadcast(size: int, batched: Sequence[bool], x: Node, shape: Shape) -> Node:
    return broadcast(x.reshape(size, *(1,) * (len(shape) + 1 - x.ndim), *x.shape[1:]), shape=(size, *shape))


broadcast: Primitive = Primitive(
    "broadcast",
    infer=_broadcast_type,
    reference=lambda x, shape: np.broadcast_to(x, shape),
    gradient=_broadcast_gradient,
    batch=_batch_broadcast,
    simplify=_simplify_broadcast,
)


def broadcast_shapes(name: str, *shapes: Shape) -> Shape:
    sizes = [set(column) - {1} for column in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)]
    if any(len(each) > 1 for each in sizes):
        got = " and ".join(map(str, shapes))
        raise ShapeError(f"{name} needs shapes that broadcast (each trailing axis equal, or 1), got {got}.")
    return tuple(each.pop() if each else 1 for each in reversed(sizes))


def all_batched(size: int, batched: Sequence[bool], operands: Sequence[Node]) -> list[Node]:
    """Gives the leading batch axis to the operands that lack it."""
    return [x if has else broadcast(x, shape=(size, *x.shape)) for x, has in zip(operands, batched)]


def positions(shape: Shape, axis: int) -> Node:
    """Each element's index along `axis`."""
    return broadcast(iota(size=shape[axis]).reshape(*replaced((1,) * len(shape), axis, shape[axis])), shape=shape)


def _window(axis: int, start: int, count: int, step: int) -> tuple[builtins.slice, ...]:
    stop = start + count * step
    window = builtins.slice(start, stop if stop >= 0 else None, step) if count else builtins.slice(0)
    return (builtins.slice(None),) * axis + (window,)


def _simplify_slice(x: Node, axis: int, start: int, count: int, step: int) -> Node | None:
    if (start, count, step) == (0, x.shape[axis], 1):
        return x
    if x.primitive is concat and x.params["axis"] == axis and step == 1:
        for part, offset in zip(x.operands, concat_offsets(x.operands, axis)):
            if offset <= start and start + count <= offset + part.shape[axis]:
                return slice(part, axis=axis, start=start - offset, count=count, step=1)
    return refilled(x, replaced(x.shape, axis, count))


slice: Primitive = Primitive(
    "slice",
    infer=lambda x, axis, start, count, step: Type(replaced(x.shape, axis, count), x.dtype),
    reference=lambda x, axis, start, count, step: x[_window(axis, start, count, step)],
    gradient=lambda g, y, x, axis, start, count, step: [
        unslice(g, axis=axis, start=start, size=x.shape[axis], step=step)
    ],
    batch=lambda size, batched, x, axis, **window: slice(x, axis=axis + 1, **window),
    simplify=_simplify_slice,
)


VIEWS = (reshape, transpose, broadcast, slice)  # they change only strides


def flipped(x: Node, axis: int) -> Node:
    size = x.shape[axis]
    return slice(x, axis=axis, start=size - 1, count=size, step=-1) if size > 1 else x


def _unslice_reference(x: Array, axis: int, start: int, size: int, step: int) -> Array:
    out = np.zeros(replaced(x.shape, axis, size), x.dtype)
    out[_window(axis, start, x.shape[axis], step)] = x
    return out


def _simplify_unslice(x: Node, axis: int, start: int, size: int, step: int) -> Node | None:
    return slice(x, axis=axis, start=start, count=size, step=step) if size == x.shape[axis] else None


# The transpose of a slice: zeros, with `x` where the slice reads.
unslice: Primitive = Primitive(
    "unslice",
    infer=lambda x, axis, start, size, step: Type(replaced(x.shape, axis, size), x.dtype),
    reference=_unslice_reference,
    gradient=lambda g, y, x, axis, start, size, step: [
        slice(g, axis=axis, start=start, count=x.shape[axis], step=step)
    ],
    batch=lambda _, batched, x, axis, **window: unslice(x, axis=axis + 1, **window),
    simplify=_simplify_unslice,
)


def concat_offsets(parts: Sequence[Node], axis: int) -> list[int]:
    return list(itertools.accumulate((part.shape[axis] for part in parts[:-1]), initial=0))


def _concat_type(*parts: Type, axis: int) -> Type:
    first = parts[0]
    for part in parts:
        if len(part.shape) != len(first.shape) or replaced(part.shape, axis) != replaced(first.shape, axis):
            raise ShapeError(
                f"concat needs shapes that differ only in axis {axis}, got {first.shape} and {part.shape}."
            )
    return Type(replaced(first.shape, axis, sum(part.shape[axis] for part in parts)), first.dtype)


def _concat_gradient(g: Node, y: Node, *parts: Node, axis: int) -> list[Node]:
    offsets = concat_offsets(parts, axis)
    return [slice(g, axis=axis, start=at, count=part.shape[axis], step=1) for part, at in zip(parts, offsets)]


concat: Primitive = Primitive(
    "concat",
    infer=_concat_type,
    reference=lambda *parts, axis: np.concatenate(parts, axis),
    gradient=_concat_gradient,
    batch=lambda size, batched, *parts, axis: concat(*all_batched(size, batched, parts), axis=axis + 1),
    simplify=lambda *parts, axis: parts[0] if len(parts) == 1 else None,
)


def tiled(pieces: Sequence[Node]) -> Node | None:
    """The sum of `unslice` nodes along one axis as a concatenation, or None if they overlap or are strided."""
    axis, size = pieces[0].params["axis"], pieces[0].params["size"]
    parts, end = [], 0

    def gap(until: int) -> list[Node]:
        return [full(replaced(pieces[0].shape, axis, until - end), 0, pieces[0].dtype)] if until > end else []

    for piece in sorted(pieces, key=lambda piece: piece.params["start"]):
        start = piece.params["start"]
        if start < end or piece.params["step"] != 1:
            return None
        parts += [*gap(start), piece.operands[0]]
        end = start + piece.operands[0].shape[axis]
    return concat(*parts, *gap(size), axis=axis)
