"""Every rule of every primitive, generated from the table of primitives and their samples."""

import itertools

import numpy as np
import pytest
from support import conformance
from support.programs import assert_matches, check_derivatives, outputs_of, run, traced, type_of
from support.samples import SAMPLES, Draw, in_order

from tabane import ir
from tabane.ir.types import FLOATS, HALVES, float32, float64, int64, uint8, uint64
from tabane.transforms.grad import dependence
from tabane.transforms.vmap import vmap

NAMES = sorted(SAMPLES)
WITHOUT_GRADIENT = {"stop_gradient"}
COMPILED_DEVICES = ["cpu"]


def program_of(name, case):
    return traced(lambda *operands: outputs_of(ir.PRIMITIVES[name](*operands, **case.params)), *case.operands)


def small_cases(name, seed=0):
    return SAMPLES[name].small(Draw(SAMPLES[name].preferred(float64), seed))


def by_numpy_rule(name, case):
    with np.errstate(all="ignore"):
        found = ir.PRIMITIVES[name].reference(*case.operands, **case.params)
    return [np.asarray(x) for x in (found if isinstance(found, tuple | list) else [found])]


def test_every_primitive_has_samples():
    # A scan's parameter is a Program, so tests/tensors/test_scan.py checks it against a Python loop instead.
    assert set(SAMPLES) == set(ir.PRIMITIVES) - {ir.result.name, "scan"}


@pytest.mark.parametrize("name", NAMES)
def test_inferred_type_and_simplified_value_are_the_numpy_rules(name):
    samples, primitive = SAMPLES[name], ir.PRIMITIVES[name]
    widens = isinstance(primitive, ir.Reduction) or not getattr(primitive, "exact", True)
    cases = [
        case
        for dtype in in_order(samples.dtypes - HALVES if widens else samples.dtypes)
        for case in samples.typed(Draw(dtype))
    ]
    for case in [*cases, *small_cases(name), *samples.shaped(Draw(samples.preferred(float32)))]:
        inferred = primitive.infer(*map(type_of, case.operands), **case.params)
        expected = by_numpy_rule(name, case)
        assert (inferred if isinstance(inferred, list) else [inferred]) == list(map(type_of, expected)), case
        for found, each in zip(run(program_of(name, case), case.operands), expected):
            assert_matches(found, each, f"{name}{case}", **samples.tolerance)


@pytest.mark.parametrize("name", NAMES)
def test_first_and_second_derivatives_match_finite_differences(name):
    for case in small_cases(name):
        program = program_of(name, case)
        wanted = [i for i, x in enumerate(case.operands) if x.dtype in FLOATS and i not in SAMPLES[name].fixed]
        if wanted and any(x.dtype in FLOATS for x in program.outputs) and name not in WITHOUT_GRADIENT:
            check_derivatives(program, case.operands, wanted)
        else:
            assert not any(dependence(program))


@pytest.mark.parametrize("size", [0, 1, 3])
@pytest.mark.parametrize("name", NAMES)
def test_batching_matches_a_loop(name, size):
    for examples in zip(*(small_cases(name, seed) for seed in range(3))):
        program = program_of(name, examples[0])
        stacks = [np.stack(column) for column in zip(*(case.operands for case in examples))]
        for batched in itertools.product((False, True), repeat=len(stacks)):
            looped = [run(program, [x[i if has else 0, ...] for x, has in zip(stacks, batched)]) for i in range(3)]
            operands = [x[:size] if has else x[0, ...] for x, has in zip(stacks, batched)]
            for found, expected in zip(run(vmap(program, size, batched), operands), zip(*looped), strict=True):
                label = f"{name}{examples[0]} batched as {batched}"
                assert_matches(found, np.stack(expected)[:size], label, ulps=16, accumulated=True)


@pytest.mark.parametrize("name", [name for name in NAMES if ir.PRIMITIVES[name].expansion])
def test_expansion_matches_the_numpy_rule(name):
    for case in small_cases(name):
        program = traced(lambda *xs, case=case: ir.PRIMITIVES[name].expansion(*xs, **case.params), *case.operands)
        for found, expected in zip(run(program, case.operands), by_numpy_rule(name, case), strict=True):
            assert_matches(found, expected, f"{name}{case}", **SAMPLES[name].tolerance)


@pytest.mark.parametrize("name", [name for name in NAMES if getattr(ir.PRIMITIVES[name], "formula", None)])
def test_formula_matches_the_numpy_rule(name):
    primitive, samples = ir.PRIMITIVES[name], SAMPLES[name]
    for dtype in in_order(samples.dtypes if primitive.exact else samples.dtypes - HALVES):
        for case in samples.typed(Draw(dtype)):
            if primitive.formula_limit:
                case.operands = [x[abs(x) < primitive.formula_limit] for x in case.operands]
            inputs = [ir.placeholder(type_of(x)) for x in case.operands]
            if formula := primitive.formula(*inputs, **case.params):
                (found,) = run(ir.Program.between(inputs, [formula]), case.operands)
                assert_matches(found, *by_numpy_rule(name, case), f"{name}{case}", case.operands, **samples.tolerance)


@pytest.mark.parametrize("device", COMPILED_DEVICES)
@pytest.mark.parametrize("name", NAMES)
class TestAgainstReference:
    def test_dtypes_and_special_values(self, name, device):
        conformance.check_dtypes(name, device)

    def test_awkward_shapes(self, name, device):
        conformance.check_shapes(name, device)

    def test_views(self, name, device):
        conformance.check_views(name, device)


@pytest.mark.parametrize(
    ("dtype", "bad", "wrap"),
    [
        (int64, 7, True),
        (int64, -8, True),
        (int64, -1, False),
        (int64, -(2**63), True),
        (uint8, 255, True),
        (uint64, 2**64 - 1, True),
    ],
)
@pytest.mark.parametrize("size", [1, 17, 70_001])
def test_a_bad_index_raises_before_it_is_used(device, size, dtype, bad, wrap):
    table, indices = np.ones((7, 3), float32), np.zeros(size, dtype)
    indices[-1] = bad
    program = traced(lambda x, i: ir.gather(x, ir.check_index(i, size=7, wrap=wrap, ignore=None)), table, indices)
    with pytest.raises(IndexError, match=f"index {bad} is out of range for an axis of size 7"):
        run(program, [table, indices], device)


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        (0, 0, 0x99BA4EFE_6B200159),
        (2**64 - 1, 2**64 - 1, 0xBB002BE7_1CB996FC),
        (0x03707344_13198A2E, 0x85A308D3_243F6A88, 0x483DF7A0_C4923A9C),
    ],
)
def test_threefry_gives_random123s_known_answers(device, key, counter, expected):
    operands = [np.array([x], uint64).view(int64) for x in (key, counter)]
    assert run(traced(ir.threefry, *operands), operands, device)[0].view(uint64) == expected
