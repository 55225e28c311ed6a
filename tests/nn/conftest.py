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
