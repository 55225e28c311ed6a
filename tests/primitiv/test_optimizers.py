import numpy as np
import pytest

import tabane as tb
from tabane.primitiv import Model, Optimizer, Parameter, initializers, optimizers, tensor_functions as tF


class PythonAdam(Optimizer):
    def __init__(self, alpha):
        self.alpha = alpha

    def configure_parameter(self, param):
        for name in ("Adam.m1", "Adam.m2"):
            if name not in param.stats:
                param.add_stats(name, param.shape())

    def update_parameter(self, scale, param):
        t, g, stats = self.get_epoch() + 1, param.gradient, param.stats
        stats["Adam.m1"] = 0.5 * stats["Adam.m1"] + 0.5 * g
        stats["Adam.m2"] = 0.75 * stats["Adam.m2"] + 0.25 * g * g
        mean, square = stats["Adam.m1"] / (1 - 0.5**t), stats["Adam.m2"] / (1 - 0.75**t)
        param.value -= scale * self.alpha * mean / (tF.sqrt(square) + 0.125)

    def get_configs(self):
        return {"PythonAdam.version": 3}, {"PythonAdam.alpha": self.alpha}

    def set_configs(self, uint_configs, float_configs):
        self.alpha = float_configs["PythonAdam.alpha"]


class DoubledMomentum(optimizers.MomentumSGD):
    def update_parameter(self, scale, param):
        super().update_parameter(2 * scale, param)


def sgd(p, g, stats, s, t):
    p -= s * 0.25 * g


def momentum(p, g, stats, s, t):
    stats["MomentumSGD.m"] = 0.5 * stats.get("MomentumSGD.m", 0) - s * 0.25 * g
    p += stats["MomentumSGD.m"]


def adam(p, g, stats, s, t):
    m1 = stats["Adam.m1"] = 0.5 * stats.get("Adam.m1", 0) + 0.5 * g
    m2 = stats["Adam.m2"] = 0.75 * stats.get("Adam.m2", 0) + 0.25 * g * g
    p -= s * 0.25 * (m1 / (1 - 0.5**t)) / (np.sqrt(m2 / (1 - 0.75**t)) + 0.125)


def adagrad(p, g, stats, s, t):
    m = stats["AdaGrad.m"] = stats.get("AdaGrad.m", 0) + g * g
    p -= s * 0.25 * g / (np.sqrt(m) + 0.125)


def rmsprop(p, g, stats, s, t):
    m = stats["RMSProp.m"] = 0.75 * stats.get("RMSProp.m", 0) + 0.25 * g * g
    p -= s * 0.25 * g / (np.sqrt(m) + 0.125)


def adadelta(p, g, stats, s, t):
    m1 = stats.get("AdaDelta.m1", 0)
    m2 = stats["AdaDelta.m2"] = 0.75 * stats.get("AdaDelta.m2", 0) + 0.25 * g * g
    d = g * np.sqrt((m1 + 0.125) / (m2 + 0.125))
    stats["AdaDelta.m1"] = 0.75 * m1 + 0.25 * d * d
    p -= s * d


@pytest.mark.parametrize(("decay", "threshold"), [(0, 0), (0.1, 0), (0.1, 2)])
@pytest.mark.parametrize(
    ("make", "rule"),
    [
        (lambda: optimizers.SGD(0.25), sgd),
        (lambda: optimizers.MomentumSGD(0.25, 0.5), momentum),
        (lambda: DoubledMomentum(0.125, 0.5), momentum),
        (lambda: optimizers.Adam(0.25, 0.5, 0.75, 0.125), adam),
        (lambda: PythonAdam(0.25), adam),
        (lambda: optimizers.AdaGrad(0.25, 0.125), adagrad),
        (lambda: optimizers.RMSProp(0.25, 0.75, 0.125), rmsprop),
        (lambda: optimizers.AdaDelta(0.75, 0.125), adadelta),
    ],
)
def test_updates_follow_the_formulas(make, rule, decay, threshold):
    rng, optimizer, model = np.random.default_rng(0), make(), Model()
    params = model.a, model.b = [Parameter(dims, initializers.Normal(0, 1)) for dims in ([2, 3], [])]
    values, stats = [np.array(p.value.to_list()) for p in params], [{}, {}]
    optimizer.add(model, model.a)
    optimizer.set_weight_decay(decay)
    optimizer.set_gradient_clipping(threshold)
    for t, size in enumerate([3, 0.1, 0, 3], 1):  # clipped, not clipped, and with no gradient at all
        gradients = [size * rng.normal(size=len(x)) for x in values]
        optimizer.reset_gradients()
        for param, g in zip(params, gradients if size else []):
            param.gradient.reset_by_vector(g)
        optimizer.set_learning_rate_scaling(1 / t)
        optimizer.update()

        gradients = [g + decay * x for g, x in zip(gradients, values)]
        norm = np.linalg.norm(np.concatenate(gradients))
        for param, x, g, state in zip(params, values, gradients, stats):
            g *= threshold / norm if 0 < threshold < norm else 1
            rule(x, g, state, 1 / t, t)
            for found, expected in [
                (param.value, x),
                (param.gradient, g),
                *((param.stats[k], state[k]) for k in state),
            ]:
                np.testing.assert_allclose(found.to_list(), expected, rtol=1e-4, atol=1e-6)
        assert optimizer.get_epoch() == t


