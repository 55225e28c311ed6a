import math

import numpy as np
import pytest

import tabane as tb
from tabane.primitiv import Parameter, Shape, devices, functions as F, initializers, tensor_functions as tF

SHAPE = Shape([100, 50], 4)


@pytest.mark.parametrize(
    ("name", "settings", "mean", "deviation"),
    [
        ("bernoulli", (0.2,), 0.2, 0.4),
        ("uniform", (1, 4), 2.5, 3 / math.sqrt(12)),
        ("normal", (1, 2), 1, 2),
        ("log_normal", (0, 0.25), math.exp(1 / 32), math.sqrt(math.expm1(1 / 16) * math.exp(1 / 16))),
        ("gumbel", (1, 2), 1 + 2 * np.euler_gamma, 2 * math.pi / math.sqrt(6)),
    ],
)
def test_distributions(name, settings, mean, deviation):
    x = getattr(F.random, name)(SHAPE, *settings)
    drawn = np.array(x.to_ndarrays())
    assert x.shape() == SHAPE and (drawn[0] != drawn[1]).any()
    np.testing.assert_allclose([drawn.mean(), drawn.std()], [mean, deviation], atol=0.04 * deviation)


def test_uniform_includes_only_its_upper_bound():
    upper = float(np.nextafter(np.float32(1), np.float32(2)))
    assert set(tF.random.uniform(SHAPE, 1, upper).to_list()) == {upper}


def test_dropout():
    x = F.ones(SHAPE)
    kept = np.array(F.dropout(x, 0.75, True).to_ndarrays())
    assert set(kept.flat) == {0, 4} and abs(kept.mean() - 1) < 0.05 and (kept[0] != kept[1]).any()
    assert set(F.dropout(x, 0.75, False).to_list()) == {1}
    assert set(F.dropout(x, 1, True).to_list()) == {0}


def draws(device):
    yield Parameter([8], initializers.Normal(0, 1), device).value.to_list()
    yield F.random.normal([8], 0, 1, device).to_list()
    yield tF.dropout(tF.ones([32], device), 0.5, True).to_list()


def test_each_seeded_device_has_its_own_stream():
    alone = list(draws(devices.Naive(5)))
    state = tb.random.get_state()
    first, second, other = zip(*zip(draws(devices.Naive(5)), draws(devices.Eigen(5)), draws(devices.Naive(6))))
    assert list(first) == list(second) == alone and alone[0] != alone[1]
    assert all(a != b for a, b in zip(alone, other))
    assert tb.random.get_state() == state


def test_unseeded_devices_follow_the_engines_seed():
    first, second = list(draws(devices.Naive())), list(draws(devices.Naive()))
    tb.seed(0)
    assert list(draws(devices.Naive())) == first != second


@pytest.mark.parametrize(
    ("initializer", "dims", "deviation", "bound"),
    [
        (initializers.Uniform(-3, 3), [200, 100], math.sqrt(3), 3),
        (initializers.Normal(0, 2), [200, 100], 2, None),
        (initializers.XavierUniform(2), [200, 100], 2 * math.sqrt(2 / 300), 2 * math.sqrt(6 / 300)),
        (initializers.XavierNormal(), [200, 100], math.sqrt(2 / 300), None),
        (initializers.XavierUniformConv2D(), [2, 5, 40, 50], math.sqrt(2 / 900), math.sqrt(6 / 900)),
        (initializers.XavierNormalConv2D(3), [2, 5, 40, 50], 3 * math.sqrt(2 / 900), None),
    ],
)
def test_initializers(initializer, dims, deviation, bound):
    (drawn,) = Parameter(dims, initializer).value.to_ndarrays()
    np.testing.assert_allclose([drawn.mean(), drawn.std()], [0, deviation], atol=0.03 * deviation)
    assert abs(drawn).max() == pytest.approx(bound, rel=0.002) if bound else abs(drawn).max() > 3 * deviation


def test_initializers_check_the_shape():
    assert Parameter([2, 2], initializers.Identity()).value.to_list() == [1, 0, 0, 1]
    for initializer, dims in [(initializers.Identity(), [2, 3]), (initializers.XavierUniform(), [2, 2, 2])]:
        with pytest.raises(RuntimeError, match=type(initializer).__name__):
            Parameter(dims, initializer)
