"""Modules that hold other Modules, or Parameters, by position or by name."""

from __future__ import annotations

import operator
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, ClassVar, Generic, Self, TypeVar, overload

import numpy as np

from tabane.nn.module import Module
from tabane.tensors.core import Tensor
from tabane.tensors.variables import Parameter

_Item = TypeVar("_Item")


class _Container(Module, Generic[_Item]):
    """Entries are ordinary attributes. `_keys` is rebound when one comes or goes, so compiled functions notice."""

    _holds: ClassVar[type] = Module
    _keys: tuple[str, ...] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, self._holds) and name not in self._keys:
            self._keys = (*self._keys, name)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._keys = tuple(key for key in self._keys if key != name)

    def __len__(self) -> int:
        return len(self._keys)

    def _entries(self) -> dict[str, _Item]:
        return {key: getattr(self, key) for key in self._keys}

    def _checked(self, item: Any) -> Any:
        if self._holds is Parameter and isinstance(item, Tensor | np.ndarray) and not isinstance(item, Parameter):
            return Parameter(item)
        if not isinstance(item, self._holds):
            raise TypeError(f"{type(self).__name__} holds {self._holds.__name__}s, got {item!r:.80}.")
        return item

    def _put(self, key: str, item: Any) -> None:
        self._register(key, self._checked(item), self._holds)

    def clear(self) -> None:
        for key in self._keys:
            delattr(self, key)


class _List(_Container[_Item]):
    def __iter__(self) -> Iterator[_Item]:
        return iter([getattr(self, key) for key in self._keys])

    def _key_at(self, index: int) -> str:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"index {index} is out of range for a {type(self).__name__} of length {len(self)}.")
        return self._keys[index]

    def _part(self, keys: tuple[str, ...]) -> Any:
        return (ModuleList if self._holds is Module else ParameterList)(getattr(self, key) for key in keys)

    def _renumber(self, items: list[_Item]) -> None:
        self.clear()
        self.extend(items)

    @overload
    def __getitem__(self, index: int) -> _Item: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Any:
        return self._part(self._keys[index]) if isinstance(index, slice) else getattr(self, self._key_at(index))

    def __setitem__(self, index: int, item: _Item) -> None:
        self._put(self._key_at(index), item)

    def __delitem__(self, index: int | slice) -> None:
        items = list(self)
        del items[index]
        self._renumber(items)

    def __iadd__(self, items: Iterable[_Item]) -> Self:
        return self.extend(items)

    def append(self, item: _Item) -> Self:
        position = len(self)
        while str(position) in vars(self):  # a slice of a Sequential keeps its numbers
            position += 1
        self._put(str(position), item)
        return self

    def extend(self, items: Iterable[_Item]) -> Self:
        for item in list(map(self._checked, items)):
            self.append(item)
        return self

    def insert(self, index: int, item: _Item) -> Self:
        items = list(self)
        items.insert(index, self._checked(item))
        self._renumber(items)
        return self

    def pop(self, index: int = -1) -> _Item:
        item = self[index]
        del self[index]
        return item


class _Dict(_Container[_Item]):
    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __getitem__(self, key: str) -> _Item:
        if key not in self._keys:
            raise KeyError(f"{type(self).__name__} has no {key!r}; its keys are {list(self._keys)}.")
        item: _Item = getattr(self, key)
        return item

    def __setitem__(self, key: str, item: _Item) -> None:
        self._put(key, item)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def keys(self) -> KeysView[str]:
        return self._entries().keys()

    def values(self) -> ValuesView[_Item]:
        return self._entries().values()

    def items(self) -> ItemsView[str, _Item]:
        return self._entries().items()

    def pop(self, key: str) -> _Item:
        item = self[key]
        delattr(self, key)
        return item

    def update(self, entries: Mapping[str, _Item] | Iterable[tuple[str, _Item]]) -> None:
        for key, item in dict(entries).items():
            self._put(key, item)


class Sequential(_List[Module]):
    """Calls Modules in turn, each on the result of the one before. One dict in their place gives them names."""

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self._put(name, module)
        else:
            self.extend(map(self._checked, modules))

    def _part(self, keys: tuple[str, ...]) -> Sequential:
        return Sequential({key: getattr(self, key) for key in keys})

    def forward(self, input: Any) -> Any:
        for key in self._keys:
            input = getattr(self, key)(input)
        return input


class ModuleList(_List[Module]):
    """A list of Modules, named "0", "1" and so on."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(() if modules is None else modules)


class ModuleDict(_Dict[Module]):
    """A dict of Modules, which can also be read as attributes."""

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        self.update(() if modules is None else modules)


class ParameterList(_List[Parameter]):
    """A list of Parameters. Tensors and arrays become Parameters."""

    _holds = Parameter

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        self.extend(() if values is None else values)

    def extra_repr(self) -> str:
        return ", ".join(f"{p.dtype}{list(p.shape)}" for p in self)


class ParameterDict(_Dict[Parameter]):
    """A dict of Parameters. Tensors and arrays become Parameters."""

    _holds = Parameter

    def __init__(self, parameters: Mapping[str, Any] | Iterable[tuple[str, Any]] | None = None) -> None:
        self.update(() if parameters is None else parameters)

    def extra_repr(self) -> str:
        return ", ".join(f"{key}={p.dtype}{list(p.shape)}" for key, p in self.items())
