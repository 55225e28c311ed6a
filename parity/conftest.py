"""The comparison that every test makes, and the table of errors that ends a run."""

import numpy as np
import pytest
import torch

import tabane as tb

TOLERANCE = 1e-4
_errors = []


@pytest.fixture(autouse=True)
def seeded():
    tb.seed(0)
    torch.manual_seed(0)


def _array(x):
    return np.asarray(x.detach() if isinstance(x, torch.Tensor | tb.Tensor) else x, np.float64)


@pytest.fixture
def agree(request):
    """Checks the largest difference, relative to the peer's largest magnitude. Of two dicts, it takes the worst key.

    Some gradients are zero but for rounding, so no key's magnitude counts as less than a thousandth of the largest.
    """

    def agree(what, ours, theirs):
        if not isinstance(theirs, dict):
            ours, theirs = {"": ours}, {"": theirs}
        assert {key: tuple(x.shape) for key, x in ours.items()} == {key: tuple(x.shape) for key, x in theirs.items()}
        sizes = {key: np.abs(_array(x)).max() for key, x in theirs.items()}
        floor = 1e-3 * max(sizes.values())
        errors = {key: np.abs(_array(ours[key]) - _array(theirs[key])).max() / max(sizes[key], floor) for key in theirs}
        _errors.append(f"{np.max(list(errors.values())):.1e}  {request.node.name}: {what}")
        assert {key: error for key, error in errors.items() if not error < TOLERANCE} == {}

    return agree


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("relative errors")
    for line in _errors:
        terminalreporter.line(line)
