"""The Trainer, and the folder that makes any training loop resumable."""

from tabane.train.checkpoint import Checkpoint
from tabane.train.counting import count_targets
from tabane.train.metrics import read_metrics
from tabane.train.plot import plot_losses
from tabane.train.run import Run
from tabane.train.signals import Stopped
from tabane.train.trainer import Trainer

__all__ = ["Checkpoint", "Run", "Stopped", "Trainer", "count_targets", "plot_losses", "read_metrics"]
