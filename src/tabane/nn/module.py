"""Module: the base class of layers and models."""

from __future__ import annotations

import reprlib
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, Self, TypeVar

from tabane.ir.errors import DeviceError, DTypeError
from tabane.ir.types import FLOATS, widened
from tabane.nn.buffer import Buffer
from tabane.nn.loading import listed, load, restacked
from tabane.runtime.device import Device
from tabane.tensors import functions as ops
from tabane.tensors.core import Tensor
from tabane.tensors.dtypes import as_dtype
from tabane.tensors.guards import Watched
from tabane.tensors.variables import Parameter, Variable

_Member = TypeVar("_Member")
_COLLECTIONS = (list, tuple, dict, set, frozenset)
# The Modules whose train() is under way, so that a reference back to one of them is not followed.
_changing_mode: ContextVar[tuple[Module, ...]] = ContextVar("changing_mode", default=())


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Module(Watched):
    """A function with state. Subclasses set Parameters, Buffers and other Modules as attributes, and define `forward`.

    Those members are ordinary attributes, so reading one costs nothing extra. Several of them go in a ModuleList,
    ModuleDict, ParameterList or ParameterDict; a plain list or dict that hides some raises.
    """

    training: bool = True

    def _no_forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward() method, so it cannot be called.")

    forward: Callable[..., Any] = _no_forward  # typed so that subclasses may choose their arguments

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        present = vars(self).get(name)
        if value is not None and isinstance(present, Module | Variable) and not isinstance(value, Module | Variable):
            change = f"call {name}.assign(value), " if isinstance(present, Variable) else ""
            raise TypeError(
                f"{type(self).__name__}.{name} is a {type(present).__name__}, and a {type(value).__name__} in its "
                f"place would be neither trained nor saved; {change}set another of its kind, or `del` it first."
            )
        object.__setattr__(self, name, value)

    def _register(self, name: str, value: Any, cls: type) -> None:
        if not isinstance(value, cls | None):
            raise TypeError(f"{type(self).__name__} needs a {cls.__name__} for {name!r}, got a {type(value).__name__}.")
        if not isinstance(name, str) or not name or "." in name:
            raise KeyError(f"a member's name must be a string that is not empty and has no dot, got {name!r}.")
        if hasattr(type(self), name) or not isinstance(vars(self).get(name), Module | Variable | None):
            raise KeyError(f"{type(self).__name__} already has an attribute {name!r}; choose another name.")
        setattr(self, name, value)

    def add_module(self, name: str, module: Module | None) -> None:
        self._register(name, module, Module)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self._register(name, param, Parameter)

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        """Sets the attribute `name` to a Buffer that holds `tensor`."""
        self._register(name, None if tensor is None else Buffer(tensor, persistent=persistent), Buffer)

    def _walk(self, prefix: str = "", recurse: bool = True) -> list[tuple[str, Module | Variable]]:
        """This Module and all that it holds, under every path: its Parameters, its buffers, then its children."""
        found: list[tuple[str, Module | Variable]] = []
        collections: list[tuple[Module, str, Any]] = []
        stack: list[tuple[str, Module, tuple[Module, ...]]] = [(prefix, self, ())]
        while stack:
            path, module, ancestors = stack.pop()
            found.append((path, module))
            stem, ancestors = path and path + ".", (*ancestors, module)
            buffers, children = [], []
            for name, value in vars(module).items():
                if isinstance(value, Parameter):
                    found.append((stem + name, value))
                elif isinstance(value, Module):
                    if recurse and value not in ancestors:
                        children.append((stem + name, value, ancestors))
                elif isinstance(value, Variable):
                    buffers.append((stem + name, value))
                elif recurse and isinstance(value, _COLLECTIONS):
                    collections.append((module, name, value))
            found += buffers
            stack += reversed(children)
        _refuse_hidden_members(collections, found)
        return found

    def named_modules(self, *, prefix: str = "", remove_duplicate: bool = True) -> Iterator[tuple[str, Module]]:
        found = [(path, x) for path, x in self._walk(prefix) if isinstance(x, Module)]
        return _distinct(found, remove_duplicate)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        found = [(path, x) for path, x in self._walk(prefix, recurse) if isinstance(x, Parameter)]
        return _distinct(found, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Variable]]:
        found = [(path, x) for path, x in self._walk(prefix, recurse) if not isinstance(x, Module | Parameter)]
        return _distinct(found, remove_duplicate)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return _distinct([(name, x) for name, x in vars(self).items() if isinstance(x, Module)], True)

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Every Parameter once, however many attributes are tied to it. Frozen ones are included."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Variable]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def get_submodule(self, target: str) -> Module:
        """The Module at a dotted path, as `named_modules` gives it."""
        found = dict(self.named_modules(remove_duplicate=False)).get(target)
        if found is None:
            raise AttributeError(f"{type(self).__name__} has no Module at {target!r}; see named_modules().")
        return found

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Calls `fn` once on every Module in this one, children first."""
        seen: set[int] = set()

        def visit(module: Module) -> None:
            if id(module) not in seen:
                seen.add(id(module))
                for child in module.children():
                    visit(child)
                fn(module)

        visit(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Sets `training`, which dropout reads, here and in every child. A child may override this method."""
        if not isinstance(mode, bool):
            raise TypeError(f"train() sets the mode and takes True or False, got a {type(mode).__name__}.")
        if not (outer := _changing_mode.get()):
            self._walk()  # raises if a plain list hides a child
        self.training = mode
        token = _changing_mode.set((*outer, self))
        try:
            for child in self.children():
                if child not in _changing_mode.get():
                    child.train(mode)
        finally:
            _changing_mode.reset(token)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_gradients(self.parameters(), set_to_none)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def to(self, device: str | Device) -> Self:
        """Moves the Parameters, their gradients and the buffers, in place."""
        if not isinstance(device, str | Device):
            raise DeviceError(f"to() takes a device, got {device!r}; change the dtype with module.astype(dtype).")
        for variable in (*self.parameters(), *self.buffers()):
            variable.convert_(device=device)
        return self

    def astype(self, dtype: Any) -> Self:
        """Converts the float Parameters in place.

        Float buffers follow, but never below float32: 16 bits would ruin statistics and tables of positions.
        """
        if (dtype := as_dtype(dtype)) not in FLOATS:
            raise DTypeError(f"a Module's astype() needs a float dtype, got {dtype}.")
        for variable in (*self.parameters(), *self.buffers()):
            if variable.dtype in FLOATS:
                variable.convert_(dtype if isinstance(variable, Parameter) else widened(dtype))
        return self

    def _saved(self, prefix: str = "") -> dict[str, Variable]:
        return {
            prefix + path: x for path, x in self._walk() if isinstance(x, Variable) and getattr(x, "persistent", True)
        }

    def _slice_keys(self) -> Mapping[str, list[str]]:
        """For each member that state dicts hold in slices of its axis 0, the keys of those."""
        return {}

    def _sliced(self, prefix: str = "") -> dict[str, list[str]]:
        stems = ((prefix + (path and path + "."), x) for path, x in self.named_modules(remove_duplicate=False))
        return {
            stem + name: [stem + key for key in keys] for stem, x in stems for name, keys in x._slice_keys().items()
        }

    def state_dict(self, *, prefix: str = "") -> dict[str, Tensor]:
        """The present values by dotted name, tied ones under each name. Later training does not change them."""
        state: dict[str, Tensor] = {}
        sliced = self._sliced(prefix)
        for name, variable in self._saved(prefix).items():
            state |= dict(zip(sliced[name], variable.detach())) if name in sliced else {name: variable.detach()}
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Assigns tensors or NumPy arrays, converted to each member's dtype and device. If it raises, none changed.

        A tied weight needs only one of its names. Unless `strict`, missing and unexpected keys are only returned.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"load_state_dict needs a dict of tensors or arrays, got a {type(state_dict).__name__}.")
        variables = self._saved()
        # A stack also loads whole, under its name in named_parameters().
        sliced = {name: keys for name, keys in self._sliced().items() if name not in state_dict}
        owners = {key: x for name, x in variables.items() for key in sliced.get(name, [name])}
        whole = {id(x) for name, x in variables.items() if all(key in state_dict for key in sliced.get(name, [name]))}
        missing = [key for key, x in owners.items() if key not in state_dict and id(x) not in whole]
        unexpected = [key for key in state_dict if key not in owners]
        if strict and (missing or unexpected):
            raise ValueError(
                f"load_state_dict needs the keys of this {type(self).__name__}: {listed(missing)} missing, "
                f"{listed(unexpected)} unexpected; strict=False loads the rest. Nothing was loaded."
            )
        stacks = {
            name: restacked(variables[name].detach(), keys, state_dict)
            for name, keys in sliced.items()
            if any(key in state_dict for key in keys)
        }
        load(variables, {**state_dict, **stacks})
        return IncompatibleKeys(missing, unexpected)

    def extra_repr(self) -> str:
        """The settings that `repr` shows: by default, the public attributes that are numbers, strings or tuples."""
        return ", ".join(
            f"{name}={reprlib.repr(value)}"
            for name, value in vars(self).items()
            if isinstance(value, int | float | str | tuple) and not name.startswith("_") and name != "training"
        )

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        settings = self.extra_repr()
        lines = [f"({name}): {x!r}" for name, x in vars(self).items() if isinstance(x, Module)]
        if not lines:
            return f"{type(self).__name__}({settings})"
        body = textwrap.indent("\n".join([settings, *lines] if settings else lines), "  ")
        return f"{type(self).__name__}(\n{body}\n)"


