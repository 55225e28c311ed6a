"""The operations that policies are made of, and the running of a different one on each image."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tabane.data.augment import color
from tabane.data.augment.arguments import Sampling
from tabane.data.augment.geometry import affine
from tabane.data.augment.pixels import from_unit, per_channel, per_image, to_unit
from tabane.ir.errors import GradientError, ShapeError
from tabane.ir.types import Array
from tabane.tensors import functions as ops, random
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor

Function = Callable[[Tensor, Tensor, Sampling], Tensor]  # of the images and an amount for each
SKIP = -1


@dataclass(frozen=True)
class Operation:
    """Magnitudes from 0 to 1 give amounts from `weakest` to `strongest`. A `signed` one goes either way."""

    function: Function
    weakest: float = 0.0
    strongest: float = 0.0
    signed: bool = False
    needs_gray: bool = False

    @property
    def has_magnitude(self) -> bool:
        return self.weakest != self.strongest

    def check(self, name: str, images: Tensor) -> None:
        if self.needs_gray and images.shape[1] not in (1, 3):
            raise ShapeError(f"{name} changes colour or contrast, which needs 1 or 3 channels, got {images.shape}.")

    @compile
    def __call__(self, images: Tensor, magnitudes: Tensor | Array, signs: Tensor | Array, sampling: Sampling) -> Tensor:
        amounts = self.weakest + (self.strongest - self.weakest) * per_image(magnitudes, images)
        return self.function(images, amounts * per_image(signs, images) if self.signed else amounts, sampling)


def _on_values(function: Callable[[Tensor, Tensor], Tensor]) -> Function:
    return lambda images, amounts, _: from_unit(function(to_unit(images), amounts), images.dtype)


_CORNER = (0.0, 0.0)
OPERATIONS = {
    "ShearX": Operation(lambda x, a, how: affine(x, how, slopes=(a, 0.0), center=_CORNER), 0, 0.3, True),
    "ShearY": Operation(lambda x, a, how: affine(x, how, slopes=(0.0, a), center=_CORNER), 0, 0.3, True),
    "TranslateX": Operation(lambda x, a, how: affine(x, how, shift=(a * x.shape[3], 0.0)), 0, 150 / 331, True),
    "TranslateY": Operation(lambda x, a, how: affine(x, how, shift=(0.0, a * x.shape[2])), 0, 150 / 331, True),
    "Rotate": Operation(lambda x, a, how: affine(x, how, degrees=-a), 0, 30, True),
    "Brightness": Operation(_on_values(color.brightness), 0, 0.9, True),
    "Color": Operation(_on_values(color.saturation), 0, 0.9, True, needs_gray=True),
    "Contrast": Operation(_on_values(color.contrast), 0, 0.9, True, needs_gray=True),
    "Sharpness": Operation(_on_values(color.sharpness), 0, 0.9, True),
    "Posterize": Operation(_on_values(color.posterize), 8, 4),
    "Solarize": Operation(_on_values(color.solarize), 1, 0),
    "AutoContrast": Operation(_on_values(color.autocontrast)),
    "Equalize": Operation(_on_values(color.equalize)),
    "Invert": Operation(_on_values(color.invert)),
}


def random_signs(shape: tuple[int, ...], images: Tensor) -> Tensor:
    return ops.where(random.bernoulli(shape, device=images.device), 1.0, -1.0)


def _rounded_up(count: int) -> int:
    """2, 3, 4, 6, 8, 12, ...: few sizes need a plan. One image alone would need kernels of its own."""
    unit = 1 << max(count.bit_length() - 2, 0)
    return max(-(-count // unit) * unit, 2)


def run_chosen(
    name: str, images: Tensor, operations: Sequence[Operation], choices: Array, magnitudes: Array, sampling: Sampling
) -> Tensor:
    """Takes each image through its own operations. `choices` (steps, N) index `operations`, or are SKIP.

    At each step, an operation runs once, on only the images that chose it. The rows are sorted out on the host, since
    a graph of them would differ with every batch.
    """
    if images.requires_grad:
        raise GradientError(f"{name} passes no gradient to its images; give it images.detach().")
    per_channel("fill", sampling.fill, images)
    for operation in operations:  # a mistake must show in the first batch, whatever it draws
        operation.check(name, images)
    signs, result = random_signs(choices.shape, images).numpy(), np.array(images)
    for chosen, magnitude, sign in zip(choices, magnitudes, signs):
        for choice in np.unique(chosen[chosen != SKIP]):
            rows = np.flatnonzero(chosen == choice)
            padded = np.resize(rows, _rounded_up(len(rows)))
            group = ops.tensor(result[padded], images.dtype, images.device)
            result[rows] = operations[choice](group, magnitude[padded], sign[padded], sampling).numpy()[: len(rows)]
    return ops.tensor(result, images.dtype, images.device)
