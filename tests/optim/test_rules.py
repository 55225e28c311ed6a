"""Each optimizer against its published algorithm."""

import numpy as np
import pytest
from support.arrays import close, normal

import tabane as tb
from tabane import nn, optim
from tabane.nn import functional as F


def sgd(w, g, state, t, lr, momentum=0, dampening=0, weight_decay=0, nesterov=False, maximize=False):
    g = (-g if maximize else g) + weight_decay * w
    if momentum:
        state["b"] = g if t == 1 else momentum * state["b"] + (1 - dampening) * g
        g = g + momentum * state["b"] if nesterov else state["b"]
    return w - lr * g


def adam(w, g, state, t, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, amsgrad=False, maximize=False):
    g = (-g if maximize else g) + weight_decay * w
    m = state["m"] = betas[0] * state.get("m", 0) + (1 - betas[0]) * g
    v = state["v"] = betas[1] * state.get("v", 0) + (1 - betas[1]) * g**2
    if amsgrad:
        v = state["top"] = np.maximum(state.get("top", 0), v)
    return w - lr * m / (1 - betas[0] ** t) / (np.sqrt(v / (1 - betas[1] ** t)) + eps)


def adamw(w, g, state, t, lr, weight_decay=0.01, **settings):
    return adam(w * (1 - lr * weight_decay), g, state, t, lr, **settings)


def adagrad(w, g, state, t, lr, lr_decay=0, weight_decay=0, initial_accumulator_value=0, eps=1e-10, maximize=False):
    g = (-g if maximize else g) + weight_decay * w
    state["sum"] = state.get("sum", initial_accumulator_value) + g**2
    return w - lr / (1 + (t - 1) * lr_decay) * g / (np.sqrt(state["sum"]) + eps)


def adadelta(w, g, state, t, lr, rho=0.9, eps=1e-6, weight_decay=0, maximize=False):
    g = (-g if maximize else g) + weight_decay * w
    v = state["v"] = rho * state.get("v", 0) + (1 - rho) * g**2
    delta = np.sqrt(state.get("u", 0) + eps) / np.sqrt(v + eps) * g
    state["u"] = rho * state.get("u", 0) + (1 - rho) * delta**2
    return w - lr * delta


def rmsprop(w, g, state, t, lr, alpha=0.99, eps=1e-8, weight_decay=0, momentum=0, centered=False, maximize=False):
    g = (-g if maximize else g) + weight_decay * w
    v = state["v"] = alpha * state.get("v", 0) + (1 - alpha) * g**2
    m = state["m"] = alpha * state.get("m", 0) + (1 - alpha) * g
    state["b"] = momentum * state.get("b", 0) + g / (np.sqrt(v - centered * m**2) + eps)
    return w - lr * state["b"]


UNUSUAL = {"eps": 0.1, "weight_decay": 0.1, "maximize": True}


@pytest.mark.parametrize(
    ("cls", "rule", "settings"),
    [
        (optim.SGD, sgd, {}),
        (optim.SGD, sgd, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        (optim.SGD, sgd, {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1, "maximize": True}),
        (optim.Adam, adam, {}),
        (optim.Adam, adam, {"betas": (0.5, 0.3), "eps": 0.1, "weight_decay": 0.1, "amsgrad": True, "maximize": True}),
        (optim.AdamW, adamw, {}),
        (optim.AdamW, adamw, {"weight_decay": 0.5, "betas": (0, 0.95)}),
        (optim.Adagrad, adagrad, {}),
        (optim.Adagrad, adagrad, {"lr_decay": 0.2, "initial_accumulator_value": 0.5, **UNUSUAL}),
        (optim.Adadelta, adadelta, {}),
        (optim.Adadelta, adadelta, {"rho": 0.5, **UNUSUAL}),
        (optim.RMSprop, rmsprop, {}),
        (optim.RMSprop, rmsprop, {"alpha": 0.7, "momentum": 0.5, "centered": True, **UNUSUAL}),
    ],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(tb.float32, 1e-5), (tb.float64, 1e-12)])
def test_steps_with_groups_a_schedule_and_absent_gradients(device, cls, rule, settings, dtype, tolerance):
    weights = [normal(3, 7), normal(), normal(3, 7, seed=1)]
    parameters = [nn.Parameter(tb.tensor(w, dtype)) for w in weights]
    optimizer = cls([{"params": parameters[:2]}, {"params": parameters[2], "lr": 0.3}], lr=0.1, **settings)
    states, ages = [{}, {}, {}], [0, 0, 0]
    for step in range(6):
        optimizer.zero_grad()
        for i, lr in enumerate([0.1, 0.1, 0.3]):
            if (i, step) not in [(1, 0), (0, 3), (0, 4)]:
                parameters[i].grad = gradient = normal(*weights[i].shape, seed=10 * step + i)
                ages[i] += 1
                weights[i] = rule(weights[i], gradient, states[i], ages[i], lr * 0.5**step, **settings)
        optimizer.step()
        for group in optimizer.param_groups:
            group["lr"] /= 2
    for p, w in zip(parameters, weights):
        close(p, w, tolerance)


def test_eps_is_added_after_the_bias_correction():
    p = nn.Parameter(1.0)
    p.grad = 1e-8
    optim.Adam([p], lr=1, eps=1e-8).step()
    close(p, 0.5)


def test_centered_rmsprop_survives_a_steady_gradient():
    p = nn.Parameter(np.zeros(64))
    optimizer = optim.RMSprop([p], alpha=0.6, centered=True)
    p.grad = normal(64)
    for _ in range(60):
        optimizer.step()
    assert np.isfinite(p.numpy()).all()


def test_state_whose_gradient_has_stopped_is_never_subnormal():
    p = nn.Parameter(0.0)
    optimizer = optim.RMSprop([p], alpha=0.5, momentum=0.5, centered=True)
    for step in range(160):
        p.grad = float(step == 0)
        optimizer.step()
        assert not any(0 < abs(x.item()) < np.finfo(np.float32).tiny for x in optimizer.state[p].values())


def test_micro_batches_add_up_in_float32_and_are_clipped_together():
    a, b = (nn.Parameter(tb.zeros((), tb.bfloat16)) for _ in range(2))
    optimizer = optim.SGD([{"params": [a]}, {"params": [b], "name": "other"}], lr=1)
    for _ in range(512):
        (3 * a + 4 * b).backward()
    assert nn.utils.clip_grad_norm_([a, b], 1).item() == 5 * 512
    optimizer.step()
    close([optimizer.state[p]["master"].item() for p in (a, b)], [-0.6, -0.8])


def test_momentum_moves_an_absent_embedding_row():
    table = nn.Embedding.from_pretrained(np.zeros((2, 1)), freeze=False)
    optimizer = optim.SGD(table.parameters(), lr=1, momentum=0.9)
    for row in (0, 1):
        optimizer.zero_grad()
        table(row).sum().backward()
        optimizer.step()
    close(table.weight, [[-1.9], [-1]])


@pytest.mark.parametrize("dtype", [tb.float32, tb.bfloat16])
def test_a_network_learns_exclusive_or(dtype):
    model = nn.Sequential(nn.Linear(2, 16), nn.GELU(), nn.Linear(16, 2)).astype(dtype)
    optimizer = optim.AdamW(model.parameters(), lr=0.03)
    x, y = tb.tensor([[0, 0], [0, 1], [1, 0], [1, 1]], dtype), [0, 1, 1, 0]
    for _ in range(100):
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert loss.item() < 0.01
    assert model(x).argmax(1).tolist() == y
