import itertools
import operator

import numpy as np
import pytest

import tabane as tb

INTEGERS = [tb.int8, tb.int16, tb.int32, tb.int64, tb.uint8, tb.uint16, tb.uint32, tb.uint64]
FLOATS = [tb.bfloat16, tb.float16, tb.float32, tb.float64]
MIXERS = [
    tb.add,
    tb.maximum,
    tb.clip,
    tb.dot,
    lambda a, b: tb.where(True, a, b),
    lambda a, b: tb.stack([a, b]),
    lambda a, b: tb.hstack([a, b]),
    lambda a, b: tb.einsum(",", a, b),
]


@pytest.fixture(autouse=True)
def on_reference():
    """Dtypes are settled before any device is involved, and there are too many pairs to compile."""
    with tb.device("reference"):
        yield


def promotion(a, b):
    floats = {a, b} & set(FLOATS)
    if floats == {tb.bfloat16, tb.float16}:
        return tb.float32
    return floats.pop() if len(floats) == 1 else np.result_type(a, b)


@pytest.mark.parametrize("mix", MIXERS)
def test_tensors_promote_as_in_numpy_except_that_integers_never_widen_a_float(mix):
    for a, b in itertools.product([tb.bool, *INTEGERS, *FLOATS], repeat=2):
        if a in INTEGERS and b in INTEGERS and np.result_type(a, b) == np.float64:
            with pytest.raises(tb.DTypeError, match="no integer dtype holds both"):
                mix(tb.ones((), a), tb.ones((), b))
        else:
            assert mix(tb.ones((), a), tb.ones((), b)).dtype == promotion(a, b)


@pytest.mark.parametrize("mix", MIXERS)
def test_scalars_decide_only_the_category(mix):
    for dtype in [tb.bool, *INTEGERS, *FLOATS]:
        x = tb.ones((), dtype)
        for scalars, expected in [
            ([True, np.True_], dtype),
            ([2, np.int64(2), np.uint8(2)], tb.int64 if dtype == tb.bool else dtype),
            ([0.5, np.float64(0.5), np.float16(0.5)], dtype if dtype in FLOATS else tb.float32),
        ]:
            for scalar in scalars:
                assert mix(x, scalar).dtype == mix(scalar, x).dtype == expected


@pytest.mark.parametrize(
    "function",
    [
        *(tb.tensor, tb.asarray, tb.exp, tb.abs, tb.sum, tb.max, tb.median, tb.norm, tb.cumsum, tb.round, tb.clip),
        *(tb.flip, tb.ravel, tb.squeeze, tb.transpose, tb.nan_to_num, tb.zeros_like, tb.stop_gradient),
        lambda x: tb.moveaxis(x, (), ()),
        lambda x: tb.roll(x, 1),
        lambda x: tb.tile(x, 2),
        lambda x: tb.repeat(x, 2),
        lambda x: tb.pad(x, 0),
        lambda x: tb.take(x, 0),
        lambda x: tb.sort(x, axis=None),
        lambda x: tb.meshgrid(x)[0],
        lambda x: tb.outer(x, x),
        lambda x: tb.vstack([x]),
        lambda x: tb.linspace(x, x),
        lambda x: tb.full(2, x),
    ],
)
def test_python_floats_and_float64_input_become_the_default_float(function):
    for x in (0.1, np.float64(0.1), [0.1, 0.2], np.array([0.1, 0.2])):
        assert function(x).dtype == tb.float32
        with tb.default_dtype(tb.float64):
            assert function(x).dtype == tb.float64


def test_an_explicit_float64_is_never_rounded_on_the_way():
    data, wide = [0.1, 0.7], tb.float64
    for found in [
        tb.tensor(data, wide),
        tb.full(2, data, wide),
        tb.full(2, np.array(data), wide),
        tb.full_like(tb.ones(2), data, wide),
        tb.sum([data], 0, wide),
        tb.mean(np.array([data]), 0, wide),
        tb.linspace(data, data, 1, dtype=wide)[0],
        tb.random.normal(mean=data, std=0, dtype=wide),
        tb.zeros(2, wide) + np.array(data),
    ]:
        assert found.tolist() == data


@pytest.mark.parametrize("dtype", [tb.bool, *INTEGERS], ids=str)
def test_functions_of_integers_match_numpy(dtype):
    x = np.array([[3, 0, 100], [100, 1, 7]]).astype(dtype)
    names = "sum prod cumsum max argmax sort diff trace tril flip abs diagonal count_nonzero isnan isinf isfinite"
    for name in names.split():
        np.testing.assert_array_equal(getattr(tb, name)(x).numpy(), getattr(np, name)(x), strict=True, err_msg=name)
    for name in ("add", "multiply", "maximum", "inner", "outer", "isclose"):
        np.testing.assert_array_equal(getattr(tb, name)(x, x).numpy(), getattr(np, name)(x, x), strict=True)
    np.testing.assert_array_equal(tb.sort(x, descending=True).numpy(), np.sort(x)[:, ::-1], strict=True)
    for name in ("mean", "std", "median", "sqrt", "tanh"):
        found = getattr(tb, name)(x)
        assert found.dtype == tb.float32
        np.testing.assert_allclose(found.numpy(), getattr(np, name)(x.astype(float)), 1e-6)


@pytest.mark.parametrize("compare", [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge])
def test_integers_compare_by_value(compare):
    for dtype in INTEGERS:
        ends = [int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)]
        for number in (-1, 300, -(2**63), 2**63 - 1, 2**64 - 1):
            for other in (number, tb.tensor(number)):
                assert compare(tb.tensor(ends, dtype), other).tolist() == [compare(end, number) for end in ends]
                assert compare(other, tb.tensor(ends, dtype)).tolist() == [compare(number, end) for end in ends]


def test_a_python_integer_that_does_not_fit_raises():
    x = tb.ones(2, tb.uint8)
    for call in (
        lambda: x + 256,
        lambda: x.at[0].set(-1),
        lambda: tb.pad(x, 1, constant_values=-1),
        lambda: tb.full(2, 256, tb.uint8),
        lambda: tb.tensor([256], tb.uint8),
    ):
        with pytest.raises(OverflowError, match="uint8"):
            call()


def test_large_integers_are_finite_whatever_the_default_float():
    with tb.default_dtype(tb.float16):
        assert tb.isfinite(tb.tensor(10**6)).item()
        assert not tb.isinf(tb.tensor(10**6)).item()
