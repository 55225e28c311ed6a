import itertools
import math
import re

import numpy as np
import pytest
from support.training import EPOCH, at_step, new_trainer

import tabane as tb
from tabane import nn, optim
from tabane.data import Arrays, DataLoader
from tabane.nn import functional as F
from tabane.optim import lr_scheduler as S
from tabane.runtime.counters import counters
from tabane.train import Checkpoint, Trainer, count_targets


def weights(model):
    return {name: x.numpy().tobytes() for name, x in model.state_dict().items()}


def scalar_model(value=1.0):
    model = nn.Module()
    model.w = nn.Parameter(value)
    return model


def bare_loop(parts, steps):
    def closure():
        loss = parts.loss_fn(*batch)
        parts.optimizer.zero_grad()
        loss.backward()
        return loss, nn.utils.clip_grad_norm_(parts.model.parameters(), 1.0)

    for batch in itertools.islice(parts.loader.forever(), steps):  # noqa: B007
        loss, norm = parts.optimizer.step(closure)
        parts.schedule.step()
    return loss.item(), norm.item()


@pytest.mark.parametrize("sam", [False, True])
def test_it_does_a_bare_loops_work_and_no_more(sam):
    bare = new_trainer(sam=sam)
    bare_loop(bare, 2)
    with tb.profile() as expected:
        loss, norm = bare_loop(bare, 6)
    trainer = new_trainer(sam=sam, validation=None)
    trainer.fit(2)
    with tb.profile() as actual:
        metrics = trainer.fit(8)
    assert weights(trainer.model) == weights(bare.model)
    assert (metrics["loss"], metrics["grad_norm"]) == (loss, norm)
    assert (actual.calls, actual.launches, actual.compilations) == (expected.calls, expected.launches, 0)


def test_pieces_weigh_as_much_as_their_tokens():
    model = scalar_model()
    losses, targets = np.float32([[8, 0, 0], [4, 4, 4], [9, 9, 9]]), np.array([[0, -100, -100], [0, 0, 0], [-100] * 3])

    def mean_loss(x, y):
        return (model.w * x * (y >= 0)).sum() / float((y >= 0).sum())

    loader, optimizer = DataLoader(Arrays(losses, targets)), optim.SGD(model.parameters(), lr=1.0)
    trainer = Trainer(model, mean_loss, optimizer, loader, accumulate=3)
    assert trainer.evaluate(DataLoader(loader.dataset)) == {"loss": 5}
    assert trainer.fit(epochs=1) == {"loss": 5, "lr": 1}
    assert model.w.item() == 1 - 5


@pytest.mark.parametrize("sam", [False, True])
def test_accumulating_ragged_examples_equals_one_batch(sam):
    rng = np.random.default_rng(0)
    sentences = [(rng.normal(size=(n, 4)), rng.integers(3, size=n)) for n in (1, 5, 2, 7, 3, 4)]

    def trained(batch_size, accumulate):
        tb.seed(0)
        model = nn.Linear(4, 3)

        def loss_fn(inputs, tags):
            return F.cross_entropy(tb.concat([model(x) for x in inputs]), np.concatenate(tags))

        optimizer = optim.SGD(model.parameters(), lr=0.5)
        optimizer = optim.SAM(optimizer, model, rho=0.5) if sam else optimizer
        loader = DataLoader(sentences, batch_size)
        metrics = Trainer(model, loss_fn, optimizer, loader, accumulate=accumulate, max_grad_norm=0.1).fit(3)
        return [metrics["loss"], metrics["grad_norm"], *model.weight.numpy().flat]

    with tb.device("reference"):
        assert trained(2, 3) == pytest.approx(trained(6, 1), rel=1e-4)


def test_a_piece_is_computed_before_the_next_is_recorded():
    model, launches = scalar_model(), []

    def loss_fn(x):
        launches.append(counters.launches)
        return (model.w * x).mean()

    loader = DataLoader(np.ones(3, np.float32))
    Trainer(model, loss_fn, optim.SGD(model.parameters()), loader, accumulate=3).fit(1)
    assert launches[0] < launches[1] < launches[2]


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ((np.zeros((2, 3)), np.array([[1, -100, 2], [0, -100, -100]])), 3),
        ((np.zeros((2, 3)), np.ones((2, 10))), 2),
        (([1, 2], [np.arange(3), np.arange(4)]), 7),
        ((["a", "tree", "each"],), 3),
        ((np.zeros((2, 5), int),), 2),
        (({"ids": np.zeros((2, 2)), "labels": np.array([[1, 1], [1, -100]]), "mask": np.ones((2, 2), int)},), 3),
    ],
)
def test_what_is_counted(fields, count):
    assert count_targets(*fields) == count


def test_evaluation_averages_every_metric_over_uneven_batches():
    model, rng = nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.5)), np.random.default_rng(0)
    x, y = rng.normal(size=(11, 4)), rng.integers(3, size=11)

    def loss_fn(x, y):
        logits = model(x)
        return {"loss": F.cross_entropy(logits, y), "accuracy": (logits.argmax(-1) == y).mean()}

    training, validation = (DataLoader(Arrays(x, y), 4) for _ in range(2))
    with tb.device("reference"):
        trainer = Trainer(
            model.to("reference"), loss_fn, optim.SGD(model.parameters()), training, validation=validation
        )
        metrics = trainer.fit(2)
    logits = x @ model[0].weight.numpy().T + model[0].bias.numpy()
    assert metrics["validation_loss"] == pytest.approx(np.mean(np.log(np.exp(logits).sum(1)) - logits[range(11), y]))
    assert metrics["validation_accuracy"] == pytest.approx(np.mean(logits.argmax(1) == y))
    assert "accuracy" in metrics and model[1].training


