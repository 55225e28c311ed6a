import numpy as np
import pytest

from tabane.data import PADDING, all_windows, random_windows


def test_random_windows_reach_both_ends_and_target_the_next_token():
    inputs, targets = random_windows(np.arange(7), 100, 4, np.random.default_rng(0))
    assert set(map(tuple, inputs)) == {(0, 1, 2, 3), (1, 2, 3, 4), (2, 3, 4, 5)}
    assert (targets == inputs + 1).all()


@pytest.mark.parametrize("count", [2, 6, 7, 8, 13, 14])
def test_all_windows_target_each_token_once(count):
    inputs, targets = map(np.stack, zip(*all_windows(np.arange(count), 2, 3)))
    real = targets != PADDING
    assert inputs.shape[1:] == (2, 3) and real[-1].any()
    assert targets[real].tolist() == (inputs[real] + 1).tolist() == list(range(1, count))
