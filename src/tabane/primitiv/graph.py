"""Graphs and their Nodes. The engine holds the real graph; this one keeps only what primitiv shows of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import tabane as tb
from tabane.primitiv import rules
from tabane.primitiv.arguments import Uncopyable, instance, wrong_type
from tabane.primitiv.device import Device
from tabane.primitiv.layout import from_stored
from tabane.primitiv.rules import Rule
from tabane.primitiv.shape import Shape
from tabane.primitiv.tensor import Tensor
from tabane.primitiv.value import Value, mixed_devices


class _Log:
    """A Graph's operators, until it is cleared. It holds no values, which would keep the engine from fusing them."""

    __slots__ = ("graph", "operators")

    def __init__(self, graph: Graph | None) -> None:
        self.graph = graph
        self.operators: list[tuple[str, tuple[int, ...], int | None, tuple[int, ...]]] = []

    def add(self, name: str, array: tb.Tensor, device: Device, operands: tuple[int, ...], fault: str | None) -> Node:
        node = object.__new__(Node)
        node._array, node._device, node._log, node._id, node._fault = array, device, self, len(self.operators), fault
        self.operators.append((name, array.shape, array.batch_size, operands))
        return node


_NO_LOG = _Log(None)


class Node(Value):
    """A lazy, differentiable value. It is valid until its Graph is cleared."""

    __slots__ = ("_fault", "_id", "_log")
    _fault: str | None  # the error that computing this raises
    _id: int
    _log: _Log

    def __init__(self, src: Node | None = None) -> None:
        self._log = _NO_LOG
        if src is not None and instance("Node", src, Node).valid():
            for name in (*Value.__slots__, *Node.__slots__):
                setattr(self, name, getattr(src, name))

    @classmethod
    def _apply(cls, name: str, rule: Rule, operands: Sequence[Any], *settings: Any) -> Node:
        first, fault, arrays, ids = operands[0], None, [], []
        for x in operands:
            if not isinstance(x, Node):
                raise wrong_type(name, "a Node", x)
            if x._log.graph is None or x._log is not first._log:
                x._check(name)
                raise RuntimeError(f"{name} needs Nodes of one Graph, got Nodes of two.")
            if x._fault or x._device is not first._device:
                fault = x._fault or mixed_devices(name)
            arrays.append(x._array)
            ids.append(x._id)
        try:
            array = rule(*arrays, *settings)
        except ValueError as error:
            raise rules.refusal(name, error, arrays) from None
        log: _Log = first._log
        return log.add(name, array, first._device, tuple(ids), fault)

    @classmethod
    def _source(cls, name: str, array: tb.Tensor, device: Device, graph: Graph | None = None) -> Node:
        graph = Graph.get_default() if graph is None else instance(name, graph, Graph)
        return graph._log.add(name, array, device, (), None)

    def valid(self) -> bool:
        return self._log.graph is not None

    def _check(self, caller: str) -> None:
        if self._log is _NO_LOG:
            raise RuntimeError(f"{caller} got an empty Node(); get one with values from functions.")
        if not self.valid():
            raise RuntimeError(f"{caller} got a Node of a Graph that has been cleared since; create the Node again.")

    def _readable(self, caller: str) -> tb.Tensor:
        self._check(caller)
        if self._fault:
            raise RuntimeError(self._fault)
        return self._array

    def graph(self) -> Graph:
        self._check("graph")
        assert self._log.graph is not None
        return self._log.graph

    def operator_id(self) -> int:
        self._check("operator_id")
        return self._id

    def value_id(self) -> int:
        """Which of its operator's results this is. Every operator has one."""
        self._check("value_id")
        return 0

    def backward(self) -> None:
        """Adds the gradient of the sum of all elements to the gradients of the Parameters. It may be repeated."""
        x = self._readable("backward")
        if x.requires_grad:
            with tb.enable_grad():
                total = rules.grand_total(x) if x.shape or x.batch_size else x
            total.backward(retain_graph=True)


class Graph(Uncopyable):
    _default: ClassVar[Graph | None] = None

    def __init__(self) -> None:
        self._log = _Log(self)

    @staticmethod
    def set_default(g: Graph) -> None:
        Graph._default = instance("Graph.set_default", g, Graph)

    @staticmethod
    def get_default() -> Graph:
        if Graph._default is None:
            raise RuntimeError("there is no default graph; call Graph.set_default(Graph()), or pass one.")
        return Graph._default

    def clear(self) -> None:
        """Forgets every operator, which makes their Nodes invalid."""
        self._log.graph = None
        self._log.operators.clear()
        self._log = _Log(self)

    def _own(self, caller: str, node: Node) -> Node:
        instance(caller, node, Node)._check(caller)
        if node._log is not self._log:
            raise RuntimeError(f"{caller} got a Node of another Graph; call it on node.graph().")
        return node

    def forward(self, node: Node) -> Tensor:
        """Computes `node`, and only what it needs."""
        x = self._own("forward", node)._readable("forward")
        tb.eval(x)
        return Tensor._source("forward", x.detach(), node._device)

    def backward(self, node: Node) -> None:
        self._own("backward", node).backward()

    def get_shape(self, node: Node) -> Shape:
        return self._own("get_shape", node).shape()

    def get_device(self, node: Node) -> Device:
        return self._own("get_device", node).device()

    def num_operators(self) -> int:
        return len(self._log.operators)

    def dump(self, fmt: str) -> str:
        """The operators in Graphviz's language, with shapes on the edges."""
        if instance("dump", fmt, str) != "dot":
            raise RuntimeError(f"dump knows only the format 'dot', got {fmt!r}.")
        operators, lines = self._log.operators, []
        for i, (name, _, _, operands) in enumerate(operators):
            lines.append(f'  n{i} [label="{name}"];')
            lines += [f'  n{j} -> n{i} [label="{from_stored(operators[j][1:3])}"];' for j in operands]
        return "\n".join(["digraph ComputationGraph {", *lines, "}", ""])
