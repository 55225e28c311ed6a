"""EfficientNet (Tan and Le, 2019), with timm's keys and symmetric padding."""

from __future__ import annotations

import math
from dataclasses import dataclass
from types import MappingProxyType

import tabane as tb
from tabane import Tensor, nn
from tabane.models.timm import TimmModel
from tabane.models.vision import check_config, convolution, drop_path
from tabane.nn import functional as F

# B0's stages: blocks, kernel size, stride, expansion and output width.
_STAGES = (
    (1, 3, 1, 1, 16),
    (2, 3, 2, 6, 24),
    (2, 5, 2, 6, 40),
    (3, 3, 2, 6, 80),
    (3, 5, 1, 6, 112),
    (4, 5, 2, 6, 192),
    (1, 3, 1, 6, 320),
)
# The factors on the width and the depth, from B0 on.
_SCALES = ((1.0, 1.0), (1.0, 1.1), (1.1, 1.2), (1.2, 1.4), (1.4, 1.8), (1.6, 2.2), (1.8, 2.6), (2.0, 3.1), (2.2, 3.6))


@dataclass(frozen=True)
class EfficientNetConfig:
    classes: int = 1000
    channels: int = 3
    width_scale: float = 1.0
    depth_scale: float = 1.0
    dropout: float = 0.0  # before the output layer
    stochastic_depth: float = 0.0  # of n blocks, the one at index i is dropped at i/n of this rate

    def __post_init__(self) -> None:
        check_config(self, "dropout", "stochastic_depth")

    def scaled(self, width: int) -> int:
        """The nearest multiple of 8 to the scaled width, or the next if that would lose more than a tenth."""
        exact = width * self.width_scale
        nearest = max(8, int(exact + 4) // 8 * 8)
        return nearest if nearest >= 0.9 * exact else nearest + 8


class SqueezeExcite(nn.Module):
    """Gates each channel by the means of all of them."""

    def __init__(self, width: int, hidden: int) -> None:
        self.conv_reduce = nn.Conv2d(width, hidden, 1)
        self.conv_expand = nn.Conv2d(hidden, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * tb.sigmoid(self.conv_expand(F.silu(self.conv_reduce(x.mean(axis=(-2, -1), keepdims=True)))))


class Block(nn.Module):
    """An inverted bottleneck: widen unless `expansion` is 1, filter each channel alone, gate, and narrow."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int, expansion: int, drop_rate: float) -> None:
        self.drop_rate, self.is_residual = drop_rate, stride == 1 and inputs == outputs
        wide = inputs * expansion
        depthwise, narrowing = convolution(wide, wide, size, stride, groups=wide), convolution(wide, outputs, 1)
        if expansion == 1:
            convolutions = {"conv_dw": depthwise, "conv_pw": narrowing}
        else:
            convolutions = {"conv_pw": convolution(inputs, wide, 1), "conv_dw": depthwise, "conv_pwl": narrowing}
        self._steps = tuple((name, f"bn{i + 1}") for i, name in enumerate(convolutions))
        for name, norm in self._steps:
            self.add_module(name, convolutions[name])
            self.add_module(norm, nn.BatchNorm2d(convolutions[name].out_channels))
        self.se = SqueezeExcite(wide, round(inputs / 4))

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for step in self._steps[:-1]:
            y = F.silu(self._normalized(y, *step))
        y = self._normalized(self.se(y), *self._steps[-1])
        return x + drop_path(y, self.drop_rate, self.training) if self.is_residual else y

    def _normalized(self, x: Tensor, name: str, norm: str) -> Tensor:
        y: Tensor = getattr(self, norm)(getattr(self, name)(x))
        return y


class EfficientNet(TimmModel):
    config: EfficientNetConfig
    hub_type = "tabane_efficientnet"
    presets = MappingProxyType(
        {f"efficientnet_b{i}": EfficientNetConfig(width_scale=w, depth_scale=d) for i, (w, d) in enumerate(_SCALES)}
    )

    def __init__(self, config: EfficientNetConfig) -> None:
        super().__init__(config)
        width, top = config.scaled(32), config.scaled(1280)
        self.conv_stem = convolution(config.channels, width, 3, 2)
        self.bn1 = nn.BatchNorm2d(width)
        depths = [math.ceil(blocks * config.depth_scale) for blocks, *_ in _STAGES]
        rates = (config.stochastic_depth * i / sum(depths) for i in range(sum(depths)))
        self.blocks = nn.Sequential()
        for depth, (_, size, stride, expansion, outputs) in zip(depths, _STAGES):
            stage = nn.Sequential()
            for i in range(depth):
                stage.append(Block(width, config.scaled(outputs), size, 1 if i else stride, expansion, next(rates)))
                width = config.scaled(outputs)
            self.blocks.append(stage)
        self.conv_head = convolution(width, top, 1)
        self.bn2 = nn.BatchNorm2d(top)
        self.classifier = nn.Linear(top, config.classes)

    def features(self, images: Tensor) -> Tensor:
        x = self.blocks(F.silu(self.bn1(self.conv_stem(images))))
        x = F.silu(self.bn2(self.conv_head(x)))
        return F.dropout(x.mean(axis=(-2, -1)), self.config.dropout, self.training)
