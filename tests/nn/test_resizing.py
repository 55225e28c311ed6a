import numpy as np
import pytest
from support.arrays import close, normal

import tabane as tb
from tabane import nn
from tabane.nn import functional as F

ROWS = np.array([[[[1.0, 4, 2, 8, 5]] * 2]])
# A row of what PyTorch 2.13 makes of ROWS.
RESIZED = [
    ({"size": (2, 3)}, [1.0, 4.0, 8.0]),
    ({"size": (2, 3), "mode": "nearest-exact"}, [1.0, 2.0, 5.0]),
    ({"scale_factor": (1, 1.3)}, [1.0, 1.0, 4.0, 2.0, 8.0, 8.0]),
    ({"size": (2, 3), "mode": "area"}, [2.5, 4.6667, 6.5]),
    ({"size": (2, 6), "mode": "bilinear"}, [1.0, 3.25, 2.8333, 4.5, 7.25, 5.0]),
    ({"size": (2, 4), "mode": "bilinear", "align_corners": True}, [1.0, 3.3333, 6.0, 5.0]),
    ({"scale_factor": (1, 0.7), "mode": "bilinear"}, [1.6429, 2.7143, 7.7857]),
    ({"scale_factor": (1, 0.7), "mode": "bilinear", "recompute_scale_factor": True}, [2.0, 2.0, 6.0]),
    ({"size": (2, 6), "mode": "bicubic"}, [0.8424, 3.5312, 2.4029, 4.4544, 7.9531, 4.8424]),
    ({"size": (2, 4), "mode": "bicubic", "align_corners": True}, [1.0, 3.3704, 6.3333, 5.0]),
    ({"size": (2, 2), "mode": "bilinear", "antialias": True}, [2.7727, 5.5]),
    ({"size": (2, 3), "mode": "bicubic", "antialias": True}, [2.1231, 3.8977, 6.3692]),
    ({"size": (2, 6), "mode": "bicubic", "antialias": True}, [0.8893, 3.4733, 2.5194, 4.3886, 7.7481, 4.8893]),
]


@pytest.mark.parametrize(("settings", "row"), RESIZED)
def test_rows_and_columns_are_resized_as_in_pytorch(settings, row):
    close(F.interpolate(ROWS, **settings), [[[row] * 2]], 1e-4)
    swapped = {key: x[::-1] if isinstance(x, tuple) else x for key, x in settings.items()}
    close(F.interpolate(ROWS[0].mT, **swapped).mT, [[row] * 2], 1e-4)


@pytest.mark.parametrize(("mode", "rank"), [("linear", 1), ("bilinear", 2), ("trilinear", 3)])
def test_linear_modes(check, mode, rank):
    def line(x):
        return np.interp((np.arange(4) + 0.5) * len(x) / 4 - 0.5, np.arange(len(x)), x)

    def formula(x):
        for axis in range(2, x.ndim):
            x = np.apply_along_axis(line, axis, x)
        return x

    check(nn.Upsample(4, mode=mode), formula, normal(1, 2, *(5, 2, 1)[:rank]))


def test_nearest_repeats_and_keeps_integers(check):
    check(nn.Upsample(scale_factor=2), lambda x: x.repeat(2, 2).repeat(2, 3), normal(1, 2, 2, 3))
    labels = F.interpolate(tb.batched(np.array([[[2**40 + 1, 7]]])), 3)
    assert (labels.dtype, labels.tolist()) == (tb.int64, [[[2**40 + 1, 2**40 + 1, 7]]])
    assert F.interpolate(tb.tensor(ROWS, tb.bfloat16), 3, mode="bicubic").dtype == tb.bfloat16


@pytest.mark.parametrize(
    ("mode", "row"),
    [
        ("constant", [0, 0, 1, 4, 2, 8]),
        ("reflect", [2, 4, 1, 4, 2, 8]),
        ("replicate", [1, 1, 1, 4, 2, 8]),
        ("circular", [2, 8, 1, 4, 2, 8]),
    ],
)
def test_pad_starts_from_the_last_axis_and_crops(mode, row):
    assert F.pad(ROWS, (2, -1, -1, 0), mode).tolist() == [[[row]]]


def test_pad_with_a_value():
    assert F.pad(np.array([[1]]), (0, 1, 1, 0), value=7).tolist() == [[7, 7], [1, 7]]


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "got 'lanczos'", lambda: F.interpolate(ROWS, 2, mode="lanczos")),
        (ValueError, "either size or scale_factor", lambda: F.interpolate(ROWS, 2, 2)),
        (ValueError, "got 'nearest'", lambda: F.interpolate(ROWS, 2, align_corners=False)),
        (ValueError, "got 'area'", lambda: F.interpolate(ROWS, 2, mode="area", antialias=True)),
        (ValueError, "recompute_scale_factor", lambda: F.interpolate(ROWS, 2, recompute_scale_factor=True)),
        (tb.ShapeError, r"mode='linear' needs an input \(N, C, L\)", lambda: F.interpolate(ROWS, 2, mode="linear")),
        (tb.ShapeError, "without a batch axis", lambda: F.interpolate(ROWS[0, 0], 2)),
        (tb.ShapeError, r"\(2, 5\) to \(0, 1\)", lambda: F.interpolate(ROWS, scale_factor=0.3)),
        (tb.ShapeError, "a pair of widths", lambda: F.pad(ROWS, (1, 1, 1))),
        (tb.ShapeError, "crop more", lambda: F.pad(ROWS, (-3, -3))),
        (ValueError, "got 'edge'", lambda: F.pad(ROWS, (1, 1), "edge")),
        (ValueError, "only with mode='constant'", lambda: F.pad(ROWS, (1, 1), "reflect", 1)),
    ],
)
def test_errors(error, message, call):
    with pytest.raises(error, match=message):
        call()
