"""`tb.convolution` and `tb.window_max` against loops in NumPy."""

import numpy as np
import pytest
from support.arrays import close, normal
from support.programs import finite_differences
from support.windows import convolved, deconvolved, pooled

import tabane as tb

# The input's shape, the weights' shape and the settings. Channel counts fall on both sides of a vector's width.
FORWARD = {
    "1d": ((2, 3, 11), (5, 3, 4), {"stride": 2, "padding": [(3, 1)], "dilation": 2}),
    "2d": ((2, 19, 7, 6), (33, 19, 3, 3), {"padding": 1}),
    "strided": ((1, 3, 9, 8), (17, 3, 3, 2), {"stride": (2, 3), "padding": (0, 2), "dilation": (2, 1)}),
    "pointwise": ((3, 16, 5, 4), (8, 16, 1, 1), {"stride": 2}),
    "grouped": ((2, 4, 5, 5), (6, 2, 3, 3), {"groups": 2}),
    "depthwise": ((2, 18, 6, 5), (18, 1, 3, 2), {"groups": 18, "stride": 2, "padding": 1}),
    "multiplied": ((2, 3, 6), (6, 1, 3), {"groups": 3, "padding": [(2, 0)]}),
    "3d": ((1, 2, 4, 5, 3), (3, 2, 3, 3, 3), {"padding": (1, 0, 2)}),
    "mostly padding": ((1, 2, 1, 2), (2, 2, 3, 3), {"padding": 4}),
}
TRANSPOSED = {
    "1d": ((2, 3, 5), (3, 4, 3), {"padding": [(1, 0)]}),
    "2d": ((2, 17, 3, 4), (17, 5, 4, 3), {"stride": (2, 3), "padding": 1, "output_padding": (1, 2)}),
    "grouped": ((1, 4, 3, 3), (4, 3, 2, 2), {"groups": 2, "stride": 3, "dilation": 2}),
    "3d": ((1, 2, 2, 3, 2), (2, 1, 2, 2, 2), {"dilation": 2, "output_padding": 1}),
}


def each_algorithm():
    for transposed, table in enumerate((FORWARD, TRANSPOSED)):
        for name, (x, w, settings) in table.items():
            suits_winograd = set(w[2:]) == {3} and not {"stride", "dilation"} & set(settings)
            for algorithm in ("auto", "direct", "fft", *["winograd"] * suits_winograd):
                label = f"{'transposed ' * transposed}{name} {algorithm}"
                yield pytest.param(x, w, settings, bool(transposed), algorithm, id=label)


@pytest.mark.parametrize(("x", "w", "settings", "transposed", "algorithm"), list(each_algorithm()))
def test_convolution_and_its_gradients(device, x, w, settings, transposed, algorithm):
    x, w, truth = normal(*x), normal(*w, seed=1), deconvolved if transposed else convolved
    expected = truth(x, w, **settings)
    cotangent = normal(*expected.shape, seed=2)
    y, pullback = tb.vjp(lambda *xs: tb.convolution(*xs, transposed=transposed, algorithm=algorithm, **settings), x, w)
    dx, dw = pullback(cotangent)
    tb.eval(y, dx, dw)
    close(y, expected, 2e-4)
    # It is linear in each operand, so a slope is the result for that direction.
    for seed in (3, 4):
        u, v = normal(*x.shape, seed=seed), normal(*w.shape, seed=seed)
        close(np.vdot(dx.numpy(), u), np.vdot(truth(u, w, **settings), cotangent), 2e-3)
        close(np.vdot(dw.numpy(), v), np.vdot(truth(x, v, **settings), cotangent), 2e-3)


def test_second_derivatives_in_float64(device):
    x, w = normal(1, 2, 5), normal(2, 2, 2)

    def penalty(w):
        return tb.square(tb.grad(lambda x: tb.square(tb.convolution(x, w, stride=2)).sum())(x)).sum()

    def truth(w):
        return np.square(2 * deconvolved(convolved(x, w, 2), w, 2)).sum()

    with tb.default_dtype(tb.float64):
        close(tb.grad(penalty)(w), finite_differences(truth, w), 1e-6)


