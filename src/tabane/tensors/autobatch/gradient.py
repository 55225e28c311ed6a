"""The backward pass of a batch. It runs at once, since its structure will not recur for a plan to be made of it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence

from tabane.runtime.cache import Cache
from tabane.tensors import flush
from tabane.tensors.autobatch.batch import Batch, may_batch
from tabane.tensors.graph import Call, Structure, Value, live_outputs, structure_of

_unbatched: Cache[Structure, None] = Cache(256)


def _already_run(calls: Sequence[Call], roots: Sequence[Value]) -> tuple[Batch, list[int]] | None:
    """The batch that a read of the loss ran, if its taped calls are just these."""
    batch = flush.take_last_batch()
    if batch and len(roots) == 1 and list(itertools.compress(batch.calls, batch.taped.tolist())) == calls:
        outputs = list(map(operator.call, calls[-1].outputs))
        if roots[0] in outputs:
            return batch, [batch.first_output_of(calls[-1]) + outputs.index(roots[0])]
    return None


def _run_forward(calls: Sequence[Call], roots: Sequence[Value]) -> tuple[Batch, list[int]] | None:
    values = live_outputs(calls)
    output_count = len(values)
    structure = structure_of(calls, values)
    if structure in _unbatched:
        return None
    # Most often the root is the last output of all.
    last = range(output_count - 1, -1, -1)
    positions = [next((at for at in last if values[at] is root), -1) for root in roots]
    batch = None if -1 in positions else Batch.worth_making(calls, structure, values, positions)
    if batch is None:
        return _unbatched.put(structure, None)
    batch.forward(values, flush.evaluate)
    return batch, positions


def propagated_in_a_batch(calls: Sequence[Call], cotangents: dict[Value, Value]) -> bool:
    """Does what `tape.propagate` does, if the calls are worth batching."""
    if not may_batch(calls):
        return False
    roots = list(cotangents)
    try:
        found = _already_run(calls, roots) or _run_forward(calls, roots)
    except IndexError:  # without batching it is raised by the read that meets it, with its line
        return False
    if found is None:
        return False
    flush.evaluate(cotangents.values())
    batch, positions = found
    cotangents.update(batch.backward(list(zip(positions, map(cotangents.pop, roots)))))
    return True
