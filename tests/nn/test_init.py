import numpy as np
import pytest
from support.arrays import close

import tabane as tb
from tabane import nn
from tabane.nn import init

SHAPE = (60, 40, 10)  # 400 inputs and 600 outputs


@pytest.mark.parametrize(
    ("fill", "mean", "std", "is_uniform"),
    [
        (lambda p: init.uniform_(p, 1, 3), 2, 3**-0.5, True),
        (lambda p: init.normal_(p, 1, 3), 1, 3, False),
        (lambda p: init.xavier_uniform_(p, 2), 0, 2 * (2 / 1000) ** 0.5, True),
        (init.xavier_normal_, 0, (2 / 1000) ** 0.5, False),
        (lambda p: init.kaiming_uniform_(p, a=5**0.5), 0, (1 / 1200) ** 0.5, True),
        (init.kaiming_normal_, 0, (2 / 400) ** 0.5, False),
        (lambda p: init.kaiming_normal_(p, mode="fan_out", nonlinearity="tanh"), 0, 5 / 3 / 600**0.5, False),
        (lambda p: init.trunc_normal_(p, std=0.02), 0, 0.02, False),
    ],
)
def test_distributions(fill, mean, std, is_uniform):
    p = nn.Parameter(tb.zeros(SHAPE))
    assert fill(p) is p
    standard = (p.numpy() - mean) / std
    assert abs(standard.mean()) < 0.02
    assert standard.std() == pytest.approx(1, abs=0.02)
    assert (abs(standard).max() < 1.7321) == is_uniform


def test_truncation_bounds_are_values():
    drawn = init.trunc_normal_(nn.Parameter(tb.zeros(SHAPE)), 1, 2, 1, 3).numpy()
    assert 1 <= drawn.min() < drawn.max() <= 3
    assert drawn.mean() == pytest.approx(1 + 2 * 0.45986, abs=0.015)


def test_constants_keep_the_dtype():
    p = nn.Parameter(tb.zeros((2, 3), tb.bfloat16))
    assert init.constant_(p, 2.5).tolist() == [[2.5] * 3] * 2
    assert init.eye_(p).tolist() == np.eye(2, 3).tolist()
    assert (init.ones_(p).sum().item(), init.zeros_(p).sum().item(), p.dtype) == (6, 0, tb.bfloat16)


@pytest.mark.parametrize("shape", [(3, 2, 4), (8, 3)])
def test_orthogonal(shape):
    matrix = init.orthogonal_(nn.Parameter(tb.zeros(shape)), 2).numpy().reshape(shape[0], -1)
    close(np.linalg.svd(matrix, compute_uv=False), [2, 2, 2])


def test_the_seed_decides_the_weights():
    def weights(seed):
        tb.seed(seed)
        return nn.Linear(3, 3).weight.tolist()

    assert weights(1) == weights(1) != weights(2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: init.zeros_(p[0]), TypeError, "cannot change"),
        (lambda p: init.xavier_uniform_(nn.Parameter(p[0])), tb.ShapeError, r"got \(3,\)"),
        (lambda p: init.kaiming_normal_(p, mode="both"), ValueError, "fan_in"),
        (lambda p: init.calculate_gain("gelu"), ValueError, "'gelu'"),
        (lambda p: init.normal_(p, std=-1), ValueError, "std"),
        (lambda p: init.uniform_(p, 1, 0), ValueError, "a <= b"),
        (lambda p: init.trunc_normal_(p, a=3), ValueError, "a < b"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(nn.Parameter(tb.zeros((2, 3))))
