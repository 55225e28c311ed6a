"""Averaging gradients over the ranks while the backward pass goes on, and gathering ZeRO's shards after an update."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence

from tabane.ir.types import DType, float32
from tabane.parallel.buckets import Bucket, Transfer, blank, computed_apart, memory_of
from tabane.tensors import functions as ops
from tabane.tensors.core import Tensor
from tabane.tensors.tape import SHARED_PIECE_BYTES
from tabane.tensors.variables import Variable


def _waves(buckets: Sequence[Bucket]) -> Iterator[list[Bucket]]:
    wave: list[Bucket] = []
    for bucket in buckets:
        wave.append(bucket)
        if sum(each.nbytes for each in wave) >= SHARED_PIECE_BYTES:
            yield wave
            wave = []
    if wave:
        yield wave


def _start_sum(bucket: Bucket, message: Tensor) -> Transfer:
    (replicas, scatters, stages), result, works = bucket.route, message, []
    name = f"the gradients of {len(bucket.parameters)} parameter(s), first {bucket.shapes[0]}"
    if replicas and scatters:
        result = blank(message, (1, message.shape[1]))
        works.append(replicas.reduce_scatter(memory_of(message), memory_of(result)[0], name=name))
    elif replicas:
        works.append(replicas.all_reduce(memory_of(message), name=name))
    if stages:
        works.append(stages.all_reduce(memory_of(result), name=name))
    return Transfer(bucket, result, works, message)


def summed(
    buckets: Sequence[Bucket], gradients: dict[Variable, Tensor], scale: float, travelling_dtype: DType | None
) -> Iterator[tuple[Variable, Tensor]]:
    """Each parameter's scaled sum over the ranks, where a missing gradient is zeros. It empties `gradients`.

    A wave of buckets travels while the next is computed, so at most two waves of whole gradients exist at a time.
    """

    def message(bucket: Bucket) -> Tensor:
        each = [
            gradients.pop(p) if p in gradients else ops.zeros(shape, bucket.dtype, p.device)
            for p, shape in zip(bucket.parameters, bucket.shapes)
        ]
        is_narrowed = bucket.dtype == float32 and (bucket.route.replicas or bucket.route.stages)
        return bucket.packed(each, bucket.rows, scale, travelling_dtype if is_narrowed else None)

    waves = deque((wave, list(map(message, wave))) for wave in _waves(buckets))
    travelling: list[Transfer] = []
    while waves or travelling:
        arriving, travelling = travelling, []
        if waves:
            wave, messages = waves.popleft()
            travelling = list(map(_start_sum, wave, computed_apart(messages)))
            del messages
        while arriving:
            bucket, total = arriving[0].bucket, arriving.pop(0).wait()
            yield from zip(bucket.parameters, bucket.unpacked(total, not bucket.route.scatters, bucket.dtype))


def gathered(buckets: Sequence[Bucket], shards: dict[Variable, Variable]) -> Iterator[tuple[Variable, Tensor]]:
    """Each parameter's whole, from every rank's shard."""
    messages = computed_apart([bucket.packed([shards[p] for p in bucket.parameters], 1) for bucket in buckets])

    def start(bucket: Bucket, message: Tensor) -> Transfer:
        assert bucket.route.replicas
        whole = blank(message, (bucket.rows, message.shape[1]))
        work = bucket.route.replicas.all_gather(memory_of(message)[0], memory_of(whole), name="the updated weights")
        return Transfer(bucket, whole, [work], message)

    for wave in _waves(buckets):  # one at a time, so that the old weights go as the new ones come
        transfers = [start(bucket, messages.pop(0)) for bucket in wave]
        for transfer in transfers:
            yield from zip(transfer.bucket.parameters, transfer.bucket.unpacked(transfer.wait(), is_whole=True))
