"""A Program's launch list, laid out so that one native call runs it."""

from __future__ import annotations

import ctypes
import operator
import struct
import time
from collections.abc import Callable, Sequence

import numpy as np

from tabane import ir
from tabane.compiler.kernels import Kernel, Loop, Whole
from tabane.compiler.lowering import lower
from tabane.compiler.memory import ARENA, plan_memory
from tabane.compiler.views import Storage, View
from tabane.devices.cpu.jit import Jit
from tabane.devices.cpu.kernels.attention import attention_launch
from tabane.devices.cpu.kernels.indexing import check_launch, scatter_launch
from tabane.devices.cpu.kernels.loop import loop_launch
from tabane.devices.cpu.kernels.product import product_launch
from tabane.devices.cpu.launches import SCRATCH_HEADER, Code, Launch, ceil_divide, round_up
from tabane.devices.cpu.pool import ARENA_ADDRESS, FINISHED, FIRST_SLOT, OWN_ADDRESS, Entry, Header, Pool
from tabane.devices.cpu.target import Target
from tabane.ir import Program
from tabane.ir.types import Array, bool_, float64
from tabane.runtime.buffers import Arena, Buffer
from tabane.runtime.counters import counters
from tabane.runtime.device import Convention

_WORTH_SHARING = 12_000  # cycles
_CHUNKS_PER_THREAD = 16
_PAGE = 4096
_address = operator.attrgetter("address")


def launch_of(kernel: Kernel, target: Target, threads: int) -> Launch | None:
    """None for a primitive that NumPy runs."""
    if isinstance(kernel, Loop):
        return product_launch(kernel, target, threads) if kernel.product else loop_launch(kernel)
    if kernel.node.primitive in (ir.attention, ir.attention_gradient):
        return attention_launch(kernel)
    if kernel.node.primitive is ir.scatter:
        return scatter_launch(kernel, threads)
    return check_launch(kernel) if kernel.node.primitive is ir.check_index else None


