"""Writing checkpoints while training goes on."""

from __future__ import annotations

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from tabane.train.checkpoint import FILE_NAME, Checkpoint
from tabane.train.metrics import diverged


class Saver:
    """One thread writes one checkpoint at a time, so at most one snapshot is held.

    Args:
        first: the checkpoint that the folder holds. Arrays that are not finite in it, such as masks, may stay so.
        before_writing: is called in that thread.

    Attributes:
        saved_step: the step of the checkpoint on disk.
    """

    def __init__(self, folder: Path, first: Checkpoint, before_writing: Callable[[], None]) -> None:
        self.saved_step = first.step
        self._folder, self._before_writing = folder, before_writing
        self._unbounded = {name for name, peak in first.peaks().items() if not math.isfinite(peak)}
        self._thread = ThreadPoolExecutor(1, "tabane-checkpoint")
        self._pending: Future[None] | None = None

    def start(self, checkpoint: Checkpoint) -> None:
        self.wait()
        self._pending = self._thread.submit(self._write, checkpoint)

    def poll(self) -> None:
        """Raises the error of a save that has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Returns once the last checkpoint is on disk, or raises its error."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        self._thread.shutdown()
        self.wait()

    def _write(self, checkpoint: Checkpoint) -> None:
        for name, peak in checkpoint.peaks().items():
            if not math.isfinite(peak) and name not in self._unbounded:
                raise diverged(checkpoint.step, f"an element of {name}", peak)
        try:
            self._before_writing()
            checkpoint.save(self._folder)
        except OSError as error:
            raise OSError(
                f"step {checkpoint.step} could not be saved ({error}). "
                f"{self._folder / FILE_NAME} still holds step {self.saved_step}; put that right, and resume."
            ) from error
        self.saved_step = checkpoint.step
