"""Laziness, fusion and compilation are invisible: random scripts observe what they would on eager `reference`.

For a longer search, run this file with `--hypothesis-profile=thorough`.
"""

import contextlib
import math

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, settings, strategies as st

import tabane as tb
from tabane.tensors.variables import Parameter, Variable

ROUNDS = 2  # the second finds the traces, regions and gradients that the first one cached
TOLERANCE = {"float32": 2e-3, "float64": 1e-5}  # casts round through float32


def resized(x, shape):
    return x if x.shape == tuple(shape) else x.ravel()[np.arange(math.prod(shape)).reshape(shape) % x.size]


def beside(a, b):
    """`b`, resized only if it does not broadcast with `a`."""
    fits = all(m == n or 1 in (m, n) for m, n in zip(a.shape[::-1], b.shape[::-1]))
    return b if fits else resized(b, a.shape[-1:])


def ranked(x):
    return x if x.ndim else x[None]


def pick(rng, options):
    return options[rng.integers(len(options))]


def reduce(a, b, rng):
    a = ranked(a)
    axes = tuple(axis for axis in range(a.ndim) if rng.integers(2))
    fold = pick(rng, [tb.sum, tb.mean, tb.max, tb.min, tb.logsumexp, tb.var])
    return fold(a, axis=axes or (a.ndim - 1,), keepdims=bool(rng.integers(2)))


def matmul(a, b, rng):
    a = ranked(a)
    if b.ndim == 2 and b.shape[1] == a.shape[-1]:
        return a @ b.T
    return a @ (b if b.shape[:1] == a.shape[-1:] and b.ndim < 3 else resized(b, (a.shape[-1], 3)))


def window(a, b, rng):
    options = [slice(None), slice(None, None, -1), slice(None, None, 2), slice(-2, None), 0, -1]
    return a[tuple(pick(rng, options) for _ in a.shape)]


def concat(a, b, rng):
    a = ranked(a)
    return tb.concat([a, resized(b, a.shape)], pick(rng, range(a.ndim))) if a.size < 100 else a


def split(a, b, rng):
    first, *_, last = tb.split(tb.concat([ranked(a)] * 3), 3) if len(ranked(a)) % 2 else tb.split(a, 2)
    return tb.tanh(first) * last


def gather(a, b, rng):
    a = ranked(a)
    return tb.take(a, rng.integers(-len(a), len(a), 4), 0)


def scatter(a, b, rng):
    a = ranked(a)
    update = getattr(a.at[rng.integers(0, len(a), 3)], pick(rng, ["set", "add", "max"]))
    return update(resized(b, (3, *a.shape[1:])))


def cast(a, b, rng):
    if a.dtype == tb.float32:  # rounding to fewer bits would magnify the devices' own differences
        return a.astype(tb.float64).astype(a.dtype)
    return pick(rng, [a.astype(tb.float32), a.detach().astype(tb.bfloat16)]).astype(a.dtype)


def pullback(a, b, rng):
    y, back = tb.vjp(lambda x: tb.sin(x) * x, a)
    return back(tb.tanh(y))[0]


def without_gradient(a, b, rng):
    with tb.no_grad():
        return a * 0.5


OPERATORS = {
    "add": lambda a, b, rng: a + beside(a, b),
    "subtract": lambda a, b, rng: a - beside(a, b),
    "multiply": lambda a, b, rng: a * beside(a, b),
    "divide": lambda a, b, rng: a / (1 + beside(a, b) ** 2),
    "where": lambda a, b, rng: tb.where(a > 0.123, a, beside(a, b)),
    "scale": lambda a, b, rng: a * pick(rng, [1, 1.0, -1.0, 0.0, 0.37]) + pick(rng, [0, -0.0, 0.25]),
    "unary": lambda a, b, rng: pick(rng, [tb.tanh, tb.sigmoid, tb.sin, tb.negative, tb.erf])(a),
    "relu": lambda a, b, rng: tb.relu(a - 0.123),
    "softmax": lambda a, b, rng: tb.softmax(ranked(a)),
    "cumsum": lambda a, b, rng: tb.cumsum(ranked(a), -1),
    "reshape": lambda a, b, rng: a.reshape(pick(rng, [(-1,), a.shape[::-1], (1, -1), a.shape])),
    "transpose": lambda a, b, rng: tb.transpose(a, rng.permutation(a.ndim).tolist()),
    "broadcast": lambda a, b, rng: tb.broadcast_to(a, (2, *a.shape)) if a.ndim < 3 else a,
    "lookup": lambda a, b, rng: ranked(a)[(b.ravel()[:3] * 1.37 + 0.123).astype(tb.int32) % len(ranked(a))],
    "noise": lambda a, b, rng: a + tb.random.normal(like=a),
    "dropout": lambda a, b, rng: a * tb.random.bernoulli(like=a, p=0.7),
    "detach": lambda a, b, rng: a.detach(),
    "vmap": lambda a, b, rng: tb.vmap(lambda row: tb.tanh(row) * b.ravel().mean())(ranked(a)),
    "batch_mean": lambda a, b, rng: pooled(a),
    **{
        f.__name__: f
        for f in (reduce, matmul, window, concat, split, gather, scatter, cast, pullback, without_gradient)
    },
}


def pooled(x):
    return x if x.batch_size is None else x.batch_mean()


