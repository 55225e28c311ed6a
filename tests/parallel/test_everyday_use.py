"""What people do around a sharded model gives one process's answer, or is refused. One launch runs all the parts."""

import copy
import pickle

import numpy as np
import pytest
from support.ranks import attempt, on_ranks

import tabane as tb
from tabane import distributed, nn, optim, parallel

PARTS = []
X = np.random.default_rng(0).normal(size=(4, 4)).astype("f4")


def part(function):
    PARTS.append(function)
    return function


def mlp(layout=None, dropout=0.0):
    tb.seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4), nn.Dropout(dropout))
    return parallel.shard(model, layout) if layout else model


def assert_close(found, expected):
    np.testing.assert_allclose(found.numpy(), expected.numpy(), 1e-4, 1e-6)


def assert_same_weights(shared, alone):
    for name, x in parallel.whole_state_dict(shared).items():
        assert_close(x, alone.state_dict()[name])


@part
def gradients_of_inputs():
    """They are whole, and one rank alone can read them."""

    def gradients(model):
        x = nn.Parameter(X)
        model(x).sum().backward()
        return x.grad, tb.grad(lambda x: model(x).sum())(X)

    for layout in ("tp=2", "tp=2,sp=1", "zero=3"):
        for is_trained in (True, False):
            found, expected = (gradients(mlp(each).requires_grad_(is_trained)) for each in (layout, None))
            for pair in zip(found, expected) if distributed.init().rank else ():
                assert_close(*pair)


@part
def weights_that_would_not_be_trained_together():
    with pytest.raises(tb.GradientError, match=r"0\.\w+ was used outside"):
        mlp("tp=2")[0](X).sum().backward()
    model = mlp("zero=3")
    with pytest.raises(tb.GradientError, match=r"2\.weight was used outside"):
        (model[2].weight.sum() + model(X).sum()).backward()
    model = mlp("dp=2")
    model(X).sum().backward()
    model.append(nn.Linear(4, 1))
    with pytest.raises(ValueError, match=r"4\.weight joined the model after shard"):
        model(X)


@part
def copies_use_their_own_weights():
    model = mlp("zero=1")
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    nn.init.zeros_(model[2].weight)
    for each in copies:
        assert_close(each(X), mlp()(X))


@part
def what_came_before_sharding():
    model, rank = mlp(), distributed.init().rank
    model.scale = nn.Buffer(tb.full((2,), 1.0 + rank))
    model(X + rank).sum().backward()
    parallel.shard(model, "zero=1")
    assert model.scale.tolist() == [1, 1]
    assert all(p.grad is None for p in model.parameters())


@part
def partners_with_other_seeds_or_batches():
    rank = distributed.init().rank
    for layout in ("tp=2", "pp=2"):
        with pytest.raises(ValueError, match="must pass the same batch"), tb.no_grad():
            mlp(layout)(X + rank)
        found = []
        for model, seed in ((mlp(layout, 0.5), rank), (mlp(None, 0.5), 0)):
            tb.seed(seed)
            found += parallel.backward(model, lambda x, model=model: model(x).sum(), [X])
        assert_close(*found)


@part
def ranks_with_three_and_four_micro_batches():
    def trained(layout, batches, share):
        model = mlp(layout)
        parallel.backward(model, lambda x: model(x).sum(), batches, [share] * len(batches))
        optim.SGD(model.parameters(), 0.01).step()
        return model

    batches = [X * i for i in range(7)]
    own = batches[distributed.init().rank :: 2]
    for zero in range(3):
        assert_same_weights(trained(f"zero={zero}", own, 2.0), trained(None, batches, 1.0))
    with pytest.raises(ValueError, match="as many micro-batches, got 3 and 4"):
        trained("zero=3", own, 2.0)


