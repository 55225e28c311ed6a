"""Interning, and the simplification that happens whenever a Program is built."""

import gc
import weakref

import numpy as np
import pytest
from support.programs import assert_matches, run, traced
from support.samples import special_values

from tabane import ir
from tabane.ir import Program
from tabane.ir.types import Type, bfloat16, float32, float64, int32

MATRIX = Type((4, 6), float32)


def primitives(function, *types):
    return [node.primitive.name for node in Program.trace(function, types or [MATRIX]).nodes]


def window(x, start, count):
    return ir.slice(x, axis=0, start=start, count=count, step=1)


def test_equal_programs_are_one_object():
    assert Program.trace(lambda x: ir.exp(x) + 1, [MATRIX]) is Program.trace(lambda y: ir.exp(y) + 1.0, [MATRIX])


def test_programs_differ_by_wiring_constant_and_type():
    functions = [
        lambda a, b, c: a * b + c,
        lambda a, b, c: a * c + b,
        lambda a, b, c: a * 0.0,
        lambda a, b, c: a * -0.0,
        lambda a, b, c: a,
        lambda a, b, c: b,
        lambda a, b, c: [a, a],
    ]
    programs = [Program.trace(f, [Type((2,), dtype)] * 3) for f in functions for dtype in (float32, float64)]
    assert len(set(programs)) == len(programs)


def test_a_nan_constant_equals_itself():
    assert Program.trace(lambda x: x + np.nan, [MATRIX]) is Program.trace(lambda x: x + float("nan"), [MATRIX])


def test_an_unused_program_dies_with_what_was_derived_from_it():
    program = Program.trace(lambda x: x + 0.8125, [MATRIX])
    derived = ir.per_program(lambda each: Program.trace(lambda x: each(x * 3), [MATRIX]))
    assert derived(program) is derived(program)
    references = [weakref.ref(program), weakref.ref(derived(program))]
    del program
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_common_subexpressions_are_computed_once():
    assert primitives(lambda x: ir.exp(-x) * ir.exp(-x)) == ["negative", "exp", "multiply"]


def test_dead_code_is_dropped():
    assert primitives(lambda x: (x @ x.mT, ir.exp(x))[1]) == ["exp"]


def test_an_expression_is_cut_at_any_input():
    middle = ir.exp(ir.placeholder(MATRIX))
    assert Program.between([middle], [-middle]) is Program.trace(ir.negative, [MATRIX])


@pytest.mark.parametrize(
    "identity",
    [
        lambda x: 1 * x * 1,
        lambda x: x / 1,
        lambda x: x + -0.0 - 0,
        lambda x: ir.negative(-x),
        lambda x: x.mT.mT,
        lambda x: x.reshape(24).reshape(2, 12).reshape(4, 6),
        lambda x: x.astype(float64).astype(float32),
        lambda x: ir.broadcast(x, shape=(4, 6)),
        lambda x: window(ir.concat(ir.exp(x), x, axis=0), 4, 4),
        lambda x: ir.where(ir.full((), 2, float32) > 1, x, ir.exp(x)),
        lambda x: x * (ir.exp(ir.full((), 0, float32)) * 3 - 2),
        lambda x: ir.reduce_sum(x, axes=()),
    ],
)
def test_identities_vanish(identity):
    assert primitives(identity) == []


def test_a_division_stays_one_whatever_the_divisor():
    """Otherwise a mean over 64 examples would need another kernel than a mean over 63."""
    assert primitives(lambda x: x / 64) == primitives(lambda x: x / 63) == ["constant", "divide"]
    assert primitives(lambda x: x / 1) == []


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 0.0,
        lambda x: 0.0 - x,
        lambda x: x * 0,
        lambda x: x - x,
        lambda x: x / x,
        lambda x: x / 0.25,
        lambda x: x.astype(bfloat16).astype(float32),
    ],
)
def test_simplification_keeps_nans_infinities_zeros_and_rounding(function):
    x = special_values(float32)
    with np.errstate(all="ignore"):
        assert_matches(run(traced(function, x), [x])[0], function(x), operands=[x], signed_zeros=True)


def test_sixteen_bit_arithmetic_is_done_in_float32():
    program = Program.trace(lambda x: ir.reduce_sum(ir.exp(x), axes=(0,)), [Type((4,), bfloat16)])
    assert {node.dtype for node in program.nodes if node.primitive is not ir.cast} == {float32}
    assert program.outputs[0].dtype == bfloat16


def test_a_program_prints_as_ssa():
    assert repr(Program.trace(lambda a, b: a * b, [Type((2,), int32)] * 2)).splitlines() == [
        "program(%0: int32[2], %1: int32[2]):",
        "  %2: int32[2] = multiply(%0, %1)",
        "  return %2",
    ]
