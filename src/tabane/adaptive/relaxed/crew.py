"""The attached ranks: how they change, and what their first, the leader, tells the detached ones.

A detached rank takes part in no collective. It reads its leader's letters between trial steps, and writes only to
answer one, so letters never pile up on either side.
"""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from tabane import nn, parallel
from tabane.adaptive.relaxed.timing import Times
from tabane.data import DataLoader
from tabane.distributed import CommunicationError, Group
from tabane.distributed.mail import Mailbox
from tabane.parallel.sharing import Sharing
from tabane.tensors import random_stream


class Follower(Protocol):
    """Something with collectives of its own, which only the attached ranks keep up: a `tb.train.Run`."""

    @property
    def is_signalled(self) -> bool: ...

    def before_regrouping(self) -> None:
        """Collective, on the ranks that have been attached."""

    def position(self) -> Any: ...

    def after_regrouping(self, position: Any) -> None:
        """On the ranks that are attached now."""

    def raise_if_stopped(self, position: Any) -> None: ...


def plain_sharing(model: nn.Module) -> Sharing:
    if not (sharing := parallel.sharing_of(model)):
        raise ValueError("relaxed synchronization needs a model on data ranks; call tb.parallel.shard(model, 'dp=N').")
    if sharing.is_split:
        raise ValueError(
            f"under {sharing.layout} each rank has a part of the state that the others cannot do without; "
            "relaxed synchronization needs a layout with only dp, and zero=0."
        )
    return sharing


class Crew:
    """
    Attributes:
        members: the attached ranks, by their numbers in the world.
        group: of those, or on a detached rank, of itself.
    """

    def __init__(self, world: Group, loader: DataLoader, parts: Iterable[Any], followers: Sequence[Follower]) -> None:
        self.world = self.group = world
        self.members = list(range(world.size))
        self._loader, self._parts, self._followers = loader, list({id(x): x for x in parts}.values()), followers
        self._models = [x for x in self._parts if isinstance(x, nn.Module)]
        self.sharings = list(dict.fromkeys(plain_sharing(x) for x in self._models if parallel.sharing_of(x)))
        self._mail = Mailbox(world, "relaxed synchronization")
        self._changes, self._asked = 0, set[int]()

    @property
    def detached(self) -> list[int]:
        return [rank for rank in range(self.world.size) if rank not in self.members]

    @property
    def is_attached(self) -> bool:
        return self.world.rank in self.members

    @property
    def _is_leader(self) -> bool:
        return self.world.rank == self.members[0]

    def returning(self) -> list[tuple[int, str]]:
        """On the leader, the ranks that have asked to rejoin, with their reasons."""
        found = []
        for rank in self.detached if self._is_leader else ():
            while answer := self._mail.collect(rank):
                if answer["changes"] == self._changes:
                    self._asked.remove(rank)
                    found += [(rank, answer["reason"])] if answer["reason"] else []
        return found

    def ask(self, pace: Times | None) -> None:
        """The leader tells the median rank's time to each detached rank that has answered its last letter."""
        for rank in set(self.detached) - self._asked if self._is_leader else ():
            self._mail.post(rank, {"pace": pace})
            self._asked.add(rank)

    def answer(self, reason: str | None) -> None:
        self._mail.post(self.members[0], {"changes": self._changes, "reason": reason})

    def next_letter(self) -> dict[str, Any] | None:
        """On a detached rank. It has been acted on, unless it gives the pace, which needs an `answer`."""
        letter: dict[str, Any] | None = self._mail.collect(self.members[0])
        if letter and "members" in letter:
            self._changes = letter["changes"]
            self._adopt(letter["members"])
            if self.is_attached:
                self._load(letter["state"])
                self._resume_followers(letter["positions"])
        elif letter and "error" in letter:
            self._fail_alike(letter)
        return letter

    def change(self, members: list[int], is_last: bool = False) -> None:
        """Collective, on the attached ranks, between steps. Those that rejoin get the leader's state."""
        for follower in self._followers:
            follower.before_regrouping()
        self._changes += 1
        news = {"members": members, "changes": self._changes, "is_last": is_last, "positions": self._positions()}
        for rank in self.detached if self._is_leader else ():
            self._mail.post(rank, news | {"state": self._state() if rank in members else None})
        self._mail.flush()
        if self.group is not self.world:
            self.group.close()  # which also waits, within the time limit, until the leader has been heard
        self._adopt(members)
        if self.is_attached:
            self._resume_followers(news["positions"])

    def disband(self) -> None:
        """Collective, once all are attached. Each has had its own statistics in batch norm, until now."""
        for name, buffer in (each for model in self._models for each in model.named_buffers()):
            buffer.assign(self.world.broadcast(buffer.numpy(), 0, name=f"the final {name}").wait())
        self._mail.close()

    def abandon(self, error: BaseException) -> None:
        """Passes an error on to the detached ranks. It calls no collective, since the error may be this rank's own."""
        is_orderly = isinstance(error, SystemExit | FloatingPointError)
        news: dict[str, Any] = {"error": "".join(traceback.format_exception(error)), "positions": self._positions()}
        news["diverged"] = str(error) if isinstance(error, FloatingPointError) else None
        with contextlib.suppress(CommunicationError):
            for rank in self.detached if self._is_leader else ():
                self._mail.post(rank, news | {"state": self._state() if is_orderly else None})
            if is_orderly:
                self._mail.flush()
        if self.detached:
            self._adopt(list(range(self.world.size)))

    def _fail_alike(self, letter: Mapping[str, Any]) -> None:
        if letter["state"]:
            self._load(letter["state"])
        for follower, position in zip(self._followers, letter["positions"]):
            follower.raise_if_stopped(position)
        if letter["diverged"]:
            raise FloatingPointError(letter["diverged"])
        raise CommunicationError(f"while this rank was detached, rank {self.members[0]} failed:\n{letter['error']}")

    def _adopt(self, members: list[int]) -> None:
        self.members, self._asked = members, set()
        own = members if self.is_attached else [self.world.rank]
        self.group = self.world.subgroup(own, "attached") if self.detached else self.world
        for sharing in self.sharings:
            sharing.regroup(self.group)
        self._loader.cover(self.detached)

    def _positions(self) -> list[Any]:
        return [follower.position() for follower in self._followers]

    def _resume_followers(self, positions: Any) -> None:
        for follower, position in zip(self._followers, positions, strict=True):
            follower.after_regrouping(position)

    def _state(self) -> dict[str, Any]:
        return {
            "parts": [part.state_dict() for part in self._parts],
            "random": random_stream.get_state(),
            "trained": [p.requires_grad for model in self._models for p in model.parameters()],
            "travelling": [None if x.travelling_dtype is None else x.travelling_dtype.name for x in self.sharings],
        }

    def _load(self, state: Mapping[str, Any]) -> None:
        for p, is_trained in zip((p for x in self._models for p in x.parameters()), state["trained"], strict=True):
            p.requires_grad_(is_trained).grad = None
        for part, saved in zip(self._parts, state["parts"], strict=True):
            part.load_state_dict(saved)
        for sharing, name in zip(self.sharings, state["travelling"]):
            sharing.travelling_dtype = name and np.dtype(name)
        random_stream.set_state(state["random"])
