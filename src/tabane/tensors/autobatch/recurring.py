"""Schedules that serve again. Each round of a decoder or an episode has the same few calls, wired the same way."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import numpy as np

from tabane.ir.types import Array
from tabane.runtime.cache import Cache
from tabane.tensors.autobatch.arrays import CallArrays
from tabane.tensors.autobatch.schedule import Schedule, weights_among_buffers
from tabane.tensors.graph import Call, Structure, structure_of, visible_outputs

_schedules: Cache[Structure, tuple[CallArrays, Schedule]] = Cache(256)


def scheduled(calls: Sequence[Call], taped: Array) -> tuple[CallArrays, Schedule]:
    """For calls of which none is taped: a backward pass writes to its Schedule."""
    values = list(visible_outputs(calls))
    structure = structure_of(calls, values)
    if found := _schedules.get(structure):
        arrays, schedule = copy.copy(found[0]), found[1]
        arrays.values = np.fromiter(values, object, len(values))
        if weights_among_buffers(arrays).tobytes() == schedule.weights.tobytes():
            return arrays, schedule
    remembered = CallArrays(calls)
    schedule, arrays = Schedule(remembered, taped, np.zeros(0, int)), copy.copy(remembered)
    del remembered.values
    if not schedule.anchors[: arrays.output_count].any():  # which of those are repeats depends on their numbers
        _schedules.put(structure, (remembered, schedule))
    return arrays, schedule
