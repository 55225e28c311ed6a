"""NumPy's indexing, for reading (`x[i]`) and for updates (`x.at[i]`)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tabane import ir
from tabane.ir import Node
from tabane.ir.errors import ShapeError
from tabane.ir.types import INTEGERS, Shape, bool_, int64
from tabane.tensors.core import Tensor
from tabane.tensors.functions.arguments import along, optional_axis, stored_in
from tabane.tensors.functions.creation import asarray, tensor
from tabane.tensors.operands import holds_tensors, host_array
from tabane.tensors.recording import apply


class Window(NamedTuple):
    """A slice. Where `start` is None it is an operand, so that a sliding window is always the same Program."""

    start: int | None
    length: int
    step: int


_INDEX = "index"  # an integer or an array of them, which is an operand
_NEW_AXIS = None
_GAP = "gap"  # an Ellipsis that stands for no axis; it still separates the arrays beside it
Layout = tuple[Window | str | None, ...]


def _window(item: slice, size: int, operands: list[Any]) -> Window:
    window = range(size)[item]
    start, length, step = window.start, len(window), window.step
    if length <= 1:
        start, step = start if length else 0, 1
    from_an_end = start in (0, size - 1) or not 0 <= start + length * step < size
    one_of_few_parts = length * 8 >= size and start % max(length, 1) == 0
    if from_an_end or one_of_few_parts or start < abs(step):
        return Window(start, length, step)
    operands.append(start)
    return Window(None, length, step)


def index_operand(indices: Any) -> Any:
    """An empty list holds integers, though NumPy would make floats of it."""
    return np.zeros(0, int64) if isinstance(indices, list | tuple | range) and not indices else indices


def _as_index(item: Any) -> Any:
    if isinstance(item, bool | np.bool_):
        raise IndexError("True and False are not indices; use an integer, or None for a new axis.")
    if isinstance(item, list | tuple | range):
        if holds_tensors(item):
            return asarray(item)
        return host_array(index_operand(item))
    if not isinstance(item, Tensor | np.ndarray | np.integer | int | slice) and item not in (None, ...):
        raise IndexError(f"an index is an integer, a slice, None, ..., or an integer or bool array; got {item!r}.")
    return item


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray) and item.dtype == bool_


def _mask_positions(mask: Any, shape: Shape) -> tuple[Any, ...]:
    if getattr(mask, "batch_size", None) is not None:
        raise ShapeError("a mask with a hidden batch would give each example its own length; use tb.where.")
    if not mask.ndim or mask.shape != shape[: mask.ndim]:
        raise IndexError(f"a mask needs the shape of the axes that it indexes, got {mask.shape} for {shape}.")
    return np.nonzero(np.asarray(mask))


def _parse(shape: Shape, index: Any) -> tuple[Layout, list[Any]]:
    """Splits an index into its static layout, which leaves out trailing axes, and its operands."""
    items = [_as_index(item) for item in (index if type(index) is tuple else (index,))]
    used = sum(item.ndim if _is_mask(item) else item is not None and item is not ... for item in items)
    if used > len(shape):
        raise IndexError(f"{used} indices are too many for shape {shape}.")
    if sum(item is ... for item in items) > 1:
        raise IndexError("an index can have only one ellipsis.")
    layout: list[Window | str | None] = []
    operands: list[Any] = []
    axis = 0
    for item in items:
        if item is None:
            layout.append(_NEW_AXIS)
        elif item is ...:
            layout += [Window(0, size, 1) for size in shape[axis : axis + len(shape) - used]] or [_GAP]
            axis += len(shape) - used
        elif isinstance(item, slice):
            layout.append(_window(item, shape[axis], operands))
            axis += 1
        else:
            for each in _mask_positions(item, shape[axis:]) if _is_mask(item) else [item]:
                layout.append(_INDEX)
                operands.append(each)
                axis += 1
    return tuple(layout), operands


def checked(name: str, index: Node, size: int, wrap: bool = True) -> Node:
    if index.dtype not in INTEGERS:
        raise IndexError(f"{name} needs integer indices, got {index.dtype}; convert them with astype(tb.int64).")
    if index.size and not size:
        raise IndexError(f"{name} got {index.size} indices for an axis of size 0, where every index is out of range.")
    return ir.check_index(index, size=size, wrap=wrap, ignore=None)


def gathered(x: Node, axes: Shape, indices: list[Node], destination: int) -> Node:
    """Indexes `axes` by arrays that broadcast together. Their shape takes the place `destination` in the result."""
    try:
        shape = ir.broadcast_shapes("indexing with several arrays", *(index.shape for index in indices))
    except ShapeError as error:
        raise IndexError(str(error)) from None
    front = ir.transpose(x, axes=(*axes, *(axis for axis in range(x.ndim) if axis not in axes)))
    found = ir.gather(front, *(ir.broadcast(index, shape=shape) for index in indices))
    rest = range(len(shape), found.ndim)
    return ir.transpose(found, axes=(*rest[:destination], *range(len(shape)), *rest[destination:]))


def _indexing(x: Node, *arguments: Any) -> Node:
    *given, layout = arguments
    operands, axis = iter(given), 0
    axes: list[int] = []
    indices: list[Node] = []
    for item in layout:
        if item is _GAP:
            continue
        if item is _NEW_AXIS:
            x = x.reshape(*x.shape[:axis], 1, *x.shape[axis:])
        elif item is _INDEX:
            axes.append(axis)
            indices.append(checked("indexing", next(operands), x.shape[axis]))
        elif item.start is None:
            x = gathered(x, (axis,), [_window_positions(item, next(operands))], axis)
        else:
            x = ir.slice(x, axis=axis, start=item.start, count=item.length, step=item.step)
        axis += 1
    if not axes:
        return x
    places = [i for i, item in enumerate(layout) if item is _INDEX]
    return gathered(x, tuple(axes), indices, axes[0] if places[-1] - places[0] < len(places) else 0)


def _window_positions(window: Window, start: Node) -> Node:
    return start + ir.iota(size=window.length) * window.step


def get_item(x: Tensor, index: Any) -> Tensor:
    if type(index) is int and x.shape:
        return apply(_indexing, (x, index), (_INDEX,))
    layout, operands = _parse(x.shape, index)
    return apply(_indexing, (x, *operands), layout)


_COMBINE: dict[str, Callable[[Node, Node], Node]] = {
    "set": lambda old, new: new,
    "add": ir.add,
    "max": ir.maximum,
    "min": ir.minimum,
}


def _fitted(update: Node, x: Node, shape: Shape, mode: str) -> Node:
    update = stored_in(f"at[...].{mode}", update, x)
    extra = max(update.ndim - len(shape), 0)
    try:
        return ir.broadcast(update.reshape(*update.shape[extra:]), shape=shape)
    except ShapeError:
        raise ShapeError(
            f"at[...].{mode} needs a value that broadcasts to the indexed shape {shape}, got {update.shape}."
        ) from None


def _update_windows(x: Node, update: Node, layout: tuple[Any, ...], mode: str, axis: int = 0) -> Node:
    """Contiguous slices need no index arrays: the result is the parts before, inside and after them."""
    if axis == len(layout):
        return _COMBINE[mode](x, update)
    start, length, _ = layout[axis]
    bounds = ((0, start), (start, length), (start + length, x.shape[axis] - start - length))
    before, inside, after = (ir.slice(x, axis=axis, start=at, count=count, step=1) for at, count in bounds)
    parts = [before, _update_windows(inside, update, layout, mode, axis + 1), after]
    return ir.concat(*([part for part in parts if part.shape[axis]] or [x]), axis=axis)


def _at(x: Node, update: Node, *arguments: Any) -> Node:
    *operands, layout, mode = arguments
    update = _fitted(update, x, _indexing(x, *operands, layout).shape, mode)
    if all(isinstance(item, Window) and item.start is not None and item.step == 1 for item in layout):
        return _update_windows(x, update, layout, mode)
    if not x.shape:
        return _COMBINE[mode](x, update.reshape())
    # Indexing each element's own position gives the places to write, whatever the form of the index.
    leading = x.shape[: max(sum(item not in (_NEW_AXIS, _GAP) for item in layout), 1)]
    places = [_indexing(ir.positions(leading, axis), *operands, layout) for axis in range(len(leading))]
    return ir.scattered(x, update, places, mode)


def _masked_at(x: Node, update: Node, mask: Node, mode: str) -> Node:
    if mask.shape != x.shape[: mask.ndim]:
        raise IndexError(f"a mask needs the shape of the axes that it indexes, got {mask.shape} for {x.shape}.")
    spread = mask.reshape(*mask.shape, *(1,) * (x.ndim - mask.ndim))
    return ir.where(spread, _COMBINE[mode](x, _fitted(update, x, x.shape, mode)), x)


class Indexer:
    """`x.at`, and `x.at[index]`. With repeated indices, `add`, `max` and `min` apply every update; `set` the last."""

    __iter__ = None  # every integer is a valid key, so iterating would never end

    def __init__(self, x: Tensor, index: Any = ...) -> None:
        self._x, self._index = x, index

    def __getitem__(self, index: Any) -> Indexer:
        return Indexer(self._x, index)

    def _update(self, value: Any, mode: str) -> Tensor:
        if _is_mask(self._index) and not getattr(value, "shape", isinstance(value, list | tuple)):
            return apply(_masked_at, (self._x, value, self._index), mode)  # needs no read of the mask
        layout, operands = _parse(self._x.shape, self._index)
        return apply(_at, (self._x, value, *operands), layout, mode)

    def get(self) -> Tensor:
        return get_item(self._x, self._index)

    def set(self, value: Any) -> Tensor:
        return self._update(value, "set")

    def add(self, value: Any) -> Tensor:
        return self._update(value, "add")

    def max(self, value: Any) -> Tensor:
        return self._update(value, "max")

    def min(self, value: Any) -> Tensor:
        return self._update(value, "min")


def _take(x: Node, indices: Node, axis: int | None, wrap: bool) -> Node:
    x, axis = along("take", x, axis)
    return gathered(x, (axis,), [checked("take", indices, x.shape[axis], wrap)], axis)


def take(x: Any, indices: Any, axis: int | None = None, *, allow_negative: bool = True) -> Tensor:
    """The slices at `indices` along `axis`. Negative indices count from the end, or raise if not allowed."""
    return apply(_take, (x, index_operand(indices)), optional_axis("take", axis), bool(allow_negative))


def along_axis(x: Node, indices: Node, axis: int) -> Node:
    """`take_along_axis` for indices that are known to be in range."""
    others = ir.broadcast_shapes("take_along_axis", ir.replaced(x.shape, axis, 1), ir.replaced(indices.shape, axis, 1))
    shape = ir.replaced(others, axis, indices.shape[axis])
    x = ir.broadcast(x, shape=ir.replaced(others, axis, x.shape[axis]))
    if not math.prod(shape):
        return ir.full(shape, 0, x.dtype)
    return ir.gather(
        x, *(ir.broadcast(indices, shape=shape) if i == axis else ir.positions(shape, i) for i in range(x.ndim))
    )


def _take_along_axis(x: Node, indices: Node, axis: int | None) -> Node:
    x, axis = along("take_along_axis", x, axis)
    if x.ndim != indices.ndim:
        raise ShapeError(f"take_along_axis needs indices with as many axes as x, got {indices.shape} for {x.shape}.")
    return along_axis(x, checked("take_along_axis", indices, x.shape[axis]), axis)


def take_along_axis(x: Any, indices: Any, axis: int | None = -1) -> Tensor:
    return apply(_take_along_axis, (x, indices), optional_axis("take_along_axis", axis))


def nonzero(x: Any) -> tuple[Tensor, ...]:
    """For each axis, the indices of the elements that are not 0. It reads `x`, since their number is a shape."""
    x = asarray(x)
    if x.batch_size is not None:
        raise ShapeError("nonzero with a hidden batch would give each example its own length; use x.unbatched().")
    if not x.shape:
        raise ShapeError("nonzero needs at least one axis, got a scalar; use x != 0.")
    return tuple(tensor(indices, int64, x.device) for indices in np.nonzero(np.asarray(x)))