def clear_gradients(parameters: Iterable[Variable], set_to_none: bool) -> None:
    for parameter in parameters:
        if set_to_none:
            parameter.grad = None
        elif parameter.grad is not None:
            parameter._grad = ops.zeros_like(parameter.grad)  # of a shard's shape, if that is what this rank has
        if parameter.sharing:
            parameter.sharing.forget(parameter)


def _distinct(members: list[tuple[str, _Member]], remove_duplicate: bool) -> Iterator[tuple[str, _Member]]:
    if not remove_duplicate:
        return iter(members)
    first: dict[int, tuple[str, _Member]] = {}
    for pair in members:
        first.setdefault(id(pair[1]), pair)
    return iter(first.values())


def _members_in(collection: Any) -> Iterator[Module | Variable]:
    queue, seen = [collection], {id(collection)}
    for each in queue:
        items = each.values() if isinstance(each, dict) else each
        # Looking at the classes first keeps a long vocabulary cheap.
        if any(issubclass(cls, (Module, Variable, *_COLLECTIONS)) for cls in set(map(type, items))):
            for item in items:
                if isinstance(item, Module | Variable):
                    yield item
                elif isinstance(item, _COLLECTIONS) and id(item) not in seen:
                    seen.add(id(item))
                    queue.append(item)


def _refuse_hidden_members(collections: list[tuple[Module, str, Any]], found: list[tuple[str, Any]]) -> None:
    """A plain collection may refer to members that have a name elsewhere, but must not be their only holder."""
    known: set[int] = set()
    for module, name, collection in collections:
        for member in _members_in(collection):
            known = known or {id(x) for _, x in found}
            if id(member) not in known:
                container = "Module" if isinstance(member, Module) else "Parameter"
                container += "Dict" if isinstance(collection, dict) else "List"
                remedy = "set it as an attribute" if isinstance(member, Buffer) else f"use nn.{container}"
                raise TypeError(
                    f"{type(module).__name__}.{name} is a plain {type(collection).__name__} that holds a "
                    f"{type(member).__name__}, which would be neither trained nor saved; {remedy}."
                )
