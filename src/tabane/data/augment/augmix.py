"""AugMix (Hendrycks et al., 2020), and the consistency loss that goes with it."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from tabane.data.augment.arguments import Numbers, Sampling, check_positive
from tabane.data.augment.draws import dirichlet
from tabane.data.augment.operations import OPERATIONS, SKIP, run_chosen
from tabane.data.augment.pixels import per_image, stored_as
from tabane.data.augment.transform import Transform
from tabane.ir.errors import ShapeError
from tabane.nn.functional import kl_div
from tabane.nn.functional.arguments import check_sizes, wide
from tabane.tensors import functions as ops, random
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor

_DEEPEST = 3
_UNLIKE_CORRUPTIONS = (
    *(OPERATIONS[name] for name in ("ShearX", "ShearY", "Rotate", "Solarize", "AutoContrast", "Equalize")),
    *(replace(OPERATIONS[name], strongest=1 / 3) for name in ("TranslateX", "TranslateY")),
    replace(OPERATIONS["Posterize"], weakest=4, strongest=0),
)
_ALL = (*_UNLIKE_CORRUPTIONS, *(OPERATIONS[name] for name in ("Brightness", "Color", "Contrast", "Sharpness")))


class AugMix(Transform):
    """Blends each image with a mixture of `mixture_width` chains of random operations on it.

    A chain has `chain_depth` operations, or 1 to 3 if that is -1. Their magnitudes are among the lowest `severity` of
    ten. `all_ops=False` leaves out brightness, colour, contrast and sharpness, as the paper does for ImageNet-C.
    """

    def __init__(
        self,
        severity: int = 3,
        mixture_width: int = 3,
        chain_depth: int = -1,
        alpha: float = 1.0,
        all_ops: bool = True,
        interpolation: str = "bilinear",
        fill: Numbers | None = None,
    ) -> None:
        check_sizes("AugMix", severity=severity, mixture_width=mixture_width)
        if severity > 10:
            raise ValueError(f"AugMix's severity is from 1 to 10, got {severity}.")
        if chain_depth != -1:
            check_sizes("AugMix", chain_depth=chain_depth)
        check_positive("AugMix's alpha", alpha)
        self.severity, self.mixture_width, self.chain_depth = severity, mixture_width, chain_depth
        self.alpha, self.all_ops, self.sampling = float(alpha), all_ops, Sampling.of("AugMix", interpolation, fill)

    def forward(self, images: Tensor) -> Tensor:
        operations, copies = _ALL if self.all_ops else _UNLIKE_CORRUPTIONS, ops.concat([images] * self.mixture_width)
        choices, magnitudes = _draw_chains(copies, len(operations), self.chain_depth, self.severity)
        chains = run_chosen("AugMix", copies, operations, choices.numpy(), magnitudes.numpy(), self.sampling)
        return _mixed(images, chains, self.mixture_width, self.alpha)


@compile
def _draw_chains(images: Tensor, operations: int, depth: int, severity: int) -> tuple[Tensor, Tensor]:
    shape, device = (depth if depth > 0 else _DEEPEST, len(images)), images.device
    choices = random.randint(shape, 0, operations, device=device)
    if depth < 0:
        last = random.randint(len(images), 0, _DEEPEST, device=device)
        choices = ops.where(ops.arange(_DEEPEST, device=device)[:, None] <= last, choices, SKIP)
    return choices, random.randint(shape, 0, severity, device=device) / 9


@compile
def _mixed(images: Tensor, chains: Tensor, width: int, alpha: float) -> Tensor:
    weights, shares = dirichlet(images, alpha, width), dirichlet(images, alpha, 2)
    mixed = per_image(shares[:, 0], images) * wide(images)
    for i, chain in enumerate(ops.split(chains, width)):
        mixed = mixed + per_image(shares[:, 1] * weights[:, i], images) * wide(chain)
    return stored_as(mixed, images.dtype)


@compile
def jensen_shannon_loss(*logits: Any) -> Tensor:
    """The Jensen-Shannon divergence of the predictions (N, classes) for several views of a batch, as a mean over N.

    AugMix adds 12 times this, for the clean images and two augmented views, to the clean images' cross-entropy.
    """
    views = [wide(view) for view in logits]
    if len(views) < 2 or any(view.shape != views[0].shape for view in views) or views[0].ndim not in (1, 2):
        shapes = [view.shape for view in views]
        raise ShapeError(f"jensen_shannon_loss needs two or more logits of one shape (N, classes), got {shapes}.")
    each = ops.log_softmax(ops.stack(views), axis=-1)
    mixture = ops.logsumexp(each, axis=0) - math.log(len(views))
    return ops.stack([kl_div(mixture, view, reduction="batchmean", log_target=True) for view in each]).mean()
