"""Functions that rearrange, join and split tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any

from tabane import ir
from tabane.ir import Node
from tabane.ir.errors import ShapeError
from tabane.ir.types import Shape
from tabane.tensors.core import Axes, Tensor
from tabane.tensors.functions.arguments import axes_of, axis_of, integer, integers, is_sequence, promoted, shape_of
from tabane.tensors.functions.creation import asarray
from tabane.tensors.recording import apply, apply_many, wrap

_FAN_IN = 64  # longer lists are joined in stages, so that their Programs are small and recur


def _reshape(x: Node, shape: Shape) -> Node:
    if shape.count(-1) == 1 and (known := -math.prod(shape)) > 0 and x.size % known == 0:
        shape = ir.replaced(shape, shape.index(-1), x.size // known)
    return promoted(x)[0].reshape(*shape)


def reshape(x: Any, shape: Any) -> Tensor:
    """The same elements in row-major order. One size may be -1."""
    return apply(_reshape, (x,), integers("reshape", shape))


def _flatten(x: Node, start: int, end: int) -> Node:
    shape = x.shape or (1,)
    start, end = axis_of("flatten", start, shape), axis_of("flatten", end, shape)
    if start > end:
        raise ShapeError(f"flatten needs its first axis before its last, got {start} and {end}.")
    return promoted(x)[0].reshape(*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :])


def flatten(x: Any, start: int = 0, end: int = -1) -> Tensor:
    """Merges the axes from `start` to `end`; by default, all."""
    return apply(_flatten, (x,), integer("flatten", start), integer("flatten", end))


def ravel(x: Any) -> Tensor:
    return flatten(x)


def _transpose(x: Node, axes: Shape | None) -> Node:
    if axes is not None and len(axes) != x.ndim:
        raise ShapeError(f"transpose needs a permutation of all axes, got {axes} for shape {x.shape}; see swapaxes.")
    order = tuple(reversed(range(x.ndim))) if axes is None else axes_of("transpose", axes, x.shape)
    return ir.transpose(*promoted(x), axes=order)


def transpose(x: Any, axes: Axes = None, *positional: Any) -> Tensor:
    """Permutes all the axes; by default, reverses them."""
    if positional:
        raise TypeError("transpose takes one permutation of all axes, as in NumPy; to exchange two use tb.swapaxes.")
    return apply(_transpose, (x,), None if axes is None else integers("transpose", axes))


def _swapaxes(x: Node, first: int, second: int) -> Node:
    first, second = axis_of("swapaxes", first, x.shape), axis_of("swapaxes", second, x.shape)
    return ir.transpose(x, axes=tuple({first: second, second: first}.get(axis, axis) for axis in range(x.ndim)))


def swapaxes(x: Any, axis1: int, axis2: int) -> Tensor:
    return apply(_swapaxes, (x,), integer("swapaxes", axis1), integer("swapaxes", axis2))


def _moveaxis(x: Node, source: Shape, destination: Shape) -> Node:
    if len(source) != len(destination):
        raise ShapeError(f"moveaxis needs one destination for each source, got {source} and {destination}.")
    moved = dict(zip(axes_of("moveaxis", destination, x.shape), axes_of("moveaxis", source, x.shape)))
    rest = (axis for axis in range(x.ndim) if axis not in moved.values())
    return ir.transpose(
        *promoted(x), axes=tuple(moved[axis] if axis in moved else next(rest) for axis in range(x.ndim))
    )


def moveaxis(x: Any, source: Axes, destination: Axes) -> Tensor:
    return apply(_moveaxis, (x,), integers("moveaxis", source), integers("moveaxis", destination))


def _squeeze(x: Node, axis: Shape | None) -> Node:
    axes = axes_of("squeeze", axis, x.shape)
    if axis is not None and any(x.shape[each] != 1 for each in axes):
        raise ShapeError(f"squeeze removes only axes of size 1, got axis {axis} for shape {x.shape}.")
    return promoted(x)[0].reshape(*(size for i, size in enumerate(x.shape) if size != 1 or i not in axes))


def squeeze(x: Any, axis: Axes = None) -> Tensor:
    return apply(_squeeze, (x,), None if axis is None else integers("squeeze", axis))


def _expand_dims(x: Node, axis: Shape) -> Node:
    axes, sizes = axes_of("expand_dims", axis, x.shape + (1,) * len(axis)), iter(x.shape)
    return promoted(x)[0].reshape(*(1 if i in axes else next(sizes) for i in range(x.ndim + len(axes))))


def expand_dims(x: Any, axis: Axes) -> Tensor:
    return apply(_expand_dims, (x,), integers("expand_dims", axis))


def _broadcast_to(x: Node, shape: Shape) -> Node:
    return ir.broadcast(*promoted(x), shape=shape)


def broadcast_to(x: Any, shape: Any) -> Tensor:
    return apply(_broadcast_to, (x,), shape_of("broadcast_to", shape))


def _concat(*arguments: Any) -> Node:
    *parts, axis = arguments
    return ir.concat(*promoted(*parts), axis=axis_of("concat", axis, parts[0].shape))


def _stack(*arguments: Any) -> Node:
    *parts, axis = arguments
    shape = parts[0].shape
    if other := next((part for part in parts if part.shape != shape), None):
        raise ShapeError(f"stack needs tensors of one shape, got {shape} and {other.shape}.")
    axis = axis_of("stack", axis, (*shape, 1))
    return ir.concat(*(part.reshape(*shape[:axis], 1, *shape[axis:]) for part in promoted(*parts)), axis=axis)


def _joined(rule: Any, parts: Iterable[Any], *statics: int) -> Tensor:
    parts = list(parts)
    if not parts:
        raise ShapeError(f"{rule.__name__.strip('_')} needs at least one tensor, got none.")
    if len(parts) <= _FAN_IN:
        return apply(rule, parts, *statics)
    stages = [apply(rule, parts[i : i + _FAN_IN], *statics) for i in range(0, len(parts), _FAN_IN)]
    return _joined(_concat if rule is _stack else rule, stages, *statics)


def concat(parts: Iterable[Any], axis: int | None = 0) -> Tensor:
    """Joins tensors along an existing axis."""
    if axis is None:
        parts, axis = map(flatten, parts), 0
    return _joined(_concat, parts, integer("concat", axis))


concatenate = concat


def stack(parts: Iterable[Any], axis: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    return _joined(_stack, parts, integer("stack", axis))


def with_rank(x: Node, ndim: int) -> Node:
    """`x` with leading axes of size 1, until it has at least `ndim`."""
    return x.reshape(*(1,) * (ndim - x.ndim), *x.shape)


def _hstack(*parts: Node) -> Node:
    return _concat(*(with_rank(part, 1) for part in promoted(*parts)), int(parts[0].ndim > 1))


def hstack(parts: Iterable[Any]) -> Tensor:
    """Joins vectors end to end, and anything larger along its second axis."""
    return _joined(_hstack, parts)


def _vstack(*parts: Node) -> Node:
    return _concat(*(with_rank(part, 2) for part in promoted(*parts)), 0)


def vstack(parts: Iterable[Any]) -> Tensor:
    """Joins along the first axis, taking a vector for one row."""
    return _joined(_vstack, parts)


def _unstack(x: Node, axis: int) -> list[Node]:
    shape = ir.replaced(x.shape, axis)
    return [ir.slice(x, axis=axis, start=i, count=1, step=1).reshape(*shape) for i in range(x.shape[axis])]


def unstack(x: Any, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices along `axis`, without that axis. It undoes `stack`."""
    x = asarray(x)
    axis = axis_of("unstack", axis, x.shape)
    return tuple(map(wrap, apply_many(_unstack, (x,), axis))) if x.shape[axis] else ()


