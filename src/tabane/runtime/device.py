"""The protocol that a device implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from tabane.ir import Program
from tabane.runtime.buffers import Buffer


class Convention(NamedTuple):
    """How a Program's inputs arrive: buffers first, then Python numbers."""

    numbers: int  # how many of the inputs are numbers
    donated: frozenset[int]  # buffers that nothing else owns, which the device may overwrite


class Executable(Protocol):
    def __call__(
        self, buffers: Sequence[Buffer], numbers: Sequence[float], commit: Callable[[Sequence[Buffer]], None]
    ) -> None:
        """Puts the work on the device's one ordered queue and hands the output buffers to `commit`.

        It is all or nothing, even under Ctrl-C: either no input has changed, or `commit` has run to its end. So
        `commit` must bear being called twice.
        """


class Device(ABC):
    """Somewhere to run Programs. The engine calls it from one thread at a time."""

    name: str

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """Facts about the hardware, for people."""

    @abstractmethod
    def prepare(self, program: Program, convention: Convention) -> Executable:
        """Compiles a Program that has no markers."""

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return other is self or other == self.name

    def __hash__(self) -> int:
        return hash(self.name)
