"""The generated code on other processors than this one."""

import platform

import pytest
from support import conformance
from support.samples import SAMPLES

from tabane.devices.cpu import CpuDevice, jit
from tabane.devices.cpu.language import generate
from tabane.devices.cpu.target import Target

HOST = Target.host()
AVX2 = Target(HOST.triple, "haswell", "+avx,+avx2,+fma,+f16c,-avx512f")
NEON = Target("aarch64-unknown-linux-gnu", "generic", "+neon")
_ELF_MACHINE = slice(18, 20)
_AARCH64 = (183).to_bytes(2, "little")


def conform(name, device):
    conformance.check_dtypes(name, device)
    conformance.check_shapes(name, device)
    conformance.check_views(name, device)


@pytest.fixture(scope="module")
def avx2():
    if not HOST.has("avx2"):
        pytest.skip(f"this {platform.machine()} processor cannot run AVX2")
    return CpuDevice("cpu-avx2", AVX2)


@pytest.mark.parametrize("name", sorted(SAMPLES))
def test_avx2_matches_reference(avx2, name):
    assert avx2.describe()["processor"] == "haswell (AVX2)"
    conform(name, avx2)


@pytest.fixture(scope="module")
def compiled_for_arm():
    return set()


@pytest.mark.parametrize("name", sorted(SAMPLES))
def test_every_kernel_compiles_for_arm(name, monkeypatch, compiled_for_arm):
    load = jit.Jit.load

    def load_and_cross_compile(self, code):
        if code[1:] not in compiled_for_arm:
            uses_bfloat16 = "bfloat" in generate(NEON, lambda: code.generator(*code.arguments))
            image = jit.object_code(code, NEON._replace(features="+neon,+bf16") if uses_bfloat16 else NEON)
            assert image[_ELF_MACHINE] == _AARCH64
            for helper in (b"__truncsfbf2", b"__truncsfhf2", b"__extendhfsf2"):  # no process is sure to have these
                assert helper not in image
            compiled_for_arm.add(code[1:])
        return load(self, code)

    monkeypatch.setattr(jit.Jit, "load", load_and_cross_compile)
    conform(name, CpuDevice())
    assert compiled_for_arm
