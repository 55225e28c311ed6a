import json
from pathlib import Path

import pytest
from support.ranks import launch

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "parallel.py"


def test_two_ranks_give_the_losses_of_pytorchs_ddp():
    done = launch(2, SCRIPT, "gpt", "--entry=dp=2", "--hidden=32", "--steps=1")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["losses"] == pytest.approx([4.6171, 4.3423, 4.1129, 3.9791], abs=3e-4)  # 2.13
