"""A checkpoint's JSON settings, read so that none of them is overlooked."""

from __future__ import annotations

import dataclasses
import json
import math
import types
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from tabane.tensors.serialization import FormatError

_Config = TypeVar("_Config")
_REQUIRED: Any = dataclasses.MISSING


class UnsupportedError(ValueError):
    """A checkpoint needs an architecture, a setting or a weight that Tabane's model does not have."""


def read_json(path: Path) -> dict[str, Any]:
    def distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in pairs:
            if found.setdefault(name, value) is not value and found[name] != value:
                raise ValueError(f"{name!r} has two values")
        return found

    try:
        contents = json.loads(path.read_bytes(), object_pairs_hook=distinct)
    except ValueError as error:
        raise FormatError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(contents, dict):
        raise FormatError(f"{path} must hold a JSON object, got a {type(contents).__name__}.")
    return contents


class HubFields:
    """Each field must be taken, required or ignored. `finish` refuses the rest by name."""

    def __init__(self, values: Mapping[str, Any], source: str = "config.json") -> None:
        self.source = source
        self.ignored: dict[str, Any] = {}
        self._values = dict(values)
        self._read: set[str] = set()
        self._sections: list[HubFields] = []

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(read_json(path), str(path))

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def take(self, name: str, default: Any = _REQUIRED, kind: Any = None) -> Any:
        """The field, or `default` if it is absent. Without a default, it must be there.

        `kind` is a type such as `int`, `float | None` or `tuple[int, ...]`. It defaults to the type of a `default`
        that is a bool, number or string, so null passes only if `kind` allows it: null seldom means "the default".
        """
        self._read.add(name)
        if name not in self._values:
            if default is _REQUIRED:
                raise FormatError(f"{self.source} has no field {name!r}, which is needed.")
            return default
        if kind is None and isinstance(default, int | float | str):
            kind = type(default)
        try:
            return self._values[name] if kind is None else _as_kind(self._values[name], kind)
        except TypeError:
            needed = kind.__name__ if type(kind) is type else str(kind).removeprefix("typing.")
            raise FormatError(f"{self._stated(name)}, and it must be of type {needed}.") from None

    def require(self, name: str, *supported: Any) -> Any:
        """The field, which must be one of `supported`. The first of those is its default."""
        self._read.add(name)
        if (value := self._values.get(name, supported[0])) not in supported:
            options = " or ".join(map(json.dumps, supported))
            raise UnsupportedError(f"{self._stated(name)}, and Tabane supports only {options}.")
        return supported[supported.index(value)]

    def ignore(self, *names: str) -> None:
        """Passes over fields that cannot affect the result. `save_pretrained` writes them again as they were."""
        self._read.update(names)
        self.ignored |= {name: self._values[name] for name in names if name in self._values}

    def section(self, name: str) -> HubFields:
        """The fields of a nested object, which are none if it is absent or null. `finish` checks them too."""
        self._sections.append(HubFields(self.take(name, None, dict | None) or {}, f"{name!r} in {self.source}"))
        return self._sections[-1]

    def build(self, cls: type[_Config], names: Mapping[str, str] | None = None, /, **given: Any) -> _Config:
        """A dataclass, whose types and defaults apply.

        `names` maps its attributes to fields. By default, each one that is not `given` is the field of its own name.
        """
        kinds = typing.get_type_hints(cls)
        defaults = {field.name: field.default for field in dataclasses.fields(typing.cast(Any, cls))}
        names = {name: name for name in defaults if name not in given} if names is None else names
        return cls(**{ours: self.take(theirs, defaults[ours], kinds[ours]) for ours, theirs in names.items()}, **given)

    def finish(self, *, allow_null: bool = False) -> None:
        unread = {name: value for name, value in self._values.items() if name not in self._read}
        if left := [f"{name}={json.dumps(x):.80}" for name, x in unread.items() if x is not None or not allow_null]:
            raise UnsupportedError(
                f"{self.source} has fields that Tabane does not support: {', '.join(left)}. "
                "Delete those that do not affect the model, in a copy of its folder."
            )
        for section in self._sections:
            section.finish()

    def _stated(self, name: str) -> str:
        return f"{self.source} has {name}={json.dumps(self._values[name])}"


def _as_kind(value: Any, kind: Any) -> Any:
    """A JSON value as the Python type `kind`. Raises TypeError if it is not one."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        for option in arguments:
            try:
                return _as_kind(value, option)
            except TypeError:
                continue
    elif origin is tuple and isinstance(value, list | tuple):
        kinds = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        if len(kinds) == len(value):
            return tuple(map(_as_kind, value, kinds))
    elif origin is Literal:
        if value in arguments:
            return value
    elif dataclasses.is_dataclass(kind) and isinstance(kind, type) and isinstance(value, dict):
        fields = HubFields(value, kind.__name__)
        nested = fields.build(kind)
        fields.finish()
        return nested
    elif kind in (int, float):
        if type(value) in (int, float) and math.isfinite(value) and kind(value) == value:
            return kind(value)
    elif kind is Any or isinstance(value, origin or kind):
        return value
    raise TypeError(kind)
