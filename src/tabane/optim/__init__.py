"""Optimizers. Each step is one fused update of all parameters."""

from tabane.optim.adam import Adam, AdamW
from tabane.optim.optimizer import Optimizer
from tabane.optim.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]
