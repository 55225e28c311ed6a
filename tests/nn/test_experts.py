import math

import numpy as np
import pytest
from support.arrays import close, normal

import tabane as tb
from tabane import nn, optim
from tabane.nn import functional as F

KEYS = ["gate.weight", "w1", "w2", "w3"]


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def mixture(x, gate, w1, w2, w3, k=2, normalize=True):
    y = np.zeros(x.shape)
    for token in np.ndindex(x.shape[:-1]):
        p = softmax(gate @ x[token])
        chosen = np.argsort(-p)[:k]
        for e in chosen:
            a, b = w1[e] @ x[token], w3[e] @ x[token]
            y[token] += p[e] / (p[chosen].sum() if normalize else 1) * (w2[e] @ (a / (1 + np.exp(-a)) * b))
    return y


def weights_of(layer):
    return [layer.state_dict()[key].numpy().astype(float) for key in KEYS]


def routing_of(logits, k):
    gate = nn.TopKGate(logits.shape[-1], logits.shape[-1], k)
    nn.init.eye_(gate.weight)
    return gate(logits)


@pytest.mark.parametrize(("k", "normalize", "tokens"), [(2, True, (2, 3)), (1, False, (5,)), (4, True, ())])
def test_value_and_gradients(check_layer, device, k, normalize, tokens):
    check_layer(
        nn.MixtureOfExperts(3, 2, 4, k, normalize=normalize),
        lambda layer, x: layer(x)[0],
        lambda x, weights: mixture(x, *map(weights.get, KEYS), k, normalize),
        normal(*tokens, 3),
    )


def test_no_token_is_dropped_when_all_choose_one_expert(device):
    layer, x = nn.MixtureOfExperts(3, 2, 4, 1), abs(normal(200, 3))
    layer.gate.weight.assign(np.outer([0, 0, 1, 0], np.ones(3)))
    expected = mixture(x, *weights_of(layer), 1)
    layer.w1.assign(layer.w1.detach().at[0].set(np.nan))  # an expert that nobody chose is not computed
    y, routing = layer(x)
    y.sum().backward()
    assert (routing.choices.numpy() == 2).all()
    close(y, expected)
    assert [bool(grad.any()) for grad in layer.w2.grad.numpy()] == [False, False, True, False]


def test_hidden_and_ragged_batches(device):
    layer, examples = nn.MixtureOfExperts(4, 6, 8, 2), [normal(n, 4) for n in (3, 5, 7, 9, 11, 13)]
    close(layer(tb.batched(examples[1]))[0], mixture(examples[1], *weights_of(layer)))

    def gradients():
        layer.zero_grad()
        results = [layer(x) for x in examples]
        tb.stack([tb.sin(y).sum() + F.load_balancing_loss(routing) for y, routing in results]).sum().backward()
        for (y, _), x in zip(results, examples):
            close(y, mixture(x, *weights_of(layer)))
        return [p.grad.numpy() for p in layer.parameters()]

    with tb.profile() as profile:
        together = gradients()
    assert profile.unbatched == []
    with tb.autobatch(False):
        for found, expected in zip(together, gradients()):
            close(found, expected)


def test_frozen_experts_cost_no_gradient():
    with tb.device("reference"):
        layer = nn.MixtureOfExperts(3, 2, 4, 2).requires_grad_(False)
    layer.gate.requires_grad_()
    with tb.profile() as profile:
        layer(tb.tensor(normal(5, 3), device="reference", requires_grad=True))[0].sum().backward()
        assert layer.gate.weight.grad.numpy().any()
    assert layer.w1.grad is None
    assert "grouped_matmul" in profile.seconds and "grouped_weights" not in profile.seconds


def test_the_router_stays_float32():
    with tb.device("reference"):
        layer, x = nn.MixtureOfExperts(2, 2, 2, 1), tb.ones((1, 2))
        layer.gate.weight.assign([[1, 0], [1 + 2**-12, 0]])  # a tie in bfloat16
        with tb.autocast():
            y, routing = layer(x)
        assert routing.choices.tolist() == [[1]]
        assert y.tolist() != layer(x)[0].tolist()
        y, routing = layer.astype(tb.bfloat16)(x.astype(tb.bfloat16))
        assert (y.dtype, routing.logits.dtype, routing.weights.dtype) == (tb.bfloat16, tb.float32, tb.float32)


def balance(logits, k=2):
    shares = np.bincount(np.argsort(-logits)[:, :k].ravel(), minlength=4) / (len(logits) * k)
    return 4 * shares @ softmax(logits).mean(0)


def z_loss(logits):
    return np.mean(np.log(np.exp(logits).sum(-1)) ** 2)


