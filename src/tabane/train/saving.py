"""Writing checkpoints while training goes on."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from tabane.distributed import Group
from tabane.train.agreement import together
from tabane.train.checkpoint import FILE_NAME, Checkpoint, peaks
from tabane.train.metrics import diverged


class Saver:
    """One thread writes one checkpoint at a time, so at most one snapshot is held.

    On many ranks, every method is collective. That thread only writes this rank's pieces, since collectives belong in
    program order; the checkpoint is committed by the first `poll` that finds all of them written.

    Args:
        first: the checkpoint that the folder holds. Arrays that are not finite in it, such as masks, may stay so.
        before_writing: is called in that thread.

    Attributes:
        saved_step: the step of the checkpoint on disk.
    """

    def __init__(self, folder: Path, world: Group, first: Checkpoint, before_writing: Callable[[], None]) -> None:
        self.saved_step = first.step
        self._folder, self._world, self._before_writing = folder, world, before_writing
        unbounded = [name for name, peak in peaks(first.parts).items() if not math.isfinite(peak)]
        self._unbounded = set().union(*world.gather_objects(unbounded, name="the arrays that are not finite"))
        self._thread = ThreadPoolExecutor(1, "tabane-checkpoint")
        self._pending: Future[Checkpoint | None] | None = None

    def start(self, checkpoint: Checkpoint) -> None:
        self.wait()
        self._pending = self._thread.submit(self._write, checkpoint)

    def poll(self) -> None:
        """Raises the error of a save that has failed."""
        if self._pending and all(self._world.gather_objects(self._pending.done(), name="a checkpoint's progress")):
            self.wait()

    def wait(self) -> None:
        """Returns once the last checkpoint is on disk, or raises its error."""
        pending, self._pending = self._pending, None
        if not pending:
            return
        with together(self._world, "writing a checkpoint"):
            written = pending.result()
        if written:
            with self._saving(written.step), together(self._world, "committing a checkpoint"):
                written.commit(self._folder)
            self.saved_step = written.step

    def regroup(self, world: Group, saved_step: int) -> None:
        """These ranks write the next checkpoints. Call `wait` first."""
        self._world, self.saved_step = world, saved_step

    def drop(self) -> None:
        """Gives up on a checkpoint that needs the other ranks, after an error that they may not have had."""
        if self._world.size > 1:
            self._pending = None

    def close(self) -> None:
        self._thread.shutdown(wait=self._world.size == 1)
        self.wait()

    def _write(self, checkpoint: Checkpoint) -> Checkpoint | None:
        """Gives what is left to commit."""
        for name, peak in peaks(checkpoint.parts).items():
            if not math.isfinite(peak) and name not in self._unbounded:
                raise diverged(checkpoint.step, f"an element of {name}", peak)
        with self._saving(checkpoint.step):
            self._before_writing()
            if checkpoint.pieces:
                checkpoint.write_pieces(self._folder)
                return dataclasses.replace(checkpoint, parts={})
            checkpoint.save(self._folder)
        self.saved_step = checkpoint.step
        return None

    @contextlib.contextmanager
    def _saving(self, step: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                f"step {step} could not be saved ({error}). "
                f"{self._folder / FILE_NAME} still holds step {self.saved_step}; put that right, and resume."
            ) from error
