"""What a dataset is, and the two that are made of others' data."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from tabane.data.arguments import checked_indices
from tabane.data.collation import default_collate
from tabane.ir.errors import ShapeError
from tabane.ir.types import Array


class Dataset(Protocol):
    """Anything with a length and integer indexing, such as a list. A loader also uses these, where they exist:

    - `read_batch(indices)` gives the whole batch for an array of indices.
    - `digest` is a string that identifies the contents, so that a run does not resume on other data.
    - `blocks` are the sizes of consecutive runs of examples that must be fetched whole, by `fetch(number)`.
    """

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def digest_of(*identity: Any) -> str:
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()


def read_batch(dataset: Any, indices: Array, collate_fn: Callable[[list[Any]], Any] | None = None) -> Any:
    if collate_fn is None and _reads_whole_batches(type(dataset)):
        return dataset.read_batch(indices)
    if collate_fn is None and isinstance(dataset, np.ndarray):
        return np.asarray(dataset[indices])
    examples = []
    for index in indices.tolist():
        try:
            examples.append(dataset[index])
        except Exception as error:
            error.add_note(f"This was example {index} of the {type(dataset).__name__}.")
            raise
    return (collate_fn or default_collate)(examples)


def _reads_whole_batches(kind: type) -> bool:
    """An inherited `read_batch` would skip what a subclass does in `__getitem__`."""
    nearest = next((vars(base) for base in kind.__mro__ if vars(base).keys() & {"read_batch", "__getitem__"}), ())
    return "read_batch" in nearest


class Arrays:
    """Example i is row i of each array: a tuple, or with one array the row itself. Nothing is copied, or read from a
    memory map, until a batch needs it."""

    def __init__(self, *arrays: Any) -> None:
        self.arrays = tuple(map(np.asarray, arrays))
        shapes = [array.shape for array in self.arrays]
        if () in shapes or len({shape[0] for shape in shapes}) != 1:
            raise ShapeError(f"Arrays needs arrays with the same number of rows, got the shapes {shapes}.")

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, index: Any) -> Any:
        rows = tuple(array[index] for array in self.arrays)
        return rows if len(rows) > 1 else rows[0]

    def read_batch(self, indices: Any) -> Any:
        return Arrays.__getitem__(self, checked_indices(indices, len(self)))


class Subset:
    """The examples of a dataset at some indices. If those ascend, a staged dataset is still read in blocks."""

    def __init__(self, dataset: Dataset, indices: Any) -> None:
        self.dataset = dataset
        self.indices = checked_indices(indices, len(dataset))
        self.digest = digest_of(getattr(dataset, "digest", None), hashlib.sha256(self.indices.data).hexdigest())
        self.blocks: list[int] | None = None
        if (blocks := getattr(dataset, "blocks", None)) and (np.diff(self.indices) >= 0).all():
            self.blocks = np.diff(np.searchsorted(self.indices, np.cumsum((0, *blocks)))).tolist()
            self.fetch = dataset.fetch  # type: ignore[attr-defined]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[int(self.indices[index])]

    def read_batch(self, indices: Any) -> Any:
        return read_batch(self.dataset, self.indices[indices])
