"""The elementwise family, and its arithmetic, comparisons and conversions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tabane.ir.errors import DTypeError
from tabane.ir.movement import all_batched, broadcast, broadcast_shapes
from tabane.ir.node import Node, Operand, Primitive
from tabane.ir.sources import constant, full, full_like, literal
from tabane.ir.types import DTYPES, FLOATS, HALVES, INTEGERS, DType, Type, bool_, float32, widened

NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {bool_}


@dataclass(eq=False, repr=False)
class Elementwise(Primitive):
    """A function of corresponding elements. Applying one broadcasts the operands and makes numbers constants.

    Attributes:
        accepts: the dtypes that it is defined on.
        formula: how a kernel computes it from simpler elementwise primitives, or None for a dtype that it does not
            cover. Operators with no formula are machine instructions.
        formula_limit: the formula holds only for operands smaller than this.
        libm: the C library's function for whatever the formula does not cover.
        exact: it does no arithmetic, so 16-bit floats pass through without being widened.
    """

    accepts: frozenset[DType] = DTYPES
    formula: Callable[..., Node | None] | None = None
    formula_limit: float | None = None
    libm: str | None = None
    exact: bool = False

    def __call__(self, *operands: Operand, **params: Any) -> Node:
        nodes = [x for x in operands if isinstance(x, Node)]
        shape, dtype = nodes[-1].type
        if dtype not in self.accepts:
            raise DTypeError(f"{self.name} is not defined on {dtype}; convert the operands with astype().")
        if any(x.shape != shape for x in nodes):
            shape = broadcast_shapes(self.name, *(x.shape for x in nodes))
        working = dtype if self.exact else widened(dtype)
        fitted = [
            (x if x.shape == shape else broadcast(x, shape=shape)) if isinstance(x, Node) else full(shape, x, working)
            for x in operands
        ]
        if working == dtype:
            return Primitive.__call__(self, *fitted, **params)
        wide = Primitive.__call__(self, *(x.astype(working) for x in fitted), **params)
        return wide.astype(dtype) if wide.dtype == working else wide

    def bind(self, operands: tuple[Node, ...], params: dict[str, Any], type: Type | list[Type]) -> Node:
        if operands[0].primitive is constant and all(x.primitive is constant for x in operands):
            assert isinstance(type, Type)
            with np.errstate(all="ignore"):
                folded = self.reference(*(np.asarray(literal(x)) for x in operands), **params)
            return full(type.shape, folded, type.dtype)
        return Primitive.bind(self, operands, params, type)


def elementwise(
    name: str,
    reference: Callable[..., Any],
    gradient: Callable[..., Any] | None = None,
    *,
    accepts: frozenset[DType] = FLOATS,
    returns: DType | None = None,
    infer: Callable[..., Type] | None = None,
    **rules: Any,
) -> Elementwise:
    """Declares an elementwise primitive. `gradient(g, y, *operands)` gives a cotangent, or a tuple of them."""

    def same_type(*types: Type, **params: Any) -> Type:
        if any(each.dtype != types[0].dtype for each in types):
            raise DTypeError(f"{name} needs operands of one dtype, got {' and '.join(x.dtype.name for x in types)}.")
        return types[0] if returns is None else Type(types[0].shape, returns)

    def cotangents(*arguments: Node, **params: Any) -> Sequence[Node | None]:
        assert gradient is not None
        found = gradient(*arguments, **params)
        return found if isinstance(found, tuple) else (found,)

    def batch(size: int, batched: Sequence[bool], *operands: Node, **params: Any) -> Node:
        return primitive(*all_batched(size, batched, operands), **params)

    primitive = Elementwise(
        name, infer or same_type, reference, cotangents if gradient else None, batch, accepts=accepts, **rules
    )
    return primitive


def _is(x: Node, value: float) -> bool:
    """Whether `x` is this constant, telling 0.0 from -0.0: adding the former is not the identity."""
    return x.primitive is constant and x.params["bits"] == np.asarray(value).astype(x.dtype).tobytes()


def _without(identity: float) -> Callable[[Node, Node], Node | None]:
    return lambda a, b: a if _is(b, identity) else b if _is(a, identity) else None


def _cast_is_lossless(source: DType, target: DType) -> bool:
    return source in FLOATS and target in FLOATS and target.itemsize > source.itemsize


def _simplify_cast(x: Node, dtype: DType) -> Node | None:
    if x.dtype == dtype:
        return x
    if x.primitive is cast and _cast_is_lossless(x.operands[0].dtype, x.dtype):
        return x.operands[0].astype(dtype)
    return None


def _cast_formula(x: Node, dtype: DType) -> Node | None:
    """Machines convert 16-bit floats only to and from float32."""
    if HALVES & {x.dtype, dtype} and float32 not in (x.dtype, dtype):
        return Node(cast, (x.astype(float32),), {"dtype": dtype}, Type(x.shape, dtype))
    return None


cast: Elementwise = elementwise(
    "cast",
    lambda x, dtype: x.astype(dtype),
    lambda g, y, x, dtype: g.astype(x.dtype),
    accepts=DTYPES,
    infer=lambda x, dtype: Type(x.shape, dtype),
    simplify=_simplify_cast,
    formula=_cast_formula,
    exact=True,
)
bitcast = elementwise(
    "bitcast",
    lambda x, dtype: np.asarray(x).view(dtype),
    accepts=NUMBERS,
    infer=lambda x, dtype: Type(x.shape, dtype),
    exact=True,
)
stop_gradient = elementwise(
    "stop_gradient", lambda x: x, accepts=DTYPES, expansion=lambda x: x, marker=True, exact=True
)


def _identity(name: str, **rules: Any) -> Elementwise:
    return elementwise(name, lambda x: x, lambda g, y, x: g, accepts=DTYPES, exact=True, **rules)


checkpoint_start = _identity("checkpoint_start", expansion=lambda x: x, marker=True)
checkpoint_end = _identity("checkpoint_end", expansion=lambda x: x, marker=True)
# What is computed from a barrier is neither merged with, nor run together with, what came before it.
barrier = _identity("barrier")

select: Elementwise = elementwise(
    "select",
    np.where,
    lambda g, y, condition, a, b: (None, where(condition, g, 0), where(condition, 0, g)),
    accepts=DTYPES,
    infer=lambda condition, a, b: a,
    simplify=lambda condition, a, b: None if (fixed := literal(condition)) is None else a if fixed else b,
    exact=True,
)


def where(condition: Node, a: Operand, b: Operand) -> Node:
    """`a` where `condition` holds and `b` elsewhere. One of the two may be a number."""
    return select(condition, a, b)


add = elementwise("add", np.add, lambda g, y, a, b: (g, g), accepts=DTYPES, simplify=_without(-0.0))
subtract = elementwise(
    "subtract", np.subtract, lambda g, y, a, b: (g, -g), accepts=NUMBERS, simplify=lambda a, b: a if _is(b, 0) else None
)
multiply = elementwise("multiply", np.multiply, lambda g, y, a, b: (g * b, g * a), accepts=DTYPES, simplify=_without(1))
divide = elementwise(
    "divide", np.divide, lambda g, y, a, b: (g / b, -(g / b) * y), simplify=lambda a, b: a if _is(b, 1) else None
)
negative: Elementwise = elementwise(
    "negative",
    np.negative,
    lambda g, y, x: -g,
    accepts=NUMBERS,
    simplify=lambda x: x.operands[0] if x.primitive is negative else None,
)
absolute = elementwise("absolute", np.abs, lambda g, y, x: g * sign(x), accepts=DTYPES)
sqrt = elementwise("sqrt", np.sqrt, lambda g, y, x: g / (2 * y))
fma = elementwise(
    "fma",
    lambda a, b, c: (a.astype(np.longdouble) * b + c).astype(c.dtype),
    lambda g, y, a, b, c: (g * b, g * a, g),
)

equal = elementwise("equal", np.equal, accepts=DTYPES, returns=bool_)
not_equal = elementwise("not_equal", np.not_equal, accepts=DTYPES, returns=bool_)
less = elementwise("less", np.less, accepts=DTYPES, returns=bool_)
less_equal = elementwise("less_equal", np.less_equal, accepts=DTYPES, returns=bool_)

bitwise_and = elementwise("bitwise_and", np.bitwise_and, accepts=BITS)
bitwise_or = elementwise("bitwise_or", np.bitwise_or, accepts=BITS)
bitwise_xor = elementwise("bitwise_xor", np.bitwise_xor, accepts=BITS)
invert = elementwise("invert", np.invert, accepts=BITS)
left_shift = elementwise("left_shift", np.left_shift, accepts=INTEGERS)
right_shift = elementwise("right_shift", np.right_shift, accepts=INTEGERS)


def is_nan(x: Node) -> Node:
    return not_equal(x, x)


def _extremum(name: str, reference: Callable[..., Any], beats: Callable[[Node, Node], Node]) -> Elementwise:
    def gradient(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
        share = where(equal(a, b), 0.5 * g, g)
        return where(beats(b, a), 0, share), where(beats(a, b), 0, share)

    def formula(a: Node, b: Node) -> Node:
        best = where(beats(a, b), a, b)
        return where(is_nan(a), a, best) if a.dtype in FLOATS else best

    return elementwise(name, reference, gradient, accepts=DTYPES, formula=formula)


maximum = _extremum("maximum", np.maximum, lambda a, b: a > b)
minimum = _extremum("minimum", np.minimum, lambda a, b: a < b)

# Apart from `maximum` because its gradient is 0 at 0 and needs only the result.
relu = elementwise(
    "relu",
    lambda x: np.maximum(x, x.dtype.type(0)),
    lambda g, y, x: where(y <= 0, 0, g),
    accepts=NUMBERS,
    formula=lambda x: where(x < 0, 0, x),
)


def _flat(g: Node, y: Node, *operands: Node) -> tuple[Node, ...]:
    """The gradient of a step function."""
    return (full_like(g, 0),) * len(operands)


sign: Elementwise = elementwise(
    "sign", np.sign, _flat, accepts=NUMBERS, formula=lambda x: where(x > 0, 1, where(x < 0, -1, abs(x)))
)
floor = elementwise("floor", np.floor, _flat)
ceil = elementwise("ceil", np.ceil, _flat)
trunc = elementwise("trunc", np.trunc, _flat)
rint = elementwise("rint", np.rint, _flat)
copysign = elementwise("copysign", np.copysign, lambda g, y, a, b: (g * sign(a) * sign(y), None))

# C's division: the quotient rounds toward zero, and the remainder has the dividend's sign.
fmod = elementwise("fmod", np.fmod, lambda g, y, a, b: (g, -g * rint((a - y) / b)), accepts=NUMBERS)
truncate_divide = elementwise("truncate_divide", lambda a, b: (a - np.fmod(a, b)) // b, accepts=INTEGERS)


def _overshoots(rest: Node, divisor: Node) -> Node:
    return not_equal(rest, 0) & not_equal(rest < 0, divisor < 0)


def _remainder_formula(a: Node, b: Node) -> Node:
    rest = fmod(a, b)
    rest = where(_overshoots(rest, b), rest + b, rest)
    return copysign(rest, b) if a.dtype in FLOATS else rest


def _floor_divide_formula(a: Node, b: Node) -> Node:
    rest = fmod(a, b)
    quotient = where(equal(b, 0), a / b, rint((a - rest) / b)) if a.dtype in FLOATS else truncate_divide(a, b)
    quotient = where(_overshoots(rest, b) & not_equal(b, 0), quotient - 1, quotient)
    return copysign(quotient, a / b) if a.dtype in FLOATS else quotient


floor_divide = elementwise("floor_divide", np.floor_divide, _flat, accepts=NUMBERS, formula=_floor_divide_formula)
remainder = elementwise(
    "remainder",
    np.remainder,
    lambda g, y, a, b: (g, -g * floor_divide(a, b)),
    accepts=NUMBERS,
    formula=_remainder_formula,
)
