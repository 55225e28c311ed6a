import numpy as np
import pytest
from support.arrays import close, normal

import tabane as tb
from tabane import nn
from tabane.ir.errors import DTypeError, ShapeError

LAYERS = [nn.RNN, nn.GRU, nn.LSTM]
CELLS = [nn.RNNCell, nn.GRUCell, nn.LSTMCell]


@pytest.fixture(autouse=True)
def on_reference():
    """Tests that take `device` run on cpu too."""
    with tb.device("reference"):
        yield


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def cell_formula(module, p, suffix, x, state):
    h = state[0]
    a = x @ p[f"weight_ih{suffix}"].T + p.get(f"bias_ih{suffix}", 0)
    b = h @ p[f"weight_hh{suffix}"].T + p.get(f"bias_hh{suffix}", 0)
    if isinstance(module, nn.RNN | nn.RNNCell):
        return [np.tanh(a + b) if module.nonlinearity == "tanh" else np.maximum(a + b, 0)]
    if isinstance(module, nn.GRU | nn.GRUCell):
        r, z, _ = np.split(sigmoid(a + b), 3, -1)
        n = np.tanh(np.split(a, 3, -1)[2] + r * np.split(b, 3, -1)[2])
        return [(1 - z) * n + z * h]
    i, f, g, o = np.split(a + b, 4, -1)
    c = sigmoid(f) * state[1] + sigmoid(i) * np.tanh(g)
    h = sigmoid(o) * np.tanh(c)
    return [h @ p[f"weight_hr{suffix}"].T if f"weight_hr{suffix}" in p else h, c]


def layer_formula(module, p, x, state):
    """The output and the final state's parts."""
    swap = x.ndim == 3 and module.batch_first
    x, finals = x.swapaxes(0, 1) if swap else x, []
    for layer in range(module.num_layers):
        outputs = []
        for way in ["", "_reverse"][: 1 + module.bidirectional]:
            now = [part[len(finals)] for part in state]
            outputs.append(np.zeros((len(x), *now[0].shape)))
            for t in range(len(x))[:: -1 if way else 1]:
                now = cell_formula(module, p, f"_l{layer}{way}", x[t], now)
                outputs[-1][t] = now[0]
            finals.append(now)
        x = np.concatenate(outputs, -1)
    return [x.swapaxes(0, 1) if swap else x, *map(np.stack, zip(*finals))]


def weights_of(module):
    return {name: x.numpy() for name, x in module.state_dict().items()}


def state_for(module, *batch):
    lead = batch if isinstance(module, tuple(CELLS)) else (module.num_layers * (1 + module.bidirectional), *batch)
    h = normal(*lead, module.proj_size or module.hidden_size, seed=1)
    return [h, normal(*lead, module.hidden_size, seed=2)] if isinstance(module, nn.LSTM | nn.LSTMCell) else [h]


def packed(state):
    return tuple(state) if len(state) == 2 else state[0]


def parts(state):
    return list(state) if isinstance(state, tuple) else [state]


def run(layer, x, state=None):
    output, final = layer(x) if state is None else layer(x, packed(state))
    return [output, *parts(final)]


def all_close(found, expected, tolerance=1e-5):
    for a, b in zip(found, expected, strict=True):
        close(a, b, tolerance)


def check_gradients(module, function, formula, arrays):
    """Compares values, and each input's and weight's gradient along a random direction, in float64."""
    names = list(weights_of(module))
    inputs = [tb.tensor(x, tb.float64, requires_grad=True) for x in arrays]
    point = [*arrays, *weights_of(module).values()]

    def expected(point):
        return formula(dict(zip(names, point[len(arrays) :])), *point[: len(arrays)])

    def total(results):
        return sum((y * normal(*y.shape, seed=i)).sum() for i, y in enumerate(results))

    found = function(*inputs)
    total(found).backward()
    all_close(found, expected(point), 1e-10)
    for i, x in enumerate([*inputs, *module.parameters()]):
        way = normal(*x.shape, seed=7)
        above, below = (total(expected([*point[:i], point[i] + h * way, *point[i + 1 :]])) for h in (1e-6, -1e-6))
        close(np.sum(x.grad.numpy() * way), (above - below) / 2e-6, 1e-6)


def check_layer(layer, shape):
    batch = () if len(shape) == 2 else (shape[0 if layer.batch_first else 1],)
    check_gradients(
        layer,
        lambda x, *state: run(layer, x, state),
        lambda p, x, *state: layer_formula(layer, p, x, state),
        [normal(*shape), *state_for(layer, *batch)],
    )


@pytest.mark.parametrize("cls", LAYERS)
def test_one_sequence(cls, device):
    check_layer(cls(3, 4, dtype=tb.float64), (5, 3))


