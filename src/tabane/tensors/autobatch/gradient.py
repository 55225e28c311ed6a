"""The backward pass of a batch. It is not recorded, since its structure will not recur for a plan to be made of it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tabane.runtime.cache import Cache
from tabane.runtime.queue import queue
from tabane.tensors import flush
from tabane.tensors.autobatch.batch import SMALL_GRAPH, Batch, may_batch
from tabane.tensors.graph import Call, Structure, Value, live_outputs, structure_of

_unbatched: Cache[Structure, None] = Cache(256)


def _already_run(calls: Sequence[Call], roots: Sequence[Value]) -> Batch | None:
    """The batch that a read of the loss ran, if its taped calls are just these."""
    batch = flush.take_last_batch()
    if not batch or len(roots) != 1 or list(itertools.compress(batch.calls, batch.taped.tolist())) != calls:
        return None
    return batch if batch.is_all_reached_from(roots[0]) else None


def _run_forward(calls: Sequence[Call], roots: Sequence[Value]) -> Batch | None:
    structure = structure_of(calls, live_outputs(calls)) if len(calls) <= SMALL_GRAPH else None
    if structure in _unbatched:
        return None
    if batch := Batch.worth_making(calls, roots):
        batch.forward(flush.evaluate)
    elif structure:
        _unbatched.put(structure, None)
    return batch


def propagated_in_a_batch(calls: Sequence[Call], cotangents: dict[Value, Value]) -> Batch | None:
    """Does what `tape.propagate` does, if the calls are worth batching."""
    roots = list(cotangents)
    if queue.is_interrupted():  # by a signal handler
        return None
    if not may_batch(calls) or [root for root in roots if root.owner or root.call not in calls]:
        return None
    try:
        batch = _already_run(calls, roots) or _run_forward(calls, roots)
    except IndexError:  # without batching it is raised by the read that meets it, with its line
        return None
    if batch is None:
        return None
    flush.evaluate(cotangents.values(), alone=True)
    cotangents.update(batch.backward({root: cotangents.pop(root) for root in roots}))
    return batch
