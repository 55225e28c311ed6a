import math

import ml_dtypes
import numpy as np
import pytest
from support import rated
from support.ranks import attempt, on_ranks

import tabane as tb
from tabane import adaptive, distributed, ir, models, nn, optim
from tabane.devices.cpu import CpuDevice
from tabane.devices.cpu.target import Target
from tabane.ir.rounding import ROUND_TO_FLOAT8
from tabane.ir.types import Type
from tabane.nn import functional as F
from tabane.tensors.recording import apply


@pytest.fixture(autouse=True)
def integers():
    with tb.device(rated.with_integers()):
        yield


def distance(found, expected):
    return np.linalg.norm(np.asarray(found) - expected) / np.linalg.norm(expected)


def gradients(model, loss_of, policy=None):
    model.zero_grad()
    with policy.step() if policy else tb.enable_grad():
        (loss := loss_of()).backward()
    return loss.item(), np.concatenate([p.grad.numpy().ravel() for p in model.parameters() if p.grad is not None])


def with_widths(model, *names, history=(1, 1, 1)):
    policy = adaptive.AutoPrecision(model)
    layers = [[name, names, [history]] for name, p in model.named_parameters() if p.ndim > 1]
    policy.load_state_dict(policy.state_dict() | {"layers": layers, "next_probe": 10**6})
    return policy


def mlp():
    model = nn.Sequential(nn.Linear(24, 64), nn.Tanh(), nn.Linear(64, 5))
    x, y = tb.random.normal((48, 24)), tb.random.normal((48, 5))
    return model, lambda: F.mse_loss(model(x), y)


def compiled_llama():
    model = models.Llama(models.LlamaConfig(vocabulary=40, layers=1, width=32, heads=2, hidden=48, z_loss=1e-4))
    ids, loss = np.random.default_rng(0).integers(40, size=(2, 4, 16)), tb.compile(model.loss)
    return model, lambda: loss(*ids)


def cnn():
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.Tanh(), nn.ConvTranspose2d(8, 8, 2, 2), nn.Conv2d(8, 8, 3, groups=8))
    x = tb.random.normal((6, 4, 7, 7))
    return model, lambda: (model(x) ** 2).mean()


def experts():
    model, x = nn.Sequential(nn.Linear(16, 16), nn.MixtureOfExperts(16, 24, 4, 4)), tb.random.normal((40, 16))
    return model, lambda: ((model(x)[0] - x) ** 2).mean()


class Bare(nn.Module):
    """Its weights are used through views, and on either side."""

    def __init__(self):
        self.w, self.v = nn.Parameter(tb.random.normal((40, 16)) / 4), nn.Parameter(tb.random.normal((9, 32)) / 6)

    def forward(self, x):
        return self.v @ tb.tanh(x @ self.w[:32].T).T


def bare():
    model, x = Bare(), tb.random.normal((20, 16))
    return model, lambda: (model(x) ** 2).mean()


def one_by_one():
    (model, _), xs = mlp(), list(np.random.default_rng(0).normal(size=(40, 24)).astype(np.float32))
    return model, lambda: tb.stack([(model(x) ** 2).sum() for x in xs]).mean()


def ragged():
    (model, _), rng = mlp(), np.random.default_rng(0)
    xs = [rng.normal(size=(n, 24)).astype(np.float32) for n in range(2, 14)]
    return model, lambda: tb.stack([(model(x) ** 2).sum() for x in xs]).mean()


def hidden_batch():
    (model, _), x = mlp(), tb.batched(tb.random.normal((40, 24)))
    return model, lambda: (model(x) ** 2).sum().batch_mean()


