"""Automatic batching is invisible: values, gradients and random draws equal those of running each call at once."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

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
    put_off = [x.numpy() for x in outcome(example, inputs, read_first)]  # under a profile, nothing is
    for a, b, c in zip(found, expected, put_off, strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, 2e-4, 2e-5)
        np.testing.assert_allclose(c, b, 2e-4, 2e-5)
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


def convolving(p, ids):
    x = embedded(p, ids).T
    same = F.conv1d(x, p["u"].reshape(4, WIDTH, 3), padding=2, dilation=2)
    return F.conv1d(tb.tanh(same), p["w"].reshape(6, 2, 3), p["b"], stride=2, padding=1, groups=2).max(axis=1)


def state_space(p, ids):
    x = embedded(p, ids)
    b, c = tb.split(x @ p["u"], 2, -1)
    y, last = tb.selective_scan(x, tb.sigmoid(x), -tb.exp(p["w"]), b, c, p["w"] * x[0])
    return y + last.sum(0)


def experts(p, ids):
    x = embedded(p, ids)
    return tb.grouped_matmul(x, p["u"].reshape(4, WIDTH, 3), np.array(ids) % 4)


def unpackable(p, ids):
    x = embedded(p, ids)
    return tb.softmax(x @ x.T) @ x.cumsum(0)


PACKED = [attention, cross_attention, pooling, recurrent, graph, indexing, shifting, stacking, noisy, losses]
PACKED += [convolving, state_space, experts]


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


def test_small_like_calls_do_not_make_a_batch_of_a_large_fixed_model():
    def launches():
        x, offsets = tb.ones((256, 256)), [tb.tensor(float(i)) for i in range(40)]
        total = tb.stack([tb.sin(tb.cos(each)) for each in offsets]).sum()
        for _ in range(20):
            x = tb.tanh(x * total)
        with tb.profile() as profile:
            x.sum().item()
        return profile.launches

    with tb.device("cpu"):
        with tb.autobatch(False):
            fused = launches()
        assert launches() == fused


def cell(p, h1, h2, word):
    return tb.tanh(p["u"] @ tb.concat([h1, h2]) + p["table"][word]) * F.dropout(h1, 0.25)


def on_tree(join):
    def encode(p, tree):
        if isinstance(tree, int):
            return p["table"][tree] @ p["w"].T
        return join(p, encode(p, tree[0]), encode(p, tree[1]), len(str(tree)) % 11)

    return encode


trees = st.recursive(st.integers(0, 10), lambda children: st.tuples(children, children), max_leaves=12)
lengths = st.lists(st.integers(0, 9), min_size=1, max_size=8)
seeded = settings(derandomize=True, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck))


@seeded
@given(st.lists(trees, min_size=1, max_size=6), st.booleans(), st.booleans())
def test_random_trees(forest, is_compiled, read_first):
    assert_invisible(on_tree(tb.compile(cell) if is_compiled else cell), forest, read_first)


@seeded
@given(st.lists(st.sampled_from([*PACKED, unpackable]), min_size=1, max_size=2), lengths, st.booleans())
def test_random_models_on_random_lengths(parts, sizes, read_first):
    def example(p, ids):
        fitting = [part for part in parts if ids or part in (recurrent, noisy, shifting)]
        return sum((tb.cos(part(p, ids)).sum() for part in fitting), p["b"].sum())

    assert_invisible(example, sentences(sizes), read_first)


def test_turning_it_off_gives_the_same_with_more_launches():
    inputs, results, launches = sentences([3, 5, 4, 8] * 12), [], []
    for enabled in (True, False):
        with tb.autobatch(enabled), tb.profile() as profile:
            results.append([x.numpy() for x in outcome(noisy, inputs)])
        launches.append(profile.launches)
    assert launches[0] * 2 < launches[1]
    for on, off in zip(*results):
        np.testing.assert_allclose(on, off, 1e-5, 1e-6)


def test_a_compiled_function_of_a_whole_sequence_is_packed():
    @tb.compile
    def sentence(p, ids):
        x = F.embedding(ids, p["table"]) + p["places"][: len(ids)]
        heads = x.reshape(len(ids), 2, 3).swapaxes(0, 1)
        x = x + F.scaled_dot_product_attention(heads, heads, heads).swapaxes(0, 1).reshape(x.shape)
        states = tb.scan(lambda h, x: (tb.tanh(h @ p["w"] + x),) * 2, tb.zeros(WIDTH), F.dropout(x, 0.1))[1]
        return F.cross_entropy(states @ p["table"].T, ids) + states[-1] + x.sum() / len(ids)

    assert not assert_invisible(sentence, list(map(np.array, sentences(range(7, 27))))).unbatched


def test_each_example_keeps_its_own_numbers(device):
    x = nn.Parameter([1.0, 2.0])
    addends = [0.25, 0.5, 0.75] * 4
    assert [y.tolist() for y in [tb.tensor([0.0]) + c for c in addends]] == [[c] for c in addends]
    assert tb.stack([x * c for c in addends]).tolist() == [[c, 2 * c] for c in addends]


def test_identical_examples_get_different_masks(device):
    x = tb.ones(64)
    masks = tb.stack([F.dropout(x * 1, 0.5) for _ in range(16)]).numpy()
    assert len(np.unique(masks, axis=0)) == 16


@pytest.mark.parametrize("read_first", [False, True])
def test_a_nan_example_that_the_loss_does_not_use_is_harmless(device, read_first):
    layer = nn.Linear(2, 2)
    losses = [tb.tanh(layer(tb.tensor([np.nan if i == 3 else i * 0.1, 1.0]))).sum() for i in range(12)]
    if read_first:
        assert np.isnan(tb.stack(losses).sum().item())
    tb.stack(losses[:3] + losses[4:]).sum().backward()
    assert np.isfinite(layer.weight.grad.numpy()).all()


def test_an_unused_nan_output_of_a_used_call_is_harmless(device):
    weight = nn.Parameter([1.0, 2.0])
    both = tb.compile(lambda x: ((weight * x).sum(), tb.sqrt(weight * x).sum()))
    pairs = [both(tb.full(2, -1.0 if i == 3 else 1.0)) for i in range(12)]
    tb.stack([a if i == 3 else a + b for i, (a, b) in enumerate(pairs)]).sum().backward()
    np.testing.assert_allclose(weight.grad.numpy(), 10 + 11 * 0.5 / np.sqrt([1, 2]), 1e-5)


def test_losses_that_are_read_one_by_one_run_together():
    layer = nn.Linear(3, 3)
    with tb.device("cpu"), tb.profile() as profile:
        losses = [tb.tanh(layer(np.full((1 + i % 5, 3), i))).sum() for i in range(50)]
        first = losses[0].item()
        launches = profile.launches
    with tb.profile() as rest:
        values = [loss.item() for loss in losses]
    assert (values[0], rest.launches, launches < 40) == (first, 0, True)


def test_reading_the_loss_first_does_not_run_it_twice():
    counts = []
    for read_first in (False, True):
        with tb.profile() as profile:
            tb.eval(outcome(on_tree(cell), [((1, 2), (3, (4, 5)))] * 6, read_first))
        counts.append(profile.launches)
    assert counts[1] <= counts[0] + 2


def test_a_bad_index_fails_only_its_own_example(device):
    table = tb.arange(5.0)
    results = [table[tb.tensor([9 if i == 4 else 1] * (1 + i % 3)) + 1].sum() for i in range(12)]
    assert results[0].item() == 2
    with pytest.raises(IndexError, match=r"index 10 is out of range.*test_autobatch.py"):
        results[4].item()
    rows = [tb.ones((n, 2))[tb.tensor(2) + 1] * 2 for n in [4, 5, 6, 3, 7, 8, 9, 10]]
    with pytest.raises(IndexError, match="index 3 is out of range for an axis of size 3"):
        tb.stack(rows).numpy()


def test_the_tape_is_released_or_retained_as_asked():
    weight = nn.Parameter([1.0, 2.0])
    parts = [tb.tanh(weight * tb.tensor([i, 1.0])).sum() for i in range(10)]
    loss = tb.stack(parts).sum()
    loss.backward(retain_graph=True)
    once = weight.grad.numpy()
    loss.backward()
    np.testing.assert_allclose(weight.grad.numpy(), 2 * once, 1e-6)
    for used in (loss, parts[2] * 2):
        with pytest.raises(tb.GradientError, match="released"):
            used.backward()


def test_functional_and_second_gradients_go_through_batches():
    xs = [tb.tensor(_rng.normal(size=(n, 3))) for n in (2, 5, 3, 4, 1, 6)]

    def loss(a, b, xs):
        return tb.stack([tb.tanh(x @ a).sum(0) @ b @ x[0] for x in xs]).sum()

    def results():
        w = nn.Parameter(INITIAL["w"][:3, :3])
        by_a, by_b, by_xs = tb.grad(loss, (0, 1, 2))(w, w, xs)
        with tb.no_grad():
            plain = tb.grad(loss, (0, 1, 2))(w, w, xs)
        (by_a * by_b).sum().backward()
        return [x.numpy() for x in (by_a, by_b, *by_xs, *plain[:2], *plain[2], w.grad)]

    found = results()
    with tb.eager():
        for a, b in zip(found, results(), strict=True):
            np.testing.assert_allclose(a, b, 2e-4, 2e-5)


def test_hidden_batches_and_16_bit_floats_are_batched_too(device):
    def example(p, n):
        x = tb.batched(np.full((3, n, WIDTH), 0.25 * n))
        return (x.astype(tb.bfloat16) * p["b"].astype(tb.bfloat16)).astype(tb.float32).sum(0).batch_mean()

    with tb.eager():
        expected = [x.numpy() for x in outcome(example, [1, 2, 4, 2, 3, 8])]
    for found, truth in zip(outcome(example, [1, 2, 4, 2, 3, 8]), expected):
        np.testing.assert_allclose(found.numpy(), truth, 2e-2, 2e-2)


def test_new_trees_and_lengths_compile_nothing():
    rng = np.random.default_rng(1)

    def tree(leaves):
        left = int(rng.integers(1, leaves)) if leaves > 1 else 0
        return (tree(left), tree(leaves - left)) if left else int(rng.integers(11))

    join = tb.compile(cell)

    def step():
        count = int(rng.integers(10, 40))
        tb.eval(outcome(on_tree(join), [tree(int(n)) for n in rng.integers(2, 12, count)]))
        tb.eval(outcome(recurrent, [[1] * int(n) for n in rng.integers(1, 30, count)]))

    with tb.device("cpu"):
        for _ in range(12):
            step()
        with tb.profile() as profile:
            for _ in range(25):
                step()
    assert profile.compilations == 0


def test_the_profile_names_what_did_not_batch():
    (first, *_) = assert_invisible(unpackable, sentences(range(2, 12))).unbatched
    assert first.origin.endswith(f"test_autobatch.py:{unpackable.__code__.co_firstlineno + 2}")
    assert "lengths differ" in first.reason


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_slice_may_leave_a_single_row(is_compiled):
    def example(p, ids):
        x = F.embedding(ids, p["table"])
        return tb.concat([x[:1], x[1:] * x[:-1]])

    assert_invisible(tb.compile(example) if is_compiled else example, list(map(np.array, sentences([2, 3, 5, 2] * 2))))


@pytest.mark.parametrize("read_first", [False, True])
@pytest.mark.parametrize("cell", [lambda x, y: (x * 2, y * 3), lambda x, y: (tb.where(y > 0, x, x * 2),)])
def test_work_that_no_gradient_reaches_is_left_out(device, cell, read_first):
    used, unused, cell = nn.Parameter([1.0, 2.0]), nn.Parameter([1.0, 2.0]), tb.compile(cell)
    scales = [tb.tensor(-1.0 - i) for i in range(10)]
    loss = tb.stack([cell(used * x, tb.sqrt(used * x * unused))[0].sum() for x in scales]).sum()
    if read_first:
        loss.item()
    loss.backward()
    assert (used.grad.tolist(), unused.grad) == ([-110, -110], None)


@pytest.mark.parametrize("read_first", [False, True])
@pytest.mark.parametrize("whole", [False, True])
def test_second_gradients_go_through_what_a_compiled_call_saved(whole, read_first):
    def results():
        w = nn.Parameter(INITIAL["w"])
        score = tb.compile(lambda x, w: tb.sin(tb.tanh(x @ w) @ w).sum())
        xs = [tb.tensor(x) for x in INITIAL["places"][:12]]
        if whole:
            slopes = tb.grad(lambda xs: tb.stack([score(x, w) for x in xs]).sum())(xs)
        else:
            slopes = [tb.grad(score)(x, w) for x in xs]
        penalty = tb.stack([(x * x).sum() for x in slopes]).sum()
        if read_first:
            penalty.item()
        penalty.backward()
        return w.grad.numpy()

    with tb.device("reference"), tb.eager():
        expected = results()
    np.testing.assert_allclose(results(), expected, 2e-4, 2e-4)


@pytest.mark.parametrize("read_first", [False, True])
def test_pythons_sum_is_one_sum(read_first):
    def run(total):
        weight = nn.Parameter([0.5, -0.25])
        with tb.profile() as profile:
            loss = total([tb.tanh(weight * tb.tensor([i * 0.01, 1.0])).sum() for i in range(200)]) * 2
            if read_first:
                loss.item()
            loss.backward()
            return [loss.item(), *weight.grad.tolist()], profile

    (found, chained), (expected, stacked) = run(sum), run(lambda losses: tb.stack(losses).sum())
    np.testing.assert_allclose(found, expected, 1e-5)
    assert chained.launches <= stacked.launches + 15


def test_partial_sums_that_are_used_stay_right():
    x, partial, total = nn.Parameter(1.0), {}, tb.tensor(0.0)
    for i in range(60):
        with tb.no_grad() if i == 12 else tb.enable_grad():
            total = total + x * i
        if i % 25 == 24:
            partial[i] = total
    (total + partial[24]).backward()
    assert (total.item(), partial[24].item(), partial[49].item()) == (1770, 300, 1225)
    assert x.grad.item() == sum(range(13, 60)) + sum(range(13, 25))


def test_a_remembered_schedule_serves_other_values_and_other_weights(device):
    def round_(w, scales, xs):
        with tb.no_grad():
            ys = [tb.tanh(tb.tensor(x) @ (w * scale)) for x, scale in zip(xs, scales)]
            return tb.stack(ys).numpy()

    rng = np.random.default_rng(1)
    for make in (tb.tensor, tb.tensor, nn.Parameter, nn.Parameter, nn.Parameter, tb.tensor):
        for scales in ([2.0] * 12, [2.0, 3.0] * 6):
            w, xs = rng.normal(size=(WIDTH, WIDTH)), rng.normal(size=(12, WIDTH))
            expected = np.tanh(xs @ w * np.array(scales)[:, None])
            np.testing.assert_allclose(round_(make(w), scales, xs), expected, atol=1e-4)
