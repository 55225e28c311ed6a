"""A Program's launches, laid out in memory so that one native call runs them."""

from __future__ import annotations

import ctypes
import struct
import time
from typing import NamedTuple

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
from tabane.devices.cpu.launches import SCRATCH_HEADER, Code, Launch, Word, round_up
from tabane.devices.cpu.pool import Pool
from tabane.devices.cpu.runner import (
    ARENA_ADDRESS,
    FINISHED,
    FIRST_SLOT,
    ONE,
    OWN_ADDRESS,
    WORTH_SHARING,
    Entry,
    Header,
    Term,
)
from tabane.devices.cpu.target import Target
from tabane.ir import Program
from tabane.ir.types import Array, bool_, float64
from tabane.runtime.buffers import Arena
from tabane.runtime.counters import counters
from tabane.runtime.device import Convention

_PAGE = 4096


class Machine(NamedTuple):
    """What the launch lists of one device share."""

    target: Target
    jit: Jit
    pool: Pool
    arena: Arena


def _launch_of(kernel: Kernel, machine: Machine) -> Launch | None:
    """None for a primitive that NumPy runs."""
    if isinstance(kernel, Loop):
        return product_launch(kernel, machine.target, machine.pool.threads) if kernel.product else loop_launch(kernel)
    if kernel.node.primitive in (ir.attention, ir.attention_gradient):
        return attention_launch(kernel)
    if kernel.node.primitive is ir.scatter:
        return scatter_launch(kernel, machine.pool.threads)
    return check_launch(kernel) if kernel.node.primitive is ir.check_index else None