def variation(logits, k=2):
    chosen = logits >= np.sort(logits)[:, -k, None]
    totals = softmax(np.where(chosen, logits, -np.inf)).sum(0), chosen.sum(0)
    return sum(x.var() / x.mean() ** 2 for x in totals)


@pytest.mark.parametrize(
    ("loss", "formula"),
    [(F.load_balancing_loss, balance), (F.router_z_loss, z_loss), (F.importance_load_loss, variation)],
)
def test_the_losses(check, loss, formula):
    logits = normal(2, 3, 4)
    mask = np.array([[True, True, False], [True, False, False]])
    check(lambda x: loss(routing_of(x, 2)), lambda x: formula(x.reshape(6, 4)), logits)
    check(lambda x: loss(routing_of(x, 2), mask), lambda x: formula(x[mask]), logits)
    close(loss(routing_of(logits[0, 0], 2)), formula(logits[0, :1]))
    close(loss(routing_of(tb.batched(logits), 2)), list(map(formula, logits)))
    assert loss(routing_of(logits, 2), mask & False).item() == 0


def test_even_routing():
    routing = routing_of(np.eye(4), 1)
    close(F.load_balancing_loss(routing), 1)
    close(F.importance_load_loss(routing), 0)


def test_noise_spreads_the_tokens_in_training_only():
    gate, x = nn.TopKGate(3, 4, 1, noisy=True), np.ones((4000, 3))
    assert not any(p.numpy().any() for p in gate.parameters())
    close(np.bincount(gate(x).choices.numpy().ravel()) / 4000, np.full(4, 0.25), 0.02)
    routing = gate.eval()(x)
    assert routing.chances is None and not routing.choices.numpy().any()


def test_the_load_estimates_how_often_an_expert_is_chosen():
    gate = nn.TopKGate(1, 4, 2, noisy=True)
    gate.load_state_dict({"weight": [[0.0], [0.5], [1.0], [-0.5]], "noise_weight": [[1.0], [0.0], [-1.0], [2.0]]})
    routing = gate(np.ones((20_000, 1)))
    close(routing.chances.mean(0), np.bincount(routing.choices.numpy().ravel()) / 20_000, 0.01)
    assert nn.TopKGate(1, 2, 2, noisy=True)(np.ones(1)).chances.tolist() == [1, 1]


def test_the_noisy_gate_s_penalty(check_layer):
    tb.seed(5)
    noise = tb.random.normal((6, 4), dtype=tb.float64).numpy()

    def penalty(gate, x):
        tb.seed(5)
        return F.importance_load_loss(gate(x))

    def formula(x, weights):
        clean, spread = x @ weights["weight"].T, np.log1p(np.exp(x @ weights["noise_weight"].T)) + 0.01
        noisy, load = clean + noise * spread, np.zeros(4)
        for token, e in np.ndindex(6, 4):
            to_beat = np.sort(np.delete(noisy[token], e))[-2]
            load[e] += 0.5 + 0.5 * math.erf((clean[token, e] - to_beat) / spread[token, e] / math.sqrt(2))
        importance = softmax(np.where(noisy >= np.sort(noisy)[:, -2, None], noisy, -np.inf)).sum(0)
        return sum(total.var() / total.mean() ** 2 for total in (importance, load))

    check_layer(nn.TopKGate(3, 4, 2, noisy=True), penalty, formula, normal(6, 3))


def test_the_balancing_loss_undoes_a_collapse():
    gate, x = nn.TopKGate(8, 4, 1), normal(256, 8) + np.eye(8)[0] * 5
    gate.weight.assign(gate.weight.detach().at[:, 0].set([2.0, 0, 0, 0]))
    optimizer = optim.Adam(gate.parameters(), lr=0.05)
    assert np.mean(gate(x).choices.numpy() == 0) > 0.95
    for _ in range(100):
        optimizer.zero_grad()
        F.load_balancing_loss(gate(x)).backward()
        optimizer.step()
    assert np.bincount(gate(x).choices.numpy().ravel()).max() < 0.35 * 256


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.TopKGate(3, 2, 3), ValueError, "at most its 2 experts"),
        (lambda: nn.TopKGate(3, 2, 0), ValueError, "top_k"),
        (lambda: nn.MixtureOfExperts(3, 0, 2, 1), ValueError, "hidden"),
        (lambda: nn.MixtureOfExperts(3, 2, 2, 1)(normal(5, 4)), tb.ShapeError, r"\(\.\.\., 3\), got \(5, 4\)"),
        (lambda: F.router_z_loss(routing_of(normal(3, 4), 2), np.ones(3)), tb.DTypeError, "mask of bools"),
        (lambda: F.router_z_loss(routing_of(normal(3, 4), 2), np.ones(4, bool)), tb.ShapeError, r"shape \(3,\)"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
