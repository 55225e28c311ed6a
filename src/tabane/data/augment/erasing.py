"""Hiding a rectangle of each image."""

from __future__ import annotations

from tabane.data.augment import draws
from tabane.data.augment.arguments import Bounds, Numbers, bounds, fill_of, height_and_width, numbers, positive_bounds
from tabane.data.augment.pixels import filled
from tabane.data.augment.transform import Transform
from tabane.ir.types import uint8
from tabane.nn.functional.arguments import check_probability, check_sizes
from tabane.tensors import functions as ops, random
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor


class Cutout(Transform):
    """Fills `holes` squares of side `size`, each around any pixel (DeVries and Taylor, 2017).

    The paper fills with 0 after normalizing, which is the mean colour.
    """

    def __init__(self, size: int | tuple[int, int], holes: int = 1, fill: Numbers = 0) -> None:
        check_sizes("Cutout", holes=holes)
        self.size, self.holes, self.fill = height_and_width("Cutout", size), holes, fill_of("Cutout", fill)

    def forward(self, images: Tensor) -> Tensor:
        return _cutout(images, self.size, self.holes, self.fill)


@compile
def _cutout(images: Tensor, size: tuple[int, int], holes: int, fill: tuple[float, ...]) -> Tensor:
    height, width = (ops.asarray(side, device=images.device) for side in size)
    for _ in range(holes):
        images = filled(images, draws.box_around_a_pixel(images, height, width).mask(images), fill)
    return images


class RandomErasing(Transform):
    """With probability `p`, sets a rectangle inside the image to `value` (Zhong et al., 2020).

    `scale` bounds its share of the area, and `ratio` its height over its width. The value "random" is noise for each
    pixel: uniform in uint8, and standard normal in floats, which suits normalized images.
    """

    def __init__(
        self, p: float = 0.5, scale: Bounds = (0.02, 0.33), ratio: Bounds = (0.3, 3.3), value: Numbers | str = 0.0
    ) -> None:
        check_probability("RandomErasing's p", p)
        self.p, self.scale = p, bounds("RandomErasing's scale", scale, 0, 1)
        self.ratio = positive_bounds("RandomErasing's ratio", ratio)
        is_noise = isinstance(value, str) and value == "random"
        self.value = "random" if is_noise else numbers("RandomErasing's value, unless it is 'random',", value)

    def forward(self, images: Tensor) -> Tensor:
        return _random_erasing(images, self.p, self.scale, self.ratio, self.value)


@compile
def _random_erasing(images: Tensor, p: float, scale: Bounds, ratio: Bounds, value: tuple[float, ...] | str) -> Tensor:
    box = draws.box_inside(images, scale, (1 / ratio[1], 1 / ratio[0]), 1, (0, 0))
    mask = box.mask(images) & (draws.uniform(images) < p)
    if not isinstance(value, str):
        return filled(images, mask, value)
    noise = random.randint(high=256, like=images, dtype=uint8) if images.dtype == uint8 else random.normal(like=images)
    return ops.where(mask, noise, images)
