"""The base of layers with spatial axes, and those that resize or drop parts of their input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from tabane.nn import functional as F
from tabane.nn.functional.dropouts import check_stochastic_depth
from tabane.nn.functional.spatial import Sizes, Space
from tabane.nn.layers.basic import Dropout
from tabane.nn.module import Module
from tabane.tensors.core import Tensor


class Spatial(Module):
    """A layer over (N, C, *sizes), where N is optional. A subclass with `rank=` is for that many spatial axes."""

    _space: ClassVar[Space]

    def __init_subclass__(cls, rank: int | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if rank:
            cls._space = Space(cls.__name__, rank)


class Upsample(Module):
    """Resizes the spatial axes; see `F.interpolate`."""

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, input: Any) -> Tensor:
        settings = self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        return F.interpolate(input, *settings)


class _ChannelDropout(Spatial, Dropout):
    def forward(self, input: Any) -> Tensor:
        return (F.dropout1d, F.dropout2d, F.dropout3d)[self._space.rank - 1](input, self.p, self.training)


class Dropout1d(_ChannelDropout, rank=1):
    """Dropout of whole channels of (N, C, L) or (C, L)."""


class Dropout2d(_ChannelDropout, rank=2):
    """Dropout of whole channels of (N, C, H, W) or (C, H, W)."""


class Dropout3d(_ChannelDropout, rank=3):
    """Dropout of whole channels of (N, C, D, H, W) or (C, D, H, W)."""


class StochasticDepth(Module):
    """In training, drops a residual branch for each example ("row") or for all ("batch"); see `F.stochastic_depth`."""

    def __init__(self, p: float, mode: str) -> None:
        check_stochastic_depth("StochasticDepth", p, mode)
        self.p, self.mode = p, mode

    def forward(self, input: Any) -> Tensor:
        return F.stochastic_depth(input, self.p, self.mode, self.training)