class LaunchList:
    """Its table holds the addresses of the slots (the input buffers, then the fresh ones), and then the numbers.

    Attributes:
        results: each output's slot.
        writes: for each launch, the slots that it writes.
        committed: how many launches it takes before the run can no longer fail.
    """

    def __init__(self, program: Program, convention: Convention, machine: Machine) -> None:
        def may_stop(kernel: Kernel) -> bool:
            return isinstance(kernel, Whole) and (
                kernel.node.primitive is ir.check_index or _launch_of(kernel, machine) is None
            )

        lowered = lower(program, convention)
        plan = plan_memory(lowered, convention, may_stop)
        self._machine, self.fresh = machine, plan.fresh
        buffers = len(program.inputs) - convention.numbers
        first_number = FIRST_SLOT + buffers + len(plan.fresh)
        formats = ({float64: "d", bool_: "?7x"}.get(x.dtype, "q") for x in program.inputs[buffers:])
        layout = struct.Struct(f"={first_number}q{''.join(formats)}")
        self.table = (ctypes.c_int64 * (layout.size // 8))()
        self.table_address, self.fill = ctypes.addressof(self.table), layout.pack_into

        # Each Storage as (table entry, bytes past the address there). Numbers lie in the table itself.
        self._places: dict[Storage | None, tuple[int, int]] = {}
        for storage, (slot, offset) in plan.places.items():
            if slot == ARENA:
                self._places[storage] = ARENA_ADDRESS, offset
            elif buffers <= slot < len(program.inputs):
                self._places[storage] = OWN_ADDRESS, 8 * (first_number + slot - buffers)
            else:
                self._places[storage] = FIRST_SLOT + slot - (0 if slot < buffers else convention.numbers), 0
        self.results = [self._places[storage][0] - FIRST_SLOT for storage in lowered.outputs]

        self.launches: list[Launch] = []
        self.writes: list[set[int]] = []
        self.library_calls: list[tuple[int, Whole]] = []  # each after so many launches
        self._wholes: dict[int, Whole] = {}  # by the number of their launch
        self.committed, self.kernel_count = 0, len(plan.kernels)
        for kernel in plan.kernels:
            if launch := _launch_of(kernel, machine):
                if isinstance(kernel, Whole):
                    self._wholes[len(self.launches)] = kernel
                self.launches.append(launch)
                entries = {self._places[view.storage][0] for view in kernel.writes()}
                self.writes.append({entry - FIRST_SLOT for entry in entries if entry >= FIRST_SLOT})
            elif isinstance(kernel, Whole):
                self.library_calls.append((len(self.launches), kernel))
            self.committed = len(self.launches) if may_stop(kernel) else self.committed

        threads, scratch = machine.pool.threads, max((launch.scratch for launch in self.launches), default=0)
        self.parallel = threads > 1 and any(launch.work >= WORTH_SHARING for launch in self.launches)
        temporaries, stride = round_up(plan.arena, _PAGE), round_up(SCRATCH_HEADER + scratch, _PAGE)
        self.arena_bytes = temporaries + stride * (threads if self.parallel else 1)
        self._encode(temporaries, stride)

    def _encode(self, scratch_offset: int, scratch_stride: int) -> None:
        """Writes the header, the entries and the terms to one array, and the launches' own words to another."""
        self._libraries: list[object] = []
        self._words = np.zeros(sum(len(launch.words) for launch in self.launches), np.int64)
        terms: list[Term] = []

        def encoded(words: list[Word], address: int) -> list[int]:
            found = []
            for i, word in enumerate(words):
                if isinstance(word, View):
                    entry, offset = self._places[word.storage]
                    offset += word.offset * word.dtype.itemsize
                    terms.extend([Term(ONE, offset, 0)] * bool(offset) + [Term(entry, 1, address + 8 * i)])
                    word = 0
                elif isinstance(word, Code):
                    word, library = self._machine.jit.load(word)
                    self._libraries.append(library)
                found.append(word)
            return found

        self._words[:] = encoded([word for launch in self.launches for word in launch.words], self._words.ctypes.data)
        entries: list[Word] = []
        at = self._words.ctypes.data
        for launch in self.launches:
            entries += Entry(launch.code, at, launch.tasks, launch.work, 0)
            at += 8 * len(launch.words)
        self._list = np.zeros(len(Header._fields) + len(entries) + len(Term._fields) * (len(terms) + 2), np.int64)
        self.address = self._list.ctypes.data
        scratch = self.address + 8 * Header._fields.index("scratch")
        terms += [Term(ONE, scratch_offset, 0), Term(ARENA_ADDRESS, 1, scratch)]
        header = Header(
            self._machine.pool.address, self.table_address, len(self.launches), len(terms), 0, scratch_stride
        )
        self._list[:] = [*header, *encoded(entries, 0), *(word for term in terms for word in term)]

    def run(self, last: int) -> None:
        """Runs the list as its table has it. Launches from `last` on are left to the pool."""
        done = 0
        for stop, kernel in self.library_calls:
            self._run_native(done, stop, 0)
            done, self.table[FINISHED] = stop, 0
            self._call_library(kernel)
        self._run_native(done, last, last < len(self.launches))
        if counters.timers:
            entries = self._list[len(Header._fields) :][: len(self.launches) * len(Entry._fields)]
            for launch, words in zip(self.launches, entries.reshape(-1, len(Entry._fields)).tolist()):
                counters.time(launch.name, Entry(*words).nanoseconds * 1e-9, Entry(*words).began * 1e-9)

    def _run_native(self, first: int, last: int, offer: int) -> None:
        if failed := self._machine.pool.start(self.address, first, last, offer):
            check = self._wholes[failed - 1]
            ir.validate_indices(self._array(check.operands[0]), **check.node.params)
            raise AssertionError("the kernel refused an index that is valid")

    def _call_library(self, kernel: Whole) -> None:
        start, node = time.perf_counter(), kernel.node
        assert node.primitive
        with np.errstate(all="ignore"):
            found = node.primitive.reference(*map(self._array, kernel.operands), **node.params)
            for view, array in zip(kernel.results, found if node.results else [found]):
                self._array(view)[...] = array
        counters.time(f"numpy {node.primitive} {node.shape}", time.perf_counter() - start)

    def _array(self, view: View) -> Array:
        assert view.storage
        entry, offset = self._places[view.storage]
        memory = memoryview((ctypes.c_char * view.storage.nbytes).from_address(self.table[entry] + offset))
        size = view.dtype.itemsize
        return np.ndarray(
            view.shape, view.dtype, memory, view.offset * size, [stride * size for stride in view.strides]
        )
