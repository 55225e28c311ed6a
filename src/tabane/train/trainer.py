"""The training loop."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import tabane as tb
from tabane import Tensor, nn, optim, parallel
from tabane.adaptive import AutoPrecision, Policy, RelaxedSync
from tabane.data import DataLoader
from tabane.data.arguments import at_least
from tabane.data.lines import FilePath
from tabane.models.language import evaluating
from tabane.optim.lr_scheduler import LRScheduler
from tabane.train.checkpoint import Stateful
from tabane.train.counting import count_targets
from tabane.train.metrics import Metrics, as_numbers, averaged, require_finite
from tabane.train.progress import Progress
from tabane.train.replicas import Replicas, is_asynchronous
from tabane.train.run import SAVE_EVERY, Run
from tabane.train.settings import settings_of

LossFunction = Callable[..., Tensor | Mapping[str, Any]]
Callback = Callable[["Trainer", Metrics], object]
Precision = Literal["float32", "bfloat16", "auto"]


class Trainer:
    """Trains any model on a DataLoader's batches, epoch after epoch.

    If the model has been through `tb.parallel.shard`, every rank makes the same calls, and the metrics are global.

    Args:
        loss_fn: takes a batch, with a tuple's fields as its arguments. It returns the mean loss, or a dict of that as
            "loss" and other means to log.
        schedule: is stepped after every update.
        accumulate: how many batches make one step. They run one after another, so it takes the memory of one.
        count: takes a batch as `loss_fn` does, and says how many things its loss is the mean of.
        precision: of the matrix products in training. "auto" adds the policy `AutoPrecision`.
        policies: of `tb.adaptive`, made for this model. Each step runs under them, and checkpoints hold them.
        validation: batches to evaluate on, at the last step and every `evaluate_every` steps.
        validation_fn: stands in for `loss_fn` there.
        callbacks: each is called with the trainer and a step's metrics, before those are logged. It may add to them.
        parts: by name, anything else that a checkpoint must hold, such as a callback with state.

    Attributes:
        metrics: those of the last step.
        settings: what must be unchanged for a run to resume.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction,
        optimizer: optim.Optimizer | optim.SAM,
        loader: DataLoader,
        *,
        schedule: LRScheduler | None = None,
        accumulate: int = 1,
        count: Callable[..., float] = count_targets,
        max_grad_norm: float | None = None,
        precision: Precision = "float32",
        policies: Iterable[Policy] = (),
        validation: Iterable[Any] | None = None,
        validation_fn: LossFunction | None = None,
        evaluate_every: int | None = None,
        callbacks: Iterable[Callback] = (),
        parts: Mapping[str, Stateful] | None = None,
    ) -> None:
        if not isinstance(loader, DataLoader):
            raise TypeError(f"Trainer needs a DataLoader, got a {type(loader).__name__}; pass DataLoader(examples).")
        if schedule and schedule.optimizer.param_groups is not optimizer.param_groups:
            raise ValueError("the schedule was made for another optimizer; make it for the Trainer's.")
        if precision not in ("float32", "bfloat16", "auto"):
            raise ValueError(f"precision must be float32, bfloat16 or auto, got {precision!r}.")
        if validation is None and (evaluate_every, validation_fn) != (None, None):
            raise ValueError("evaluate_every and validation_fn need batches to evaluate on; give validation=.")
        if isinstance(validation, Iterator):
            raise TypeError("validation is read many times, and an iterator only once; give a DataLoader or a list.")
        self._replicas = Replicas(model)
        self._replicas.require_share(loader)
        if max_grad_norm is not None and is_asynchronous(self._replicas.layout):
            raise ValueError("PipeDream's stages update at different times, with no joint norm; omit max_grad_norm.")
        self.model, self.loss_fn, self.optimizer = model, loss_fn, optimizer
        self.loader, self.schedule = loader, schedule
        self.accumulate, self.count = at_least(1, "accumulate", accumulate), count
        self.max_grad_norm, self.precision = max_grad_norm, precision
        self.validation, self.validation_fn = validation, validation_fn or loss_fn
        self.evaluate_every = None if evaluate_every is None else at_least(1, "evaluate_every", evaluate_every)
        self.callbacks = list(callbacks)
        self.parts: dict[str, Stateful] = {"model": model, "optimizer": optimizer, "data": loader, "trainer": self}
        self.parts |= ({"schedule": schedule} if schedule else {}) | dict(parts or {})
        self.settings = settings_of(optimizer, schedule)
        self.settings |= {"accumulate": accumulate, "max_grad_norm": max_grad_norm, "precision": precision}
        self.policies = [AutoPrecision(model), *policies] if precision == "auto" else list(policies)
        if precision == "bfloat16" and any(isinstance(policy, AutoPrecision) for policy in self.policies):
            raise ValueError("AutoPrecision chooses each product's width itself; leave out precision.")
        for policy in self.policies:
            if self.parts.setdefault(policy.name, policy) is not policy:
                raise ValueError(f"a Trainer takes one policy or part with the name {policy.name!r}, got two.")
            self.settings[policy.name] = policy.settings
        self.steps_done, self.stopped = 0, False
        self.metrics: Metrics = {}
        self._run: Run | None = None

    @contextlib.contextmanager
    def resumable(
        self, folder: FilePath, *, save_every: int = SAVE_EVERY, tensorboard: bool = False, plot: bool = False
    ) -> Iterator[Run]:
        """Resumes from a folder, if it has a checkpoint. Within the block, `fit` logs and saves there. See `Run`."""
        options: dict[str, Any] = {"save_every": save_every, "tensorboard": tensorboard, "plot": plot}
        run = Run(folder, self.parts, step=self.steps_done, settings=self.settings, check=self.check_health, **options)
        with run:
            try:
                self._run = run
                yield run
            finally:
                self._run = None

    def fit(self, steps: int | None = None, *, epochs: int | None = None, progress: bool = True) -> Metrics:
        """Trains until so many steps or epochs are done in all, or `stop` is called. Returns the last metrics."""
        if (steps is None) == (epochs is None):
            raise TypeError(f"fit needs either steps or epochs, got {steps=} and {epochs=}.")
        if steps is None:
            steps = math.ceil(at_least(0, "epochs", epochs) * len(self.loader) / self.accumulate)
        if not self.model.training:
            self.model.train()
        run, display = self._run, Progress(self.steps_done, at_least(0, "steps", steps), shown=progress)
        try:
            with self._batches_by_step() as feed, contextlib.nullcontext() if self._replicas.world.rank else display:
                while self.steps_done < steps and not self.stopped and (batches := next(feed, None)):
                    self.metrics = self.step(batches)
                    self._after_step(is_last=self.steps_done == steps)
                    if self._replicas.world.rank == 0:
                        display.show(self.steps_done, self.metrics)
                    if run:
                        run.advance(**self.metrics)
        except BaseException:
            if run:
                run.abandon()
            raise
        if run:
            run.save()
        return self.metrics

    def step(self, batches: Sequence[Any]) -> Metrics:
        """One update. Raises FloatingPointError if the loss, or the norm of a gradient to clip, is not finite."""
        is_alone = len(batches) == self._replicas.layout.dp == 1
        counts = [1] if is_alone else [_called(self.count, batch) for batch in batches]
        shares = self._replicas.shares(counts, self.steps_done + 1)
        lr = self.optimizer.param_groups[0]["lr"]
        with contextlib.ExitStack() as policies:
            for policy in self.policies:
                policies.enter_context(policy.step())
            means, norm = self.optimizer.step(lambda: self._backward(batches, shares))
        if self.schedule:
            self.schedule.step()
        self.steps_done += 1
        # Nothing is read until now, so that the forward pass, the backward pass and the update were one flush.
        metrics = self._averaged(list(zip(map(as_numbers, means), filter(None, counts))))
        metrics |= as_numbers({"lr": lr, **norm})
        require_finite(self.steps_done, metrics)
        return metrics

    def evaluate(self, batches: Iterable[Any] | None = None) -> Metrics:
        """The means over all the batches, in eval mode. It leaves the random stream of training where it was."""
        batches = self.validation if batches is None else batches
        if batches is None:
            raise ValueError("evaluate needs batches; pass some, or give the Trainer validation=.")
        if batches is self.loader:
            raise ValueError("evaluating on the training loader would move it on; make another on the same dataset.")
        if isinstance(batches, DataLoader):
            batches.set_epoch(0)  # for the same order and augmentation each time
        means = []
        with tb.no_grad(), evaluating(list(self.model.modules())), tb.random.seeded(0):
            for batch, is_own in self._replicas.dealt(batches):
                count = _called(self.count, batch) if is_own else 0
                if count or self._replicas.layout.dp > 1:
                    means.append((as_numbers(_named(_called(self.validation_fn, batch))), count))
        if not (metrics := self._averaged(means)):
            raise ValueError("there is nothing to evaluate: no batch has a target.")
        return metrics

    def stop(self) -> None:
        """Ends `fit` after this step. A checkpoint remembers it; to go on, set `stopped` to False."""
        self.stopped = True

    def check_health(self) -> None:
        """Runs before each save. A subclass may raise here to keep the earlier checkpoint."""

    def state_dict(self) -> dict[str, Any]:
        return {"steps_done": self.steps_done, "stopped": self.stopped, "metrics": self.metrics}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps_done, self.stopped, self.metrics = state["steps_done"], state["stopped"], dict(state["metrics"])

    @contextlib.contextmanager
    def _batches_by_step(self) -> Iterator[Iterator[list[Any]]]:
        if relaxed := next((policy for policy in self.policies if isinstance(policy, RelaxedSync)), None):
            options: dict[str, Any] = {"parts": self.parts, "accumulate": self.accumulate}
            with relaxed.training(self._trial_step, self.optimizer, self.loader, **options) as feed:
                yield feed
        else:
            with contextlib.closing(self.loader.forever()) as batches:
                yield iter(lambda: list(itertools.islice(batches, self.accumulate)), [])

    def _trial_step(self, batches: Sequence[Any]) -> None:
        """The work of a step, for a detached rank to time. The policies speed it up as ever, but count no step."""
        counts = [_called(self.count, batch) for batch in batches]
        with contextlib.ExitStack() as policies:
            for policy in self.policies:
                policies.enter_context(policy.trial())
            if any(counts):
                self.optimizer.step(lambda: self._backward(batches, self._replicas.shares(counts, self.steps_done)))

    def _backward(self, batches: Sequence[Any], shares: list[float]) -> tuple[list[Mapping[str, Any]], dict[str, Any]]:
        """Gives the means of each batch with a share, and the gradient's norm, unread. SAM calls it twice."""
        # The mean of a batch without targets would be NaN. Ranks must all make as many passes, so there it is replaced.
        fullest = batches[shares.index(max(shares))]
        passes = [(batch if share else fullest, share) for batch, share in zip(batches, shares)]
        batches, weights = zip(*(x for x in passes if x[1] or self._replicas.world.size > 1))
        self.optimizer.zero_grad()
        update = self._update if is_asynchronous(self._replicas.layout) else None
        results = parallel.backward(self.model, self._loss, batches, weights, update)
        means = list(itertools.compress(results, weights))
        if self.max_grad_norm is None:
            return means, {}
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        return means, {"grad_norm": nn.utils.clip_grad_norm_(parameters, self.max_grad_norm)}

    def _loss(self, *fields: Any) -> Mapping[str, Any]:
        with tb.autocast() if self.precision == "bfloat16" else contextlib.nullcontext():
            return _named(self.loss_fn(*fields))

    def _update(self) -> None:
        self.optimizer.step(lambda: None)
        self.optimizer.zero_grad()

    def _averaged(self, means: Sequence[tuple[Metrics, float]]) -> Metrics:
        """Of every data rank's batches, each given with its count."""
        own = [(each, float(count)) for each, count in means if count]
        return averaged(itertools.chain.from_iterable(self._replicas.gathered(own, "the metrics")))

    def _after_step(self, is_last: bool) -> None:
        is_due = is_last or (self.evaluate_every and self.steps_done % self.evaluate_every == 0)
        if is_due and self.validation is not None:
            self.metrics |= {f"validation_{name}": x for name, x in self.evaluate().items()}
            require_finite(self.steps_done, self.metrics)
        for callback in self.callbacks:
            callback(self, self.metrics)
        self.metrics = as_numbers(self.metrics)


def _called(function: Callable[..., Any], batch: Any) -> Any:
    return function(*batch) if isinstance(batch, tuple) else function(batch)


def _named(result: Any) -> Mapping[str, Any]:
    means = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if not isinstance(means.get("loss"), Tensor):
        raise TypeError(f'a loss function returns a Tensor, or a dict with one as "loss"; got {result!r:.80}.')
    return means
