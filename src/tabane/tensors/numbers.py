"""Python numbers inside `tb.compile`: run-time operands until something needs their value."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tabane.tensors.graph import Value, new_value
from tabane.tensors.kinds import NUMBER_KINDS

Formula = Callable[[Sequence[Any]], Any]  # from the numbers among a call's arguments


class NumberLog:
    """What one trace did with its numbers."""

    def __init__(self) -> None:
        self.operands: dict[Value, Formula] = {}
        self.conditions: list[tuple[Formula, Any]] = []  # the trace holds only while each formula gives its value


class TracedNumber:
    """Acts as the int, float or bool that it wraps, and logs how it is used."""

    __slots__ = ("_concrete", "_formula", "_log", "_operand")

    def __init__(self, number: Any, formula: Formula, log: NumberLog) -> None:
        self._concrete: Any = number._concrete if type(number) is TracedNumber else number
        self._formula = formula
        self._log = log
        self._operand: Value | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._concrete)  # so that isinstance(n, int) holds

    def pinned(self) -> Any:
        """The plain number. From now on the trace is valid only for this value."""
        number, formula = self._concrete, self._formula
        if type(number) is float and not abs(number) > 0:  # == takes -0.0 for 0.0, and no NaN for itself
            self._log.conditions.append((lambda numbers: repr(formula(numbers)), repr(number)))
        else:
            self._log.conditions.append((formula, number))
        return number

    def as_operand(self) -> Value:
        if self._operand is None:
            self._operand = new_value(NUMBER_KINDS[type(self._concrete)])
            self._log.operands[self._operand] = self._formula
        return self._operand

    def _derived(self, function: Callable[..., Any], *operands: Any) -> Any:
        concrete: list[Any] = []
        formulas: list[Formula] = []
        for x in operands:
            if type(x) is TracedNumber and x._log is self._log:
                concrete.append(x._concrete)
                formulas.append(x._formula)
            elif isinstance(x, int | float | np.number):
                concrete.append(x.item() if isinstance(x, np.number) else pinned(x))
                formulas.append(lambda numbers, fixed=concrete[-1]: fixed)  # type: ignore[misc]
            elif hasattr(x, "_value"):  # a Tensor, which takes this number as an operand
                return NotImplemented
            else:
                return function(*map(pinned, operands))
        derived = TracedNumber(
            function(*concrete), lambda numbers: function(*[f(numbers) for f in formulas]), self._log
        )
        # Only the outcome of a comparison is pinned, so `if p > 0` does not trace again for each p.
        changes_type = function is operator.pow and type(derived._concrete) is not float
        return derived.pinned() if type(derived._concrete) is bool or changes_type else derived

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.pinned(), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.pinned(), dtype)


def pinned(x: Any) -> Any:
    """`x` with every traced number in it, also inside tuples, replaced by its value."""
    if type(x) is TracedNumber:
        return x.pinned()
    return tuple(map(pinned, x)) if type(x) is tuple else x


def _install_operators() -> None:
    def define(name: str, method: Callable[..., Any]) -> None:
        setattr(TracedNumber, f"__{name}__", method)

    arithmetic = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"]
    for name in [*arithmetic, "eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert"]:
        function = getattr(operator, f"__{name}__")
        define(name, lambda self, *other, function=function: self._derived(function, self, *other))
        if name in arithmetic:
            define(f"r{name}", lambda self, other, function=function: self._derived(function, other, self))
    define("bool", lambda self: self._derived(bool, self))
    define("index", lambda self: operator.index(self.pinned()))
    for name in [
        "int",
        "float",
        "hash",
        "repr",
        "str",
        "format",
        "round",
        "trunc",
        "floor",
        "ceil",
        "divmod",
        "rdivmod",
    ]:
        define(name, lambda self, *args, name=name: getattr(self.pinned(), f"__{name}__")(*map(pinned, args)))


_install_operators()
