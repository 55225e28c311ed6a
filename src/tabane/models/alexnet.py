"""AlexNet (Krizhevsky et al., 2012), in its later form: one tower, and no response normalization."""

from __future__ import annotations

from dataclasses import dataclass

import tabane as tb
from tabane import Tensor, nn
from tabane.models.vision import ImageClassifier, check_config
from tabane.nn import functional as F

_SMALLEST_IMAGE = 63


@dataclass(frozen=True)
class AlexNetConfig:
    classes: int = 1000
    channels: int = 3
    widths: tuple[int, int, int, int, int] = (64, 192, 384, 256, 256)  # of the convolutions
    hidden: int = 4096
    dropout: float = 0.5

    def __post_init__(self) -> None:
        check_config(self, "dropout")
        if len(self.widths) != 5:
            raise ValueError(f"AlexNet needs the widths of five convolutions, got {self.widths}.")


class AlexNet(ImageClassifier):
    config: AlexNetConfig
    hub_type = "tabane_alexnet"

    def __init__(self, config: AlexNetConfig) -> None:
        super().__init__(config)
        a, b, c, d, e = config.widths
        self.conv1 = nn.Conv2d(config.channels, a, 11, stride=4, padding=2)
        self.conv2 = nn.Conv2d(a, b, 5, padding=2)
        self.conv3 = nn.Conv2d(b, c, 3, padding=1)
        self.conv4 = nn.Conv2d(c, d, 3, padding=1)
        self.conv5 = nn.Conv2d(d, e, 3, padding=1)
        self.dropout = nn.Dropout(config.dropout)
        self.fc1 = nn.Linear(e * 6 * 6, config.hidden)
        self.fc2 = nn.Linear(config.hidden, config.hidden)
        self.classifier = nn.Linear(config.hidden, config.classes)
        for layer in (self.conv1, self.conv2, self.conv3, self.conv4, self.conv5, self.fc1, self.fc2):
            nn.init.kaiming_normal_(layer.weight)  # with no norms, the layers' own scale would let the signal fade

    def features(self, images: Tensor) -> Tensor:
        if min(images.shape[-2:]) < _SMALLEST_IMAGE:
            raise tb.ShapeError(f"AlexNet needs images of {_SMALLEST_IMAGE} pixels a side or more, got {images.shape}.")
        x = F.max_pool2d(F.relu(self.conv1(images)), 3, 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 3, 2)
        x = F.relu(self.conv4(F.relu(self.conv3(x))))
        x = F.max_pool2d(F.relu(self.conv5(x)), 3, 2)
        x = F.relu(self.fc1(self.dropout(F.adaptive_avg_pool2d(x, 6).flatten(-3))))
        return F.relu(self.fc2(self.dropout(x)))
