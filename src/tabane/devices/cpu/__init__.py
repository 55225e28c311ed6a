"""The `cpu` device: vector kernels generated through LLVM, on one pool of threads."""

from __future__ import annotations

import functools

from tabane.devices.cpu.executable import CpuExecutable
from tabane.devices.cpu.jit import Jit
from tabane.devices.cpu.launch_list import Machine
from tabane.devices.cpu.pool import Pool
from tabane.devices.cpu.target import Target, thread_count
from tabane.ir import Program
from tabane.runtime.buffers import Arena
from tabane.runtime.device import Convention, Device, Executable


class CpuDevice(Device):
    """By default, for this processor and all the cores that the process may use."""

    def __init__(self, name: str = "cpu", target: Target | None = None, threads: int | None = None) -> None:
        self.name = name
        self._target = target or Target.host()
        self._threads = threads or thread_count()
        self._jit = Jit(self._target)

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


open_device = CpuDevice
