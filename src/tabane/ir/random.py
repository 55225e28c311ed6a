"""Counter-based random bits: a pure function of a key and each element's index."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tabane.ir.elementwise import elementwise
from tabane.ir.movement import all_batched, broadcast
from tabane.ir.node import Node, Primitive
from tabane.ir.sources import iota
from tabane.ir.types import Array, Shape, Type, int64, uint32

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def _threefry(key: Any, counter: Any) -> Any:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011), on int64 arrays or Nodes. The low word comes first."""
    keys = [key.astype(uint32), (key >> 32).astype(uint32)]
    keys.append(keys[0] ^ keys[1] ^ _PARITY)
    low, high = counter.astype(uint32) + keys[0], (counter >> 32).astype(uint32) + keys[1]
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            low = low + high
            high = ((high << rotation) | (high >> (32 - rotation))) ^ low
        low, high = low + keys[group % 3], high + (keys[(group + 1) % 3] + group)
    return low.astype(int64) | (high.astype(int64) << 32)


threefry = elementwise("threefry", _threefry, accepts=frozenset({int64}), formula=_threefry)


def _spread(key: Shape, shape: Shape) -> Shape:
    return (*key, *(1,) * len(shape))


def _reference(key: Array, *like: Array, shape: Shape, piece: int = 0) -> Any:
    counters = np.arange(math.prod(shape), dtype=int64).reshape(shape) + piece * math.prod(shape)
    return _threefry(*np.broadcast_arrays(key.reshape(_spread(key.shape, shape)), counters))


def _expansion(key: Node, *like: Node, shape: Shape, piece: int = 0) -> Node:
    size = math.prod(shape)
    counters = (iota(size=size, start=piece * size) if piece else iota(size=size)).reshape(*shape)
    return threefry(key.reshape(*_spread(key.shape, shape)), broadcast(counters, shape=key.shape + shape))


def _batch(size: int, batched: Sequence[bool], key: Node, *like: Node, shape: Shape, **piece: int) -> Node:
    if batched[0]:  # separate draws that run together: each keeps the bits that it would have had alone
        return random_bits(*all_batched(size, batched, (key, *like)), shape=shape, **piece)
    assert not key.ndim, "a batch of separate draws is formed last"
    return random_bits(key, *like, shape=(size, *shape), **piece)


# 64 random bits per element of `shape` for each key. The `like` operands are never read: they make one draw
# cover every example when they are batched. With `piece`, they are the bits of that one among equal pieces of a
# larger draw.
random_bits: Primitive = Primitive(
    "random_bits",
    infer=lambda key, *like, shape, piece=0: Type(key.shape + shape, int64),
    reference=_reference,
    batch=_batch,
    expansion=_expansion,
    marker=True,
)
