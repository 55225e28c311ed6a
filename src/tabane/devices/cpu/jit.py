"""From generated LLVM IR to functions in this process, through the disk cache."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from tabane.compiler.disk_cache import DiskCache
from tabane.devices.cpu.language import generate
from tabane.devices.cpu.launches import Code
from tabane.devices.cpu.target import Target
from tabane.runtime.cache import Cache
from tabane.runtime.counters import counters

_library_numbers = itertools.count()


@functools.cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )


def object_code(code: Code, target: Target) -> bytes:
    """Compiles the module that defines `code`. The target need not be this machine."""
    module = llvm.parse_assembly(generate(target, lambda: code.generator(*code.arguments)))
    machine = _machine(target)
    module.data_layout = str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False  # it is all explicit
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return bytes(machine.emit_object(module))


def _generator_digest() -> str:
    """Changes whenever code that takes part in generating kernels does."""
    package, digest = Path(__file__).parents[2], hashlib.sha256()
    for folder in ("ir", "compiler", "devices/cpu"):
        for path in sorted((package / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


class Jit:
    def __init__(self, target: Target) -> None:
        self._target = target
        self.disk = DiskCache(f"{target} {llvmlite.__version__} {_generator_digest()}")
        _machine(target)
        self._linker = llvm.create_lljit_compiler()
        self._loaded: Cache[Code, Any] = Cache(4096)
        self._pinned: list[object] = []

    def _build(self, code: Code) -> bytes:
        counters.compilations += 1
        return object_code(code, self._target)

    def load(self, code: Code) -> tuple[int, object]:
        """The function's address, which stays valid while the other result is held."""
        library = self._loaded.get(code)
        if library is None:
            key = f"{code.generator.__module__}.{code.generator.__name__}{code.arguments!r}"
            image = self.disk.get(key, lambda: self._build(code))
            builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process().export_symbol(code.function)
            library = self._loaded.put(code, builder.link(self._linker, f"kernel{next(_library_numbers)}"))
        return library[code.function], library

    def function(self, code: Code, parameters: int) -> Callable[..., int]:
        """The function, for Python to call with integers. It stays loaded for as long as this Jit lives."""
        address, library = self.load(code)
        self._pinned.append(library)
        return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * parameters)(address)
