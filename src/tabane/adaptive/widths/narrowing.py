"""Recording a step's products in the widths that were chosen for them."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tabane import ir
from tabane.adaptive.sites import Extension, Site, Widths, layer_of, open_sites
from tabane.adaptive.widths import float8
from tabane.compiler.quantised import TAKES_MADE_WEIGHTS, quantised
from tabane.ir import Node, Program
from tabane.ir.rounding import at_precision, with_quantised
from tabane.ir.types import Array, int8
from tabane.runtime.cache import Cache
from tabane.tensors import functions as ops
from tabane.tensors.core import Tensor, eval
from tabane.tensors.graph import Value
from tabane.tensors.interception import Record
from tabane.tensors.kinds import kind_of
from tabane.tensors.operations import Operation, operation
from tabane.tensors.recording import wrap
from tabane.tensors.variables import Leaf, Variable

_CACHED = 4096


class _Quantising(NamedTuple):
    """The call that makes a weight's words and scales, and the positions of its operands among the product's call's."""

    operation: Operation
    positions: tuple[int, ...]


class _Narrowed(NamedTuple):
    operation: Operation
    extras: list[tuple[Site, _Quantising | None]]  # the sites that take further operands; without a call, for FP8


def _quantising(site: Site, original: Operation) -> _Quantising | None:
    primitive, weight = site.node.primitive, site.node.operands[1]
    needed = ir.ancestors([weight])
    if not site.side or primitive not in TAKES_MADE_WEIGHTS:
        return None
    if any(x.primitive and (x.primitive.heavy or x.primitive.collective) for x in needed):
        return None
    sources = {at: x for at, x in enumerate(original.program.inputs) if x in needed}
    made = quantised(weight, primitive, len(site.node.params.get("windows", ())), 1)
    kinds = tuple(kind_of(*x.type, original.device, None) for x in made)
    program, operands = Program.between(list(sources.values()), made), tuple(original.operands[at] for at in sources)
    return _Quantising(operation(program, operands, kinds, False, False), tuple(sources))


def _narrowed(original: Operation, chosen: Sequence[Widths | None]) -> _Narrowed | None:
    sites = open_sites(original, chosen)
    extension, extras = Extension(original), list[tuple[Site, _Quantising | None]]()

    def product(site: Site, operands: tuple[Node, ...]) -> Node:
        node, widths = site.node, chosen[site.source]
        assert node.primitive and widths
        if any(width is not None and width == float8.FLOAT8 for width in widths):
            extras.append((site, None))
            return float8.with_delayed_scaling(site, widths, operands, extension)
        if widths.forward == int8 and (quantising := _quantising(site, original)):
            extras.append((site, quantising))
            made = (extension.operand(kind.type) for kind in quantising.operation.kinds)
            operands = operands[0], with_quantised(operands[1], *made)
        if widths == Widths():
            return node.primitive(*operands, **at_precision(node.params, None))
        gradients = widths[1:] if site.side else widths[:0:-1]
        return node.primitive(*operands, **at_precision(node.params, widths.forward), gradients=gradients)

    return _Narrowed(extension.operation(sites, product), extras) if sites else None


class Narrower:
    """An interceptor.

    Attributes:
        histories: for each layer with a product in FP8, the peaks of the last steps.
    """

    def __init__(self, names: Mapping[Variable, str], widths: Mapping[str, Widths]) -> None:
        self._names, self._widths = names, widths
        self.histories: dict[str, Array] = {}
        self._operations: Cache[tuple[Any, ...], _Narrowed | None] = Cache(_CACHED)
        self._quantised: Cache[tuple[str, Operation], tuple[list[Callable[[], Any]], list[Value]]] = Cache(_CACHED)
        self._peaks: defaultdict[str, list[tuple[Tensor, Leaf | None]]] = defaultdict(list)

    def __call__(self, record: Record, original: Operation, operands: Sequence[Value]) -> list[Value]:
        if not original.heavy:
            return record(original, operands)
        layers = [layer_of(x, self._names) for x in operands]
        chosen = [self._widths.get(layer) if layer else None for layer in layers]
        if (key := (original, *chosen)) not in self._operations:
            self._operations.put(key, _narrowed(original, chosen))
        if not (narrowed := self._operations[key]):
            return record(original, operands)
        operands, scaled = list(operands), []
        for site, quantising in narrowed.extras:
            layer = layers[site.source]
            assert layer
            if quantising:
                operands += self._quantised_weight(record, layer, quantising, operands)
            else:
                sink = Leaf(ops.tensor([0.0], np.float32, original.device)) if any(site.has_gradients) else None
                peaks = ops.tensor(self.histories[layer].max(axis=0), np.float32, original.device)
                operands += (x._value for x in (peaks, sink) if x is not None)
                scaled.append((layer, sink))
        outputs = record(narrowed.operation, operands)
        for (layer, sink), value in zip(scaled, outputs[len(original.kinds) :]):
            self._peaks[layer].append((wrap(value), sink))
        return outputs[: len(original.kinds)]

    def _quantised_weight(self, record: Record, layer: str, call: _Quantising, operands: list[Value]) -> list[Value]:
        """It is made once for each value of the weight, however many calls, micro-batches or steps use that."""
        sources = [operands[at] for at in call.positions]
        known, made = self._quantised.get((layer, call.operation), ((), []))
        if not made or any(reference() is not source for reference, source in zip(known, sources)):
            made = record(call.operation, sources)
            for value in made:
                value.owner = sources[0].owner  # so that automatic batching shares it among the examples
            self._quantised.put((layer, call.operation), (list(map(weakref.ref, sources)), made))
        return made

    def begin_step(self) -> None:
        self._peaks = defaultdict(list)

    def end_step(self) -> None:
        found, self._peaks = self._peaks, defaultdict(list)
        eval([peaks for calls in found.values() for peaks, _ in calls])
        for layer, calls in found.items():
            of_results = [sink.grad.item() for _, sink in calls if sink is not None and sink.grad is not None]
            of_operands = np.max([peaks.numpy() for peaks, _ in calls], axis=0)
            self.histories[layer] = float8.pushed(self.histories[layer], [*of_operands, max(of_results, default=0)])
