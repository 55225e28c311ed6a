"""The collectives that reduce and gather, in rounds over a Route.

MPI only moves bytes. Each element is reduced here, by one rank and in rank order, so the bits depend neither on MPI's
choice of algorithm nor on which ranks share a node, and 16-bit floats are summed in float32.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tabane.distributed.engine import Steps
from tabane.distributed.routes import Route
from tabane.ir.types import Array, DType, widened

REDUCTIONS: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum}
_ONE_ROUND = 16 << 10  # bytes from all ranks together, up to which each rank reduces everything


def as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def all_reduce(route: Route, rank: int, size: int, array: Array, op: str) -> Steps[Array]:
    data, dtype = as_bytes(array), array.dtype
    if size * len(data) <= _ONE_ROUND:
        _reduce((yield from route.share(data, len(data))), data, dtype, op)
        return array
    for start in range(0, len(data), size * route.width):
        chunk = data[start : start + size * route.width]
        width = -(-len(chunk) // (size * dtype.itemsize)) * dtype.itemsize
        parts = [chunk[owner * width : (owner + 1) * width] for owner in range(size)]
        yield from _reduce_round(route, rank, parts, parts[rank], dtype, op)
        yield from _gather_round(route, rank, parts)
    return array


def reduce_scatter(route: Route, rank: int, size: int, array: Array, out: Array) -> Steps[Array]:
    own = as_bytes(out)
    rows = as_bytes(array).reshape(size, len(own))
    for start in range(0, len(own), route.width):
        columns = slice(start, start + route.width)
        yield from _reduce_round(route, rank, list(rows[:, columns]), own[columns], array.dtype, "sum")
    return out


def all_gather(route: Route, rank: int, size: int, array: Array, out: Array) -> Steps[Array]:
    rows = as_bytes(out).reshape(size, array.nbytes)
    rows[rank] = as_bytes(array)
    for start in range(0, array.nbytes, route.width):
        yield from _gather_round(route, rank, list(rows[:, start : start + route.width]))
    return out


def _reduce_round(route: Route, rank: int, parts: list[Array], out: Array, dtype: DType, op: str) -> Steps[None]:
    rows = list((yield from route.scatter(parts)))
    rows[rank] = parts[rank]
    _reduce(rows, out, dtype, op)


def _gather_round(route: Route, rank: int, parts: list[Array]) -> Steps[None]:
    rows = yield from route.share(parts[rank], len(parts[0]))
    for owner, (part, row) in enumerate(zip(parts, rows)):
        if owner != rank:
            part[:] = row[: len(part)]


def _reduce(rows: Sequence[Array], out: Array, dtype: DType, op: str) -> None:
    first, second, *others = (row[: len(out)].view(dtype) for row in rows)
    combine, wide = REDUCTIONS[op], widened(dtype)
    with np.errstate(all="ignore"):
        if not others and wide == dtype:
            combine(first, second, out=out.view(dtype))
            return
        total = combine(first, second, dtype=wide)  # `out` may be a row that is yet to be read
        for row in others:
            combine(total, row, out=total)
        out.view(dtype)[:] = total
