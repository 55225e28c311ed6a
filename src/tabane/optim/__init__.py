"""Optimizers, schedules and regularizers. Each optimizer's step is one fused update of all parameters."""

from tabane.optim import lr_scheduler
from tabane.optim.adadelta import Adadelta
from tabane.optim.adagrad import Adagrad
from tabane.optim.adam import Adam, AdamW
from tabane.optim.muon import Muon
from tabane.optim.optimizer import Optimizer
from tabane.optim.regularizers import flood, l1_penalty, l2_penalty
from tabane.optim.rmsprop import RMSprop
from tabane.optim.sam import SAM
from tabane.optim.sgd import SGD

__all__ = [
    "SAM",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Muon",
    "Optimizer",
    "RMSprop",
    "flood",
    "l1_penalty",
    "l2_penalty",
    "lr_scheduler",
]
