"""Examples that are numbered through several parts, such as files or shards."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tabane.data.arguments import checked_indices
from tabane.ir.types import Array


class Parts:
    def __init__(self, sizes: Iterable[int]) -> None:
        self.sizes = tuple(sizes)
        self.starts = np.cumsum((0, *self.sizes))
        self.total = int(self.starts[-1])

    def gather(self, indices: Any, read: Callable[[int, Array], Sequence[Any] | Array]) -> Any:
        """Calls `read(part, indices within it)` once for each part, and joins the lists or arrays in order."""
        indices = checked_indices(indices, self.total)
        parts = np.searchsorted(self.starts, indices, side="right") - 1
        joined: Any = None
        for part in np.unique(parts).tolist():
            places = np.flatnonzero(parts == part)
            found = read(part, indices[places] - self.starts[part])
            if len(places) == len(indices):
                return found
            if isinstance(found, np.ndarray):
                joined = np.empty((len(indices), *found.shape[1:]), found.dtype) if joined is None else joined
                joined[places] = found
            else:
                joined = joined or [None] * len(indices)
                for place, example in zip(places.tolist(), found):
                    joined[place] = example
        return joined
