import numpy as np
import pytest
from support.arrays import close, normal

import tabane as tb
from tabane import models, nn, optim
from tabane.optim import newton_schulz


def orthogonalized(matrix, steps=5):
    """By the singular values, on which the iteration is a polynomial."""
    u, s, vt = np.linalg.svd(matrix, full_matrices=False)
    s = s / (np.linalg.norm(s, axis=-1, keepdims=True) + 1e-7)
    for _ in range(steps):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return u * s[..., None, :] @ vt


def first_step(gradient, **group):
    p = nn.Parameter(np.zeros(gradient.shape))
    p.grad = gradient
    optim.Muon([{"params": [p], **group}], lr=1).step()
    return -p.numpy()


@pytest.mark.parametrize(
    "settings",
    [{}, {"nesterov": False, "momentum": 0.5, "weight_decay": 0.3, "ns_steps": 2, "adjust_lr_fn": "match_rms_adamw"}],
)
def test_steps_follow_the_definition(device, settings):
    shapes = [(4, 6), (6, 4), (4, 6), (3, 2, 2, 2)]
    weights, means = [normal(*shape, seed=i) for i, shape in enumerate(shapes)], [0] * 4
    parameters = [nn.Parameter(tb.tensor(w, tb.float64)) for w in weights]
    optimizer, beta = optim.Muon(parameters, **settings), settings.get("momentum", 0.95)
    for step in range(4):
        optimizer.zero_grad()
        for i, p in enumerate(parameters):
            if (i, step) != (2, 0):
                p.grad = g = normal(*p.shape, seed=10 * step + i + 5)
                means[i] = beta * means[i] + (1 - beta) * g
                x = (means[i] if settings else (1 - beta) * g + beta * means[i]).reshape(len(g), -1)
                scale = 0.2 * max(x.shape) ** 0.5 if settings else max(1, x.shape[0] / x.shape[1]) ** 0.5
                direction = orthogonalized(x, settings.get("ns_steps", 5)).reshape(g.shape)
                weights[i] = weights[i] * (1 - 0.02 * settings.get("weight_decay", 0)) - 0.02 * scale * direction
        optimizer.step()
    for p, w in zip(parameters, weights):
        close(p, w, 1e-10)


def test_layouts():
    g = normal(2, 8, 2) * [[[1]], [[100]]]
    close(first_step(g, stacked=True), 2 * orthogonalized(g), 1e-4)
    close(first_step(g, stacked=False), orthogonalized(g.reshape(2, 16)).reshape(g.shape), 1e-4)
    close(first_step(g[0].T, transposed=True), 2 * orthogonalized(g[0].T), 1e-4)


def test_an_unused_expert_stays_where_it_is():
    moved = first_step(normal(2, 8, 2) * [[[0]], [[1]]], stacked=True)
    assert not moved[0].any() and moved[1].all()


def test_the_iteration_is_float32_unless_under_autocast():
    g = normal(8, 16)
    with tb.device("reference"):
        exact = first_step(g)
        with tb.autocast():
            rounded = first_step(g)
    assert np.abs(exact - orthogonalized(g)).max() < 1e-5 < 1e-3 < np.abs(rounded - exact).max() < 0.1
    assert all(0.5 < s < 1.5 for s in np.linalg.svdvals(rounded))


def test_matrices_of_one_shape_share_their_products(monkeypatch):
    batches, original = [], newton_schulz.orthogonalized
    monkeypatch.setattr(newton_schulz, "orthogonalized", lambda x, how: batches.append(x.shape) or original(x, how))
    monkeypatch.setattr(newton_schulz, "_BATCH_ELEMENTS", 24)
    parameters = [nn.Parameter(np.zeros(shape)) for shape in [(2, 4), (4, 2), (3, 3), (2, 4), (2, 4)]]
    for i, p in enumerate(parameters):
        p.grad = normal(*p.shape, seed=i)
    with tb.device("reference"):
        optim.Muon(parameters, lr=1).step()
    assert batches == [(3, 2, 4), (1, 2, 4), (1, 3, 3)]
    for p in parameters:
        close(p, -orthogonalized(p.grad.numpy()) * max(1, p.shape[0] / p.shape[1]) ** 0.5, 1e-4)


