"""A Program's launches, laid out in memory so that one native call runs them."""

from __future__ import annotations

import ctypes
import operator
import struct
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from tabane import ir
from tabane.compiler import routines, winograd
from tabane.compiler.kernels import Kernel, Loop, Transposition, Whole
from tabane.compiler.lowering import lower
from tabane.compiler.memory import ARENA, TABLE, plan_memory
from tabane.compiler.views import Storage, View
from tabane.devices.cpu.jit import Jit
from tabane.devices.cpu.kernels.attention import attention_launch
from tabane.devices.cpu.kernels.channelwise import CHANNELWISE, channelwise_launch
from tabane.devices.cpu.kernels.copy import transposition_launch
from tabane.devices.cpu.kernels.indexing import check_launch, scatter_launch, sort_launch
from tabane.devices.cpu.kernels.loop import loop_launch
from tabane.devices.cpu.kernels.product import product_launch
from tabane.devices.cpu.kernels.scan import ScanBody, scan_launch
from tabane.devices.cpu.kernels.selection import selection_launch
from tabane.devices.cpu.kernels.state_space import selective_scan_launch
from tabane.devices.cpu.kernels.winograd import winograd_launch
from tabane.devices.cpu.launches import SCRATCH_HEADER, Code, Launch, Word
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
from tabane.devices.cpu.script import Script
from tabane.devices.cpu.target import Target
from tabane.ir import Node, Program, per_program
from tabane.ir.interpreter import with_lengths
from tabane.ir.lengths import Monomial, evaluated, is_fixed, length, padded, terms_of, typical, upper_bound
from tabane.ir.types import Array, Type, bool_, float64, uint8
from tabane.runtime.buffers import ALIGNMENT, Arena, array_at
from tabane.runtime.counters import counters
from tabane.runtime.device import Convention
from tabane.transforms.scan import over_rows, scan

_APART = 128  # bytes between what different threads write
_SCRATCH = Storage(0)
WORK_BETWEEN_PAUSES = 300_000_000  # cycles of each thread: about 100 ms
_LAUNCHES: dict[ir.Primitive | None, Callable[[Whole], Launch]] = {
    ir.check_index: check_launch,
    ir.largest: selection_launch,
    routines.sort_choices: sort_launch,
    **dict.fromkeys((ir.attention, ir.attention_gradient), attention_launch),
    **dict.fromkeys((ir.selective_scan, ir.selective_scan_gradient), selective_scan_launch),
    **dict.fromkeys(CHANNELWISE, channelwise_launch),
}


@dataclass(eq=False)
class Machine:
    """What the launch lists of one device share."""

    target: Target
    jit: Jit
    pool: Pool
    arena: Arena
    script: Script | None = None  # while placed runs are being put off


