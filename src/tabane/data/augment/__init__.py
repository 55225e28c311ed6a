"""Augmentation of whole batches of images, with torchvision's names, and the search for policies."""

from tabane.data.augment.augmix import AugMix, jensen_shannon_loss
from tabane.data.augment.conversions import Normalize, ToDtype
from tabane.data.augment.crops import RandomCrop, RandomHorizontalFlip, RandomResizedCrop, RandomVerticalFlip
from tabane.data.augment.erasing import Cutout, RandomErasing
from tabane.data.augment.mixing import CutMix, MixUp
from tabane.data.augment.policy import Policy, Step
from tabane.data.augment.published import AutoAugment, AutoAugmentPolicy
from tabane.data.augment.search.density import search_by_density
from tabane.data.augment.search.gradient import search_by_gradient
from tabane.data.augment.search.reinforce import search_by_reinforce
from tabane.data.augment.search.space import SearchSpace
from tabane.data.augment.search.task import Task
from tabane.data.augment.transform import Compose, Transform
from tabane.data.augment.warps import RandomAffine, RandomRotation

__all__ = [
    "AugMix",
    "AutoAugment",
    "AutoAugmentPolicy",
    "Compose",
    "CutMix",
    "Cutout",
    "MixUp",
    "Normalize",
    "Policy",
    "RandomAffine",
    "RandomCrop",
    "RandomErasing",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomVerticalFlip",
    "SearchSpace",
    "Step",
    "Task",
    "ToDtype",
    "Transform",
    "jensen_shannon_loss",
    "search_by_density",
    "search_by_gradient",
    "search_by_reinforce",
]