PROGRAMS = [mlp, compiled_llama, cnn, experts, bare, one_by_one, ragged, hidden_batch]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_probe_is_exact_and_the_next_step_is_narrow(program):
    model, loss_of = program()
    policy, (loss, exact) = adaptive.AutoPrecision(model, tolerance=1), gradients(model, loss_of)
    probed_loss, probed = gradients(model, loss_of, policy)
    assert probed_loss == pytest.approx(loss, rel=1e-6) and distance(probed, exact) < 1e-5
    assert any("int8" in widths for widths in policy.widths.values())
    assert 5e-4 < distance(gradients(model, loss_of, policy)[1], exact) < 0.05
    assert distance(gradients(model, loss_of)[1], exact) < 1e-6


@pytest.mark.parametrize("program", PROGRAMS)
def test_float8_runs_every_program(program):
    with tb.device(rated.with_float8()):
        model, loss_of = program()
        policy, exact = adaptive.AutoPrecision(model, tolerance=10), gradients(model, loss_of)[1]
        found = [gradients(model, loss_of, policy)[1] for _ in range(3)]
    assert any("float8" in widths for widths in policy.widths.values())
    assert all(5e-3 < distance(each, exact) < 0.2 for each in found[1:])


@pytest.mark.parametrize("narrow", ["int8", "bfloat16", "float8"])
@pytest.mark.parametrize("role", range(3))
@pytest.mark.parametrize("on_the_left", [False, True])
def test_each_product_has_a_width_of_its_own(role, narrow, on_the_left):
    layer, rng = nn.Linear(32, 24, bias=False), np.random.default_rng(0)
    w, (x, g) = layer.weight.numpy(), (rng.normal(size=(16, n)).astype(np.float32) for n in (32, 24))
    policy = with_widths(layer, *(narrow if i == role else "float32" for i in range(3)), history=(4, 0.2, 4))
    given = tb.tensor(x, requires_grad=True)
    with policy.step():
        (y := (layer.weight @ given.T).T if on_the_left else layer(given)).backward(tb.tensor(g))
    errors = [distance(*pair) for pair in ((y.numpy(), x @ w.T), (given.grad, g @ w), (layer.weight.grad, g.T @ x))]
    assert [error > 1e-4 for error in errors] == [i == role for i in range(3)] and max(errors) < 0.1


def test_the_error_is_measured_against_the_noise():
    layer, rng = nn.Linear(32, 24, bias=False), np.random.default_rng(0)
    x, g = (rng.normal(size=(256, n)).astype(np.float32) for n in (32, 24))

    def width_for(cotangent):
        policy = adaptive.AutoPrecision(layer)
        with policy.step():
            layer(x).backward(tb.tensor(cotangent))
        return policy.widths["weight"][2]

    assert width_for(g) == "int8"
    # Two halves that nearly agree have hardly any noise.
    x[128:], g[128:] = x[:128], g[:128]
    assert width_for(g + 0.05 * rng.normal(size=g.shape)) == "bfloat16"
    assert width_for(g + 0.001 * rng.normal(size=g.shape)) == "float32"


@pytest.mark.parametrize("name", ["reference", "cpu"])
def test_a_width_that_is_not_faster_is_never_chosen(name):
    with tb.device(name):
        model = nn.Linear(3, 2)
        policy = adaptive.AutoPrecision(model, tolerance=100)
        gradients(model, lambda: (model(tb.random.normal((4, 3))) ** 2).mean(), policy)
    assert policy.widths == {"weight": ("float32",) * 3} and not policy.decisions


def test_the_cpu_offers_only_the_widths_that_it_has():
    plain = Target("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2")
    node = ir.matmul(*[ir.placeholder(Type((512, 512), tb.float32))] * 2)
    without, with_ = (CpuDevice("x", plain._replace(features=plain.features + more)) for more in ("", ",+avxvnni"))
    assert without.product_time(node, tb.int8) == with_.product_time(node, tb.bfloat16) == math.inf
    assert with_.product_time(node, tb.int8) < with_.product_time(node, None) / 2


