import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"

# From `measure.py on_torch.py WORKLOAD --hidden 32 --size 2` with PyTorch 2.13.
PYTORCH_LOSSES = {
    "mlp": [2.4952, 2.3979, 2.3089, 2.3696],
    "resnet": [3.0543, 2.6371, 2.4273, 2.37],  # with --hidden 8: a wider one amplifies rounding on so small a batch
    "gpt": [4.6186, 4.3791, 4.0545, 3.9237],
    "llama": [9.1828, 9.1987, 9.0809, 9.1371],
    "charlstm": [4.1715, 4.1671, 4.1636, 4.1597],
    "treelstm": [54.6957, 88.6177, 78.6965, 60.9098],
    "tagger": [31.966, 58.7387, 50.0114, 34.5795],
    "sentences": [8.9879, 8.9878, 9.1067, 9.1735],
    "beam": [-3.6142, -16.8729, -13.7079, -2.7496],
}


def measure(*options):
    command = [sys.executable, BENCHMARKS / "measure.py", BENCHMARKS / "on_tabane.py", *options]
    hidden = 8 if "resnet" in options else 32
    return subprocess.run([*command, f"--hidden={hidden}", "--size=2", "--seconds=0"], capture_output=True, text=True)


@pytest.mark.parametrize("arguments", [*PYTORCH_LOSSES, "treelstm --mode=plain"])
def test_the_losses_are_pytorchs(arguments):
    workload, *options = arguments.split()
    done = measure(workload, *options)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["data"] == "synthetic"
    assert result["losses"] == pytest.approx(PYTORCH_LOSSES[workload], abs=3e-4)


def test_mixed_precision_moves_the_losses_as_in_pytorch():
    losses = json.loads(measure("mlp", "--bf16").stdout)["losses"]
    assert losses == pytest.approx([2.4968, 2.3984, 2.3084, 2.3696], abs=1e-3)
    assert losses != pytest.approx(PYTORCH_LOSSES["mlp"], abs=3e-4)
