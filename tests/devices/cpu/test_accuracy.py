"""Long sums keep their digits."""

import numpy as np
import pytest

import tabane as tb


def test_a_long_dot_product():
    array = np.random.default_rng(0).random(10**7, np.float32)
    x, exact = tb.tensor(array, device="cpu"), array.astype(np.float64)
    assert (x @ x).item() == pytest.approx(exact @ exact, rel=1e-5)
