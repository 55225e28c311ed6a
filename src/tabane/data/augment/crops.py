"""Flips and crops."""

from __future__ import annotations

from collections.abc import Sequence

from tabane.data.augment import draws
from tabane.data.augment.arguments import (
    Bounds,
    Numbers,
    bounds,
    fill_of,
    height_and_width,
    interpolation_of,
    numbers,
    one_of,
    positive_bounds,
)
from tabane.data.augment.geometry import crop, resized_crop
from tabane.data.augment.pixels import grid, take_clamped
from tabane.data.augment.transform import Transform
from tabane.ir.errors import ShapeError
from tabane.nn.functional.arguments import check_probability
from tabane.tensors import functions as ops
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor

Pair = tuple[int, int]


class _RandomFlip(Transform):
    axis: int

    def __init__(self, p: float = 0.5) -> None:
        check_probability(f"{type(self).__name__}'s p", p)
        self.p = p

    def forward(self, images: Tensor) -> Tensor:
        return _random_flip(images, self.p, self.axis)


@compile
def _random_flip(images: Tensor, p: float, axis: int) -> Tensor:
    # One read for each pixel. Choosing between the image and its mirror would do the work before this one twice.
    places = grid(images)[axis - 2]
    return take_clamped(images, ops.where(draws.uniform(images) < p, images.shape[axis] - 1 - places, places), axis)


class RandomHorizontalFlip(_RandomFlip):
    """Swaps left and right with probability `p`."""

    axis = 3


class RandomVerticalFlip(_RandomFlip):
    """Swaps top and bottom with probability `p`."""

    axis = 2


class RandomCrop(Transform):
    """Cuts a window of `size` from anywhere in the padded image.

    `padding` is one width, (left and right, top and bottom), or (left, top, right, bottom). `pad_if_needed` adds to
    both sides what a small image lacks. `padding_mode` is "constant", "edge", "reflect" or "symmetric".
    """

    def __init__(
        self,
        size: int | Sequence[int],
        padding: int | Sequence[int] | None = None,
        pad_if_needed: bool = False,
        fill: Numbers | None = 0,
        padding_mode: str = "constant",
    ) -> None:
        widths = numbers("RandomCrop's padding", 0 if padding is None else padding, [1, 2, 4])
        if any(width < 0 or width % 1 for width in widths):
            raise ValueError(f"RandomCrop's padding needs whole numbers of 0 or more, got {padding}.")
        self.size, self.padding = height_and_width("RandomCrop", size), tuple(map(int, widths * (4 // len(widths))))
        self.pad_if_needed, self.fill = pad_if_needed, fill_of("RandomCrop", fill)
        modes = ("constant", "edge", "reflect", "symmetric")
        self.padding_mode = one_of("RandomCrop's padding_mode", padding_mode, modes)
        if any(self.fill) and padding_mode != "constant":
            raise ValueError(f"RandomCrop's fill needs padding_mode='constant', got {padding_mode!r}.")

    def _starts(self, shape: tuple[int, ...], axis: int) -> Pair:
        """The window's first possible start, and how many there are."""
        size, window, (before, after) = shape[2 + axis], self.size[axis], self.padding[1 - axis :: 2]
        if (lacking := window - (before + size + after)) > 0:
            if not self.pad_if_needed:
                raise ShapeError(
                    f"RandomCrop cannot cut {self.size} from images {shape} with padding {self.padding}; "
                    "pass pad_if_needed=True."
                )
            before, after = before + lacking, after + lacking
        widest = {"reflect": size - 1, "symmetric": size}.get(self.padding_mode)
        if widest is not None and max(before, after) > widest:
            raise ShapeError(f"RandomCrop can mirror {widest} pixels of images {shape}, got {max(before, after)}.")
        return -before, before + size + after - window + 1

    def forward(self, images: Tensor) -> Tensor:
        rows, columns = self._starts(images.shape, 0), self._starts(images.shape, 1)
        stays_inside = not (rows[0] or columns[0] or any(self.padding))
        return _random_crop(images, rows, columns, self.size, "edge" if stays_inside else self.padding_mode, self.fill)


@compile
def _random_crop(images: Tensor, rows: Pair, columns: Pair, size: Pair, mode: str, fill: tuple[float, ...]) -> Tensor:
    top, left = (first + draws.below(images, count) for first, count in (rows, columns))
    return crop(images, top, left, size, mode, fill)


class RandomResizedCrop(Transform):
    """Resizes a random box to `size` (Szegedy et al., 2015).

    `scale` bounds the box's share of the area, and `ratio` its width over its height.
    """

    def __init__(
        self,
        size: int | Sequence[int],
        scale: Bounds = (0.08, 1.0),
        ratio: Bounds = (3 / 4, 4 / 3),
        interpolation: str = "bilinear",
        antialias: bool = True,
    ) -> None:
        self.size = height_and_width("RandomResizedCrop", size)
        self.scale = bounds("RandomResizedCrop's scale", scale, 0)
        self.ratio = positive_bounds("RandomResizedCrop's ratio", ratio)
        self.interpolation, self.antialias = interpolation_of("RandomResizedCrop", interpolation), bool(antialias)

    def forward(self, images: Tensor) -> Tensor:
        return _random_resized_crop(images, self.size, self.scale, self.ratio, self.interpolation, self.antialias)


@compile
def _random_resized_crop(
    images: Tensor, size: Pair, scale: Bounds, ratio: Bounds, interpolation: str, antialias: bool
) -> Tensor:
    height, width = images.shape[2:]
    largest = max(min(height, round(width / ratio[0])), 1), max(min(width, round(height * ratio[1])), 1)
    return resized_crop(images, draws.box_inside(images, scale, ratio, 0, largest), size, interpolation, antialias)