def _grain(launch: Launch, threads: int) -> int:
    if threads == 1 or launch.tasks == 1 or launch.work < _WORTH_SHARING:
        return 0
    chunks = min(threads * _CHUNKS_PER_THREAD, 4 * launch.work // _WORTH_SHARING)
    return ceil_divide(launch.tasks, chunks)


class CpuExecutable:
    def __init__(
        self, program: Program, convention: Convention, target: Target, jit: Jit, pool: Pool, arena: Arena
    ) -> None:
        def may_stop(kernel: Kernel) -> bool:
            if isinstance(kernel, Loop):
                return False
            return kernel.node.primitive is ir.check_index or launch_of(kernel, target, pool.threads) is None

        lowered = lower(program, convention)
        plan = plan_memory(lowered, convention, may_stop)
        self._pool, self._arena, self._fresh = pool, arena, plan.fresh
        buffers = len(program.inputs) - convention.numbers
        numbers = program.inputs[buffers:]
        formats = "".join("d" if x.dtype == float64 else "?7x" if x.dtype == bool_ else "q" for x in numbers)
        layout = struct.Struct(f"={FIRST_SLOT + buffers + len(plan.fresh)}q{formats}")
        self._table = (ctypes.c_int64 * (layout.size // 8))()
        self._table_address, self._fill = ctypes.addressof(self._table), layout.pack_into

        # Each Storage as (table entry, bytes past the address there). Numbers lie in the table itself.
        self._places: dict[Storage | None, tuple[int, int]] = {}
        for storage, (slot, offset) in plan.places.items():
            if slot == ARENA:
                self._places[storage] = ARENA_ADDRESS, offset
            elif buffers <= slot < len(program.inputs):
                self._places[storage] = OWN_ADDRESS, 8 * (FIRST_SLOT + len(plan.fresh) + slot)
            else:
                self._places[storage] = FIRST_SLOT + slot - (0 if slot < buffers else len(numbers)), 0
        self._results = [self._places[storage][0] - FIRST_SLOT for storage in lowered.outputs]

        launches: list[Launch] = []
        self._wholes: dict[int, Whole] = {}  # by the number of their launch
        self._library_calls: list[tuple[int, Whole]] = []  # each after so many launches
        for kernel in plan.kernels:
            launch = launch_of(kernel, target, pool.threads)
            if isinstance(kernel, Whole):
                if launch is None:
                    self._library_calls.append((len(launches), kernel))
                else:
                    self._wholes[len(launches)] = kernel
            launches += [launch] if launch else []
        self._names = [launch.name for launch in launches]
        self._count = len(plan.kernels)
        stride = round_up(SCRATCH_HEADER + max((launch.scratch for launch in launches), default=0), _PAGE)
        self._parallel = any(_grain(launch, pool.threads) for launch in launches)
        self._arena_bytes = round_up(plan.arena, _PAGE) + stride * (pool.threads if self._parallel else 1)
        self._encode(launches, jit, round_up(plan.arena, _PAGE), stride)

    def _place(self, view: View) -> tuple[int, int]:
        entry, offset = self._places[view.storage]
        return entry, offset + view.offset * view.dtype.itemsize

    def _encode(self, launches: list[Launch], jit: Jit, scratch_offset: int, scratch_stride: int) -> None:
        self._words = np.zeros(sum(len(launch.words) for launch in launches), np.int64)
        self._libraries: list[object] = []
        base = self._words.ctypes.data
        words: list[int] = []
        entries: list[int] = []
        relocations: list[int] = []

        def linked(code: Code) -> int:
            address, library = jit.load(code)
            self._libraries.append(library)
            return address

        for launch in launches:
            entries += Entry(
                linked(launch.code), base + 8 * len(words), launch.tasks, _grain(launch, self._pool.threads), 0
            )
            for word in launch.words:
                if isinstance(word, View):
                    relocations += [base + 8 * len(words), *self._place(word)]
                words.append(0 if isinstance(word, View) else linked(word) if isinstance(word, Code) else word)
        self._words[:] = words
        header = Header(self._pool.address, len(launches), len(relocations) // 3, scratch_offset, scratch_stride)
        self._list = np.array([*header, *entries, *relocations], np.int64)
        self._list_address = self._list.ctypes.data

    def __call__(
        self, buffers: Sequence[Buffer], numbers: Sequence[float], commit: Callable[[Sequence[Buffer]], None]
    ) -> None:
        slots = [*buffers, *map(Buffer, self._fresh)]
        results = list(map(slots.__getitem__, self._results))
        arena = self._arena.reserve(self._arena_bytes)
        self._fill(self._table, 0, 0, len(counters.timers), self._table_address, arena, *map(_address, slots), *numbers)
        counters.launches += self._count
        try:
            if self._parallel:
                self._pool.begin()
            if self._library_calls:
                self._run_in_pieces()
            else:
                self._run(0, len(self._names))
            commit(results)
        except BaseException:
            if self._table[FINISHED]:
                commit(results)
            raise
        finally:
            self._pool.end()
        if counters.timers:
            self._report_times()

    def _run(self, first: int, last: int) -> None:
        if failed := self._pool.run_list(self._list_address, self._table_address, first, last):
            check = self._wholes[failed - 1]
            ir.validate_indices(self._array(check.operands[0]), **check.node.params)
            raise AssertionError("the kernel refused an index that is valid")

    def _run_in_pieces(self) -> None:
        done, total = 0, len(self._names)
        for stop, kernel in self._library_calls:
            if done < stop:
                self._run(done, stop)
            done, self._table[FINISHED] = stop, 0
            start, primitive = time.perf_counter(), kernel.node.primitive
            assert primitive
            with np.errstate(all="ignore"):
                found = primitive.reference(*map(self._array, kernel.operands), **kernel.node.params)
                for view, array in zip(kernel.results, found if kernel.node.results else [found]):
                    self._array(view)[...] = array
            for timer in counters.timers:
                timer(f"numpy {primitive} {kernel.node.shape}", time.perf_counter() - start)
        self._run(done, total)

    def _report_times(self) -> None:
        entries = self._list[len(Header._fields) :][: len(self._names) * len(Entry._fields)]
        for name, words in zip(self._names, entries.reshape(-1, len(Entry._fields)).tolist()):
            for timer in counters.timers:
                timer(name, Entry(*words).nanoseconds * 1e-9)

    def _array(self, view: View) -> Array:
        assert view.storage
        entry, offset = self._places[view.storage]
        memory = (ctypes.c_char * view.storage.nbytes).from_address(self._table[entry] + offset)
        size = view.dtype.itemsize
        return np.ndarray(
            view.shape, view.dtype, memoryview(memory), view.offset * size, [stride * size for stride in view.strides]
        )
