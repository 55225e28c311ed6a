"""Mixing each example with the one before it in the batch, labels and all."""

from __future__ import annotations

from typing import Any

from tabane.data.augment import draws
from tabane.data.augment.arguments import check_positive
from tabane.data.augment.pixels import per_image, stored_as, take_clamped
from tabane.data.augment.transform import Transform
from tabane.ir.errors import ShapeError
from tabane.ir.types import INTEGERS, int64
from tabane.nn.functional.arguments import check_sizes, wide
from tabane.tensors import functions as ops
from tabane.tensors.batching import batched
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor


class _Mixing(Transform):
    def __init__(self, *, alpha: float = 1.0, num_classes: int | None = None) -> None:
        check_positive(f"{type(self).__name__}'s alpha", alpha)
        if num_classes is not None:
            check_sizes(type(self).__name__, num_classes=num_classes)
        self.alpha, self.num_classes = float(alpha), num_classes

    def _probabilities(self, images: Tensor, labels: Tensor) -> Tensor:
        name = type(self).__name__
        if labels.shape == (len(images),) and labels.dtype in INTEGERS:
            if self.num_classes is None:
                raise ValueError(f"{name} needs num_classes= for labels that are class numbers.")
            return ops.one_hot(labels, self.num_classes)
        if labels.ndim != 2 or labels.shape != (len(images), self.num_classes or labels.shape[1]):
            raise ShapeError(
                f"{name} needs integer labels ({len(images)},) or probabilities ({len(images)}, "
                f"{self.num_classes or 'classes'}) for images {images.shape}, got {labels.dtype} {labels.shape}."
            )
        return labels

    def forward_with(self, images: Tensor, *rest: Any) -> tuple[Any, ...]:
        if len(rest) != 1:
            raise TypeError(f"{type(self).__name__} takes images and labels, got {1 + len(rest)} part(s).")
        labels = ops.asarray(rest[0], device=images.device)
        is_hidden = labels.batch_size is not None
        labels = self._probabilities(images, labels.unbatched() if is_hidden else labels)
        images, share = self._mixed(images, self.alpha)
        labels = _blend(labels, share)
        return images, batched(labels) if is_hidden else labels

    @staticmethod
    def _mixed(images: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
        """The mixed images, and the share (N, 1) of each that is its partner's."""
        raise NotImplementedError


def _partners(x: Tensor) -> Tensor:
    return take_clamped(x, (ops.arange(len(x), device=x.device) - 1).reshape(-1, *(1,) * (x.ndim - 1)) % len(x), 0)


@compile
def _blend(x: Tensor, share: Tensor) -> Tensor:
    return wide(_partners(x)) * share + wide(x) * (1 - share)


class MixUp(_Mixing):
    """Blends two images and their labels, by a share drawn from Beta(alpha, alpha) (Zhang et al., 2018).

    The labels are class numbers (N,), which need `num_classes`, or probabilities (N, classes). It gives probabilities.
    """

    @staticmethod
    @compile
    def _mixed(images: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
        share = draws.dirichlet(images, alpha, 2)[:, :1]
        return stored_as(_blend(images, per_image(share, images)), images.dtype), share


class CutMix(_Mixing):
    """Pastes in a box from another image, and blends the labels by area (Yun et al., 2019). See `MixUp` for labels.

    The box's share of the area is drawn from Beta(alpha, alpha), before the image's edges cut it.
    """

    @staticmethod
    @compile
    def _mixed(images: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
        side = ops.sqrt(per_image(draws.dirichlet(images, alpha, 2)[:, 0], images))
        box = draws.box_around_a_pixel(images, *((side * size).astype(int64) for size in images.shape[2:]))
        mask = box.mask(images)
        return ops.where(mask, _partners(images), images), mask.mean((2, 3))
