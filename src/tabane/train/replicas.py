"""The data ranks, among which a Trainer's batches are divided."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tabane import nn, parallel
from tabane.data import DataLoader
from tabane.distributed import Group
from tabane.parallel import Layout

T = TypeVar("T")
_ALONE, _ONE_RANK = Group("alone"), Layout()


class Replicas:
    """A model that is not sharded has one. They change when relaxed synchronization detaches a rank."""

    def __init__(self, model: nn.Module) -> None:
        self._sharing = parallel.sharing_of(model)

    @property
    def world(self) -> Group:
        return self._sharing.mesh.world if self._sharing else _ALONE

    @property
    def layout(self) -> Layout:
        return self._sharing.layout if self._sharing else _ONE_RANK

    @property
    def rank(self) -> int:
        """This process's data rank."""
        return self._sharing.mesh.coordinates["dp"] if self._sharing else 0

    def gathered(self, x: T, name: str) -> list[T]:
        """Collective. Each data rank's value, with the same bits on every rank."""
        if self.world.size == 1:
            return [x]
        return self.world.gather_objects(x, name=name)[:: self.world.size // self.layout.dp]

    def require_share(self, loader: DataLoader) -> None:
        """Otherwise some ranks would silently train on the same batches, or on parts of different ones."""
        if self.world.size > 1 and (loader.rank, loader.world_size) != (self.rank, self.layout.dp):
            raise ValueError(
                f"this is data rank {self.rank} of {self.layout.dp}, and its loader has rank={loader.rank} and "
                f"world_size={loader.world_size}; take them from the mesh's coordinates['dp'] and sizes['dp']."
            )

    def shares(self, counts: list[float], step: int) -> list[float]:
        """Collective. Each batch's weight in this rank's loss, so that the mean over ranks weighs all targets alike."""
        everyone = self.gathered([float(count) for count in counts], "the counts of targets")
        if not (total := sum(map(sum, everyone))):
            raise ValueError(f"none of the {len(counts) * len(everyone)} batches of step {step} has a target.")
        # Under PipeDream, each batch makes an update of its own.
        totals = map(sum, zip(*everyone)) if is_asynchronous(self.layout) else itertools.repeat(total)
        ranks = self.layout.dp / (self._sharing.weight if self._sharing else 1)
        return [count and ranks * count / among for count, among in zip(counts, totals)]

    def dealt(self, batches: Iterable[T]) -> Iterator[tuple[T, bool]]:
        """Deals out the batches that every rank has, each with whether it counts.

        The ranks must call the model together, so one that is left without a batch repeats another's.
        """
        if isinstance(batches, DataLoader) and batches.world_size > 1 and self.world.size > 1:
            raise ValueError("evaluation deals its batches out to the ranks; give it a loader without a world_size.")
        remaining = iter(batches)
        while hand := list(itertools.islice(remaining, self.layout.dp)):
            yield hand[self.rank % len(hand)], self.rank < len(hand)


def is_asynchronous(layout: Layout) -> bool:
    return layout.pp > 1 and layout.schedule == "pipedream"
