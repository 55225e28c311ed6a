"""The vector formulas of the transcendental primitives, interpreted in NumPy and compared with wider arithmetic."""

import numpy as np
import pytest

from tabane import ir
from tabane.ir.types import Type, float32, float64

# The largest error allowed, in units in the last place.
FLOAT32_BOUNDS = {
    **dict.fromkeys(["exp", "exp2", "expm1", "log", "log2", "log1p", "arctan", "arccos"], 2),
    **dict.fromkeys(["log10", "sinh", "cosh", "tanh", "sin", "cos", "arcsin", "arcsinh", "arccosh", "arctanh"], 3),
    **dict.fromkeys(["sigmoid", "erf", "tan"], 4),
    "erfc": 4.5,
}
FLOAT64_BOUNDS = {"exp": 1.5, "log": 1.5, "expm1": 2, "log1p": 2, "tanh": 3, "sigmoid": 3}
WIDER = {float32: float64, float64: np.longdouble}
COUNT = 20_000

pytestmark = pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="fma's reference needs a wide long double")


@pytest.fixture(autouse=True)
def quiet_floating_point():
    with np.errstate(all="ignore"):
        yield


def evaluate(node, values):
    if node not in values:
        operands = [evaluate(x, values) for x in node.operands]
        formula = getattr(node.primitive, "formula", None)
        expanded = formula and formula(*node.operands, **node.params)
        values[node] = evaluate(expanded, values) if expanded else node.primitive.reference(*operands, **node.params)
    return values[node]


def by_formula(primitive, *arrays):
    inputs = [ir.placeholder(Type(x.shape, x.dtype)) for x in arrays]
    found = evaluate(primitive.formula(*inputs), dict(zip(inputs, arrays)))
    assert found.dtype == arrays[0].dtype
    return found


def ulp_errors(found, exact):
    """Infinite where a NaN, an infinity, an exact zero or a sign is wrong."""
    info, rounded = np.finfo(found.dtype), exact.astype(found.dtype)
    exponent = np.frexp(np.maximum(abs(exact), info.tiny))[1]
    errors = abs(found - exact) / np.ldexp(exact.dtype.type(info.eps), exponent - 1)
    errors = np.where(np.isfinite(rounded) & (exact != 0), errors, np.where(found == rounded, 0, np.inf))
    errors = np.where(np.isnan(found) | (np.signbit(found) != np.signbit(exact)), np.inf, errors)
    return np.where(np.isnan(found) & np.isnan(exact), 0, errors)


def assert_accurate(primitive, bound, *arrays):
    exact = primitive.reference(*(x.astype(WIDER[x.dtype]) for x in arrays))
    errors = ulp_errors(by_formula(primitive, *arrays), exact)
    worst = errors.argmax()
    assert errors[worst] <= bound, f"{primitive}{tuple(x[worst] for x in arrays)} is off by {errors[worst]:.2f} ULP"


def special_values(dtype):
    info = np.finfo(dtype)
    ends = np.array([info.smallest_subnormal, info.tiny, info.max], dtype)
    x = np.array([0, 0.5, 1, 2, 3, 2**23 + 1, 2**24, np.inf, np.nan, *ends, *np.log(ends), *np.log2(ends)], dtype)
    x = np.concatenate([x, np.nextafter(x, dtype.type(0)), np.nextafter(x, dtype.type(np.inf))])
    return np.concatenate([x, -x])


