import copy
import inspect
import pickle

import numpy as np
import pytest
from support.arrays import close, normal
from support.windows import convolved, deconvolved

import tabane as tb
from tabane import nn
from tabane.nn import functional as F


@pytest.mark.parametrize(("function", "rank"), [(F.conv1d, 1), (F.conv2d, 2), (F.conv3d, 3)])
def test_convolution(check, function, rank):
    def formula(x, w, b):
        return convolved(x, w, 2, 1, 1, 2) + b.reshape(-1, *[1] * rank)

    arrays = normal(1, 2, *(3, 2, 2)[:rank]), normal(4, 1, *(2, 1, 2)[:rank]), normal(4)
    check(lambda *xs: function(*xs, 2, 1, 1, 2), formula, *arrays)


def test_transposed_convolution(check):
    def formula(x, w, b):
        return deconvolved(x, w, (2, 3), (1, 0), (1, 2), 2, (1, 2)) + b[:, None, None]

    arrays = normal(1, 2, 2, 2), normal(2, 2, 3, 2), normal(4)
    check(lambda *xs: F.conv_transpose2d(*xs, (2, 3), (1, 0), (1, 2), 2, (1, 2)), formula, *arrays)


@pytest.mark.parametrize(
    ("mode", "numpy_mode"), [("zeros", "constant"), ("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")]
)
def test_same_padding_puts_the_odd_element_last(mode, numpy_mode):
    layer, x = (
        nn.Conv2d(2, 3, (4, 3), padding="same", dilation=(1, 2), bias=False, padding_mode=mode),
        normal(2, 2, 5, 6),
    )
    padded = np.pad(x, ((0, 0), (0, 0), (1, 2), (2, 2)), numpy_mode)
    close(layer(x), convolved(padded, layer.weight.numpy(), dilation=(1, 2)))
    assert nn.Conv2d(2, 3, 3, padding="valid", padding_mode=mode)(x).shape == (2, 3, 3, 4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"),
        lambda: nn.ConvTranspose2d(4, 2, 2, 2),
        lambda: nn.MaxPool2d(2),
        lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        lambda: nn.AdaptiveAvgPool2d(3),
        lambda: nn.AdaptiveMaxPool2d(3),
        lambda: nn.Upsample(scale_factor=(1.5, 2)),
        lambda: nn.Upsample(7, mode="bilinear"),
        lambda: nn.BatchNorm2d(4).eval(),
        lambda: nn.InstanceNorm2d(4, affine=True),
    ],
)
def test_an_image_layer_is_one_call_with_or_without_a_batch_axis(make):
    layer, x = make(), tb.tensor(normal(6, 4, 5, 5))
    expected = pickle.loads(pickle.dumps(copy.deepcopy(layer)))(x).numpy()
    with tb.profile() as profile:
        layer(x)
    assert profile.calls == 1
    close(layer(tb.batched(x)), expected)
    close(tb.vmap(layer)(x), expected)
    close(tb.stack([layer(example) for example in x.numpy()]), expected)


def test_weights_start_uniform_in_their_bound():
    layers = {(40, 4, 5, 5): nn.Conv2d(8, 40, 5, groups=2), (40, 4, 25): nn.ConvTranspose1d(40, 8, 25, groups=2)}
    for shape, layer in layers.items():
        assert (list(layer.state_dict()), layer.weight.shape) == (["weight", "bias"], shape)
        assert 0.099 < abs(layer.weight.numpy()).max() <= 0.1
        assert 0.05 < abs(layer.bias.numpy()).max() <= 0.1


def test_output_size_replaces_output_padding():
    layer, x = nn.ConvTranspose2d(2, 3, 3, 2, 1, bias=False), normal(1, 2, 3, 3)
    expected = deconvolved(x, layer.weight.numpy(), 2, 1, output_padding=(1, 0))
    close(layer(x, output_size=(1, 3, 6, 5)), expected)
    close(layer(x[0], (6, 5)), expected[0])
    with pytest.raises(tb.ShapeError, match=r"output_size from \(5, 5\) to \(6, 6\).*got \(7, 5\)"):
        layer(x, (7, 5))


def standardized(w):
    return (w - w.mean((1, 2), keepdims=True)) / np.sqrt(w.var((1, 2), keepdims=True) + 0.01)


def test_weight_standardization(check):
    check(lambda w: F.standardize_weight(w, 0.01), standardized, normal(3, 2, 2))
    layer, x = nn.Conv1d(2, 3, 2, bias=False, standardize=True, eps=0.01), normal(1, 2, 4)
    stored = layer.weight.numpy()
    close(layer(x), convolved(x, standardized(stored)))
    close(layer.state_dict()["weight"], stored)


def test_each_rank_has_its_own_name_and_pytorchs_arguments():
    assert F.conv3d.__name__ == "conv3d"
    assert list(inspect.signature(F.conv3d).parameters)[:4] == ["input", "weight", "bias", "stride"]


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (tb.ShapeError, r"conv2d needs an input \(N, C, H, W\) or \(C, H, W\)", lambda x: nn.Conv2d(2, 2, 1)(x[0])),
        (tb.ShapeError, "conv1d needs a weight with 3 axes", lambda x: F.conv1d(x, x[0])),
        (tb.ShapeError, r"bias of shape \(2,\), got \(1,\)", lambda x: F.conv1d(x, x, tb.ones(1))),
        (tb.ShapeError, "divides the channels, got 2 for 4 and 3", lambda x: nn.Conv1d(4, 3, 1, groups=2)),
        (ValueError, "needs stride 1", lambda x: nn.Conv1d(2, 2, 3, 2, "same")),
        (ValueError, "got 'full'", lambda x: F.conv1d(x, x, padding="full")),
        (ValueError, "got 'edge'", lambda x: nn.Conv1d(2, 2, 3, padding_mode="edge")),
        (ValueError, "only padding_mode='zeros'", lambda x: nn.ConvTranspose1d(2, 2, 3, padding_mode="reflect")),
        (ValueError, "one kernel_size, or one for each of 2", lambda x: nn.Conv2d(2, 2, (1, 2, 3))),
        (ValueError, "Winograd", lambda x: nn.Conv1d(2, 2, 2, algorithm="winograd")(x)),
        (ValueError, "Winograd", lambda x: nn.ConvTranspose1d(2, 2, 2, algorithm="winograd")(x)),
    ],
)
def test_errors(error, message, call):
    with pytest.raises(error, match=message):
        call(tb.ones((2, 2, 4)))
