import numpy as np
import pytest
from support.arrays import close, normal

import tabane as tb
from tabane import nn
from tabane.nn import functional as F

X = normal(3, 4, 2, 3) * 2 + 1
OTHERS = (0, 2, 3)


def standard(x, axes, eps=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def grouped(x, groups):
    return standard(x.reshape(len(x), groups, -1), -1).reshape(x.shape)


NORMS = {
    "batch": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), lambda x: standard(x, OTHERS)),
    "instance": (lambda x, w, b: F.instance_norm(x, weight=w, bias=b), lambda x: standard(x, (2, 3))),
    "group": (lambda x, w, b: F.group_norm(x, 2, w, b), lambda x: grouped(x, 2)),
    "running": (
        lambda x, w, b: F.batch_norm(x, np.arange(4.0), np.full(4, 3.0), w, b, eps=1),
        lambda x: (x - np.arange(4)[:, None, None]) / 2,
    ),
}


@pytest.mark.parametrize("kind", NORMS)
def test_values_and_gradients(check, kind):
    function, formula = NORMS[kind]
    arrays = X, normal(4), normal(4, seed=1)
    check(function, lambda x, w, b: formula(x) * w[:, None, None] + b[:, None, None], *arrays)

    # float32 takes its statistics in another way, and a hidden batch on other axes.
    with tb.default_dtype(tb.float64):
        y, pullback = tb.vjp(function, *arrays)
        expected = [y, *pullback(normal(*X.shape, seed=2))]
    for variant in (function, lambda x, w, b: function(tb.batched(x), w, b).unbatched()):
        y, pullback = tb.vjp(variant, *arrays)
        for found, truth in zip([y, *pullback(normal(*X.shape, seed=2))], expected):
            close(found, truth.numpy())


def test_rms_norm(check):
    def formula(x, w):
        return x / np.sqrt((x * x).mean((-2, -1), keepdims=True) + 0.1) * w

    check(lambda x, w: F.rms_norm(x, (2, 3), w, 0.1), formula, X[0], normal(2, 3))
    layer = nn.RMSNorm(2, dtype=tb.float16)
    y = layer(tb.tensor([[1000, -1000], [0, 0]], tb.float16))
    assert (list(layer.state_dict()), y.dtype, y.tolist()) == (["weight"], tb.float16, [[1, -1], [0, 0]])


def test_large_means_and_squares_and_constants():
    x = np.array([[1e5 - 1, -1e18, 0.1], [1e5 + 1, 1e18, 0.1]])
    close(nn.BatchNorm1d(3)(x), [[-1, -1, 0], [1, 1, 0]])
    layer = nn.BatchNorm1d(1, momentum=1, dtype=tb.float16)
    y = layer(tb.tensor([[-1000], [1000]], tb.float16))
    assert (y.dtype, y.tolist(), layer.running_var.tolist()) == (tb.float16, [[-1], [1]], [2e6])


def check_running(layer, mean, var, batches):
    close(layer.running_mean, mean)
    close(layer.running_var, var)
    assert layer.num_batches_tracked.item() == batches


WAYS = {
    "plain": lambda layer: layer,
    "hidden": lambda layer: lambda x: layer(tb.batched(x)).unbatched(),
    "hidden and shown": lambda layer: lambda x: layer(tb.batched(x[:, None])).unbatched()[:, 0],
    "compiled": tb.compile,
    "checkpoint": tb.checkpoint,
}


@pytest.mark.parametrize("way", WAYS)
def test_running_statistics_move_once_a_call_and_only_in_training(device, way):
    layer = nn.BatchNorm2d(4, momentum=0.5)
    forward = WAYS[way](layer)
    for _ in range(2):
        y = forward(tb.tensor(X))
        (y * X).sum().backward()
        close(y, standard(X, OTHERS))
    close(layer.weight.grad, 2 * (standard(X, OTHERS) * X).sum(OTHERS))
    mean, var = 0.75 * X.mean(OTHERS), 0.25 + 0.75 * X.var(OTHERS, ddof=1)
    layer.eval()
    close(forward(tb.tensor(X)), (X - mean[:, None, None]) / np.sqrt(var[:, None, None] + 1e-5))
    check_running(layer, mean, var, 2)


def test_without_momentum_all_batches_count_alike():
    layer, batches = nn.BatchNorm1d(4, momentum=None), normal(3, 5, 4)
    for x in batches:
        layer(x)
    check_running(layer, batches.mean((0, 1)), batches.var(1, ddof=1).mean(0), 3)
    layer.reset_running_stats()
    check_running(layer, np.zeros(4), np.ones(4), 0)