def test_no_examples(device):
    w = tb.tensor(normal(3, 2, 3), requires_grad=True)
    y = tb.convolution(tb.zeros((0, 2, 5)), w)
    y.sum().backward()
    assert y.numpy().shape == tb.window_max(y, 1).values.numpy().shape == (0, 3, 3)
    assert not w.grad.numpy().any()


POOLS = [
    ((2, 3, 9), 3, {"stride": 2, "padding": [(2, 1)], "dilation": 2}),
    ((2, 19, 7, 6), 3, {"stride": 2, "padding": 1}),
    ((1, 2, 5, 7), (2, 1), {"stride": (1, 3)}),
    ((1, 2, 4, 3, 4), 2, {"stride": 2, "padding": (0, 1, 0)}),
]


@pytest.mark.parametrize(("shape", "window", "settings"), POOLS)
def test_window_max_credits_the_first_of_equal_maxima(device, shape, window, settings):
    array = np.round(normal(*shape)) - 5  # with ties, and below the zeros that padding must not be
    values, indices = pooled(array, window, **settings)
    x, cotangent = tb.tensor(array, requires_grad=True), normal(*values.shape)
    found = tb.window_max(x, window, **settings)
    found.values.backward(cotangent)
    assert (found.values.tolist(), found.indices.tolist()) == (values.tolist(), indices.tolist())
    expected = np.zeros(shape)
    for at in np.ndindex(shape[:2]):
        np.add.at(expected[at].reshape(-1), indices[at], cotangent[at])
    close(x.grad, expected)


def test_window_max_of_nan_infinity_and_nothing(device):
    values, indices = tb.window_max(np.array([[[1, np.nan, 2, 3, -np.inf, -np.inf]]]), 2, stride=2, padding=[(0, 2)])
    np.testing.assert_array_equal(values.numpy(), [[[np.nan, 3, -np.inf, -np.inf]]])
    assert indices.tolist() == [[[1, 3, 4, -1]]]


def score(x, w):
    y = tb.window_max(tb.convolution(x, w, padding=1, groups=2), 2, stride=2).values
    return tb.square(tb.convolution(y, w, stride=2, groups=2, transposed=True)).sum()


def true_score(x, w):
    return np.square(deconvolved(pooled(convolved(x, w, padding=1, groups=2), 2, 2)[0], w, 2, groups=2)).sum()


@tb.compile
def compiled_score(x, w):
    return score(x, w)


TOGETHER = {
    "hidden": lambda xs, ws: score(*(tb.batched(tb.stack(v)) if len(v) > 1 else v[0] for v in (xs, ws))).unbatched(),
    "vmap": lambda xs, ws: tb.vmap(score, tuple(0 if len(v) > 1 else None for v in (xs, ws)))(
        *(tb.stack(v) if len(v) > 1 else v[0] for v in (xs, ws))
    ),
    "automatic": lambda xs, ws: tb.stack([score(xs[i % len(xs)], ws[i % len(ws)]) for i in range(6)]),
    "compiled": lambda xs, ws: tb.stack([compiled_score(xs[i % len(xs)], ws[i % len(ws)]) for i in range(6)]),
}


def check_together(way, xs, ws):
    def truth(arrays):
        inputs, weights = arrays[: len(xs)], arrays[len(xs) :]
        return np.array([true_score(inputs[i % len(xs)], weights[i % len(ws)]) for i in range(6)])

    arrays, shares = xs + ws, normal(6)
    leaves = [tb.tensor(x, requires_grad=True) for x in arrays]
    scores = TOGETHER[way](leaves[: len(xs)], leaves[len(xs) :])
    (scores * shares).sum().backward()
    close(scores, truth(arrays), 1e-4)
    for i, leaf in enumerate(leaves):
        nudge = normal(*leaf.shape, seed=99)
        up, down = (truth([x + step * nudge if j == i else x for j, x in enumerate(arrays)]) for step in (1e-6, -1e-6))
        close(np.vdot(leaf.grad.numpy(), nudge), (up - down) @ shares / 2e-6, 2e-3)