# Operands are counted back from the newest value, so that small numbers make deep graphs.
positions = st.integers(0, 2) | st.integers(0, 30)
steps = st.tuples(st.sampled_from(sorted(OPERATORS)), positions, positions, st.integers(0, 999), st.booleans())
events = st.one_of(
    st.tuples(st.sampled_from(["read", "export", "drop", "assign", "update", "freeze", "zero_grad"]), positions),
    st.tuples(st.sampled_from(["backward", "retained_backward", "read_grad", "update"]), positions),
)
blocks = st.tuples(st.lists(steps, min_size=1, max_size=7).map(tuple), st.lists(events, max_size=4))
scripts = st.lists(blocks, min_size=2, max_size=5)


class Run:
    """One execution of a script, and all that it observes."""

    def __init__(self, mode):
        self.mode, self.rng = mode, np.random.default_rng(0)
        self.parameters = [Parameter(self.rng.uniform(-1, 1, shape)) for shape in [(3, 4), (4,), (4, 4)]]
        self.velocities = [Variable(tb.zeros_like(p)) for p in self.parameters]
        self.values, self.observed, self.functions, self.largest = [], [], {}, 0.0

        @tb.compile(atomic=True)
        def update(which, gradient, rate):
            parameter, velocity = self.parameters[which], self.velocities[which]
            velocity.assign(0.5 * velocity + tb.tanh(gradient))
            parameter.assign(parameter - rate * velocity)

        self.step = update.__wrapped__ if mode == "oracle" else update

    def at(self, position):
        values = [*self.parameters, *self.values]
        return values[-1 - position % len(values)]

    def compute(self, steps):
        def function(values):
            values, held = [*self.parameters, *values], []
            for name, i, j, seed, hold in steps:
                a, b = values[-1 - i % len(values)], values[-1 - j % len(values)]
                x = OPERATORS[name](a, b, np.random.default_rng(seed))
                values.append(x.astype(x.dtype))  # never the Parameter itself, which changes
                held.append(hold)
                if self.mode == "oracle":
                    self.largest = max(self.largest, abs(x.numpy()).max())
            return [x for x, hold in zip(values[-len(steps) :], [*held[:-1], True]) if hold]

        if self.mode == "compiled":
            function = self.functions.setdefault(steps, tb.compile(function))
        self.values += function(self.values)

    def read(self, position):
        self.observed.append(self.at(position).numpy())

    def export(self, position):
        self.observed.append(np.asarray(self.at(position)))  # a view, which no later work may overwrite

    def drop(self, position):
        if len(self.values) > 1:
            del self.values[-1 - position % len(self.values)]

    def assign(self, position):
        parameter = self.parameters[position % 3]
        parameter.assign(resized(pooled(self.at(position // 3)), parameter.shape))

    def update(self, position):
        parameter = self.parameters[position % 3]
        self.step(position % 3, parameter if parameter.grad is None else parameter.grad, 0.1 + position / 100)

    def freeze(self, position):
        self.parameters[position % 2].requires_grad_(position % 3 == 2)

    def zero_grad(self, position):
        self.parameters[position % 3].grad = None

    def read_grad(self, position):
        gradient = self.parameters[position % 3].grad
        self.observed.append(np.zeros(()) if gradient is None else gradient.numpy())

    def retained_backward(self, position, retain_graph=True):
        # Every Parameter takes part, because simplification may decide between a gradient of zeros and none.
        loss = pooled(tb.sin(self.at(position)).ravel().mean()) + 0.1 * sum(p.mean() for p in self.parameters)
        loss.backward(retain_graph=retain_graph)
        self.losses.append(loss)

    def backward(self, position):
        self.retained_backward(position, retain_graph=False)
        self.values = [x.detach() for x in self.values]

    def play(self, script):
        tb.seed(0)
        for _ in range(ROUNDS):
            leaf = tb.tensor(self.rng.uniform(-1, 1, (3, 4)), requires_grad=True)
            self.values, self.losses = [tb.batched(self.rng.uniform(-1, 1, (2, 4))), leaf * 1], []
            for steps, events in script:
                self.compute(steps)
                for event, position in events:
                    getattr(self, event)(position)
            self.retained_backward(0, retain_graph=False)
            self.update(0)
            gradients = [tb.zeros_like(x) if x.grad is None else x.grad for x in (leaf, *self.parameters)]
            self.observed += [x.numpy() for x in (*gradients, *self.losses, *self.values, *self.parameters)]
        return self


def observe(script, dtype, device, mode):
    eager = tb.eager() if mode in ("eager", "oracle") else contextlib.nullcontext()
    with tb.device(device), tb.default_dtype(dtype), eager:
        return Run(mode).play(script)


@pytest.mark.parametrize(("device", "share"), [("reference", 1), ("cpu", 0.1)])  # compiling takes most of the time
def test_every_mode_observes_the_same(device, share):
    examples = math.ceil(share * settings().max_examples)

    @settings(max_examples=examples, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    @given(scripts, st.sampled_from(["float32", "float64"]))
    def check(script, dtype):
        oracle = observe(script, dtype, "reference", "oracle")
        assume(oracle.largest < 100)  # beyond this, rounding is magnified past any tolerance
        for mode in ("lazy", "eager", "compiled"):
            found = observe(script, dtype, device, mode).observed
            for i, (each, expected) in enumerate(zip(found, oracle.observed, strict=True)):
                error = TOLERANCE[dtype] * max(1, abs(expected).max())
                np.testing.assert_allclose(each, expected, 0, error, err_msg=f"{mode}, observation {i}", strict=True)

    check()