@pytest.mark.parametrize("cls", LAYERS)
@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        ({"num_layers": 2, "bidirectional": True}, (5, 3)),
        ({"num_layers": 3, "bias": False}, (1, 3)),
        ({"bidirectional": True, "batch_first": True}, (2, 5, 3)),
        ({"num_layers": 2, "batch_first": False}, (5, 2, 3)),
    ],
)
def test_layers_directions_and_batch_axes(cls, settings, shape):
    check_layer(cls(3, 4, **settings, dtype=tb.float64), shape)


def test_relu_and_projection():
    check_layer(nn.RNN(3, 4, 2, "relu", dtype=tb.float64), (5, 3))
    check_layer(nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2, dtype=tb.float64), (5, 3))


@pytest.mark.parametrize("cls", CELLS)
@pytest.mark.parametrize(("batch", "bias"), [((), True), ((2,), True), ((2,), False)])
def test_cells(cls, batch, bias):
    cell = cls(3, 4, bias, dtype=tb.float64)
    check_gradients(
        cell,
        lambda x, *state: parts(cell(x, packed(state))),
        lambda p, x, *state: cell_formula(cell, p, "", x, state),
        [normal(*batch, 3), *state_for(cell, *batch)],
    )


@pytest.mark.parametrize(("cls", "cell_cls"), list(zip(LAYERS, CELLS)))
def test_the_state_starts_at_zero(cls, cell_cls):
    layer, cell, x = cls(3, 4, 2), cell_cls(3, 4), normal(5, 3)
    all_close(run(layer, x), layer_formula(layer, weights_of(layer), x, [0 * s for s in state_for(layer)]))
    all_close(parts(cell(x)), cell_formula(cell, weights_of(cell), "", x, [0 * s for s in state_for(cell, 5)]))


def test_keys_shapes_and_first_values():
    layer = nn.LSTM(3, 25, 2, bidirectional=True, proj_size=7)
    assert [(name, x.shape) for name, x in layer.state_dict().items()] == [
        (name + suffix, shape)
        for suffix, inputs in [("_l0", 3), ("_l0_reverse", 3), ("_l1", 14), ("_l1_reverse", 14)]
        for name, shape in [
            ("weight_ih", (100, inputs)),
            ("weight_hh", (100, 7)),
            ("bias_ih", (100,)),
            ("bias_hh", (100,)),
            ("weight_hr", (7, 25)),
        ]
    ]
    assert all(0.18 < np.abs(x).max() <= 0.2 for x in weights_of(layer).values())
    assert list(nn.GRUCell(3, 4).state_dict()) == ["weight_ih", "weight_hh", "bias_ih", "bias_hh"]
    assert list(nn.RNN(3, 4, bias=False).state_dict()) == ["weight_ih_l0", "weight_hh_l0"]


@pytest.mark.parametrize("cls", LAYERS)
def test_an_empty_sequence_keeps_the_state(cls, device):
    layer = cls(3, 4, 2, bidirectional=True)
    state = [tb.tensor(x, requires_grad=True) for x in state_for(layer)]
    output, *final = run(layer, tb.zeros((0, 3)), state)
    (output.sum() + final[0].sum()).backward()
    all_close([output, *final, state[0].grad], [np.zeros((0, 8)), *state_for(layer), np.ones((4, 4))])


@pytest.mark.parametrize("cls", LAYERS)
def test_a_hidden_batch_with_a_shared_state(cls):
    layer, xs = cls(3, 4, 2, bidirectional=True), normal(6, 5, 3)
    expected = [layer_formula(layer, weights_of(layer), x, state_for(layer)) for x in xs]
    found = run(layer, tb.batched(xs), state_for(layer))
    assert found[0].shape == (5, 8) and found[0].batch_size == 6
    all_close(found, map(np.stack, zip(*expected)))


@pytest.mark.parametrize(("cls", "layers"), [(nn.GRU, 2), (nn.LSTM, 1)])
def test_sequences_of_different_lengths_run_together(cls, layers, device):
    layer, xs = cls(3, 4, layers, bidirectional=True), [normal(length, 3) for length in (5, 1, 0, 2, 8, 4, 3, 2)]

    def outcome():
        layer.zero_grad()
        results = [y for x in xs for y in run(layer, x)]
        tb.stack([tb.sin(y).sum() for y in results]).sum().backward()
        return [x.numpy() for x in (*results, *(p.grad for p in layer.parameters()))]

    found, zeros = outcome(), [0 * s for s in state_for(layer)]
    expected = [y for x in xs for y in layer_formula(layer, weights_of(layer), x, zeros)]
    all_close(found[: len(expected)], expected)
    layer.to("reference")
    with tb.device("reference"), tb.eager():
        all_close(found, outcome(), 1e-4)


