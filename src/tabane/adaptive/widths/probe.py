"""A probe: one step at full width, from which each layer's input, weight and result's cotangent are kept."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tabane.adaptive.sites import Extension, Site, layer_of, open_sites
from tabane.ir import Node, per_program
from tabane.ir.program import Program
from tabane.ir.rounding import at_precision
from tabane.ir.types import Type
from tabane.runtime.device import Device
from tabane.tensors import functions as ops
from tabane.tensors.core import Tensor
from tabane.tensors.graph import Value
from tabane.tensors.interception import Record
from tabane.tensors.operations import Operation
from tabane.tensors.recording import wrap
from tabane.tensors.variables import Leaf, Variable


def row_axis(site: Site) -> int:
    """Along which axis of the input, and of the result, the examples lie. It is counted from the end."""
    return -2 - len(site.node.params.get("windows", ())) if site.side else -1


@dataclass
class Sample:
    """The calls of one product. Each has its input, any further operands, and a Leaf that gets its cotangent."""

    layer: str
    site: Site
    weight: Tensor
    calls: list[tuple[list[Tensor], Leaf | None]] = field(default_factory=list)

    def joined(self) -> list[Tensor]:
        """The input, the weight, the cotangent if there is one, and further operands, as if of one call."""
        reached = [(given, sink.grad) for given, sink in self.calls if sink is not None and sink.grad is not None]
        inputs, *rest = zip(*(given for given, _ in reached or self.calls))
        cotangent = [ops.concat([g for _, g in reached], row_axis(self.site))] if reached else []
        return [ops.concat(inputs, row_axis(self.site)), self.weight, *cotangent, *(ops.concat(x, -1) for x in rest)]


@per_program
def _tapped(program: Program, original: Operation, sites: tuple[Site, ...], with_weights: bool) -> Operation:
    extension = Extension(original)

    def product(site: Site, operands: tuple[Node, ...]) -> Node:
        x, w, *rest = site.in_roles(operands)
        extension.result(*[w] * with_weights, x, *rest)
        assert site.node.primitive
        y = site.node.primitive(*operands, **at_precision(site.node.params, None))
        return y + extension.operand(y.type, tracked=True) if any(site.has_gradients) else y

    return extension.operation(sites, product)


class Probe:
    """An interceptor. It changes no value."""

    def __init__(self, names: Mapping[Variable, str]) -> None:
        self._names = names
        self._samples: dict[tuple[Any, ...], Sample] = {}
        self._zeros: dict[tuple[Type, Device], Tensor] = {}

    def __call__(self, record: Record, original: Operation, operands: Sequence[Value]) -> list[Value]:
        if not original.heavy:
            return record(original, operands)
        layers = [layer_of(x, self._names) for x in operands]
        if not (sites := open_sites(original, layers)):
            return record(original, operands)
        keys = [self._key(layers[site.source], site, i) for i, site in enumerate(sites)]
        with_weights = any(key not in self._samples for key in keys)
        sinks = [self._sink(site.node.type, original.device) if any(site.has_gradients) else None for site in sites]
        tapped = _tapped(original.program, original, sites, with_weights)
        outputs = record(tapped, [*operands, *(sink._value for sink in sinks if sink is not None)])
        taps = map(wrap, outputs[len(original.kinds) :])
        for key, site, sink in zip(keys, sites, sinks):
            if with_weights:
                self._samples.setdefault(key, Sample(key[0], site, next(taps)))
            self._samples[key].calls.append(([next(taps) for _ in site.node.operands[1:]], sink))
        return outputs[: len(original.kinds)]

    @staticmethod
    def _key(layer: str | None, site: Site, position: int) -> tuple[Any, ...]:
        x, w, *_ = site.in_roles(site.node.operands)
        features = tuple(size for axis, size in enumerate(x.shape, -x.ndim) if axis != row_axis(site))
        return layer, position, site.node.primitive, *site.node.params.items(), *site[1::2], w.type, features

    def _sink(self, type: Type, device: Device) -> Leaf:
        if (type, device) not in self._zeros:
            self._zeros[type, device] = ops.tensor(np.zeros(*type), type.dtype, device)
        return Leaf(self._zeros[type, device])

    def samples(self) -> Iterator[Sample]:
        """Each is let go as the next is taken."""
        while self._samples:
            yield self._samples.pop(next(iter(self._samples)))
