import math
from statistics import NormalDist

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tabane as tb
from tabane import ir
from tabane.tensors.recording import apply

COUNT = 20_000
DRAWS = {
    "uniform": tb.random.uniform,
    "normal": tb.random.normal,
    "truncated_normal": tb.random.truncated_normal,
    "gumbel": tb.random.gumbel,
    "bernoulli": tb.random.bernoulli,
    "randint": lambda *shape, **like: tb.random.randint(*shape, high=1000, **like),
}
each_draw = pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)


def upper_tail(x):
    return 0.5 * math.erfc(x / math.sqrt(2))


def truncated(low, high):
    return lambda x: (upper_tail(low) - upper_tail(x)) / (upper_tail(low) - upper_tail(high))


def assert_frequencies(draws, probabilities):
    probabilities = np.asarray(probabilities)
    found = np.bincount(draws, minlength=len(probabilities)) / len(draws)
    assert (abs(found - probabilities) <= 4.5 * np.sqrt(probabilities * (1 - probabilities) / len(draws))).all()


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [  # Random123's known answers for threefry2x32 with 20 rounds
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0xFFFFFFFF, 0xFFFFFFFF), (0xFFFFFFFF, 0xFFFFFFFF), (0x1CB996FC, 0xBB002BE7)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry(key, counter, expected, device):
    def rule(key, counter):
        return ir.threefry(key, counter)

    operands = [np.array(words, "<u4").view("<i8") for words in (key, counter)]
    assert tuple(apply(rule, operands).numpy().view("<u4")) == expected


@pytest.mark.parametrize("dtype", [tb.float32, tb.float64], ids=str)
@pytest.mark.parametrize(
    ("name", "settings", "cdf"),
    [
        ("uniform", (-1, 3), lambda x: (x + 1) / 4),
        ("normal", (2, 3), NormalDist(2, 3).cdf),
        ("gumbel", (), lambda x: math.exp(-math.exp(-x))),
        ("truncated_normal", (), truncated(-2, 2)),
        ("truncated_normal", (-math.inf, math.inf), NormalDist().cdf),
        ("truncated_normal", (-0.01, 0.02), truncated(-0.01, 0.02)),
        ("truncated_normal", (9, 10), truncated(9, 10)),
    ],
)
def test_continuous_distributions(name, settings, cdf, dtype):
    draws = getattr(tb.random, name)(COUNT, *settings, dtype=dtype)
    assert draws.dtype == dtype
    quantiles = np.array([cdf(x) for x in draws.tolist()])
    assert quantiles.min() >= -1e-6 and quantiles.max() <= 1 + 1e-6
    assert abs(np.sort(quantiles) - np.arange(COUNT) / COUNT).max() < 2 / math.sqrt(COUNT)  # Kolmogorov and Smirnov
    assert abs(np.corrcoef(quantiles[1:], quantiles[:-1])[0, 1]) < 4 / math.sqrt(COUNT)


@pytest.mark.parametrize("dtype", [tb.bfloat16, tb.float16, tb.float32], ids=str)
def test_moments_and_ranges(dtype):
    normal = tb.random.normal(COUNT, dtype=dtype).numpy().astype(float)
    assert_allclose([normal.mean(), normal.var(), (normal**4).mean() / 3], [0, 1, 1], atol=0.08)
    uniform = tb.random.uniform(COUNT, 100, 101, dtype=dtype).numpy().astype(float)
    assert uniform.min() >= 100 and uniform.max() < 101


def test_a_tail_beyond_float64_gives_its_near_bound():
    assert tb.random.truncated_normal(3, 50, 60).tolist() == [50] * 3


def test_discrete_distributions():
    assert_frequencies(tb.random.bernoulli(COUNT, 0.3).numpy(), [0.7, 0.3])
    assert tb.random.bernoulli((COUNT, 2), [0.0, 1.0]).sum(0).tolist() == [0, COUNT]
    assert_frequencies(tb.random.randint(COUNT, -2, 3).numpy() + 2, [0.2] * 5)
    assert_frequencies(tb.random.randint(COUNT, 256, dtype=tb.uint8).numpy(), [1 / 256] * 256)
    logits = tb.log([0.2, 0.0, 0.5, 0.3]) + 7
    assert_frequencies(tb.random.categorical(logits, shape=COUNT).numpy(), [0.2, 0, 0.5, 0.3])
    assert_frequencies(tb.random.categorical(tb.tile(logits[:, None], COUNT), 0).numpy(), [0.2, 0, 0.5, 0.3])
    assert abs(tb.random.randint(100, -(2**63), 2**63 - 1).numpy()).max() > 2**62


