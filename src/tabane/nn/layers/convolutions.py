"""Convolution layers and their transposes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from tabane.ir.errors import ShapeError
from tabane.ir.types import Shape
from tabane.nn import functional as F
from tabane.nn.functional.convolutions import padding_pairs
from tabane.nn.functional.spatial import Sizes, check_groups
from tabane.nn.layers.basic import blank, reset_uniform
from tabane.nn.layers.spatial import Spatial
from tabane.tensors import functions as ops
from tabane.tensors.core import Tensor
from tabane.tensors.functions.arguments import integers


class _Convolution(Spatial):
    transposed: ClassVar[bool]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes,
        dilation: Sizes,
        groups: int,
        bias: bool,
        algorithm: str,
        **place: Any,
    ) -> None:
        space = self._space
        check_groups(space.name, groups, in_channels, out_channels)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size, self.stride = space.sizes("kernel_size", kernel_size), space.sizes("stride", stride)
        self.dilation, self.groups, self.algorithm = space.sizes("dilation", dilation), groups, algorithm
        first, second = (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        self.weight = blank((first, second // groups, *self.kernel_size), **place)
        self.bias = blank(out_channels, **place) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_uniform(math.prod(self.weight.shape[1:]), self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bias={self.bias is not None}"


class _Conv(_Convolution):
    """The weight is (out_channels, in_channels / groups, *kernel_size). It and the bias start uniform in ±1/√fan-in.

    With `standardize`, each call uses `F.standardize_weight(weight, eps)`, and the stored weight stays as it is.
    """

    transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        algorithm: str = "auto",
        standardize: bool = False,
        eps: float = 1e-5,
    ) -> None:
        place = {"device": device, "dtype": dtype}
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups, bias, algorithm, **place)
        padding_pairs(self._space, padding, padding_mode, self.kernel_size, self.stride, self.dilation)  # checks them
        self.padding = padding if isinstance(padding, str) else self._space.sizes("padding", padding, 0)
        self.padding_mode, self.standardize, self.eps = padding_mode, standardize, eps

    def forward(self, input: Any) -> Tensor:
        function = (F.conv1d, F.conv2d, F.conv3d)[self._space.rank - 1]
        weight = F.standardize_weight(self.weight, self.eps) if self.standardize else self.weight
        settings = self.stride, self.padding, self.dilation, self.groups
        return function(input, weight, self.bias, *settings, padding_mode=self.padding_mode, algorithm=self.algorithm)


class _ConvTranspose(_Convolution):
    """The weight is (in_channels, out_channels / groups, *kernel_size)."""

    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        algorithm: str = "auto",
    ) -> None:
        if padding_mode != "zeros":
            raise ValueError(f"{self._space.name} takes only padding_mode='zeros', got {padding_mode!r}.")
        place = {"device": device, "dtype": dtype}
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups, bias, algorithm, **place)
        self.padding = self._space.sizes("padding", padding, 0)
        self.output_padding = self._space.sizes("output_padding", output_padding, 0)

    def _output_padding_for(self, x: Tensor, output_size: Sequence[int]) -> Shape:
        name, first = self._space.name, self._space.channel_axis(x) + 1
        wanted = integers(f"{name}'s output_size", output_size)
        wanted = wanted[first:] if len(wanted) == x.ndim else wanted
        settings = zip(x.shape[first:], self.kernel_size, self.stride, self.dilation, self.padding)
        least = tuple((n - 1) * step + (taps - 1) * apart + 1 - 2 * border for n, taps, step, apart, border in settings)
        most = tuple(size + step - 1 for size, step in zip(least, self.stride))
        if len(wanted) != len(least) or not all(low <= size <= high for low, size, high in zip(least, wanted, most)):
            raise ShapeError(f"{name} needs an output_size from {least} to {most} for shape {x.shape}, got {wanted}.")
        return tuple(size - low for size, low in zip(wanted, least))

    def forward(self, input: Any, output_size: Sequence[int] | None = None) -> Tensor:
        """`output_size`, the result's shape or its spatial sizes, takes the place of `output_padding`."""
        function = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[self._space.rank - 1]
        extra = self.output_padding
        if output_size is not None:
            extra = self._output_padding_for(ops.asarray(input), output_size)
        settings = self.stride, self.padding, extra, self.groups, self.dilation
        return function(input, self.weight, self.bias, *settings, algorithm=self.algorithm)


class Conv1d(_Conv, rank=1):
    """A convolution over (N, C, L) or (C, L); see `F.conv1d`. `standardize` turns on weight standardization."""


class Conv2d(_Conv, rank=2):
    """A convolution over (N, C, H, W) or (C, H, W); see `F.conv2d`. `standardize` turns on weight standardization."""


class Conv3d(_Conv, rank=3):
    """A convolution over (N, C, D, H, W) or (C, D, H, W); see `F.conv3d` and `Conv2d`."""


class ConvTranspose1d(_ConvTranspose, rank=1):
    """The transpose of a Conv1d; see `F.conv_transpose1d`."""


class ConvTranspose2d(_ConvTranspose, rank=2):
    """The transpose of a Conv2d; see `F.conv_transpose2d`."""


class ConvTranspose3d(_ConvTranspose, rank=3):
    """The transpose of a Conv3d; see `F.conv_transpose3d`."""
