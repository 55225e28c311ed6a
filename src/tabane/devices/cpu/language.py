"""A small vector language. Running a Python function that is written in it prints that function as LLVM IR.

`Value`s are scalars or vectors with Python's operators, and numbers and scalars adapt to the other operand. `loop`,
`repeat` and `when` are its control flow; Python's own loops and branches run while the code is generated.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tabane.devices.cpu.target import Target
from tabane.ir.types import FLOATS, HALVES, DType, bool_, float32, float64, int32, int64, uint8

Operand: TypeAlias = "Value | float"


class Module:
    """The functions of one compilation."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: dict[str, str] = {}
        self.definitions: list[str] = []
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.names = 0

    def name(self) -> str:
        self.names += 1
        return f"%v{self.names}"

    def __str__(self) -> str:
        return "\n".join([f'target triple = "{self.target.triple}"', *self.declarations.values(), *self.definitions])


_module: ContextVar[Module] = ContextVar("module")


def generate(target: Target, define: Callable[[], object]) -> str:
    token = _module.set(Module(target))
    try:
        define()
        return str(_module.get())
    finally:
        _module.reset(token)


def target() -> Target:
    return _module.get().target


def _statement(text: str) -> None:
    _module.get().lines.append(text)


def _named(text: str) -> str:
    module = _module.get()
    name = module.name()
    module.lines.append(f"{name} = {text}")
    return name


def _is_float(dtype: DType) -> bool:
    return dtype in FLOATS and dtype not in HALVES  # 16-bit floats are only bits, until they are converted


def type_name(dtype: DType, lanes: int = 0) -> str:
    scalar = {float32: "float", float64: "double", bool_: "i1"}.get(dtype) or f"i{8 * dtype.itemsize}"
    return f"<{lanes} x {scalar}>" if lanes else scalar


def _suffix(dtype: DType, lanes: int) -> str:
    """How an overloaded intrinsic's name spells a type."""
    scalar = f"f{8 * dtype.itemsize}" if _is_float(dtype) else type_name(dtype)
    return f"v{lanes}{scalar}" if lanes else scalar


def _operator(
    integer: str, floating: str = "", unsigned: str = "", flip: bool = False
) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        a, b = matched(other, self) if flip else matched(self, other)
        opcode = floating if _is_float(a.dtype) else integer if a.dtype.kind == "i" else unsigned or integer
        return emit(bool_ if "cmp" in opcode else a.dtype, a.lanes, f"{opcode} {a}, {b.name}")

    return apply


