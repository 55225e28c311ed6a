import copy
import gc
import weakref

import numpy as np
import pytest
from support.arrays import close, normal

import tabane as tb
from tabane import nn, optim
from tabane.tensors.flush import evaluate


def descend(optimizer, steps=1, gradient=1.0):
    for _ in range(steps):
        for group in optimizer.param_groups:
            for p in group["params"]:
                p.grad = np.full(p.shape, gradient)
        optimizer.step()


def plain(tree):
    if isinstance(tree, dict):
        return {key: plain(x) for key, x in tree.items()}
    return tree.tolist() if isinstance(tree, tb.Tensor) else tree


def test_a_step_is_one_call_that_runs_at_once_whatever_the_rate():
    parameters = [nn.Parameter(normal(3)), nn.Parameter(normal(2, 2))]
    optimizer = optim.AdamW(parameters)
    descend(optimizer)
    for lr in (0.5, 0, np.float32(0.25), 1):
        optimizer.param_groups[0]["lr"] = lr
        with tb.profile() as stepping:
            optimizer.step()
        with tb.profile() as reading:
            tb.eval(parameters)
        assert (stepping.calls, stepping.compilations, reading.launches) == (1, 0, 0)


def test_a_step_changes_no_earlier_result(device):
    p = nn.Parameter([3.0, 4.0])
    optimizer = optim.SGD([p], lr=1, momentum=0.5)
    descend(optimizer)
    unread, snapshot, view, saved = p + 100, p.detach(), np.asarray(p), optimizer.state_dict()
    descend(optimizer)
    assert (unread.tolist(), snapshot.tolist(), view.tolist()) == ([102, 103], [2, 3], [2, 3])
    assert plain(saved["state"]) == {"0": {"step": 1, "momentum_buffer": [1, 1]}}
    assert (p.tolist(), p.grad.tolist()) == ([0.5, 1.5], [1, 1])


def test_frozen_and_unused_parameters_get_no_state():
    used, frozen, unused = (nn.Parameter(1.0) for _ in range(3))
    optimizer = optim.AdamW([used, frozen, unused], lr=0.5)
    optimizer.step()
    (used * frozen).backward()
    frozen.requires_grad_(False)
    optimizer.step()
    assert (frozen.item(), unused.item(), list(optimizer.state_dict()["state"])) == (1, 1, ["0"])
    frozen.requires_grad_(True)
    optimizer.step()
    assert frozen.item() == pytest.approx(0.995 - 0.5)


def test_a_step_that_raises_changes_nothing(device):
    a, b = nn.Parameter(normal(3)), nn.Parameter(normal(3, seed=1))
    optimizer = optim.Adam([a, b])
    descend(optimizer)
    before = a.tolist(), b.tolist(), plain(optimizer.state_dict())
    optimizer.zero_grad()
    (a.sum() + b[tb.arange(2) * 7].sum()).backward()
    with pytest.raises(IndexError):
        optimizer.step()
    assert (a.tolist(), b.tolist(), plain(optimizer.state_dict())) == before
    descend(optimizer)
    assert list(optimizer.steps.values()) == [2, 2]


@pytest.mark.parametrize("completed", [False, True])
def test_an_interrupted_step_counts_only_if_it_was_made(monkeypatch, completed):
    p = nn.Parameter(0.0)
    optimizer = optim.Adam([p], lr=1)
    descend(optimizer)

    def interrupted(values):
        if completed:
            evaluate(values)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tabane.tensors.variants.evaluate", interrupted)
        optimizer.step()
    assert optimizer.steps[p] == 1 + completed
    close(p, -1 - completed)


@pytest.mark.parametrize("dtype", [tb.bfloat16, tb.float16])
def test_a_master_copy_collects_small_updates_and_follows_assignments(device, dtype):
    p = nn.Parameter(tb.ones(3, dtype))
    optimizer = optim.SGD([p], lr=2**-13)
    descend(optimizer, 64)
    assert (p.dtype, p.tolist()) == (dtype, [1 - 2**-7] * 3)
    p.assign([0, 4, 8])
    descend(optimizer)
    assert optimizer.state[p]["master"].tolist() == [x - 2**-13 for x in (0, 4, 8)]


def test_state_follows_a_converted_parameter(device):
    p = nn.Parameter(0.0)
    optimizer = optim.SGD([p], lr=1, momentum=0.5)
    descend(optimizer)
    p.convert_(tb.bfloat16, "cpu" if device == "reference" else "reference")
    descend(optimizer)
    p.convert_(tb.float64)
    descend(optimizer)
    assert p.item() == -1 - 1.5 - 1.75
    assert optimizer.state[p]["momentum_buffer"].dtype == tb.float64


def test_groups_settings_and_state_may_change_between_steps():
    a, b = nn.Parameter(0.0), nn.Parameter(0.0)
    optimizer = optim.SGD([a], lr=1)
    descend(optimizer)
    optimizer.param_groups[0]["momentum"] = 0.5
    optimizer.add_param_group({"params": [b], "lr": 2})
    descend(optimizer, 2)
    assert (a.item(), b.item()) == (-3.5, -4)
    optimizer.state.clear()
    descend(optimizer)
    assert (a.item(), optimizer.steps[a]) == (-4.5, 1)


def test_a_closure_is_evaluated_first():
    p = nn.Parameter(3.0)

    def closure():
        loss = p * p
        loss.backward()
        return loss

    with tb.no_grad():
        assert optim.SGD([p], lr=0.5).step(closure).item() == 9
    assert p.item() == 0


