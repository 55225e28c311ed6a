"""Fusion: each new loop joins an earlier kernel over the same points, if it needs only that point or row from it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from tabane.compiler.expressions import Expression, Form
from tabane.compiler.kernels import Kernel, Loop, Store, Whole
from tabane.compiler.loops import reshaped
from tabane.compiler.views import Storage
from tabane.ir import check_index
from tabane.ir.types import Shape

_LARGEST_KERNEL = 320  # subexpressions; past this, registers spill and compilation is slow
_NEIGHBOURS = 4


def _fixed_axes(loop: Loop) -> int:
    """How many trailing axes must stay as they are."""
    return len(loop.shape) if loop.product else 2 if loop.row_parts else 1 if loop.column_parts else 0


def _stores_as(loop: Loop, shape: Shape) -> list[Store] | None:
    if shape == loop.shape:
        return loop.stores
    fixed = _fixed_axes(loop)
    if loop.product or (fixed and shape[-fixed:] != loop.shape[-fixed:]):
        return None
    stores = [reshaped(store, shape) for store in loop.stores]
    return None if None in stores else list(filter(None, stores))


def _forwarded(store: Store, earlier: list[Store]) -> Store | None:
    """`store` with its loads of what `earlier` stores replaced by the values, or None if it needs other points."""
    written = {each.view.storage for each in earlier}
    values = {
        each.view: each.value for each in earlier if not each.part_stride and each.value.form is not Form.COLUMN_TOTAL
    }

    def leaf(part: Expression, operands: tuple[Expression, ...]) -> Expression | None:
        assert part.view
        if part.view.storage in written:
            return values.get(part.view) if part.form is Form.LOAD else None
        return (
            part if operands == part.operands else Expression(part.form, part.dtype, part.detail, operands, part.view)
        )

    value = store.value.rewritten(leaf)
    return store._replace(value=value) if value else None


def _absorb(kernel: Kernel, loop: Loop) -> bool:
    if not isinstance(kernel, Loop) or kernel.size != loop.size or (kernel.product and _fixed_axes(loop)):
        return False
    if kernel.row_parts and loop.row_parts and kernel.row_parts != loop.row_parts:
        return False
    if len(kernel.parts()) + len(loop.parts()) > _LARGEST_KERNEL:
        return False
    for shape in dict.fromkeys((kernel.shape, loop.shape)):
        added = _stores_as(loop, shape)
        stores = added and _stores_as(kernel, shape)
        if stores and added and (store := _forwarded(added[0], stores)):
            kernel.shape, kernel.stores = shape, [*stores, store]
            kernel.row_parts = kernel.row_parts or loop.row_parts
            kernel.column_parts = kernel.column_parts or loop.column_parts
            return True
    return False


class Schedule:
    """Kernels in the order in which they run."""

    def __init__(self, donated: Collection[Storage], repeats: bool) -> None:
        """A Program that `repeats` many times a step is worth fusing even where loops share no memory."""
        self._repeats = repeats
        self.kernels: list[Kernel] = []
        self._donated, self._fence = donated, 0
        self._last_write: dict[Storage | None, int] = {}
        self._readers: defaultdict[Storage | None, list[int]] = defaultdict(list)

    def fence(self) -> None:
        """Keeps later loops out of the kernels so far."""
        self._fence = len(self.kernels)

    def add(self, kernel: Kernel, is_output: bool = False) -> None:
        reads, writes = list(kernel.reads()), list(kernel.writes())
        at = len(self.kernels)
        if isinstance(kernel, Loop) and not kernel.product:
            earliest = max(self._last_write.get(view.storage, -1) for view in reads + writes)
            streamed = [view.storage for view in reads if view.footprint == kernel.size]
            candidates = {earliest, *(i for storage in streamed for i in self._readers[storage][-_NEIGHBOURS:])}
            if self._repeats:
                candidates.add(at - 1)
            if is_output:  # an update goes after every reader of the old value, so that it can overwrite it
                readers = (i for storage in streamed if storage in self._donated for i in self._readers[storage])
                earliest = max(earliest, max(readers, default=-1))
            allowed = (i for i in sorted(candidates) if i >= max(earliest, self._fence))
            at = next((i for i in allowed if _absorb(self.kernels[i], kernel)), at)
        if at == len(self.kernels):
            self.kernels.append(kernel)
        for view in reads:
            self._readers[view.storage].append(at)
        for view in writes:
            self._last_write[view.storage] = at

    def pruned(self, outputs: Collection[Storage | None]) -> list[Kernel]:
        """The kernels, without the stores that were needed only within their own kernel."""
        needed, kept = set(outputs), []
        for kernel in reversed(self.kernels):
            if isinstance(kernel, Loop):
                kernel.stores = [store for store in kernel.stores if store.view.storage in needed]
            is_check = isinstance(kernel, Whole) and kernel.node.primitive is check_index  # it may have to raise
            if is_check or any(view.storage in needed for view in kernel.writes()):
                needed.update(view.storage for view in kernel.reads())
                kept.append(kernel)
        return kept[::-1]