def test_permutations():
    orders = tb.random.permutation(3, like=tb.batched(np.zeros(COUNT))).numpy()
    _, kinds = np.unique(orders, axis=0, return_inverse=True)
    assert_frequencies(kinds, [1 / 6] * 6)
    rows = np.arange(40).reshape(20, 2)
    shuffled = tb.random.permutation(rows).tolist()
    assert shuffled != rows.tolist() == sorted(shuffled)
    assert sorted(tb.random.permutation(np.int64(4)).tolist()) == [0, 1, 2, 3]


@each_draw
def test_a_seed_replays_draws_whatever_the_mode_and_the_order_of_reads(draw):
    def two(seed):
        tb.seed(seed)
        return draw(64), draw(64)

    first, second = (x.tolist() for x in two(1))
    assert first != second
    assert [x.tolist() for x in reversed(two(1))] == [second, first]
    assert two(1)[1].tolist() == second
    assert two(2)[0].tolist() not in (first, second)
    with tb.eager():
        assert two(1)[0].tolist() == first
    with tb.device("reference"):
        assert_allclose(two(1)[0].numpy(), first, 1e-5, 1e-5)


def test_the_state_can_be_restored():
    state, first = tb.random.get_state(), tb.random.normal(4)
    tb.random.set_state(state)
    assert tb.random.normal(4).tolist() == first.tolist()


def test_compiled_draws_are_fresh_and_replay():
    compiled = tb.compile(lambda: tb.random.uniform(4))
    draws = [tuple(compiled().tolist()) for _ in range(5)]
    tb.seed(0)
    assert len(set(draws)) == 5
    assert [tuple(tb.random.uniform(4).tolist()) for _ in range(5)] == draws


@each_draw
def test_like_draws_for_each_example_what_a_visible_batch_would_get(draw):
    hidden = draw(like=tb.batched(np.zeros((4, 64))))
    assert (hidden.shape, hidden.batch_size) == ((64,), 4)
    assert len(np.unique(hidden.numpy(), axis=0)) == 4
    for same in (lambda: draw((4, 64)), lambda: tb.vmap(lambda x: draw(like=x))(tb.zeros((4, 64)))):
        tb.seed(0)
        assert_allclose(same().numpy(), hidden.numpy(), 1e-6)


def test_batched_settings_draw_for_each_example():
    assert len(set(tb.random.normal(mean=tb.batched(np.zeros(8))).tolist())) == 8
    assert len(set(tb.random.categorical(tb.batched(np.zeros((8, 1000)))).tolist())) > 4


@each_draw
def test_shapes(draw):
    assert draw().numpy().shape == ()
    assert draw((0, 3)).numpy().shape == (0, 3)
    assert draw(2, like=tb.batched(np.zeros((3, 5)))).numpy().shape == (3, 2)


def test_like_gives_its_dtype_and_no_gradient():
    drawn = tb.random.normal(like=tb.tensor([1.0], tb.bfloat16, requires_grad=True))
    assert (drawn.dtype, drawn.requires_grad) == (tb.bfloat16, False)


def test_gradients_reach_the_settings():
    standard = tb.random.normal(5).numpy()
    tb.seed(0)
    to_mean, to_std = tb.grad(lambda mean, std: tb.random.normal(5, mean, std).sum(), (0, 1))(tb.ones(5), 2.0)
    assert_array_equal(to_mean.numpy(), 1)
    assert_allclose(to_std.item(), standard.sum(), 1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tb.random.normal(3, std=-1), ValueError, "standard deviation"),
        (lambda: tb.random.normal(3, mean=[0.0, 1.0]), tb.ShapeError, r"normal .*\(3,\) and \(2,\)"),
        (lambda: tb.random.normal(3, dtype=tb.int32), tb.DTypeError, "randint"),
        (lambda: tb.random.normal(0.0, 1.0), TypeError, "normal needs an integer"),
        (lambda: tb.random.uniform(3, 2, 1), ValueError, "low <= high"),
        (lambda: tb.random.truncated_normal(3, 2, -2), ValueError, "low <= high"),
        (lambda: tb.random.bernoulli(0.5), TypeError, "p="),
        (lambda: tb.random.bernoulli(3, np.float32(1.5)), ValueError, "from 0 to 1"),
        (lambda: tb.random.randint(3, np.int64(2), 2), ValueError, "low < high"),
        (lambda: tb.random.randint(3, 0, 1000, dtype=tb.int8), OverflowError, "int8"),
        (lambda: tb.random.randint(3, 0, tb.tensor(2.5)), tb.DTypeError, "integer bounds"),
        (lambda: tb.random.categorical(tb.zeros(0)), tb.ShapeError, "at least one class"),
        (lambda: tb.random.categorical(tb.zeros((2, 3)), shape=()), tb.ShapeError, r"categorical .*\(2,\)"),
        (lambda: tb.random.permutation(-1), tb.ShapeError, "permutation"),
    ],
)
def test_bad_settings_raise(call, error, message):
    with pytest.raises(error, match=message):
        call()
