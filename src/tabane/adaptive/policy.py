"""What every policy has: a block around each training step, a log of its decisions, and state for checkpoints."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

from tabane import nn, parallel
from tabane.tensors.serialization import FormatError

_logger = logging.getLogger("tabane.adaptive")
_VERSION = 1


class Decision(NamedTuple):
    step: int  # how many were done when it was made
    policy: str
    subject: str
    action: str
    reason: str

    def __str__(self) -> str:
        return f"step {self.step}, {self.policy}: {self.subject}: {self.action}, because {self.reason}"


class Policy:
    """Give it to the Trainer's `policies`, or put each whole step of your own loop under `with policy.step():`.

    On many ranks, every rank makes the same calls and comes to the same decisions.

    Attributes:
        decisions: all so far. Each also goes to the logger `tabane.adaptive`, at the level INFO.
    """

    name: ClassVar[str]  # in logs and checkpoints

    def __init__(self) -> None:
        self.steps_done = 0
        self.decisions: list[Decision] = []

    @property
    def settings(self) -> dict[str, Any]:
        """What must be unchanged for a run to resume."""
        return {}

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Encloses one step's forward passes, backward passes and update."""
        with self._during_step():
            yield
        self.steps_done += 1
        self._after_step()

    def trial(self) -> contextlib.AbstractContextManager[object]:
        """Encloses work that is like a usual step's, but is only timed and does not count."""
        return self._during_step()

    def _during_step(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def _after_step(self) -> None:
        """Runs only if the step did not raise."""

    def _decide(self, subject: str, action: str, reason: str) -> None:
        self.decisions.append(Decision(self.steps_done, self.name, subject, action, reason))
        _logger.info("%s", self.decisions[-1])

    def state_dict(self) -> dict[str, Any]:
        decisions = [list(each) for each in self.decisions]
        return {"policy": self.name, "version": _VERSION, "steps_done": self.steps_done, "decisions": decisions}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if (found := (state.get("policy"), state.get("version"))) != (self.name, _VERSION):
            raise FormatError(f"this is not the state of the policy {self.name!r} in version {_VERSION}, got {found}.")
        self.steps_done, self.decisions = state["steps_done"], [Decision(*each) for each in state["decisions"]]


def from_all_ranks(model: nn.Module, x: Any, name: str) -> list[Any]:
    """Collective. The JSON value of each rank that the model is spread over."""
    sharing = parallel.sharing_of(model)
    return sharing.mesh.world.gather_objects(x, name=name) if sharing else [x]
