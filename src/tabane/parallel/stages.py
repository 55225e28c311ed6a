"""Cutting a recorded call into the stages of a pipeline, each with its forward and backward Programs.

The model's blocks are shared out evenly. An activation then belongs to the last stage of anything that it is made from.
What depends on the data alone, or on the weights alone, is computed by each stage that needs it.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from tabane import ir
from tabane.ir import Node, Program, per_program
from tabane.parallel.schedules import stage_ranks
from tabane.parallel.sharing import Sharing
from tabane.tensors.graph import Call
from tabane.tensors.variables import Variable
from tabane.transforms.grad import backward_of, dependence, with_residuals
from tabane.transforms.scan import giving_only

_BLOCK = re.compile(r"(?:^|.*?\.)\d+\.")  # a name up to its first index


def first_stages(sharing: Sharing) -> dict[Variable, int]:
    """The earliest stage that may use each parameter. Those outside the blocks go wherever they are used."""
    count = sharing.layout.pp * sharing.layout.virtual
    blocks = {p: found[0] for p, name in sharing.names.items() if (found := _BLOCK.match(name))}
    blocks = blocks or {p: name.partition(".")[0] for p, name in sharing.names.items()}
    numbers = {block: i for i, block in enumerate(dict.fromkeys(blocks.values()))}
    if len(numbers) < count:
        raise ValueError(
            f"{count} pipeline stages need as many blocks with weights, and the model has {len(numbers)}: "
            f"{', '.join(block.rstrip('.') for block in numbers)}."
        )
    return {p: numbers[blocks[p]] * count // len(numbers) if p in blocks else 0 for p in sharing.names}


class Stage(NamedTuple):
    """`forward` takes the call's `operands` at these places and then what arrives, and gives what leaves first."""

    forward: Program
    operands: tuple[int, ...]
    arriving: tuple[bool, ...]  # whether a gradient flows back through each
    leaving: tuple[bool, ...]
    wanted: int


@per_program
def _stages(program: Program, firsts: tuple[int | None, ...], count: int, tracked: int) -> list[Stage]:
    """`firsts` has the first stage of each input that is a weight."""
    least = {x: first for x, first in zip(program.inputs, firsts) if first is not None}
    from_data = {x for x in program.inputs if x not in least}
    for node in program.nodes:
        if stages := [least[x] for x in node.operands if x in least]:
            least[node] = max(stages)
        if not from_data.isdisjoint(node.operands):
            from_data.add(node)
    stage_of = {x: stage for x, stage in least.items() if x in from_data}
    last_use = {x: stage_of.get(x, 0) for x in stage_of}
    for node, stage in stage_of.items():
        last_use |= {x: max(last_use[x], stage) for x in node.operands if x in stage_of}
    last_use |= {x: count - 1 for x in program.outputs if x in stage_of}
    crossing = [[x for x in stage_of if stage_of[x] < cut <= last_use[x]] for cut in range(count)] + [program.outputs]

    def flows(nodes: Sequence[Node]) -> tuple[bool, ...]:
        return tuple(bool(mask & tracked) for mask in dependence(Program.between(program.inputs, nodes)))

    found = []
    for arriving, leaving in itertools.pairwise(crossing):
        needed = set(ir.ancestors(leaving, set(arriving)))
        places = tuple(i for i, x in enumerate(program.inputs) if x in needed)
        inflow, forward = flows(arriving), Program.between([*(program.inputs[i] for i in places), *arriving], leaving)
        wanted = sum(1 << i for i, has in enumerate((*(tracked >> at & 1 for at in places), *inflow)) if has)
        found.append(
            Stage(with_residuals(forward, wanted) if wanted else forward, places, inflow, flows(leaving), wanted)
        )
    return found


def _parameters(sharing: Sharing, call: Call) -> list[Variable | None]:
    of_stored: dict[object, Variable] = {home.stored: p for p, home in sharing.homes.items()}
    return [of_stored.get(x.owner and x.owner()) for x in call.operands]


def stages_of(sharing: Sharing, call: Call) -> list[Stage]:
    firsts, operation = first_stages(sharing), call.operation
    program = giving_only(operation.program, tuple(range(len(operation.kinds))))
    weights = tuple(None if p is None else firsts[p] for p in _parameters(sharing, call))
    return _stages(program, weights, sharing.layout.pp * sharing.layout.virtual, operation.wanted)


def owners_of(sharing: Sharing, call: Call) -> dict[Variable, tuple[int, ...]]:
    """For each parameter that the call uses, the ranks of the pipeline that need it."""
    layout, owners = sharing.layout, dict[Variable, set[int]]()
    if layout.pp == 1:
        return {}
    parameters = _parameters(sharing, call)
    for stage, ranks in zip(stages_of(sharing, call), stage_ranks(layout.schedule, layout.pp, layout.virtual)):
        for p in (parameters[at] for at in stage.operands):
            if p is not None:
                owners.setdefault(p, set()).update(ranks)
    return {p: tuple(sorted(ranks)) for p, ranks in owners.items()}


class Backward(NamedTuple):
    """From a stage's inputs, outputs and seeds, `to_inputs` gives the cotangents that go back, and then all that
    `to_weights` needs for those of the operands at `reached`."""

    to_inputs: Program
    to_weights: Program
    reached: tuple[int, ...]


@per_program
def _backward(forward: Program, operands: int, wanted: int, seeded: tuple[bool, ...]) -> Backward:
    program, reached = backward_of(forward, wanted, seeded + (False,) * (len(forward.outputs) - len(seeded)))
    found = dict(zip(reached, program.outputs))
    arriving = [(i, x) for i, x in enumerate(forward.inputs) if i >= operands and wanted >> i & 1]
    going_back = [found.get(i) or ir.full_like(x, 0) for i, x in arriving]
    weights = {i: x for i, x in found.items() if i < operands}
    # Views and constants are as cheap to make again as to keep.
    known = {x for x in ir.ancestors(going_back) if x.operands and x.primitive not in ir.VIEWS and not x.results}
    known.update(program.inputs)
    later = ir.ancestors(weights.values(), known)
    kept = list(
        dict.fromkeys(x for x in (*(x for node in later for x in node.operands), *weights.values()) if x in known)
    )
    to_inputs = Program.between(program.inputs, [*going_back, *kept])
    return Backward(to_inputs, Program.between(kept, list(weights.values())), tuple(weights))


def backward_of_stage(stage: Stage, seeded: tuple[bool, ...]) -> Backward:
    return _backward(stage.forward, len(stage.operands), stage.wanted, seeded)
