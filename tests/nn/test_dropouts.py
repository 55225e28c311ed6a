import numpy as np
import pytest

import tabane as tb
from tabane import nn
from tabane.nn import functional as F


def check_draws(factors):
    """Each row holds one draw of p = 0.2."""
    assert (factors == factors[:, :1]).all()
    assert set(factors[:, 0]) == {0, 1.25} and 0.14 < (factors == 0).mean() < 0.26


@pytest.mark.parametrize("hide", [tb.tensor, tb.batched])
def test_whole_channels_are_dropped(hide):
    y = nn.Dropout2d(0.2)(hide(np.ones((20, 30, 2, 2)))).numpy()
    check_draws(y.reshape(600, 4))
    assert y.std(0).any() and y.std(1).any()


@pytest.mark.parametrize("hide", [tb.asarray, tb.batched])
def test_stochastic_depth_draws_for_each_row(hide):
    x = tb.tensor(np.ones((600, 3, 2)), requires_grad=True)
    y = nn.StochasticDepth(0.2, "row")(hide(x))
    (y.batch_sum() if y.batch_size else y).sum().backward()
    check_draws(y.numpy().reshape(600, 6))
    assert (x.grad.numpy() == y.numpy()).all()


@pytest.mark.parametrize("hide", [tb.tensor, tb.batched])
def test_stochastic_depth_draws_for_each_call(hide):
    x = hide(np.ones((3, 2)))
    check_draws(tb.stack([F.stochastic_depth(x, 0.2, "batch") for _ in range(600)], -1).numpy().reshape(6, 600).T)


def test_nothing_is_dropped_outside_training_and_all_at_one():
    x = tb.ones((2, 3))
    for layer in (nn.StochasticDepth(1, "row"), nn.Dropout1d(1)):
        assert not layer(x).numpy().any() and (layer.eval()(x).numpy() == 1).all()


def test_errors():
    with pytest.raises(ValueError, match="'row' or 'batch', got 'rows'"):
        nn.StochasticDepth(0.1, "rows")
    with pytest.raises(ValueError, match="from 0 to 1"):
        F.stochastic_depth(tb.ones(2), 2, "row", training=False)
    with pytest.raises(tb.ShapeError, match="dropout3d needs an input"):
        F.dropout3d(tb.ones((2, 2)))