def samples(dtype, seed=0, count=COUNT):
    """Special values, random bit patterns, and the ranges where the functions do their bending."""
    random = np.random.default_rng(seed)
    patterns = np.frombuffer(random.bytes(count * dtype.itemsize), dtype)
    reach = 1.2 * np.log(np.finfo(dtype).max)
    ordinary = [random.uniform(-limit, limit, count // 2) for limit in (0.6, 2, 11, reach)]
    near_one = 1 + random.normal(size=count // 2) * 2 ** random.uniform(-24, -1, count // 2)
    return np.concatenate([special_values(dtype), patterns, *ordinary, near_one], dtype=dtype)


@pytest.mark.parametrize(
    ("name", "dtype", "bound"),
    [(name, float32, bound) for name, bound in FLOAT32_BOUNDS.items()]
    + [(name, float64, bound) for name, bound in FLOAT64_BOUNDS.items()],
    ids=str,
)
def test_accuracy_over_the_whole_range(name, dtype, bound):
    primitive, x = ir.PRIMITIVES[name], samples(dtype)
    assert_accurate(primitive, bound, x[abs(x) < primitive.formula_limit] if primitive.formula_limit else x)


@pytest.mark.parametrize("primitive", [ir.sin, ir.cos, ir.tan], ids=str)
def test_reduction_holds_beside_multiples_of_half_pi(primitive):
    multiples = np.arange(1, primitive.formula_limit / (np.pi / 2)) * (np.pi / 2)
    hardest = multiples[np.argsort(abs(multiples.astype(float32) - multiples))[:2000]]
    far = np.random.default_rng(0).uniform(0, primitive.formula_limit, COUNT)
    assert_accurate(primitive, FLOAT32_BOUNDS[primitive.name], np.concatenate([hardest, far], dtype=float32))


@pytest.mark.parametrize(("primitive", "bound"), [(ir.arctan2, 3), (ir.power, 0.51)], ids=str)
def test_functions_of_two_operands(primitive, bound):
    a, b = samples(float32), np.random.default_rng(1).permutation(samples(float32, seed=2))
    assert_accurate(primitive, bound, a, b)
    assert_accurate(primitive, bound, a, np.rint(b))
    assert_accurate(primitive, bound, *(x.ravel() for x in np.meshgrid(*[special_values(float32)] * 2)))


def test_power_is_exact_where_the_result_is_representable():
    base, exponent = (x.ravel() for x in np.meshgrid(np.arange(-40.0, 41), np.arange(-30, 31) / 2))
    exact = base**exponent
    fits = exact.astype(float32) == exact
    found = by_formula(ir.power, base.astype(float32), exponent.astype(float32))
    np.testing.assert_array_equal(found[fits], exact[fits])


@pytest.mark.parametrize("exponent", [1, 2, 3])
def test_small_constant_powers_are_products(exponent):
    x = samples(float32)
    base = ir.placeholder(Type(x.shape, float32))
    product = ir.power.formula(base, ir.full_like(base, exponent))
    assert {node.primitive for node in ir.ancestors([product], [base])} <= {ir.multiply}
    assert ulp_errors(evaluate(product, {base: x}), x.astype(float64) ** exponent).max() <= 1.5


def test_exact_powers_and_their_logarithms():
    n = np.arange(-149, 128)
    np.testing.assert_array_equal(by_formula(ir.exp2, n.astype(float32)), 2.0**n)
    np.testing.assert_array_equal(by_formula(ir.log2, (2.0**n).astype(float32)), n)
    n = np.arange(-37, 39)
    np.testing.assert_array_equal(by_formula(ir.log10, (10.0**n).astype(float32)), n)


@pytest.mark.parametrize("primitive", [ir.exp, ir.cos, ir.cosh, ir.erfc], ids=str)
def test_exactly_one_at_zero(primitive):
    assert by_formula(primitive, np.zeros(1, float32)) == 1


@pytest.mark.parametrize("primitive", [ir.tanh, ir.sigmoid, ir.erf], ids=str)
def test_saturating_functions_reach_one_and_never_pass_it(primitive):
    assert np.nanmax(abs(by_formula(primitive, samples(float32)))) == 1
    assert by_formula(primitive, np.array([np.inf], float32)) == 1


@pytest.mark.parametrize(("dtype", "reach"), [(float32, 252), (float64, 2044)], ids=str)
def test_scaling_rounds_once(dtype, reach):
    n = np.arange(-reach, reach + 1).astype(dtype)
    x = np.random.default_rng(0).uniform(0.5, 2, n.size).astype(dtype)
    np.testing.assert_array_equal(by_formula(ir.scale_by_power_of_two, x, n), ir.scale_by_power_of_two.reference(x, n))


@pytest.mark.parametrize("name", FLOAT32_BOUNDS)
def test_gradient_matches_finite_differences(name):
    primitive, x = ir.PRIMITIVES[name], np.array([-0.7, 0.2, 0.6, 1.3, 2.5])
    x = x[np.isfinite(primitive.reference(x))]
    node = ir.placeholder(Type(x.shape, float64))
    (slope,) = primitive.gradient(ir.full_like(node, 1), primitive(node), node)
    expected = (primitive.reference(x + 1e-6) - primitive.reference(x - 1e-6)) / 2e-6
    np.testing.assert_allclose(evaluate(slope, {node: x}), expected, rtol=1e-6)
