"""Elementwise primitives on vectors: machine instructions for the basic ones, and their formulas for the rest."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from tabane import ir
from tabane.devices.cpu.language import (
    Value,
    Variable,
    call,
    constant,
    emit,
    intrinsic,
    joined,
    loop,
    matched,
    target,
    type_name,
    when,
    where,
)
from tabane.ir import Program
from tabane.ir.types import FLOATS, DType, Type, bfloat16, bool_, float16, float32, int8, int32, int64, uint16, uint32


def _cast(x: Value, dtype: DType) -> Value:
    if x.dtype == bfloat16:
        return (x.viewed(uint16).astype(uint32) << 16).viewed(float32)
    if dtype == bfloat16:  # to nearest even with integers, which every processor has
        bits = x.viewed(uint32)
        rounded = where(x.equals(x), bits + 0x7FFF + ((bits >> 16) & 1), bits | 0x400000)
        return (rounded >> 16).astype(uint16).viewed(bfloat16)
    half = f"<{x.lanes} x half>"
    if x.dtype == float16:
        bits = emit(float16, x.lanes, f"bitcast {x} to {half}")
        return emit(float32, x.lanes, f"fpext {half} {bits.name} to {type_name(float32, x.lanes)}")
    if dtype == float16:
        rounded = emit(float16, x.lanes, f"fptrunc {x} to {half}")
        return emit(float16, x.lanes, f"bitcast {half} {rounded.name} to {type_name(float16, x.lanes)}")
    if x.dtype in FLOATS and dtype.kind in "iu" and dtype.itemsize < 8 and dtype != int32:
        x = x.astype(int64 if dtype == uint32 else int32)  # so that it wraps around, as NumPy's does
    return x.astype(dtype)


def _divided(divide: Callable[[Value, Value], Value], by_minus_one: Callable[[Value], Any]) -> Callable[..., Value]:
    """Integer division with NumPy's answers where the processor would trap."""

    def safely(a: Value, b: Value) -> Value:
        if a.dtype in FLOATS:
            return _per_lane("fmod", a, b)
        negates = b.equals(-1) if a.dtype.kind == "i" else constant(False, bool_)
        return where(b.equals(0), 0, where(negates, by_minus_one(a), divide(a, where(b.equals(0) | negates, 1, b))))

    return safely


