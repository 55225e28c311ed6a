"""Letters between ranks that do not keep step with each other."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from tabane.distributed.engine import Work
from tabane.distributed.group import Group
from tabane.ir.types import Array
from tabane.tensors.core import Tensor
from tabane.tensors.functions.creation import tensor
from tabane.tensors.serialization import _decode, _encode


class Mailbox:
    """A letter is anything that `tb.save` can write. Those from one rank arrive in order.

    Nothing waits for a letter that has not been sent, so no silence, however long, runs into the time limit.
    Making a mailbox and closing it are collective.
    """

    def __init__(self, ranks: Group, name: str) -> None:
        ranks.barrier(name=name)
        self._group = ranks.subgroup(range(ranks.size), name)
        self._sent, self._read = np.zeros((2, ranks.size), np.int64)
        self._sending: list[Work[Array]] = []

    def post(self, to: int, letter: Any) -> None:
        found: dict[str, Tensor | Array] = {}
        tree = _encode(letter, (), found)
        arrays = {name: np.asarray(x, order="C") for name, x in found.items()}
        types = {name: (x.shape, x.dtype.name) for name, x in arrays.items()}
        text = np.frombuffer(json.dumps([tree, types]).encode(), np.uint8)
        self._sending = [work for work in self._sending if not work.is_done]
        messages: list[Array] = [np.array(len(text), np.int64), text, *arrays.values()]
        self._sending += [self._group.send(x, to) for x in messages]
        self._sent[to] += 1

    def flush(self) -> None:
        """Returns once the arrays of the letters posted may change, which for a long letter is when it is read."""
        while self._sending:
            self._sending.pop().wait()

    def collect(self, source: int) -> Any:
        """The next letter from a rank, with a Tensor for each array, or None if there is none yet."""
        return self._next(source) if self._group.has_message(source) else None

    def close(self) -> None:
        """Drops the letters that were not read."""
        for source, count in enumerate(self._group.all_gather(self._sent).wait()[:, self._group.rank]):
            while self._read[source] < count:
                self._next(source)
        self.flush()
        self._group.close()

    def _next(self, source: int) -> Any:
        def received(shape: list[int], dtype: str) -> Array:
            return self._group.receive(tuple(shape), dtype, source).wait()

        tree, types = json.loads(received([received([], "int64").item()], "uint8").tobytes())
        self._read[source] += 1
        return _decode(tree, {name: tensor(received(shape, dtype), dtype) for name, (shape, dtype) in types.items()})
