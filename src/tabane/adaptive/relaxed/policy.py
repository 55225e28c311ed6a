"""When a rank is detached, what it does meanwhile, and when it rejoins."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

from tabane import nn, optim
from tabane.adaptive.policy import Policy
from tabane.adaptive.relaxed.crew import Crew, Follower, plain_sharing
from tabane.adaptive.relaxed.loop import Loop
from tabane.adaptive.relaxed.timing import Stopwatch, Times, stragglers
from tabane.data import DataLoader
from tabane.data.arguments import at_least

_MOST_DOUBLINGS = 6  # of the trial steps that a rank needs, each time it is detached again


class RelaxedSync(Policy):
    """Detaches the data ranks that are persistently slow, and lets them rejoin when they recover.

    The others divide a detached rank's examples, so each step has the same global batch as if all were there.

    Args:
        slowness: a rank is detached if waiting for it makes a step more than so many times as long as the median
            rank's. It rejoins below the square root of that.
        window: a rank's time is the median of so many steps.
        min_ranks: so many stay attached. By default it is half of them, so a rank's batch at most doubles.

    Attributes:
        detached: those ranks, by their numbers in the world.
    """

    name = "relaxed sync"

    def __init__(self, model: nn.Module, *, slowness: float = 2.0, window: int = 10, min_ranks: int | None = None):
        super().__init__()
        self._model, self._world = model, plain_sharing(model).mesh.world
        if not slowness > 1:
            raise ValueError(f"slowness is a multiple of the median rank's time, and must be above 1; got {slowness}.")
        self.slowness, self.window = slowness, at_least(3, "window", window)
        self.min_ranks = at_least(1, "min_ranks", -(-self._world.size // 2) if min_ranks is None else min_ranks)
        self.detached: list[int] = []
        self._followers: list[Follower] = []
        self._is_training, self._detachments = False, 0
        self._first_pace: Times | None = None  # of the others, since this rank was detached

    @contextlib.contextmanager
    def training(
        self,
        trial: Callable[..., object],
        optimizer: optim.Optimizer | optim.SAM,
        loader: DataLoader,
        *,
        steps: int | None = None,
        parts: Mapping[str, Any] | None = None,
        accumulate: int | None = None,
    ) -> Iterator[Iterator[Any]]:
        """Gives the batches of a loop of your own. When the block ends, every rank has the same state.

        A detached rank stays inside the iterator, and so skips turns of the loop; count them with `steps_done`.

        Args:
            trial: does the work of a step on a batch, with a tuple's fields as its arguments, for a detached rank
                to time. Whatever it changes in the model, optimizer and `parts` is overwritten on rejoining.
            steps: the batches end when so many are done in all. Without it, leave the loop with `break`.
            parts: whatever else changes with each step and has a `state_dict`: a schedule, and other policies.
            accumulate: if given, each turn and each trial gets a list of so many batches.
        """
        if (loader.rank, loader.world_size) != (self._world.rank, self._world.size):
            raise ValueError(
                f"the loader of rank {self._world.rank} of {self._world.size} needs those as its rank and world_size, "
                f"got {loader.rank} and {loader.world_size}."
            )
        count = None if accumulate is None else at_least(1, "accumulate", accumulate)
        loop = Loop(trial, optimizer, loader, math.inf if steps is None else at_least(0, "steps", steps), count)
        crew = Crew(
            self._world, loader, [self._model, optimizer, loader, *(parts or {}).values(), self], self._followers
        )
        self._reattach("the run has started again")
        self._is_training = True
        try:
            with contextlib.closing(self._feed(crew, loop)) as batches:
                yield batches
            if crew.detached:
                self._reattach("training has ended")
                crew.change(list(range(self._world.size)), is_last=True)
            crew.disband()
        except BaseException as error:
            crew.abandon(error)
            raise
        finally:
            self._is_training = False

    @contextlib.contextmanager
    def followed_by(self, follower: Follower) -> Iterator[None]:
        if self._is_training:
            raise RuntimeError("a Run needs all the ranks to begin and end; enter it before RelaxedSync.training().")
        self._followers.append(follower)
        try:
            yield
        finally:
            self._followers.remove(follower)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"detached": list(self.detached)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.detached = list(state["detached"])

    def _during_step(self) -> contextlib.AbstractContextManager[object]:
        if not self._is_training:
            raise RuntimeError("RelaxedSync hands out the batches; use Trainer.fit, or loop over its training().")
        return super()._during_step()

    def _reattach(self, reason: str) -> None:
        for rank in self.detached:
            self._decide(f"rank {rank}", "rejoined", reason)
        self.detached = []

    def _feed(self, crew: Crew, loop: Loop) -> Generator[Any]:
        """Ranks change here, where the last step is over with all that follows it, and the next has no batch yet."""
        while not crew.is_attached or self.steps_done < loop.steps:
            with contextlib.closing(loop.turns(crew.sharings)) as turns:
                if not crew.is_attached:
                    if self._sit_out(crew, turns, loop.trial)["is_last"]:
                        return
                    continue
                stopwatch, members, self._first_pace = Stopwatch(self._world, self.window), crew.members, None
                while members == crew.members:
                    before = self.steps_done
                    yield next(turns)
                    if self.steps_done >= loop.steps:
                        return
                    if self.steps_done > before:
                        members = self._review(crew, stopwatch.lap(), loop.optimizer)
            self._detachments += self._world.rank not in members
            crew.change(members)

    def _review(self, crew: Crew, own: Times | None, optimizer: optim.Optimizer | optim.SAM) -> list[int]:
        """Collective. Every attached rank sees the same reports, and so gives the same members for the next step."""
        place = [self.steps_done, *(float(group["lr"]) for group in optimizer.param_groups)]
        reports = crew.group.gather_objects([own, place, crew.returning()], name="the ranks' times")
        times, places, [returning, *_] = zip(*reports)
        if other := next((x for x in places if x != places[0]), None):
            raise ValueError(
                f"the ranks have drifted apart: their step and learning rates are {places[0]} and {other}. "
                "Put the schedule in `parts`, and after an error, resume from a checkpoint."
            )
        leaving = []
        if pace := None if None in times else Times.pace([Times(*each) for each in times]):
            work = {rank: seconds for rank, (seconds, _) in zip(crew.members, times)}
            leaving = stragglers(work, pace, self.slowness, max(len(work) - self.min_ranks, 0))
            for rank in leaving:
                self._decide(f"rank {rank}", "detached", _compared(f"{self.window} steps", work[rank], pace))
        for rank, reason in returning:
            self._decide(f"rank {rank}", "rejoined", reason)
        self.detached = sorted({*self.detached, *leaving} - dict(returning).keys())
        if not (leaving or returning):
            crew.ask(pace)
        return [rank for rank in range(self._world.size) if rank not in self.detached]

    def _sit_out(self, crew: Crew, turns: Iterator[Any], trial: Callable[..., object]) -> dict[str, Any]:
        """Times trial steps, until a letter says that the attached ranks have changed."""
        stopwatch = Stopwatch(self._world, self.window << min(self._detachments - 1, _MOST_DOUBLINGS))
        while True:
            batch = next(turns)
            trial(*(batch if isinstance(batch, tuple) else [batch]))
            own = stopwatch.lap()
            while letter := crew.next_letter():
                if "pace" not in letter:
                    return letter
                pace = letter["pace"] and Times(*letter["pace"])
                crew.answer(self._reason_to_rejoin(f"{stopwatch.window} trial steps", own, pace))

    def _reason_to_rejoin(self, steps: str, own: Times | None, pace: Times | None) -> str | None:
        if any(follower.is_signalled for follower in self._followers):
            return "it has had a signal to stop"
        self._first_pace = self._first_pace or pace
        if not (own and pace and self._first_pace):
            return None
        pace = max(pace, self._first_pace, key=sum)  # other policies may have sped up only the others since
        return _compared(steps, own.work, pace) if pace.slowdown(own.work) < math.sqrt(self.slowness) else None


def _compared(steps: str, work: float, pace: Times) -> str:
    return (
        f"its last {steps} took {work * 1e3:,.1f} ms of work each, against the median rank's {pace.work * 1e3:,.1f}; "
        f"waiting for it makes a step {max(pace.slowdown(work), 1):.1f} times as long"
    )
