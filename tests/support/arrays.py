"""Small helpers for tests of the front end."""

import gc

import numpy as np

from tabane.runtime.buffers import Buffer
from tabane.tensors.graph import Call


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def close(found, expected, tolerance=1e-5):
    found, expected = np.asarray(found), np.asarray(expected)
    assert found.shape == expected.shape
    np.testing.assert_allclose(found.astype(np.float64), expected, tolerance, tolerance)


def live_calls():
    return sum(type(each) is Call for each in gc.get_objects())


def live_bytes():
    return sum(each.nbytes for each in gc.get_objects() if type(each) is Buffer)
