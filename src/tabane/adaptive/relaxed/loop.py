"""The training loop that relaxed synchronization feeds."""

from __future__ import annotations

import contextlib
import itertools
import statistics
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

from tabane import optim
from tabane.data import DataLoader
from tabane.parallel.sharing import Sharing


class Loop(NamedTuple):
    trial: Callable[..., object]
    optimizer: optim.Optimizer | optim.SAM
    loader: DataLoader
    steps: float
    accumulate: int | None

    def turns(self, sharings: Sequence[Sharing]) -> Generator[Any]:
        """A batch may not divide evenly among the attached ranks, so each one's gradient weighs as its examples do."""
        with contextlib.closing(self.loader.forever()) as batches:
            while True:
                taken = [(batch, self.loader.weight) for batch in itertools.islice(batches, self.accumulate or 1)]
                for sharing in sharings:
                    sharing.weight = statistics.fmean(weight for _, weight in taken)
                yield [batch for batch, _ in taken] if self.accumulate else taken[0][0]
