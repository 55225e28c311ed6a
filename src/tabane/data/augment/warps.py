"""Random rotations and other affine maps."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tabane.data.augment.arguments import Bounds, Numbers, Sampling, angles, bounds, numbers, positive_bounds
from tabane.data.augment.draws import uniform
from tabane.data.augment.geometry import affine
from tabane.data.augment.transform import Transform
from tabane.nn.functional.arguments import check_probability
from tabane.tensors import functions as ops
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor

Point = tuple[float, ...] | None


def _center(name: str, given: Sequence[float] | None) -> Point:
    return None if given is None else numbers(f"{name}'s center", given, [2])


class RandomRotation(Transform):
    """Turns anticlockwise by an angle in `degrees`, about the middle or the point `center` = (x, y)."""

    def __init__(
        self,
        degrees: Numbers,
        interpolation: str = "nearest",
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: Numbers | None = 0,
    ) -> None:
        if expand:
            raise ValueError("RandomRotation cannot expand: the images of a batch have one size. Pad them first.")
        self.degrees, self.center = angles("RandomRotation's degrees", degrees), _center("RandomRotation", center)
        self.sampling = Sampling.of("RandomRotation", interpolation, fill)

    def forward(self, images: Tensor) -> Tensor:
        return _random_rotation(images, self.degrees, self.center, self.sampling)


@compile
def _random_rotation(images: Tensor, degrees: Bounds, center: Point, sampling: Sampling) -> Tensor:
    return affine(images, sampling, degrees=-uniform(images, *degrees), center=center)


class RandomAffine(Transform):
    """Shears, turns clockwise, scales and shifts, about the middle or the point `center` = (x, y).

    `translate` is the longest shift, as shares of (width, height). `shear` is in degrees: a bound or (low, high) along
    x, or those two and then two along y.
    """

    def __init__(
        self,
        degrees: Numbers,
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: Numbers | None = None,
        interpolation: str = "nearest",
        fill: Numbers | None = 0,
        center: Sequence[float] | None = None,
    ) -> None:
        self.degrees = angles("RandomAffine's degrees", degrees)
        self.translate = numbers("RandomAffine's translate", (0, 0) if translate is None else translate, [2])
        for share in self.translate:
            check_probability("RandomAffine's translate", share)
        self.scale = positive_bounds("RandomAffine's scale", (1, 1) if scale is None else scale)
        what = "RandomAffine's shear"
        shears = numbers(what, 0 if shear is None else shear, [1, 2, 4])
        self.shear = angles(what, shears[:2]), bounds(what, shears[2:] or (0, 0))
        self.center, self.sampling = _center("RandomAffine", center), Sampling.of("RandomAffine", interpolation, fill)

    def forward(self, images: Tensor) -> Tensor:
        return _random_affine(images, self.degrees, self.translate, self.scale, self.shear, self.center, self.sampling)


@compile
def _random_affine(
    images: Tensor,
    degrees: Bounds,
    translate: tuple[float, ...],
    scale: Bounds,
    shear: tuple[Bounds, Bounds],
    center: Point,
    sampling: Sampling,
) -> Tensor:
    x, y = (ops.rint(uniform(images, -share, share) * size) for share, size in zip(translate, images.shape[:1:-1]))
    along_x, along_y = (ops.tan(uniform(images, *each) * (math.pi / 180)) for each in shear)
    angle, zoom = uniform(images, *degrees), uniform(images, *scale)
    return affine(images, sampling, degrees=angle, shift=(x, y), scale=zoom, slopes=(along_x, along_y), center=center)
