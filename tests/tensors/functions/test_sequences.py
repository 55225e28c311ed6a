"""The selective scan and the grouped product, at sizes that cross their kernels' blocks, against NumPy loops."""

import numpy as np
import pytest
from support.arrays import close, normal

import tabane as tb


def scan_by_loop(x, delta, a, b, c, state):
    y = np.empty(x.shape)
    for t in range(x.shape[-2]):
        state = np.exp(delta[..., t, :, None] * a) * state + (delta * x)[..., t, :, None] * b[..., t, None, :]
        y[..., t, :] = (state * c[..., t, None, :]).sum(-1)
    return y, state


def scan_operands(lead, length, channels, size):
    x, b, state = normal(*lead, length, channels), normal(*lead, length, size), normal(*lead, channels, size, seed=3)
    delta, rates = 0.1 * np.exp(normal(*x.shape, seed=1)), -np.exp(normal(channels, size, seed=4))
    return [x, delta, rates, b, normal(*b.shape, seed=2), state]


def check_slopes(function, formula, arrays, dtype, tolerance):
    """Compares the results, and the slope along a random direction of each operand with a finite difference."""
    expected = formula(*arrays)
    cotangents = [normal(*y.shape, seed=7) for y in expected]
    with tb.default_dtype(dtype):
        inputs = [tb.tensor(x, requires_grad=True) for x in arrays]
        found = function(*inputs)
        sum((y * g).sum() for y, g in zip(found, cotangents)).backward()
    for y, truth in zip(found, expected, strict=True):
        close(y, truth, tolerance)
    for i, x in enumerate(arrays):
        direction = normal(*x.shape, seed=8)
        up, down = (
            sum(np.vdot(y, g) for y, g in zip(formula(*arrays[:i], x + step * direction, *arrays[i + 1 :]), cotangents))
            for step in (1e-6, -1e-6)
        )
        terms = inputs[i].grad.numpy() * direction
        assert terms.sum() == pytest.approx((up - down) / 2e-6, abs=tolerance * np.linalg.norm(terms) + 1e-7), i


PRECISIONS = pytest.mark.parametrize(("dtype", "tolerance"), [(tb.float32, 1e-4), (tb.float64, 1e-6)], ids=str)


@PRECISIONS
@pytest.mark.parametrize("sizes", [((), 1, 1, 1), ((2, 1), 7, 5, 3), ((), 131, 48, 16), ((2,), 9, 272, 4)], ids=str)
def test_the_scan(device, sizes, dtype, tolerance):
    check_slopes(tb.selective_scan, scan_by_loop, scan_operands(*sizes), dtype, tolerance)


def test_a_scan_resumes_from_its_state(device):
    x, delta, a, b, c, _ = scan_operands((2,), 9, 5, 3)
    head, state = tb.selective_scan(x[:, :4], delta[:, :4], a, b[:, :4], c[:, :4])
    tail, state = tb.selective_scan(x[:, 4:], delta[:, 4:], a, b[:, 4:], c[:, 4:], state)
    expected, last = scan_by_loop(x, delta, a, b, c, 0.0)
    close(tb.concat([head, tail], 1), expected)
    close(state, last)


def test_a_scan_that_forgets_at_once_stays_finite(device):
    x, delta, a, b, c, state = scan_operands((), 40, 3, 2)
    check_slopes(tb.selective_scan, scan_by_loop, [x / 500, delta * 500, a - 20, b, c, state], tb.float32, 1e-4)


def test_the_scan_has_a_second_derivative(device):
    x, delta, *rest = scan_operands((), 5, 3, 2)
    direction = normal(5, 3, seed=5)
    up, here, down = (scan_by_loop(x, delta + step * direction, *rest)[0].sum() for step in (1e-4, 0, -1e-4))
    with tb.default_dtype(tb.float64):
        found = tb.grad(tb.grad(lambda t: tb.selective_scan(x, delta + t * direction, *rest)[0].sum()))(0.0)
    close(found, (up - 2 * here + down) / 1e-8)


def test_scans_of_different_lengths(device):
    examples = [scan_operands((), length, 5, 3) for length in (2, 4, 4, 4, 4, 7, 7, 7, 7)]
    found = [tb.selective_scan(*arrays) for arrays in examples]
    tb.eval(found)
    for results, arrays in zip(found, examples):
        for y, truth in zip(results, scan_by_loop(*arrays)):
            close(y, truth)


@PRECISIONS
@pytest.mark.parametrize(
    ("choices", "inputs", "outputs"),
    [
        (np.array(3), 2, 3),
        (np.full((3, 2), 1, np.int32), 1, 1),
        (np.random.default_rng(0).choice(5, 301, p=[0.7, 0, 0.29, 0.01, 0]), 67, 83),
    ],
    ids=["one row", "one matrix", "uneven"],
)
def test_the_grouped_product(device, choices, inputs, outputs, dtype, tolerance):
    check_slopes(
        lambda x, w: [tb.grouped_matmul(x, w, choices)],
        lambda x, w: [np.einsum("...i,...io->...o", x, w[choices])],
        [normal(*choices.shape, inputs), normal(5, inputs, outputs)],
        dtype,
        tolerance,
    )


def test_a_grouped_product_of_no_rows(device):
    w = tb.nn.Parameter(normal(2, 3, 4))
    y = tb.grouped_matmul(np.zeros((0, 3)), w, np.zeros(0, int))
    y.sum().backward()
    assert y.shape == (0, 4)
    assert not w.grad.numpy().any()


def test_attention_mapped_over_no_examples(device):
    queries, keys = tb.nn.Parameter(np.zeros((0, 3, 4))), tb.nn.Parameter(normal(5, 4))
    tb.vmap(lambda q: tb.attention(q, keys, keys))(queries).sum().backward()
    assert queries.grad.numpy().shape == (0, 3, 4)
    assert not keys.grad.numpy().any()


@pytest.mark.parametrize("choice", [2, -1])
def test_a_choice_out_of_range_raises(device, choice):
    for choices in (np.array([0, choice]), tb.tensor([0, choice]) + 0):
        with pytest.raises(IndexError, match=str(choice)):
            tb.grouped_matmul(normal(2, 3), normal(2, 3, 4), choices).numpy()


def test_bad_arguments():
    x, delta, a, b, c, state = scan_operands((2,), 4, 5, 3)
    for arrays in [(x, delta[0], a, b, c), (x, delta, a.T, b, c), (x, delta, a, b, x), (x, delta, a, b, c, state.mT)]:
        with pytest.raises(tb.ShapeError, match=r"selective_scan needs .* got \(2, 4, 5\)"):
            tb.selective_scan(*arrays)
    with pytest.raises(tb.ShapeError, match=r"got \(2, 3\), \(2, 4, 3\) and \(2,\)"):
        tb.grouped_matmul(normal(2, 3), normal(2, 4, 3), np.array([0, 1]))
    with pytest.raises(tb.DTypeError, match="integer choices"):
        tb.grouped_matmul(normal(2, 3), normal(2, 3, 4), np.zeros(2))
