import math

import numpy as np
import pytest
from support.arrays import close, normal

import tabane as tb
from tabane import nn
from tabane.nn import functional as F


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


ELEMENTWISE = [
    (nn.ReLU(inplace=True), lambda x: np.maximum(x, 0)),
    (nn.ReLU6(), lambda x: x.clip(0, 6)),
    (nn.LeakyReLU(0.2), lambda x: np.maximum(x, 0.2 * x)),
    (nn.ELU(0.5), lambda x: np.where(x > 0, x, 0.5 * np.expm1(x))),
    (nn.SELU(), lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x))),
    (nn.GELU(), lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2),
    (nn.GELU("tanh"), lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2),
    (nn.SiLU(), lambda x: x * sigmoid(x)),
    (nn.Mish(), lambda x: x * np.tanh(np.logaddexp(x, 0))),
    (nn.Softplus(2.0, 9.0), lambda x: np.where(2 * x > 9, x, np.logaddexp(2 * x, 0) / 2)),
    (nn.Softsign(), lambda x: x / (1 + abs(x))),
    (nn.Sigmoid(), sigmoid),
    (nn.LogSigmoid(), lambda x: -np.logaddexp(-x, 0)),
    (nn.Tanh(), np.tanh),
    (nn.Hardtanh(-2.0, 3.0), lambda x: x.clip(-2, 3)),
    (nn.Hardsigmoid(), lambda x: (x / 6 + 0.5).clip(0, 1)),
    (nn.Hardswish(), lambda x: x * (x / 6 + 0.5).clip(0, 1)),
]
ALONG_AXIS = [
    (nn.GLU(), lambda x: x[:, :3] * sigmoid(x[:, 3:])),
    (nn.GLU(axis=0), lambda x: x[:2] * sigmoid(x[2:])),
    (nn.Softmax(), lambda x: softmax(x, 1)),
    (nn.Softmax(dim=0), lambda x: softmax(x, 0)),
    (nn.LogSoftmax(axis=0), lambda x: np.log(softmax(x, 0))),
]


@pytest.mark.parametrize(
    ("layer", "formula"), ELEMENTWISE + ALONG_AXIS, ids=[repr(x) for x, _ in ELEMENTWISE + ALONG_AXIS]
)
def test_value_and_gradient(check, layer, formula):
    check(layer, formula, normal(4, 6) * 4)


@pytest.mark.parametrize("layer", [layer for layer, _ in ELEMENTWISE], ids=repr)
def test_huge_inputs_stay_finite_and_nan_passes(layer):
    x = tb.tensor([-1e38, -1e20, -1e4, -100, 100, 1e4, 1e20, 1e38, np.nan], requires_grad=True)
    y = layer(x)
    y.backward(np.ones(9))
    assert np.isfinite(x.grad.numpy()[:-1]).all()
    assert np.isfinite(y.numpy()[:-1]).all()
    assert np.isnan(y.numpy()[-1])


def test_tails_keep_their_relative_accuracy():
    np.testing.assert_allclose(F.gelu(tb.tensor(-8.0)).item(), -4 * math.erfc(8 / 2**0.5), 1e-4)
    np.testing.assert_allclose(F.softplus(tb.tensor(-50.0)).item(), math.exp(-50), 1e-5)


def test_softplus_is_smooth_at_zero():
    assert tb.grad(F.softplus)(0.0).item() == pytest.approx(0.5)
    assert tb.grad(tb.grad(F.softplus))(0.0).item() == pytest.approx(0.25)


@pytest.mark.parametrize("dtype", [tb.bfloat16, tb.float16])
def test_sixteen_bits_are_rounded_once(dtype):
    x = tb.tensor(normal(64) * 3, dtype)
    y = F.gelu(x, "tanh")
    assert y.dtype == dtype
    assert y.tolist() == F.gelu(x.astype(tb.float32), "tanh").astype(dtype).tolist()


def test_arrays_numbers_and_hidden_batches_are_inputs():
    close(F.silu(np.arange(3)), np.arange(3) * sigmoid(np.arange(3)))
    close(F.silu(2.0), 2 * sigmoid(2.0))
    close(F.softmax(tb.batched(normal(4, 6))), softmax(normal(4, 6), 1))


@pytest.mark.parametrize("p", [1, 2, 3.5, np.inf])
def test_normalize(check, p):
    check(lambda x: F.normalize(x, p), lambda x: x / np.linalg.norm(x, p, 1, keepdims=True), normal(2, 3, 2))


def test_normalize_of_zeros_is_finite():
    x = tb.tensor(np.zeros(3), requires_grad=True)
    y = F.normalize(x, eps=0.5)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([0, 0, 0], [2, 2, 2])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: F.softmax(x), tb.ShapeError, r"softmax needs axis= above rank 2, got shape \(2, 3, 5\)"),
        (lambda x: F.log_softmax(x, dim=1, axis=1), TypeError, "dim or axis"),
        (lambda x: F.softmax(x, 3), tb.ShapeError, "got axis 3"),
        (lambda x: F.glu(x), tb.ShapeError, "even length"),
        (lambda x: F.gelu(x, "fast"), ValueError, "'fast'"),
        (lambda x: F.hardtanh(x, 1.0, 0.0), ValueError, "min_val <= max_val"),
        (lambda x: F.normalize(x, 0), ValueError, "p above 0"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(tb.ones((2, 3, 5)))
