"""Turning one stored expression or reduction into loops with as few, and as friendly, axes as possible."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tabane.compiler.expressions import Expression, Form, load
from tabane.compiler.kernels import Loop, Store, Transposition
from tabane.compiler.views import View, coalesced
from tabane.ir import Reduction, replaced
from tabane.ir.lengths import is_fixed, typical
from tabane.ir.types import Shape, Type

# Totals are taken in parts whose sizes depend only on the shape, so the bits do not depend on the threads.
_LONGEST_ROW = 65_536
_COLUMN_BLOCK = 16_384
_ROW_PARTS = 64
_WORTH_TRANSPOSING = 1024  # elements


def reshaped(store: Store, shape: Shape) -> Store | None:
    view, value = store.view.reshaped(shape), store.value.moved(lambda view: view.reshaped(shape))
    return Store(view, value, store.part_stride) if view and value else None


def _transposed(store: Store, axes: Sequence[int]) -> Store:
    if list(axes) == sorted(axes):
        return store
    value = store.value.moved(lambda view: view.transposed(axes))
    assert value
    return Store(store.view.transposed(axes), value)


def _simplified(store: Store, guide: View) -> Store:
    """Orders the axes as `guide` lies in memory, then merges them, leaving at least two."""
    store = _transposed(store, guide.order)
    shape = coalesced(store.view.shape, [view.strides for view in (store.view, *store.value.views())])
    merged = reshaped(store, (1,) * (2 - len(shape)) + shape)
    assert merged
    return merged


def elementwise_loop(destination: View, value: Expression) -> Loop:
    store = _simplified(Store(destination, value), destination)
    return Loop(store.view.shape, [store])


def reduction_loops(reduction: Reduction, destination: View, value: Expression, first: bool = True) -> Iterator[Loop]:
    """`destination` has the operand's shape, with stride 0 on the reduced axes. Each loop reduces one axis."""
    loaded = [view for view in value.views() if view.storage]
    guide = max(loaded, key=lambda view: view.footprint, default=None)
    if guide is None or guide.footprint < guide.size:
        guide = View.dense(None, Type(destination.shape, destination.dtype))
    store = _simplified(Store(destination, value), guide)
    rank = len(store.view.shape)
    reduced = [axis for axis in range(rank) if store.view.shape[axis] > 1 and not store.view.strides[axis]]
    if not reduced:
        yield Loop(store.view.shape, [store])
        return
    along_rows = reduced[-1] == rank - 1
    if not along_rows:
        store = _transposed(store, [*(axis for axis in range(rank - 1) if axis != reduced[-1]), reduced[-1], rank - 1])
    shape, axis = store.view.shape, rank - 1 if along_rows else rank - 2
    parts = _column_parts(shape[-1]) if along_rows else _row_parts(shape[-2], shape[-1], first)
    blocks = {"column_parts" if along_rows else "row_parts": parts}
    total = Expression(Form.ROW_TOTAL if along_rows else Form.COLUMN_TOTAL, value.dtype, reduction.name, (store.value,))
    if parts == 1 and len(reduced) == 1:
        yield Loop(shape, [Store(store.view, total)], None, **blocks)
        return
    partial = View.fresh(Type(replaced(shape, axis, parts), value.dtype))
    target = partial.with_axes(shape, replaced(partial.strides, axis, 0))
    yield Loop(shape, [Store(target, total, partial.strides[axis])], None, **blocks)
    yield from reduction_loops(reduction, store.view.with_axes(partial.shape, store.view.strides), load(partial), False)


def _column_parts(columns: int) -> int:
    return 1 if not is_fixed(columns) or columns <= _LONGEST_ROW else -(-columns // _COLUMN_BLOCK)


def _row_parts(rows: int, columns: int, first: bool) -> int:
    if not is_fixed(rows):
        return max(2, typical(rows) // 64)
    if rows <= _ROW_PARTS and (not first or columns >= _COLUMN_BLOCK):
        return 1
    # At least two parts, so that a small batch needs the same kernels as a large one.
    return max(2, min(rows // 32, _ROW_PARTS), rows // 1024)


def transposition(destination: View, source: View) -> Transposition | None:
    """The kernel for a copy that a loop would have to read or write one element at a time."""
    if source.size < _WORTH_TRANSPOSING or source.footprint != source.size or source.dtype.itemsize < 4:
        return None
    to, value, _ = _simplified(Store(destination, load(source)), destination)
    assert value.view
    *outer, last = value.view.strides
    if to.strides[-1] != 1 or last == 1 or 1 not in outer or max(to.shape[outer.index(1)], to.shape[-1]) < 8:
        return None
    axes = [*(axis for axis, stride in enumerate(outer) if axis != outer.index(1)), outer.index(1), len(outer)]
    return Transposition(to.transposed(axes), value.view.transposed(axes))
