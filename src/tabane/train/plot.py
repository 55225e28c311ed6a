"""A picture of a run's losses."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tabane.data.extras import from_extra
from tabane.data.lines import FilePath
from tabane.tensors.serialization import replacing
from tabane.train.metrics import read_metrics

FILE_NAME = "loss.png"
_CURVES: dict[str, dict[str, Any]] = {
    "loss": {"label": "training", "linewidth": 0.8},
    "validation_loss": {"label": "validation", "marker": "o", "markersize": 3},
}


def plot_losses(folder: FilePath) -> Any:
    """Draws the losses in a run's metrics.jsonl to loss.png beside it, and returns matplotlib's Figure."""
    figure = from_extra("matplotlib.figure", "logging").Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss")
    for name, style in _CURVES.items():
        if points := [(x["step"], x[name]) for x in read_metrics(folder) if name in x]:
            axes.plot(*zip(*points), **style)
            axes.legend(loc="upper right")
    axes.grid(alpha=0.3)
    with replacing(Path(folder, FILE_NAME).expanduser()) as draft:
        figure.savefig(draft, format="png", dpi=150)
    return figure
