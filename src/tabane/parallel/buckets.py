"""Buckets: parameters whose gradients, or updated shards, travel as one message."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tabane import ir
from tabane.distributed import Group, Work
from tabane.ir import Node
from tabane.ir.types import Array, DType, Shape, Type, widened
from tabane.parallel.pieces import by_rank, from_ranks
from tabane.runtime.buffers import Buffer
from tabane.tensors.core import Tensor
from tabane.tensors.flush import evaluate
from tabane.tensors.graph import new_value
from tabane.tensors.recording import apply, apply_many, wrap
from tabane.tensors.variables import Variable

_BUCKET_BYTES = 1 << 20  # a larger parameter travels alone, and so is never copied into a bucket


class Route(NamedTuple):
    """Who else has a share in a parameter's gradient."""

    replicas: Group | None  # in its stage, unless the backward pass has summed over them
    scatters: bool  # whether each of those keeps only a shard of the sum
    stages: Group | None  # if several hold it


class Bucket(NamedTuple):
    route: Route
    parameters: tuple[Variable, ...]
    shapes: tuple[Shape, ...]  # of what this rank differentiates

    @property
    def rows(self) -> int:
        return self.route.replicas.size if self.route.replicas and self.route.scatters else 1

    @property
    def dtype(self) -> DType:
        """Of the gradients."""
        return widened(self.parameters[0].dtype)

    @property
    def nbytes(self) -> int:
        return sum(map(math.prod, self.shapes)) * self.dtype.itemsize

    def packed(self, arrays: Sequence[Tensor], rows: int, scale: float = 1.0, dtype: DType | None = None) -> Tensor:
        return apply(_packed, arrays, rows, scale, dtype or arrays[0].dtype)

    def unpacked(self, message: Tensor, is_whole: bool, dtype: DType | None = None) -> list[Tensor]:
        options = self.shapes, self.rows, is_whole, dtype or message.dtype
        return list(map(wrap, apply_many(_unpacked, (message,), *options)))


def _packed(*arguments: Any) -> Node:
    *arrays, rows, scale, dtype = arguments
    return ir.stop_gradient(ir.concat(*(by_rank((x * scale).astype(dtype), rows) for x in arrays), axis=1))


def _unpacked(message: Node, shapes: tuple[Shape, ...], ranks: int, is_whole: bool, dtype: DType) -> list[Node]:
    found, start = [], 0
    for shape in shapes:
        count = -(-math.prod(shape) // ranks)
        rows, start = ir.slice(message, axis=1, start=start, count=count, step=1), start + count
        found.append((from_ranks(rows, shape) if is_whole else rows.reshape(count)).astype(dtype))
    return found


def buckets_of(members: Sequence[tuple[Variable, Route, Shape]]) -> Iterator[Bucket]:
    """Each comes as soon as it is full, so ranks that hold only some of the members agree on the order of theirs."""
    filling: dict[Any, Bucket] = {}
    for parameter, route, shape in members:
        alone, key = Bucket(route, (parameter,), (shape,)), (route, parameter.dtype, parameter.device)
        if alone.nbytes < _BUCKET_BYTES and (others := filling.pop(key, None)):
            alone = Bucket(route, (*others.parameters, parameter), (*others.shapes, shape))
        if alone.nbytes >= _BUCKET_BYTES:
            yield alone
        else:
            filling[key] = alone
    yield from filling.values()


def memory_of(x: Tensor) -> Array:
    """A computed tensor's own memory, to be written only while nothing else can see the tensor."""
    array: Array = x._value.data.view(x._value.kind.type)
    return array


def blank(like: Tensor, shape: Shape) -> Tensor:
    return wrap(new_value(like._value.kind.but(shape=shape), Buffer(Type(shape, like.dtype).nbytes)))


def computed_apart(messages: list[Tensor]) -> list[Tensor]:
    """Computes the messages, and copies any that came out as the same memory as another."""
    evaluate([x._value for x in messages], alone=True)
    seen = set()
    for i, x in enumerate(messages):
        if id(x._value.data) in seen:
            messages[i] = blank(x, x.shape)
            memory_of(messages[i])[...] = memory_of(x)
        seen.add(id(x._value.data))
    return messages


class Transfer(NamedTuple):
    """Keeps the messages alive until the work on them is done."""

    bucket: Bucket
    result: Tensor
    works: list[Work[Any]]
    source: Tensor

    def wait(self) -> Tensor:
        for work in self.works:
            work.wait()
        return self.result
