"""A run's folder: its checkpoint, its log of metrics, and the lock that keeps a second run out."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from tabane.train.checkpoint import FILE_NAME, Checkpoint
from tabane.train.loop import Step, Trainer

METRICS_NAME = "metrics.jsonl"
_LINE_START = b'{"step": '
_WHOLE_LINE = re.compile(re.escape(_LINE_START) + rb"(\d+), .*\n")


class Run:
    """A context manager that claims a folder for a trainer, and resumes from the checkpoint there, if any."""

    def __init__(self, folder: str | os.PathLike[str], trainer: Trainer, save_every: int = 200) -> None:
        if save_every < 1:
            raise ValueError(f"save_every must be 1 or more, got {save_every}.")
        self.folder, self.trainer, self.save_every = Path(folder), trainer, save_every

    def __enter__(self) -> Self:
        metrics = self.folder / METRICS_NAME
        with contextlib.ExitStack() as held:
            held.enter_context(_locked(self.folder))
            if os.path.lexists(self.folder / FILE_NAME):
                self._resume()
            elif os.path.lexists(metrics):
                raise FileExistsError(f"{metrics} exists without a checkpoint; move it, or use another folder.")
            else:
                Checkpoint.of(self.trainer).save(self.folder)  # comes first, as the mark that the metrics are ours
            self.saved_step = self.trainer.steps_done
            self._metrics = held.enter_context(open(metrics, "ab", buffering=0))
            _drop_lines_after(metrics, self.saved_step)
            self._held = held.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._held.close()

    def steps(self) -> Iterator[Step]:
        """Trains to the end of the recipe. Each step is logged, and saved if that is due, before it is yielded."""
        while not self.trainer.finished:
            step = self.trainer.step()
            self._metrics.write(json.dumps(step._asdict()).encode() + b"\n")
            if step.step % self.save_every == 0 or self.trainer.finished:
                self.save()
            yield step

    def save(self) -> None:
        """Writes the checkpoint, unless training has diverged, which raises FloatingPointError."""
        if self.saved_step != self.trainer.steps_done:
            self.trainer.check_health()
            os.fsync(self._metrics.fileno())  # the log is never behind the checkpoint
            Checkpoint.of(self.trainer).save(self.folder)
            self.saved_step = self.trainer.steps_done

    def _resume(self) -> None:
        checkpoint = Checkpoint.load(self.folder)
        if differences := checkpoint.differences(self.trainer):
            raise ValueError(
                f"{self.folder} holds a different run: {'; '.join(differences)}. "
                "Restore those settings to resume it, or use another folder (--out)."
            )
        checkpoint.restore(self.trainer)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The system releases this lock when the process ends, however it ends."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; a run needs a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BlockingIOError(f"another run is using {folder}; wait for it, or use another folder.") from None
        yield
    finally:
        os.close(descriptor)


def _drop_lines_after(path: Path, step: int) -> None:
    """Cuts off the steps that the checkpoint does not hold, and a line that a crash left unfinished."""
    kept = size = 0
    with open(path, "r+b") as file:
        for number, line in enumerate(file, 1):
            size += len(line)
            if whole := _WHOLE_LINE.fullmatch(line):
                kept = size if int(whole[1]) <= step else kept
            elif line.endswith(b"\n") or not _LINE_START.startswith(line.rstrip(b"\0")[: len(_LINE_START)]):
                raise ValueError(f"line {number} of {path} is not from this run; remove it, or move the file.")
        if kept < size:
            file.truncate(kept)