def _scan_body(node: Node, machine: Machine) -> LaunchList:
    examples, counts = node.operands[1].shape[0], node.operands[0]
    rows = examples if counts.primitive is ir.constant and is_fixed(examples) else length(0, typical(examples) // 2)
    body = over_rows(node.params["body"], rows, node.params["carries"] + node.params["sequences"])
    return _placed_list(body, machine)


@per_program
def _placed_list(program: Program, machine: Machine) -> LaunchList:
    return LaunchList(program, Convention(0, frozenset(), placed=True), machine)


def _launch_of(kernel: Kernel, machine: Machine) -> Launch | None:
    """None for a primitive that NumPy runs."""
    if isinstance(kernel, Loop):
        return product_launch(kernel, machine.target, machine.pool.threads) if kernel.product else loop_launch(kernel)
    if isinstance(kernel, Transposition):
        return transposition_launch(kernel)
    node = kernel.node
    if node.primitive in (winograd.convolution, winograd.weights):
        return winograd_launch(kernel, machine.pool.threads)
    if node.primitive is ir.scatter:
        return scatter_launch(kernel, machine.pool.threads)
    if node.primitive is scan and (body := _scan_body(node, machine).as_scan_body(node.operands[1].shape[0])):
        return scan_launch(kernel.operands, kernel.results, node.params, body)
    return _LAUNCHES[node.primitive](kernel) if node.primitive in _LAUNCHES else None


class LaunchList:
    """Its table holds the addresses of the slots (the input buffers, then the fresh ones), then the numbers, and
    last the values of its Lengths: each one's, and then those of the products of them that it uses.

    Attributes:
        results: each output's slot.
        writes: for each launch, the slots that it writes.
        committed: how many launches it takes before the run can no longer fail.
        can_wait: whether a Script can run it: it cannot fail, and needs no Python.
    """

    def __init__(self, program: Program, convention: Convention, machine: Machine) -> None:
        def may_stop(kernel: Kernel) -> bool:
            if not isinstance(kernel, Whole):
                return False
            if kernel.node.primitive is scan:
                return _scan_body(kernel.node, machine).committed > 0 or _launch_of(kernel, machine) is None
            return kernel.node.primitive is ir.check_index or _launch_of(kernel, machine) is None

        lowered = lower(program, convention)
        plan = plan_memory(lowered, convention, may_stop)
        self._machine, self.fresh = machine, plan.fresh
        buffers = len(program.inputs) - convention.numbers
        first_number = FIRST_SLOT + buffers + len(plan.fresh)
        formats = ({float64: "d", bool_: "?7x"}.get(x.dtype, "q") for x in program.inputs[buffers:])
        self._format = f"={first_number}q{''.join(formats)}"
        self._first_length = first_number + convention.numbers
        sizes = (size for x in (*program.inputs, *program.nodes) for size in x.shape)
        self.symbols = 1 + max((x.number for size in sizes for key in terms_of(size) for x in key), default=-1)
        self.products: list[tuple[int, ...]] = []

        self._tables: dict[Storage | None, Array] = {
            storage: np.frombuffer(bits, uint8) for storage, bits in lowered.tables.items()
        }
        # Each Storage as (table entry, bytes past the address there). Numbers lie in the table itself.
        self._places: dict[Storage | None, tuple[int, int]] = {}
        for storage, (slot, offset) in plan.places.items():
            if slot == ARENA:
                self._places[storage] = ARENA_ADDRESS, offset
            elif slot == TABLE:
                self._places[storage] = ONE, self._tables[storage].ctypes.data - 1
            elif buffers <= slot < len(program.inputs):
                self._places[storage] = OWN_ADDRESS, 8 * (first_number + slot - buffers)
            else:
                self._places[storage] = FIRST_SLOT + slot - (0 if slot < buffers else convention.numbers), 0
        self.results = [self._places[storage][0] - FIRST_SLOT for storage in lowered.outputs]

        self.launches: list[Launch] = []
        self.writes: list[set[int]] = []
        self.library_calls: list[tuple[int, Whole]] = []  # each after so many launches
        self._bodies: dict[int, LaunchList] = {}  # of the scans, by the number of their launch
        self._wholes: dict[int, Whole] = {}  # by the number of their launch
        self.committed, self.kernel_count = 0, len(plan.kernels)
        for kernel in plan.kernels:
            if launch := _launch_of(kernel, machine):
                if isinstance(kernel, Whole):
                    self._wholes[len(self.launches)] = kernel
                    if kernel.node.primitive is scan:
                        self._bodies[len(self.launches)] = _scan_body(kernel.node, machine)
                self.launches.append(launch)
                entries = {self._places[view.storage][0] for view in kernel.writes()}
                self.writes.append({entry - FIRST_SLOT for entry in entries if entry >= FIRST_SLOT})
            elif isinstance(kernel, Whole):
                self.library_calls.append((len(self.launches), kernel))
            self.committed = len(self.launches) if may_stop(kernel) else self.committed

        threads, scratch = machine.pool.threads, upper_bound(*(launch.scratch for launch in self.launches))
        self.work = sum(launch.work for launch in self.launches)
        self.parallel = threads > 1 and any(not is_fixed(x.work) or x.work >= WORTH_SHARING for x in self.launches)
        temporaries, stride = padded(plan.arena, ALIGNMENT), padded(SCRATCH_HEADER + scratch, _APART)
        self.arena_bytes = temporaries + stride * (threads if self.parallel else 1)
        self._encode(temporaries, stride)
        self._stops = sorted([*self.library_calls, *self._pauses(convention.donated)], key=operator.itemgetter(0))
        self._has_stops_left = False
        self.can_wait = not self.committed and not self._stops

    def _pauses(self, donated: frozenset[int]) -> Iterator[tuple[int, None]]:
        """After how many launches to let Python see Ctrl-C. Once an input is overwritten, the run must go on."""
        work = 0
        for done, (launch, writes) in enumerate(zip(self.launches[:-1], self.writes), 1):
            if not donated.isdisjoint(writes):
                return
            work += typical(launch.work)
            if work >= WORK_BETWEEN_PAUSES * self._machine.pool.threads:
                work = 0
                yield done, None

    def _entry(self, monomial: Monomial) -> int:
        numbers = tuple(symbol.number for symbol in monomial)
        if len(numbers) < 2:
            return self._first_length + numbers[0] if numbers else ONE
        if numbers not in self.products:
            self.products.append(numbers)
        return self._first_length + self.symbols + self.products.index(numbers)

    def _encode(self, scratch_offset: int, scratch_stride: int) -> None:
        """Writes the header, the entries and the launches' own words to one array, and the terms to another."""
        self._libraries: list[object] = []
        fixed_part = len(Header._fields) + len(Entry._fields) * len(self.launches)
        self._list = np.zeros(fixed_part + sum(len(launch.words) for launch in self.launches), np.int64)
        self.address = self._list.ctypes.data
        self._places[_SCRATCH] = ARENA_ADDRESS, scratch_offset
        scratch = View(_SCRATCH, uint8, (), ())
        words: list[Word] = [*Header(self._machine.pool.address, 0, len(self.launches), 0, 0, scratch, scratch_stride)]
        at = self.address + 8 * fixed_part
        for launch in self.launches:
            words += [launch.code, at, *launch.tasks, launch.work, 0, 0]
            at += 8 * len(launch.words)
        words += [word for launch in self.launches for word in launch.words]

        terms: list[int] = []
        for i, word in enumerate(words):
            if isinstance(word, Code):
                words[i], library = self._machine.jit.load(word)
                self._libraries.append(library)
            elif type(word) is not int:
                entry, size = self._place(word) if isinstance(word, View) else (None, word)
                parts = [(self._entry(key), factor) for key, factor in terms_of(size).items()]
                if entry:
                    parts.append((entry, 1))
                terms += [x for entry, factor in parts for x in Term(entry, factor, 0)]
                terms[-1], words[i] = self.address + 8 * i, 0
        self._terms = np.array(terms, np.int64)
        layout = struct.Struct(f"{self._format}{self.symbols + len(self.products)}q")
        self.table = (ctypes.c_int64 * (layout.size // 8))()
        self.table_address, self.fill, self.pack = ctypes.addressof(self.table), layout.pack_into, layout.pack
        self.table[ONE] = 1
        header = Header(*words[: len(Header._fields)])
        header = header._replace(table=self.table_address, terms=self._terms.ctypes.data, term_count=len(terms) // 3)
        self._list[:] = np.array([*header, *words[len(header) :]], np.int64)

    def _place(self, view: View) -> tuple[int, int]:
        entry, offset = self._places[view.storage]
        return entry, offset + view.offset * view.dtype.itemsize

    def as_scan_body(self, examples: int) -> ScanBody | None:
        """None if a native loop cannot run this list."""
        if self.library_calls or self.products:
            return None
        rows_entry = self._first_length if self.symbols else FINISHED  # where there is none, anywhere harmless
        arena, work = (evaluated(size, [examples]) for size in (self.arena_bytes, self.work))
        return ScanBody(self.address, len(self.launches), self.table_address, rows_entry, arena, work)

    @property
    def has_finished(self) -> bool:
        """Whether all of the present run is done or left to the pool. Native code knows only of the launches."""
        return bool(self.table[FINISHED]) and not self._has_stops_left

    def run(self, last: int) -> None:
        """Runs the list as its table has it. Launches from `last` on are left to the pool."""
        done = 0
        if self._stops:
            self._has_stops_left = True
            for stop, kernel in self._stops:
                if stop <= last:
                    self._run_native(done, stop, 0)
                    done, self.table[FINISHED] = stop, 0
                if kernel:
                    self._call_library(kernel)
            self._has_stops_left = False
        self._run_native(done, last, last < len(self.launches))
        if counters.timers:
            entries = self._list[len(Header._fields) :][: len(self.launches) * len(Entry._fields)]
            for launch, words in zip(self.launches, entries.reshape(-1, len(Entry._fields)).tolist()):
                counters.time(launch.name, Entry(*words).nanoseconds * 1e-9, Entry(*words).began * 1e-9)

    def _run_native(self, first: int, last: int, offer: int) -> None:
        if failed := self._machine.pool.start(self.address, first, last, offer):
            self._explain(failed - 1)

    def _explain(self, failed: int) -> None:
        if body := self._bodies.get(failed):
            body._explain(body.table[FINISHED] - 1)
        check = self._wholes[failed]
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
        (entry, offset), size = self._places[view.storage], view.dtype.itemsize
        given = (offset, view.storage.nbytes, view.shape, view.offset * size, tuple(x * size for x in view.strides))
        offset, nbytes, shape, start, strides = with_lengths(given, self.table[self._first_length :])
        memory = array_at(self.table[entry] + offset, Type((nbytes,), uint8))
        return np.ndarray(shape, view.dtype, memory, start, strides)
