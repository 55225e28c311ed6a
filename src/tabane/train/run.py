"""A run's folder: its checkpoint, its logs, and the lock that keeps a second run out."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from tabane.adaptive import Policy, RelaxedSync
from tabane.data.arguments import at_least
from tabane.data.extras import from_extra
from tabane.data.lines import FilePath
from tabane.parallel.checkpoints import world_of
from tabane.train.agreement import together
from tabane.train.checkpoint import FILE_NAME as CHECKPOINT, Checkpoint, Stateful
from tabane.train.logs import DECISIONS, Logs
from tabane.train.metrics import FILE_NAME as METRICS, as_numbers, drop_lines_after, require_finite
from tabane.train.plot import plot_losses
from tabane.train.saving import Saver
from tabane.train.signals import Stopped, deferred_signals

SAVE_EVERY = 200


class Run:
    """A context manager that claims a folder, and resumes from the checkpoint there, if any.

    Call `advance` at the end of every step. A block that ends without an error saves its last step.

    If the parts are sharded, every rank makes the same calls. Each saves its own pieces, and only rank 0 logs.

    Args:
        parts: by name, whatever changes as training goes on: the model, optimizer, schedule and DataLoader.
        step: how many the parts have already had, if the folder is new.
        settings: numbers and strings, in dicts and lists. A run that was saved with other settings is refused.
        check: is called before each save, and raises to prevent it.
        tensorboard, plot: whether to write events, and a plot of the loss at the end. They need the `logging` extra.

    Attributes:
        step: how many steps are done.
    """

    def __init__(
        self,
        folder: FilePath,
        parts: Mapping[str, Stateful],
        *,
        save_every: int = SAVE_EVERY,
        step: int = 0,
        settings: Mapping[str, Any] | None = None,
        check: Callable[[], object] = lambda: None,
        tensorboard: bool = False,
        plot: bool = False,
    ) -> None:
        for name, part in parts.items():
            if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
                raise TypeError(f"a run's {name!r} needs state_dict and load_state_dict, got a {type(part).__name__}.")
        for module in ["tensorboardX"] * tensorboard + ["matplotlib"] * plot:
            from_extra(module, "logging")  # before the work, and not after it
        self.folder, self.parts, self.settings = Path(folder).expanduser(), dict(parts), dict(settings or {})
        self.save_every, self.step = at_least(1, "save_every", save_every), at_least(0, "step", step)
        self._check, self._has_plot = check, plot
        self._may_save = False
        self._policies = [part for part in self.parts.values() if isinstance(part, Policy)]
        self._logs = Logs(self.folder, self._policies, tensorboard)
        self._stopped_by = 0

    @property
    def saved_step(self) -> int:
        """The step of the checkpoint on disk."""
        return self._saver.saved_step

    def __enter__(self) -> Self:
        self._world = world_of(self.parts.values())
        is_first = self._world.rank == 0
        with contextlib.ExitStack() as held:
            for relaxed in (policy for policy in self._policies if isinstance(policy, RelaxedSync)):
                held.enter_context(relaxed.followed_by(self))
            self._signals = held.enter_context(deferred_signals())
            with together(self._world, "claiming the run's folder"):
                has_begun = is_first and self._claim(held)
            first = self._resume() if self._world.gather_objects(has_begun, name="resuming")[0] else self._begin()
            held.callback(self._logs.close)
            if is_first:
                self._clear_after(held, first.step)
                self._logs.open()
            self._saver = Saver(self.folder, self._world, first, self._logs.sync)
            held.callback(self._saver.close)
            self._held = held.pop_all()
        self.step = self._snapshot_step = first.step
        self._may_save, self._stopped_by = True, 0
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        is_orderly = kind in (None, Stopped, FloatingPointError)
        with self._held:
            self._held.callback(self.abandon)
            if not is_orderly:
                self._saver.drop()
            if kind is None and self._may_save:
                self.save()
            if self._has_plot and is_orderly and self._logs.is_open:
                plot_losses(self.folder)
        if kind is None and (signals := self._gathered(self._signals, "leaving the run")):
            raise Stopped(signals[0], self.saved_step)

    def advance(self, /, loss: Any, **others: Any) -> None:
        """Ends a step: logs its metrics, which are numbers or tensors, and starts a save if one is due.

        Raises:
            FloatingPointError: the loss, a `grad_norm` or a `validation_loss` is not finite, or a weight was not.
            OSError: this step cannot be logged, or an earlier one could not be saved.
            Stopped: a signal has arrived. This step is saved.
        """
        with self._abandoned_on_error():
            if "step" in others:
                raise ValueError("a run counts its own steps; give that metric another name than 'step'.")
            self._saver.poll()
            metrics = as_numbers({"loss": loss, **others})
            for each in self._gathered([metrics], "a step's metrics"):
                require_finite(self.step + 1, each)
            self._logs.add(self.step + 1, metrics)
            self.step += 1
            if signals := self._gathered(self._signals, "signals"):
                self.save()
                self._stopped_by = signals[0]
                raise Stopped(signals[0], self.step)
            if self.step % self.save_every == 0:
                self.save(wait=False)

    def save(self, *, wait: bool = True) -> None:
        """Saves the parts as they are now, unless this step has been saved. Call it only between steps."""
        with self._abandoned_on_error():
            if self._snapshot_step != self.step:
                self._check()
                self._saver.start(Checkpoint.of(self.parts, self.step, self.settings))
                self._snapshot_step = self.step
            if wait:
                self._saver.wait()

    def abandon(self) -> None:
        """Saves nothing more. After an error in mid-step, the parts no longer belong to any one step."""
        self._may_save = False

    @property
    def is_signalled(self) -> bool:
        return bool(self._signals)

    def before_regrouping(self) -> None:
        """This and the next three let a run follow relaxed synchronization, whose first attached rank logs."""
        with self._abandoned_on_error():
            self._saver.wait()
            self._logs.close()

    def position(self) -> list[int]:
        return [self.step, self._snapshot_step, self.saved_step, self._stopped_by]

    def after_regrouping(self, position: list[int]) -> None:
        self.step, self._snapshot_step, saved_step, self._stopped_by = position
        self._world = world_of(self.parts.values())
        self._saver.regroup(self._world, saved_step)
        if self._world.rank == 0:
            self._logs.open()

    def raise_if_stopped(self, position: list[int]) -> None:
        *_, saved_step, stopped_by = position
        if stopped_by:
            raise Stopped(stopped_by, saved_step)

    @contextlib.contextmanager
    def _abandoned_on_error(self) -> Iterator[None]:
        if not self._may_save:
            raise RuntimeError(f"the run in {self.folder} is not open, or has had an error; enter it again to resume.")
        if self._world.size > 1 and self._world is not world_of(self.parts.values()):
            raise RuntimeError("a rank has been detached, and this Run does not know; add RelaxedSync to its parts.")
        try:
            yield
        except BaseException:
            self.abandon()
            raise

    def _gathered(self, items: list[Any], name: str) -> list[Any]:
        """Every rank's, so that all decide alike."""
        if self._world.size == 1:
            return items
        return [item for each in self._world.gather_objects(items, name=name) for item in each]

    def _claim(self, held: contextlib.ExitStack) -> bool:
        """Says whether the folder has a checkpoint."""
        if self.folder.exists() and not self.folder.is_dir():
            raise NotADirectoryError(f"{self.folder} is a file; a run needs a folder.")
        self.folder.mkdir(parents=True, exist_ok=True)
        held.callback(os.close, descriptor := os.open(self.folder, os.O_RDONLY))
        self._lock(descriptor)
        if os.path.lexists(self.folder / CHECKPOINT):
            return True
        if os.path.lexists(metrics := self.folder / METRICS):
            raise FileExistsError(f"{metrics} exists without a checkpoint; move it, or use another folder.")
        return False

    def _clear_after(self, held: contextlib.ExitStack, step: int) -> None:
        metrics = held.enter_context(open(self.folder / METRICS, "ab"))  # noqa: SIM115
        self._lock(metrics.fileno())  # NFS shares only the lock of a file that is open for writing
        drop_lines_after(self.folder / METRICS, step)
        for name in CHECKPOINT, DECISIONS:
            for draft in self.folder.glob(f".{name}.*.draft"):  # of saves that were killed
                shutil.rmtree(draft)

    def _lock(self, descriptor: int) -> None:
        """The system releases it when the process ends, however it ends."""
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BlockingIOError(f"another run is using {self.folder}; wait for it, or use another folder.") from None

    def _begin(self) -> Checkpoint:
        checkpoint = Checkpoint.of(self.parts, self.step, self.settings)
        checkpoint.save(self.folder)  # comes first, as the mark that the metrics are ours
        return checkpoint

    def _resume(self) -> Checkpoint:
        checkpoint = Checkpoint.load(self.folder)
        if differences := checkpoint.differences(self.parts, self.settings):
            raise ValueError(
                f"{self.folder} holds a different run: {differences}. "
                "Restore those settings to resume it, or use another folder."
            )
        checkpoint.restore(self.parts)
        return checkpoint
