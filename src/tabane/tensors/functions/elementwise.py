"""Functions of corresponding elements, with NumPy's broadcasting."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from tabane import ir
from tabane.ir import Node
from tabane.ir.types import FLOATS, INTEGERS, bool_, float64, int64, uint64, widened
from tabane.tensors.core import Tensor
from tabane.tensors.dtypes import float_info
from tabane.tensors.functions.arguments import integer, promoted, result_dtype
from tabane.tensors.functions.creation import asarray
from tabane.tensors.recording import NumberNode, apply

Rule = Callable[..., Node]
Unary = Callable[[Any], Tensor]
Binary = Callable[[Any, Any], Tensor]


def _named(name: str, function: Any) -> Any:
    function.__name__ = function.__qualname__ = name
    return function


def unary(name: str, rule: Rule) -> Unary:
    rule = _named(name, lambda x, rule=rule: rule(x))
    function: Unary = _named(name, lambda x, /: apply(rule, (x,)))
    return function


def binary(name: str, rule: Rule) -> Binary:
    def checked(a: Node, b: Node) -> Node:
        ir.broadcast_shapes(name, a.shape, b.shape)  # so that the error names this function, not one of its parts
        return rule(a, b)

    _named(name, checked)
    function: Binary = _named(name, lambda a, b, /: apply(checked, (a, b)))
    return function


def arithmetic(compute: Rule, floating: bool = False) -> Rule:
    """Promotes the operands. With 16-bit floats it works in float32, so Python numbers are not rounded first."""

    def rule(*operands: Node) -> Node:
        dtype = result_dtype(*operands, floating=floating)
        return compute(*(x.astype(widened(dtype)) for x in operands)).astype(dtype)

    return rule


def floating(compute: Rule) -> Rule:
    return arithmetic(compute, floating=True)


def _comparison(compare: Rule) -> Rule:
    """Integers compare by value, even where no dtype holds both or a Python number does not fit the other's."""

    def rule(a: Node, b: Node) -> Node:
        dtypes = {a.dtype, b.dtype}
        if uint64 in dtypes and any(dtype.kind == "i" for dtype in dtypes):
            negative = (b if a.dtype == uint64 else a) < 0
            by_sign = compare(*(ir.full((), x.dtype == uint64, int64) for x in (a, b)))
            bits = (x if x.dtype == uint64 else ir.bitcast(x.astype(int64), dtype=uint64) for x in (a, b))
            return ir.where(negative, by_sign, compare(*bits))
        if dtypes <= INTEGERS and NumberNode in (type(a), type(b)):
            return compare(a.astype(int64), b.astype(int64))
        return compare(*promoted(a, b))

    return rule


def _logical(compute: Rule) -> Rule:
    return lambda *operands: compute(*(x.astype(bool_) for x in operands))


def _rounding(compute: Rule) -> Rule:
    return arithmetic(lambda x: compute(x) if x.dtype in FLOATS else x)


def _classify(test: Rule) -> Rule:
    return lambda x: test(*promoted(x) if x.dtype in FLOATS else [ir.full(x.shape, 0, float64)])


def _is_infinite(x: Node) -> Node:
    return ir.equal(ir.absolute(x), math.inf)


def safe_sqrt(x: Node) -> Node:
    """A square root whose gradient at 0 is 0, not infinite."""
    zero = ir.equal(x, 0)
    return ir.where(zero, 0, ir.sqrt(ir.where(zero, 1, x)))


