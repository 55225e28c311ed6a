"""The diagonals and triangles of matrices."""

from __future__ import annotations

from typing import Any

from tabane import ir
from tabane.ir import Node
from tabane.ir.errors import ShapeError
from tabane.ir.types import DType, Shape, widened
from tabane.tensors.core import Tensor
from tabane.tensors.functions.arguments import axes_of, integer, offset_of, size_of
from tabane.tensors.functions.creation import Place, created, float_or
from tabane.tensors.functions.reductions import total_dtype
from tabane.tensors.recording import apply


def _diagonal_numbers(shape: Shape) -> Node:
    """Which diagonal each element of a matrix is on: 0 for the main one, and positive above it."""
    return ir.positions(shape, 1) - ir.positions(shape, 0)


def _eye(k: Node, shape: Shape, dtype: DType) -> Node:
    return ir.equal(_diagonal_numbers(shape), offset_of("eye", "diagonal", k)).astype(dtype)


def eye(n: int, m: int | None = None, k: Any = 0, dtype: Any = None, device: Place = None) -> Tensor:
    """An `n` by `m` matrix of zeros, with ones on diagonal `k`."""
    shape = tuple(size_of("eye", size, "size") for size in (n, n if m is None else m))
    return created(_eye, (k,), device, shape, float_or(dtype))


def _above(name: str, x: Node, k: Node) -> Node:
    """How far each element of the matrices in `x` lies above diagonal `k`."""
    if x.ndim < 2:
        raise ShapeError(f"{name} needs a matrix, or a stack of them, got shape {x.shape}.")
    return _diagonal_numbers(x.shape[-2:]) - offset_of(name, "diagonal", k)


def _tril(x: Node, k: Node) -> Node:
    return ir.where(_above("tril", x, k) <= 0, x, 0)


def tril(x: Any, k: Any = 0) -> Tensor:
    """`x` with zeros above diagonal `k` of its last two axes."""
    return apply(_tril, (x, k))


def _triu(x: Node, k: Node) -> Node:
    return ir.where(_above("triu", x, k) >= 0, x, 0)


def triu(x: Any, k: Any = 0) -> Tensor:
    """`x` with zeros below diagonal `k` of its last two axes."""
    return apply(_triu, (x, k))


def _flat_diagonal(rows: int, columns: int, offset: int) -> tuple[int, int]:
    """Where a diagonal starts in the flattened matrix, and its length. Its elements are `columns + 1` apart."""
    length = max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    return max(offset, -offset * columns) if length else 0, length


def diagonal_of(name: str, x: Node, offset: int, axes: Shape) -> Node:
    """A diagonal across two axes, as a new last axis in their place."""
    if x.ndim < 2:
        raise ShapeError(f"{name} needs at least two axes, got shape {x.shape}.")
    axes = axes_of(name, axes, x.shape)
    x = ir.transpose(x, axes=(*(axis for axis in range(x.ndim) if axis not in axes), *axes))
    *lead, rows, columns = x.shape
    start, length = _flat_diagonal(rows, columns, offset)
    return ir.slice(x.reshape(*lead, rows * columns), axis=len(lead), start=start, count=length, step=columns + 1)


def _diagonal(x: Node, offset: int, axes: Shape) -> Node:
    return diagonal_of("diagonal", x, offset, axes)


def _which_diagonal(name: str, offset: int, axis1: int, axis2: int) -> tuple[int, Shape]:
    return integer(name, offset, "offset"), (integer(name, axis1), integer(name, axis2))


def diagonal(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The elements at [i, i + offset] of two axes, as a new last axis in their place."""
    return apply(_diagonal, (x,), *_which_diagonal("diagonal", offset, axis1, axis2))


def _trace(x: Node, offset: int, axes: Shape) -> Node:
    dtype = total_dtype(x)
    terms = diagonal_of("trace", x, offset, axes).astype(widened(dtype))
    return ir.reduce_sum(terms, axes=(terms.ndim - 1,)).reshape(*terms.shape[:-1]).astype(dtype)


def trace(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The sum of a `diagonal`."""
    return apply(_trace, (x,), *_which_diagonal("trace", offset, axis1, axis2))


def _diag(x: Node, k: int) -> Node:
    if x.ndim == 2:
        return diagonal_of("diag", x, k, (0, 1))
    if x.ndim != 1:
        raise ShapeError(f"diag needs a vector or a matrix, got shape {x.shape}; for more axes use tb.diagonal.")
    size = x.size + abs(k)
    start, _ = _flat_diagonal(size, size, k)
    return ir.unslice(x, axis=0, start=start, size=size * size, step=size + 1).reshape(size, size)


def diag(x: Any, k: int = 0) -> Tensor:
    """The matrix with a vector on diagonal `k`, or that diagonal of a matrix."""
    return apply(_diag, (x,), integer("diag", k, "diagonal"))