class Value:
    """A scalar, or with `lanes` a vector."""

    __slots__ = ("dtype", "lanes", "name")

    def __init__(self, name: str, dtype: DType, lanes: int = 0) -> None:
        self.name, self.dtype, self.lanes = name, dtype, lanes

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it is generated; use `when` or `where`")

    __add__ = __radd__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __rsub__ = _operator("sub", "fsub", flip=True)
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __truediv__ = _operator("", "fdiv")
    __rtruediv__ = _operator("", "fdiv", flip=True)
    __floordiv__ = _operator("sdiv", "", "udiv")  # toward zero, as in C
    __mod__ = _operator("srem", "frem", "urem")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("ashr", "", "lshr")
    __lt__ = _operator("icmp slt", "fcmp olt", "icmp ult")
    __le__ = _operator("icmp sle", "fcmp ole", "icmp ule")
    __gt__ = _operator("icmp slt", "fcmp olt", "icmp ult", flip=True)
    __ge__ = _operator("icmp sle", "fcmp ole", "icmp ule", flip=True)
    equals = _operator("icmp eq", "fcmp oeq")
    differs = _operator("icmp ne", "fcmp une")

    def __neg__(self) -> Value:
        return emit(self.dtype, self.lanes, f"fneg {self}") if _is_float(self.dtype) else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def spread(self, lanes: int) -> Value:
        """A scalar repeated in every lane."""
        if self.lanes == lanes:
            return self
        if not self.name.startswith("%"):
            return Value(f"splat ({self})", self.dtype, lanes)
        return constant(0, self.dtype, 1).with_lane(0, self).shuffled([0] * lanes)

    def lane(self, index: int | Value) -> Value:
        return emit(self.dtype, 0, f"extractelement {self}, {as_value(index)}") if self.lanes else self

    def with_lane(self, index: int | Value, scalar: Value) -> Value:
        return emit(self.dtype, self.lanes, f"insertelement {self}, {scalar}, {as_value(index)}")

    def shuffled(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """The given lanes of this vector followed by `other`."""
        return emit(
            self.dtype, len(lanes), f"shufflevector {self}, {self if other is None else other}, {_listed(lanes, int32)}"
        )

    def cut(self, lanes: int) -> list[Value]:
        """This vector as consecutive narrower ones."""
        return [self.shuffled(range(first, first + lanes)) for first in range(0, self.lanes, lanes)]

    def viewed(self, dtype: DType) -> Value:
        """The same bits."""
        return emit(dtype, self.lanes, f"bitcast {self} to {type_name(dtype, self.lanes)}")

    def astype(self, dtype: DType) -> Value:
        """C's conversion, between integers, bools, float32 and float64."""
        if dtype == bool_:
            return self.differs(0)
        if type_name(dtype) == type_name(self.dtype):
            return Value(self.name, dtype, self.lanes)
        widens = self.dtype == bool_ or dtype.itemsize > self.dtype.itemsize
        if _is_float(self.dtype):
            opcode = (
                ("fpext" if widens else "fptrunc") if _is_float(dtype) else f"fpto{'s' if dtype.kind == 'i' else 'u'}i"
            )
        elif _is_float(dtype):
            opcode = "sitofp" if self.dtype.kind == "i" else "uitofp"
        else:
            opcode = ("sext" if self.dtype.kind == "i" else "zext") if widens else "trunc"
        converted = emit(dtype, self.lanes, f"{opcode} {self} to {type_name(dtype, self.lanes)}")
        return emit(dtype, self.lanes, f"freeze {converted}") if opcode.startswith("fpto") else converted

    def any(self) -> Value:
        return call(f"llvm.vector.reduce.or.v{self.lanes}i1", self, returns=bool_)


def emit(dtype: DType, lanes: int, instruction: str) -> Value:
    return Value(_named(instruction), dtype, lanes)


def _listed(numbers: Sequence[int], dtype: DType) -> Value:
    return Value(f"<{', '.join(f'{type_name(dtype)} {number}' for number in numbers)}>", dtype, len(numbers))


def joined(parts: Sequence[Value]) -> Value:
    """The inverse of `cut`, for a power of two of parts."""
    if len(parts) == 1:
        return parts[0]
    low, high = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return low.shuffled(range(2 * low.lanes), high)


def lane_numbers(lanes: int, dtype: DType = int32) -> Value:
    return _listed(range(lanes), dtype)


def constant(number: Any, dtype: DType, lanes: int = 0) -> Value:
    if _is_float(dtype):
        text = f"0x{struct.pack('>d', float(dtype.type(number))).hex()}"
    elif dtype == bool_:
        text = "true" if number else "false"
    else:
        text = str(int(np.asarray(number, dtype).view(np.int16)) if dtype in HALVES else int(number))
    return Value(text, dtype).spread(lanes)


def as_value(x: Operand) -> Value:
    return x if isinstance(x, Value) else constant(x, int64)


def matched(*operands: Operand) -> list[Value]:
    values = [x for x in operands if isinstance(x, Value)] or [as_value(operands[0])]
    lanes = max(x.lanes for x in values)
    return [x.spread(lanes) if isinstance(x, Value) else constant(x, values[0].dtype, lanes) for x in operands]


def where(condition: Value, a: Operand, b: Operand) -> Value:
    x, y = (each.spread(condition.lanes or each.lanes) for each in matched(a, b))
    return emit(x.dtype, x.lanes, f"select {condition}, {x}, {y}")


def smaller(a: Operand, b: Operand) -> Value:
    x, y = matched(a, b)
    return where(x < y, x, y)


def larger(a: Operand, b: Operand) -> Value:
    x, y = matched(a, b)
    return where(x > y, x, y)


def call(
    function: str | Value, *arguments: Operand | Pointer | str, returns: DType | None = None, lanes: int = 0
) -> Value:
    """Calls a function of this module, an external one by name, or the one at an address."""
    typed = [x if isinstance(x, str) else str(x if isinstance(x, Pointer) else as_value(x)) for x in arguments]
    result = "void" if returns is None else type_name(returns, lanes)
    if isinstance(function, Value):
        callee = Pointer.at(function, uint8).name
    else:
        callee = f"@{function}"
        types = [x[: x.index(">") + 1] if x.startswith("<") else x.split()[0] for x in typed]
        _module.get().declarations.setdefault(function, f"declare {result} {callee}({', '.join(types)})")
    text = f"call {result} {callee}({', '.join(typed)})"
    if returns is None:
        _statement(text)
        return constant(0, int64)
    return emit(returns, lanes, text)


def intrinsic(name: str, *operands: Operand) -> Value:
    """An LLVM intrinsic whose operands and result have one type."""
    values = matched(*operands)
    dtype, lanes = values[0].dtype, values[0].lanes
    return call(f"llvm.{name}.{_suffix(dtype, lanes)}", *values, returns=dtype, lanes=lanes)


def multiply_add(a: Operand, b: Operand, c: Value) -> Value:
    """a * b + c, in one instruction where there is one."""
    return intrinsic("fmuladd", a, b, c) if _is_float(c.dtype) else c + matched(a, b)[0] * b


class Pointer:
    """An address of elements of `dtype`. Bools are bytes in memory."""

    __slots__ = ("dtype", "name")

    def __init__(self, name: str, dtype: DType) -> None:
        self.name, self.dtype = name, dtype

    @staticmethod
    def at(address: Value, dtype: DType) -> Pointer:
        return Pointer(_named(f"inttoptr {address} to ptr"), dtype)

    @staticmethod
    def either(condition: Value, a: Pointer, b: Pointer) -> Pointer:
        return Pointer(_named(f"select {condition}, {a}, {b}"), a.dtype)

    def __str__(self) -> str:
        return f"ptr {self.name}"

    @property
    def address(self) -> Value:
        return emit(int64, 0, f"ptrtoint {self} to i64")

    def to(self, dtype: DType) -> Pointer:
        return Pointer(self.name, dtype)

    @property
    def _stored(self) -> DType:
        return uint8 if self.dtype == bool_ else self.dtype

    def __add__(self, offset: int | Value) -> Pointer:
        """With a vector of offsets, a vector of addresses, for `gather` and `scatter`."""
        return Pointer(_named(f"getelementptr {type_name(self._stored)}, {self}, {as_value(offset)}"), self.dtype)

    def __getitem__(self, offset: int | Value) -> Value:
        return (self + offset).load(0)

    def __setitem__(self, offset: int | Value, value: Operand) -> None:
        (self + offset).store(value if isinstance(value, Value) else constant(value, self.dtype))

    def load(self, lanes: int, mask: Value | None = None) -> Value:
        """Lanes outside `mask` are 0, and their memory is not touched."""
        if mask is None:
            text = f"load {type_name(self._stored, lanes)}, {self}, align {self.dtype.itemsize}"
            return self._from_memory(emit(self._stored, lanes, text))
        return self._masked_load("load", "p0", f"ptr align {self.dtype.itemsize} {self.name}", mask)

    def gather(self, offsets: Value, mask: Value | None = None) -> Value:
        return self._masked_load("gather", f"v{offsets.lanes}p0", self._addresses(offsets), _or_all(mask, offsets))

    def store(self, value: Value, mask: Value | None = None) -> None:
        value = self._to_memory(value)
        if mask is None:
            _statement(f"store {value}, {self}, align {self.dtype.itemsize}")
        else:
            address = f"ptr align {self.dtype.itemsize} {self.name}"
            call(f"llvm.masked.store.{_suffix(value.dtype, value.lanes)}.p0", value, address, mask)

    def scatter(self, offsets: Value, value: Value, mask: Value | None = None) -> None:
        value = self._to_memory(value)
        name = f"llvm.masked.scatter.{_suffix(value.dtype, value.lanes)}.v{value.lanes}p0"
        call(name, value, self._addresses(offsets), _or_all(mask, offsets))

    def prefetch(self, level: int = 1) -> None:
        """Starts reading a line into that `level` of cache. The address need not be valid."""
        call("llvm.prefetch.p0", self, "i32 0", f"i32 {4 - level}", "i32 1")

    def atomic_load(self) -> Value:
        return emit(self.dtype, 0, f"load atomic {type_name(self.dtype)}, {self} acquire, align 8")

    def atomic_store(self, value: Operand) -> None:
        _statement(f"store atomic {as_value(value)}, {self} release, align 8")

    def atomic_add(self, value: Operand) -> Value:
        """Returns what was there before."""
        return emit(self.dtype, 0, f"atomicrmw add {self}, {as_value(value)} acq_rel")

    def replace(self, expected: int, value: int) -> Value:
        """Atomically writes `value` if `expected` is there, and says whether it did."""
        outcome = _named(f"cmpxchg {self}, {as_value(expected)}, {as_value(value)} acq_rel acquire")
        return emit(bool_, 0, f"extractvalue {{i64, i1}} {outcome}, 1")

    def _addresses(self, offsets: Value) -> str:
        return f"<{offsets.lanes} x ptr> align {self.dtype.itemsize} {(self + offsets).name}"

    def _masked_load(self, kind: str, address_type: str, address: str, mask: Value) -> Value:
        dtype, lanes = self._stored, mask.lanes
        name = f"llvm.masked.{kind}.{_suffix(dtype, lanes)}.{address_type}"
        return self._from_memory(call(name, address, mask, constant(0, dtype, lanes), returns=dtype, lanes=lanes))

    def _from_memory(self, value: Value) -> Value:
        return value.astype(bool_) if self.dtype == bool_ else value

    def _to_memory(self, value: Value) -> Value:
        return value.astype(uint8) if self.dtype == bool_ else value


def _or_all(mask: Value | None, like: Value) -> Value:
    return constant(True, bool_, like.lanes) if mask is None else mask


class Variable:
    """A mutable local, which LLVM keeps in a register."""

    def __init__(self, initial: Operand) -> None:
        self._initial = as_value(initial)
        module = _module.get()
        self._slot = module.name()
        module.entry.append(f"{self._slot} = alloca {self._initial.type}")
        self.value = self._initial

    @property
    def value(self) -> Value:
        return emit(self._initial.dtype, self._initial.lanes, f"load {self._initial.type}, ptr {self._slot}")

    @value.setter
    def value(self, value: Operand) -> None:
        _statement(f"store {matched(self._initial, value)[1]}, ptr {self._slot}")


def _label(name: str) -> None:
    _statement(f"{name[1:]}:")


@contextmanager
def when(condition: Value) -> Iterator[None]:
    inside, after = _module.get().name(), _module.get().name()
    _statement(f"br {condition}, label {inside}, label {after}")
    _label(inside)
    yield
    _statement(f"br label {after}")
    _label(after)


@contextmanager
def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """A while loop."""
    head = _module.get().name()
    _statement(f"br label {head}")
    _label(head)
    with when(condition()):
        yield
        _statement(f"br label {head}")
        _label(_module.get().name())


def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    """`for i in loop(...)` is a loop of the generated code, so its body runs once in Python."""
    counter = Variable(start)
    with repeat(lambda: counter.value < stop):
        index = counter.value
        yield index
        counter.value = emit(int64, 0, f"add nsw {index}, {as_value(step).name}")


def blocks(start: Operand, stop: Value, size: Operand) -> Iterator[tuple[Value, Value]]:
    """Loops over blocks of `size`, giving each one's start and length. The last may be shorter."""
    for first in loop(start, stop, size):
        yield first, smaller(stop - first, size)


def first_lanes(count: Value, lanes: int) -> Value:
    """The mask of the lanes below `count`."""
    return lane_numbers(lanes) < count.astype(int32)


class Span(NamedTuple):
    """Consecutive elements, one in each lane. With a mask, only its lanes exist."""

    start: Value
    lanes: int
    mask: Value | None


def spans(start: Operand, stop: Value, lanes: int, together: int = 1) -> Iterator[Span]:
    """Loops over whole vectors, `together` at a time, then generates the body again for the rest, with a mask."""
    whole = stop - ((stop - start) & (together * lanes - 1))
    for index in loop(start, whole, together * lanes):
        yield Span(index, together * lanes, None)
    if together == 1:
        with when(whole < stop):
            yield Span(whole, lanes, first_lanes(stop - whole, lanes))
    else:
        for index in loop(whole, stop, lanes):
            yield Span(index, lanes, first_lanes(stop - index, lanes))


def leave(result: Operand = 0) -> None:
    """Returns from the function."""
    _statement(f"ret {as_value(result)}")
    _label(_module.get().name())


def define(name: str, types: Sequence[type], body: Callable[..., object]) -> None:
    """Generates a function that returns an int64. Its parameters are int64 Values, or Pointers to int64."""
    module = _module.get()
    parameters = [kind(module.name(), int64) for kind in types]
    module.entry, module.lines, module.declarations[name] = [], [], ""
    body(*parameters)
    header = f"define i64 @{name}({', '.join(map(str, parameters))}) nounwind {{"
    module.definitions.append("\n".join([header, *module.entry, *module.lines, "ret i64 0", "}"]))


def function(body: Callable[..., object]) -> None:
    """A decorator that defines a function by the name and annotations of a Python one."""
    annotations = [kind for name, kind in body.__annotations__.items() if name != "return"]
    define(body.__name__, [{"Pointer": Pointer, "Value": Value}[kind] for kind in annotations], body)


def run(function: str | Value, *arguments: Operand | Pointer) -> Value:
    """Calls a function that `define` made, by its name or its address."""
    return call(function, *arguments, returns=int64)