def test_a_call_is_recorded_once():
    layer, cell, x = nn.LSTM(3, 4, 2, dropout=0.5, bidirectional=True), nn.GRUCell(3, 4), tb.ones((5, 3))
    for module in (layer, cell):
        module(x)
        with tb.profile() as profile:
            module(x)
        assert profile.calls == 1


def test_dropout_acts_between_layers_and_only_in_training():
    layer = nn.RNN(40, 40, 2, "relu", bias=False, dropout=0.25)
    layer.load_state_dict({name: np.eye(40) * ("ih" in name) for name in layer.state_dict()})
    x = tb.ones((50, 40))
    (output, final), (again, _) = layer(x), layer(x)
    close(np.unique(output.numpy()), [0, 4 / 3])
    assert 0.2 < np.mean(output.numpy() == 0) < 0.3 and len(np.unique(output.numpy(), axis=0)) == 50
    assert (output != again).any()
    all_close(final, [np.ones(40), output[-1]])
    close(layer.eval()(x)[0], x)
    with pytest.warns(UserWarning, match="num_layers=1"):
        nn.GRU(3, 4, dropout=0.5)


def test_loaded_and_replaced_weights_are_used():
    layer, x = nn.GRU(3, 4), normal(5, 3)
    layer(x)
    layer.load_state_dict(nn.GRU(3, 4).state_dict())
    layer.weight_hh_l0 = nn.Parameter(normal(12, 4))
    all_close(run(layer, x), layer_formula(layer, weights_of(layer), x, [np.zeros((1, 4))]))


def test_arrays_go_to_the_weights_device():
    layer = nn.LSTM(3, 4)
    with tb.device("cpu"):
        found = run(layer, normal(5, 3), state_for(layer))
    all_close(found, layer_formula(layer, weights_of(layer), normal(5, 3), state_for(layer)))


def test_a_16_bit_lstm_keeps_its_memory_in_float32():
    layer = nn.LSTM(1, 1, dtype=tb.bfloat16)
    layer.load_state_dict({name: np.full(x.shape, 20.0 * ("bias" in name)) for name, x in layer.state_dict().items()})
    results = run(layer, tb.ones((512, 1), tb.bfloat16))
    assert {x.dtype for x in results} == {tb.bfloat16}
    assert results[2].item() == 512  # adding ones in bfloat16 stops at 256


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: nn.LSTM(3, 4)(tb.ones((5, 2, 3))), ShapeError, r"LSTM needs batch_first=.*\(5, 2, 3\)"),
        (lambda: nn.GRU(3, 4)(tb.ones((5, 2))), ShapeError, r"\(length, 3\).*got \(5, 2\)"),
        (lambda: nn.GRU(3, 4)(tb.ones(3)), ShapeError, r"got \(3,\)"),
        (lambda: nn.GRU(3, 4)(tb.ones((5, 3)), tb.ones(4)), ShapeError, r"h of shape \(1, 4\).*got \(4,\)"),
        (lambda: nn.LSTM(3, 4)(tb.ones((5, 3)), tb.ones((2, 1, 4))), TypeError, r"pair \(h, c\)"),
        (lambda: nn.LSTMCell(3, 4)(tb.ones(3), (tb.ones(4), tb.ones(5))), ShapeError, r"c of shape \(4,\)"),
        (lambda: nn.RNNCell(3, 4)(tb.ones((1, 2, 3))), ShapeError, r"RNNCell needs an input \(\[N,\] 3\)"),
        (lambda: nn.RNN(3, 4)(np.ones((5, 3), int)), DTypeError, "int64.*nn.Embedding"),
        (lambda: nn.RNNCell(3, 4, nonlinearity="gelu"), ValueError, "'tanh' or 'relu', got 'gelu'"),
        (lambda: nn.GRU(3, 0), ValueError, "hidden_size to be 1 or more, got 0"),
        (lambda: nn.GRU(3, 4.0), TypeError, "integer for hidden_size"),
        (lambda: nn.GRU(3, 4, 0), ValueError, "num_layers"),
        (lambda: nn.GRU(3, 4, 2, 0.5), TypeError, "True or False for bias, got 0.5"),
        (lambda: nn.GRU(3, 4, 2, dropout=1.5), ValueError, "GRU's dropout"),
        (lambda: nn.LSTM(3, 4, proj_size=4), ValueError, "proj_size below hidden_size"),
    ],
)
def test_bad_input(action, error, message):
    with pytest.raises(error, match=message):
        action()