def test_the_other_groups_are_adamws():
    ours, theirs, matrix = nn.Parameter(normal(5)), nn.Parameter(normal(5)), nn.Parameter(normal(2, 2))
    muon = optim.Muon([{"params": [ours], "use_muon": False, "weight_decay": 0.1}, {"params": [matrix]}])
    adamw = optim.AdamW([theirs], 3e-4, (0.9, 0.95), 1e-8, 0.1)
    for step in range(3):
        ours.grad = theirs.grad = normal(5, seed=step) * 1e-7
        matrix.grad = normal(2, 2)
        muon.step()
        adamw.step()
    close(ours - tb.tensor(normal(5)), theirs - tb.tensor(normal(5)), 1e-7)


def hidden_names(model, **options):
    groups = optim.Muon.for_model(model, **options).param_groups
    assert {p for group in groups for p in group["params"]} == set(model.parameters())
    assert [group["use_muon"] for group in groups] == [True] * (len(groups) - 1) + [False]
    names = {p: name for name, p in model.named_parameters()}
    layouts = {(False, False): "", (True, False): " stacked", (False, True): " transposed"}
    return {names[p] + layouts[g["stacked"], g["transposed"]] for g in groups[:-1] for p in g["params"]}


def test_for_model_keeps_only_hidden_matrices():
    layers = {
        "stem": nn.Conv2d(3, 4, 3),
        "conv": nn.Conv1d(4, 4, 3),
        "depthwise": nn.Conv2d(4, 4, 3, groups=4),
        "up": nn.ConvTranspose2d(4, 2, 2),
        "embed": nn.Embedding(4, 4),
        "tied": nn.Linear(4, 4),
        "norm": nn.LayerNorm((4, 4)),
        "lstm": nn.LSTMCell(4, 4),
        "attention": nn.MultiheadAttention(4, 2),
        "experts": nn.MixtureOfExperts(4, 8, 2, 1),
        "linear": nn.Linear(4, 4),
        "out": nn.Linear(4, 2),
    }
    model = nn.ModuleDict(layers)
    model.positions = nn.Parameter(normal(4, 4))
    layers["tied"].weight = layers["embed"].weight
    expected = {"conv.weight", "up.weight transposed", "lstm.weight_ih", "lstm.weight_hh", "linear.weight"}
    expected |= {"attention.in_proj_weight", "attention.out_proj.weight", *(f"experts.w{i} stacked" for i in "123")}
    assert hidden_names(model) == expected
    chosen = hidden_names(model, head=layers["linear"], adamw=[layers["conv"], layers["lstm"].weight_hh])
    assert chosen == expected - {"linear.weight", "conv.weight", "lstm.weight_hh"} | {"out.weight"}


def test_for_model_knows_gpt2():
    found = hidden_names(models.GPT2(models.GPT2Config.preset("tiny", 11, tied=False)))
    assert len(found) == 8 and all(".h." in name and name.endswith(".weight transposed") for name in found)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: optim.Muon(m), TypeError, "for_model"),
        (lambda m: optim.Muon(m.parameters()), ValueError, r"shape \(2,\); use Muon.for_model"),
        (lambda m: optim.Muon([nn.Parameter(normal(2, 2, 2))]), ValueError, "'stacked'"),
        (lambda m: optim.Muon([m.weight], adjust_lr_fn="rms"), ValueError, "adjust_lr_fn"),
        (lambda m: optim.Muon([m.weight], ns_steps=2.5), ValueError, "ns_steps"),
        (lambda m: optim.Muon([m.weight], ns_coefficients=(1, 2)), ValueError, "three numbers"),
        (lambda m: optim.Muon([m.weight], adamw_betas=(1, 1)), ValueError, "betas"),
        (lambda m: optim.Muon([{"params": [m.weight], "betas": (0, 0)}]), ValueError, "no setting 'betas'"),
        (lambda m: optim.Muon.for_model(m.parameters()), TypeError, "the model itself"),
        (lambda m: optim.Muon.for_model(m, head=nn.Linear(1, 1)), ValueError, "parts of the model"),
        (lambda m: optim.Muon.for_model(m, adamw=["weight"]), TypeError, "Modules and Parameters"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(nn.Linear(3, 2))
