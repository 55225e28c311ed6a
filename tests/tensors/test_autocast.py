"""Mixed precision, against NumPy on operands that are rounded by hand."""

import numpy as np
import pytest
from support.arrays import close, normal

import tabane as tb
from tabane import nn, optim
from tabane.nn import functional as F

X, W, G = normal(6, 8), normal(8, 8, seed=1), normal(6, 8, seed=2)


def rounded(x):
    return np.asarray(x, np.float32).astype(tb.bfloat16).astype(float)


# Ways to write x @ w.
PRODUCTS = {
    "matmul": lambda x, w: x @ w,
    "einsum": lambda x, w: tb.einsum("ij,jk->ik", x, w),
    "linear": lambda x, w: F.linear(x, w.T),
    "grouped": lambda x, w: tb.grouped_matmul(x, w[None], np.zeros(6, int)),
    "convolution": lambda x, w: tb.convolution(x[..., None], w.T[..., None])[..., 0],
    "compiled": tb.compile(lambda x, w: x @ w),
    "checkpoint": tb.checkpoint(lambda x, w: x @ w),
    "vmap": lambda x, w: tb.vmap(lambda row: row @ w)(x),
    "scan": lambda x, w: tb.scan(lambda carry, row: (carry, row @ w), 0.0, x)[1],
    "hidden batch": lambda x, w: (tb.batched(x) @ w).unbatched(),
    "automatic batch": lambda x, w: tb.stack([row @ w for row in tb.unstack(x)]),
    "ragged batch": lambda x, w: tb.concat([rows @ w for rows in tb.split(x, [1, 3])]),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_and_their_gradients_round_their_operands(device, name):
    x, w = nn.Parameter(X), nn.Parameter(W)
    close(PRODUCTS[name](x, w), X @ W)
    with tb.autocast("bfloat16"):
        y = PRODUCTS[name](x, w)
    y.backward(G)
    assert y.dtype == x.grad.dtype == w.grad.dtype == tb.float32
    close(y, rounded(X) @ rounded(W))
    close(x.grad, rounded(G) @ rounded(W).T)
    close(w.grad, rounded(X).T @ rounded(G))
    close(PRODUCTS[name](x, w), X @ W)


@pytest.mark.parametrize("rows", [1, 6])
def test_operands_widened_from_float16_are_rounded_too(device, rows):
    x, w = normal(rows, 40).astype(np.float16), normal(8, 40, seed=1).astype(np.float16)
    with tb.autocast():
        y = tb.tensor(x).astype(tb.float32) @ tb.tensor(w).astype(tb.float32).T
    close(y, rounded(x) @ rounded(w).T)


def test_the_mode_is_that_of_the_call_and_not_of_the_read(device):
    w = nn.Parameter(W)
    exact = X @ w
    with tb.autocast():
        exact.backward(G)
        close(exact, X @ W)
        close(w.grad, X.T @ G)


def test_calls_of_both_precisions_are_not_batched_as_one(device):
    w, found = nn.Parameter(W), []
    for i in range(24):
        with tb.autocast(enabled=i % 2 == 0):
            found.append(tb.tensor(X[i % 6]) @ w)
    close(tb.stack(found), [rounded(X[i % 6]) @ rounded(W) if i % 2 == 0 else X[i % 6] @ W for i in range(24)])


@pytest.mark.parametrize("transform", [lambda f: f, tb.compile, tb.checkpoint, tb.vmap])
def test_a_part_can_opt_out(device, transform):
    @transform
    def both(x):
        with tb.autocast(enabled=False):
            exact = x @ W
        return exact, x @ W

    with tb.autocast():
        exact, mixed = both(tb.tensor(X))
    close(exact, X @ W)
    close(mixed, rounded(X) @ rounded(W))


def test_a_compiled_function_follows_the_mode_of_each_call(device):
    x, w, product = tb.tensor(X), tb.tensor(W), tb.compile(lambda x, w: x @ w)
    for enabled in [False] * 40 + [True] * 40 + [False]:  # often enough for the fast path
        with tb.autocast(enabled=enabled):
            close(product(x, w), rounded(X) @ rounded(W) if enabled else X @ W)


def test_a_second_derivative_rounds_too(device):
    with tb.autocast():
        found = tb.grad(lambda w: (tb.grad(lambda x: ((x @ w) * G).sum())(tb.tensor(X)) * X).sum())(tb.tensor(W))
    close(found, rounded(X).T @ rounded(G))


def test_everything_else_keeps_its_precision(device):
    def others():
        x = tb.tensor(X)
        wide, whole = tb.tensor(X, tb.float64), tb.tensor([[257, 1]])
        return x * x, x.sum(0), tb.softmax(x), F.layer_norm(x, 8), wide @ wide.T, whole @ whole.T

    with tb.autocast():
        mixed = others()
    for found, expected in zip(mixed, others()):
        np.testing.assert_array_equal(found.numpy(), expected.numpy(), strict=True)


def test_sums_do_not_stall_at_256(device):
    with tb.autocast():
        assert (tb.ones((2, 1025)) @ tb.ones((1025, 2))).tolist() == [[1025, 1025]] * 2
        assert tb.ones(1024, tb.bfloat16).sum().item() == 1024
        assert tb.ones(70_000, tb.float16).mean().item() == 1


def test_the_gradients_of_512_micro_batches_add_up(device):
    w = nn.Parameter(np.ones((1, 2)))
    for _ in range(512):
        with tb.autocast():
            F.linear(tb.ones((1, 2)), w).sum().backward()
    assert w.grad.tolist() == [[512, 512]]


def test_updates_too_small_for_bfloat16_reach_the_weights(device):
    w = nn.Parameter(np.ones((1, 2)))
    optimizer = optim.SGD([w], lr=2**-12)
    with tb.autocast():
        F.linear(tb.ones((1, 2)), w).sum().backward()
        optimizer.step()
    assert w.tolist() == [[1 - 2**-12] * 2]


def test_rotary_positions_stay_distinct(device):
    with tb.autocast():
        y = F.rotary_embedding([[1.0, 0.0]] * np.ones((2, 1)), [256, 257], F.rotary_frequencies(2))
    close(y, [[np.cos(at), np.sin(at)] for at in (256, 257)])


@pytest.mark.parametrize("dtype", ["float16", tb.float32])
def test_other_dtypes_are_refused(dtype):
    with pytest.raises(tb.DTypeError, match="only bfloat16"):
        tb.autocast(dtype)