@pytest.mark.parametrize("dtype", [tb.float32, tb.bfloat16])
def test_resuming_from_a_file_gives_the_same_bits(tmp_path, dtype):
    def start(**settings):
        model = nn.Linear(3, 2, dtype=dtype)
        return model, optim.AdamW([{"params": [model.weight]}, {"params": [model.bias], "eps": 0.1}], **settings)

    model, optimizer = start(lr=np.float32(0.003), betas=(0.8, 0.9), amsgrad=True)
    descend(optimizer, 3)
    tb.save(tmp_path / "run", {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    resumed_model, resumed = start()
    descend(resumed)
    saved = tb.load(tmp_path / "run")
    resumed.load_state_dict(saved["optimizer"])
    resumed_model.load_state_dict(saved["model"])
    for each in (optimizer, resumed):
        descend(each, 3, -0.7)
    assert plain(resumed_model.state_dict()) == plain(model.state_dict())
    assert plain(resumed.state_dict()) == plain(optimizer.state_dict())
    assert saved["optimizer"]["state"]["0"]["exp_avg"].numpy().min() > 0


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: d.pop("state"), "'state' and 'param_groups'"),
        (lambda d: d.update(state=[1]), "'state' and 'param_groups'"),
        (lambda d: d["param_groups"][0]["params"].pop(), r"groups of \[2\] parameters, got \[1\]"),
        (lambda d: d["param_groups"][0].pop("betas"), "another optimizer"),
        (lambda d: d["param_groups"][0].update(lr=-1), "lr must be"),
        (lambda d: d["param_groups"][0].update(betas=0.9), "betas must be"),
        (lambda d: d["state"].update({"7": {}}), "in no group"),
        (lambda d: d["state"]["1"].pop("exp_avg"), r"\['exp_avg'\] in 'state.1'"),
        (lambda d: d["state"]["1"].update(step=-1), "whole number"),
        (lambda d: d["state"]["1"].update(exp_avg=np.ones(5)), r"\(2,\) for 'state.1.exp_avg', got \(5,\)"),
    ],
)
def test_a_failed_load_changes_nothing(spoil, message):
    optimizer = optim.Adam(nn.Linear(3, 2).parameters())
    descend(optimizer)
    saved = optimizer.state_dict()
    optimizer.param_groups[0]["lr"] = 0.5
    descend(optimizer)
    before = plain(optimizer.state_dict())
    spoil(saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert plain(optimizer.state_dict()) == before


def test_a_copy_updates_its_own_parameters():
    p = nn.Parameter(0.0)
    optimizer = optim.SGD([p], lr=1, momentum=0.5)
    descend(optimizer)
    twin, twin_optimizer = copy.deepcopy((p, optimizer))
    descend(twin_optimizer)
    assert (p.item(), twin.item()) == (-1, -2.5)


def test_a_dropped_optimizer_frees_its_state():
    p = nn.Parameter(0.0)
    optimizer = optim.Adam([p])
    descend(optimizer)
    state = weakref.ref(optimizer.state[p]["exp_avg"])
    del optimizer
    gc.collect()
    assert state() is None


def test_a_new_optimizer_is_a_rule_for_one_parameter():
    class Adagrad(optim.Optimizer):
        def init(self, parameter, group):
            return {"sum": np.full(parameter.shape, 9.0)}

        def coefficients(self, group, step):
            return (group["lr"],)

        @staticmethod
        def update(weight, gradient, state, lr):
            return weight - lr * gradient * tb.rsqrt(state["sum"].assign(state["sum"] + gradient**2))

    p = nn.Parameter(0.0)
    descend(Adagrad([p], {"lr": 2.0}), gradient=4.0)
    close(p, -1.6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: optim.SGD(p), TypeError, r"pass \[p\]"),
        (lambda p: optim.SGD(iter([])), ValueError, "no parameters"),
        (lambda p: optim.SGD({p}), TypeError, "fixed order"),
        (lambda p: optim.SGD([p * 1]), TypeError, "nn.Parameter"),
        (lambda p: optim.SGD([{"params": [p]}, {"params": [p]}]), ValueError, "twice"),
        (lambda p: optim.SGD([{"lr": 1}]), TypeError, "'params'"),
        (lambda p: optim.SGD([{"params": [p], "weigth_decay": 0}]), ValueError, "did you mean 'weight_decay'"),
        (lambda p: optim.Adam([{"params": [p], "momentum": 0}]), ValueError, "no setting 'momentum'; it takes lr"),
        (lambda p: optim.Adagrad([p], lr_decay=-1), ValueError, "lr_decay"),
        (lambda p: optim.Adadelta([p], rho=2), ValueError, "rho"),
        (lambda p: optim.RMSprop([p], alpha=2), ValueError, "alpha"),
        (lambda p: optim.SGD([p], lr=np.nan), ValueError, "lr must be"),
        (lambda p: optim.SGD([p], nesterov=True), ValueError, "nesterov needs momentum"),
        (lambda p: optim.Adam([p], betas=(0.9, 1)), ValueError, "below 1"),
        (lambda p: optim.AdamW([{"params": [p], "weight_decay": -1}]), ValueError, "weight_decay"),
        (lambda p: tb.compile(optim.SGD([p]).step)(), tb.TraceError, "grad"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(nn.Parameter([1.0]))