def _split(x: Node, bounds: Shape, axis: int) -> list[Node]:
    windows = (range(x.shape[axis])[start:stop] for start, stop in itertools.pairwise((0, *bounds, x.shape[axis])))
    return [ir.slice(x, axis=axis, start=window.start, count=len(window), step=1) for window in windows]


def _pieces(name: str, x: Any, indices_or_sections: Any, axis: int, equal: bool) -> list[Tensor]:
    x = asarray(x)
    axis, bounds = axis_of(name, axis, x.shape), integers(name, indices_or_sections)
    if not is_sequence(indices_or_sections):
        (sections,), length = bounds, x.shape[axis]
        if sections < 1 or (equal and length % sections):
            raise ShapeError(
                f"{name} needs a number of sections that divides the axis, got {sections} for axis {axis} of {x.shape}."
            )
        bounds = tuple(i * (length // sections) + min(i, length % sections) for i in range(1, sections))
    return list(map(wrap, apply_many(_split, (x,), bounds, axis)))


def split(x: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Cuts into that *number* of equal pieces, or before each of the given indices, as NumPy does."""
    return _pieces("split", x, indices_or_sections, axis, equal=True)


def array_split(x: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Like `split`, but the pieces may differ in length by one."""
    return _pieces("array_split", x, indices_or_sections, axis, equal=False)
