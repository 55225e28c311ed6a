import numpy as np
import pytest
from support.arrays import close, normal

import tabane as tb
from tabane import nn
from tabane.nn import functional as F


@pytest.mark.parametrize("lead", [(), (2,), (2, 3), (0,)])
def test_linear(check, lead):
    check(F.linear, lambda x, w, b: x @ w.T + b, normal(*lead, 4), normal(5, 4), normal(5))


def test_linear_starts_uniform_in_its_bound():
    layer = nn.Linear(100, 200)
    assert (layer.weight.shape, layer.bias.shape) == ((200, 100), (200,))
    assert 0.099 < abs(layer.weight.numpy()).max() <= 0.1
    assert 0.09 < abs(layer.bias.numpy()).max() <= 0.1
    assert list(nn.Linear(2, 3, bias=False).state_dict()) == ["weight"]


@pytest.mark.parametrize("shape", [(4,), (3, 4)])
def test_layer_norm(check, shape):
    def formula(x, w, b):
        axes = tuple(range(-len(shape), 0))
        return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 0.01) * w + b

    arrays = normal(2, 3, 4), normal(*shape), normal(*shape, seed=1)
    check(lambda x, w, b: F.layer_norm(x, shape, w, b, 0.01), formula, *arrays)


def test_layer_norm_survives_large_means_and_squares():
    close(nn.LayerNorm(2)(np.array([1e6 - 1, 1e6 + 1])), [-1, 1])
    y = nn.LayerNorm(2, dtype=tb.float16)(tb.tensor([-1000, 1000], tb.float16))
    assert (y.dtype, y.tolist()) == (tb.float16, [-1, 1])
    assert nn.LayerNorm(3, elementwise_affine=False)(tb.ones(3)).tolist() == [0, 0, 0]


def test_embedding_accumulates_repeated_rows(device):
    layer = nn.Embedding(3, 2)
    rows = layer([2, 0, 2, 2])
    rows.sum().backward()
    close(rows, layer.weight.numpy()[[2, 0, 2, 2]])
    assert layer.weight.grad.tolist() == [[1, 1], [0, 0], [3, 3]]
    close(layer(1), layer.weight.numpy()[1])
    assert layer([]).shape == (0, 2)


def test_the_padding_row_starts_at_zero_and_gets_no_gradient():
    layer = nn.Embedding(3, 2, padding_idx=-1)
    assert layer(2).tolist() == [0, 0]
    layer = nn.Embedding.from_pretrained(np.ones((3, 2)), freeze=False, padding_idx=-1)
    total = layer(np.array([[2, 0], [0, 2]], np.uint16)).sum()
    total.backward()
    assert (total.item(), layer.weight.grad.tolist()) == (8, [[2, 2], [0, 0], [0, 0]])
    assert not nn.Embedding.from_pretrained(np.ones((3, 2))).weight.requires_grad


@pytest.mark.parametrize("ids", [3, -1, [0, -1], np.array([3])])
def test_ids_out_of_range_raise_at_once(ids):
    layer = nn.Embedding(3, 2)
    layer(0)
    with pytest.raises(IndexError):
        layer(ids)


def test_dropout_drops_scales_and_passes_the_same_mask_back():
    x = tb.tensor(np.ones(10_000), requires_grad=True)
    y = nn.Dropout(0.75)(x)
    y.sum().backward()
    assert set(y.tolist()) == {0, 4}
    assert y.numpy().mean() == pytest.approx(1, abs=0.06)
    assert x.grad.tolist() == y.tolist()


def test_dropout_at_its_extremes():
    x = tb.tensor([1.0, np.inf], requires_grad=True)
    y = F.dropout(x, 1.0)
    y.sum().backward()
    assert y.tolist() == x.grad.tolist() == [0, 0]
    with tb.profile() as profile:
        assert nn.Dropout(0.0)(x).tolist() == nn.Dropout().eval()(x).tolist() == [1, np.inf]
    assert profile.calls == 0


def test_dropout_draws_for_each_example_and_call_and_follows_the_mode():
    assert len(np.unique(F.dropout(tb.batched(np.ones((4, 64)))).numpy(), axis=0)) == 4
    layer, x = nn.Dropout(), tb.ones(64)
    compiled = tb.compile(lambda x: layer(x))

    def masks():
        tb.seed(1)
        return [tuple(compiled(x).tolist()) for _ in range(5)]

    assert len(set(masks())) == 5
    assert masks() == masks()
    layer.eval()
    assert set(masks()) == {(1,) * 64}


def test_a_hidden_batch_equals_a_visible_one(device):
    model = nn.Sequential(nn.Embedding(7, 4, 0), nn.LayerNorm(4), nn.Flatten(-2), nn.Linear(12, 5), nn.Identity(3))
    ids, labels = np.array([[0, 1, 2], [6, 6, 3]]), np.array([4, 1])
    F.cross_entropy(model(ids), labels).backward()
    expected = [p.grad for p in model.parameters()]
    model.zero_grad()
    F.cross_entropy(model(tb.batched(ids)), tb.batched(labels)).batch_mean().backward()
    for p, gradient in zip(model.parameters(), expected):
        close(p.grad, gradient.numpy(), 1e-3)


@pytest.mark.parametrize(
    "layer",
    [nn.Linear(4, 2), nn.LayerNorm(4), nn.Dropout(), nn.GELU(), nn.Softmax(), nn.Flatten(), nn.ReLU()],
    ids=repr,
)
def test_a_layer_records_one_call(layer):
    x = tb.ones((3, 4))
    layer(x)
    with tb.profile() as profile:
        layer(x)
    assert profile.calls == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nn.Linear(5, 2)(x), tb.ShapeError, r"linear needs .* got \(3, 4\) and \(2, 5\)"),
        (lambda x: F.linear(x, x, tb.ones((3, 1))), tb.ShapeError, r"bias of shape \(3,\)"),
        (lambda x: nn.LayerNorm(3)(x), tb.ShapeError, r"normalized_shape \(3,\), got \(3, 4\)"),
        (lambda x: F.layer_norm(x, 4, tb.ones(1)), tb.ShapeError, r"weight of shape \(4,\)"),
        (lambda x: nn.Embedding(3, 2)(x), tb.DTypeError, "integer ids"),
        (lambda x: nn.Embedding(3, 2, padding_idx=3), IndexError, "padding_idx"),
        (lambda x: F.embedding(0, x[0]), tb.ShapeError, r"\(rows, width\)"),
        (lambda x: nn.Dropout(1.5), ValueError, "from 0 to 1, got 1.5"),
        (lambda x: F.dropout(x, -0.1, training=False), ValueError, "from 0 to 1"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(tb.ones((3, 4)))
