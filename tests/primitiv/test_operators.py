"""Every operator against NumPy in Fortran order, and its gradient against finite differences of that in float64."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tabane as tb
from tabane.primitiv import Parameter, Shape, functions as F, initializers, tensor_functions as tF

S = Shape
BATCH = 4  # the references' arrays have four dimensions and then the batch, so NumPy's broadcasting is primitiv's


def full(flat, shape):
    return np.reshape(flat, [*(shape[i] for i in range(BATCH)), shape.batch()], order="F")


def log_softmax(x, dim):
    return x - np.log(np.exp(x).sum(dim, keepdims=True))


def pick(x, ids, dim):
    x = np.broadcast_to(x, (*x.shape[:BATCH], max(x.shape[BATCH], len(ids))))
    return np.stack([np.take(x[..., i], [ids[i % len(ids)]], dim) for i in range(x.shape[BATCH])], BATCH)


def concat(xs, dim):
    return np.concatenate([np.broadcast_to(x, (*x.shape[:BATCH], max(y.shape[BATCH] for y in xs))) for x in xs], dim)


def case(name, shapes, call, reference=None):
    return pytest.param(
        shapes, call, reference or (lambda *xs: call(np, *xs)), id=f"{name} {' '.join(map(str, shapes))}"
    )


def unary(name, reference, *settings):
    return case(name, [S([2, 3], 2)], lambda f, x: getattr(f, name)(x, *settings), reference)


def along(name, reference, shape, dim):
    return case(f"{name} {dim}", [shape], lambda f, x: getattr(f, name)(x, dim), lambda x: reference(x, dim))


def picking(shape, ids, dim):
    return [
        case(f"pick {ids} {dim}", [shape], lambda f, x: f.pick(x, ids, dim), lambda x: pick(x, ids, dim)),
        case(
            f"cross entropy {ids} {dim}",
            [shape],
            lambda f, x: f.softmax_cross_entropy(x, ids, dim),
            lambda x: pick(-log_softmax(x, dim), ids, dim),
        ),
    ]


def slicing(shape, dim, lower, upper):
    return case(
        f"slice {dim} {lower}:{upper}",
        [shape],
        lambda f, x: f.slice(x, dim, lower, upper),
        lambda x: np.take(x, range(lower, upper), dim),
    )


def joining(dim, *shapes):
    return case(f"concat {dim}", shapes, lambda f, *xs: f.concat(xs, dim), lambda *xs: concat(xs, dim))


def product(*shapes):
    return case("matmul", shapes, lambda f, a, b: f.matmul(a, b), lambda a, b: np.einsum("ik...,kj...->ij...", a, b))


def distribution_loss(dim, *shapes):
    return case(
        f"cross entropy {dim}",
        shapes,
        lambda f, x, t: f.softmax_cross_entropy(x, t, dim),
        lambda x, t: -(t * log_softmax(x, dim)).sum(dim, keepdims=True),
    )


def windows(x, taps, padding, stride, dilation, fill):
    """(height', width', channels, 1, batch, *taps)"""
    padded = np.pad(x, [(padding[0],), (padding[1],), (0,), (0,), (0,)], constant_values=fill)
    reach = [(count - 1) * apart + 1 for count, apart in zip(taps, dilation)]
    return sliding_window_view(padded, reach, (0, 1))[:: stride[0], :: stride[1], ..., :: dilation[0], :: dilation[1]]


def convolving(image, kernel, *settings):
    def reference(x, w):
        seen = windows(x, w.shape[:2], settings[:2], settings[2:4], settings[4:], 0)
        return np.einsum("ijcz...uv,uvck...->ijkz...", seen, w[::-1, ::-1])

    return case("conv2d", [image, kernel], lambda f, x, w: f.conv2d(x, w, *settings), reference)


def pooling(image, *settings):
    return case(
        "max_pool2d",
        [image],
        lambda f, x: f.max_pool2d(x, *settings),
        lambda x: windows(x, settings[:2], settings[2:4], settings[4:], (1, 1), -np.inf).max((-2, -1)),
    )


CASES = [
    convolving(S([5, 4, 2], 2), S([3, 2, 2, 3]), 1, 0, 2, 1, 1, 2),
    convolving(S([4, 3]), S([2, 3], 2), 0, 0, 1, 1, 1, 1),
    convolving(S([3, 3, 2], 2), S([2, 2, 2, 2], 2), 0, 1, 1, 2, 2, 1),
    convolving(S(), S(), 0, 0, 1, 1, 1, 1),
    pooling(S([5, 4, 2], 2), 3, 2, 2, 0, 2, 1),
    pooling(S([3, 2]), 3, 2, 0, 0, 1, 1),
    *(unary(name, getattr(np, name)) for name in ("exp", "tanh", "sin", "cos", "tan")),
    case("sqrt and log", [S([3])], lambda f, x: f.sqrt(x + 2) + f.log(x + 3)),
    unary("sigmoid", lambda x: 1 / (1 + np.exp(-x))),
    unary("softplus", lambda x: np.log1p(np.exp(x))),
    unary("relu", lambda x: np.maximum(x, 0)),
    unary("lrelu", lambda x: np.maximum(x, 0.01 * x)),
    unary("prelu", lambda x: np.where(x > 0, x, 2 * x), 2),
    unary("elu", lambda x: np.where(x > 0, x, 0.5 * np.expm1(x)), 0.5),
    unary("selu", lambda x: 3 * np.where(x > 0, x, 0.5 * np.expm1(x)), 0.5, 3),
    unary("copy", lambda x: x),
    unary("flatten", lambda x: x.reshape(6, 1, 1, 1, 2, order="F")),
    unary("reshape", lambda x: x.reshape(3, 1, 2, 1, 2, order="F"), [3, 1, 2]),
    unary("reshape", lambda x: x.reshape(1, 6, 1, 1, 2, order="F"), S([1, 6], 2)),
    unary("broadcast", lambda x: np.repeat(x, 2, 3), 3, 2),
    case("broadcast", [S([1, 3])], lambda f, x: f.broadcast(x, 0, 2), lambda x: np.repeat(x, 2, 0)),
    *(
        case("transpose", [shape], lambda f, x: f.transpose(x), lambda x: x.swapaxes(0, 1))
        for shape in (S([2, 3], 2), S([3]), S([1, 3]), S())
    ),
    case("numbers", [S([3], 2)], lambda f, x: (2 - x) * (x - 1) + 3 / (4 + x) + np.float32(2) * -x / 5 + (+x)),
    *(
        case("arithmetic", shapes, lambda f, a, b: (a + b) * a - a / (b + 2) + (a + 2) ** b)
        for shapes in ([S([2, 3], 2), S([2, 3])], [S([], 3), S([2, 3])], [S([3], 3), S([], 3)])
    ),
    case("powers", [S([4])], lambda f, x: x**2 + f.pow(x, 5) + f.pow(x - 2, -3) + f.pow(2, x) + (x + 2) ** 1.5),
    product(S([2, 3]), S([3], 2)),
    product(S([2, 3], 2), S([3, 4], 2)),
    product(S([1, 3], 2), S([3])),
    product(S([3]), S([1, 2])),
    product(S([1, 3]), S([3, 2])),
    product(S([3]), S()),
    *(along("sum", lambda x, dim: x.sum(dim, keepdims=True), S([2, 3], 2), dim) for dim in (0, 1, 3)),
    along("mean", lambda x, dim: x.mean(dim, keepdims=True), S([2, 1, 3]), 2),
    along("logsumexp", lambda x, dim: np.log(np.exp(x).sum(dim, keepdims=True)), S([2, 3], 2), 0),
    along("log_softmax", log_softmax, S([2, 3], 2), 1),
    *(along("softmax", lambda x, dim: np.exp(log_softmax(x, dim)), S([2, 3]), dim) for dim in (0, 2)),
    *picking(S([2, 3]), [2, 0, np.int32(2)], 1),
    *picking(S([3, 2], 2), [1, 2], 0),
    *picking(S([3], 2), [1], 0),
    *picking(S([3]), [0], 2),
    distribution_loss(0, S([3], 2), S([3])),
    distribution_loss(1, S([2, 3, 2]), S([2, 3, 2], 2)),
    slicing(S([4, 3], 2), 0, 1, 3),
    slicing(S([4, 3]), 0, 3, 4),
    slicing(S([2, 1, 3], 2), 2, 1, 2),
    slicing(S([40]), 0, 7, 10),
    slicing(S([3]), 2, 0, 1),
    joining(0, S([2, 3], 2), S([1, 3])),
    joining(1, S([2]), S([2, 3], 2), S([2])),
    joining(1, S([2]), S([2], 2)),
    joining(3, S([2]), S([2])),
    joining(0, S(), S()),
    joining(2, S([2])),
    case("sum", [S([2], 3), S(), S([2])], lambda f, *xs: f.sum(list(xs)), lambda *xs: sum(xs)),
    case("mean", [S([2]), S([], 2)], lambda f, *xs: f.mean(list(xs)), lambda *xs: sum(xs) / 2),
    case("long mean", [S(), S([2], 3), S([2])], lambda f, *xs: f.mean(list(xs) * 4), lambda *xs: sum(xs) / 3),
    case("batch.sum", [S([2], 3)], lambda f, x: f.batch.sum(x), lambda x: x.sum(BATCH, keepdims=True)),
    case("batch.mean", [S([2], 3)], lambda f, x: f.batch.mean(x), lambda x: x.mean(BATCH, keepdims=True)),
    case(
        "batch.normalize",
        [S([2], 3)],
        lambda f, x: f.batch.normalize(x),
        lambda x: (x - x.mean(BATCH, keepdims=True)) / np.sqrt(x.var(BATCH, ddof=1, keepdims=True) + 1e-8),
    ),
    case("batch of one", [S([2])], lambda f, x: f.batch.normalize(f.batch.mean(f.batch.sum(x))), lambda x: x),
]


def trainable(flat, shape):
    """A Parameter with a column for each example, and a Node of that batch."""
    param = Parameter([shape.volume(), shape.batch()], initializers.Constant(0))
    param.value.reset_by_vector(flat)
    return param, F.reshape(F.pick(F.parameter(param), list(range(shape.batch())), 1), shape)


@pytest.mark.parametrize(("shapes", "call", "reference"), CASES)
def test_values_and_gradients(shapes, call, reference):
    rng = np.random.default_rng(0)
    data = [rng.uniform(-1, 1, shape.size()) for shape in shapes]
    expected = reference(*map(full, data, shapes))
    shape = Shape(expected.shape[:BATCH], expected.shape[BATCH])
    params, nodes = zip(*map(trainable, data, shapes))
    node = call(F, *nodes)
    for found in (node, call(tF, *map(tF.raw_input, shapes, data))):
        assert found.shape() == shape and found._array.shape == tuple(shape.dims()[::-1])
        np.testing.assert_allclose(found.to_list(), expected.ravel("F"), rtol=1e-4, atol=1e-5)

    weights = rng.normal(size=shape.size())
    (node * F.raw_input(shape, weights)).backward()

    def shifted(flat, i, step):
        moved = [x + step * (np.arange(len(x)) == i) if x is flat else x for x in data]
        return reference(*map(full, moved, shapes)).ravel("F") @ weights

    for param, flat in zip(params, data):
        slopes = [(shifted(flat, i, 1e-6) - shifted(flat, i, -1e-6)) / 2e-6 for i in range(len(flat))]
        np.testing.assert_allclose(param.gradient.to_list(), slopes, rtol=1e-3, atol=2e-5)


both = pytest.mark.parametrize("f", [F, tF], ids=["nodes", "tensors"])


@both
def test_arrays_keep_their_indices_and_lists_are_column_major(f):
    first = np.array([[1.0, 2, 3], [4, 5, 6]])
    x = f.input([first, np.asfortranarray(first * 10)])
    first[0, 0] = 99
    assert x.shape() == S([2, 3], 2)
    assert x.to_list() == [1, 4, 2, 5, 3, 6, 10, 40, 20, 50, 30, 60]
    assert [a.tolist() for a in x.to_ndarrays()] == [[[1, 2, 3], [4, 5, 6]], [[10, 20, 30], [40, 50, 60]]]
    assert f.input(np.ones((3, 1), int)).shape() == f.input([np.ones(3)]).shape() == S([3])
    (scalar,) = f.input(np.array([[7]])).to_ndarrays()
    assert isinstance(scalar, np.ndarray) and (scalar.dtype, scalar.shape, scalar) == (np.float32, (), 7)


@both
def test_constant_sources(f):
    assert (f.constant(S([2], 2), 3) + f.ones([2]) + f.zeros([])).to_list() == [4] * 4
    assert f.identity(2).to_list() == [1, 0, 0, 1]
    assert f.identity(1).to_float() == 1


@both
def test_the_first_extremum_wins(f):
    x = f.raw_input(S([2, 3], 2), [1, 1, 5, 0, 5, 7, 3, 2, 2, 9, 2, 9])
    assert (x.argmax(0), x.argmax(1), x.argmax(2)) == ([0, 0, 1, 0, 1, 1], [1, 2, 0, 1], [0] * 12)
    assert (x.argmin(0), x.argmin(1)) == ([0, 1, 0, 1, 0, 0], [0, 1, 1, 0])


def test_pooling_credits_the_first_maximum_in_column_major_order():
    param, x = trainable([0, 1, 1, 1], S([2, 2]))
    F.max_pool2d(x, 2, 2, 0, 0, 1, 1).backward()
    assert param.gradient.to_list() == [0, 1, 0, 0]


def test_the_largest_integer_powers_keep_their_sign():
    x = tF.raw_input([2], [-1, 1])
    assert [(x**k).to_list() for k in (2**31 - 1, -(2**31) + 1, -(2**31), 0)] == [[-1, 1], [-1, 1], [1, 1], [1, 1]]


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w: w @ x,
        lambda x, w: x * 2,
        lambda x, w: F.selu(x, 1, 2),
        lambda x, w: F.pick(w, [1], 1),
        lambda x, w: F.pick(w, [1, 0], 1),
        lambda x, w: F.slice(w, 1, 1, 2),
        lambda x, w: F.concat([x, x], 1),
        lambda x, w: F.sum(w, 1),
        lambda x, w: F.mean([x, x, x]),
        lambda x, w: F.transpose(x),
        lambda x, w: F.conv2d(x, w, 0, 1, 1, 1, 1, 1),
        lambda x, w: F.max_pool2d(x, 2, 1, 0, 0, 1, 1),
        lambda x, w: F.softmax_cross_entropy(x, [0, 1], 0),
        lambda x, w: F.dropout(x, 0.5, True),
        lambda x, w: F.batch.normalize(x),
        lambda x, w: F.random.gumbel(S([2], 3), 0, 1),
    ],
)
def test_a_function_is_one_operator_and_one_call(graph, call):
    x, w = F.ones(S([3], 2)), F.parameter(Parameter([2, 3], initializers.Constant(0)))
    call(x, w)
    with tb.profile() as profile:
        call(x, w)
    assert (profile.calls, graph.num_operators()) == (1, 4)


@both
@pytest.mark.parametrize(
    ("message", "call"),
    [
        (r"add needs equal dimensions.*\[2,3\]x2 and \[2\]x1", lambda f, x: x + f.ones([2])),
        (r"multiply needs equal dimensions", lambda f, x: x * f.ones([1, 3])),
        (r"divide needs batch sizes.*\[2,3\]x2 and \[\]x3", lambda f, x: x / f.ones(S([], 3))),
        (r"matmul needs batch sizes", lambda f, x: x @ f.ones(S([3], 3))),
        (r"concat needs batch sizes", lambda f, x: f.concat([x, f.ones(S([2], 3))], 1)),
        (r"matmul needs matrices.*\[2,3\]x2 and \[2\]x1", lambda f, x: x @ f.ones([2])),
        (r"matmul needs matrices", lambda f, x: x @ f.ones([3, 1, 2])),
        (r"conv2d needs an input \[h,w,c\].*\[1,1,2\]", lambda f, x: f.conv2d(x, f.ones([1, 1, 2]), 0, 0, 1, 1, 1, 1)),
        (r"conv2d needs a window that fits", lambda f, x: f.conv2d(x, x, 0, 0, 1, 1, 2, 1)),
        (r"conv2d needs batch sizes", lambda f, x: f.conv2d(x, f.ones(S([], 3)), 0, 0, 1, 1, 1, 1)),
        (r"max_pool2d needs a window, stride", lambda f, x: f.max_pool2d(x, 1, 1, 0, 0, 1, 0)),
        (r"max_pool2d needs an input", lambda f, x: f.max_pool2d(f.ones([1, 1, 1, 2]), 1, 1, 0, 0, 1, 1)),
        (r"transpose needs a matrix", lambda f, x: f.transpose(f.ones([1, 1, 2]))),
        (r"pick needs ids below 3", lambda f, x: f.pick(x, [0, 3], 1)),
        (r"pick needs an integer from 0", lambda f, x: f.pick(x, [-1], 1)),
        (r"pick needs one id", lambda f, x: f.pick(x, [0, 1, 2], 1)),
        (r"pick needs one id", lambda f, x: f.pick(x, [], 1)),
        (r"softmax_cross_entropy needs ids below 2", lambda f, x: f.softmax_cross_entropy(x, [2], 0)),
        (r"softmax_cross_entropy needs equal", lambda f, x: f.softmax_cross_entropy(x, f.ones([2]), 0)),
        (r"slice needs lower < upper <= 2", lambda f, x: f.slice(x, 0, 1, 3)),
        (r"slice needs lower < upper", lambda f, x: f.slice(x, 0, 1, 1)),
        (r"concat needs equal dimensions", lambda f, x: f.concat([x, f.ones([2])], 0)),
        (r"concat needs at least one", lambda f, x: f.concat([], 0)),
        (r"sum needs equal dimensions", lambda f, x: f.sum([f.ones([]), x, f.ones([1, 3])])),
        (r"sum needs a dim below 8", lambda f, x: f.sum(x, 8)),
        (r"broadcast widens", lambda f, x: f.broadcast(x, 0, 4)),
        (r"reshape needs the same volume", lambda f, x: f.reshape(x, [12])),
        (r"reshape needs the same volume", lambda f, x: f.reshape(x, S([6], 3))),
        (r"raw_input needs 2 values", lambda f, x: f.raw_input([2], [1])),
        (r"input needs one or more arrays", lambda f, x: f.input([np.ones(2), np.ones(3)])),
        (r"to_float needs exactly one", lambda f, x: f.ones(S([], 2)).to_float()),
        (r"dropout", lambda f, x: f.dropout(x, 1.5, True)),
        (r"bernoulli needs a probability", lambda f, x: f.random.bernoulli([2], 2)),
        (r"uniform needs lower <= upper, got 2.0 and 1.0", lambda f, x: f.random.uniform([2], 2, 1)),
    ],
)
def test_wrong_values_raise_at_once(f, message, call):
    with pytest.raises(RuntimeError, match=message):
        call(f, f.ones(S([2, 3], 2)))


@pytest.mark.parametrize(
    "call",
    [
        lambda: F.tanh(tF.ones([2])),
        lambda: tF.tanh(F.ones([2])),
        lambda: F.pow(tF.ones([2]), 2),
        lambda: F.ones([2]) + tF.ones([2]),
        lambda: F.ones([2]) + "1",
        lambda: np.ones(2) * F.ones([2]),
        lambda: F.sum(F.ones([2])),
        lambda: F.sum(F.ones([2]), 0.0),
        lambda: F.pick(F.ones([2]), 0, 0),
        lambda: F.pick(F.ones([2]), [0.0], 0),
        lambda: F.input([1.0, 2.0]),
        lambda: F.raw_input([2], ["a", "b"]),
        lambda: F.parameter(tF.ones([2])),
        lambda: tF.ones([2], graph=F.ones([2]).graph()),
    ],
)
def test_wrong_types_raise(call):
    with pytest.raises(TypeError):
        call()
