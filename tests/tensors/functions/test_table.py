"""Every array function against NumPy, finite differences, and a loop over a batch.

A case is an expression in `xp`, which stands for `tb` or NumPy, and the arrays named in `INPUTS`. Where NumPy lacks the
function, a second expression gives the truth. Rules are the same on every device, so only the values run on both.
"""

import math
import re
from typing import NamedTuple

import numpy as np
import pytest
from support import windows  # noqa: F401  (the table names it)

import tabane as tb


def signed(*shape):
    """Distinct, and away from 0 and from the integers, where functions have kinks."""

    def draw(rng):
        size = math.prod(shape)
        magnitudes = 0.11 + 0.8 * (rng.permutation(size) + rng.uniform(0.2, 0.8, size)) / max(size, 1)
        return ((magnitudes + rng.integers(0, 2, size)) * rng.choice([-1, 1], size)).reshape(shape)

    return draw


def integer(low, high, *shape):
    return lambda rng: rng.integers(low, high, shape)


INPUTS = {
    "s": signed(),
    "u": signed(4),
    "v": signed(4),
    "w": signed(3),
    "a": signed(3, 4),
    "b": signed(3, 4),
    "c": signed(4, 2),
    "q": signed(3, 3),
    "t": signed(2, 3, 4),
    "r": signed(2, 4, 3),
    "none": signed(0),
    "rows": signed(0, 4),
    "pos": lambda rng: rng.uniform(1.2, 2.8, (3, 4)),
    "unit": lambda rng: rng.uniform(-0.9, 0.9, (3, 4)),
    "k": integer(-2, 3),
    "i": integer(-3, 3, 5),
    "ids": integer(0, 4, 3),
    "m": integer(-9, 9, 3, 4),
    "n": integer(1, 4, 3, 4),
    "mask": lambda rng: rng.random((3, 4)) < 0.5,
}


class Case(NamedTuple):
    text: str
    truth: str

    def inputs(self, seed=0):
        rng, words = np.random.default_rng(seed), re.findall(r"(?<![.\w])[a-z]+\b(?!=)", re.sub("'.*?'", "", self.text))
        return {name: np.asarray(draw(rng)) for name, draw in INPUTS.items() if name in words}

    def run(self, inputs):
        return listed(eval(self.text, {"xp": tb, "np": np, **inputs}))

    def expected(self, inputs):
        with np.errstate(all="ignore"):
            return [np.asarray(x) for x in listed(eval(self.truth, {"xp": np, **globals(), **inputs}))]


