import json

import numpy as np
import pytest

import tabane as tb
from tabane import nn, optim
from tabane.optim import lr_scheduler as S

HIGH, LOW = (2 + 2**0.5) / 4, (2 - 2**0.5) / 4  # a cosine's first and third quarters
SCHEDULES = {
    "lambda": (lambda o: S.LambdaLR(o, lambda t: 1 / (t + 1)), [1, 1 / 2, 1 / 3, 1 / 4]),
    "step": (lambda o: S.StepLR(o, 2, 0.5), [1, 1, 0.5, 0.5, 0.25]),
    "multistep": (lambda o: S.MultiStepLR(o, [3, 1, 3], 0.5), [1, 0.5, 0.5, 0.125, 0.125]),
    "exponential": (lambda o: S.ExponentialLR(o, 0.5), [1, 0.5, 0.25, 0.125]),
    "constant": (lambda o: S.ConstantLR(o, 0.25, 2), [0.25, 0.25, 1, 1]),
    "linear": (lambda o: S.LinearLR(o, 0.25, 0.75, 2), [0.25, 0.5, 0.75, 0.75]),
    "cosine": (lambda o: S.CosineAnnealingLR(o, 4), [1, HIGH, 0.5, LOW, 0, LOW]),
    "sequential": (
        lambda o: S.SequentialLR(o, [S.LinearLR(o, 0.5, 1, 2), S.ConstantLR(o, 0.1), S.ExponentialLR(o, 0.5)], [2, 3]),
        [0.5, 0.75, 0.1, 1, 0.5],
    ),
    "one cycle": (
        lambda o: S.OneCycleLR(o, [1, 3], 6, None, None, 0.5, "linear", div_factor=2, final_div_factor=5),
        [0.5, 0.75, 1, 0.7, 0.4, 0.1, 0.1],
    ),
    "warm cosine": (lambda o: S.WarmupCosineLR(o, 2, 6), [0.5, 1, HIGH, 0.5, LOW, 0, 0]),
    "warm linear": (lambda o: S.WarmupLinearLR(o, 2, 5, 0.1), [0.5, 1, 0.7, 0.4, 0.1, 0.1]),
    "cold linear": (lambda o: S.WarmupLinearLR(o, 0, 4), [0.75, 0.5, 0.25, 0]),
    "warm step": (lambda o: S.WarmupStepLR(o, 2, [3, 5], 0.5), [0.5, 1, 1, 0.5, 0.5, 0.25]),
}


def fresh(cls=optim.SGD):
    return cls([{"params": [nn.Parameter(0.0)]}, {"params": [nn.Parameter(0.0)], "lr": 3}], lr=1)


def rates(schedule, steps):
    found = [[group["lr"] for group in schedule.optimizer.param_groups]]
    for _ in range(steps):
        schedule.step()
        found.append([group["lr"] for group in schedule.optimizer.param_groups])
    assert found[-1] == schedule.get_last_lr()
    return found


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_rates(name):
    make, expected = SCHEDULES[name]
    np.testing.assert_allclose(rates(make(fresh()), len(expected) - 1), np.outer(expected, [1, 3]), atol=1e-15)


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("made_first", [True, False])
def test_resuming_gives_the_same_bits(name, made_first):
    make, _ = SCHEDULES[name]
    schedule, optimizer = make(fresh()), fresh()
    rates(schedule, 3)
    saved = json.loads(json.dumps([schedule.optimizer.state_dict(), schedule.state_dict()]))
    resumed = make(optimizer) if made_first else None
    optimizer.load_state_dict(saved[0])
    resumed = resumed or make(optimizer)
    resumed.load_state_dict(saved[1])
    assert rates(resumed, 3) == rates(schedule, 3)
    assert optimizer.state_dict() == schedule.optimizer.state_dict()


def test_last_epoch_resumes_from_the_initial_rates():
    first = S.StepLR(fresh(), 2, 0.5)
    rates(first, 3)
    assert rates(S.StepLR(first.optimizer, 2, 0.5, last_epoch=2), 1) == [[0.5, 1.5], [0.25, 0.75]]


def test_a_later_schedule_goes_on_from_the_present_rate():
    first = S.ExponentialLR(fresh(), 0.5)
    first.step()
    assert rates(S.ExponentialLR(first.optimizer, 0.25), 1) == [[0.5, 1.5], [0.125, 0.375]]


@pytest.mark.parametrize("cls", [optim.SGD, optim.Adam])
def test_one_cycle_moves_the_momentum_the_other_way(cls):
    schedule = S.OneCycleLR(fresh(cls), 1, epochs=5, steps_per_epoch=2, three_phase=True)
    group, momenta = schedule.optimizer.param_groups[1], []
    for _ in range(10):
        momenta.append(group["betas"][0] if cls is optim.Adam else group["momentum"])
        schedule.step()
    assert momenta == pytest.approx([0.95, 0.9, 0.85, 0.9, *[0.95] * 6])
    with pytest.raises(ValueError, match="10 total_steps, and this is step 11"):
        schedule.step()


