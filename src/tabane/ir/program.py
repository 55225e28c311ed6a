"""Programs: pure, immutable, interned functions over the primitives."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from operator import attrgetter
from typing import Any, Concatenate, ParamSpec, TypeVar

from tabane.ir.node import Node, placeholder, result
from tabane.ir.types import Type

_interned: weakref.WeakValueDictionary[tuple[Any, ...], Program] = weakref.WeakValueDictionary()
_interning = threading.RLock()
_DERIVED_LIMIT = 64
_MISSING: Any = object()


def _renew_lock() -> None:
    """A forked child has none of the threads that may have held it."""
    global _interning
    _interning = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def ancestors(outputs: Iterable[Node], boundary: Container[Node] = ()) -> list[Node]:
    """The nodes that `outputs` need, in topological order, without those at or beyond `boundary`."""
    found = {node for node in outputs if node not in boundary}
    queue = list(found)
    for node in queue:
        for operand in node.operands:
            if operand not in found and operand not in boundary:
                found.add(operand)
                queue.append(operand)
    queue.sort(key=attrgetter("serial"))
    return queue


class Program:
    """A function in SSA form. Equal Programs are the same object, so caches key on identity."""

    __slots__ = ("__weakref__", "derived", "inputs", "nodes", "outputs")

    def __init__(self, inputs: tuple[Node, ...], nodes: tuple[Node, ...], outputs: tuple[Node, ...]) -> None:
        self.inputs = inputs
        self.nodes = nodes
        self.outputs = outputs
        self.derived: dict[tuple[Any, ...], Any] = {}

    @staticmethod
    def between(inputs: Sequence[Node], outputs: Sequence[Node]) -> Program:
        """The Program that computes `outputs` from `inputs`, with dead code and common subexpressions removed.

        Any node can be an input: the expression is cut there.
        """
        parameters = tuple(placeholder(x.type) for x in inputs)
        copies = dict(zip(reversed(inputs), reversed(parameters)))
        number = {node: i for i, node in enumerate(parameters)}
        unique: dict[tuple[Any, ...], Node] = {}
        for node in ancestors(outputs, copies):
            assert node.primitive is not None, "an output depends on a placeholder that is not an input"
            operands = tuple([copies[x] for x in node.operands])
            key = (node.primitive, *[number[x] for x in operands], *node.params.items())
            if (copy := unique.get(key)) is None:
                if node.primitive is result:
                    copy = node.rebuilt(operands)
                else:
                    copy = Node(node.primitive, operands, node.params, [x.type for x in node.results] or node.type)
                unique[key] = copy
                number[copy] = len(number)
            copies[node] = copy
        results = tuple(copies[x] for x in outputs)
        structure = (tuple(x.type for x in inputs), tuple(unique), tuple(number[x] for x in results))
        with _interning:
            return _interned.setdefault(structure, Program(parameters, tuple(unique.values()), results))

    @staticmethod
    def trace(function: Callable[..., Node | Sequence[Node]], types: Iterable[Type]) -> Program:
        inputs = [placeholder(each) for each in types]
        outputs = function(*inputs)
        return Program.between(inputs, [outputs] if isinstance(outputs, Node) else outputs)

    def __call__(self, *operands: Node) -> list[Node]:
        """Inlines the Program: its outputs as expressions of `operands`."""
        values = dict(zip(self.inputs, operands, strict=True))
        for node in self.nodes:
            values[node] = node.rebuilt(tuple([values[x] for x in node.operands]))
        return [values[x] for x in self.outputs]

    def rewritten(self, rule: Callable[[Node, tuple[Node, ...]], Node | Sequence[Node] | None]) -> Program:
        """The Program with each node replaced by `rule(node, its new operands)`, unless that is None.

        For a node with several results, the rule may give a node for each.
        """
        values = {x: x for x in self.inputs}
        for node in self.nodes:
            if node not in values:
                operands = tuple([values[x] for x in node.operands])
                found = rule(node, operands) or node.rebuilt(operands)
                if node.results:
                    values.update(zip(node.results, found.results if isinstance(found, Node) else found))
                else:
                    assert isinstance(found, Node)
                    values[node] = found
        return Program.between(self.inputs, [values[x] for x in self.outputs])

    def __repr__(self) -> str:
        names = {node: f"%{i}" for i, node in enumerate(self.inputs + self.nodes)}
        lines = [f"program({', '.join(f'{names[x]}: {x.type}' for x in self.inputs)}):"]
        for node in self.nodes:
            arguments = [names[x] for x in node.operands] + [f"{k}={v!r}" for k, v in node.params.items()]
            lines.append(f"  {names[node]}: {node.type} = {node.primitive}({', '.join(arguments)})")
        return "\n".join([*lines, f"  return {', '.join(names[x] for x in self.outputs)}"])


_Rest = ParamSpec("_Rest")
_Result = TypeVar("_Result")


def per_program(
    function: Callable[Concatenate[Program, _Rest], _Result],
) -> Callable[Concatenate[Program, _Rest], _Result]:
    """Remembers a function of a Program and positional arguments on that Program, so both die together."""

    @functools.wraps(function)
    def cached(program: Program, /, *args: _Rest.args, **kwargs: _Rest.kwargs) -> _Result:
        key = (function, *args)
        found: _Result = program.derived.get(key, _MISSING)
        if found is _MISSING:
            if len(program.derived) >= _DERIVED_LIMIT:
                program.derived.clear()
            found = program.derived[key] = function(program, *args, **kwargs)
        return found

    return cached
