import numpy as np
import pytest
from support.arrays import close, normal
from support.programs import finite_differences

import tabane as tb


@pytest.fixture
def check():
    """Compares a function with its NumPy formula in float64, and its gradients with that formula's differences."""

    def compare(function, formula, *arrays):
        with tb.default_dtype(tb.float64):
            inputs = [tb.tensor(x, requires_grad=True) for x in arrays]
            found, expected = function(*inputs), np.asarray(formula(*arrays))
            cotangent = normal(*expected.shape, seed=9)
            found.backward(cotangent)
        tb.eval(found, [x.grad for x in inputs])
        close(found, expected, 1e-10)
        for i, x in enumerate(inputs):

            def total(changed, i=i):
                return np.sum(formula(*arrays[:i], changed, *arrays[i + 1 :]) * cotangent)

            close(x.grad, finite_differences(total, arrays[i]), 1e-6)

    return compare


@pytest.fixture
def check_layer():
    """Like `check`, for `call(layer, x)` and `formula(x, weights by key)`, with random weights."""

    def compare(layer, call, formula, x):
        keys = list(layer.astype(tb.float64).state_dict())
        weights = {key: 0.5 * normal(*p.shape, seed=i) for i, (key, p) in enumerate(layer.named_parameters())}
        expected = np.asarray(formula(x, weights))
        cotangent = normal(*expected.shape, seed=9)
        with tb.default_dtype(tb.float64):
            layer.load_state_dict(weights)
            found = call(layer, input := tb.tensor(x, requires_grad=True))
            found.backward(cotangent)
        tb.eval(found, input.grad, [p.grad for p in layer.parameters()])
        close(found, expected, 1e-10)
        close(input.grad, finite_differences(lambda x: np.sum(formula(x, weights) * cotangent), x), 1e-6)
        for key, p in zip(keys, layer.parameters()):

            def total(changed, key=key):
                return np.sum(formula(x, weights | {key: changed}) * cotangent)

            close(p.grad, finite_differences(total, weights[key]), 1e-6)

    return compare
