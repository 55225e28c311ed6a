"""`from_pretrained`, and the architectures that it knows."""

from __future__ import annotations

import os
from typing import Any

from tabane.models.alexnet import AlexNet
from tabane.models.efficientnet import EfficientNet
from tabane.models.hub import Source
from tabane.models.hub_loading import load_model
from tabane.models.language_models import LANGUAGE_MODELS
from tabane.models.lenet import LeNet
from tabane.models.model import Model
from tabane.models.resnet import ResNet
from tabane.models.vit import ViT

_CLASSES: tuple[type[Model], ...] = (
    AlexNet,
    EfficientNet,
    LeNet,
    ResNet,
    ViT,
    *LANGUAGE_MODELS.values(),
)
ARCHITECTURES = {cls.hub_type: cls for cls in _CLASSES}


def from_pretrained(
    name_or_folder: str | os.PathLike[str], *, dtype: Any = "float32", revision: str | None = None
) -> Any:
    """The Model in a folder or, with the `hub` extra, at "owner/name" on the Hugging Face Hub. It is in eval mode.

    Only config.json and safetensors files are read. A field or weight that the model cannot honour raises, by name.

    Args:
        dtype: what the weights are converted to, however they are stored.
        revision: a branch, tag or commit on the Hub.
    """
    return load_model(Source(name_or_folder, revision), ARCHITECTURES, dtype)
