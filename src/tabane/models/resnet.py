"""ResNet (He et al., 2016), with timm's keys. A bottleneck takes its stride in the 3×3 convolution."""

from __future__ import annotations

from dataclasses import dataclass
from types import MappingProxyType

from tabane import Tensor, nn
from tabane.models.timm import TimmModel
from tabane.models.vision import check_config, convolution, drop_path
from tabane.nn import functional as F


@dataclass(frozen=True)
class ResNetConfig:
    classes: int = 1000
    channels: int = 3
    depths: tuple[int, ...] = (2, 2, 2, 2)  # blocks in each stage; a later stage has half the size and twice the width
    width: int = 64  # of the stem and the first stage
    bottleneck: bool = False
    small_images: bool = False  # a 3×3 stem that keeps the size, in place of one that divides it by 4
    dropout: float = 0.0  # before the output layer
    stochastic_depth: float = 0.0  # the last block's rate; it rises from 0 at the first

    def __post_init__(self) -> None:
        check_config(self, "dropout", "stochastic_depth")


class Block(nn.Module):
    """Two 3×3 convolutions or, as a bottleneck, 1×1, 3×3 and a 1×1 that is four times as wide."""

    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool, drop_rate: float) -> None:
        self.outputs, self.bottleneck, self.drop_rate = 4 * width if bottleneck else width, bottleneck, drop_rate
        self.conv1 = convolution(inputs, width, 1) if bottleneck else convolution(inputs, width, 3, stride)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = convolution(width, width, 3, stride if bottleneck else 1)
        self.bn2 = last = nn.BatchNorm2d(width)
        if bottleneck:
            self.conv3 = convolution(width, self.outputs, 1)
            self.bn3 = last = nn.BatchNorm2d(self.outputs)
        assert last.weight is not None
        nn.init.zeros_(last.weight)  # so each block starts as the identity
        self.downsample: nn.Module = nn.Identity()
        if stride > 1 or inputs != self.outputs:
            self.downsample = nn.Sequential(convolution(inputs, self.outputs, 1, stride), nn.BatchNorm2d(self.outputs))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        if self.bottleneck:
            y = self.bn3(self.conv3(F.relu(y)))
        return F.relu(drop_path(y, self.drop_rate, self.training) + self.downsample(x))


class ResNet(TimmModel):
    config: ResNetConfig
    hub_type = "tabane_resnet"
    head_name = "fc"
    presets = MappingProxyType(
        {
            "resnet18": ResNetConfig(),
            "resnet34": ResNetConfig(depths=(3, 4, 6, 3)),
            "resnet26": ResNetConfig(bottleneck=True),
            "resnet50": ResNetConfig(depths=(3, 4, 6, 3), bottleneck=True),
            "resnet101": ResNetConfig(depths=(3, 4, 23, 3), bottleneck=True),
            "resnet152": ResNetConfig(depths=(3, 8, 36, 3), bottleneck=True),
        }
    )

    def __init__(self, config: ResNetConfig) -> None:
        super().__init__(config)
        width, blocks = config.width, sum(config.depths)
        self.conv1 = convolution(config.channels, width, *((3, 1) if config.small_images else (7, 2)))
        self.bn1 = nn.BatchNorm2d(width)
        rates = (config.stochastic_depth * i / max(blocks - 1, 1) for i in range(blocks))
        for stage, depth in enumerate(config.depths):
            layer = nn.Sequential()
            for i in range(depth):
                block = Block(width, config.width << stage, 2 if stage and not i else 1, config.bottleneck, next(rates))
                layer.append(block)
                width = block.outputs
            self.add_module(f"layer{stage + 1}", layer)
        self.fc = nn.Linear(width, config.classes)

    def features(self, images: Tensor) -> Tensor:
        x = F.relu(self.bn1(self.conv1(images)))
        if not self.config.small_images:
            x = F.max_pool2d(x, 3, 2, 1)
        for stage in range(len(self.config.depths)):
            x = getattr(self, f"layer{stage + 1}")(x)
        return F.dropout(x.mean(axis=(-2, -1)), self.config.dropout, self.training)
