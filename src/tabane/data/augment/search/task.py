"""The user's data and model, as the searches use them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tabane.data.augment.pixels import to_unit
from tabane.data.augment.policy import Policy
from tabane.data.augment.transform import as_images
from tabane.ir.errors import ShapeError
from tabane.ir.types import INTEGERS, Array
from tabane.nn import Module, Parameter
from tabane.nn.functional import cross_entropy
from tabane.nn.functional.arguments import check_sizes
from tabane.optim import Adam, Optimizer
from tabane.tensors import functions as ops, random
from tabane.tensors.core import Tensor
from tabane.tensors.modes import no_grad

Report = Callable[[Policy, float], object]


class Examples(NamedTuple):
    images: Array
    labels: Array

    @staticmethod
    def of(what: str, pair: tuple[Any, Any]) -> Examples:
        images, labels = map(np.asarray, pair)
        if images.ndim != 4 or not len(images) or labels.shape != images.shape[:1] or labels.dtype not in INTEGERS:
            raise ShapeError(
                f"{what} needs images (N, C, H, W) and integer labels (N,), "
                f"got {images.shape} and {labels.dtype} {labels.shape}."
            )
        as_images(what, images[:1])
        return Examples(images, labels)

    def rows(self, rows: Any) -> Examples:
        return Examples(self.images[rows], self.labels[rows])

    def sample(self, count: int) -> Examples:
        return self.rows(random.randint(count, 0, len(self.labels)).numpy())

    def batches(self, size: int, training: bool = False) -> Iterator[Examples]:
        """Training shuffles, and leaves out a last batch of one example, which batch norm would refuse."""
        count = len(self.labels)
        order = random.permutation(count).numpy() if training else np.arange(count)
        stop = count - 1 if training and count > size and count % size == 1 else count
        return (self.rows(order[start : start + size]) for start in range(0, stop, size))

    def inputs(self, policy: Policy | None = None) -> Tensor:
        return to_unit(ops.asarray(policy(self.images) if policy else self.images))


@dataclass
class Task:
    """A classification problem. A good policy makes training on `train` pay off on `validation`.

    Both are (images, labels). Without `validation`, a search holds out half of each class. `make_model` gives a fresh
    model from float images between 0 and 1 to logits. It is trained for `epochs` by `make_optimizer(parameters)`.
    """

    make_model: Callable[[], Module]
    train: tuple[Any, Any]
    validation: tuple[Any, Any] | None = None
    epochs: int = 10
    batch_size: int = 128
    make_optimizer: Callable[[Iterable[Parameter]], Optimizer] = Adam

    def __post_init__(self) -> None:
        check_sizes("Task", epochs=self.epochs, batch_size=self.batch_size)
        if isinstance(self.make_model, Module):
            raise TypeError("Task needs a function that makes a fresh model, got a model; pass lambda: Model(...).")
        self.train = train = Examples.of("Task's train", self.train)
        if self.validation is not None:
            self.validation = validation = Examples.of("Task's validation", self.validation)
            if train.images.shape[1:] != validation.images.shape[1:]:
                shapes = f"{train.images.shape} and {validation.images.shape}"
                raise ShapeError(f"Task needs train and validation images of one size, got {shapes}.")
        elif len(train.labels) < 2:
            raise ShapeError("Task needs two or more examples to hold some out, got 1.")

    def split(self) -> tuple[Examples, Examples]:
        """The examples to augment, and those that they should come to resemble. Each call holds out another half."""
        train = Examples(*self.train)
        if self.validation is not None:
            return train, Examples(*self.validation)
        order = random.permutation(len(train.labels)).numpy()
        order = order[np.argsort(train.labels[order], kind="stable")]
        return train.rows(order[::2]), train.rows(order[1::2])

    def fit(self, examples: Examples, policy: Policy | None = None) -> Module:
        """A fresh model, trained and put in evaluation mode."""
        model = self.make_model()
        optimizer = self.make_optimizer(model.parameters())
        for _ in range(self.epochs):
            for batch in examples.batches(self.batch_size, training=True):
                optimizer.zero_grad()
                cross_entropy(model(batch.inputs(policy)), batch.labels).backward()
                optimizer.step()
        return model.eval()

    @no_grad()
    def evaluate(self, model: Module, examples: Examples, policy: Policy | None = None) -> tuple[float, float]:
        """The mean loss and the accuracy."""
        loss = correct = 0.0
        for batch in examples.batches(self.batch_size):
            logits = model(batch.inputs(policy))
            loss += cross_entropy(logits, batch.labels, reduction="sum").item()
            correct += (logits.argmax(-1) == batch.labels).sum().item()
        if not np.isfinite(loss):
            raise FloatingPointError(f"The task's model has a loss of {loss}; lower make_optimizer's learning rate.")
        return loss / len(examples.labels), correct / len(examples.labels)
