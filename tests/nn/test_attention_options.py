"""The options of scaled_dot_product_attention, alone and together, against a loop over the queries."""

import itertools

import numpy as np
import pytest
from support.arrays import close, normal
from support.programs import finite_differences

import tabane as tb
from tabane.nn.functional import scaled_dot_product_attention as attend

LENGTHS, OFFSETS = np.array([5, 2]), np.array([1, 3])


def by_loop(q, k, v, attn_mask=0.0, is_causal=False, window=None, key_lengths=99, query_offset=0, kept=1.0):
    """For (batch, heads, length, width)."""
    (batch, heads, queries, width), keys = q.shape, np.arange(k.shape[2])
    added = np.where(attn_mask, 0, -np.inf) if np.asarray(attn_mask).dtype == bool else attn_mask
    added, kept = (np.broadcast_to(x, (batch, heads, queries, len(keys))) for x in (added, kept))
    lengths, offsets = (np.broadcast_to(np.transpose(x), (heads, batch)).T for x in (key_lengths, query_offset))
    y = np.zeros((batch, heads, queries, v.shape[-1]))
    for b, h, i in np.ndindex(batch, heads, queries):
        own, position = h // (heads // k.shape[1]), offsets[b, h] + i
        seen = (keys < lengths[b, h]) & (abs(keys - position) < (window or 99)) & ((keys <= position) | (not is_causal))
        weights = np.exp(k[b, own] @ q[b, h, i] / width**0.5 + added[b, h, i]) * seen
        if weights.any():
            y[b, h, i] = (weights / weights.sum() * kept[b, h, i]) @ v[b, own]
    return y


def operands(queries=3, groups=2, heads=4, keys=6):
    return normal(2, heads, queries, 2), normal(2, groups, keys, 2), normal(2, groups, keys, 3)


def subsets(options):
    return [dict(some) for size in range(len(options) + 1) for some in itertools.combinations(options.items(), size)]


LIMITS = {"is_causal": True, "window": 2, "key_lengths": LENGTHS, "query_offset": OFFSETS}


@pytest.mark.parametrize(("queries", "groups"), [(3, 4), (3, 2), (1, 2), (1, 1), (1, 4), (8, 2)])
def test_every_combination(device, queries, groups):
    q, k, v = operands(queries, groups)
    for mask in ({}, {"attn_mask": normal(2, 4, queries, 6) > -0.5}, {"attn_mask": normal(4, 1, 6)}):
        for limits in subsets(LIMITS):
            close(attend(q, k, v, enable_gqa=groups < 4, **mask, **limits), by_loop(q, k, v, **mask, **limits))


@pytest.mark.parametrize("queries", [1, 2])
@pytest.mark.parametrize("lead", [(), (1,), (4,), (2, 1), (1, 4), (2, 4)])
def test_grouped_queries_take_masks_of_every_rank(queries, lead):
    q, k, v = operands(queries)
    for mask in (normal(*lead, queries, 6), normal(*lead, 1, 6) > 0, normal(6) > 0):
        close(attend(q, k, v, mask, enable_gqa=True), by_loop(q, k, v, mask))


@pytest.mark.parametrize("queries", [1, 2])
@pytest.mark.parametrize(
    "given", [3, 0, -2, 50, [4, 1], np.array([2]), np.array([0, 4], np.uint8), np.arange(8).reshape(2, 4)], ids=str
)
def test_lengths_and_offsets_in_every_form(queries, given):
    q, k, v = operands(queries)
    for limits in ({"key_lengths": given}, {"query_offset": given, "is_causal": True, "window": 3}):
        close(attend(q, k, v, enable_gqa=True, **limits), by_loop(q, k, v, **limits))


def test_lengths_follow_the_leading_axes_that_there_are():
    q, k, v = operands(groups=1, heads=1)
    expected = by_loop(q, k, v, key_lengths=LENGTHS)
    close(attend(q[:, 0], k[:, 0], v[:, 0], key_lengths=LENGTHS), expected[:, 0])
    close(attend(q[1, 0], k, v, key_lengths=LENGTHS)[1], expected[1])
    close(attend(*map(tb.batched, (q, k, v)), key_lengths=tb.batched(LENGTHS)), expected)


@pytest.mark.parametrize("queries", [3, 1])
@pytest.mark.parametrize("limits", [{"window": 2}, {"key_lengths": LENGTHS}, LIMITS], ids=" ".join)
def test_gradients_with_a_learned_bias(check, device, queries, limits):
    check(
        lambda *arrays: attend(*arrays, enable_gqa=True, **limits),
        lambda *arrays: by_loop(*arrays, **limits),
        *operands(queries),
        normal(4, queries, 6),
    )


def test_long_sequences_cross_the_kernel_s_tiles(device):
    q, k, v = operands(150, 1, 2, 210)
    limits = {"is_causal": True, "window": 70, "key_lengths": np.array([210, 97]), "query_offset": np.array([60, 31])}
    close(attend(q, k, v, enable_gqa=True, **limits), by_loop(q, k, v, **limits))


@pytest.mark.parametrize(
    "hiding",
    [
        {"key_lengths": [6, 0]},
        {"is_causal": True, "query_offset": [0, -3]},
        {"window": 2, "query_offset": [0, 7]},
        {"attn_mask": np.array([0, -np.inf]).reshape(2, 1, 1, 1)},
    ],
    ids=" ".join,
)
def test_a_sequence_that_sees_nothing_gives_zeros(device, hiding):
    inputs = [tb.tensor(x, requires_grad=True) for x in operands()]
    y = attend(*inputs, enable_gqa=True, **hiding)
    y.backward(normal(*y.shape))
    for x in (y, *(x.grad for x in inputs)):
        assert not x.numpy()[1].any()
        assert np.isfinite(x.numpy()).all() and x.numpy()[0].any()


