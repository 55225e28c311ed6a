"""Parameters, and the Tensors that are live views of their value, gradient and statistics."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import tabane as tb
from tabane.primitiv import files, rules
from tabane.primitiv.arguments import Uncopyable, instance
from tabane.primitiv.device import Device, device_or_default
from tabane.primitiv.files import FilePath
from tabane.primitiv.initializers import Initializer
from tabane.primitiv.layout import shape_of, stored
from tabane.primitiv.shape import Shape, ShapeLike, as_shape
from tabane.primitiv.tensor import Tensor
from tabane.primitiv.value import mixed_devices
from tabane.tensors.variables import Variable


class Contents(NamedTuple):
    """What a file holds of a Parameter."""

    weight: tb.Tensor
    stats: dict[str, tb.Tensor]

    @classmethod
    def read(cls, reader: files.Reader, with_stats: bool, device: Device) -> Contents:
        weight = reader.tensor(device._engine)
        stats = {reader.name(): reader.tensor(device._engine) for _ in range(reader.uint())}
        return cls(weight, stats if with_stats else {})


def _holding(variable: Variable | None, x: tb.Tensor, requires_grad: bool) -> Variable:
    """The same Variable where it fits, so that Nodes and compiled updates still reach it."""
    if variable is not None and variable.shape == x.shape and variable.device is x.device:
        return variable.assign(x)
    return Variable(x, requires_grad)


class Storage:
    """A Parameter's state. Its views point here and not to the Parameter, so no cycle delays freeing the memory."""

    weight: Variable
    device: Device

    def __init__(self) -> None:
        self.stats: dict[str, Variable] = {}

    def replace(self, contents: Contents, device: Device) -> None:
        self.weight = _holding(getattr(self, "weight", None), contents.weight, True)
        self.weight.grad = None
        self.stats = {name: _holding(self.stats.get(name), x, False) for name, x in contents.stats.items()}
        self.device = device

    def write(self, writer: files.Writer, with_stats: bool) -> None:
        stats = self.stats if with_stats else {}
        writer.tensor(self.weight)
        writer.uint(len(stats))
        for name, x in stats.items():
            writer.name(name)
            writer.tensor(x)

    def zeros(self, shape: Shape) -> tb.Tensor:
        return rules.constant(0.0, stored(shape), self.device._engine)

    def gradient(self) -> tb.Tensor:
        gradient = self.weight.grad
        return tb.zeros_like(self.weight) if gradient is None else gradient

    def set_gradient(self, x: tb.Tensor) -> None:
        self.weight.grad = self._fitting("gradient", x)

    def set_value(self, x: tb.Tensor) -> None:
        self.weight.assign(self._fitting("value", x))

    def _fitting(self, part: str, x: tb.Tensor) -> tb.Tensor:
        if x.shape != self.weight.shape or x.batch_size:
            raise RuntimeError(f"this Parameter's {part} needs shape {shape_of(self.weight)}, got {shape_of(x)}.")
        return x

    def stat(self, name: str) -> Variable:
        if instance("stats", name, str) not in self.stats:
            raise RuntimeError(f"this Parameter has no stats {name!r}, only {list(self.stats)}; call add_stats first.")
        return self.stats[name]

    def set_stat(self, name: str, x: tb.Tensor) -> None:
        if x.batch_size:
            raise RuntimeError(f"the stats {name!r} need a batch of 1, got {shape_of(x)}.")
        self.stats[name] = _holding(self.stats.get(name), x, False)


class _View(Tensor):
    """A Tensor that reads and writes one part of a Storage."""

    __slots__ = ("_read", "_storage", "_write")

    def __init__(self, storage: Storage, read: Callable[[], tb.Tensor], write: Callable[[tb.Tensor], None]) -> None:
        self._storage, self._read, self._write = storage, read, write

    @property
    def _array(self) -> tb.Tensor:
        return self._read().detach()

    @_array.setter
    def _array(self, x: tb.Tensor) -> None:
        self._write(x)

    @property
    def _device(self) -> Device:  # type: ignore[override]
        return self._storage.device

    def _assign(self, x: Tensor) -> None:
        if x is not self:  # `p.value += x` ends by assigning the view to itself
            if instance("assignment", x, Tensor).device() is not self._device:
                raise RuntimeError(mixed_devices("assignment"))
            self._write(x._array)


