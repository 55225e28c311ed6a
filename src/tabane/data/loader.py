"""Batches in a seeded order, read ahead, from a position that can be saved."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

from tabane.data.arguments import at_least
from tabane.data.datasets import Dataset, read_batch
from tabane.data.order import BlockOrder, Cover, Order
from tabane.data.read_ahead import read_ahead, stop_if_unwanted
from tabane.ir.types import Array
from tabane.tensors.random_stream import seeded
from tabane.tensors.serialization import FormatError

_READING, _TRANSFORMING = range(2)  # the random streams of a batch


class DataLoader:
    """Each loop over it is one epoch of batches: NumPy arrays, or plain lists for ragged data.

    The batches depend on the seed, the epoch and the rank, and not on the workers or on timing.

    Args:
        batch_size: of each rank.
        num_workers: threads that read ahead, `prefetch_factor` batches each. More than one need a dataset that is
            safe to read from several threads, as Tabane's are.
        collate_fn: makes a batch from a list of examples; `list` leaves it one.
        transform: called on each batch as it is handed over, in the caller's thread, with a tuple's fields as its
            arguments. It draws from a `tb.random` stream of that batch's own.
        rank, world_size: this process's share. Every rank gets equally many batches, so without `drop_last`, fewer
            than `world_size` examples are read twice.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        num_workers: int = 1,
        prefetch_factor: int = 2,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        drop_last: bool = False,
        transform: Callable[..., Any] | None = None,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")) or isinstance(dataset, str | tuple):
            raise TypeError(
                f"DataLoader needs a dataset with a length and indexing, got a {type(dataset).__name__}; "
                "use a list of examples, or Arrays(x, y) for several arrays."
            )
        self.dataset, self.collate_fn, self.transform = dataset, collate_fn, transform
        self.num_workers = at_least(0, "num_workers", num_workers)
        self.prefetch_factor = at_least(1, "prefetch_factor", prefetch_factor)
        world_size = at_least(1, "world_size", world_size)
        if (rank := at_least(0, "rank", rank)) >= world_size:
            raise ValueError(f"rank must be below world_size, got {rank} and {world_size}.")
        batch_size, seed = at_least(1, "batch_size", batch_size), at_least(0, "seed", seed)
        if len(dataset) < (needed := world_size * (batch_size if drop_last else 1)):
            raise ValueError(
                f"DataLoader needs {needed} or more examples with {batch_size=}, {world_size=} and {drop_last=}, "
                f"got {len(dataset)}."
            )
        settings = len(dataset), batch_size, bool(shuffle), bool(drop_last), seed, rank, world_size
        blocks = getattr(dataset, "blocks", None) if hasattr(dataset, "fetch") else None
        self._order = BlockOrder(*settings, tuple(blocks)) if blocks else Order(*settings)
        self._cover = Cover(self._order)
        self._done = 0  # batches handed over, in all epochs
        self._is_resuming = False
        self._moves = 0

    def __len__(self) -> int:
        return len(self._order)

    @property
    def batch_size(self) -> int:
        return self._order.batch_size

    @property
    def rank(self) -> int:
        return self._order.rank

    @property
    def world_size(self) -> int:
        return self._order.world_size

    @property
    def epoch(self) -> int:
        """How many epochs are over. One is over as soon as its last batch is handed over."""
        return self._done // len(self)

    @property
    def weight(self) -> float:
        """The size of the last batch handed over, over the mean of the ranks'. It is 1, except under `cover`."""
        return self._cover.weight((self._done - 1) % len(self))

    def cover(self, absent: Iterable[int]) -> None:
        """From the next loop on, which goes on from here, the other ranks divide these ranks' batches among them."""
        absent = tuple(sorted(set(absent)))
        if not set(absent) < set(range(self.world_size)):
            raise ValueError(f"cover needs ranks below {self.world_size}, and not all of them; got {list(absent)}.")
        self._cover = Cover(self._order, absent)
        self._move_to(self._done)

    def __iter__(self) -> Generator[Any]:
        """A new epoch, or after `load_state_dict`, the rest of the saved one."""
        if not self._is_resuming:
            self._done += -self._done % len(self)
        yield from self._batches([self.epoch])

    def forever(self) -> Generator[Any]:
        """Every batch after the last one handed over, epoch after epoch, with no pause in reading between them."""
        yield from self._batches(itertools.count(self.epoch))

    def set_epoch(self, epoch: int) -> None:
        """Goes to the start of an epoch, unless a position in that very epoch has just been loaded."""
        if not (self._is_resuming and epoch == self.epoch):
            self._move_to(at_least(0, "epoch", epoch) * len(self))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed over, and what the order depends on. It is every rank's."""
        return {"epoch": self.epoch, "batch": self._done % len(self), **self._settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.keys() != (keys := self.state_dict().keys()):
            raise ValueError(f"a DataLoader's state has the keys {list(keys)}, got {list(state)}.")
        differences = [f"{key} was {state[key]} and is {x}" for key, x in self._settings().items() if state[key] != x]
        if differences:
            raise ValueError(
                f"this state is of a different DataLoader: {'; '.join(differences)}. Restore that to resume from it."
            )
        if (batch := at_least(0, "batch", state["batch"])) >= len(self):
            raise ValueError(f"this state is at batch {batch}, and an epoch has only {len(self)}.")
        self._move_to(at_least(0, "epoch", state["epoch"]) * len(self) + batch)

    def _settings(self) -> dict[str, Any]:
        order = self._order
        return {
            "examples": order.examples,
            "digest": getattr(self.dataset, "digest", None),
            "global_batch_size": order.batch_size * order.world_size,
            "shuffle": order.shuffle,
            "drop_last": order.drop_last,
            "seed": order.seed,
            # Otherwise the global batches are the same for any number of ranks.
            "staging_ranks": order.world_size if isinstance(order, BlockOrder) else None,
        }

    def _move_to(self, done: int) -> None:
        self._done, self._is_resuming = done, True
        self._moves += 1

    def _batches(self, epochs: Iterable[int]) -> Iterator[Any]:
        if len(self.dataset) != self._order.examples:
            raise ValueError(
                f"the dataset had {self._order.examples} examples and now has {len(self.dataset)}; make a new loader."
            )
        self._is_resuming, moves = False, self._moves
        epoch, first = divmod(self._done, len(self))
        jobs = itertools.chain.from_iterable(self._cover.batches(x, first if x == epoch else 0) for x in epochs)
        blocks = self._cover.blocks_needed(epoch, first)
        depth = self.num_workers * self.prefetch_factor
        with (
            read_ahead(self._fetch, [blocks] if blocks else [], 1, 1),
            read_ahead(self._read, enumerate(jobs, self._done), self.num_workers, depth) as batches,
        ):
            for number, batch in enumerate(batches, self._done):
                # Not in a worker: work recorded there would join the model's flushes as timing decides.
                if self.transform is not None:
                    with self._stream(number, _TRANSFORMING):
                        batch = self.transform(*batch) if isinstance(batch, tuple) else self.transform(batch)
                self._done = number + 1
                yield batch
                if self._moves != moves:
                    raise RuntimeError("the DataLoader was given a new position during this loop; start another.")

    def _read(self, job: tuple[int, Array]) -> Any:
        number, indices = job
        with self._stream(number, _READING):
            return read_batch(self.dataset, indices, self.collate_fn)

    def _fetch(self, blocks: list[int]) -> None:
        for block in blocks:
            stop_if_unwanted()
            with contextlib.suppress(OSError, FormatError):  # the batch that needs this block tries again, and raises
                self.dataset.fetch(block)  # type: ignore[attr-defined]

    def _stream(self, number: int, use: int) -> contextlib.AbstractContextManager[None]:
        return seeded(self._order.seed, *divmod(number, len(self)), self._order.rank, use)
