"""How primitiv's values lie in the engine.

The dimensions are reversed, which makes row-major order column-major: [2, 3] is a tensor of shape (3, 2), and `dim` is
axis `-1 - dim`. So no tensor has a leading 1. A batch is the hidden axis, and a batch of 1 has none.
"""

from __future__ import annotations

from typing import Any

import numpy as np

import tabane as tb
from tabane.ir.types import Array
from tabane.primitiv.arguments import wrong_type
from tabane.primitiv.shape import Shape, ShapeLike, as_shape

Stored = tuple[tuple[int, ...], int | None]  # an engine tensor's shape and batch size


def shape_of(x: tb.Tensor) -> Shape:
    return from_stored((x.shape, x.batch_size))


def from_stored(layout: Stored) -> Shape:
    return Shape(layout[0][::-1], layout[1] or 1)


def stored(shape: ShapeLike) -> Stored:
    shape = as_shape(shape)
    return tuple(shape.dims()[::-1]), shape.batch() if shape.has_batch() else None


def extent(x: tb.Tensor, dim: int) -> int:
    shape = x.shape
    return shape[-1 - dim] if dim < len(shape) else 1


def deepened(x: tb.Tensor, depth: int) -> tb.Tensor:
    """`x` with its implied ones written out, until it has `depth` axes."""
    return x if x.ndim >= depth else x.reshape((1,) * (depth - x.ndim) + x.shape)


def trimmed(x: tb.Tensor) -> tb.Tensor:
    """Undoes `deepened`."""
    return x.reshape(stored(shape_of(x))[0]) if x.shape[:1] == (1,) else x


def _floats(caller: str, data: Any) -> Array:
    array = np.asarray(data)
    if array.dtype.kind not in "fiub":
        raise TypeError(f"{caller} needs real numbers, got values of dtype {array.dtype}.")
    return array


def from_flat(caller: str, shape: Shape, data: Any, device: str) -> tb.Tensor:
    """Uploads values that are listed in column-major order, one example after another."""
    try:
        array = _floats(caller, data)
    except ValueError:
        raise TypeError(f"{caller} needs a flat list of numbers, got lists of unequal lengths.") from None
    if array.ndim != 1:
        raise TypeError(f"{caller} needs a flat list of numbers, got {array.ndim} axes; pass arrays to input().")
    if array.size != shape.size():
        raise RuntimeError(f"{caller} needs {shape.size()} values for shape {shape}, got {array.size}.")
    dims, batch = stored(shape)
    x = tb.tensor(array.reshape((batch, *dims) if batch else dims), tb.float32, device)
    return tb.batched(x) if batch else x


def from_arrays(data: Any, device: str) -> tb.Tensor:
    """Uploads one example, or a list of them, keeping each element's index."""
    examples = data if isinstance(data, list | tuple) else [data]
    for x in examples:
        if not isinstance(x, np.ndarray):
            raise wrong_type("input", "a NumPy array or a list of them (raw_input takes numbers)", x)
    shapes = list(dict.fromkeys(x.shape for x in examples))
    if len(shapes) != 1:
        raise RuntimeError(f"input needs one or more arrays of the same shape, got shapes {shapes}.")
    flat = np.concatenate([x.ravel("F") for x in examples])
    return from_flat("input", Shape(shapes[0], len(examples)), flat, device)


def to_arrays(x: tb.Tensor) -> list[Array]:
    examples = x.numpy().reshape(-1, *x.shape)
    return [examples[i, ...].T for i in range(len(examples))]