@pytest.mark.parametrize("way", TOGETHER)
@pytest.mark.parametrize(("inputs", "weights"), [(6, 1), (1, 6), (6, 6)])
def test_a_batch_equals_a_loop(device, way, inputs, weights):
    xs, ws = [normal(2, 4, 5, seed=i) for i in range(inputs)], [normal(6, 2, 3, seed=i) for i in range(weights)]
    check_together(way, xs, ws)


@pytest.mark.parametrize("way", ["automatic", "compiled"])
@pytest.mark.parametrize("axis", [0, 2])
def test_examples_of_different_sizes_stay_apart(device, way, axis):
    shapes = [(n, 4, 5) if axis == 0 else (1, 4, n) for n in (3, 4, 7, 4, 2, 6)]
    check_together(way, [normal(*shape, seed=i) for i, shape in enumerate(shapes)], [normal(6, 2, 3)])


@pytest.mark.parametrize(
    ("error", "message", "w", "settings"),
    [
        (tb.ShapeError, r"\(1, 4, 5, 5\) and \(2, 3, 3, 3\)", (2, 3, 3, 3), {}),
        (tb.ShapeError, r"\(2, 4, 3\)", (2, 4, 3), {}),
        (tb.ShapeError, "groups=2", (3, 2, 3, 3), {"groups": 2}),
        (tb.ShapeError, "groups=0", (2, 4, 3, 3), {"groups": 0}),
        (tb.ShapeError, r"\(in, out / groups", (2, 4, 3, 3), {"transposed": True}),
        (tb.ShapeError, "window must fit", (2, 4, 3, 3), {"dilation": 3}),
        (tb.ShapeError, "empty", (2, 4, 0, 3), {}),
        (ValueError, "stride and a dilation of 1 or more", (2, 4, 3, 3), {"stride": 0}),
        (ValueError, "padding of 0 or more", (2, 4, 3, 3), {"padding": -1}),
        (ValueError, "padding of at most", (2, 4, 3, 3), {"padding": 2**32, "stride": 2**32}),
        (ValueError, "one for each of 2 spatial axes, got 3", (2, 4, 3, 3), {"stride": (1, 1, 1)}),
        (ValueError, "only a transposed", (2, 4, 3, 3), {"output_padding": 1}),
        (ValueError, "output_padding below", (4, 2, 3, 3), {"transposed": True, "output_padding": 1}),
        (ValueError, "got 'fast'", (2, 4, 3, 3), {"algorithm": "fast"}),
        (ValueError, "Winograd's algorithm needs 3 taps", (2, 4, 2, 2), {"algorithm": "winograd"}),
        (ValueError, "Winograd's algorithm needs", (2, 4, 3, 3), {"algorithm": "winograd", "stride": 2}),
        (TypeError, "integer", (2, 4, 3, 3), {"stride": 1.5}),
    ],
)
def test_convolution_refuses(error, message, w, settings):
    with pytest.raises(error, match=message):
        tb.convolution(tb.ones((1, 4, 5, 5)), tb.ones(w), **settings)


def test_a_window_far_inside_the_padding_sees_zeros(device):
    y = tb.convolution(normal(1, 256, 2), normal(3, 256, 2), stride=2**25, padding=[(2**24, 0)], algorithm="direct")
    assert y.tolist() == [[[0], [0], [0]]]


def test_window_max_refuses():
    with pytest.raises(tb.ShapeError, match=r"window_max needs \(examples, channels, ...\).*\(4, 5\)"):
        tb.window_max(tb.ones((4, 5)), 2)
    with pytest.raises(tb.ShapeError, match="window must fit"):
        tb.window_max(tb.ones((1, 4, 5)), 6)
