"""The `cpu` device: vector kernels generated through LLVM, on one pool of threads."""

from __future__ import annotations

import ctypes
import functools
import time
from collections.abc import Callable

from tabane.devices.cpu.estimates import product_time
from tabane.devices.cpu.executable import CpuExecutable, placed_executable
from tabane.devices.cpu.jit import Jit
from tabane.devices.cpu.kernels.blocks import generate_mover
from tabane.devices.cpu.launch_list import Machine
from tabane.devices.cpu.launches import Code
from tabane.devices.cpu.pool import Pool
from tabane.devices.cpu.script import Script
from tabane.devices.cpu.target import Target, thread_count
from tabane.ir import Node, Program
from tabane.ir.types import DType
from tabane.runtime.buffers import Arena, Buffer
from tabane.runtime.counters import counters
from tabane.runtime.device import BLOCK_BYTES, Convention, Device, Executable, PlacedExecutable
from tabane.runtime.queue import queue


class CpuDevice(Device):
    """By default, for this processor and all the cores that the process may use."""

    def __init__(self, name: str = "cpu", target: Target | None = None, threads: int | None = None) -> None:
        self.name = name
        self._target = target or Target.host()
        self._threads = threads or thread_count()
        self._jit = Jit(self._target)
        self._movers: dict[DType | None, tuple[Callable[..., int], int]] = {}

    @functools.cached_property
    def _machine(self) -> Machine:
        return Machine(self._target, self._jit, Pool(self._jit, self._threads), Arena())

    def describe(self) -> dict[str, str]:
        return {
            "processor": f"{self._target.cpu} ({self._target.instruction_set})",
            "threads": str(self._threads),
            "kernel cache": str(self._jit.disk.folder),
        }

    def prepare(self, program: Program, convention: Convention) -> Executable:
        return CpuExecutable(program, convention, self._machine)

    def prepare_placed(self, program: Program) -> PlacedExecutable:
        return placed_executable(program, self._machine)

    def product_time(self, node: Node, width: DType | None) -> float:
        return product_time(node, width, self._target)

    def move_blocks(self, table: int, count: int, adding: DType | None) -> None:
        if adding not in self._movers:
            mover = self._jit.function(code := Code("move", generate_mover, (adding,)), 2)
            self._movers[adding] = mover, self._jit.load(code)[0]
        mover, address = self._movers[adding]
        counters.launches += 1
        if script := self._machine.script:
            return script.add_move(address, ctypes.string_at(table, count * BLOCK_BYTES), count)
        start = time.perf_counter() if counters.timers else 0
        mover(table, count)
        if start:
            counters.time("collect rows" if adding is None else "add rows", time.perf_counter() - start)

    def put_off(self, work: Callable[[], None], buffers: set[Buffer], uses: object) -> None:
        if self._threads == 1 or counters.timers:
            return work()
        machine = self._machine
        script = Script(machine, buffers, uses)
        try:
            queue.settle, machine.script = machine.pool.join, script
            work()
            script.put_on_queue()
        finally:
            queue.settle = machine.script = None
            machine.pool.join()  # an interrupted `catch_up` must not outlive the memory


open_device = CpuDevice