@pytest.mark.parametrize("name", sorted(SCHEDULES.keys() - {"one cycle"}))
@pytest.mark.parametrize("steps_before_saving", [0, 1])
@pytest.mark.parametrize("order", [1, -1])
def test_an_added_group_joins_and_resumes(name, steps_before_saving, order):
    make, expected = SCHEDULES[name]
    schedule, resumed = make(optim.SAM(fresh(), None)), make(optim.SAM(fresh(), None))
    schedule.step()
    for each in (schedule, resumed):
        each.optimizer.optimizer.add_param_group({"params": [nn.Parameter(0.0)], "lr": 5})
    for _ in range(steps_before_saving):
        schedule.step()
    for old, new in [(schedule.optimizer, resumed.optimizer), (schedule, resumed)][::order]:
        new.load_state_dict(old.state_dict())
    assert (found := rates(resumed, 2 - steps_before_saving)) == rates(schedule, 2 - steps_before_saving)
    assert found[-1] == pytest.approx(np.multiply(expected[3], [1, 3, 5]))


@pytest.mark.parametrize("make", [SCHEDULES["one cycle"][0], lambda o: S.LambdaLR(o, [abs, abs])])
def test_a_schedule_with_settings_for_each_group_refuses_another(make):
    schedule = make(fresh())
    schedule.optimizer.add_param_group({"params": []})
    with pytest.raises(ValueError, match="settings for 2 groups, and there are now 3"):
        schedule.step()


def test_rates_that_something_else_has_set_are_not_overwritten():
    schedule = S.StepLR(fresh(), 5)
    S.ExponentialLR(schedule.optimizer, 0.5).step()
    with pytest.raises(RuntimeError, match=r"left the groups' rates at \[1.0, 3.0\]"):
        schedule.step()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda o: S.StepLR(0.1, 2), TypeError, "needs an optimizer"),
        (lambda o: S.StepLR(o, 0), ValueError, "step_size must be an integer of at least 1"),
        (lambda o: S.StepLR(o, 2, last_epoch=4), ValueError, "initial_lr"),
        (lambda o: S.MultiStepLR(o, [0.5]), ValueError, "milestones"),
        (lambda o: S.LambdaLR(o, [abs]), ValueError, "each of the 2 groups"),
        (lambda o: S.LambdaLR(o, [lambda t: 0.5, lambda t: np.nan]), ValueError, "rate at step 0"),
        (lambda o: S.WarmupCosineLR(o, 10, 5), ValueError, "includes the 10 warmup_steps"),
        (lambda o: S.SequentialLR(o, [S.StepLR(o, 1)], [3]), ValueError, "between each two"),
        (lambda o: S.SequentialLR(o, [S.StepLR(fresh(), 1)], []), ValueError, "its own optimizer"),
        (lambda o: S.OneCycleLR(o, 1), ValueError, "total_steps"),
        (lambda o: S.OneCycleLR(fresh(optim.Adagrad), 1, 9), ValueError, "cycle_momentum=False"),
        (lambda o: S.StepLR(o, 1).load_state_dict({"last_epoch": 1, "base_lrs": [1]}), ValueError, "2 'base_lrs'"),
        (lambda o: S.StepLR(o, 1).load_state_dict({"last_epoch": -1, "base_lrs": [1, 1]}), ValueError, "last_epoch"),
    ],
)
def test_bad_arguments_change_no_rate(call, error, message):
    optimizer = fresh()
    with pytest.raises(error, match=message):
        call(optimizer)
    assert [group["lr"] for group in optimizer.param_groups] == [1, 3]


@pytest.mark.parametrize(
    "make",
    [
        lambda m: optim.Adagrad(m.parameters(), lr_decay=0.1),
        lambda m: optim.Adadelta(m.parameters()),
        lambda m: optim.RMSprop(m.parameters(), momentum=0.5, centered=True),
        lambda m: optim.Muon.for_model(m, weight_decay=0.1),
    ],
)
def test_a_scheduled_run_compiles_once_and_resumes_from_a_file(make, tmp_path):
    def start():
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).astype(tb.bfloat16)
        optimizer = make(model)
        return {"model": model, "optimizer": optimizer, "schedule": S.WarmupCosineLR(optimizer, 2, 6)}

    def train(run, steps):
        for _ in range(steps):
            for p in run["model"].parameters():
                p.grad = np.cos(np.arange(p.size) + run["schedule"].last_epoch).reshape(p.shape)
            run["optimizer"].step()
            run["schedule"].step()

    run, resumed = start(), start()
    train(run, 3)
    tb.save(tmp_path / "run", {name: part.state_dict() for name, part in run.items()})
    for name, state in tb.load(tmp_path / "run").items():
        resumed[name].load_state_dict(state)
    with tb.profile() as profile:
        train(run, 3)
    assert profile.compilations == 0
    train(resumed, 3)
    masters = ([state["master"].tolist() for state in each["optimizer"].state.values()] for each in (run, resumed))
    assert next(masters) == next(masters)
