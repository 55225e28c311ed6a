import numpy as np
import pytest

from tabane.data import PADDING, TokenWindows


@pytest.mark.parametrize("count", [2, 6, 7, 8, 13, 14])
def test_windows_target_each_token_once(count):
    inputs, targets = map(np.stack, zip(*TokenWindows(np.arange(count), 3)))
    real = targets != PADDING
    assert inputs.shape[1] == 3 and real[-1].any()
    assert targets[real].tolist() == (inputs[real] + 1).tolist() == list(range(1, count))
