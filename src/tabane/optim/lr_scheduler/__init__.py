"""Learning-rate schedules. A new rate compiles nothing."""

from tabane.optim.lr_scheduler.base import LRScheduler
from tabane.optim.lr_scheduler.one_cycle import OneCycleLR
from tabane.optim.lr_scheduler.standard import (
    ConstantLR,
    CosineAnnealingLR,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    MultiStepLR,
    SequentialLR,
    StepLR,
)
from tabane.optim.lr_scheduler.warmup import WarmupCosineLR, WarmupLinearLR, WarmupStepLR

__all__ = [
    "ConstantLR",
    "CosineAnnealingLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "SequentialLR",
    "StepLR",
    "WarmupCosineLR",
    "WarmupLinearLR",
    "WarmupStepLR",
]
