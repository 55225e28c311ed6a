import numpy as np
import pytest
from support.ranks import on_ranks

import tabane as tb
from tabane import adaptive, distributed, models, nn, optim
from tabane.data import Arrays, DataLoader
from tabane.nn import functional as F
from tabane.train import Trainer

STEPS = 300
X = np.random.default_rng(0).normal(size=(512, 16)).astype(np.float32)
Y = np.random.default_rng(1).normal(X / 2).astype(np.float32)


class Backwards(nn.Module):
    """Its layers are defined in another order than they are used."""

    def __init__(self):
        self.out, self.unused = nn.Linear(16, 16), nn.Linear(2, 2)
        self.middle, self.norm, self.first = nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Linear(16, 16)

    def forward(self, x):
        return self.out(tb.tanh(self.middle(tb.tanh(self.norm(self.first(x))))))


def trainer_for(model, optimizer=None, drift=1, **options):
    loader = DataLoader(Arrays(X, Y), 16, shuffle=True)
    optimizer = optimizer or optim.Adam(model.parameters(), 0.02)
    policy = adaptive.GradientSkip(model, optimizer, STEPS, stages=3, drift=drift, **options)
    return Trainer(model, lambda x, y: F.mse_loss(model(x), y), optimizer, loader, policies=[policy]), policy


@pytest.mark.parametrize("compiled", [False, True])
def test_stages_follow_the_order_of_use(compiled):
    model = Backwards()
    model.forward = tb.compile(model.forward) if compiled else model.forward
    trainer, policy = trainer_for(model)
    trainer.fit(1, progress=False)
    layers = [sorted({name.split(".")[0] for name in stage}) for stage in policy.stages]
    assert layers == [["first", "norm"], ["middle"], ["out"]]


def test_a_stage_fades_and_then_costs_nothing():
    model, plain = Backwards(), Backwards()
    plain.load_state_dict(model.state_dict())
    (trainer, policy), moves, launches = trainer_for(model), [], []
    for step in range(1, STEPS + 1):
        before = model.first.weight.numpy()
        with tb.profile() as profile:
            trainer.fit(step, progress=False)
        moves.append(np.linalg.norm(model.first.weight.numpy() - before))
        launches.append(profile.launches)
    start, end = (x.step for x in policy.decisions if "stage 1" in x.subject)
    assert end - start == round(policy.fade * STEPS) and policy.frozen == 2 and end >= policy.span[0] * STEPS
    assert np.mean(moves[start : start + 10]) > 10 * np.mean(moves[end - 5 : end]) > 0 == max(moves[end:])
    assert launches[-1] < launches[end + 1] < launches[start]
    assert set(trainer.optimizer.state) == set(model.out.parameters()) and model.first.weight.grad is None
    assert model.norm.num_batches_tracked.item() == end and model.norm.training

    baseline = trainer_for(plain, drift=-1)[0]
    baseline.fit(STEPS, progress=False)
    assert trainer.evaluate([(X, Y)])["loss"] < 1.01 * baseline.evaluate([(X, Y)])["loss"]


def test_a_stage_is_kept_while_it_still_learns():
    slow, quick = Backwards(), Backwards()
    pairs = trainer_for(slow, optim.SGD(slow.parameters(), 0.001, 0.9), drift=0.1), trainer_for(quick, drift=0.1)
    for trainer, _ in pairs:
        trainer.fit(STEPS, progress=False)
    assert all(p.requires_grad for p in slow.parameters()) and not quick.first.weight.requires_grad


@pytest.mark.parametrize("stop", [30, 70, 150, 290])
def test_a_resumed_run_has_the_same_bits(tmp_path, stop):
    def run(folder, *stops):
        for steps in stops:
            tb.seed(0)
            trainer, policy = trainer_for(model := Backwards())
            with trainer.resumable(tmp_path / folder):
                trainer.fit(steps, progress=False)
        return model.state_dict(), policy.decisions

    (whole, decisions), (resumed, same) = run("whole", STEPS), run("resumed", stop, STEPS)
    assert decisions == same and len(decisions) == 4
    for name in whole:
        np.testing.assert_array_equal(whole[name].numpy(), resumed[name].numpy())


@pytest.mark.parametrize("options", [{"fade": 2}, {"span": (0.9, 0.1)}, {"drift": 3}])
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        trainer_for(Backwards(), **options)


def train_on_ranks(layout):
    tb.seed(0)
    model = models.Llama(models.LlamaConfig(vocabulary=20, layers=2, width=16, heads=2, hidden=32))
    if layout:
        tb.parallel.shard(model, layout)
    mesh, optimizer = layout and tb.parallel.sharing_of(model).mesh, optim.SGD(model.parameters(), 0.1, 0.5)
    policy, sent = adaptive.GradientSkip(model, optimizer, 100, stages=2, drift=1), []
    own = slice(mesh.coordinates["dp"], None, mesh.sizes["dp"]) if mesh else slice(None)
    for batch in np.random.default_rng(0).integers(20, size=(100, 2, 2, 2, 8)):
        with policy.step():
            optimizer.zero_grad()
            tb.parallel.backward(model, model.loss, [tuple(x[:, own]) for x in batch])
            optimizer.step()
        sent.append(sum(distributed.traffic.values()))
    weights = np.concatenate([x.numpy().ravel() for x in tb.parallel.whole_state_dict(model).values()])
    return {"decisions": [x[:4] for x in policy.decisions], "weights": weights, "sent": np.diff(sent)[[5, -2]]}


@pytest.mark.parametrize("layout", ["dp=2", "zero=2", "zero=3", "tp=2", "pp=2"])
def test_ranks_agree_with_one_process(layout):
    alone, (first, second) = train_on_ranks(None), on_ranks(2, train_on_ranks, layout)
    assert first["decisions"] == second["decisions"] == [list(x) for x in alone["decisions"]] != []
    np.testing.assert_allclose(first["weights"], alone["weights"], atol=1e-4)
    assert second["sent"][1] < second["sent"][0]


def test_a_thawed_stage_learns_again():
    trainer, policy = trainer_for(model := Backwards())
    trainer.fit(STEPS, progress=False)
    before = model.first.weight.numpy()
    assert policy.frozen == 2 and model.first.weight.is_trained
    F.mse_loss(model.requires_grad_(True)(X), Y).backward()
    trainer.optimizer.step()
    assert np.abs(model.first.weight.numpy() - before).max() == pytest.approx(0.02, rel=0.01)  # Adam's first step


def test_stages_are_found_in_float64_and_after_a_step_without_gradients():
    model = Backwards().astype(tb.float64)
    policy = trainer_for(model)[1]
    for mode in (tb.no_grad(), tb.enable_grad()):
        with policy.step(), mode:
            model(tb.tensor(X, tb.float64))
    assert len(policy.stages) == 3
