"""The largest element of each window, and the way back. Arrays are (..., *spatial axes, channels)."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tabane.ir.elementwise import equal, where
from tabane.ir.movement import all_batched, slice
from tabane.ir.node import Node, Primitive
from tabane.ir.sources import full_like
from tabane.ir.types import Array, Shape, Type, int32
from tabane.ir.windows import Windows, each_tap, framed, overlap, sizes_of, steps_of


def _with_axes(shape: Shape, spatial: Shape) -> Shape:
    return (*shape[: -len(spatial) - 1], *spatial, shape[-1])


def _pool_reference(x: Array, windows: Windows) -> tuple[Array, Array]:
    shape = _with_axes(x.shape, steps_of(windows))
    best, chosen = np.full(shape, -np.inf, x.dtype), np.full(shape, -1, int32)
    for number, tap in enumerate(each_tap(windows)):
        steps, places = overlap(windows, tap)
        wins = (x[places] > best[steps]) | (np.isnan(x[places]) & ~np.isnan(best[steps])) | (chosen[steps] < 0)
        best[steps][wins], chosen[steps][wins] = x[places][wins], number
    return best, chosen


def _pool_gradient(g: Sequence[Node | None], y: Sequence[Node], x: Node, windows: Windows) -> list[Node | None]:
    return [g[0] and max_unpool(g[0], y[1], windows=windows)]


# Each window's largest element or first NaN, and the number of its tap in row-major order. Ties go to the first.
# Places outside the array take no part, and a window with no other gives -inf and -1.
max_pool: Primitive = Primitive(
    "max_pool",
    infer=lambda x, windows: [Type(_with_axes(x.shape, steps_of(windows)), dtype) for dtype in (x.dtype, int32)],
    reference=_pool_reference,
    gradient=_pool_gradient,
    batch=lambda size, batched, x, windows: max_pool(x, windows=windows).results,
    heavy=True,
)


def _unpool_reference(y: Array, chosen: Array, windows: Windows) -> Array:
    out = np.zeros(_with_axes(y.shape, sizes_of(windows)), y.dtype)
    for number, tap in enumerate(each_tap(windows)):
        steps, places = overlap(windows, tap)
        out[places] += np.where(chosen[steps] == number, y[steps], 0)
    return out


def _unpool_gradient(g: Node, x: Node, y: Node, chosen: Node, windows: Windows) -> list[Node | None]:
    axes, picked = range(g.ndim - len(windows) - 1, g.ndim - 1), full_like(y, 0)
    for axis, window in zip(axes, windows):
        g = framed(g, axis, window.before, window.span)
    for number, tap in enumerate(each_tap(windows)):
        seen = g
        for axis, window, t in zip(axes, windows, tap):
            seen = slice(seen, axis=axis, start=t * window.dilation, count=window.steps, step=window.stride)
        picked = where(equal(chosen, number), seen, picked)
    return [picked, None]


# Zeros, with each element of `y` added where its chosen tap is, if that is inside the array.
max_unpool: Primitive = Primitive(
    "max_unpool",
    infer=lambda y, chosen, windows: Type(_with_axes(y.shape, sizes_of(windows)), y.dtype),
    reference=_unpool_reference,
    gradient=_unpool_gradient,
    batch=lambda size, batched, *operands, windows: max_unpool(*all_batched(size, batched, operands), windows=windows),
    heavy=True,
)
