"""Automatic batching is invisible: values, gradients and random draws equal those of running each call at once."""

import numpy as np
import pytest

import tabane as tb
from tabane import nn
from tabane.nn import functional as F

WIDTH = 6
_rng = np.random.default_rng(0)
INITIAL = {
    name: _rng.normal(size=shape) * 0.5
    for name, shape in {
        "table": (11, WIDTH),
        "w": (WIDTH, WIDTH),
        "u": (WIDTH, 2 * WIDTH),
        "b": (WIDTH,),
        "places": (40, WIDTH),
    }.items()
}


def outcome(example, inputs, read_first=False):
    """Each example's results, and the gradients of their total."""
    tb.seed(3)
    p = {name: nn.Parameter(value) for name, value in INITIAL.items()}
    results = [example(p, x) for x in inputs]
    loss = tb.stack([tb.sin(each).sum() for each in results]).mean()
    if read_first:
        loss.item()
    loss.backward()
    return [loss, *results, *(tb.zeros_like(x) if x.grad is None else x.grad for x in p.values())]


def assert_invisible(example, inputs, read_first=False):
    with tb.profile() as profile:
        found = [x.numpy() for x in outcome(example, inputs, read_first)]
    with tb.device("reference"), tb.eager():
        expected = [x.numpy() for x in outcome(example, inputs)]
    for a, b in zip(found, expected, strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, 2e-4, 2e-5)
    return profile


def embedded(p, ids):
    return F.embedding(np.array(ids, np.int64), p["table"])


def attention(p, ids):
    x = embedded(p, ids) + p["places"][: len(ids)]
    q, k = (part.reshape(len(ids), 2, 3).swapaxes(0, 1) for part in tb.split(x @ p["u"], 2, -1))
    return F.scaled_dot_product_attention(q, k, k * 2, is_causal=True).swapaxes(0, 1).reshape(x.shape) @ p["w"]


def cross_attention(p, ids):
    x = embedded(p, ids)
    return tb.attention(embedded(p, ids * 2 + [1]), x, x) + tb.attention(p["b"][None], x, x)


def pooling(p, ids):
    x = embedded(p, ids)
    return tb.softmax(x @ (p["w"] @ x.mean(0))) @ x + x.max(axis=0) + tb.logsumexp(x) + x.var(0)


def recurrent(p, ids):
    def step(h, x):
        h = tb.tanh(p["u"] @ tb.concat([h, x]) + x @ p["w"] + summary)
        return h, h * 2

    x = embedded(p, ids)
    summary = x.sum(0)
    (last, forward), (first, backward) = (tb.scan(step, p["b"], x, reverse=way) for way in (False, True))
    return forward * backward + last + first


def graph(p, ids):
    x, count = embedded(p, ids), len(ids)
    senders, receivers = np.arange(2 * count + 1) * 3 % count, np.arange(2 * count + 1) ** 2 % count
    messages = tb.tanh(x[senders] @ p["w"])
    weights = tb.segment_softmax(messages.sum(-1), receivers, count)
    return (
        x
        + tb.segment_sum(messages * weights[:, None], receivers, count)
        + tb.segment_mean(x, np.arange(count) % 2, 2)[0]
    )


def indexing(p, ids):
    x = embedded(p, ids)
    picked = tb.take_along_axis(x, np.array(ids)[:, None] % WIDTH, 1)
    return x[::-1].at[0].add(x[-1]) * picked + x[x[:, 0].argmax()]


def shifting(p, ids):
    x = embedded(p, [*ids, 0, 0])
    return tb.concat([p["b"][None], x[1:] * x[:-1]])


def stacking(p, ids):
    return F.layer_norm(tb.stack([tb.tanh(p["table"][i] @ p["w"].T) for i in ids]), (WIDTH,), p["b"])


def noisy(p, ids):
    x = embedded(p, ids)
    return F.dropout(x, 0.5) + F.dropout(x.T, 0.5).T + tb.random.normal(()) + tb.sin(tb.arange(len(ids)) * 0.1)[:, None]


def losses(p, ids):
    return F.cross_entropy(embedded(p, ids) @ p["u"], np.array(ids)) + embedded(p, ids).sum() / len(ids)


def unpackable(p, ids):
    x = embedded(p, ids)
    return tb.softmax(x @ x.T) @ x.cumsum(0)


PACKED = [attention, cross_attention, pooling, recurrent, graph, indexing, shifting, stacking, noisy, losses]


def sentences(lengths):
    rng = np.random.default_rng(len(lengths))
    return [rng.integers(11, size=length).tolist() for length in lengths]


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("example", [*PACKED, unpackable])
@pytest.mark.parametrize("lengths", [[4] * 5, [5, 1, 2, 7, 3, 6, 2, 12, 17, 9]])
def test_examples_of_equal_and_different_lengths(example, lengths):
    assert_invisible(example, sentences(lengths), read_first=len(lengths) == 5)


@pytest.mark.parametrize("example", PACKED)
def test_launches_do_not_grow_with_the_number_of_lengths(example):
    few, many = ([7, 9, 11] * 5, list(range(7, 37, 2)))
    counts = []
    for lengths in (few, many):
        with tb.device("cpu"), tb.profile() as profile:
            tb.eval(outcome(example, sentences(lengths)))
        assert not profile.unbatched
        counts.append(profile.launches)
    assert counts[1] <= counts[0] + 4 < 40 * len(many)
