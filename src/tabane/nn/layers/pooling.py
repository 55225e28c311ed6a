"""Pooling layers."""

from __future__ import annotations

from typing import Any

from tabane.nn import functional as F
from tabane.nn.functional.pooling import OutputSize
from tabane.nn.functional.spatial import Sizes
from tabane.nn.layers.spatial import Spatial
from tabane.tensors.core import Tensor


class _Pool(Spatial):
    def __init__(self, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, ceil_mode: bool) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode = padding, ceil_mode


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.dilation, self.return_indices = dilation, return_indices

    def forward(self, input: Any) -> Any:
        function = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[self._space.rank - 1]
        settings = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        return function(input, *settings, self.return_indices)


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, input: Any) -> Tensor:
        function = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[self._space.rank - 1]
        settings = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return function(input, *settings, self.count_include_pad, self.divisor_override)


class _AdaptiveAvgPool(Spatial):
    def __init__(self, output_size: OutputSize) -> None:
        self.output_size = output_size

    def forward(self, input: Any) -> Tensor:
        function = (F.adaptive_avg_pool1d, F.adaptive_avg_pool2d, F.adaptive_avg_pool3d)[self._space.rank - 1]
        return function(input, self.output_size)


class _AdaptiveMaxPool(Spatial):
    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        self.output_size, self.return_indices = output_size, return_indices

    def forward(self, input: Any) -> Any:
        function = (F.adaptive_max_pool1d, F.adaptive_max_pool2d, F.adaptive_max_pool3d)[self._space.rank - 1]
        return function(input, self.output_size, self.return_indices)


class MaxPool1d(_MaxPool, rank=1):
    """Each window's maximum over (N, C, L) or (C, L); see `F.max_pool1d`."""


class MaxPool2d(_MaxPool, rank=2):
    """Each window's maximum over (N, C, H, W) or (C, H, W); see `F.max_pool2d`."""


class MaxPool3d(_MaxPool, rank=3):
    """Each window's maximum over (N, C, D, H, W) or (C, D, H, W); see `F.max_pool3d`."""


class AvgPool1d(_AvgPool, rank=1):
    """Each window's mean over (N, C, L) or (C, L); see `F.avg_pool1d`."""


class AvgPool2d(_AvgPool, rank=2):
    """Each window's mean over (N, C, H, W) or (C, H, W); see `F.avg_pool2d`."""


class AvgPool3d(_AvgPool, rank=3):
    """Each window's mean over (N, C, D, H, W) or (C, D, H, W); see `F.avg_pool3d`."""


class AdaptiveAvgPool1d(_AdaptiveAvgPool, rank=1):
    """Shrinks (N, C, L) or (C, L) to `output_size` by means; see `F.adaptive_avg_pool1d`."""


class AdaptiveAvgPool2d(_AdaptiveAvgPool, rank=2):
    """Shrinks (N, C, H, W) or (C, H, W) to `output_size` by means; see `F.adaptive_avg_pool2d`."""


class AdaptiveAvgPool3d(_AdaptiveAvgPool, rank=3):
    """Shrinks (N, C, D, H, W) or (C, D, H, W) to `output_size` by means; see `F.adaptive_avg_pool3d`."""


class AdaptiveMaxPool1d(_AdaptiveMaxPool, rank=1):
    """Shrinks (N, C, L) or (C, L) to `output_size` by maxima; see `F.adaptive_max_pool1d`."""


class AdaptiveMaxPool2d(_AdaptiveMaxPool, rank=2):
    """Shrinks (N, C, H, W) or (C, H, W) to `output_size` by maxima; see `F.adaptive_max_pool2d`."""


class AdaptiveMaxPool3d(_AdaptiveMaxPool, rank=3):
    """Shrinks (N, C, D, H, W) or (C, D, H, W) to `output_size` by maxima; see `F.adaptive_max_pool3d`."""
