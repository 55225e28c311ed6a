"""The memory plan: a place for each Storage, reusing what is dead and overwriting what is about to be."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from tabane.compiler.expressions import Form
from tabane.compiler.kernels import Kernel, Loop, Store
from tabane.compiler.lowering import Lowered
from tabane.compiler.views import Storage
from tabane.ir.lengths import always_fits, padded, upper_bound
from tabane.runtime.buffers import ALIGNMENT
from tabane.runtime.device import Convention

ARENA, TABLE = -1, -2


class Place(NamedTuple):
    slot: int  # ARENA, TABLE, or an index into the inputs followed by the fresh buffers
    offset: int = 0


class MemoryPlan(NamedTuple):
    kernels: list[Kernel]
    places: dict[Storage | None, Place]
    fresh: list[int]  # the sizes of the buffers to allocate for each run
    arena: int  # the bytes of temporaries


class _Arena:
    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # (start, stop), the most recently freed last

    def take(self, nbytes: int) -> int:
        nbytes = padded(nbytes, ALIGNMENT)
        # The smallest gap that fits; of equals the latest, which is the likeliest to be in cache.
        fits = [gap for gap in reversed(self._gaps) if always_fits(nbytes, gap[1] - gap[0])]
        at_end = next((gap for gap in self._gaps if gap[1] == self.size), (self.size, self.size))
        start, stop = gap = min(fits, key=lambda gap: gap[1] - gap[0], default=at_end)
        if gap in self._gaps:
            self._gaps.remove(gap)
        if not fits:
            self.size = stop = upper_bound(stop, start + nbytes)
        if start + nbytes != stop:
            self._gaps.append((start + nbytes, stop))
        return start

    def give_back(self, start: int, nbytes: int) -> None:
        stop = start + padded(nbytes, ALIGNMENT)
        for gap in [gap for gap in self._gaps if gap[1] == start or gap[0] == stop]:
            self._gaps.remove(gap)
            start, stop = (gap[0], stop) if gap[1] == start else (start, gap[1])
        self._gaps.append((start, stop))


def _overwritable(loop: Loop, store: Store) -> Iterator[Storage]:
    """What `store` is computed from and may replace: the kernel reads it only at the point that it then writes."""
    if store.value.form is Form.COLUMN_TOTAL or loop.has_row_totals or not store.view.covers_storage:
        return
    gathered = {part.view.storage for part in loop.parts() if part.view and part.form is Form.GATHER}
    gathered.update(view.storage for view in (loop.product.views if loop.product else ()))
    for view in store.value.views():
        aligned = view[2:] == store.view[2:] and view.dtype.itemsize == store.view.dtype.itemsize
        candidate = aligned and view.covers_storage and view.storage not in gathered
        if view.storage and candidate and all(other == view for other in loop.reads() if other.storage is view.storage):
            yield view.storage


def plan_memory(lowered: Lowered, convention: Convention, may_stop: Callable[[Kernel], bool]) -> MemoryPlan:
    """`may_stop` tells the kernels after which a run can be abandoned. No input is overwritten before the last."""
    places: dict[Storage | None, Place] = {storage: Place(i) for i, storage in enumerate(lowered.inputs)}
    places |= dict.fromkeys(lowered.tables, Place(TABLE))
    outputs = set(lowered.outputs)
    uses = [[view.storage for view in (*kernel.reads(), *kernel.writes())] for kernel in lowered.kernels]
    last_use = {storage: i for i, storages in enumerate(uses) for storage in storages if storage not in outputs}
    last_stop = max((i for i, kernel in enumerate(lowered.kernels) if may_stop(kernel)), default=-1)
    arena, fresh, kernels = _Arena(), [], []

    def allocate(storage: Storage) -> Place:
        if storage not in outputs:
            return Place(ARENA, arena.take(storage.nbytes))
        fresh.append(storage.nbytes)
        return Place(len(lowered.inputs) + len(fresh) - 1)

    if convention.placed:
        places |= {storage: allocate(storage) for storage in lowered.outputs}
    for i, kernel in enumerate(lowered.kernels):
        dying = dict.fromkeys(storage for storage in uses[i] if last_use.get(storage) == i)
        for store in kernel.stores if isinstance(kernel, Loop) else ():
            assert isinstance(kernel, Loop)
            for old in _overwritable(kernel, store) if store.view.storage not in places else ():
                slot = places[old].slot
                suits = (
                    store.view.storage not in outputs if slot == ARENA else slot in convention.donated and i > last_stop
                )
                if suits and old in dying:
                    places[store.view.storage] = places[old]
                    del dying[old]
                    break
        unwritten = (view for view in kernel.reads() if not view.size)
        for view in (*unwritten, *kernel.writes()):
            if view.storage and view.storage not in places:
                places[view.storage] = allocate(view.storage)
        for storage in dying:
            if storage and places[storage].slot == ARENA:
                arena.give_back(places[storage].offset, storage.nbytes)
        if isinstance(kernel, Loop):
            kernel.stores = [store for store in kernel.stores if not _copies_onto_itself(store, places)]
        if any(kernel.writes()):
            kernels.append(kernel)
    for storage in lowered.outputs:
        if storage not in places:  # it is empty, so no kernel writes it
            places[storage] = allocate(storage)
    return MemoryPlan(kernels, places, fresh, arena.size)


def _copies_onto_itself(store: Store, places: dict[Storage | None, Place]) -> bool:
    source = store.value.view
    if store.value.form is not Form.LOAD or not source or not source.storage:
        return False
    return places[source.storage] == places[store.view.storage] and source[1:] == store.view[1:]
