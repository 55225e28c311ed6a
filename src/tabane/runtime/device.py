"""The protocol that a device implements."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from tabane.ir import Node, Program
from tabane.ir.types import DType
from tabane.runtime.buffers import Buffer

BLOCK_BYTES = 3 * 8  # a row of the table that `move_blocks` takes


class Convention(NamedTuple):
    """How a Program's inputs arrive: buffers first, then Python numbers."""

    numbers: int  # how many of the inputs are numbers
    donated: frozenset[int]  # buffers that nothing else owns, which the device may overwrite
    placed: bool = False  # each output has a buffer of its own, which the caller provides


class Executable(Protocol):
    def __call__(
        self, buffers: Sequence[Buffer], numbers: Sequence[float], commit: Callable[[Sequence[Buffer]], None]
    ) -> None:
        """Puts the work on the device's one ordered queue and hands the output buffers to `commit`.

        It is all or nothing, even under Ctrl-C: either no input has changed, or `commit` has run to its end. So
        `commit` must bear being called twice. One that overwrites inputs sets `queue.settle` while it runs.
        """


# Takes the addresses of the inputs and then of the outputs, and the values of the Program's Lengths.
PlacedExecutable = Callable[[Sequence[int], Sequence[int]], None]


class Device(ABC):
    """Somewhere to run Programs. The engine calls it from one thread at a time."""

    name: str

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """Facts about the hardware, for people."""

    @abstractmethod
    def prepare(self, program: Program, convention: Convention) -> Executable:
        """Compiles a Program that has no markers."""

    @abstractmethod
    def prepare_placed(self, program: Program) -> PlacedExecutable:
        """Compiles a Program whose shapes may hold Lengths, to run on memory that the caller has laid out."""

    @abstractmethod
    def move_blocks(self, table: int, count: int, adding: DType | None) -> None:
        """Copies blocks of memory, or adds them in order. `table` holds (source, destination, bytes) for each."""

    def product_time(self, node: Node, width: DType | None) -> float:
        """An estimate, in any one unit, for a float32 product with operands of that width. Infinite if it has none."""
        return 1.0 if width is None else math.inf

    def put_off(self, work: Callable[[], None], buffers: set[Buffer], uses: object) -> None:
        """Calls `work`. Its placed runs and moves may be left on the queue, which then holds `buffers` and `uses`.

        Of the memory that they touch, others can reach only `buffers`.
        """
        work()

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return other is self or other == self.name

    def __hash__(self) -> int:
        return hash(self.name)
