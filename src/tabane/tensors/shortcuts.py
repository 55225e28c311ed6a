"""Straight-line Python for calling one trace of a compiled function.

A model written for one example makes thousands of such calls a step, and nearly all of their cost is the loops that
match arguments and guards. For a trace that is used often, those loops are run once, here, to write the code out.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tabane.tensors.core import Tensor
from tabane.tensors.graph import Value
from tabane.tensors.guards import UNBOUND
from tabane.tensors.kinds import NUMBER_KINDS
from tabane.tensors.modes import Modes
from tabane.tensors.operands import as_value, upload
from tabane.tensors.random_stream import redraw
from tabane.tensors.recording import record

if TYPE_CHECKING:
    from tabane.tensors.variants import Variant

MISS: Any = object()
TENSOR = object()  # stands for a Tensor in a trace's result
Shortcut = Callable[[tuple[Any, ...], dict[str, Any], Modes], Any]


class _Irregular(Exception):
    """An argument that only the general path takes."""


class _Writer:
    def __init__(self, values: Sequence[Value]) -> None:
        self.names: dict[str, Any] = {"MISS": MISS, "UNBOUND": UNBOUND, "Value": Value, "new": object.__new__}
        self.checks: list[str] = []
        self.operands: list[str] = []
        self.numbers: list[tuple[str, type]] = []
        self._values, self._locals = iter(values), 0

    def name(self, thing: Any) -> str:
        self.names[name := f"c{len(self.names)}"] = thing
        return name

    def local(self) -> str:
        self._locals += 1
        return f"x{self._locals}"

    def require(self, condition: str) -> None:
        self.checks.append(f"if not ({condition}): return MISS")

    def unpack(self, source: str, items: Sequence[Any]) -> None:
        names = [self.local() for _ in items]
        self.checks.append(f"[{', '.join(names)}] = {source}")
        for name, item in zip(names, items):
            self.argument(name, item)

    def argument(self, name: str, x: Any) -> None:
        cls = type(x)
        if isinstance(x, Tensor):
            self.checks.append(f"{name} = {name}._value")
            self.require(f"{name}.kind is {self.name(next(self._values).kind)}")
            self.operands.append(name)
        elif cls is np.ndarray:
            kind = next(self._values).kind
            self.require(f"type({name}) is {self.name(cls)} and {name}.shape == {x.shape}")
            self.require(f"{name}.dtype is {self.name(x.dtype)}")
            self.operands.append(f"{self.name(upload)}({name}, {self.name(kind)})")
        elif cls is int or cls is float:
            self.require(f"type({name}) is {cls.__name__}" + f" and {-(1 << 63)} <= {name} < {1 << 63}" * (cls is int))
            self.numbers.append((name, cls))
        elif cls is tuple or cls is list:
            self.require(f"type({name}) is {cls.__name__}")
            self.unpack(name, x)
        elif x is None or cls is bool or isinstance(x, np.dtype):
            self.require(f"{name} is {self.name(x)}")
        elif cls is str:
            self.require(f"type({name}) is str and {name} == {self.name(x)}")
        elif cls.__weakrefoffset__ and not isinstance(x, dict | tuple | list | np.ndarray):
            self.require(f"{self.name(weakref.ref(x))}() is {name} is not None")
        else:
            raise _Irregular

    def guards(self, variant: Variant) -> None:
        for formula, expected in variant.conditions:
            self.require(f"{self.formula(formula)} == {self.name(expected)}")
        for namespace, key, bound in variant.guards.bindings:
            is_plain = type(namespace) is dict and bound is not UNBOUND
            lookup = f"[{key!r}]" if is_plain else f".get({key!r}, UNBOUND)"
            self.require(f"{self.name(namespace)}{lookup} is {self.name(bound)}")
        for cell, bound in variant.guards.cells:
            self.require(f"{self.name(cell)}.cell_contents is {self.name(bound)}")
        for variable, kind in zip(variant.variables, variant.variable_kinds):
            # No local holds the value: that would keep an update from overwriting it.
            self.operands.append(f"{self.name(variable)}._value")
            self.require(f"{self.operands[-1]}.kind is {self.name(kind)}")

    def formula(self, formula: Callable[[Sequence[Any]], Any]) -> str:
        names = [name for name, _ in self.numbers]
        return formula(names) if type(formula) is operator.itemgetter else f"{self.name(formula)}([{', '.join(names)}])"

    def number(self, formula: Callable[[Sequence[Any]], Any], body: list[str]) -> str:
        if type(formula) is not operator.itemgetter:
            return f"{self.name(as_value)}({self.formula(formula)})"
        (name, cls), value = formula(self.numbers), self.local()
        body.append(f"{value} = Value(); {value}.kind = {self.name(NUMBER_KINDS[cls])}; {value}.data = {name}")
        body.append(f"{value}.call = {value}.owner = None")
        return value

    def result(self, tree: Any, tensors: list[str]) -> str:
        if tree is TENSOR:
            tensors.append(self.local())
            return tensors[-1]
        if type(tree) in (tuple, list):
            items = "".join(f"{self.result(item, tensors)}, " for item in tree)
            return f"({items})" if type(tree) is tuple else f"[{items}]"
        if isinstance(tree, dict | tuple | list):
            raise _Irregular
        return self.name(tree)


def shortcut_to(
    variant: Variant, args: tuple[Any, ...], kwargs: dict[str, Any], values: Sequence[Value], modes: Modes
) -> Shortcut | None:
    """A function that makes the call if its arguments are like these and the guards hold, and otherwise gives MISS."""
    writer = _Writer(values)
    body: list[str] = []
    tensors: list[str] = []
    writer.require(
        f"modes is {writer.name(modes)} and " + (f"[*kwargs] == {list(kwargs)!r}" if kwargs else "not kwargs")
    )
    try:
        writer.unpack("args", args)
        if kwargs:
            writer.unpack("kwargs.values()", list(kwargs.values()))
        returned = writer.result(variant.result, tensors)
    except _Irregular:
        return None
    writer.guards(variant)
    operands = [
        *writer.operands,
        *map(writer.name, variant.constants),
        *(writer.number(x, body) for x in variant.formulas),
    ]
    if variant.draws:
        operands.append(f"*{writer.name(redraw)}({writer.name(variant.draws)}, {writer.name(variant.routes)})")
    recorded = (
        f"{writer.name(record)}({writer.name(variant.operation)}, ({''.join(f'{x}, ' for x in operands)}), modes)"
    )
    if variant.assigned or variant.atomic:
        body.append(f"return {writer.name(variant.finish)}({recorded}, modes)")
    else:
        body += [f"{name} = new({writer.name(Tensor)})" for name in tensors]
        body += [f"[{', '.join(f'{name}._value' for name in tensors)}] = {recorded}", f"return {returned}"]
    lines = [
        "try:",
        *(f"    {line}" for line in writer.checks),
        "except (AttributeError, KeyError, ValueError):",
        "    return MISS",
    ]
    source = "\n    ".join(["def shortcut(args, kwargs, modes):", *lines, *body])
    exec(compile(source, f"{__file__} (generated)", "exec"), writer.names)  # not to be taken for the user's line
    found: Shortcut = writer.names.pop("shortcut")
    return found
