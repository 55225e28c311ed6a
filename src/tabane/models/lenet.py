"""LeNet-5 (LeCun et al., 1998), in its usual modern form: all maps connected, and a linear output layer."""

from __future__ import annotations

from dataclasses import dataclass

import tabane as tb
from tabane import Tensor, nn
from tabane.models.vision import ImageClassifier, check_config, check_size
from tabane.nn import functional as F


@dataclass(frozen=True)
class LeNetConfig:
    classes: int = 10
    channels: int = 1
    image_size: int = 28  # padded by 2 on each side, which gives the paper's 32

    def __post_init__(self) -> None:
        check_config(self)
        if self.image_size < 12:
            raise ValueError(f"LeNet needs an image_size of 12 or more, got {self.image_size}.")


class LeNet(ImageClassifier):
    config: LeNetConfig
    hub_type = "tabane_lenet"

    def __init__(self, config: LeNetConfig) -> None:
        super().__init__(config)
        self.conv1 = nn.Conv2d(config.channels, 6, 5, padding=2)
        self.conv2 = nn.Conv2d(6, 16, 5)
        self.fc1 = nn.Linear(16 * ((config.image_size // 2 - 4) // 2) ** 2, 120)
        self.fc2 = nn.Linear(120, 84)
        self.classifier = nn.Linear(84, config.classes)

    def features(self, images: Tensor) -> Tensor:
        check_size(self, images, self.config.image_size)
        x = F.avg_pool2d(tb.tanh(self.conv1(images)), 2)
        x = F.avg_pool2d(tb.tanh(self.conv2(x)), 2)
        return tb.tanh(self.fc2(tb.tanh(self.fc1(x.flatten(-3)))))
