"""A checkpoint changes what is kept for the backward pass, and nothing else."""

import numpy as np
import pytest
from support.arrays import close, live_bytes, normal
from support.programs import finite_differences

import tabane as tb
from tabane import nn
from tabane.nn import functional as F


def block(x, w):
    return tb.tanh(tb.sin(x @ w) @ w.T) * x


def nested(mark):
    inner = mark(block)
    return mark(lambda x, w: inner(tb.cos(inner(x, w)), w) + x)


def plain(function):
    return function


def total(function):
    return lambda x, w: tb.square(function(x, w)).sum()


def with_backward(function, x, w, reads_first):
    x, w = nn.Parameter(x), nn.Parameter(w)
    loss = total(function)(x, w)
    if reads_first:
        loss.item()
    loss.backward()
    return loss, x.grad, w.grad


def ragged(function, x, w):
    w = nn.Parameter(w)
    losses = tb.stack([total(function)(tb.tensor(normal(length, 4)), w) for length in (2, 3, 5, 6, 7, 9, 10, 11)])
    losses.sum().backward()
    return losses, w.grad


def hidden(function, x, w):
    w = nn.Parameter(w)
    total(function)(tb.batched(x), w).batch_mean().backward()
    return [w.grad]


def scanned(function, x, w):
    return tb.scan(lambda carry, row: (function(carry + row, w), carry), x[0], x)[1]


USES = {
    "backward": lambda f, x, w: with_backward(f, x, w, False),
    "read first": lambda f, x, w: with_backward(f, x, w, True),
    "grad of grad": lambda f, x, w: tb.grad(lambda x, w: tb.sin(tb.grad(total(f))(x, w)).sum(), (0, 1))(x, w),
    "jvp": lambda f, x, w: tb.jvp(f, (x, w), (tb.cos(x), tb.sin(w))),
    "vmap of grad": lambda f, x, w: [tb.vmap(lambda row: tb.grad(total(f), 1)(row, w))(x)],
    "grad of vmap": lambda f, x, w: tb.grad(total(lambda x, w: tb.vmap(lambda row: f(row, w))(x)), (0, 1))(x, w),
    "in a scan": lambda f, x, w: tb.grad(total(lambda x, w: scanned(f, x, w)), (0, 1))(x, w),
    "compiled": lambda f, x, w: with_backward(tb.compile(lambda x, w: f(f(x, w), w)), x, w, True),
    "hidden batch": hidden,
    "automatic batch": ragged,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("make", [lambda mark: mark(block), nested], ids=["single", "nested"])
def test_results_and_gradients_are_the_same(device, make, use):
    x, w = tb.tensor(normal(3, 4)), tb.tensor(normal(4, 5) / 2)
    for found, expected in zip(*(USES[use](make(mark), x, w) for mark in (tb.checkpoint, plain)), strict=True):
        close(found, expected, 1e-4)


def test_a_scan_inside_against_finite_differences(device):
    def by_loop(w):
        carry, found = x[0], 0.0
        for row in x:
            found += np.sum(carry**2)
            carry = np.tanh(np.sin((carry + row) @ w) @ w.T) * (carry + row)
        return found

    x, w = normal(3, 4), normal(4, 5)
    with tb.default_dtype(tb.float64):
        found = with_backward(tb.checkpoint(lambda x, w: scanned(block, x, w)), x, w, True)[2]
    close(found, finite_differences(by_loop, w), 1e-6)


def test_results_may_be_integers_inputs_or_unused(device):
    x = nn.Parameter([1.0, 3.0, 2.0])
    found = tb.checkpoint(lambda x, n: {"same": x, "best": x.argmax(), "cubed": x**3 * n, "unused": tb.log(-x)})(x, 2)
    (found["same"] + found["cubed"]).sum().backward()
    assert (found["best"].item(), x.grad.tolist()) == (1, [7, 55, 25])


@pytest.mark.parametrize("reads_first", [False, True])
@pytest.mark.parametrize("batch", [tb.tensor, tb.batched])
def test_dropout_repeats_and_statistics_are_updated_once(device, batch, reads_first):
    def train(mark):
        tb.seed(1)
        model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.5), nn.Linear(6, 2), nn.Tanh())
        call = mark(model)
        for step in range(2):
            y = tb.square(call(batch(normal(8, 4, seed=step)))).sum()
            loss = y.batch_sum() if y.batch_size else y
            if reads_first:
                loss.item()
            loss.backward()
        assert model[1].num_batches_tracked.item() == 2
        return [*model.buffers(), *(p.grad for p in model.parameters())]

    for found, expected in zip(train(tb.checkpoint), train(plain), strict=True):
        close(found, expected)


def test_each_example_keeps_its_own_mask(device):
    dropped = tb.checkpoint(lambda x: F.dropout(x * x, 0.5))
    examples = nn.Parameter(np.ones((8, 64)))
    outputs = tb.stack([dropped(examples[i]) for i in range(8)])
    outputs.sum().backward()
    assert len(np.unique(outputs.numpy(), axis=0)) == 8
    close(examples.grad, 2 * outputs.numpy())


def products_run(function, lengths, reads_first):
    w = nn.Parameter(normal(4, 5))
    with tb.profile() as profile:
        loss = tb.stack([total(function)(tb.tensor(normal(length, 4)), w) for length in lengths]).sum()
        if reads_first:
            loss.item()
        loss.backward()
        tb.eval(loss, w.grad)
    return sum(runs for kernel, runs in profile._runs.items() if kernel.startswith("matmul"))


@pytest.mark.parametrize("reads_first", [False, True])
@pytest.mark.parametrize("lengths", [[3], [3] * 16, range(3, 35, 2)], ids=["one", "batched", "ragged"])
def test_the_backward_pass_takes_the_products_again(device, lengths, reads_first):
    kept, recomputed = (products_run(mark(block), lengths, reads_first) for mark in (tb.compile, tb.checkpoint))
    assert recomputed == kept + 2


@pytest.mark.parametrize("outer", [plain, tb.compile], ids=["alone", "compiled"])
def test_inner_values_are_not_kept(device, outer):
    x, w = nn.Parameter(normal(256, 4)), nn.Parameter(normal(4, 1024))
    inner = 256 * 1024 * 4

    def held(mark):
        layer = mark(block)
        tb.eval(x, w)
        before = live_bytes()
        loss = outer(total(lambda x, w: layer(layer(x, w), w)))(x, w)
        loss.item()
        return live_bytes() - before

    assert held(tb.checkpoint) < inner / 8
    assert held(tb.compile) >= 2 * inner