def listed(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def updated(x, index, value, ufunc=None):
    x = x.copy()
    x.__setitem__(index, value) if ufunc is None else ufunc.at(x, index, value)
    return x


def by_segment(fold, data, ids, empty):
    return np.stack([fold(data[ids == j], 0) if j in ids else np.full(data.shape[1:], empty) for j in range(5)])


def scanned(x, delta, a, b, c, state):
    outputs = []
    for t in range(len(x)):
        state = np.exp(delta[t][:, None] * a) * state + np.outer(delta[t] * x[t], b[t])
        outputs.append(state @ c[t])
    return np.stack(outputs)


def each(template, names):
    return [template.replace("@", name) for name in names.split()]


TABLE = [
    *each("xp.@(a)", "abs ceil cos cosh exp exp2 expm1 floor negative reciprocal rint sign sin sinh square trunc"),
    *each("xp.@(a)", "absolute arcsinh arctan tanh isnan isinf isfinite logical_not nan_to_num round"),
    *each("xp.@(unit)", "arcsin arccos arctanh log1p tan"),
    *each("xp.@(pos)", "arccosh log log2 log10 sqrt"),
    *each("xp.@(a, u)", "add subtract multiply divide maximum minimum arctan2 copysign hypot logaddexp"),
    *each("xp.@(a, pos)", "floor_divide remainder mod fmod"),
    *each("xp.@(m, n)", "equal not_equal less less_equal greater greater_equal floor_divide remainder fmod power"),
    *each("xp.@(m, n)", "bitwise_and bitwise_or bitwise_xor left_shift right_shift divide isclose"),
    *each("xp.@(m, mask)", "logical_and logical_or logical_xor"),
    *each("pos ** @", "2 3 4 5 0 0.5 -0.5 -1 -2 1.7 a"),
    "xp.power(2.0, a), 1 - a, 3 / a, -a, +a, 7 // pos, 7 % pos",
    "xp.invert(m), ~mask, m ** 2, m ** 5, 1 << n, 64 >> n, 5 & m, 5 | m, 5 ^ m",
    "xp.where(mask, a, u), xp.where(m, 1.5, s)",
    "xp.clip(a, -1, 1), a.clip(u), a.clip(None, s), m.clip(-2, 5)",
    "xp.round(m * 7, -1), xp.round(m, 1)",
    "xp.allclose(a, b), xp.allclose(a, a), xp.array_equal(m, m), xp.array_equal(m, n), xp.array_equal(u, w)",
    ("xp.relu(a)", "np.maximum(a, 0)"),
    ("xp.sigmoid(a)", "1 / (1 + np.exp(-a))"),
    ("xp.rsqrt(pos)", "pos ** -0.5"),
    ("xp.erf(a)", "np.vectorize(math.erf, [a.dtype])(a)"),
    ("xp.erfc(a)", "np.vectorize(math.erfc, [a.dtype])(a)"),
    # Reductions
    *each("xp.@(t), t.@(axis=1), t.@(axis=(2, 0), keepdims=True)", "sum prod mean var std max min any all"),
    *each("xp.@(t), t.@(1), t.@(-1, keepdims=True)", "argmax argmin"),
    *each("xp.@(a), a.@(0), a.@(-1)", "cumsum cumprod"),
    *each("xp.@(rows, 0), xp.@(rows, 1), xp.@(none)", "sum prod any all cumsum count_nonzero"),
    "xp.var(a, 1, ddof=1), xp.std(a, ddof=2), xp.sum(a, ())",
    "m.sum(0), mask.sum(), m.mean(1), n.prod(1), mask.cumsum(1), mask.max(axis=0), mask.argmax(1), m.argmin(0)",
    "xp.count_nonzero(m), xp.count_nonzero(mask, 0, keepdims=True)",
    "xp.diff(a), xp.diff(a, 2, 0), xp.diff(a, 0), xp.diff(a, 7), xp.diff(mask)",
    ("xp.logsumexp(t), xp.logsumexp(t, (0, 2))", "np.log(np.exp(t).sum()), np.log(np.exp(t).sum((0, 2)))"),
    ("xp.softmax(t), xp.softmax(t, 0)", "softmax(t, -1), softmax(t, 0)"),
    ("xp.log_softmax(t, 1)", "np.log(softmax(t, 1))"),
    "xp.linalg.norm(t), xp.linalg.norm(a, 'fro'), xp.linalg.norm(t, axis=1, keepdims=True), xp.linalg.norm(none)",
    *each("xp.linalg.norm(a, @, 1)", "0 1 2 3 0.5 -1 np.inf -np.inf"),
    *each("xp.linalg.norm(a, @), xp.linalg.norm(t, @, (2, 0))", "1 -1 np.inf -np.inf"),
    ("xp.norm(u), a.norm(1, 0)", "np.linalg.norm(u), np.linalg.norm(a, 1, 0)"),
    # Order
    "xp.sort(t), xp.sort(t, axis=1), xp.sort(a, axis=None), xp.sort(rows), xp.sort(mask)",
    "xp.argsort(t), t.argsort(axis=0), xp.argsort(a, axis=None)",
    ("xp.argsort(n), xp.argsort(n, descending=True)", "n.argsort(kind='stable'), (-n).argsort(kind='stable')"),
    ("xp.sort(a, axis=0, descending=True)", "-np.sort(-a, 0)"),
    ("xp.topk(t, 2)", "-np.sort(-t)[..., :2], np.argsort(-t)[..., :2]"),
    ("xp.topk(a, 1, 0, largest=False)", "a.min(0, keepdims=True), a.argmin(0, keepdims=True)"),
    ("xp.topk(a, 0)", "a[:, :0], np.zeros((3, 0), int)"),
    "xp.median(t), xp.median(t, 1), xp.median(t, (2, 0), keepdims=True), xp.median(m, 1)",
    # Shapes
    "xp.reshape(t, (4, -1)), t.reshape(3, 8), rows.reshape(-1), s.reshape(1, 1), xp.ravel(t), t.ravel(), s.flatten()",
    ("xp.flatten(t, 1)", "t.reshape(2, 12)"),
    "xp.transpose(t), t.transpose(1, 2, 0), t.T, t.mT, a.transpose(1, 0), xp.swapaxes(t, 0, -1), s.T",
    "xp.moveaxis(t, 0, -1), xp.moveaxis(t, (0, 1), (2, 0))",
    "xp.expand_dims(a, (0, -1)), xp.expand_dims(s, 0), xp.squeeze(a[:1, None]), a[:1, None].squeeze(1)",
    "xp.broadcast_to(u, (2, 3, 4)), xp.broadcast_to(s, 0)",
    "xp.concat([a, rows, b]), xp.concatenate([a, q], -1), xp.concat([a, s], axis=None)",
    "xp.stack([a, b]), xp.stack([u, v], -1), xp.stack([s, s])",
    "xp.hstack([u, s, w]), xp.hstack([a, q]), xp.vstack([u, a]), xp.vstack([s, s]), xp.vstack([t, t])",
    "xp.unstack(t, axis=1)",
    "xp.split(a, 2, 1)",
    "xp.split(a, [1, -1, 9], 1)",
    "xp.array_split(u, 3)",
    "xp.repeat(a, 2), a.repeat(3, axis=0), xp.repeat(w, [2, 0, 1]), xp.repeat(a, 0, axis=1), xp.repeat(s, 2)",
    "xp.tile(a, 2), xp.tile(u, (2, 1, 3)), xp.tile(a, (0, 2)), xp.tile(s, ())",
    "xp.flip(t), xp.flip(t, -1), xp.flip(t, (0, 1)), xp.flip(rows), xp.flip(s)",
    "xp.roll(a, 5), xp.roll(a, -1, 0), xp.roll(t, (1, 6), (0, 2)), xp.roll(a, 1, (0, 1)), xp.roll(u, (1, 2))",
    "xp.roll(a, k, 1), xp.roll(rows, 1, 0), xp.roll(s, 1)",
    "xp.pad(a, 1), xp.pad(a, (0, 2), constant_values=s), xp.pad(none, 2), xp.pad(mask, [[1], [0]])",
    "xp.pad(a, ((1, 2), (3, 1)), constant_values=((1, 2), (3, 4))), xp.pad(u, 1, constant_values=(5, 6))",
    *each(
        "xp.pad(a, ((2, 0), (1, 3)), '@'), xp.pad(w, (7, 11), '@'), xp.pad(u[:1], 2, '@')",
        "edge reflect symmetric wrap",
    ),
    "xp.meshgrid(u, w, s)",
    "xp.meshgrid(u, w, indexing='ij')",
    "xp.meshgrid(a)",
    # Creation
    "xp.zeros_like(a), xp.ones_like(m), xp.full_like(a, 2), xp.full_like(a, s), xp.full((2, 4), u)",
    "xp.zeros((2, 0)), xp.ones(()), xp.full(3, 2.5), xp.full(3, 2), xp.full(3, True), xp.asarray([[1.0, 2]])",
    "xp.arange(5), xp.arange(7, -3, -3), xp.arange(1, 2, 0.3), xp.arange(2.5), xp.arange(3, 1)",
    "xp.linspace(0, 1, 7), xp.linspace(1, 2, 4, False), xp.linspace(3, 4, 1), xp.linspace(0, 1, 0)",
    "xp.linspace(s, u, 3), xp.linspace(-3, 4, 5, dtype='int64')",
    "xp.eye(3), xp.eye(2, 4, 1), xp.eye(3, k=-1, dtype=bool), xp.eye(0)",
    ("xp.one_hot(ids, 5)", "np.eye(5)[ids]"),
    # Matrices and products
    "xp.tril(t), xp.triu(t), xp.tril(a, k), xp.triu(mask, -1), xp.tril(rows)",
    "xp.diag(w), xp.diag(u, 2), xp.diag(u, -1), xp.diag(a, 1), xp.diag(none, 1), xp.diag(none), xp.diag(u[:1])",
    "xp.diagonal(t), t.diagonal(1, 2, 1), t.diagonal(-1, -1, 0), a.diagonal(9), a.diagonal(-9), rows.diagonal()",
    "xp.trace(q), t.trace(1, 1, 2), xp.trace(mask), xp.trace(rows)",
    "xp.matmul(a, c), u @ v, a @ u, w @ a, t @ c, q @ t, w @ t, t @ r",
    "rows @ c, rows.T @ rows, m @ n.T, mask @ mask.T",
    "xp.dot(u, v), a.dot(c), xp.dot(t, u), xp.dot(t, r), xp.dot(s, a), xp.dot(a, 2), xp.dot(none, none)",
    "xp.inner(u, v), xp.inner(t, a), xp.inner(s, u), xp.outer(u, w), xp.outer(a, s), xp.outer(none, u)",
    "xp.tensordot(t, a), xp.tensordot(a, c, 1), xp.tensordot(u, w, 0), xp.tensordot(t, r, ((2, 0), (1, 0)))",
    "xp.einsum('ij,jk', a, c), xp.einsum('ji', a), xp.einsum('ii', q), xp.einsum('ii->i', q), xp.einsum('', s)",
    "xp.einsum('...ij,...jk->...ki', t, r), xp.einsum('i...,i', a, w), xp.einsum('bij,ij->b', t, a)",
    "xp.einsum('i,ij,jk,kl,lm->m', w, a, c, c.T, b.T), xp.einsum('ij,ik->jk', rows, rows)",
    ("xp.attention(t, t, a)", "softmax(t @ t.mT / 2, -1) @ a"),
    ("xp.attention(a, b, q, causal=True, scale=1)", "softmax(np.where(np.tri(3), a @ b.T, -np.inf), -1) @ q"),
    ("xp.selective_scan(a, pos, -abs(c), b[:, :2], q[:, 1:])[0]", "scanned(a, pos, -abs(c), b[:, :2], q[:, 1:], 0)"),
    ("xp.selective_scan(q, abs(q.T), -pos, a, b, unit)[0]", "scanned(q, abs(q.T), -pos, a, b, unit)"),
    ("xp.grouped_matmul(a, r, ids % 2)", "np.einsum('ni,nio->no', a, r[ids % 2])"),
    # Sliding windows
    ("xp.convolution(t, t, stride=2, padding=2)", "windows.convolved(t, t, 2, 2)"),
    ("xp.convolution(r, t.mT[:, :2], groups=2)", "windows.convolved(r, t.mT[:, :2], groups=2)"),
    ("xp.convolution(t, a[..., None, :], stride=2, transposed=True)", "windows.deconvolved(t, a[..., None, :], 2)"),
    ("xp.window_max(t[None], 2, padding=1)", "windows.pooled(t[None], 2, padding=1)"),
    # Indexing
    "xp.take(a, i), a.take(i, 1), xp.take(t, k, -1), xp.take(rows, i, 1)",
    "xp.take_along_axis(a, n, 1), xp.take_along_axis(a, i, None), xp.take_along_axis(a[:1], n, -1)",
    "t[1], t[:, i], t[..., ::-2], t[0, :, i], t[None, :, i, i], a[k], a[i, k]",
    ("a.at[i].add(u), a.at[1:, :2].add(s)", "updated(a, i, u[None], np.add), updated(a, np.s_[1:, :2], s, np.add)"),
    ("a.at[ids % 3].set(b), a.at[:, k].set(w)", "updated(a, ids % 3, b), updated(a, np.s_[:, k], w)"),
    ("a.at[ids % 3].max(b), a.at[0].min(u)", "updated(a, ids % 3, b, np.maximum), updated(a, 0, u, np.minimum)"),
    ("a.at[mask].set(s), s.at[...].add(1)", "np.where(mask, s, a), s + 1"),
    ("xp.segment_sum(a, ids, 5)", "by_segment(np.sum, a, ids, 0.0)"),
    ("xp.segment_mean(a, ids, 5)", "by_segment(np.mean, a, ids, 0.0)"),
    ("xp.maximum(xp.segment_max(a, ids, 5), -9)", "by_segment(np.max, a, ids, -9.0)"),
    ("xp.segment_softmax(a, ids, 5)", "np.exp(a) / by_segment(np.sum, np.exp(a), ids, 0.0)[ids]"),
]
CASES = [Case(row, row) if isinstance(row, str) else Case(*row) for row in TABLE]


def cases(keep=lambda case: True):
    return pytest.mark.parametrize("case", list(filter(keep, CASES)), ids=lambda case: case.text[:60])


def floats(inputs):
    return [name for name, x in inputs.items() if x.dtype == np.float64]


def tensors(inputs):
    return {name: tb.tensor(x) for name, x in inputs.items()}


def assert_close(results, expected, tolerance):
    for i, (result, truth) in enumerate(zip(results, expected, strict=True)):
        found = result.numpy()
        assert found.shape == truth.shape, f"result {i}"
        np.testing.assert_allclose(
            found.astype(float), truth.astype(float), tolerance, tolerance, err_msg=f"result {i}"
        )


@pytest.fixture
def exact():
    with tb.device("reference"), tb.default_dtype(tb.float64):
        yield


def test_the_table_names_every_function():
    elsewhere = {"astype", "nonzero", "stop_gradient", "tensor"}
    named = set(re.findall(r"xp\.(\w+)", " ".join(case.text for case in CASES)))
    assert set(tb.tensors.functions.__all__) - named == elsewhere


@cases()
def test_float32_values(case, device):
    inputs = case.inputs()
    results, expected = case.run(tensors(inputs)), case.expected(inputs)
    assert [x.dtype for x in results] == [tb.float32 if x.dtype == np.float64 else x.dtype for x in expected]
    tb.eval(results)
    assert_close(results, expected, 2e-5)


@cases()
def test_float64_values(case, exact):
    inputs = case.inputs(seed=1)
    results, expected = case.run(tensors(inputs)), case.expected(inputs)
    assert [x.dtype for x in results] == [x.dtype for x in expected]
    assert_close(results, expected, 1e-12)


@cases(lambda case: floats(case.inputs()))
@pytest.mark.parametrize("dtype", [tb.bfloat16, tb.float16], ids=str)
def test_16_bit_floats_stay_so(case, dtype):
    inputs = case.inputs()
    rounded = inputs | {name: inputs[name].astype(dtype) for name in floats(inputs)}
    expected = case.expected(inputs | {name: rounded[name].astype(float) for name in floats(inputs)})
    with tb.device("reference"), tb.default_dtype(dtype):
        results = case.run(tensors(rounded))
    assert [x.dtype for x in results] == [dtype if x.dtype == np.float64 else x.dtype for x in expected]
    values = [pair for pair in zip(results, expected) if pair[1].dtype == np.float64]  # rounding makes ties in orders
    assert_close([x for x, _ in values], [x for _, x in values], 2**-7 if dtype == tb.bfloat16 else 2**-10)


def weighted_total(results):
    rng = np.random.default_rng(2)
    return sum((x * rng.normal(size=x.shape)).sum() for x in results if x.dtype == np.float64)


def is_differentiable(case):
    inputs = case.inputs()
    return floats(inputs) and any(x.dtype == np.float64 for x in case.expected(inputs))


@cases(is_differentiable)
def test_gradients(case, exact):
    inputs, step = case.inputs(), 1e-6
    chosen = {name: inputs[name] for name in floats(inputs)}
    gradients = tb.grad(lambda given: weighted_total(case.run(tensors(inputs) | given)))(tensors(chosen))
    for name, x in chosen.items():
        slopes = []
        for nudge in step * np.eye(x.size).reshape(x.size, *x.shape):
            up, down = (weighted_total(case.expected(inputs | {name: np.asarray(y)})) for y in (x + nudge, x - nudge))
            slopes.append((up - down) / (2 * step))
        np.testing.assert_allclose(gradients[name].numpy(), np.reshape(slopes, x.shape), 1e-5, 1e-6, err_msg=name)


@cases(Case.inputs)
def test_a_hidden_batch_equals_a_loop(case, exact):
    examples = [case.inputs(seed) for seed in range(5)]
    names = list(examples[0])
    for batched in [names] + [[name] for name in names if len(names) > 1]:
        each_example = [examples[0] | {name: example[name] for name in batched} for example in examples]
        given = tensors(examples[0]) | {name: tb.batched([x[name] for x in examples]) for name in batched}
        results, expected = case.run(given), zip(*map(case.expected, each_example))
        if batched is names:
            assert any(x.batch_size == 5 for x in results)
        assert_close(results, [np.stack(x) if y.batch_size else x[-1] for x, y in zip(expected, results)], 1e-12)
