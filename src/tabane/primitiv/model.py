"""Models: trees of named Parameters."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self

from tabane.primitiv import files
from tabane.primitiv.arguments import instance, wrong_type
from tabane.primitiv.device import Device, device_or_default
from tabane.primitiv.files import FilePath
from tabane.primitiv.parameter import Contents, Parameter

Names = tuple[str, ...]


class Model:
    """Assigning a Parameter or a Model to an attribute adds it under that name."""

    __members: dict[str, Parameter | Model]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        model = super().__new__(cls)
        model.__members = {}  # here, since subclasses need not call __init__
        return model

    def __copy__(self) -> Self:
        twin = Model.__new__(type(self))
        vars(twin).update(vars(self))
        twin.__members = dict(self.__members)
        return twin

    def add(self, name: str, arg: Parameter | Model) -> None:
        """Each name and each member may appear once. Repeating an earlier call does nothing."""
        if not isinstance(arg, Parameter | Model):
            raise wrong_type("add", "a Parameter or a Model", arg)
        if self.__members.get(instance("add", name, str)) is arg:
            return
        for known, member in self.__members.items():
            if known == name or member is arg:
                problem = "another member has that name" if known == name else f"it is already there as {known!r}"
                raise RuntimeError(f"cannot add {name!r} to this {type(self).__name__}: {problem}.")
        if isinstance(arg, Model) and (arg is self or any(member is self for _, member in arg.__walk())):
            raise RuntimeError(f"cannot add {name!r} to this {type(self).__name__}, which would then contain itself.")
        self.__members[name] = arg

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Parameter | Model):
            Model.add(self, name, value)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name in self.__members:
            raise TypeError(f"{name!r} is a member of this {type(self).__name__}, and members cannot be removed.")
        super().__delattr__(name)

    def __getitem__(self, key: str | Names) -> Parameter | Model:
        names = key if isinstance(key, tuple) else (key,)
        found: Parameter | Model = self
        for name in names or ("",):
            if not isinstance(found, Model) or name not in found.__members:
                raise TypeError(f"this {type(self).__name__} has no Parameter or Model at {key!r}.")
            found = found.__members[name]
        return found

    def __walk(self) -> Iterator[tuple[Names, Parameter | Model]]:
        for name, member in sorted(self.__members.items()):
            yield (name,), member
            if isinstance(member, Model):
                yield from (((name, *names), inner) for names, inner in member.__walk())

    def get_all_parameters(self) -> dict[Names, Parameter]:
        """Those of submodels too, by their paths, in sorted order."""
        return {names: member for names, member in self.__walk() if isinstance(member, Parameter)}

    def get_trainable_parameters(self) -> dict[Names, Parameter]:
        return self.get_all_parameters()

    def save(self, path: FilePath, with_stats: bool = True) -> None:
        stored = {names: p._stored(f"save, at {names},") for names, p in self.get_all_parameters().items()}
        with files.writing(path, "Model") as writer:
            writer.uint(len(stored))
            for names in sorted(stored, key=lambda names: list(map(files.encoded, names))):
                writer.array(names, writer.name)
                stored[names].write(writer, with_stats)

    def load(self, path: FilePath, with_stats: bool = True, device: Device | None = None) -> None:
        """Parameters that the file lacks stay as they are. If it raises, nothing has changed."""
        device, parameters, loaded = device_or_default("load", device), self.get_all_parameters(), []
        with files.reading(path, "Model") as reader:
            for _ in range(reader.uint()):
                names = tuple(reader.array(reader.name))
                if names not in parameters:
                    raise reader.refusal(f"it holds a Parameter at {names}, where this {type(self).__name__} has none")
                loaded.append((parameters[names], Contents.read(reader, with_stats, device)))
        for parameter, contents in loaded:
            parameter._storage.replace(contents, device)