def _shifted(shift: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    """Shifts past the width, or by a negative amount, shift every bit out."""

    def safely(x: Value, amount: Value) -> Value:
        width = 8 * x.dtype.itemsize
        fits = (amount >= 0) & (amount < width)
        return where(fits, shift(x, amount & (width - 1)), shift(shift(x, matched(x, width - 1)[1]), matched(x, 1)[1]))

    return safely


def _absolute(x: Value) -> Value:
    return intrinsic("fabs", x) if x.dtype in FLOATS else where(x < 0, -x, x) if x.dtype.kind == "i" else x


_INSTRUCTIONS: dict[str, Callable[..., Value]] = {
    "add": lambda a, b: a | b if a.dtype == bool_ else a + b,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "absolute": _absolute,
    "fmod": _divided(operator.mod, lambda a: 0),
    "truncate_divide": _divided(operator.floordiv, operator.neg),
    "equal": Value.equals,
    "not_equal": Value.differs,
    "less": operator.lt,
    "less_equal": operator.le,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "left_shift": _shifted(operator.lshift),
    "right_shift": _shifted(operator.rshift),
    "select": where,
    "cast": _cast,
    "bitcast": Value.viewed,
    **{
        name: functools.partial(intrinsic, name)
        for name in ("sqrt", "fma", "floor", "ceil", "trunc", "rint", "copysign")
    },
}


def _scalef(x: Value, exponent: Value) -> Value:
    every_lane, current_rounding = "i16 -1", "i32 4"
    name = "llvm.x86.avx512.mask.scalef.ps.512"
    return call(name, x, exponent, x, every_lane, current_rounding, returns=float32, lanes=16)


def _per_lane(name: str, *operands: Value) -> Value:
    """Calls the C library for one lane after another."""
    dtype, results = operands[0].dtype, Variable(operands[0])
    for lane in loop(0, operands[0].lanes):
        found = call(name + "f" * (dtype == float32), *(x.lane(lane) for x in operands), returns=dtype)
        results.value = results.value.with_lane(lane, found)
    return results.value


@functools.cache
def _formula(name: str, dtypes: tuple[DType, ...], params: tuple[tuple[str, Any], ...]) -> Program | None:
    primitive = ir.PRIMITIVES[name]
    assert isinstance(primitive, ir.Elementwise)
    inputs = [ir.placeholder(Type((), dtype)) for dtype in dtypes]
    result = primitive.formula and primitive.formula(*inputs, **dict(params))
    return Program.between(inputs, [result]) if result else None


def compute(name: str, *operands: Value, **params: Any) -> Value:
    """Generates an elementwise primitive on vectors."""
    primitive, x = ir.PRIMITIVES[name], operands[0]
    assert isinstance(primitive, ir.Elementwise)
    if primitive is ir.scale_by_power_of_two and x.dtype == float32 and x.lanes >= 16 and target().has("avx512f"):
        return joined(list(map(_scalef, x.cut(16), operands[1].cut(16))))
    formula = _formula(name, tuple(each.dtype for each in operands), tuple(params.items()))
    if formula is None:
        return _per_lane(primitive.libm, *operands) if primitive.libm else _INSTRUCTIONS[name](*operands, **params)
    values = dict(zip(formula.inputs, operands))
    for node in formula.nodes:
        assert node.primitive
        if node.primitive is ir.constant:
            values[node] = constant(ir.literal(node), node.dtype, x.lanes)
        else:
            values[node] = compute(node.primitive.name, *(values[each] for each in node.operands), **node.params)
    if primitive.formula_limit is None:
        return values[formula.outputs[0]]
    assert primitive.libm
    result, beyond = Variable(values[formula.outputs[0]]), _absolute(x) >= primitive.formula_limit
    with when(beyond.any()):
        result.value = where(beyond, _per_lane(primitive.libm, *operands), result.value)
    return result.value


def fold_lanes(combine: str, x: Value) -> Value:
    """Combines all lanes, pairwise, leaving the result in each of them."""
    distance = x.lanes // 2
    while distance:
        x = compute(combine, x, x.shuffled([lane ^ distance for lane in range(x.lanes)]))
        distance //= 2
    return x


def widen(x: Value, dtype: DType, precision: DType | None = None) -> Value:
    """A vector as the `dtype` that is computed in, after rounding to `precision`."""
    for each in (dtype,) if precision is None or precision == x.dtype else (dtype, precision, dtype):
        x = x if x.dtype == each else compute("cast", x, dtype=each)
    return x


def paired(x: Value, second: Value | None = None) -> Value:
    """Two bfloat16 numbers in each lane of a float32 vector: neighbours in `x`, or one from each operand."""
    if second is not None:
        x = x.shuffled([lane + half for lane in range(x.lanes) for half in (0, x.lanes)], second)
    source = str(x)
    if x.dtype != bfloat16:
        x = widen(x, float32)
        source = f"<{x.lanes} x bfloat> {emit(bfloat16, x.lanes, f'fptrunc {x} to <{x.lanes} x bfloat>').name}"
    return emit(float32, x.lanes // 2, f"bitcast {source} to {type_name(float32, x.lanes // 2)}")


def add_pair_products(a: Value, b: Value, total: Value) -> Value:
    halves = f"<{2 * total.lanes} x bfloat>"
    pairs = (f"{halves} {emit(bfloat16, 2 * x.lanes, f'bitcast {x} to {halves}').name}" for x in (a, b))
    name = "llvm.x86.avx512bf16.dpbf16ps.512" if target().is_x86 else "llvm.aarch64.neon.bfdot.v4f32.v8bf16"
    return call(name, total, *pairs, returns=float32, lanes=total.lanes)


def add_quad_products(a: Value, b: Value, total: Value) -> Value:
    """Each lane of `a` and `b` holds four int8. The sum may be off by what it would be if `a` were all zeros."""
    a, b = a.viewed(int32), b.viewed(int32)
    if not target().multiplies_quads:
        for shift in (0, 8, 16, 24):
            total += ((a << shift) >> 24) * ((b << shift) >> 24)
        return total
    if target().is_x86:  # its first operand is unsigned, so 128 is added to each number
        a, name = a ^ -0x7F7F7F80, f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}"
    else:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
    quads = (emit(int8, 4 * x.lanes, f"bitcast {x} to {type_name(int8, 4 * x.lanes)}") for x in (a, b))
    return call(name, total, *quads, returns=int32, lanes=total.lanes)