class Stats(Uncopyable):
    """`param.stats`: the Tensors that optimizers keep for a Parameter, by name."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._views: dict[str, _View] = {}

    def _view(self, name: str) -> _View:
        storage = self._storage
        storage.stat(name)
        if name not in self._views:
            self._views[name] = _View(storage, lambda: storage.stat(name), lambda x: storage.set_stat(name, x))
        return self._views[name]

    def __getitem__(self, name: str) -> Tensor:
        return self._view(name)

    def __setitem__(self, name: str, x: Tensor) -> None:
        self._view(name)._assign(x)

    def __contains__(self, name: str) -> bool:
        return name in self._storage.stats


class Parameter(Uncopyable):
    """A trainable value. `Parameter()` is invalid until `init` or `load`."""

    def __init__(
        self, shape: ShapeLike | None = None, initializer: Initializer | None = None, device: Device | None = None
    ) -> None:
        storage = self._storage = Storage()
        self._value = _View(storage, lambda: storage.weight, storage.set_value)
        self._gradient = _View(storage, storage.gradient, storage.set_gradient)
        self._stats = Stats(storage)
        if shape is not None and initializer is not None:
            self.init(shape, initializer, device)
        elif any(x is not None for x in (shape, initializer, device)):
            raise TypeError("Parameter takes both a shape and an initializer, or no arguments.")

    def init(self, shape: ShapeLike, initializer: Initializer, device: Device | None = None) -> None:
        """Starts afresh, with a zero gradient and no stats."""
        shape, device = as_shape(shape), device_or_default("Parameter", device)
        if shape.has_batch():
            raise RuntimeError(f"a Parameter needs a batch of 1, got {shape}.")
        x = Tensor._source("init", rules.constant(0.0, stored(shape), device._engine), device)
        instance("Parameter", initializer, Initializer).apply(x)
        tb.eval(x._array)
        self._storage.replace(Contents(x._array, {}), device)

    def load(self, path: FilePath, with_stats: bool = True, device: Device | None = None) -> None:
        """Takes the file's shape, value and stats, and zeroes the gradient. If it raises, nothing has changed."""
        device = device_or_default("load", device)
        with files.reading(path, "Parameter") as reader:
            contents = Contents.read(reader, with_stats, device)
        self._storage.replace(contents, device)

    def save(self, path: FilePath, with_stats: bool = True) -> None:
        storage = self._stored("save")
        with files.writing(path, "Parameter") as writer:
            storage.write(writer, with_stats)

    def valid(self) -> bool:
        return hasattr(self._storage, "device")

    def _stored(self, caller: str) -> Storage:
        if not self.valid():
            raise RuntimeError(f"{caller} got a Parameter that has no value yet; call its init() or load() first.")
        return self._storage

    def shape(self) -> Shape:
        return shape_of(self._stored("shape").weight)

    def device(self) -> Device:
        return self._stored("device").device

    def reset_gradient(self) -> None:
        self._stored("reset_gradient").weight.grad = None

    def add_stats(self, name: str, shape: ShapeLike) -> None:
        """Adds a Tensor of zeros to `stats`."""
        storage = self._stored("add_stats")
        if instance("add_stats", name, str) in storage.stats:
            raise RuntimeError(f"this Parameter already has stats {name!r}; test with `name in param.stats`.")
        zeros = storage.zeros(as_shape(shape))
        tb.eval(zeros)  # so that the first update is the same work as the rest
        storage.set_stat(name, zeros)

    @property
    def value(self) -> Tensor:
        self._stored("value")
        return self._value

    @value.setter
    def value(self, x: Tensor) -> None:
        self._stored("value")
        self._value._assign(x)

    @property
    def gradient(self) -> Tensor:
        self._stored("gradient")
        return self._gradient

    @gradient.setter
    def gradient(self, x: Tensor) -> None:
        self._stored("gradient")
        self._gradient._assign(x)

    @property
    def stats(self) -> Stats:
        self._stored("stats")
        return self._stats