def train_with_outliers(policy_for, steps=200):
    """From step 20 on, a channel that no weight reads holds a huge number, so 8 bits leave nothing of the others."""
    tb.seed(0)
    layer, rng = nn.Linear(33, 8), np.random.default_rng(0)
    truth, mask = rng.normal(size=(32, 8)), np.arange(33) < 32
    layer.weight.assign(layer.weight * mask)
    optimizer, policy = optim.SGD(layer.parameters(), 0.3), policy_for(layer)
    for step in range(steps):
        x = rng.normal(size=(64, 32))
        y = x @ truth + 0.1 * rng.normal(size=(64, 8))
        with policy.step():
            loss = F.mse_loss(layer(np.c_[x, np.full(64, 2000.0 * (step >= 20))]), tb.tensor(y))
            optimizer.zero_grad()
            loss.backward()
            layer.weight.grad = layer.weight.grad * mask
            optimizer.step()
    return loss.item(), policy


def test_a_run_that_breaks_in_8_bits_widens_and_converges():
    assert train_with_outliers(lambda layer: with_widths(layer, "int8", "int8", "int8"))[0] > 1
    loss, policy = train_with_outliers(adaptive.AutoPrecision)
    forward = [(x.step, x.action) for x in policy.decisions if x.subject == "weight, forward"]
    assert forward[0] == (1, "from float32 to int8") and forward[1][0] == 26 and forward[1][1].startswith("from int8")
    assert loss < 0.015  # the noise alone gives 0.01


def test_a_weight_is_quantised_once_for_each_of_its_values():
    layer, x = nn.Linear(32, 16, bias=False), tb.random.normal((8, 32))
    policy = with_widths(layer, "int8", "int8", "int8")

    def run():
        with tb.profile() as profile, policy.step(), tb.no_grad():
            return layer(x).numpy(), profile

    tb.eval(x, layer.weight)
    (first, made), (second, reused) = run(), run()
    assert (first == second).all() and reused.launches < made.launches
    layer.weight.assign(-layer.weight)
    np.testing.assert_allclose(run()[0], -first, rtol=1e-6)


def test_the_update_stays_in_place():
    model, loss_of = mlp()
    policy, optimizer = with_widths(model, "int8", "int8", "int8"), optim.Adam(model.parameters())
    for _ in range(3):
        with tb.profile() as profile, policy.step():
            optimizer.zero_grad()
            loss_of().backward()
            optimizer.step()
    assert not profile.forced_copies


@pytest.mark.parametrize("dtype", ROUND_TO_FLOAT8)
def test_float8_rounding_is_that_of_ml_dtypes(dtype):
    grid = np.arange(128, dtype=np.uint8).view(dtype).astype(np.float32)
    grid = grid[np.isfinite(grid)]
    ties = (grid[1:] + grid[:-1]) / 2
    x = np.concatenate(
        [grid, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [1e9, np.inf, np.nan]], dtype="f"
    )
    x, largest = np.concatenate([x, -x]), float(ml_dtypes.finfo(dtype).max)
    found = apply(lambda node: ROUND_TO_FLOAT8[dtype](node), [tb.tensor(x)]).numpy()
    np.testing.assert_array_equal(found, x.clip(-largest, largest).astype(dtype).astype(np.float32))


def test_float8_scales_come_from_earlier_steps():
    layer, rng = nn.Linear(32, 24, bias=False), np.random.default_rng(0)
    w, (x, g) = layer.weight.numpy(), (rng.normal(size=(16, n)).astype(np.float32) for n in (32, 24))
    policy = with_widths(layer, "float8", "float8", "float8", history=(4, 0.2, 4))

    def errors(size):
        layer.zero_grad()
        with policy.step():
            (y := layer(size * x)).backward(tb.tensor(size * g))
        return distance(y.numpy(), size * x @ w.T), distance(layer.weight.grad, size**2 * g.T @ x)

    assert max(errors(1)) < 0.1 and min(errors(100)) > 0.5 and max(errors(100)) < 0.1
    peaks = policy.state_dict()["layers"][0][2][0]
    np.testing.assert_allclose(peaks, [100 * abs(x).max(), abs(w).max(), 100 * abs(g).max()], rtol=1e-6)