def test_evaluating_changes_nothing_in_training():
    def noisy_loss(x, y):
        return often.loss_fn(x + tb.random.normal(x.shape), y)

    seen = []
    often = new_trainer(evaluate_every=3, validation_fn=noisy_loss, callbacks=[lambda _, x: seen.append(dict(x))])
    often.fit(7)
    assert [i for i, x in enumerate(seen, 1) if "validation_loss" in x] == [3, 6, 7]
    never = new_trainer(validation=None)
    never.fit(7)
    assert weights(often.model) == weights(never.model)


def test_bfloat16_changes_the_loss_a_little():
    with tb.device("reference"):
        exact, rounded = (new_trainer(precision=x).fit(1)["loss"] for x in ("float32", "bfloat16"))
    assert 0 < abs(exact - rounded) < 0.02


def test_a_callback_stops_a_run_for_good(tmp_path):
    for _ in range(2):
        trainer = new_trainer()
        trainer.callbacks.append(at_step(4, trainer.stop))
        with trainer.resumable(tmp_path):
            assert "loss" in trainer.fit(epochs=2)
        assert trainer.steps_done == 4
    trainer.stopped = False
    trainer.fit(epochs=2)
    assert trainer.steps_done == 2 * EPOCH


def test_progress_is_printed_unless_it_is_turned_off(capsys):
    new_trainer().fit(20)
    out = capsys.readouterr().out
    assert len(re.findall(r"^step \d+/20  loss \d\.\d+  [\d,.]+ steps/s  [\d:]+ left$", out, re.M)) == 10
    assert "step 20  validation_loss" in out
    new_trainer().fit(3, progress=False)
    assert not capsys.readouterr().out


def test_a_loss_that_is_not_finite_names_its_step():
    model = scalar_model()
    loader = DataLoader(np.float32([1, 2, math.inf, 3]))
    with pytest.raises(FloatingPointError, match="step 3: the loss is inf"):
        Trainer(model, lambda x: (model.w * x).sum(), optim.SGD(model.parameters()), loader).fit(4)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: new_trainer(accumulate=0), "accumulate must be 1 or more"),
        (lambda: new_trainer(schedule=new_trainer().schedule), "another optimizer"),
        (lambda: new_trainer(precision="float16"), "float32, bfloat16 or auto"),
        (lambda: new_trainer(validation=None, evaluate_every=2), "give validation="),
        (lambda: new_trainer(validation=iter([])), "only once"),
        (lambda: new_trainer(validation=[]).evaluate(), "nothing to evaluate"),
        (lambda: new_trainer(validation_fn=lambda x, y: 1.0).evaluate(), "returns a Tensor"),
        (lambda: new_trainer(accumulate=2, count=lambda x, y: 0).fit(1), "batches of step 1 has a target"),
        (lambda: new_trainer(callbacks=[lambda _, x: x.update(note="hi")]).fit(1), "one number.*'note'"),
        (lambda: new_trainer().fit(3, epochs=1), "either steps or epochs"),
        (lambda: (x := new_trainer()).evaluate(x.loader), "move it on"),
        (lambda: Trainer(None, None, None, [1, 2]), "needs a DataLoader"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def scalar_trainer(make_schedule, **options):
    model = scalar_model()
    optimizer, loader = optim.SGD(model.parameters(), lr=0.1), DataLoader(np.float32([1, 2, 3]))
    return Trainer(
        model, lambda x: (model.w * x).sum(), optimizer, loader, schedule=make_schedule(optimizer), **options
    )


def test_a_metric_is_averaged_over_the_batches_that_give_it():
    def metrics(x):
        return {"loss": tb.tensor(x).sum(), "odd" if x[0] % 2 else "even": x[0]}

    trainer = scalar_trainer(lambda _: None, validation=list(np.float32([[1], [2], [9]])), validation_fn=metrics)
    assert trainer.evaluate() == {"loss": 4, "odd": 5, "even": 2}


@pytest.mark.parametrize(
    "make",
    [
        lambda o, x: S.OneCycleLR(o, 1, 10, pct_start=x),
        lambda o, x: S.SequentialLR(o, [S.LinearLR(o), S.ExponentialLR(o, x)], [5]),
    ],
)
def test_a_change_deep_in_a_schedule_is_refused(tmp_path, make):
    for _ in range(2):
        with scalar_trainer(lambda o: make(o, 0.3)).resumable(tmp_path):
            pass
    with (
        pytest.raises(ValueError, match=r"schedule .* was"),
        scalar_trainer(lambda o: make(o, 0.5)).resumable(tmp_path),
    ):
        pass


def test_a_checkpoint_makes_its_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Checkpoint.of({"model": scalar_model()}, 3).save("~/runs/best")
    assert Checkpoint.load(tmp_path / "runs/best").step == 3
