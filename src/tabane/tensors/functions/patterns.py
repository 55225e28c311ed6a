"""Functions that lay a tensor's elements out again: repeated, reversed, rotated or with a border."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from tabane import ir
from tabane.ir import Node
from tabane.ir.errors import ShapeError
from tabane.ir.types import Shape
from tabane.tensors.core import Axes, Tensor
from tabane.tensors.functions.arguments import (
    along,
    axes_of,
    axis_of,
    integers,
    is_sequence,
    offset_of,
    optional_axis,
    promoted,
    refuse_positional,
    shape_of,
    size_of,
    stored_in,
)
from tabane.tensors.functions.creation import asarray
from tabane.tensors.functions.indexing import gathered, take
from tabane.tensors.functions.shapes import with_rank
from tabane.tensors.recording import apply, apply_many, wrap


def _repeat(x: Node, count: int, axis: int | None) -> Node:
    x, axis = along("repeat", x, axis)
    size = x.shape[axis]
    copies = ir.broadcast(
        x.reshape(*ir.replaced(x.shape, axis, size, 1)), shape=ir.replaced(x.shape, axis, size, count)
    )
    return copies.reshape(*ir.replaced(x.shape, axis, size * count))


def repeat(x: Any, repeats: Any, *positional: Any, axis: int | None = None) -> Tensor:
    """Repeats each element along `axis`, or of the flattened tensor. `repeats` is one count, or one for each."""
    refuse_positional("repeat", positional, "tb.tile repeats a whole tensor", "x, repeats")
    axis = optional_axis("repeat", axis)
    if getattr(repeats, "batch_size", None) is not None:
        raise ShapeError("repeat with a hidden batch of counts would give each example its own length.")
    counts = shape_of("repeat", repeats.tolist() if isinstance(repeats, Tensor) else repeats)
    if len(counts) == 1:
        return apply(_repeat, (x,), counts[0], axis)
    x = asarray(x)
    size = x.size if axis is None else x.shape[axis_of("repeat", axis, x.shape)]
    if len(counts) != size:
        raise ShapeError(f"repeat needs one count or {size}, got {len(counts)} for shape {x.shape} with axis {axis}.")
    return take(x, np.arange(size).repeat(counts), axis)


def _tile(x: Node, reps: Shape) -> Node:
    x = with_rank(promoted(x)[0], len(reps))
    pairs = list(zip((1,) * (x.ndim - len(reps)) + reps, x.shape))
    spread = x.reshape(*itertools.chain(*((1, size) for size in x.shape)))
    return ir.broadcast(spread, shape=tuple(itertools.chain(*pairs))).reshape(*(count * size for count, size in pairs))


def tile(x: Any, reps: Any) -> Tensor:
    """Repeats the whole tensor, `reps` times along each of the last axes."""
    return apply(_tile, (x,), shape_of("tile", reps))


def _meshgrid(*arguments: Any) -> list[Node]:
    *vectors, cartesian = arguments
    axes = list(range(len(vectors)))
    if cartesian:
        axes[:2] = reversed(axes[:2])
    shape = tuple(vectors[axis].size for axis in axes)
    lines = (promoted(x)[0].reshape(*ir.replaced((1,) * len(axes), axis, x.size)) for x, axis in zip(vectors, axes))
    return [ir.broadcast(line, shape=shape) for line in lines]


def meshgrid(*vectors: Any, indexing: str = "xy") -> tuple[Tensor, ...]:
    """The coordinates of a grid. With "ij" vector i runs along axis i; with "xy" the first two are exchanged."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid needs indexing='xy' or 'ij', got {indexing!r}.")
    return tuple(map(wrap, apply_many(_meshgrid, vectors, indexing == "xy"))) if vectors else ()


def _flip(x: Node, axes: Shape | None) -> Node:
    (x,) = promoted(x)
    for axis in axes_of("flip", axes, x.shape):
        x = ir.flipped(x, axis)
    return x


def flip(x: Any, axis: Axes = None) -> Tensor:
    """Reverses the given axes; by default, all."""
    return apply(_flip, (x,), None if axis is None else integers("flip", axis))


