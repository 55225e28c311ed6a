import numpy as np
import pytest
from support.arrays import close, normal

import tabane as tb
from tabane.nn import functional as F

RATES = F.rotary_frequencies(6, base=100.0)


def turned(x, positions, interleaved=False):
    """Each pair as a complex number."""
    real, imaginary = (np.s_[..., ::2], np.s_[..., 1::2]) if interleaved else (np.s_[..., :3], np.s_[..., 3:])
    z = (x[real] + 1j * x[imaginary]) * np.exp(1j * np.asarray(positions)[..., None] * RATES.astype(float))
    y = np.empty_like(x)
    y[real], y[imaginary] = z.real, z.imag
    return y


def test_frequencies():
    assert F.rotary_frequencies(8).dtype == np.float32
    close(F.rotary_frequencies(8), [1, 0.1, 0.01, 0.001], 1e-8)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("positions", [np.arange(3), 7, [4, 0, -2], np.arange(6).reshape(2, 1, 3)], ids=str)
def test_value_and_gradient(check, positions, interleaved):
    check(
        lambda x: F.rotary_embedding(x, positions, RATES, interleaved=interleaved),
        lambda x: turned(x, positions, interleaved),
        normal(2, 2, 3, 6),
    )


def test_scores_depend_only_on_distance():
    q, k = normal(4, 6), normal(4, 6, seed=1)

    def scores(start):
        return F.rotary_embedding(q, start + tb.arange(4), RATES) @ F.rotary_embedding(k, start + tb.arange(4), RATES).T

    close(scores(50), scores(0), 1e-4)


@pytest.mark.parametrize("dtype", [tb.bfloat16, tb.float16], ids=str)
def test_sixteen_bit_inputs_keep_far_positions_apart(device, dtype):
    positions = [256, 257, 4096, 4097]
    with tb.default_dtype(dtype):
        y = F.rotary_embedding(tb.ones((4, 6)), positions, tb.tensor(RATES, tb.float32))
    assert y.dtype == dtype
    close(y, turned(np.ones((4, 6)), positions), 2**-8)


def test_a_hidden_batch_of_positions():
    x, positions = normal(3, 6), np.arange(6).reshape(2, 3)
    close(F.rotary_embedding(x, tb.batched(positions), RATES), turned(np.stack([x, x]), positions))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: F.rotary_frequencies(5), ValueError, "even width"),
        (lambda: F.rotary_frequencies(4, 0.0), ValueError, "base above 0"),
        (lambda: F.rotary_embedding(normal(3, 8), 0, RATES), tb.ShapeError, r"got \(3, 8\) and \(3,\)"),
        (lambda: F.rotary_embedding(normal(3, 6), [0, 1], RATES), tb.ShapeError, r"broadcasts to \(3,\)"),
        (lambda: F.rotary_embedding(normal(3, 6), np.ones(3), RATES), tb.DTypeError, "integer positions"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