def test_a_saved_policy_goes_on_with_the_same_bits(tmp_path):
    model, loss_of = mlp()
    policy, resumed = (adaptive.AutoPrecision(model, every=3) for _ in range(2))
    gradients(model, loss_of, policy)
    tb.save(tmp_path / "policy", policy.state_dict())
    resumed.load_state_dict(tb.load(tmp_path / "policy"))
    assert resumed.decisions == policy.decisions != []
    for _ in range(4):
        np.testing.assert_array_equal(gradients(model, loss_of, resumed)[1], gradients(model, loss_of, policy)[1])


@pytest.mark.parametrize("options", [{"tolerance": 0}, {"tolerance": math.nan}, {"every": 0}])
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        adaptive.AutoPrecision(nn.Linear(2, 2), **options)


def train_on_ranks(layout, tolerance):
    tb.seed(0)
    model = models.Llama(models.LlamaConfig(vocabulary=40, layers=2, width=32, heads=2, hidden=48))
    sharing = tb.parallel.sharing_of(tb.parallel.shard(model, layout))
    type(sharing).crosses_nodes = True
    optimizer, policy = optim.SGD(model.parameters(), 0.1), adaptive.AutoPrecision(model, tolerance=tolerance)
    rng, sent = np.random.default_rng(sharing.mesh.coordinates["dp"]), []
    for _ in range(4):
        with policy.step():
            optimizer.zero_grad()
            batches = [tuple(x) for x in rng.integers(40, size=(2, 2, 4, 16))]
            loss = tb.parallel.backward(model, model.loss, batches)[0].item()
            optimizer.step()
        sent.append(sum(distributed.traffic.values()))
    return {"loss": loss, "decisions": policy.decisions, "sent": sent[-1] - sent[-2]}


def both_ways(layout):
    with tb.device(rated.with_integers()):
        return train_on_ranks(layout, 1e-9), train_on_ranks(layout, 0.3)


@pytest.mark.parametrize("layout", ["dp=2", "zero=3", "tp=2"])
def test_ranks_agree(layout):
    (wide, narrow), (_, other) = on_ranks(2, both_ways, layout)
    assert not wide["decisions"] and narrow["decisions"] == other["decisions"]
    assert sum("to int8" in action for *_, action, _ in narrow["decisions"]) > 30
    assert 0 < abs(narrow["loss"] - wide["loss"]) < 0.01
    if layout == "dp=2":
        assert narrow["sent"] / wide["sent"] == pytest.approx(0.5, abs=0.01)


def test_a_pipeline_is_refused():
    assert "cannot probe the stages of pp=2" in attempt(2, both_ways, "pp=2").stderr


def test_a_product_of_zeros_or_a_step_without_gradients_proves_nothing():
    model, loss_of = mlp()
    policy = adaptive.AutoPrecision(model, every=1)
    with policy.step():
        loss_of().item()
    assert not policy.decisions
    nn.init.zeros_(model[2].weight)
    gradients(model, loss_of, policy)
    assert policy.widths == {"0.weight": ("int8", "float32", "float32"), "2.weight": ("float32", "float32", "int8")}


def test_autocast_can_exempt_a_layer_and_does_not_reach_a_probe():
    (model, _), x = mlp(), tb.random.normal((48, 24))

    def loss_of(outer):
        with outer:
            hidden = model[0](x)
        with tb.autocast(enabled=False):
            return (model[2](hidden) ** 2).mean()

    policy, exact = adaptive.AutoPrecision(model), gradients(model, lambda: loss_of(tb.enable_grad()))[1]
    assert distance(gradients(model, lambda: loss_of(tb.autocast()), policy)[1], exact) < 1e-6
    assert list(policy.widths) == ["0.weight"]
