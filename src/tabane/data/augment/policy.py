"""Augmentation policies in AutoAugment's form (Cubuk et al., 2019), and their file format."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tabane.data.augment.arguments import Numbers, Sampling, one_of
from tabane.data.augment.operations import OPERATIONS, SKIP, run_chosen
from tabane.data.augment.transform import Transform
from tabane.nn.functional.arguments import check_probability
from tabane.tensors import random
from tabane.tensors.core import Tensor
from tabane.tensors.serialization import FormatError, replacing

_FORMAT = "tabane.augment.Policy"
_VERSION = 1


class Step(NamedTuple):
    """Both numbers are from 0 to 1. An operation that has no magnitude needs 0 there."""

    operation: str
    probability: float
    magnitude: float = 0.0


def _checked(step: Step) -> Step:
    name = one_of("A policy's operation", step.operation, list(OPERATIONS))
    check_probability(f"{name}'s probability", step.probability)
    check_probability(f"{name}'s magnitude", step.magnitude)
    if step.magnitude and not OPERATIONS[name].has_magnitude:
        raise ValueError(f"{name} has no magnitude, got {step.magnitude}; leave it out.")
    return Step(name, float(step.probability), float(step.magnitude))


class Policy(Transform):
    """Each image draws one of the sub-policies, and takes each of its steps with that step's probability.

    A step is (operation, probability, magnitude). Float images must run from 0 to 1. The draws are read, to send each
    image to its own operations, so a policy cannot be inside `tb.compile`.
    """

    def __init__(
        self, sub_policies: Iterable[Iterable[Any]], interpolation: str = "nearest", fill: Numbers | None = None
    ) -> None:
        self.sub_policies = tuple(tuple(_checked(Step(*step)) for step in steps) for steps in sub_policies)
        if not self.sub_policies:
            raise ValueError("Policy needs at least one sub-policy; an empty one leaves images as they are.")
        self.sampling = Sampling.of(type(self).__name__, interpolation, fill)
        names = sorted({step.operation for steps in self.sub_policies for step in steps})
        self._operations = [OPERATIONS[name] for name in names]
        # Steps that a shorter sub-policy lacks have probability 0.
        self._table = np.zeros((3, max(map(len, self.sub_policies)), len(self.sub_policies)))
        for i, steps in enumerate(self.sub_policies):
            for depth, (name, probability, magnitude) in enumerate(steps):
                self._table[:, depth, i] = names.index(name), probability, magnitude

    def forward(self, images: Tensor) -> Tensor:
        drawn = random.randint(len(images), 0, len(self.sub_policies), device=images.device).numpy()
        choices, probabilities, magnitudes = self._table[..., drawn]
        taken = random.uniform(choices.shape, device=images.device).numpy() < probabilities
        choices = np.where(taken, choices.astype(int), SKIP)
        return run_chosen(type(self).__name__, images, self._operations, choices, magnitudes, self.sampling)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON, atomically."""
        steps = [[step._asdict() for step in steps] for steps in self.sub_policies]
        document = {"format": _FORMAT, "version": _VERSION, **self.sampling._asdict(), "sub_policies": steps}
        with replacing(Path(path)) as draft:
            draft.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Policy:
        try:
            fields = json.loads(Path(path).read_bytes())
            if not isinstance(fields, dict) or fields.pop("format", None) != _FORMAT:
                raise ValueError(f"its format is not {_FORMAT!r}.")
            if (version := fields.pop("version", None)) != _VERSION:
                raise ValueError(f"it has version {version!r}, and this Tabane reads version {_VERSION}.")
            if "sub_policies" in fields:
                fields["sub_policies"] = [[Step(**step) for step in steps] for steps in fields["sub_policies"]]
            return Policy(**fields)
        except (TypeError, ValueError) as error:
            raise FormatError(f"Cannot read a policy from {path}: {error}") from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Policy) and (self.sub_policies, self.sampling) == (other.sub_policies, other.sampling)

    def __hash__(self) -> int:
        return hash((self.sub_policies, self.sampling))

    def __repr__(self) -> str:
        lines = "".join(f"    {[tuple(step) for step in steps]},\n" for steps in self.sub_policies)
        return f"Policy([\n{lines}], interpolation={self.sampling.interpolation!r}, fill={self.sampling.fill})"