@pytest.mark.parametrize(("queries", "keys"), [(0, 6), (3, 0), (1, 0)])
def test_empty_sequences(queries, keys):
    close(attend(*operands(queries, keys=keys), is_causal=True, enable_gqa=True), np.zeros((2, 4, queries, 3)))


@pytest.mark.parametrize("queries", [3, 1])
def test_dropout_s_gradient_uses_the_same_mask(check, device, queries):
    def dropped(*arrays, **limits):
        tb.seed(3)
        return attend(*arrays, dropout_p=0.4, enable_gqa=True, **limits)

    q, k, v = operands(queries)
    kept = (dropped(q, k, np.broadcast_to(np.eye(6), (2, 2, 6, 6))).numpy() != 0) / 0.6
    assert 0 < np.count_nonzero(kept) < kept.size
    check(
        lambda *arrays: dropped(*arrays, window=3),
        lambda *arrays: by_loop(*arrays, window=3, kept=kept),
        *(q, k, v, normal(queries, 6)),
    )


def test_dropout_differs_by_example_head_and_call(device):
    q, eye = np.zeros((2, 8, 1)), np.eye(8)

    def mask(q):
        return attend(q, np.zeros((8, 1)), eye, dropout_p=0.25)

    looped = tb.stack([mask(tb.tensor(q)) for _ in range(4)])
    masks = np.concatenate([looped, mask(tb.batched([q] * 4)), tb.vmap(mask)(np.stack([q] * 4))]).reshape(24, 64)
    assert len(np.unique(masks, axis=0)) == 24
    assert np.mean(masks == 0) == pytest.approx(0.25, abs=0.04)
    assert not attend(q, q, q + 1, dropout_p=1.0).numpy().any()


def one_sentence(x, w, **options):
    """Self-attention of x (length, 16) by four heads of queries and two of keys."""
    q, k, v = (part.reshape(len(x), -1, 2).swapaxes(0, 1) for part in tb.split(x * w, [8, 12], -1))
    return attend(q, k, v, enable_gqa=True, **options)


@pytest.mark.parametrize(
    "options", [{"is_causal": True, "window": 3}, {"key_lengths": 4, "query_offset": 1, "window": 2}]
)
def test_sentences_of_different_lengths(device, options):
    sentences, w = [normal(length, 16) for length in (3, 5, 7, 1, 9, 5, 11)], normal(16)

    def expected(x, w):
        q, k, v = (part.reshape(1, len(x), -1, 2).swapaxes(1, 2) for part in np.split(x * w, [8, 12], -1))
        return by_loop(q, k, v, **options)[0]

    weight = tb.tensor(w, requires_grad=True)
    found = [one_sentence(tb.tensor(x), weight, **options) for x in sentences]
    sum(tb.sin(y).sum() for y in found).backward()
    for y, x in zip(found, sentences):
        close(y, expected(x, w))
    close(weight.grad, finite_differences(lambda w: sum(np.sin(expected(x, w)).sum() for x in sentences), w), 1e-4)


@pytest.mark.parametrize("options", [{"window": 3}, {"dropout_p": 0.3, "is_causal": True}])
def test_sentences_are_packed_and_that_changes_nothing(device, options):
    call = tb.compile(lambda x, w: tb.sin(one_sentence(x, w, **options)).sum())

    def run(lengths):
        tb.seed(1)
        w = tb.nn.Parameter(normal(16))
        with tb.profile() as profile:
            losses = tb.stack([call(normal(length, 16), w) for length in lengths])
            losses.sum().backward()
            return losses.numpy(), w.grad.numpy(), profile

    lengths = [3, 5, 7, 9, 11, 13, 15, 17]
    *packed, profile = run(lengths)
    with tb.autobatch(False):
        *alone, _ = run(lengths)
    assert profile.unbatched == []
    for found, expected in zip(packed, alone):
        close(found, expected, 1e-4)


def test_one_query_each_against_caches_of_different_lengths(device):
    cases = [operands(1, keys=keys) for keys in (2, 3, 4, 5, 6, 7, 9)]
    found = [
        attend(q, k, v, enable_gqa=True, is_causal=True, window=4, query_offset=k.shape[2] - 1) for q, k, v in cases
    ]
    tb.eval(found)
    for y, (q, k, v) in zip(found, cases):
        close(y, by_loop(q, k[:, :, -4:], v[:, :, -4:]))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"enable_gqa": False}, tb.ShapeError, "pass enable_gqa=True"),
        ({"value": normal(2, 4, 6, 3)}, tb.ShapeError, "as many heads"),
        ({"attn_mask": np.ones((2, 6), bool)}, tb.ShapeError, r"broadcasts to \(2, 4, 1, 6\), got \(2, 6\)"),
        ({"attn_mask": np.ones((2, 1, 6), bool)}, tb.ShapeError, r"broadcasts to \(2, 4, 1, 6\)"),
        ({"key_lengths": [1, 2, 3]}, tb.ShapeError, r"key_lengths .* \(2, 4\), got shape \(3,\)"),
        ({"query_offset": np.ones((2, 4, 1), int)}, tb.ShapeError, "query_offset"),
        ({"key_lengths": [1.0, 2.0]}, tb.DTypeError, "integer key_lengths"),
        ({"query_offset": 0.5}, tb.DTypeError, "integer query_offset"),
        ({"window": 0}, ValueError, "window"),
        ({"window": 1.5}, ValueError, "window"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        attend(**dict(zip(("query", "key", "value"), operands(1))) | {"enable_gqa": True} | options)