@pytest.mark.parametrize("hide", [tb.tensor, tb.batched])
def test_instance_norm_tracks_the_mean_over_examples(hide):
    layer = nn.InstanceNorm2d(4, momentum=1, track_running_stats=True)
    close(layer(hide(X)), standard(X, (2, 3)))
    check_running(layer, X.mean(OTHERS), X.var((2, 3), ddof=1).mean(0), 0)


@pytest.mark.parametrize("tracks", [False, True])
def test_automatic_batching_never_pools_examples(device, tracks):
    layer, rows = nn.BatchNorm1d(4, momentum=None, track_running_stats=tracks), (3, 5, 3, 2, 7, 4, 5, 6)
    examples = [normal(count, 4, seed=i) + i for i, count in enumerate(rows)]
    outputs = [layer(x) for x in examples]
    tb.stack([(y * x).sum() for x, y in zip(examples, outputs)]).sum().backward()
    close(tb.concat(outputs), np.concatenate([standard(x, 0) for x in examples]), 1e-4)
    close(layer.weight.grad, sum((standard(x, 0) * x).sum(0) for x in examples), 1e-4)
    if tracks:
        check_running(
            layer, np.mean([x.mean(0) for x in examples], 0), np.mean([x.var(0, ddof=1) for x in examples], 0), 8
        )


@pytest.mark.parametrize("tracks", [False, True])
def test_training_records_one_call(tracks):
    layer, x = nn.BatchNorm2d(4, track_running_stats=tracks), tb.tensor(X)
    layer(x)
    with tb.profile() as profile:
        layer(x)
    assert profile.calls == 1


def test_where_the_channels_are():
    x = X[..., 0]
    close(nn.BatchNorm1d(4)(tb.batched(x)), standard(x, (0, 2)))
    close(nn.BatchNorm1d(4)(tb.batched(x[..., 0])), standard(x[..., 0], 0))
    close(nn.BatchNorm1d(4, axis=0)(x[0]), standard(x[0], 1))
    close(nn.BatchNorm1d(2, axis=-1)(x), standard(x, (0, 1)))
    close(nn.BatchNorm2d(4)(X[0]), standard(X[0], (1, 2)))
    close(nn.GroupNorm(2, 4, axis=0)(X[0]), grouped(X, 2)[0])
    close(nn.GroupNorm(1, 4)(x[..., 0]), standard(x[..., 0], 1))


def test_state_dict_keys_and_frozen_statistics():
    layer = nn.BatchNorm3d(4)
    assert list(layer.state_dict()) == ["weight", "bias", "running_mean", "running_var", "num_batches_tracked"]
    assert list(nn.GroupNorm(2, 4, bias=False).state_dict()) == ["weight"]
    assert not nn.InstanceNorm1d(4).state_dict()
    layer.track_running_stats = False
    layer(X[..., None]).numpy()
    check_running(layer, np.zeros(4), np.ones(4), 0)
    close(nn.BatchNorm2d(4, track_running_stats=False).eval()(X), standard(X, OTHERS))


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (tb.ShapeError, r"each of the 4 channels on axis 1.*got shape \(3,\)", lambda: nn.BatchNorm2d(3)(X)),
        (tb.ShapeError, "give it as axis=", lambda: nn.GroupNorm(2, 4)(X[0])),
        (tb.ShapeError, r"BatchNorm1d needs an input \(N, C, L\)", lambda: nn.BatchNorm1d(4)(X)),
        (tb.ShapeError, "more than one value", lambda: nn.BatchNorm1d(4)(X[:1, :, 0, 0])),
        (tb.ShapeError, "more than one value", lambda: nn.InstanceNorm2d(4)(X[..., :1, :1])),
        (tb.ShapeError, "got 3 for 4", lambda: F.group_norm(X, 3)),
        (tb.ShapeError, "rms_norm needs an input whose last axes", lambda: nn.RMSNorm(4)(X)),
        (ValueError, "needs running_mean and running_var", lambda: F.batch_norm(X, None, None)),
        (TypeError, "must be an nn.Buffer", lambda: F.batch_norm(X, tb.zeros(4), tb.ones(4), training=True)),
        (tb.TraceError, "assign", lambda: tb.vmap(nn.BatchNorm2d(4))(X)),
    ],
)
def test_errors(error, message, call):
    with pytest.raises(error, match=message):
        call()
