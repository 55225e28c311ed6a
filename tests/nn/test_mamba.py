import numpy as np
import pytest
from support.arrays import close, normal

import tabane as tb
from tabane import nn

JAMBA = {"inner_norm_eps": 0.01, "bias": True, "conv_bias": False, "conv_width": 3, "step_rank": 2}


def silu(x):
    return x / (1 + np.exp(-x))


def by_loop(tokens, w):
    """One sequence, a position at a time."""

    def linear(name, x):
        return w[f"{name}.weight"] @ x + w.get(f"{name}.bias", 0)

    def norm(name, x):
        return x / np.sqrt(np.mean(x * x) + 0.01) * w[key] if (key := f"{name}_layernorm.weight") in w else x

    taps, state, outputs = w["conv1d.weight"][:, 0], np.zeros(w["A_log"].shape), []
    recent, size = np.zeros(taps.shape), state.shape[1]
    for token in tokens:
        x, gate = np.split(linear("in_proj", token), 2)
        recent = np.column_stack([recent[:, 1:], x])
        x = silu((recent * taps).sum(1) + w.get("conv1d.bias", 0))
        step, b, c = map(norm, ("dt", "b", "c"), np.split(linear("x_proj", x), [-2 * size, -size]))
        delta = np.log1p(np.exp(linear("dt_proj", step)))
        state = np.exp(-delta[:, None] * np.exp(w["A_log"])) * state + np.outer(delta * x, b)
        outputs.append(linear("out_proj", (state @ c + w["D"] * x) * silu(gate)))
    return np.stack(outputs)


def randomized(layer):
    for p in layer.parameters():
        nn.init.normal_(p, std=0.5)
    return layer, {key: x.numpy().astype(float) for key, x in layer.state_dict().items()}


@pytest.mark.parametrize("settings", [{}, JAMBA], ids=["mamba", "jamba"])
def test_value_and_gradients(check_layer, device, settings):
    check_layer(
        nn.Mamba(2, state_size=3, **settings),
        lambda layer, x: layer(x),
        lambda x, weights: np.stack([by_loop(each, weights) for each in x]),
        normal(2, 5, 2),
    )


@pytest.mark.parametrize("settings", [{}, JAMBA, {"conv_width": 1}], ids=["mamba", "jamba", "one tap"])
def test_extending_in_pieces_equals_one_forward(settings):
    (layer, _), x = randomized(nn.Mamba(4, state_size=3, **settings)), nn.Parameter(normal(2, 9, 4))

    def in_pieces(x):
        state, outputs = layer.initial_state(2), []
        for piece in tb.split(x, [1, 2, 7], 1):
            y, state = layer.extend(piece, state)
            outputs.append(y)
        return tb.concat(outputs, 1)

    close(in_pieces(x), layer(x))
    close(*(tb.grad(lambda x, f=f: tb.sin(f(x)).sum())(x) for f in (in_pieces, layer)))


def test_every_kind_of_batch():
    (layer, weights), x = randomized(nn.Mamba(4, state_size=3)), normal(3, 6, 4)
    expected = np.stack([by_loop(each, weights) for each in x])
    close(layer(tb.batched(x)), expected)
    close(layer(x[:, None]), expected[:, None])
    found = [layer(x[i % 3, : 1 + i]) for i in range(6)]
    tb.eval(found)
    for i, y in enumerate(found):
        close(y, expected[i % 3, : 1 + i])


def test_keys_and_initial_values():
    layer = nn.Mamba(100, state_size=4, inner_norm_eps=1e-6)
    assert {key: x.shape for key, x in layer.state_dict().items()} == {
        "A_log": (200, 4),
        "D": (200,),
        "in_proj.weight": (400, 100),
        "conv1d.weight": (200, 1, 4),
        "conv1d.bias": (200,),
        "x_proj.weight": (15, 200),
        "dt_proj.weight": (200, 7),
        "dt_proj.bias": (200,),
        "out_proj.weight": (100, 200),
        "dt_layernorm.weight": (7,),
        "b_layernorm.weight": (4,),
        "c_layernorm.weight": (4,),
    }
    close(tb.exp(layer.A_log), np.tile([1, 2, 3, 4], (200, 1)))
    close(layer.D, np.ones(200))
    decades = np.log10(np.log1p(np.exp(layer.dt_proj.bias.numpy().astype(float))))
    np.testing.assert_allclose(np.quantile(decades, [0, 0.25, 0.5, 0.75, 1]), [-3, -2.5, -2, -1.5, -1], atol=0.15)
    assert 0.49 < abs(layer.conv1d.weight.numpy()).max() <= 0.5


def test_a_sixteen_bit_layer_keeps_its_state_in_float32():
    layer = nn.Mamba(4, dtype=tb.bfloat16)
    assert layer.A_log.dtype == layer.D.dtype == tb.float32
    x, first = tb.tensor(normal(5, 4), tb.bfloat16), layer.initial_state()
    y, state = layer.extend(x, first)
    assert [each.dtype for each in (y, *state, *first)] == [tb.bfloat16, *[tb.bfloat16, tb.float32] * 2]
    close(
        y, by_loop(x.numpy().astype(float), {k: w.numpy().astype(float) for k, w in layer.state_dict().items()}), 0.01
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda layer: nn.Mamba(4, conv_width=0), ValueError, "conv_width"),
        (lambda layer: nn.Mamba(4, expand=1.5), ValueError, "expand"),
        (lambda layer: layer(normal(4)), tb.ShapeError, r"\(\.\.\., length, 4\)"),
        (lambda layer: layer(normal(3, 5)), tb.ShapeError, r"got \(3, 5\)"),
        (lambda layer: layer(normal(0, 4)), tb.ShapeError, "not empty"),
        (lambda layer: layer.extend(normal(2, 3, 4), layer.initial_state(3)), tb.ShapeError, "initial_state"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(nn.Mamba(4))
