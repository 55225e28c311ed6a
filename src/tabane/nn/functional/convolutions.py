"""Convolutions in 1, 2 and 3 dimensions and their transposes, and weight standardization."""

from __future__ import annotations

from typing import Any

from tabane.ir.errors import ShapeError
from tabane.ir.types import Shape
from tabane.nn.functional.layers import layer_norm
from tabane.nn.functional.spatial import PAD_MODES, Sizes, Space, along, for_each_rank, pad
from tabane.tensors import functions as ops
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor


def padding_pairs(
    space: Space, padding: Sizes | str, padding_mode: str, kernel: Shape, stride: Shape, dilation: Shape
) -> list[tuple[int, int]]:
    """The border before and after each spatial axis."""
    if padding_mode != "zeros" and padding_mode not in PAD_MODES:
        raise ValueError(f"{space.name}'s padding_mode is one of zeros, {', '.join(PAD_MODES)}, got {padding_mode!r}.")
    if not isinstance(padding, str):
        return [(width, width) for width in space.sizes("padding", padding, 0)]
    if padding not in ("same", "valid"):
        raise ValueError(f"{space.name}'s padding is 'same', 'valid' or a number for each axis, got {padding!r}.")
    if padding == "same" and max(stride) > 1:
        raise ValueError(f"{space.name} with padding='same' needs stride 1, got {stride}; give the padding in numbers.")
    totals = [(taps - 1) * apart if padding == "same" else 0 for taps, apart in zip(kernel, dilation)]
    return [(total // 2, total - total // 2) for total in totals]


def _operands(space: Space, input: Any, weight: Any) -> tuple[Tensor, Tensor]:
    x, w = ops.asarray(input), ops.asarray(weight)
    if w.ndim != space.rank + 2:
        raise ShapeError(f"{space.name} needs a weight with {space.rank + 2} axes, got shape {w.shape}.")
    return x, w


def _biased(space: Space, y: Tensor, bias: Any) -> Tensor:
    if bias is None:
        return y
    if (b := ops.asarray(bias)).shape != y.shape[1:2]:
        raise ShapeError(f"{space.name} needs a bias of shape {y.shape[1:2]}, got {b.shape}.")
    return y + along(b, 1, y)


def _conv(
    space: Space,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    algorithm: str = "auto",
) -> Tensor:
    """From (N, in, *sizes) to (N, out, *steps), with a weight (out, in / groups, *kernel). N is optional.

    `padding` may be "same" or "valid". `padding_mode` is "zeros", or a mode of `pad`. `algorithm` is as for
    `tb.convolution`.
    """
    x, w = _operands(space, input, weight)
    stride, dilation = space.sizes("stride", stride), space.sizes("dilation", dilation)
    pairs = padding_pairs(space, padding, padding_mode, w.shape[2:], stride, dilation)
    batch = space.with_batch_axis(x)
    if padding_mode != "zeros":
        batch, pairs = pad(batch, sum(reversed(pairs), ()), padding_mode), [(0, 0)]
    y = ops.convolution(batch, w, stride=stride, padding=pairs, dilation=dilation, groups=groups, algorithm=algorithm)
    return space.shaped_as(_biased(space, y, bias), x)


def _conv_transpose(
    space: Space,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    algorithm: str = "auto",
) -> Tensor:
    """The transpose of a convolution, with a weight (in, out / groups, *kernel). The batch axis is optional.

    A strided convolution takes several sizes to the same one. `output_padding` picks which of them comes back.
    """
    x, w = _operands(space, input, weight)
    y = ops.convolution(
        space.with_batch_axis(x),
        w,
        stride=space.sizes("stride", stride),
        padding=space.sizes("padding", padding, 0),
        dilation=space.sizes("dilation", dilation),
        groups=groups,
        transposed=True,
        output_padding=space.sizes("output_padding", output_padding, 0),
        algorithm=algorithm,
    )
    return space.shaped_as(_biased(space, y, bias), x)


conv1d, conv2d, conv3d = for_each_rank(_conv)
conv_transpose1d, conv_transpose2d, conv_transpose3d = for_each_rank(_conv_transpose)


@compile
def standardize_weight(weight: Any, eps: float = 1e-5) -> Tensor:
    """Gives each output's weights, `weight[i]`, mean 0 and variance 1 (Qiao et al., 2019)."""
    w = ops.asarray(weight)
    if w.ndim < 2:
        raise ShapeError(f"standardize_weight needs a weight of shape (out, in, ...), got {w.shape}.")
    return layer_norm(w, w.shape[1:], eps=eps)
