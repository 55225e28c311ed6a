"""The order in which a forward pass uses a model's weights, read from the calls that it records."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from tabane.adaptive.sites import layer_of, sites_of
from tabane.ir import Program, per_program
from tabane.tensors.graph import Value
from tabane.tensors.interception import Record
from tabane.tensors.operations import Operation
from tabane.tensors.variables import Variable


@per_program
def _by_first_use(program: Program) -> list[int]:
    positions = {x: i for i, x in enumerate(program.inputs)}
    return list(dict.fromkeys(positions[x] for node in program.nodes for x in node.operands if x in positions))


class DepthOrder:
    """An interceptor.

    Attributes:
        work: by name, in the order of first use, the estimated time of the products with each weight.
    """

    def __init__(self, names: Mapping[Variable, str]) -> None:
        self._names = names
        self.work: dict[str, float] = {}

    def __call__(self, record: Record, operation: Operation, operands: Sequence[Value]) -> list[Value]:
        if operation.wanted:
            layers = [layer_of(x, self._names) for x in operands]
            for layer in filter(None, map(layers.__getitem__, _by_first_use(operation.program))):
                self.work.setdefault(layer, 0.0)
            for site in sites_of(operation.program, tuple(map(bool, layers)), operation.wanted):
                self.work[str(layers[site.source])] += operation.device.product_time(site.node, None)
        return record(operation, operands)


def stages_of(works: Sequence[Mapping[str, float]], most: int) -> list[list[str]]:
    """Cuts what the ranks have seen into stages of about equal work. Each but the first begins with a product."""
    work = Counter[str]()
    for each in works:
        work.update(each)
    stages, done, total = [list[str]()], 0.0, sum(work.values())
    for name, own in work.items():
        if own and done and len(stages) < most and done + own / 2 > total * len(stages) / most:
            stages.append([])
        stages[-1].append(name)
        done += own
    return stages
