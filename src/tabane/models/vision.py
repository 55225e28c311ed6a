"""What the image classifiers share."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Self

import tabane as tb
from tabane import Tensor, nn
from tabane.ir.types import FLOATS
from tabane.models.model import Model
from tabane.nn.functional.layers import dropped

_LABEL_NOTES = ("id2label", "label2id", "_num_labels", "label_names", "label_descriptions")


class ImageClassifier(Model):
    """Float images (..., channels, height, width) to logits (..., classes). Subclasses define `features`."""

    head_name = "classifier"

    def features(self, images: Tensor) -> Tensor:
        """What the output layer reads, (..., width)."""
        raise NotImplementedError

    def forward(self, images: Any) -> Tensor:
        head, name, channels = getattr(self, self.head_name), type(self).__name__, self.config.channels
        x = tb.asarray(images, device=head.weight.device)
        if x.ndim not in (3, 4) or x.shape[-3] != channels:
            raise tb.ShapeError(
                f"this {name} needs images ({channels}, height, width), or a batch of them, got {x.shape}; "
                "if the channels come last, use tb.moveaxis(images, -1, -3)."
            )
        if x.dtype not in FLOATS:
            raise tb.DTypeError(f"{name} needs float images, got {x.dtype}; scale and center them as in training.")
        logits: Tensor = head(self.features(x.astype(head.weight.dtype)))
        return logits

    def reset_classifier(self, classes: int) -> Self:
        """Puts in a new output layer, to fine-tune on other classes."""
        self.config = dataclasses.replace(self.config, classes=classes)
        self.hub_notes = {name: note for name, note in self.hub_notes.items() if name not in _LABEL_NOTES}
        old = getattr(self, self.head_name).weight
        setattr(self, self.head_name, nn.Linear(old.shape[1], classes, device=old.device, dtype=old.dtype))
        return self


def check_config(config: Any, *rates: str) -> None:
    """The named fields are probabilities, and all other numbers are sizes."""
    for name, value in vars(config).items():
        if name in rates:
            if not 0 <= value < 1:
                raise ValueError(f"{type(config).__name__} needs {name} from 0 to below 1, got {value}.")
        elif not isinstance(value, bool) and min(value if isinstance(value, tuple | list) else [value], default=0) <= 0:
            raise ValueError(f"{type(config).__name__} needs positive {name}, got {value}.")


def check_size(model: ImageClassifier, images: Tensor, size: int) -> None:
    if images.shape[-2:] != (size, size):
        raise tb.ShapeError(
            f"this {type(model).__name__} needs images of {size} by {size} pixels, got {images.shape}; "
            "resize them with F.interpolate."
        )


def convolution(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    """For use before a batch norm: no bias, padded to keep the size, and scaled to keep the gradient's variance."""
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    nn.init.normal_(layer.weight, std=math.sqrt(2 * groups / (outputs * size * size)))
    return layer


def drop_path(branch: Tensor, rate: float, training: bool) -> Tensor:
    """Stochastic depth: each image keeps a residual branch or loses all of it, however the images are batched."""
    if not (training and rate):
        return branch
    return dropped(branch, tb.random.bernoulli((*branch.shape[:-3], 1, 1, 1), rate, like=branch), rate)
