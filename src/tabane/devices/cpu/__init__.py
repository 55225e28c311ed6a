"""The `cpu` device: vector kernels generated through LLVM, on one pool of threads."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

from tabane.devices.cpu.executable import CpuExecutable, placed_executable
from tabane.devices.cpu.jit import Jit
from tabane.devices.cpu.kernels.blocks import generate_mover
from tabane.devices.cpu.launch_list import Machine
from tabane.devices.cpu.launches import Code
from tabane.devices.cpu.pool import Pool
from tabane.devices.cpu.target import Target, thread_count
from tabane.ir import Program
from tabane.ir.types import DType
from tabane.runtime.buffers import Arena
from tabane.runtime.counters import counters
from tabane.runtime.device import Convention, Device, Executable, PlacedExecutable


class CpuDevice(Device):
    """By default, for this processor and all the cores that the process may use."""

    def __init__(self, name: str = "cpu", target: Target | None = None, threads: int | None = None) -> None:
        self.name = name
        self._target = target or Target.host()
        self._threads = threads or thread_count()
        self._jit = Jit(self._target)
        self._movers: dict[str, Callable[..., int]] = {}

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

    def move_blocks(self, table: int, count: int, adding: DType | None) -> None:
        name = "" if adding is None else adding.name
        if name not in self._movers:
            self._movers[name] = self._jit.function(Code("move", generate_mover, (adding,)), 2)
        counters.launches += 1
        start = time.perf_counter() if counters.timers else 0
        self._movers[name](table, count)
        if start:
            counters.time("add rows" if name else "collect rows", time.perf_counter() - start)


open_device = CpuDevice