def _roll(x: Node, *arguments: Any) -> Node:
    *shifts, axes = arguments
    rolled = x
    for shift, given in zip(shifts, axes):
        rolled, axis = along("roll", rolled, given)
        shift = offset_of("roll", "shift", shift)
        if size := rolled.shape[axis]:
            sources = ir.iota(size=size) - ir.remainder(shift, size)
            rolled = gathered(rolled, (axis,), [ir.where(sources < 0, sources + size, sources)], axis)
    return rolled.reshape(*x.shape)


def roll(x: Any, shift: Any, axis: Axes = None) -> Tensor:
    """Moves the elements `shift` places along each `axis`, or in flat order, wrapping round at the end."""
    shifts = list(shift) if is_sequence(shift) else [shift]
    axes = (None,) if axis is None else integers("roll", axis)
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ShapeError(f"roll needs one shift for each axis, got {len(shifts)} for axes {axes}.")
    if len(shifts) == 1:
        return apply(_roll, (x, *shifts * len(axes)), axes)
    return apply(_roll, (x, *shifts), axes * (len(shifts) // len(axes)))


def _reflected(at: Node, size: int) -> Node:
    phase = ir.remainder(at, max(2 * size - 2, 1))
    return ir.minimum(phase, 2 * size - 2 - phase)


def _mirrored(at: Node, size: int) -> Node:
    phase = ir.remainder(at, 2 * size)
    return ir.minimum(phase, 2 * size - 1 - phase)


# For each mode, which element of an axis of `size` shows at a position outside it.
_SOURCES: dict[str, Callable[[Node, int], Node]] = {
    "edge": lambda at, size: ir.minimum(ir.maximum(at, 0), size - 1),
    "reflect": _reflected,
    "symmetric": _mirrored,
    "wrap": ir.remainder,
}


def _pad(x: Node, values: Node, widths: tuple[Shape, ...], mode: str) -> Node:
    (x,) = promoted(x)
    if len(widths) not in (1, x.ndim):
        raise ShapeError(f"pad needs one (before, after) pair or one for each axis, got {widths} for shape {x.shape}.")
    if values.shape not in ((), (1,), (2,), (1, 2), (x.ndim, 1), (x.ndim, 2)):
        raise ShapeError(f"pad needs one value, a pair, or a pair for each axis, got shape {values.shape}.")
    values = stored_in("pad", values, x)

    def border(axis: int, side: int, width: int) -> Node:
        size = x.shape[axis]
        if mode == "constant":
            value = values
            if value.size > 1:
                pairs = ir.broadcast(value, shape=(x.ndim, 2)).reshape(2 * x.ndim)
                value = ir.slice(pairs, axis=0, start=2 * axis + side, count=1, step=1)
            return ir.broadcast(value.reshape(), shape=ir.replaced(x.shape, axis, width))
        if not size:
            raise ShapeError(f"pad with mode={mode!r} needs elements to copy, but axis {axis} is empty.")
        return gathered(x, (axis,), [_SOURCES[mode](ir.iota(size=width) + (size if side else -width), size)], axis)

    for axis, pair in zip(range(x.ndim), itertools.cycle(widths)):
        before, after = ([border(axis, side, width)] if width else [] for side, width in enumerate(pair))
        x = ir.concat(*before, x, *after, axis=axis)
    return x


def _width_pair(given: Any) -> Shape:
    widths = tuple(size_of("pad", width, "width") for width in integers("pad", given))
    if len(widths) not in (1, 2):
        raise ShapeError(
            f"pad needs widths in pairs, as in ((before, after), ...) from the first axis on, got {given}."
        )
    return widths[0], widths[-1]


def pad(x: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    """Adds a border. `pad_width` is a number, a (before, after) pair for all axes, or a pair for each.

    The border holds `constant_values`, or with the modes "edge", "reflect", "symmetric" and "wrap", copies of `x`.
    """
    if mode != "constant" and mode not in _SOURCES:
        raise ValueError(f"pad needs mode 'constant', {', '.join(map(repr, _SOURCES))}; got {mode!r}.")
    for_each_axis = is_sequence(pad_width) and all(map(is_sequence, pad_width))
    return apply(_pad, (x, constant_values), tuple(map(_width_pair, pad_width if for_each_axis else [pad_width])), mode)
