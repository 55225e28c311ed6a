import numpy as np
import pytest
from support.arrays import close, normal

import tabane as tb
from tabane import nn
from tabane.nn.functional import scaled_dot_product_attention as attend

CAUSAL = np.tri(3, 5, dtype=bool)
ALLOWED = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [1, 1, 0, 1, 1]], bool)


def weights_of(q, k, allowed=True, added=0.0, scale=None):
    weights = np.exp(q @ k.mT * (scale or q.shape[-1] ** -0.5) + added) * allowed
    return weights / weights.sum(-1, keepdims=True).clip(1e-300)


def operands(heads=2):
    return normal(heads, 3, 4), normal(2, 5, 4), normal(2, 5, 3)


@pytest.mark.parametrize(
    ("settings", "meaning"),
    [
        ({}, {}),
        ({"is_causal": True, "scale": 0.3}, {"allowed": CAUSAL, "scale": 0.3}),
        ({"attn_mask": ALLOWED, "scale": 0.3}, {"allowed": ALLOWED, "scale": 0.3}),
        ({"attn_mask": np.where(ALLOWED, 0, -np.inf)}, {"allowed": ALLOWED}),
        ({"attn_mask": ALLOWED[0], "is_causal": True}, {"allowed": ALLOWED[0] & CAUSAL}),
    ],
)
def test_value_and_gradients(check, settings, meaning):
    check(lambda q, k, v: attend(q, k, v, **settings), lambda q, k, v: weights_of(q, k, **meaning) @ v, *operands())


def test_an_added_mask_gets_a_gradient(check):
    check(attend, lambda q, k, v, mask: weights_of(q, k, added=mask) @ v, *operands(), normal(3, 5))


def test_grouped_queries(check):
    check(
        lambda q, k, v: attend(q, k, v, is_causal=True, enable_gqa=True),
        lambda q, k, v: weights_of(q, k.repeat(2, 0), CAUSAL) @ v.repeat(2, 0),
        *operands(heads=4),
    )


def test_a_query_that_sees_no_key_gives_zeros(device):
    q, k, v = (tb.tensor(x, requires_grad=True) for x in operands())
    y = attend(q, k, v, ALLOWED)
    y.sum().backward()
    assert not y.numpy()[:, 1].any()
    assert not q.grad.numpy()[:, 1].any()
    assert all(np.isfinite(x.grad.numpy()).all() for x in (q, k, v))


def test_dropout_falls_on_the_weights():
    y = attend(tb.zeros((50, 2)), tb.zeros((4, 2)), np.eye(4), dropout_p=0.5)
    assert set(y.numpy().ravel()) == {0, 0.5}


@pytest.mark.parametrize("mask", [None, ALLOWED])
def test_sixteen_bit_scores_do_not_overflow(mask):
    q, k, v = tb.full((3, 4), 300.0, tb.float16), tb.full((5, 4), 300.0, tb.float16), tb.ones((5, 1), tb.float16)
    y = attend(q, k, v, mask)
    assert (y.dtype, y[0].item()) == (tb.float16, 1)


def multihead(layer, query, key, value, allowed=True):
    """Batch first."""
    state = {name: x.numpy() for name, x in layer.state_dict().items()}
    packed = state.get("in_proj_weight")
    matrices = [state[f"{x}_proj_weight"] for x in "qkv"] if packed is None else np.split(packed, 3)
    q, k, v = (
        np.stack(np.split(x @ w.T + b, layer.num_heads, -1), 1)
        for x, w, b in zip((query, key, value), matrices, np.split(state["in_proj_bias"], 3))
    )
    weights = weights_of(q, k, allowed)
    joined = np.concatenate(list((weights @ v).swapaxes(0, 1)), -1)
    return joined @ state["out_proj.weight"].T + state["out_proj.bias"], weights


def randomized(layer):
    for p in layer.parameters():
        nn.init.normal_(p, std=0.4)
    return layer


@pytest.mark.parametrize("need_weights", [True, False])
def test_self_attention_in_every_layout(need_weights):
    layer, x = randomized(nn.MultiheadAttention(6, 2, dropout=0.5)).eval(), normal(2, 3, 6)
    expected, weights = multihead(layer, x, x, x, np.tri(3))

    def run(x):
        return layer(x, x, x, need_weights=need_weights, is_causal=True)

    found, averaged = run(x.swapaxes(0, 1))
    close(found, expected.swapaxes(0, 1))
    if need_weights:
        close(averaged, weights.mean(1))
    else:
        assert averaged is None
    close(run(x[0])[0], expected[0])
    close(run(tb.batched(x))[0], expected)
    layer.train()
    assert not np.allclose(run(x[0])[0].numpy(), expected[0], atol=1e-3)


@pytest.mark.parametrize(("kdim", "vdim"), [(6, 6), (2, 4)])
def test_cross_attention_with_both_masks(kdim, vdim):
    layer = randomized(nn.MultiheadAttention(6, 3, kdim=kdim, vdim=vdim, batch_first=True))
    inputs = normal(2, 3, 6), normal(2, 5, kdim), normal(2, 5, vdim, seed=1)
    padding, hidden = ~ALLOWED[::2], normal(6, 3, 5) > 0.5
    expected, weights = multihead(layer, *inputs, ~padding[:, None, None] & ~hidden.reshape(2, 3, 3, 5))
    found = layer(*inputs, padding, attn_mask=hidden, average_attn_weights=False)
    close(found[0], expected)
    close(found[1], weights)
    close(layer(*inputs, padding, False, hidden)[0], expected)


def test_multihead_attention_records_one_call():
    layer, x = nn.MultiheadAttention(4, 2), tb.ones((3, 4))
    assert list(layer.state_dict()) == ["in_proj_weight", "in_proj_bias", "out_proj.weight", "out_proj.bias"]
    layer(x, x, x)
    with tb.profile() as profile:
        layer(x, x, x)
    assert profile.calls == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda q, k, v: attend(q, v, v, ALLOWED), tb.ShapeError, r"got \(2, 3, 4\), \(2, 5, 3\)"),
        (lambda q, k, v: attend(q, k, v, ALLOWED.T), tb.ShapeError, r"mask that broadcasts to \(2, 3, 5\)"),
        (lambda q, k, v: attend(q, k, v, ALLOWED * 1), tb.DTypeError, "mask != 0"),
        (lambda q, k, v: attend(q, k, v, dropout_p=2.0), ValueError, "dropout_p"),
        (lambda q, k, v: attend(normal(3, 3, 4), k, v, enable_gqa=True), tb.ShapeError, "enable_gqa"),
        (lambda q, k, v: nn.MultiheadAttention(5, 2), ValueError, "divide embed_dim"),
        (lambda q, k, v: nn.MultiheadAttention(4, 2)(q, k, k), tb.ShapeError, "batch_first=False"),
        (lambda q, k, v: nn.MultiheadAttention(4, 2)(q, q, q, ALLOWED), tb.ShapeError, r"mask of shape \(3, 2\)"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(*operands())
