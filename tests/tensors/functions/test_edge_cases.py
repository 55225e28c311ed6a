"""Values at which a plain formula goes wrong, and promises beyond the values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tabane as tb

inf, nan = np.inf, np.nan
SPECIAL = np.array([0, -0.0, 1, -2.5, 3e38, -3e38, 1e-30, 2e20, inf, -inf, nan], np.float32)


@pytest.mark.parametrize("name", ["maximum", "minimum", "hypot", "logaddexp", "isclose", "copysign"])
def test_pairs_of_special_values(name):
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(SPECIAL[:, None], SPECIAL)
    assert_allclose(getattr(tb, name)(SPECIAL[:, None], SPECIAL).numpy(), expected, 1e-6)


@pytest.mark.parametrize("name", ["nan_to_num", "isnan", "isinf", "isfinite", "sign", "sort", "count_nonzero"])
def test_special_values(name):
    assert_array_equal(getattr(tb, name)(SPECIAL).numpy(), getattr(np, name)(SPECIAL))


def test_nan_propagates():
    x = tb.tensor([1.0, nan, 3.0])
    for found in (x.max(), x.min(), tb.median(x), tb.logsumexp(x), x.relu()[1], x.clip(0, 2)[1], tb.clip(1.0, nan)):
        assert np.isnan(found.item())
    assert x.argmax().item() == x.argmin().item() == 1
    assert tb.topk(x, 2).indices.tolist() == [1, 2]
    assert np.isnan(tb.segment_max(x, [0, 0, 0]).item())


def test_nan_equals_nan_only_on_request():
    for same in (tb.allclose, tb.array_equal):
        assert not same(SPECIAL, SPECIAL)
        assert same(SPECIAL, SPECIAL, equal_nan=True)


def test_tolerances_are_numpys():
    assert tb.isclose([1.0, 2.0], [2.0, 1.0], rtol=0.5, atol=0).tolist() == [True, False]
    assert tb.isclose(tb.tensor([1, 5], tb.uint8), 2, atol=1).tolist() == [True, False]


def test_replacements_and_triangles_drop_nan_and_its_gradient():
    x = tb.tensor([[1.0, nan], [inf, -inf]])
    assert tb.nan_to_num(x, nan=5, posinf=6, neginf=7).tolist() == [[1, 5], [6, 7]]
    assert tb.nan_to_num(x.astype(tb.float16)).tolist() == [[1, 0], [65504, -65504]]
    assert tb.tril(x).tolist() == [[1, 0], [inf, -inf]]
    assert tb.grad(lambda x: tb.nan_to_num(x).sum())(x).tolist() == [[1, 0], [0, 0]]


def test_extreme_values_do_not_overflow():
    assert tb.softmax([1000.0, 1000.0]).tolist() == [0.5, 0.5]
    assert tb.segment_softmax([1000.0, -1000.0, 1000.0], [0, 1, 0]).tolist() == [0.5, 1, 0.5]
    assert tb.logsumexp([1000.0, 0.0]).item() == 1000
    assert tb.median([3e38, 3e38]).item() == tb.round(3e38, 2).item() == np.float32(3e38)
    assert tb.hypot(5, 12).item() == 13
    assert_allclose(tb.hypot(tb.tensor([3e300, 3e-300], tb.float64), [4e300, 4e-300]).numpy(), [5e300, 5e-300], 1e-15)
    assert tb.var([1e4 + 1, 1e4 - 1]).item() == 1


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (tb.logsumexp, -inf),
        (lambda x: tb.logaddexp(x[0], x[1]), -inf),
        (lambda x: tb.softmax(x)[0], 0),
        (lambda x: tb.segment_softmax(x, [0, 0])[0], 0),
    ],
)
def test_nothing_but_minus_infinity_has_zero_gradient(function, expected):
    value, gradient = tb.value_and_grad(function)(tb.full(2, -inf))
    assert (value.item(), gradient.tolist()) == (expected, [0, 0])


@pytest.mark.parametrize("function", [tb.norm, tb.std, lambda x: tb.norm(x, 3), lambda x: tb.hypot(x[0], x[1])])
def test_lengths_have_zero_gradient_at_zero(function):
    assert tb.grad(function)(tb.zeros(2)).tolist() == [0, 0]


def test_gradients_at_ties():
    x = tb.tensor([2.0, 2.0, 0.0])
    assert tb.grad(tb.max)(x).tolist() == [0.5, 0.5, 0]
    assert tb.grad(lambda x: tb.segment_max(x, [0, 0, 0], 1).sum())(x).tolist() == [0.5, 0.5, 0]
    assert tb.grad(lambda x: x.clip(0, 2).sum())(x).tolist() == [1, 1, 1]
    assert tb.grad(tb.prod)(x).tolist() == [0, 0, 4]
    slope = tb.grad(lambda x: tb.logaddexp(x, 0))
    assert_allclose([slope(0.0).item(), tb.grad(slope)(0.0).item()], [0.5, 0.25], 1e-6)


def test_16_bit_floats_are_summed_in_float32():
    ones = tb.ones(1024, tb.bfloat16)
    ids = np.zeros(1024, int)
    for total in (ones.sum(), ones.cumsum()[-1], ones @ ones, tb.dot(ones, ones), tb.segment_sum(ones, ids)):
        assert (total.dtype, total.item()) == (tb.bfloat16, 1024)
    assert tb.zeros(1, tb.bfloat16).at[ids].add(ones).item() == 1024
    assert tb.ones(70_000, tb.float16).mean().item() == 1
    assert tb.segment_mean(tb.ones(70_000, tb.float16), np.zeros(70_000, int)).item() == 1
    assert tb.norm(tb.full(4, 300, tb.float16)).item() == 600


def test_empty_segments():
    data, ids = tb.tensor([[1.0], [3.0]]), [2, 2]
    assert tb.segment_sum(data, ids).tolist() == [[0], [0], [4]]
    assert tb.segment_mean(data, tb.tensor(ids)).tolist() == [[0], [0], [2]]
    assert tb.segment_max(data, ids).tolist() == [[-inf], [-inf], [3]]
    assert tb.segment_max(data.astype(tb.int8), ids).tolist() == [[-128], [-128], [3]]
    assert tb.segment_mean(data[:0], [], 2).tolist() == [[0], [0]]
    assert tb.segment_sum(data[:0], []).shape == tb.segment_softmax(data[:0], [], 2).shape == (0, 1)
    assert tb.segment_sum(tb.ones((2, 2)), [[0, 1], [1, 1]]).tolist() == [1, 3]


def test_reductions_of_nothing():
    nothing = tb.zeros((0, 2))
    for function in (tb.mean, tb.var, tb.median):
        assert_array_equal(function(nothing, 0).numpy(), [nan, nan])
        assert function(nothing, 1).shape == (0,)
    assert tb.logsumexp(nothing).item() == -inf
    assert tb.softmax(nothing, 0).shape == (0, 2)
    assert tb.unstack(nothing) == tb.meshgrid() == ()
    assert tb.allclose(nothing, nothing)


def test_linspace_ends_exactly():
    assert tb.linspace(0.1, 0.9, 12, dtype=tb.float64).tolist()[::11] == [0.1, 0.9]


def test_operands_are_copied():
    array = np.zeros(1000, np.float32)
    made, used = tb.tensor(array), tb.ones(1000) * array
    array[:] = 1
    made.numpy()[:] = 1
    assert made.sum().item() == used.sum().item() == 0


def test_long_lists_are_joined():
    x = tb.tensor(1.0, requires_grad=True)
    tb.stack([x] * 10_000).mean().backward()
    assert_allclose(x.grad.item(), 1, 1e-4)
    with tb.device("reference"):
        rows = np.arange(400).reshape(200, 2)
        for name in ("stack", "concat", "hstack", "vstack"):
            assert_array_equal(getattr(tb, name)(iter(rows)).numpy(), getattr(np, name)(list(rows)), strict=True)
        assert_array_equal(tb.stack(rows, -1).numpy(), rows.T)


def test_integer_scalars_are_sizes_and_axes():
    x = tb.ones((2, 4))
    for two in (np.int8(2), np.array(2), tb.tensor(2)):
        assert tb.zeros(two).shape == x.sum(two - 1).shape == (2,)
        assert len(tb.split(x, two)) == 2
        assert tb.stack([x], two).shape == (2, 4, 1)
        assert tb.repeat(x, two, axis=0).shape == (4, 4)


def test_functions_follow_their_operands_device():
    x = tb.ones(2, device="reference")
    made = [tb.zeros_like(x), tb.full_like(x, 2), tb.nonzero(x)[0], tb.repeat(x, [1, 2]), tb.random.permutation(x)]
    made += [tb.full(2, tb.ones(()), device="reference"), tb.random.normal(like=tb.ones(2), device="reference")]
    assert {each.device.name for each in made} == {"reference"}


@pytest.mark.parametrize(
    "call",
    [
        lambda x, n: tb.roll(x, n, 0),
        lambda x, n: tb.pad(x, 1, constant_values=n),
        lambda x, n: tb.tril(x, n),
        lambda x, n: tb.clip(x, -n, n),
        lambda x, n: tb.nan_to_num(x, nan=n),
        lambda x, n: tb.allclose(x, 0, atol=n),
        lambda x, n: tb.linspace(0, n, 5),
        lambda x, n: x[n : n + 2],
    ],
)
def test_each_function_is_one_call_whose_numbers_are_operands(call):
    x = tb.tensor(np.ones((40, 3)))
    call(x, 3).numpy()
    with tb.profile() as profile:
        found = call(x, 5).numpy()
    assert (profile.calls, profile.compilations) == (1, 0)
    assert_array_equal(tb.compile(call)(x, 5).numpy(), found)
