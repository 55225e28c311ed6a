"""The search for rates within a budget."""

import numpy as np
import pytest
from support import ranks

import tabane as tb
from tabane import data, distributed, nn, optim, parallel
from tabane.adaptive import Channels, Pruning
from tabane.nn import functional as F
from tabane.train import Trainer

X = np.random.default_rng(0).normal(size=(512, 8)).astype(np.float32)
Y = (X[:, 0] * X[:, 1] > 0).astype(np.int64)


@pytest.fixture(autouse=True)
def _on_reference():
    with tb.device("reference"):
        yield


def mlp(first=128, second=128):
    tb.seed(0)
    return nn.Sequential(nn.Linear(8, first), nn.ReLU(), nn.Linear(first, second), nn.ReLU(), nn.Linear(second, 2))


def widths(model):
    return [model[0].out_features, model[2].out_features]


def needing(least, **options):
    """A search in which a model is good if it has so many hidden units."""
    return Pruning(X, score=lambda model: float(sum(widths(model)) >= least), retrain=lambda model: None, **options)


def verdicts(policy):
    return [each.action.split()[0] for each in policy.decisions if each.subject == "the model"]


def trainer_for(model, **share):
    def loss(x, y):
        return {"loss": F.cross_entropy(logits := model(x), y), "accuracy": (logits.argmax(axis=1) == y).mean()}

    loader = data.DataLoader(list(zip(X[:384], Y[:384])), batch_size=32, **share)
    return Trainer(model, loss, optim.Adam(model.parameters(), 0.01), loader, validation=[(X[384:], Y[384:])])


@pytest.mark.parametrize(("metric", "budget"), [("accuracy", 0.03), ("loss", 0.2)])
def test_a_trained_model_shrinks_within_the_budget(metric, budget):
    trainer_for(model := mlp()).fit(epochs=5, progress=False)
    before = model(X).numpy()
    policy = Pruning.with_trainer(X, trainer_for, epochs=2, metric=metric, budget=budget, speedup=3)
    small = policy.run(model)
    right = [np.mean(each(X[384:]).numpy().argmax(1) == Y[384:]) for each in (model, small)]
    assert right[0] > 0.85 and right[1] >= right[0] - 0.03
    assert policy.estimated_speedup >= 3 and np.prod(widths(small)) < 128 * 128 / 3
    assert (policy.original_score < 0) == (metric == "loss")
    np.testing.assert_array_equal(model(X), before)


def test_a_round_beyond_the_budget_is_undone_and_the_next_cuts_less():
    policy = needing(190, speedup=8, rounds=8)
    small = policy.run(mlp())
    assert 190 <= sum(widths(small)) < 190 + 16 and all(width % 16 == 0 for width in widths(small))
    assert verdicts(policy)[0] == "undo" and "accept" in verdicts(policy)
    assert "of the L1 norm" in policy.decisions[0].reason


def test_if_nothing_fits_the_model_comes_back_whole():
    policy, model = needing(256, rounds=20), mlp()
    np.testing.assert_array_equal(policy.run(model)(X), model(X))
    assert verdicts(policy)[-1] == "stop" and policy.steps_done < 6
    diverging = Pruning(X, score=lambda m: 1.0 if widths(m) == [128, 128] else np.nan, retrain=lambda m: None)
    assert widths(diverging.run(model)) == [128, 128]


def test_the_layer_with_idle_channels_gives_them_up():
    model = mlp()
    for p, axis in ((model[2].weight, 0), (model[4].weight, 1)):
        p.assign(p * np.expand_dims(np.arange(128) % 4 == 0, 1 - axis))
    assert widths(needing(0, speedup=2).run(model))[0] == 128
    assert widths(needing(0, speedup=2, keep=["4.*"]).run(model))[1] == 128


def test_widths_fill_vectors():
    assert widths(needing(0, rounds=10).run(mlp(12, 40))) == [12, 16]
    assert widths(needing(0, rounds=10, multiple=32).run(mlp(12, 100))) == [12, 32]


def test_a_search_resumes_from_its_state(tmp_path):
    def policy():
        return needing(100, rounds=5)

    whole, first, second = policy(), policy(), policy()
    expected = whole.run(mlp())
    for _ in zip(range(2), first.search(mlp())):
        tb.save(tmp_path / "state", first.state_dict())
    second.load_state_dict(tb.load(tmp_path / "state"))
    np.testing.assert_array_equal(second.run(mlp())(X), expected(X))
    assert second.decisions == whole.decisions and len(first.decisions) < len(whole.decisions)
    with pytest.raises(ValueError, match="cannot go on"):
        needing(100, budget=0.5).load_state_dict(first.state_dict())


def test_misuse_is_refused():
    for options in ({"budget": -1}, {"speedup": 0.5}, {"rounds": 0}, {"multiple": 0}, {"keep": ["fc"]}):
        with pytest.raises(ValueError, match=next(iter(options))):
            needing(0, **options).run(mlp())
    with pytest.raises(ValueError, match="finite"):
        Pruning(X, score=lambda model: np.nan, retrain=print).run(mlp())
    with pytest.raises(TypeError, match=r"policy\.run"), needing(0).step():
        pass


def search_on_each():
    rank, model = distributed.init().rank, parallel.shard(mlp(), "dp=2")

    def retrain(model):
        trainer_for(parallel.shard(model, "dp=2"), rank=rank, world_size=2).fit(epochs=1, progress=False)

    # Alone, rank 0 would accept every cut and rank 1 none.
    policy = Pruning(X[: 8 << 4 * rank], score=lambda m: rank * sum(widths(m)), retrain=retrain, budget=60)
    small = policy.run(model)
    with pytest.raises(ValueError, match="whole weights"):
        Channels(parallel.shard(mlp(), "dp=2,zero=3"), X)
    return list(map(str, policy.decisions)), widths(small), small(X[:2])


def test_ranks_agree():
    first, second = ranks.on_ranks(2, search_on_each, env={"TABANE_DEVICE": "reference"})
    assert first == second and 256 - 120 <= sum(first[1]) < 256