def _hypot(a: Node, b: Node) -> Node:
    # Scaling by a power of two is exact, and keeps the squares from overflowing or vanishing.
    exponents = float_info(a.dtype).maxexp
    limit, factor = 2.0 ** (exponents * 4 // 10), 2.0 ** (exponents * 7 // 10)
    larger = ir.maximum(ir.absolute(a), ir.absolute(b))
    scale = ir.where(larger > limit, 1 / factor, ir.where(larger < 1 / limit, factor, ir.full_like(larger, 1)))
    x, y = a * scale, b * scale
    return ir.where(_is_infinite(a) | _is_infinite(b), math.inf, safe_sqrt(x * x + y * y) / scale)


def _logaddexp(a: Node, b: Node) -> Node:
    # Not `maximum`, which would share the gradient at a tie and so lose the second derivative there.
    top, other = ir.where(a < b, b, a), ir.where(a < b, a, b)
    gap = ir.where(ir.equal(a, b) & _is_infinite(a), 0, other - top)
    total = top + ir.log1p(ir.exp(gap))
    return ir.where(ir.equal(total, -math.inf), -math.inf, total)  # with no gradient, as in logsumexp


add = binary("add", arithmetic(ir.add))
subtract = binary("subtract", arithmetic(ir.subtract))
multiply = binary("multiply", arithmetic(ir.multiply))
divide = binary("divide", floating(ir.divide))
floor_divide = binary("floor_divide", arithmetic(ir.floor_divide))
remainder = mod = binary("remainder", arithmetic(ir.remainder))
fmod = binary("fmod", arithmetic(ir.fmod))
maximum = binary("maximum", arithmetic(ir.maximum))
minimum = binary("minimum", arithmetic(ir.minimum))
copysign = binary("copysign", floating(ir.copysign))
arctan2 = binary("arctan2", floating(ir.arctan2))
hypot = binary("hypot", floating(_hypot))
logaddexp = binary("logaddexp", floating(_logaddexp))

equal = binary("equal", _comparison(ir.equal))
not_equal = binary("not_equal", _comparison(ir.not_equal))
less = binary("less", _comparison(operator.lt))
less_equal = binary("less_equal", _comparison(operator.le))
greater = binary("greater", _comparison(operator.gt))
greater_equal = binary("greater_equal", _comparison(operator.ge))

bitwise_and = binary("bitwise_and", arithmetic(ir.bitwise_and))
bitwise_or = binary("bitwise_or", arithmetic(ir.bitwise_or))
bitwise_xor = binary("bitwise_xor", arithmetic(ir.bitwise_xor))
left_shift = binary("left_shift", arithmetic(ir.left_shift))
right_shift = binary("right_shift", arithmetic(ir.right_shift))
invert = unary("invert", arithmetic(ir.invert))
logical_and = binary("logical_and", _logical(ir.bitwise_and))
logical_or = binary("logical_or", _logical(ir.bitwise_or))
logical_xor = binary("logical_xor", _logical(ir.bitwise_xor))
logical_not = unary("logical_not", _logical(ir.invert))

negative = unary("negative", arithmetic(ir.negative))
abs = absolute = unary("abs", arithmetic(ir.absolute))
sign = unary("sign", arithmetic(ir.sign))
relu = unary("relu", arithmetic(ir.relu))
square = unary("square", arithmetic(lambda x: x * x))
floor = unary("floor", _rounding(ir.floor))
ceil = unary("ceil", _rounding(ir.ceil))
trunc = unary("trunc", _rounding(ir.trunc))
rint = unary("rint", _rounding(ir.rint))
isnan = unary("isnan", _classify(ir.is_nan))
isinf = unary("isinf", _classify(_is_infinite))
isfinite = unary("isfinite", _classify(lambda x: ir.absolute(x) < math.inf))

reciprocal = unary("reciprocal", floating(lambda x: 1 / x))
sqrt = unary("sqrt", floating(ir.sqrt))
rsqrt = unary("rsqrt", floating(lambda x: 1 / ir.sqrt(x)))
exp = unary("exp", floating(ir.exp))
expm1 = unary("expm1", floating(ir.expm1))
log = unary("log", floating(ir.log))
log1p = unary("log1p", floating(ir.log1p))
tanh = unary("tanh", floating(ir.tanh))
sigmoid = unary("sigmoid", floating(ir.sigmoid))
erf = unary("erf", floating(ir.erf))
sin = unary("sin", floating(ir.sin))
cos = unary("cos", floating(ir.cos))
tan = unary("tan", floating(ir.tan))
sinh = unary("sinh", floating(ir.sinh))
cosh = unary("cosh", floating(ir.cosh))
arcsin = unary("arcsin", floating(ir.arcsin))
arccos = unary("arccos", floating(ir.arccos))
arctan = unary("arctan", floating(ir.arctan))
arcsinh = unary("arcsinh", floating(ir.arcsinh))
arccosh = unary("arccosh", floating(ir.arccosh))
arctanh = unary("arctanh", floating(ir.arctanh))
erfc = unary("erfc", floating(ir.erfc))
exp2 = unary("exp2", floating(ir.exp2))
log2 = unary("log2", floating(ir.log2))
log10 = unary("log10", floating(ir.log10))


def _by_squaring(x: Node, exponent: int) -> Node:
    product = ir.full_like(x, 1)
    while exponent:
        if exponent & 1:
            product = product * x
        x, exponent = x * x, exponent >> 1
    return product


def _fixed_power(x: Node, exponent: float, is_float: bool) -> Node:
    def compute(x: Node) -> Node:
        if exponent < 0 and x.dtype not in FLOATS:
            raise ValueError(f"integers cannot be raised to the negative power {exponent}; convert to a float dtype.")
        if exponent < 0:
            x = x if exponent == -0.5 else 1 / x
        if exponent in (0.5, -0.5):
            return ir.sqrt(x) if exponent > 0 else 1 / ir.sqrt(x)
        return _by_squaring(x, int(math.fabs(exponent)))

    return arithmetic(compute, floating=is_float)(x.astype(int64) if x.dtype == bool_ and not is_float else x)


def _integer_power(base: Node, exponent: Node) -> Node:
    product, square = ir.full_like(base, 1), base
    for bit in range(8 * exponent.dtype.itemsize):
        product = ir.where(ir.not_equal((exponent >> bit) & 1, 0), product * square, product)
        square = square * square
    return ir.where((exponent < 0) & ir.not_equal(ir.absolute(base), 1), 0, product)


_power = binary("power", arithmetic(lambda a, b: ir.power(a, b) if a.dtype in FLOATS else _integer_power(a, b)))
_CHEAP_POWERS = (2, 3, 0.5, -0.5, -1, -2, 1, 4)


def power(base: Any, exponent: Any, /) -> Tensor:
    if isinstance(exponent, int | float) and (
        exponent in _CHEAP_POWERS or (isinstance(exponent, int) and exponent <= 64 and _is_integer(base))
    ):
        return apply(_fixed_power, (base,), exponent, isinstance(exponent, float))
    return _power(base, exponent)


def _is_integer(x: Any) -> bool:
    return isinstance(x, int) or getattr(x, "dtype", None) in INTEGERS


def _where(condition: Node, a: Node, b: Node) -> Node:
    ir.broadcast_shapes("where", condition.shape, a.shape, b.shape)
    return ir.where(condition.astype(bool_), *promoted(a, b))


def where(condition: Any, a: Any, b: Any, /) -> Tensor:
    """`a` where `condition` holds, and `b` elsewhere."""
    return apply(_where, (condition, a, b))


def _clip(x: Node, *arguments: Any) -> Node:
    bounds: list[Node]
    *bounds, has_min = arguments
    ir.broadcast_shapes("clip", x.shape, *(bound.shape for bound in bounds))
    dtype = result_dtype(x, *bounds)
    x = x.astype(dtype)
    for bound, is_min in zip(bounds, (has_min, False)):
        bound = bound.astype(dtype)
        x = ir.where((x < bound if is_min else x > bound) | ir.is_nan(bound), bound, x)
    return x


def clip(x: Any, /, min: Any = None, max: Any = None) -> Tensor:
    """Limits `x` to [min, max]. At a bound the gradient goes wholly to `x`, as in PyTorch."""
    return apply(_clip, [x, *(bound for bound in (min, max) if bound is not None)], min is not None)


def _round(x: Node, decimals: int) -> Node:
    if x.dtype not in FLOATS and decimals >= 0:
        return promoted(x)[0]
    dtype = result_dtype(x)
    wide = x.astype(widened(dtype) if dtype in FLOATS else float64)
    scale: float = 10.0 ** math.fabs(decimals)
    if decimals < 0:
        return (ir.rint(wide / scale) * scale).astype(dtype)
    scaled = wide * scale
    overflows = _is_infinite(scaled)  # a number so large has no decimals to lose
    return ir.where(overflows, wide, ir.rint(scaled) / scale).astype(dtype)


def round(x: Any, /, decimals: int = 0) -> Tensor:
    """Rounds halves to the even neighbour, as NumPy does."""
    return apply(_round, (x,), integer("round", decimals, "number of decimals"))


def _nan_to_num(x: Node, nan: Node, posinf: Node, neginf: Node) -> Node:
    ir.broadcast_shapes("nan_to_num", x.shape, nan.shape, posinf.shape, neginf.shape)
    for test, value in ((ir.is_nan(x), nan), (ir.equal(x, math.inf), posinf), (ir.equal(x, -math.inf), neginf)):
        x = ir.where(test, value.astype(x.dtype), x)
    return x


def nan_to_num(x: Any, /, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    """Replaces NaN and the infinities; the latter, by default, with the dtype's largest finite values."""
    x = asarray(x)
    if x.dtype not in FLOATS:
        return asarray(x, x.dtype)
    top = float(float_info(x.dtype).max)
    return apply(_nan_to_num, (x, nan, top if posinf is None else posinf, -top if neginf is None else neginf))


def _isclose(a: Node, b: Node, rtol: Node, atol: Node, equal_nan: bool) -> Node:
    ir.broadcast_shapes("isclose", a.shape, b.shape, rtol.shape, atol.shape)
    a, b = promoted(a, b) if FLOATS & {a.dtype, b.dtype} else (a.astype(float64), b.astype(float64))
    a, b, rtol, atol = (x.astype(widened(a.dtype)) for x in (a, b, rtol, atol))
    close = ir.equal(a, b) | ((ir.absolute(a - b) <= atol + rtol * ir.absolute(b)) & ~_is_infinite(b))
    return close | (ir.is_nan(a) & ir.is_nan(b)) if equal_nan else close


def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Tensor:
    """Where |a - b| <= atol + rtol * |b|."""
    return apply(_isclose, (a, b, rtol, atol), bool(equal_nan))


def _everywhere(x: Node) -> Node:
    return ir.reduce_prod(x, axes=tuple(range(x.ndim))).reshape()


def _allclose(*arguments: Any) -> Node:
    return _everywhere(_isclose(*arguments))


def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Tensor:
    """Whether `isclose` holds everywhere, as a bool scalar that `if` and `assert` can read."""
    return apply(_allclose, (a, b, rtol, atol), bool(equal_nan))


def _array_equal(a: Node, b: Node, equal_nan: bool) -> Node:
    if a.shape != b.shape:
        return ir.full((), False, bool_)
    same = _comparison(ir.equal)(a, b)
    return _everywhere(same | (ir.is_nan(a) & ir.is_nan(b)) if equal_nan else same)


def array_equal(a: Any, b: Any, equal_nan: bool = False) -> Tensor:
    """Whether the shapes and all the elements are equal, as a bool scalar that `if` and `assert` can read."""
    return apply(_array_equal, (a, b), bool(equal_nan))
