"""Finding the products with a layer's weight in a call, and making a call that treats them otherwise."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tabane import ir
from tabane.ir import Node, Program, per_program
from tabane.ir.types import DType, Type, float32
from tabane.parallel.sharing import Sharing
from tabane.tensors.graph import Value
from tabane.tensors.kinds import Kind, kind_of
from tabane.tensors.operations import Operation, operation
from tabane.tensors.variables import Variable
from tabane.transforms.grad import reach_of
from tabane.transforms.precision import PRODUCTS

Width = DType | None  # None is float32
_DEEPEST = 4  # calls between a weight and its product, as in `x @ w[:n].T`


class Widths(NamedTuple):
    """Of a layer's three products."""

    forward: Width = None
    input_gradient: Width = None
    weight_gradient: Width = None


class Site(NamedTuple):
    """A product of something that is made from weights alone, and something that is not."""

    node: Node
    side: int  # which operand has the weight
    source: int  # the input of the Program that is the layer's weight
    has_gradients: tuple[bool, bool]  # for the other operand, and for the weight

    def in_roles(self, operands: Sequence[Node]) -> tuple[Node, ...]:
        """The input and then the weight, from the operands in their order, or back."""
        return (operands[1 - self.side], operands[self.side], *operands[2:])


def layer_of(value: Value, names: Mapping[Variable, str], depth: int = 0) -> str | None:
    """The name of the weight that the value is, or is cheaply made from."""
    if value.owner is not None:
        owner = value.owner()
        sharing = getattr(owner, "sharing", None)
        return names.get(sharing.parameter_of.get(owner, owner) if isinstance(sharing, Sharing) else owner)
    call = value.call
    if call is None or call.operation.heavy or depth == _DEEPEST:
        return None
    found = None
    for operand in call.operands:
        if operand.kind.device:
            if not (layer := layer_of(operand, names, depth + 1)):
                return None
            found = found or layer
    return found


@per_program
def sites_of(program: Program, are_weights: tuple[bool, ...], wanted: int) -> tuple[Site, ...]:
    """Those inside a loop are not among them. `wanted` is the mask of the inputs that gradients flow to."""
    sources: dict[Node, int | None] = {x: i for i, x in enumerate(program.inputs) if are_weights[i]}  # None: constants
    reach, found = reach_of(program), []
    for node in program.nodes:
        assert node.primitive
        given = [sources.get(x) for x in node.operands]
        if node.primitive in PRODUCTS:
            sides = [side for side in (0, 1) if given[side] is not None]
            allowed = ([0], [1]) if len(given) == 2 else ([1],)
            if sides in allowed and node.size and all(x.size for x in node.operands):
                side, source = sides[0], given[sides[0]]
                assert source is not None
                flows = [bool(reach[x] & wanted) for x in node.operands]
                found.append(Site(node, side, source, (flows[1 - side], flows[side])))
        elif all(x in sources for x in node.operands):
            sources[node] = next((source for source in given if source is not None), None)
    return tuple(found)


def open_sites(call: Operation, layers: Sequence[object]) -> tuple[Site, ...]:
    """Those whose width may be chosen, which `tb.autocast(enabled=False)` forbids."""
    sites = sites_of(call.program, tuple(layer is not None for layer in layers), call.wanted)
    return tuple(site for site in sites if "precision" in site.node.params and site.node.dtype == float32)


class Extension:
    """Makes an Operation from another, with further operands and results after the original ones."""

    def __init__(self, original: Operation) -> None:
        self._original = original
        self._inputs: dict[Node, Kind] = {}
        self._outputs: list[Node] = []

    def operand(self, type: Type, tracked: bool = False) -> Node:
        self._inputs[node := ir.placeholder(type)] = kind_of(*type, self._original.device, None, tracked)
        return node

    def result(self, *nodes: Node) -> None:
        self._outputs += map(ir.stop_gradient, nodes)

    def operation(self, sites: Sequence[Site], rule: Callable[[Site, tuple[Node, ...]], Node]) -> Operation:
        """With each site's product replaced by `rule(site, its operands)`."""
        old, by_node = self._original, {site.node: site for site in sites}
        values = {x: x for x in old.program.inputs}
        for node in old.program.nodes:
            operands = tuple([values[x] for x in node.operands])
            values[node] = rule(by_node[node], operands) if node in by_node else node.rebuilt(operands)
        visible = [values[x] for x in old.program.outputs[: len(old.kinds)]]
        program = Program.between([*old.program.inputs, *self._inputs], [*visible, *self._outputs])
        kinds = (*old.kinds, *(kind_of(*x.type, old.device, None) for x in self._outputs))
        return operation(program, (*old.operands, *self._inputs.values()), kinds, bool(old.wanted), old.batches)


def operand_gradient(product: Node, operand: int, cotangent: Node) -> Node:
    """The product that gives an operand's cotangent, perhaps transposed."""
    assert product.primitive and product.primitive.gradient
    found = product.primitive.gradient(cotangent, product, *product.operands, **product.params)[operand]
    assert found
    return found