def test_an_update_is_one_call_and_new_settings_compile_nothing():
    params, optimizer = [Parameter([3], initializers.Constant(1)) for _ in range(3)], optimizers.Adam()
    optimizer.add(*params)
    for step in range(1, 5):
        for setter in (
            optimizer.set_weight_decay,
            optimizer.set_gradient_clipping,
            optimizer.set_learning_rate_scaling,
        ):
            setter(1 / step)
        for param in params:
            param.gradient.reset_by_vector([1, 2, 3])
        with tb.profile() as profile:
            optimizer.update()
    assert (profile.calls, profile.compilations) == (1, 0)


def test_a_parameter_that_starts_afresh_is_still_updated():
    param, optimizer = Parameter([2], initializers.Constant(0)), optimizers.MomentumSGD(1)
    optimizer.add(param)
    for dims in ([2], [2], [3]):
        param.init(dims, initializers.Constant(5))
        param.gradient.reset(1)
        optimizer.update()
        assert param.value.to_list() == [4] * dims[0]


def test_a_refused_update_changes_nothing():
    first, second = (Parameter([2], initializers.Constant(5)) for _ in range(2))
    second.add_stats("Adam.m2", [3])
    first.gradient.reset(1)
    optimizer = optimizers.Adam()
    optimizer.add(first, second)
    with pytest.raises(RuntimeError, match=r"Adam.m2 of shape \[2\]x1, got \[3\]x1"):
        optimizer.update()
    assert first.value.to_list() == [5, 5] and optimizer.get_epoch() == 0


@pytest.mark.parametrize(
    ("name", "defaults"),
    [
        ("SGD", {"eta": 0.1}),
        ("MomentumSGD", {"eta": 0.01, "momentum": 0.9}),
        ("AdaGrad", {"eta": 0.001, "eps": 1e-8}),
        ("RMSProp", {"eta": 0.01, "alpha": 0.9, "eps": 1e-8}),
        ("AdaDelta", {"rho": 0.95, "eps": 1e-6}),
        ("Adam", {"alpha": 0.001, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8}),
    ],
)
def test_defaults_and_configs(name, defaults):
    optimizer = getattr(optimizers, name)()
    base = {"Optimizer.lr_scale": 1, "Optimizer.l2_strength": 0, "Optimizer.clip_threshold": 0}
    floats = base | {f"{name}.{key}": float(np.float32(x)) for key, x in defaults.items()}
    assert optimizer.get_configs() == ({"Optimizer.epoch": 0}, floats)
    key = next(iter(defaults))
    optimizer.set_configs({"Optimizer.epoch": 7, "other": 1}, {f"{name}.{key}": 2, "Optimizer.l2_strength": 3, "x": 4})
    assert (optimizer.get_epoch(), getattr(optimizer, key)(), optimizer.get_weight_decay()) == (7, 2, 3)
    assert optimizer.get_configs()[1] == floats | {f"{name}.{key}": 2, "Optimizer.l2_strength": 3}


@pytest.mark.parametrize("setting", ["epoch", "learning_rate_scaling", "weight_decay", "gradient_clipping"])
def test_settings_refuse_negatives(setting):
    optimizer = optimizers.SGD()
    getattr(optimizer, f"set_{setting}")(2)
    for error, bad in [(RuntimeError, -1), (TypeError, "1")]:
        with pytest.raises(error, match=setting):
            getattr(optimizer, f"set_{setting}")(bad)
    assert getattr(optimizer, f"get_{setting}")() == 2


def test_a_subclasses_configs_are_merged_with_the_base_keys(tmp_path):
    saved, loaded, builtin = PythonAdam(0.5), PythonAdam(1), optimizers.SGD(0.25)
    saved.set_epoch(9)
    saved.set_gradient_clipping(5)
    saved.save(tmp_path / "optimizer")
    for optimizer in (loaded, builtin):
        optimizer.load(tmp_path / "optimizer")
        assert (optimizer.get_epoch(), optimizer.get_gradient_clipping()) == (9, 5)
    assert (loaded.alpha, builtin.eta()) == (0.5, 0.25)

    optimizers.SGD().save(tmp_path / "optimizer")
    with pytest.raises(KeyError):
        loaded.load(tmp_path / "optimizer")
    assert loaded.get_epoch() == 9


@pytest.mark.parametrize("shape", [(6, 3), (3, 6)])
@pytest.mark.parametrize("name", ["AdamW", "Muon"])
def test_the_additions_follow_tabanes_own(name, shape):
    first, *gradients = np.random.default_rng(0).normal(size=(4, *shape)).astype(np.float32)
    own, param, optimizer = (
        tb.nn.Parameter(first),
        Parameter(list(shape), initializers.Constant(0)),
        getattr(optimizers, name)(),
    )
    truth = getattr(tb.optim, name)([own])
    param.value += tF.input(first)
    optimizer.add(param)
    for gradient in gradients:
        optimizer.reset_gradients()
        param.gradient += tF.input(gradient)
        own.grad = gradient
        optimizer.update()
        truth.step()
    np.testing.assert_allclose(param.value.to_ndarrays()[0], own.numpy(), 1e-4, 1e-5)
