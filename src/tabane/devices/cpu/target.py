"""The processor that code is generated for, and how many threads to run it on."""

from __future__ import annotations

import os
from typing import NamedTuple

import llvmlite.binding as llvm

from tabane.ir.errors import DeviceError
from tabane.ir.types import DType
from tabane.runtime.launcher import core_share


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str  # as LLVM writes them: "+avx2,-avx512f"

    @staticmethod
    def host() -> Target:
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM lists none on some systems; the processor's name then implies them
            features = ""
        return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and not self.has("avx512f") else 32

    @property
    def instruction_set(self) -> str:
        if not self.is_x86:
            return "NEON"
        return "AVX-512" if self.has("avx512f") else "AVX2" if self.has("avx2") else "SSE"

    @property
    def multiplies_pairs(self) -> bool:
        """Whether one instruction adds the products of two pairs of bfloat16 numbers to each float32 lane."""
        return self.has("avx512bf16" if self.is_x86 else "bf16")

    @property
    def multiplies_quads(self) -> bool:
        """Whether one instruction adds four products of bytes to each int32 lane."""
        if not self.is_x86:
            return self.has("dotprod")
        return self.has("avx512vnni" if self.has("avx512f") else "avxvnni")

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize


def thread_count() -> int:
    if setting := os.environ.get("TABANE_NUM_THREADS", "").strip():
        if not setting.isdecimal() or not 1 <= int(setting) <= 1024:
            raise DeviceError(f"TABANE_NUM_THREADS must be a whole number from 1 to 1024, got {setting!r}.")
        return int(setting)
    return max(1, int(core_share()))
