"""Guards: the bindings that a trace relied on. It is valid for as long as none of them is rebound."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CellType, CodeType, MemberDescriptorType, ModuleType
from typing import Any

from tabane.tensors.hooks import Hook

UNBOUND = object()
_OWN = "tabane.nn."  # its functions name nothing that is ever rebound
_reading: ContextVar[tuple[Guards, ...]] = ContextVar("reading", default=())


class Watched:
    """A base class whose attributes are guarded whenever a compiled function reads them. Modules derive from it."""


def _logged_attribute(self: Watched, name: str) -> Any:
    namespace = object.__getattribute__(self, "__dict__")
    for guards in _reading.get():
        if name == "__dict__":
            guards.watch_all(namespace)
        elif name in namespace or not hasattr(getattr(type(self), name, None), "__get__"):  # methods stay as they are
            guards.watch(namespace, name)
    return object.__getattribute__(self, name)


_logging_attributes = Hook(Watched, "__getattribute__", _logged_attribute)


class _Slots:
    """The attributes of an object that has no `__dict__`, as a namespace."""

    def __init__(self, holder: Any) -> None:
        self.get = functools.partial(getattr, holder)


class _Names:
    """The names in a namespace, as a binding that changes when one is added."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace, self._count = namespace, len(namespace)

    def get(self, name: str, unbound: Any) -> Any:
        return self if len(self._namespace) == self._count else unbound


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNBOUND


class Guards:
    def __init__(self) -> None:
        self._seen: set[tuple[int, str]] = set()
        self.bindings: list[tuple[Any, str, Any]] = []
        self.cells: list[tuple[CellType, Any]] = []

    def watch(self, namespace: Any, name: str) -> None:
        if (id(namespace), name) not in self._seen:
            self._seen.add((id(namespace), name))
            self.bindings.append((namespace, name, namespace.get(name, UNBOUND)))

    def watch_all(self, namespace: dict[str, Any]) -> None:
        if (id(namespace), "") not in self._seen:
            self._seen.add((id(namespace), ""))
            self.watch(_Names(namespace), "")
            for name in list(namespace):
                self.watch(namespace, name)

    def watch_code(self, function: Callable[..., Any], arguments: Iterable[Any]) -> None:
        """Guards the globals and closure variables that `function` names, and the attributes that it names of those
        and of its `arguments`."""
        while isinstance(function, functools.partial):
            function = function.func
        function = inspect.unwrap(getattr(function, "__func__", function))
        if not inspect.isfunction(function) or (function.__module__ or "").startswith(_OWN):
            return
        names = dict.fromkeys(_names(function.__code__))
        self.cells += [(cell, cell_contents(cell)) for cell in function.__closure__ or ()]
        for name in names:
            if name in function.__globals__:
                self.watch(function.__globals__, name)
        for holder in [*arguments, *(item[-1] for item in (*self.bindings, *self.cells))]:
            if not isinstance(holder, Watched):
                for name in names:
                    self._watch_attribute(holder, name)

    def _watch_attribute(self, holder: Any, name: str) -> None:
        namespace = getattr(holder, "__dict__", {})
        if name in namespace:
            # A library's functions and submodules are not worth a check on every call; its settings are.
            if not (
                isinstance(holder, ModuleType) and (callable(namespace[name]) or inspect.ismodule(namespace[name]))
            ):
                self.watch(namespace, name)
        elif not name.startswith("_") and (cls := next((c for c in type(holder).__mro__ if name in vars(c)), None)):
            inherited = vars(cls)[name]
            if isinstance(inherited, MemberDescriptorType) and "__slots__" in vars(cls):
                self.watch(_Slots(holder), name)
            elif not hasattr(inherited, "__get__"):  # a class's default, which an instance may come to override
                self.watch(vars(cls), name)
                self.watch(namespace, name)

    def share(self) -> None:
        """Makes the traces that are being taken around this one depend on the same bindings."""
        for outer in _reading.get():
            for namespace, name, _ in self.bindings:
                outer.watch(namespace, name)
            outer.cells += [pair for pair in self.cells if not any(pair[0] is known for known, _ in outer.cells)]

    @contextmanager
    def watching_attributes(self) -> Iterator[None]:
        """Guards the attributes of Watched objects that are read inside the block."""
        token = _reading.set((*_reading.get(), self))
        try:
            with _logging_attributes:
                yield
        finally:
            _reading.reset(token)
