"""Calling a function of a split model: it is traced as if on one rank, partitioned, and run at once."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from tabane.distributed.context_parallel import context_parallel
from tabane.distributed.expert_parallel import expert_parallel
from tabane.distributed.group import Group
from tabane.distributed.operators import gather_weight, replicated
from tabane.distributed.partition import Partition, Strategy, partitioned
from tabane.distributed.placement import Split, Splits, weight
from tabane.distributed.tensor_parallel import tensor_parallel
from tabane.ir import Node, Program, ancestors
from tabane.ir.errors import TraceError
from tabane.ir.types import FLOATS, Shape
from tabane.parallel.pieces import from_ranks
from tabane.parallel.sharing import Home, Sharing
from tabane.parallel.stages import owners_of
from tabane.tensors import random_stream
from tabane.tensors.compile import compiled
from tabane.tensors.core import Tensor
from tabane.tensors.graph import Call
from tabane.tensors.modes import changed, current_modes
from tabane.tensors.recording import apply
from tabane.tensors.tracing import current_trace
from tabane.tensors.trees import leaves

inside: ContextVar[Sharing | None] = ContextVar("inside", default=None)
_ROUNDING = 1e-4
_NEEDS = {
    "cp": "attention over a multiple of 2 × cp positions, or a convolution over a multiple of cp rows",
    "dp": "a mixture of experts with a multiple of ep experts",
    "tp": "linear or convolutional layers with a multiple of tp outputs and heads",
}


def _whole(stored: Node, number: int, splits: Splits, shape: Shape, shards: Group | None, name: str) -> Node:
    own = from_ranks(gather_weight(stored, group=shards, of=name), shape) if shards else stored
    return weight(own, number=number, splits=splits)


def whole_of(home: Home, number: int, name: str) -> Tensor:
    shards = home.replicas if home.piece.flat and not home.route.scatters else None
    return apply(_whole, (home.stored,), number, home.splits, home.piece.split_shape, shards, name)


def _with_replicated_inputs(program: Program, original: Program, group: Group) -> Program:
    """The weights' gradients are summed over the ranks later, and those of the other inputs here."""
    weights = set(ancestors(x for x in original.nodes if x.primitive is weight))
    inputs = (
        x if was in weights or x.dtype not in FLOATS else replicated(x, group=group)
        for x, was in zip(program.inputs, original.inputs)
    )
    return Program.between(program.inputs, program(*inputs))


def _check_same_batch(sharing: Sharing, arguments: Any) -> None:
    """By one projection of the values, which forgives the rounding of another machine."""
    if sharing.partners.size == 1:
        return
    arrays = [
        x.numpy() if isinstance(x, Tensor) else x for x in leaves(arguments) if isinstance(x, Tensor | np.ndarray)
    ]
    values = np.nan_to_num(np.concatenate([[1.0], *(x.astype(float).ravel() for x in arrays)]), posinf=1, neginf=-1)
    marks = sharing.partners.gather_objects(float(values @ np.cos(np.arange(values.size)) / np.linalg.norm(values)))
    if max(marks) - min(marks) > _ROUNDING:
        raise ValueError(
            f"with {sharing.layout}, the ranks that differ only in pp, cp or tp must pass the same batch; "
            "choose it by tb.parallel.sharing_of(model).mesh.coordinates['dp'], and not by the rank."
        )


def call_behind(result: Any) -> Call:
    """The one call that a traced function recorded."""
    calls = [x._value.call for x in leaves(result) if isinstance(x, Tensor)]
    if not calls or calls[0] is None:
        raise TypeError(f"a function of a split model must return tensors, got {result!r:.80}.")
    return calls[0]


class Traced:
    """Records this rank's share of a function as one lazy call."""

    def __init__(self, sharing: Sharing, function: Callable[..., Any]) -> None:
        self._sharing = sharing
        self._partitions: dict[str, Partition] = {}

        def with_whole_weights(is_placed: bool, *args: Any, **kwargs: Any) -> Any:
            trace, token = current_trace(), inside.set(sharing)
            assert trace
            try:
                for number, (p, home) in enumerate(sharing.homes.items()):
                    trace.before[p] = p._value
                    trace.now[p] = whole_of(home, number, sharing.names[p])._value
                result = function(*args, **kwargs)
            except TraceError as error:
                error.add_note(f"The layout {sharing.layout} traces this call, as tb.compile would.")
                raise
            finally:
                inside.reset(token)
            if changes := [name for p, name in sharing.names.items() if p in trace.assigned]:
                raise TraceError(f"a call of a split model cannot assign its weight {changes[0]}; do that outside it.")
            if trace.assigned and sharing.layout.pp > 1:
                raise ValueError(
                    "a pipeline cannot update buffers, such as batch norm's statistics; use GroupNorm or pp=1."
                )
            if not is_placed:  # a trial changes nothing
                trace.assigned.clear()
            return result

        functools.update_wrapper(with_whole_weights, getattr(function, "__func__", function), updated=())
        self._compiled = compiled(with_whole_weights, transform=self._partitioned)

    def _partitioned(self, original: Program) -> Program:
        layout, mesh = self._sharing.layout, self._sharing.mesh
        strategies: dict[str, Strategy] = {"cp": context_parallel} if layout.cp > 1 else {}
        strategies |= {"tp": functools.partial(tensor_parallel, sequence=layout.sp)} if layout.tp > 1 else {}
        strategies |= {"dp": expert_parallel()} if layout.ep > 1 else {}
        program, found = partitioned(original, {mesh.group(axis): each for axis, each in strategies.items()})
        self._partitions = {} if self._sharing.is_placed else dict(zip(strategies, found.values()))
        if layout.cp * layout.tp == 1:
            return program
        return _with_replicated_inputs(program, original, mesh.group("cp", "tp"))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        sharing = self._sharing
        if tracing := current_modes().tracing:
            raise TraceError(f"a split model cannot be called inside {tracing}; use tb.parallel.across in its place.")
        with changed(autobatch=False, eager=False, anomaly=False):
            if not sharing.is_placed:
                _check_same_batch(sharing, (args, kwargs))
                self._place(args, kwargs)
            for p, home in sharing.homes.items():
                home.stored.requires_grad_(p.requires_grad)
            return self._compiled(True, *args, **kwargs)

    def _place(self, args: Any, kwargs: Any) -> None:
        """A trial call, which never runs, shows which part of each weight this rank needs."""
        sharing, state = self._sharing, random_stream.get_state()
        try:
            owners = owners_of(sharing, call_behind(self._compiled(False, *args, **kwargs)))
        finally:
            random_stream.set_state(state)
        parameters, splits = list(sharing.homes), {p: dict[str, Split]() for p in sharing.homes}
        for axis, partition in self._partitions.items():
            if partition.is_idle:
                raise ValueError(f"the layout {sharing.layout} finds nothing to split: it needs {_NEEDS[axis]}.")
            for number, split in partition.weights.items() if axis != "cp" else ():
                own = splits[parameters[number]]
                if all(split.axis != other.axis for other in own.values()):  # cuts of one axis would not commute
                    own[axis] = split
        self._partitions = {}
        sharing.place(splits, owners)
