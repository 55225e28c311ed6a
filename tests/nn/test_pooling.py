import numpy as np
import pytest
from support.arrays import close, normal
from support.windows import pooled

import tabane as tb
from tabane import nn
from tabane.nn import functional as F

RAMP = np.arange(1.0, 7)[None]


def test_max_pool(check):
    x = normal(1, 2, 5, 4)
    check(nn.MaxPool2d(3, 2, 1), lambda x: pooled(x, 3, 2, 1)[0], x)
    assert nn.MaxPool2d(2, dilation=2, return_indices=True)(x)[1].tolist() == pooled(x, 2, 2, 0, 2)[1].tolist()
    close(F.max_pool3d(x[None], (1, 2, 2)), pooled(x[None], (1, 2, 2), (1, 2, 2))[0])


def test_ceil_mode_keeps_a_last_window_only_if_it_starts_inside():
    assert F.max_pool1d(RAMP, 4).tolist() == [[4]]
    assert nn.MaxPool1d(4, ceil_mode=True)(-RAMP).tolist() == [[-1, -5]]
    assert F.max_pool1d(RAMP[:, :5], 2, 2, 1, ceil_mode=True).tolist() == [[1, 3, 5]]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"kernel_size": 2}, [1.5, 3.5, 5.5]),
        ({"kernel_size": 6, "stride": 1}, [3.5]),
        ({"kernel_size": 4}, [2.5]),
        ({"kernel_size": 2, "stride": 4}, [1.5, 5.5]),
        ({"kernel_size": 4, "ceil_mode": True}, [2.5, 5.5]),
        ({"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}, [1, 3, 5, 3]),
        ({"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True, "count_include_pad": False}, [1.5, 3, 5, 6]),
        ({"kernel_size": 2, "divisor_override": 1}, [3, 7, 11]),
    ],
)
def test_what_an_average_divides_by(settings, expected):
    close(nn.AvgPool1d(**settings)(RAMP), [expected])


def by_windows(x, fold, rows, columns):
    folded = [[fold(x[..., slice(*i), slice(*j)], (-2, -1)) for j in columns] for i in rows]
    return np.moveaxis(folded, (0, 1), (-2, -1))


@pytest.mark.parametrize(
    ("layer", "fold", "rows", "columns"),
    [
        (nn.AvgPool2d((5, 2)), np.mean, [(0, 5)], [(0, 2), (2, 4)]),
        (nn.AvgPool2d(3, 2, 1, count_include_pad=False), np.mean, [(0, 2), (1, 4), (3, 5)], [(0, 2), (1, 4)]),
        *(
            (layer(size), fold, rows, columns)
            for layer, fold in [(nn.AdaptiveAvgPool2d, np.mean), (nn.AdaptiveMaxPool2d, np.max)]
            for size, rows, columns in [
                (1, [(0, 5)], [(0, 4)]),
                ((3, 2), [(0, 2), (1, 4), (3, 5)], [(0, 2), (2, 4)]),
                ((None, 5), [(i, i + 1) for i in range(5)], [(0, 1), (0, 2), (1, 3), (2, 4), (3, 4)]),
            ]
        ),
    ],
)
def test_windows(check, layer, fold, rows, columns):
    check(layer, lambda x: by_windows(x, fold, rows, columns), normal(1, 2, 5, 4))


def test_adaptive_indices_are_the_inputs():
    x = normal(2, 5, 4)
    values, indices = nn.AdaptiveMaxPool2d(3, return_indices=True)(x)
    close(values.reshape(2, 9), np.take_along_axis(x.reshape(2, 20), indices.numpy().reshape(2, 9), 1))


def test_averages_keep_their_precision():
    with tb.autocast("bfloat16"):
        assert F.avg_pool1d(tb.full((1, 3), 257.0), 2, 1).tolist() == [[257, 257]]
    y = F.avg_pool1d(tb.full((1, 3), 60000, tb.float16), 2, 1)
    assert (y.dtype, y.tolist()) == (tb.float16, [[60000, 60000]])


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "at most half", lambda: F.max_pool1d(RAMP, 3, padding=2)),
        (ValueError, "stride to be 1 or more", lambda: F.avg_pool1d(RAMP, 2, 0)),
        (ValueError, "divisor_override", lambda: F.avg_pool1d(RAMP, 2, divisor_override=0)),
        (ValueError, "output_size to be 1 or more", lambda: F.adaptive_avg_pool1d(RAMP, 0)),
        (tb.ShapeError, r"max_pool1d needs a window that fits.*\(7,\).*\(6,\)", lambda: F.max_pool1d(RAMP, 7)),
        (tb.ShapeError, "avg_pool2d needs an input", lambda: F.avg_pool2d(RAMP, 1)),
        (tb.ShapeError, "not empty", lambda: F.adaptive_max_pool1d(RAMP[:, :0], 1)),
    ],
)
def test_errors(error, message, call):
    with pytest.raises(error, match=message):
        call()
