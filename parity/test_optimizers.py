"""Optimizers and schedules over 100 steps, each on the gradients of its own weights."""

import numpy as np
import pytest
import torch

import tabane as tb
from tabane import nn, optim

STEPS = 100
RNG = np.random.default_rng(0)
WEIGHTS = [(RNG.standard_normal(shape) / 3).astype(np.float32) for shape in [(8, 16), (16, 8), (8, 4)]]
INPUTS, TARGETS = (RNG.standard_normal((STEPS, 32, width)).astype(np.float32) for width in (8, 4))
UNUSUAL = {"eps": 1e-3, "weight_decay": 0.05, "maximize": True}
MUON = {"lr": 0.02, "weight_decay": 0.1}  # the two defaults that differ


def train(library, name, settings):
    """How far the weights have moved after each step, and the optimizer's last state."""
    parameters = [library.nn.Parameter(library.tensor(w)) for w in WEIGHTS]
    groups = [{"params": parameters[:2]}, {"params": parameters[2:], "weight_decay": 0.02}]
    optimizer = getattr(library.optim, name)(groups, **settings)
    moves = []
    for inputs, targets in zip(INPUTS, TARGETS):
        first, second, third = parameters
        outputs = library.tanh(library.tanh(library.tensor(inputs) @ first) @ second) @ third
        loss = ((outputs - library.tensor(targets)) ** 2).mean()
        optimizer.zero_grad()
        (-loss if settings.get("maximize") else loss).backward()
        optimizer.step()
        moves.append(np.concatenate([(p.detach().numpy() - w).ravel() for p, w in zip(parameters, WEIGHTS)]))
    state = optimizer.state_dict()["state"]
    return np.array(moves), {f"{i}.{key}": np.asarray(x) for i in state for key, x in state[i].items() if key != "step"}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {"lr": 0.05}),
        ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.05}),
        ("SGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True, "maximize": True}),
        ("Adagrad", {}),
        ("Adagrad", {"lr": 0.1, "lr_decay": 0.02, "initial_accumulator_value": 0.1, **UNUSUAL}),
        ("Adadelta", {}),
        ("Adadelta", {"lr": 0.5, "rho": 0.8, **UNUSUAL}),
        ("RMSprop", {}),
        ("RMSprop", {"lr": 1e-3, "alpha": 0.9, "momentum": 0.8, "centered": True, **UNUSUAL}),
        ("Adam", {}),
        ("Adam", {"lr": 0.01, "betas": (0.8, 0.9), "amsgrad": True, **UNUSUAL}),
        ("Adam", {"lr": 0.01, "weight_decay": 0.1, "decoupled_weight_decay": True}),
        ("AdamW", {}),
        ("AdamW", {"lr": 0.01, "betas": (0.8, 0.9), "amsgrad": True, **UNUSUAL}),
        ("Muon", MUON),
        ("Muon", MUON | {"momentum": 0.8, "nesterov": False, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"}),
    ],
    ids=lambda x: x if isinstance(x, str) else "-".join(x) or "defaults",
)
def test_optimizers(name, settings, agree, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # keeps their Newton–Schulz in float32
    for what, ours, theirs in zip(("moves", "state"), train(tb, name, settings), train(torch, name, settings)):
        if len(ours) or len(theirs):  # plain SGD has no state
            agree(what, ours, theirs)


SCHEDULES = {
    "LambdaLR": lambda s, o: s.LambdaLR(o, [lambda t: 1 / (1 + t), lambda t: 0.9**t]),
    "StepLR": lambda s, o: s.StepLR(o, 30),
    "MultiStepLR": lambda s, o: s.MultiStepLR(o, [0, 20, 20, 70], 0.5),
    "ExponentialLR": lambda s, o: s.ExponentialLR(o, 0.97),
    "ConstantLR": lambda s, o: s.ConstantLR(o),
    "LinearLR": lambda s, o: s.LinearLR(o),
    "CosineAnnealingLR": lambda s, o: s.CosineAnnealingLR(o, 40, 0.01),
    "SequentialLR": lambda s, o: s.SequentialLR(
        o, [s.LinearLR(o, 0.1, 1, 10), s.CosineAnnealingLR(o, 50, 0.01), s.StepLR(o, 15, 0.5)], [10, 60]
    ),
    "OneCycleLR": lambda s, o: s.OneCycleLR(o, [0.5, 1], STEPS),
    "OneCycleLR-three_phase": lambda s, o: s.OneCycleLR(o, 1, None, 4, 25, 0.255, "linear", three_phase=True),
}


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("optimizer_name", ["SGD", "Adam"])
def test_schedules(name, optimizer_name, agree):
    def settings(optimizers, first, second):
        optimizer = getattr(optimizers, optimizer_name)([{"params": [first]}, {"params": [second], "lr": 0.3}], lr=0.1)
        schedule, found = SCHEDULES[name](optimizers.lr_scheduler, optimizer), []
        for _ in range(STEPS):
            found.append([[g["lr"], *g.get("betas", [g.get("momentum")])] for g in optimizer.param_groups])
            optimizer.step()
            schedule.step()
        return np.array(found)

    ours = settings(optim, nn.Parameter(0.0), nn.Parameter(0.0))
    theirs = settings(torch.optim, torch.zeros(()), torch.zeros(()))
    np.testing.assert_allclose(ours, theirs, rtol=1e-9)  # the small rates too
    agree("rates and momenta", ours, theirs)
