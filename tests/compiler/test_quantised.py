"""Products in 8-bit integers, against integer arithmetic in NumPy and against the reference device."""

import numpy as np
import pytest

import tabane as tb
from tabane import nn
from tabane.devices.cpu import CpuDevice, jit
from tabane.devices.cpu.kernels.tile import multiply_code
from tabane.devices.cpu.target import Target
from tabane.nn import functional as F
from tabane.tensors.modes import changed

HOST = Target.host()


def in_int8():
    return changed(precision=tb.int8)


def integer_product(a, b):
    rows, columns = abs(a).max(1, keepdims=True) / 127, abs(b).max(0, keepdims=True) / 127
    return (np.rint(a / rows).astype(np.int64) @ np.rint(b / columns).astype(np.int64)) * rows * columns


def distance(found, expected):
    return np.linalg.norm(np.asarray(found) - expected) / np.linalg.norm(expected)


def with_gradients(function, device, *shapes):
    rng = np.random.default_rng(0)
    with tb.device(device), in_int8():
        operands = [tb.tensor(rng.normal(size=shape), requires_grad=True) for shape in shapes]
        y = function(*operands)
        y.backward(tb.tensor(rng.normal(size=y.shape)))
        return [x.numpy() for x in (y, *(x.grad for x in operands))]


@pytest.mark.parametrize("rows, depth, columns", [(1, 1, 1), (1, 64, 3), (13, 35, 70), (200, 5000, 17), (70, 8, 1100)])
def test_a_product_is_that_of_the_scaled_integers(device, rows, depth, columns):
    rng = np.random.default_rng(depth)
    a = rng.normal(size=(rows, depth)) * 10.0 ** rng.integers(-6, 6, size=(rows, 1))
    b = rng.normal(size=(depth, columns)) * 10.0 ** rng.integers(-6, 6, size=columns)
    a, b = a.astype(np.float32), b.astype(np.float32)
    with in_int8():
        found = (tb.tensor(a) @ tb.tensor(b)).numpy()
    scale = abs(a).max(1, keepdims=True) * abs(b).max(0)
    # A tie may round either way, which moves a sum by one step.
    assert np.abs((found - integer_product(a, b)) / scale).mean() < 1e-4
    assert depth == 1 or np.abs((found - a @ b) / scale).mean() > 5e-4


def test_the_largest_sums_do_not_overflow():
    with in_int8():
        found = tb.tensor(np.ones((7, 300_000))) @ tb.tensor(-np.ones((300_000, 5)))
    np.testing.assert_allclose(found.numpy(), -300_000, rtol=1e-5)


def test_zeros_stay_zeros_and_nan_stays_in_its_row(device):
    a = np.ones((4, 8), np.float32)
    a[0], a[1, 3], a[2, 5] = 0, np.nan, np.inf
    with in_int8(), np.errstate(invalid="ignore"):
        found = (tb.tensor(a) @ tb.ones((8, 3))).numpy()
    assert (found[0] == 0).all() and not np.isfinite(found[1:3]).any()
    np.testing.assert_allclose(found[3], 8, rtol=1e-6)


CASES = {
    "linear": (F.linear, (3, 11, 35), (70, 35)),
    "stacked": (tb.matmul, (3, 9, 20), (3, 20, 6)),
    "padded": (lambda x, w: F.conv2d(x, w, padding=1), (5, 8, 9, 9), (20, 8, 3, 3)),
    "strided": (lambda x, w: F.conv2d(x, w, stride=2, padding=1), (7, 6, 15, 15), (10, 6, 3, 3)),
    "pointwise": (F.conv2d, (4, 12, 5, 5), (9, 12, 1, 1)),
    "grouped": (lambda x, w: F.conv1d(x, w, dilation=2, groups=2), (3, 12, 30), (16, 6, 4)),
    "transposed": (lambda x, w: F.conv_transpose2d(x, w, stride=2), (2, 9, 4, 4), (9, 7, 3, 3)),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_the_reference(name):
    function, *shapes = CASES[name]
    for found, expected in zip(
        with_gradients(function, "cpu", *shapes), with_gradients(function, "reference", *shapes)
    ):
        assert distance(found, expected) < 5e-4  # int8's own error is 1e-2


@pytest.mark.parametrize("features", ["+avx,+avx2,+fma,-avx512f", "+avx,+avx2,+fma,+avxvnni,-avx512f"])
def test_processors_with_other_instructions_agree(features):
    if not all(HOST.has(each[1:]) for each in features.split(",") if each[0] == "+"):
        pytest.skip("this processor cannot run them")
    other = CpuDevice(features, Target(HOST.triple, "haswell", features))
    function, *shapes = CASES["padded"]
    for found, expected in zip(with_gradients(function, other, *shapes), with_gradients(function, "cpu", *shapes)):
        assert distance(found, expected) < 1e-6


def test_the_tile_compiles_to_arms_dot_product():
    image = jit.object_code(
        multiply_code(tb.float32, 4), Target("aarch64-unknown-linux-gnu", "generic", "+neon,+dotprod")
    )
    words = np.frombuffer(image[: len(image) // 4 * 4], "<u4")
    assert np.isin(words & 0xFFE0FC00, 0x4E809400).any() or np.isin(words & 0xFFC0F400, 0x4F80E000).any()  # SDOT


def test_a_recurrent_layer_and_ragged_batches_stay_close():
    layer, rng = nn.LSTM(12, 16), np.random.default_rng(0)
    sentences = [rng.normal(size=(n, 12)).astype(np.float32) for n in (3, 9, 5, 7, 4, 8)]

    def gradient():
        layer.zero_grad()
        tb.stack([(layer(x)[0] ** 2).sum() for x in sentences]).sum().backward()
        return layer.weight_ih_l0.grad.numpy()

    exact = gradient()
    with in_int8():
        assert 1e-4 < distance(gradient(), exact) < 0.03
