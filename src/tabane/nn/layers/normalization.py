"""Batch, instance, group and RMS normalization layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tabane.ir.types import int64, widened
from tabane.nn import functional as F, init
from tabane.nn.buffer import Buffer
from tabane.nn.functional.normalization import Running, tracking_norm
from tabane.nn.functional.spatial import channel_axis, check_groups
from tabane.nn.layers.basic import Affine
from tabane.nn.layers.spatial import Spatial
from tabane.tensors import functions as ops
from tabane.tensors.core import Tensor
from tabane.tensors.functions.arguments import shape_of
from tabane.tensors.functions.creation import float_or


class _Tracking(Spatial, Affine):
    """A norm that can keep running statistics, in float32 or wider, and then uses those outside training."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
        axis: int | None = None,
    ) -> None:
        self.num_features, self.eps, self.momentum, self.axis = num_features, eps, momentum, axis
        self.affine, self.track_running_stats = affine, track_running_stats

        def buffer(shape: Any, dtype: Any) -> Buffer | None:
            return Buffer(ops.zeros(shape, dtype, device)) if track_running_stats else None

        self.running_mean, self.running_var = (buffer(num_features, widened(float_or(dtype))) for _ in range(2))
        self.num_batches_tracked = buffer((), int64)
        super().__init__(num_features, affine, bias, device, dtype)

    def reset_running_stats(self) -> None:
        for buffer, value in zip((self.running_mean, self.running_var, self.num_batches_tracked), (0, 1, 0)):
            if buffer is not None:
                init.constant_(buffer, value)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        super().reset_parameters()

    def _channel_axis(self, x: Tensor) -> int:
        return self._space.channel_axis(x) if self.axis is None else self.axis

    def _normalize(self, name: str, input: Any, counts_batches: bool) -> Tensor:
        x = ops.asarray(input)
        running = Running(self.running_mean, self.running_var, self.num_batches_tracked if counts_batches else None)
        if self.training and not self.track_running_stats:  # turned off later, to freeze the buffers
            running = Running()
        settings = running.mean is None or self.training, self.momentum, self.eps, self._channel_axis(x)
        return tracking_norm(name, x, running, self.weight, self.bias, *settings)


class _BatchNorm(_Tracking):
    def forward(self, input: Any) -> Tensor:
        return self._normalize("batch_norm", input, True)


class _InstanceNorm(_Tracking):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, **options)

    def forward(self, input: Any) -> Tensor:
        return self._normalize("instance_norm", input, self.momentum is None)  # PyTorch's count stays 0


class BatchNorm1d(_BatchNorm, rank=1):
    """`F.batch_norm` of (N, C) or (N, C, L). In a hidden batch, N is left out. For one example (C, L), give axis=0."""

    def _channel_axis(self, x: Tensor) -> int:
        return channel_axis("BatchNorm1d", x, self.axis) if x.ndim < 3 else super()._channel_axis(x)


class BatchNorm2d(_BatchNorm, rank=2):
    """`F.batch_norm` of (N, C, H, W) or (C, H, W). A `momentum` of None averages all batches alike."""


class BatchNorm3d(_BatchNorm, rank=3):
    """`F.batch_norm` of (N, C, D, H, W) or (C, D, H, W). A `momentum` of None averages all batches alike."""


class InstanceNorm1d(_InstanceNorm, rank=1):
    """`F.instance_norm` of (N, C, L) or (C, L)."""


class InstanceNorm2d(_InstanceNorm, rank=2):
    """`F.instance_norm` of (N, C, H, W) or (C, H, W)."""


class InstanceNorm3d(_InstanceNorm, rank=3):
    """`F.instance_norm` of (N, C, D, H, W) or (C, D, H, W)."""


class GroupNorm(Affine):
    """`F.group_norm` of (N, C, *sizes). In a hidden batch, N is left out. For one example (C, *sizes), give axis=0."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
        axis: int | None = None,
    ) -> None:
        check_groups("GroupNorm", num_groups, num_channels)
        self.num_groups, self.num_channels, self.eps, self.affine, self.axis = (
            num_groups,
            num_channels,
            eps,
            affine,
            axis,
        )
        super().__init__(num_channels, affine, bias, device, dtype)

    def forward(self, input: Any) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps, axis=self.axis)


class RMSNorm(Affine):
    """Gives the last axes, `normalized_shape`, a mean square of 1, then applies a learned scale."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.normalized_shape = shape_of("RMSNorm", normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        super().__init__(self.normalized_shape, elementwise_affine, False, device, dtype)

    def forward(self, input: Any) -> Tensor:
        return F.rms_norm(input, self.normalized_shape, self.weight, self.eps)
