"""What every transform shares: the forms in which it takes a batch, and composition."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tabane.ir.errors import DTypeError, ShapeError
from tabane.ir.types import FLOATS, uint8
from tabane.tensors import functions as ops
from tabane.tensors.batching import batched
from tabane.tensors.core import Tensor


def _parts(name: str, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    parts = inputs[0] if len(inputs) == 1 and isinstance(inputs[0], tuple) else inputs
    if not parts or isinstance(parts[0], dict):
        got = "a dict; pass its images and labels" if parts else "nothing"
        raise TypeError(f"{name} takes images, or images and their labels, got {got}.")
    return parts


def as_images(name: str, given: Any) -> Tensor:
    images = ops.asarray(given)
    if images.dtype != uint8 and images.dtype not in FLOATS:
        raise DTypeError(f"{name} needs uint8 or float images, got {images.dtype}; convert them with astype.")
    if images.ndim not in (3, 4) or 0 in images.shape[-3:]:
        raise ShapeError(f"{name} needs images (N, C, H, W) or one image (C, H, W), got {images.shape}.")
    if images.ndim == 4 and images.batch_size is not None:
        raise ShapeError(f"{name} needs images (C, H, W) in a hidden batch, got {images.shape}.")
    if images.shape[-1] == 3 and images.shape[-3] > 4:
        raise ShapeError(f"{name} needs the channels first, got {images.shape}; use tb.moveaxis(images, -1, -3).")
    return images


class Transform:
    """Takes `images`, `images, labels, ...` or a tuple of those, and gives back as many parts as it took.

    The images are (N, C, H, W), or (C, H, W) with or without a hidden batch. Each has its own random draws.
    A subclass defines `forward`, which always sees (N, C, H, W).
    """

    def __call__(self, *inputs: Any) -> Any:
        name = type(self).__name__
        given, *rest = _parts(name, inputs)
        images = as_images(name, given)
        if images.ndim == 4:
            images, *rest = self.forward_with(images, *rest)
        elif images.batch_size is None:
            if rest and len(images) > 4 and getattr(rest[0], "shape", None) == (len(images),):
                raise ShapeError(
                    f"{name} needs images (N, C, H, W), got {images.shape} with {len(images)} labels; "
                    "give grey ones their channel with images[:, None]."
                )
            images, *rest = self.forward_with(images[None], *rest)
            images = images[0]
        else:
            images, *rest = self.forward_with(images.unbatched(), *rest)
            images = batched(images)
        return (images, *rest) if rest or isinstance(inputs[0], tuple) else images

    def forward(self, images: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define forward(images).")

    def forward_with(self, images: Tensor, *rest: Any) -> tuple[Any, ...]:
        """A transform that changes the labels too defines this instead."""
        return self.forward(images), *rest

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in vars(self).items())})"


class Compose:
    """Applies transforms in turn. Any callable will do that takes the batch's parts and gives them back."""

    def __init__(self, transforms: Sequence[Callable[..., Any]]) -> None:
        if not isinstance(transforms, Sequence) or not all(map(callable, transforms)):
            raise TypeError(f"Compose needs a list of callables, got {transforms!r}.")
        self.transforms = list(transforms)

    def __call__(self, *inputs: Any) -> Any:
        batch = inputs[0] if len(inputs) == 1 else inputs
        for transform in self.transforms:
            batch = transform(*batch) if len(inputs) > 1 else transform(batch)
        return batch

    def __repr__(self) -> str:
        return f"Compose({self.transforms!r})"
