"""Runs communication while the program goes on, and never waits without a limit.

An operation is a generator that starts MPI requests and yields them. MPI moves data only while it is called, so the
communication thread polls those requests. A thread that waits for a result takes the polling over, which saves it two
hand-overs.
"""

from __future__ import annotations

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Generator
from typing import TYPE_CHECKING, Generic, TypeVar

from tabane.runtime.launcher import core_share

if TYPE_CHECKING:
    from mpi4py import MPI

T = TypeVar("T")
Steps = Generator["list[MPI.Request]", None, T]

_SPIN, _CROWDED_SPIN = 20e-3, 100e-6  # seconds without progress before sleeping: with a core for each rank, and without
_SHORTEST_NAP, _LONGEST_NAP = 20e-6, 1e-3
_GRACE = 2  # seconds for the last messages of a rank that has finished to arrive


class CommunicationError(RuntimeError):
    """The ranks disagree about an operation, or one of them has not come to it."""


class Work(Generic[T]):
    """An operation that has been issued. Its arrays must be left alone until it is done."""

    def __init__(self, engine: Engine | None, steps: Steps[T], what: str, peers: Collection[int]) -> None:
        self.what, self.peers = what, peers
        self.is_done = False
        self.requests: list[MPI.Request] = []
        self.moved_at = math.inf
        self._engine, self._steps = engine, steps
        self._error: BaseException | None = None

    def wait(self) -> T:
        """The result. Raises CommunicationError if the ranks disagree, or if one does not come in time."""
        if self._engine and not self.is_done:
            self._engine.drive(lambda: self.is_done)
        if self._error:
            raise self._error
        return self._result

    def advance(self) -> bool:
        """Goes on if its requests are complete, and says whether they were."""
        try:
            try:
                while self.requests:
                    if not self.requests[-1].Test():
                        return False
                    self.requests.pop()
            except RuntimeError as error:  # MPI's
                self._steps.throw(error)
            if self.moved_at < math.inf:
                self.peers = ()  # they have all come
            self.requests, self.moved_at = next(self._steps), time.monotonic()
        except StopIteration as stop:
            self._result: T = stop.value
            self.is_done = True
        except BaseException as error:
            self.fail(error)
            if not isinstance(error, Exception):
                raise
        return True

    def fail(self, error: BaseException) -> None:
        self._error, self.is_done = error, True


class Engine:
    """Collectives run one at a time, in the order of their issue. Sends and receives run beside them.

    Args:
        finished: gives the ranks whose programs have ended, each with the time at which that became known.

    Attributes:
        failure: a timeout. MPI cannot take back a collective, so all communication fails after one.
        waited: the seconds that the program has spent waiting for operations.
    """

    def __init__(self, timeout: float, finished: Callable[[], dict[int, float]]) -> None:
        self.timeout, self._finished = timeout, finished
        self.failure: CommunicationError | None = None
        self.waited = 0.0
        self.polling = threading.Lock()  # whoever calls MPI holds it
        self._ordered: deque[Work[object]] = deque()
        self._unordered: deque[Work[object]] = deque()
        self._lost: list[Work[object]] = []  # MPI may still write to their arrays
        self._issued = threading.Event()
        self._turn = threading.Lock()  # whoever waits holds it, which keeps the communication thread out of its way
        self._spin = _SPIN if core_share() >= 1 else _CROWDED_SPIN
        threading.Thread(target=self._serve, name="tabane-communication", daemon=True).start()

    def issue(self, steps: Steps[T], what: str, peers: Collection[int], *, ordered: bool) -> Work[T]:
        work = Work(self, steps, what, peers)
        (self._ordered if ordered else self._unordered).append(work)  # type: ignore[arg-type]
        self._issued.set()
        return work

    def is_idle(self) -> bool:
        return not (self._ordered or self._unordered)

    def drive(self, is_done: Callable[[], bool]) -> None:
        start = time.perf_counter()
        with self._turn:
            self._poll_until(is_done, self._spin)
        self.waited += time.perf_counter() - start

    def probe(self, has_arrived: Callable[[], bool], what: str, peer: int) -> bool:
        """Looks for a message without waiting, and raises if it can never come."""
        with self.polling:
            if not self.failure and has_arrived():
                return True
            if failure := self.failure or self._ended(what, [peer]):
                raise failure
        return False

    def _serve(self) -> None:
        """It never spins, since the program is computing on the same cores."""
        while self._issued.wait():
            self._issued.clear()
            self._poll_until(self._is_idle_once_nobody_waits, 0)

    def _is_idle_once_nobody_waits(self) -> bool:
        with self._turn:
            return self.is_idle()

    def _poll_until(self, is_done: Callable[[], bool], spin: float) -> None:
        moved_at = time.monotonic()
        while not is_done():
            with self.polling:
                has_moved = self._poll()
            if has_moved:
                moved_at = time.monotonic()
            elif (stalled := time.monotonic() - moved_at) < spin:
                os.sched_yield()
            else:  # a fraction of the wait so far adds at most that fraction to it
                time.sleep(min(max(stalled / 16, _SHORTEST_NAP), _LONGEST_NAP))

    def _poll(self) -> bool:
        has_moved = False
        for work in [*self._unordered.copy(), *([self._ordered[0]] if self._ordered else ())]:
            if self.failure:
                self._lost.append(work)
                work.fail(self.failure)
            elif work.is_done or work.advance():
                has_moved = True
            elif (stalled := time.monotonic() - work.moved_at) > min(_GRACE, self.timeout):
                self.failure = self._reason_to_give_up(work, stalled)
            if work.is_done:
                (self._ordered if self._ordered and self._ordered[0] is work else self._unordered).remove(work)
        return has_moved

    def _ended(self, what: str, peers: Collection[int]) -> CommunicationError | None:
        for rank, since in self._finished().items():
            if rank in peers and time.monotonic() - since > _GRACE:
                return CommunicationError(
                    f"{what} needs rank {rank}, whose program has ended; every rank must make the same calls."
                )
        return None

    def _reason_to_give_up(self, work: Work[object], stalled: float) -> CommunicationError | None:
        if (ended := self._ended(work.what, work.peers)) or stalled < self.timeout:
            return ended
        peers = sorted(work.peers)
        absent = f" for rank {peers[0]}" if len(peers) == 1 else f" for one of the ranks {peers!s:.80}" * bool(peers)
        return CommunicationError(
            f"{work.what} timed out after waiting {self.timeout:g} s{absent}; every rank must make the same calls. "
            "If one is only slow, give init a longer timeout."
        )


def at_once(result: T) -> Work[T]:
    """The Work of an operation that needs no other rank."""

    def steps() -> Steps[T]:
        yield from ()
        return result

    work = Work(None, steps(), "", ())
    work.advance()
    return work
