"""Every nesting of the transforms, against NumPy loops and finite differences.

Each transform here takes a function of a vector of three to another such function, so that any of them nest.
"""

import itertools

import numpy as np
import pytest
from support.arrays import close, normal
from support.programs import finite_differences

import tabane as tb
from tabane.tensors.variables import Parameter

DIRECTION, SCALES = normal(3, seed=1) / 2, np.array([[1.0], [-0.5]])
STEP = 2e-2


def slope(function, x, direction):
    """A sixth-order central difference, accurate enough to be nested."""
    weights = {1: 45, 2: -9, 3: 1}
    gaps = (w * (function(x + k * STEP * direction) - function(x - k * STEP * direction)) for k, w in weights.items())
    return sum(gaps) / (60 * STEP)


def pulled(function, x):
    return np.array([slope(function, x, unit) @ DIRECTION for unit in np.eye(3)])


def with_custom_rule(function):
    custom = tb.custom_vjp(function)
    custom.defvjp(lambda x: (function(x), x), lambda x, g: tb.vjp(function, x)[1](g))
    return custom


def looped(function):
    return lambda x: sum(map(function, SCALES * x))


TRANSFORMS = {
    "grad": (lambda f: tb.grad(lambda x: f(x) @ DIRECTION), lambda f: lambda x: pulled(f, x)),
    "vjp": (lambda f: lambda x: tb.vjp(f, x)[1](DIRECTION + 0 * x)[0], lambda f: lambda x: pulled(f, x)),
    "jvp": (lambda f: lambda x: tb.jvp(f, (x,), (DIRECTION + 0 * x,))[1], lambda f: lambda x: slope(f, x, DIRECTION)),
    "vmap": (lambda f: lambda x: tb.vmap(f)(SCALES * x).sum(0), looped),
    "compile": (tb.compile, lambda f: f),
    "custom_vjp": (with_custom_rule, lambda f: f),
    "batched": (lambda f: lambda x: f(tb.batched(SCALES * x)).batch_sum(), looped),
}


def is_legal(nesting):
    """Hidden batches do not nest, and `grad` needs one scalar."""
    outside = nesting[: nesting.index("batched") + 1] if "batched" in nesting else nesting
    return not {"batched", "grad"} & set(nesting[len(outside) :])


def check(nesting):
    weight, x = normal(3, 3) / 2, normal(3) / 2

    def expected(weight, x):
        function = lambda x: np.sin(x @ weight) * x  # noqa: E731
        for name in reversed(nesting):
            function = TRANSFORMS[name][1](function)
        return function(x)

    with tb.default_dtype("float64"):
        parameter, leaf = Parameter(weight), tb.tensor(x, requires_grad=True)
        function = lambda x: tb.sin(x @ parameter) * x  # noqa: E731
        for name in reversed(nesting):
            function = TRANSFORMS[name][0](function)
        close(function(tb.tensor(x)), expected(weight, x), 1e-6)
        (function(leaf) @ DIRECTION).backward()
        if len(nesting) < 3:
            close(parameter.grad, finite_differences(lambda w: expected(w, x) @ DIRECTION, weight, 1e-4))
        along = normal(3, 3, seed=2) / 2
        close((parameter.grad * along).sum(), slope(lambda w: expected(w, x), weight, along) @ DIRECTION)
        close(leaf.grad @ DIRECTION, slope(lambda x: expected(weight, x), x, DIRECTION) @ DIRECTION)


def nestings(depth):
    return list(filter(is_legal, itertools.product(TRANSFORMS, repeat=depth)))


@pytest.mark.parametrize("nesting", nestings(1), ids="-".join)
def test_alone(device, nesting):
    check(nesting)


@pytest.mark.parametrize("nesting", nestings(2) + nestings(3), ids="-".join)
def test_nested(nesting):
    with tb.device("reference"):
        check(nesting)
