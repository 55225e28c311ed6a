"""Which algorithm a convolution gets, how much error each has, and that images keep one layout between layers."""

import numpy as np
import pytest
from support.programs import run, traced

import tabane as tb
from tabane import ir, nn
from tabane.compiler.convolution import costs
from tabane.ir.types import bfloat16
from tabane.ir.windows import Window


def same(size, taps, rank, stride=1):
    return (Window(size, taps, -(-size // stride), stride, 1, taps // 2),) * rank


@pytest.mark.parametrize(
    ("expected", "examples", "inputs", "outputs", "windows"),
    [
        ("winograd", 32, 64, 64, same(28, 3, 2)),
        ("winograd", 2, 32, 32, same(32, 3, 3)),
        ("direct", 32, 1, 16, same(28, 3, 2)),
        ("direct", 1, 512, 512, same(7, 3, 2)),
        ("direct", 32, 64, 128, same(28, 3, 2, stride=2)),
        ("direct", 8, 3, 64, same(224, 7, 2, stride=2)),
        ("fft", 4, 32, 32, same(8192, 257, 1)),
    ],
)
def test_the_cost_model_picks_each_algorithm_where_it_is_known_to_win(expected, examples, inputs, outputs, windows):
    estimates = costs(1, examples, inputs, outputs, windows)
    assert min(estimates, key=estimates.get) == expected


@pytest.mark.parametrize(("algorithm", "bound"), [("direct", 6e-7), ("winograd", 1.2e-6), ("fft", 6e-7)])
@pytest.mark.parametrize("precision", [{}, {"precision": bfloat16}])
def test_the_error_against_float64_is_that_of_float32(algorithm, bound, precision):
    """With rounded operands, Winograd's products in bfloat16 would have an error near 2e-2."""
    rng, windows = np.random.default_rng(0), same(16, 3, 2)
    x, w = (rng.uniform(-1, 1, shape).astype(np.float32) for shape in [(4, 16, 16, 64), (3, 3, 64, 64)])
    x, w = (each.astype(precision.get("precision", np.float32)).astype(np.float32) for each in (x, w))
    program = traced(lambda x, w: ir.convolution(x, w, windows=windows, algorithm=algorithm, **precision), x, w)
    exact = ir.convolution.reference(x.astype(np.float64), w.astype(np.float64), windows, algorithm)
    assert np.linalg.norm(run(program, [x, w], "cpu")[0] - exact) < bound * np.linalg.norm(exact)


def test_activations_are_transposed_only_on_the_way_in():
    def block():
        return nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 1, 1))

    with tb.device("cpu"):
        layers, x = nn.Sequential(block(), block(), block()), tb.random.normal((5, 8, 12, 12))
        tb.eval(x, list(layers.parameters()))
        with tb.profile() as profile:
            layers(x).mean().backward()
            tb.eval([p.grad for p in layers.parameters()])
    assert sum(profile._runs[name] for name in profile.seconds if name.startswith("transpose (5,")) == 1