@part
def split_weights_do_not_disturb_other_reads():
    model = mlp("zero=3")
    model(X)
    model.requires_grad_(False)
    unreadable = [model[0].bias * 2 for _ in range(100)]
    assert (tb.asarray(np.ones(8, "f4")) * 2).tolist() == [2] * 8
    with pytest.raises(tb.TraceError, match="whole_state_dict"):
        unreadable[0].numpy()


@part
def two_sharded_models():
    both = [nn.Sequential(mlp(first), mlp(second)) for first, second in (("tp=2", "zero=3"), (None, None))]
    for model in both:
        model(X).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optim.SGD(model.parameters(), 0.1).step()
    assert_same_weights(*both)


@part
def dropout_between_recurrent_layers():
    x, rank, found = np.stack([X, -X]), distributed.init().rank, []
    for is_shared in (True, False):
        tb.seed(0)
        model = nn.GRU(4, 4, 2, batch_first=True, dropout=0.5)
        found.append(parallel.shard(model, "dp=2")(x[rank, None])[0][0] if is_shared else model(x)[0][rank])
    assert_close(*found)


@part
def pipedream_with_a_weight_that_the_first_call_did_not_use():
    model = mlp()
    model.scale = nn.Parameter(tb.ones(()))
    optimizer = optim.SGD(parallel.shard(model, "pp=2,schedule=pipedream").parameters(), 0.1)
    with tb.no_grad():
        total = model(X).sum()
    parallel.backward(model, lambda x: model(x).sum() * model.scale, [X], update=optimizer.step)
    assert_close(parallel.whole_state_dict(model)["scale"], 1 - 0.1 * total)


@part
def changing_gradients_and_weights():
    pair = mlp("zero=1"), mlp()
    for model in pair:
        model(X).sum().backward()
        for p in model.parameters():
            p.grad = p.grad * 0.5
        optim.SGD(model.parameters(), 0.1).step()
    assert_same_weights(*pair)
    model = mlp("tp=2")
    with pytest.raises(tb.TraceError, match=r"cannot assign its weight 0\.bias"):
        parallel.across(model, lambda: (model[0].bias.assign(tb.zeros(8)), model(X))[1])()


@part
def a_stage_keeps_only_its_own_optimizer_state():
    model = mlp()
    optimizer = optim.Adam(model.parameters())
    for layout in (None, "pp=2"):
        parallel.backward(parallel.shard(model, layout) if layout else model, lambda x: model(x).sum(), [X])
        optimizer.step()
    assert len(optimizer.state) == 2


@part
def steps_that_would_silently_do_nothing():
    model = mlp("pp=2").requires_grad_(False)
    with pytest.raises(tb.GradientError, match="nothing to differentiate"):
        parallel.backward(model, lambda x: model(x).sum(), [X])
    bias = mlp("zero=1")[0].bias
    with pytest.raises(tb.TraceError, match="leave out atomic=True"):
        tb.compile(lambda: bias.assign(bias * 0.5), atomic=True)()


@part
def buffers_change_once_or_not_at_all():
    model, calls = mlp("tp=2"), nn.Buffer(tb.zeros(()))
    parallel.across(model, lambda: (calls.assign(calls + 1), model(X))[1])()
    assert calls.item() == 1
    model = parallel.shard(mlp().append(nn.BatchNorm1d(4)), "pp=2")
    with pytest.raises(ValueError, match="cannot update buffers"):
        parallel.backward(model, lambda x: model(x).sum(), [X])
    assert not model[4].running_mean.numpy().any()


def all_parts():
    for each in PARTS:
        each()


def test_on_two_ranks():
    on_ranks(2, all_parts)


class Branches(nn.Module):
    def __init__(self):
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def forward(self, x, choice):
        return self.experts[choice](x)


def different_branches():
    parallel.shard(Branches(), "zero=3")(X, distributed.init().rank)


def test_ranks_that_gather_different_weights_fail_by_name():
    done = attempt(2, different_branches)
    assert done.returncode
    assert "experts.0." in done.stderr
    assert "experts.1." in done.stderr
