"""Gradients that travel in bfloat16, against NumPy."""

import numpy as np
from support.ranks import on_ranks

import tabane as tb
from tabane import distributed, nn, optim, parallel

RANKS = 3
X = np.random.default_rng(0).normal(size=(RANKS, 96 * RANKS * 64)).astype("f4")


def gradient_and_traffic(zero, dtype):
    """The gradient of each rank is its row of X, and the weight after a step is minus their mean."""
    model = parallel.shard(nn.Linear(X.shape[1], 1, bias=False), f"zero={zero}")
    model.weight.assign(np.zeros(model.weight.shape))
    sharing = parallel.sharing_of(model)
    sharing.travelling_dtype = dtype
    assert not sharing.crosses_nodes
    distributed.traffic.clear()
    model(X[distributed.init().rank]).sum().backward()
    assert model.weight.grad.dtype == np.float32
    sent = distributed.traffic.total()
    optim.SGD(model.parameters(), lr=1).step()
    return -model.weight.numpy()[0], sent


def narrowed():
    rounded = (X * np.float32(1 / RANKS)).astype(tb.bfloat16).astype("f4")
    expected = (rounded[0] + rounded[1] + rounded[2]).astype(tb.bfloat16).astype("f4")
    for zero in range(3):
        (wide, all_bytes), (narrow, fewer_bytes) = (gradient_and_traffic(zero, x) for x in (None, tb.bfloat16))
        np.testing.assert_allclose(wide, X.mean(axis=0), atol=1e-6)
        np.testing.assert_array_equal(narrow, expected)
        assert 0.5 <= fewer_bytes / all_bytes < 0.501


def test_gradients_travel_in_half_the_bytes_and_are_summed_in_float32():
    on_ranks(RANKS, narrowed)


def crosses_nodes():
    return parallel.sharing_of(parallel.shard(nn.Linear(2, 2), "zero=0")).crosses_nodes


def test_ranks_that_share_no_memory_cross_nodes():
    assert on_ranks(2, crosses_nodes, env={"MPIR_CVAR_NOLOCAL": "1"}) == [True, True]
    assert not crosses_nodes()
