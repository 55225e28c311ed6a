"""`tb.scan` against a Python loop."""

import gc

import numpy as np
import pytest

import tabane as tb
from tabane import nn

pytestmark = pytest.mark.usefixtures("device")
rng = np.random.default_rng(0)


def looped(step, init, xs, reverse=False):
    carry, ys = init, []
    for t in reversed(range(len(xs))) if reverse else range(len(xs)):
        carry, y = step(carry, xs[t])
        ys.append(y)
    return carry, tb.stack(ys[::-1] if reverse else ys)


def scanned(step, init, xs, reverse=False):
    return tb.scan(step, init, xs, reverse=reverse)


def assert_close(found, expected):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a.numpy(), b.numpy(), 2e-4, 2e-5)


def lstm(loop, w, u, out, h, xs, reverse=False):
    def step(carry, x):
        i, f, g, o = tb.split(x @ w + carry[0] @ u.T + 0.1, 4, -1)
        c = tb.sigmoid(f) * carry[1] + tb.sigmoid(i) * tb.tanh(g)
        h = tb.sigmoid(o) * tb.tanh(c)
        return (h, c), tb.log_softmax(h @ out)

    (h, c), ys = loop(step, (h, tb.zeros_like(h)), xs, reverse)
    return (h * c).sum() + (ys * ys).mean()


def lstm_operands(width, lead=(), steps=5):
    shapes = (3, 4 * width), (4 * width, width), (width, 2), (*lead, width), (steps, *lead, 3)
    return [tb.tensor(rng.normal(size=shape) * 0.4) for shape in shapes]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("width", "lead", "steps"), [(5, (), 1), (5, (), 6), (64, (7,), 3)])
def test_values_and_gradients(reverse, width, lead, steps):
    operands = lstm_operands(width, lead, steps)
    (found, gradients), (expected, truth) = (
        tb.value_and_grad(lambda *xs, loop=loop: lstm(loop, *xs, reverse), range(5))(*operands)
        for loop in (scanned, looped)
    )
    assert_close([found, *gradients], [expected, *truth])


def test_second_derivatives():
    w, *rest = lstm_operands(3, steps=3)

    def curvature(loop):
        return tb.grad(lambda u: (tb.grad(lambda w: lstm(loop, w, u, *rest[1:]))(w) ** 2).sum())(rest[0])

    assert_close([curvature(scanned)], [curvature(looped)])


@pytest.mark.parametrize("axes", [(None, None, None, 0, 0), (None, 0, None, None, None), (0, 0, 0, 0, 0)])
def test_vmap_inside_and_outside_the_gradient(axes):
    operands = [x if axis is None else tb.stack([x, -x, x * 0.5]) for x, axis in zip(lstm_operands(4), axes)]

    def results(loop):
        def loss(*xs):
            return lstm(loop, *xs)

        outside = tb.grad(lambda *xs: (tb.vmap(loss, axes)(*xs) ** 2).sum(), range(5))(*operands)
        return [*outside, *tb.vmap(tb.grad(loss, range(5)), axes)(*operands)]

    assert_close(results(scanned), results(looped))


def test_a_hidden_batch_joins_a_shared_carry():
    weight, xs = nn.Parameter(rng.normal(size=(3, 3))), tb.batched(rng.normal(size=(4, 6, 3)))

    def results(loop):
        weight.grad = None
        last, ys = loop(lambda h, x: (tb.tanh(weight @ h + x), h), tb.ones(3), xs)
        assert (last.batch_size, ys.batch_size, ys.shape) == (4, 4, (6, 3))
        (last.sum() + ys.max()).batch_mean().backward()
        return last, ys, weight.grad

    assert_close(results(scanned), results(looped))


def test_nested_loops_and_a_captured_table():
    table, words = tb.tensor(rng.normal(size=(9, 3))), tb.tensor(rng.integers(9, size=(4, 5)))

    def gradient(loop):
        def loss(table):
            def sentence(state, ids):
                last, _ = loop(lambda h, i: (tb.tanh(h + table[(i + h.argmax()) % 9]), h), state, ids)
                return last * 0.5, last

            return loop(sentence, tb.zeros(3), words)[1].sum()

        return tb.value_and_grad(loss)(table)

    assert_close(gradient(scanned), gradient(looped))


def test_trees_no_sequence_no_carry_and_no_steps():
    last, ys = tb.scan(lambda c, _: ({"a": c["b"], "b": c["a"] + c["b"]}, (c["a"], None)), {"a": 0, "b": 1}, length=8)
    assert (last["a"].item(), ys[0].tolist(), ys[1]) == (21, [0, 1, 1, 2, 3, 5, 8, 13], None)
    assert tb.scan(lambda c, x: (c, 2 * x), None, tb.arange(3))[1].tolist() == [0, 2, 4]
    last, ys = tb.scan(lambda c, x: (c + x, c), tb.ones(2), tb.zeros((0, 2)))
    assert (last.tolist(), ys.numpy().shape) == ([1, 1], (0, 2))


def test_a_step_that_needs_numpy_still_runs():
    xs = tb.tensor(rng.normal(size=(4, 5)))
    assert_close(
        *(loop(lambda c, x: (tb.sort(c * x + 1, axis=0), c.cumsum()), tb.ones(5), xs) for loop in (scanned, looped))
    )


def test_each_step_and_example_has_its_own_random_numbers():
    def walk(x):
        return tb.scan(lambda c, _: (c, tb.random.uniform(like=c)), x, length=4)[1]

    draws = tb.vmap(walk)(tb.zeros((3, 2))).numpy()
    assert np.unique(draws).size == draws.size == 24


def test_a_bad_index_inside_the_loop_raises():
    table = tb.arange(4) * 2
    with pytest.raises(IndexError, match="index 4 is out of range"):
        tb.scan(lambda i, _: (table[i], None), tb.tensor(1), length=5)[0].item()


@pytest.mark.parametrize(
    ("step", "xs", "error", "message"),
    [
        (lambda c, x: (c[:1], x), np.zeros(3), tb.ShapeError, r"float32\[2\] and then float32\[1\]"),
        (lambda c, x: c, np.zeros(3), TypeError, r"\(carry, y\)"),
        (lambda c, x: (c, x), (np.zeros(3), np.zeros(4)), tb.ShapeError, r"\[3, 4\]"),
        (lambda c, x: (c, x), None, tb.ShapeError, "length="),
        (lambda c, x: (c * x.item(), x), np.zeros(3), tb.TraceError, "no value"),
    ],
)
def test_errors(step, xs, error, message):
    with pytest.raises(error, match=message):
        tb.scan(step, tb.zeros(2), xs)


def test_a_repeated_scan_is_not_planned_again(monkeypatch):
    def run():
        return tb.scan(lambda h, x: (tb.tanh(h + x), None), tb.zeros(3), tb.ones((4, 3)))[0].sum().item()

    expected = run()
    gc.collect()
    monkeypatch.setattr("tabane.tensors.scan.scanned", None)
    assert run() == expected


def test_steps_over_empty_elements():
    init, xs = tb.tensor(2.0, requires_grad=True), tb.zeros((3, 0))
    last, ys = tb.scan(lambda h, x: (3 * h + (h * x).sum(), h * x), init, xs)
    (last + ys.sum()).backward()
    assert (last.item(), ys.shape, init.grad.item()) == (54, (3, 0), 27)
