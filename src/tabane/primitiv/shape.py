"""Shapes: dimensions without trailing ones, and a batch size."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tabane.primitiv.arguments import Uncopyable, unsigned, unsigned_list

MAX_DEPTH = 8


class Shape(Uncopyable):
    """Every dimension beyond the depth is 1, so [3, 1] is [3], and a scalar is []."""

    __slots__ = ("_batch", "_dims")
    __iter__ = None  # every index is valid, so iterating would never end

    def __init__(self, dims: Sequence[int] | None = None, batch: int = 1) -> None:
        sizes, batch = [] if dims is None else unsigned_list("Shape", dims), unsigned("Shape", batch)
        if len(sizes) > MAX_DEPTH or 0 in sizes or not batch:
            raise RuntimeError(
                f"a Shape has at most {MAX_DEPTH} dimensions and no size of 0, got {sizes} with batch {batch}."
            )
        while sizes and sizes[-1] == 1:
            sizes.pop()
        self._dims, self._batch = tuple(sizes), batch

    def __getitem__(self, i: int) -> int:
        return self._dims[i] if unsigned("indexing a Shape", i) < len(self._dims) else 1

    def dims(self) -> list[int]:
        return list(self._dims)

    def depth(self) -> int:
        return len(self._dims)

    def batch(self) -> int:
        return self._batch

    def volume(self) -> int:
        """The number of elements in one example."""
        return math.prod(self._dims)

    def lower_volume(self, dim: int) -> int:
        """The product of the dimensions before `dim`."""
        return math.prod(self._dims[: unsigned("lower_volume", dim)])

    def size(self) -> int:
        """The number of elements in the whole batch."""
        return self._batch * self.volume()

    def has_batch(self) -> bool:
        return self._batch > 1

    def has_compatible_batch(self, rhs: ShapeLike) -> bool:
        return len({self._batch, as_shape(rhs)._batch} - {1}) <= 1

    def is_scalar(self) -> bool:
        return not self._dims

    def is_column_vector(self) -> bool:
        return len(self._dims) <= 1

    def is_matrix(self) -> bool:
        return len(self._dims) <= 2

    def has_same_dims(self, rhs: ShapeLike) -> bool:
        return self._dims == as_shape(rhs)._dims

    def has_same_loo_dims(self, rhs: ShapeLike, dim: int) -> bool:
        """Whether all dimensions but `dim` are equal."""
        other, dim = as_shape(rhs), unsigned("has_same_loo_dims", dim)
        return all(self[i] == other[i] for i in range(MAX_DEPTH) if i != dim)

    def resize_dim(self, dim: int, m: int) -> Shape:
        dim = dimension("resize_dim", dim)
        return Shape([m if i == dim else self[i] for i in range(max(self.depth(), dim + 1))], self._batch)

    def resize_batch(self, batch: int) -> Shape:
        return Shape(self._dims, batch)

    def update_dim(self, dim: int, m: int) -> None:
        self._dims = self.resize_dim(dim, m)._dims

    def update_batch(self, batch: int) -> None:
        self._batch = self.resize_batch(batch)._batch

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Shape):
            return NotImplemented
        return self._dims == other._dims and self._batch == other._batch

    def __str__(self) -> str:
        return f"[{','.join(map(str, self._dims))}]x{self._batch}"

    def __repr__(self) -> str:
        return f"Shape({self.dims()}, {self._batch})"


ShapeLike = Shape | Sequence[int]


def as_shape(shape: ShapeLike) -> Shape:
    return shape if isinstance(shape, Shape) else Shape(shape)


def dimension(caller: str, dim: object) -> int:
    if (dim := unsigned(caller, dim)) >= MAX_DEPTH:
        raise RuntimeError(f"{caller} needs a dim below {MAX_DEPTH}, got {dim}.")
    return dim
