"""Training a language model: the loop, and the folder that makes a run resumable."""

from tabane.train.checkpoint import Checkpoint
from tabane.train.loop import Recipe, Step, Trainer
from tabane.train.origin import Pretrained
from tabane.train.run import Run

__all__ = ["Checkpoint", "Pretrained", "Recipe", "Run", "Step", "Trainer"]
