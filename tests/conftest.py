import os
import tempfile
from pathlib import Path

import pytest

# Kernels are cached across test runs, but never in the user's own cache.
os.environ.setdefault("TABANE_CACHE_DIR", str(Path(tempfile.gettempdir()) / f"tabane-tests-{os.getuid()}"))

import tabane as tb


@pytest.fixture(autouse=True)
def seeded():
    tb.seed(0)


@pytest.fixture(params=["reference", "cpu"])
def device(request):
    """Runs the test once on each device."""
    with tb.device(request.param):
        yield request.param
