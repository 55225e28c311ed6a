"""The base class of optimizers. It turns a rule for one parameter into one fused, atomic update of them all."""

from __future__ import annotations

import copy
import difflib
import itertools
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tabane.ir.errors import TraceError
from tabane.ir.types import HALVES, Array, widened
from tabane.nn.loading import fitted
from tabane.nn.module import clear_gradients
from tabane.runtime.cache import Cache
from tabane.tensors import functions as ops
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor, eval
from tabane.tensors.modes import current_modes, enable_grad
from tabane.tensors.sharing import refuse_split, sharings_of
from tabane.tensors.variables import Variable

Group = dict[str, Any]
Coefficients = tuple[float | bool | str | tuple[float, ...] | None, ...]
Update = Callable[[list[Tensor], list[Coefficients]], None]

_MASTER = "master"
_LABELS = ("params", "name", "initial_lr")  # the keys of a group that are not hyperparameters
_CACHED_UPDATES = 64
_kind, _gradient, _sharing = map(operator.attrgetter, ("_value.kind", "_grad", "sharing"))


class Member(NamedTuple):
    """One parameter's part in a step. Those of one group and age have the same object as their coefficients."""

    weight: Tensor
    gradient: Tensor
    state: dict[str, Variable]
    coefficients: Any


@dataclass(eq=False)
class Pace:
    """A factor on the learning rate of the parameters that share it."""

    factor: float = 1.0


class Optimizer:
    """A subclass gives `init`, `coefficients` and `update`, each written for one parameter.

    Attributes:
        param_groups: dicts of "params" and their hyperparameters, which may be changed between steps.
        state: for each Parameter that has been updated, its Variables by name. A 16-bit Parameter also has "master",
            the float32 copy that collects updates too small for 16 bits. Removing an entry starts it afresh.
        steps: for each of those, how many updates it has had.
        paces: for any Parameters, a factor on their group's learning rate. It is not saved.
    """

    needs_whole_weights = False  # because its update is not elementwise

    def __init__(self, params: Iterable[Variable] | Iterable[Group], defaults: Group) -> None:
        self.check(defaults)
        self.defaults = defaults
        self.param_groups: list[Group] = []
        self.state: dict[Variable, dict[str, Variable]] = {}
        self.steps: dict[Variable, int] = {}
        self.paces: dict[Variable, Pace] = {}
        self._updates: Cache[tuple[Any, ...], Update] = Cache(_CACHED_UPDATES)
        if isinstance(params, Tensor):
            raise TypeError(f"{type(self).__name__} needs an iterable of Parameters, got one tensor; pass [p].")
        given = _ordered(params)
        if not given:
            raise ValueError(f"{type(self).__name__} got no parameters; an iterator of them can be used only once.")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def check(self, group: Group) -> None:
        """Raises ValueError if a hyperparameter is out of range."""

    def init(self, parameter: Variable, group: Group) -> dict[str, Array]:
        """The state before a parameter's first update."""
        return {}

    def coefficients(self, group: Group, step: int) -> Coefficients:
        """The scalars that `update` takes at a parameter's update number `step`, counted from 1.

        Floats are run-time operands, so changing them compiles nothing. None, bools and strings select a kernel.
        """
        raise NotImplementedError(f"{type(self).__name__} must define coefficients().")

    @staticmethod
    def update(weight: Tensor, gradient: Tensor, state: dict[str, Variable], *coefficients: Any) -> Tensor:
        """Assigns the new state and returns the new weight, all float32 or wider. It is traced, so it must be pure."""
        raise NotImplementedError("an Optimizer must define update().")

    @classmethod
    def update_all(cls, members: list[Member]) -> list[Tensor]:
        """The new weights. An optimizer overrides this if its parameters share work."""
        return [cls.update(weight, gradient, state, *scalars) for weight, gradient, state, scalars in members]

    def _defaults_for(self, group: Mapping[str, Any]) -> Group:
        return self.defaults

    def add_param_group(self, param_group: Group) -> None:
        """Adds a dict of "params" and those hyperparameters that differ from the defaults. It may have a "name"."""
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise TypeError(f"a parameter group is a dict with the key 'params', got {param_group!r:.80}.")
        defaults = self._defaults_for(param_group)
        for name in param_group:
            if name not in defaults and name not in _LABELS:
                nearest = difflib.get_close_matches(str(name), list(defaults), 1)
                remedy = f"did you mean {nearest[0]!r}?" if nearest else f"it takes {', '.join(defaults)} and name."
                raise ValueError(f"this parameter group of {type(self).__name__} has no setting {name!r}; {remedy}")
        parameters = _ordered(param_group["params"])
        known = {p for group in self.param_groups for p in group["params"]}
        for p in parameters:
            if not isinstance(p, Variable):
                raise TypeError(
                    f"{type(self).__name__} updates Parameters, got a {type(p).__name__}; "
                    "pass model.parameters(), or wrap a tensor in nn.Parameter."
                )
            if p in known:
                raise ValueError(f"a Parameter of shape {p.shape} is given twice, and would be updated twice a step.")
            known.add(p)
        group = defaults | param_group | {"params": parameters}
        self.check(group)
        self.param_groups.append(group)

    def forget(self, parameter: Variable) -> None:
        """Frees a parameter's state. If it is ever updated again, it starts afresh."""
        self.state.pop(parameter, None)
        self.steps.pop(parameter, None)
        self._updates.clear()  # they hold the state

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            clear_gradients(group["params"], set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every Parameter that has a gradient and is not frozen, now and in place.

        Even if it raises or is interrupted, either all of them have made the step, or none has.
        """
        if current_modes().tracing:
            raise TraceError(f"step() cannot be called inside {current_modes().tracing}, since it reads each .grad.")
        loss = None if closure is None else enable_grad()(closure)()
        steps, coefficients = self.steps, list[Coefficients]()
        parameters, ages, positions = list[Variable](), list[int](), list[int]()
        for group in self.param_groups:  # with many small parameters, these loops are much of a step's time
            live = [p for p in group["params"] if p._grad is not None and p._value.kind.tracked]
            for p in itertools.filterfalse(self.state.__contains__, live):
                self.state[p] = {}
                steps.pop(p, None)
            own = [steps.get(p, 0) + 1 for p in live]
            kinds: list[Any] = list(zip(own, map(self.paces.get, live))) if self.paces else own
            shared = {kind: i for i, kind in enumerate(dict.fromkeys(kinds), len(coefficients))}
            for kind in shared:
                age, pace = kind if self.paces else (kind, None)
                coefficients.append(
                    self.coefficients(group | {"lr": group["lr"] * pace.factor} if pace else group, age)
                )
            parameters += live
            ages += own
            positions += map(shared.__getitem__, kinds)
        if not parameters:
            return loss
        sharings = sharings_of(parameters) if any(map(_sharing, parameters)) else []
        if self.needs_whole_weights and sharings:
            refuse_split(type(self).__name__, parameters)
        switches = [x is None or x is False for each in coefficients for x in each]
        key = (
            *map(id, parameters),
            *map(_kind, parameters),
            *map(id, map(self.state.get, parameters)),
            *positions,
            *switches,
            *sharings,
        )
        update = self._updates.get(key) or self._updates.put(key, self._fused(parameters, positions))
        gradients, advanced, witness = (
            list(map(_gradient, parameters)),
            list(zip(parameters, ages)),
            _held(parameters[0]),
        )
        before = id(witness._value)  # a reference would keep the update from overwriting it
        try:
            update(gradients, coefficients)
            steps.update(advanced)
        except BaseException:
            if id(witness._value) != before:  # an interrupt can arrive when the update is complete
                steps.update(advanced)
            raise
        for sharing in sharings:
            sharing.after_update(parameters)
        return loss

    def _fused(self, parameters: list[Variable], positions: list[int]) -> Update:
        """The compiled update of these parameters, each with the position of its coefficients."""
        groups = {p: group for group in self.param_groups for p in group["params"]}
        for p in [p for p in self.state if p.held is None]:  # it was loaded whole, and another stage has the parameter
            del self.state[p]
        parts = [(_held(p), self._prepared(p, groups[p]), position) for p, position in zip(parameters, positions)]
        rule = self.update_all

        @compile(atomic=True)
        def update(gradients: list[Tensor], coefficients: list[Coefficients]) -> None:
            members = [
                Member(_full_weight(p, state), gradient, state, coefficients[position])
                for (p, state, position), gradient in zip(parts, gradients)
            ]
            for (p, state, _), weight in zip(parts, rule(members), strict=True):
                p.assign(state[_MASTER].assign(weight) if p.dtype in HALVES else weight)

        return update

    def _initial(self, parameter: Variable, group: Group) -> dict[str, Array]:
        initial = self.init(parameter, group)
        return initial | {_MASTER: zeros_for(parameter)} if parameter.dtype in HALVES else initial

    def _prepared(self, parameter: Variable, group: Group) -> dict[str, Variable]:
        """A parameter's state: created at first, and converted if the parameter has been."""
        state, dtype = self.state[parameter], widened(parameter.dtype)
        for name, array in self._initial(_held(parameter), group).items():
            if name in state and state[name].shape != array.shape and parameter.sharing:  # it was loaded whole
                state[name] = Variable(parameter.sharing.cut(parameter, state[name]))
            if name not in state:
                state[name] = Variable(ops.tensor(array, dtype, parameter.device))
        for variable in state.values():
            if variable.dtype != dtype or variable.device is not parameter.device:
                variable.convert_(dtype, parameter.device)
        return state

    def state_dict(self) -> dict[str, Any]:
        """A snapshot that `tb.save` can write. Parameters are known by their position, counted across the groups."""
        state, groups, start = {}, [], 0
        for group in self.param_groups:
            for index, p in enumerate(group["params"], start):
                if p in self.state and p in self.steps and p.held is not None:
                    own = self._prepared(p, group) if p.sharing else self.state[p]
                    state[str(index)] = {"step": self.steps[p]} | {name: x.detach() for name, x in own.items()}
            indices = list(range(start, start := start + len(group["params"])))
            groups.append({name: _plain(value) for name, value in (group | {"params": indices}).items()})
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores the state and the hyperparameters. If it raises, nothing has changed."""
        if not _is_well_formed(state_dict):
            raise ValueError("load_state_dict needs a dict of 'state' and 'param_groups', as state_dict() gives.")
        saved_groups = state_dict["param_groups"]
        sizes, saved_sizes = ([len(g.get("params", ())) for g in each] for each in (self.param_groups, saved_groups))
        if sizes != saved_sizes:
            raise ValueError(f"load_state_dict needs groups of {sizes} parameters, got {saved_sizes}.")
        groups = list(map(self._loaded_group, self.param_groups, saved_groups))
        owners = {
            str(index): (p, group)
            for group, saved in zip(groups, saved_groups)
            for index, p in zip(saved["params"], group["params"])
        }
        state, steps = {}, {}
        for key, saved in state_dict["state"].items():
            if str(key) not in owners:
                raise ValueError(f"load_state_dict got state for parameter {key!r}, which is in no group.")
            p, group = owners[str(key)]
            steps[p], state[p] = self._loaded_state(f"state.{key}", saved, p, group)
        eval(list(state.values()))
        for present, group in zip(self.param_groups, groups):
            present.update(group)
        self.state, self.steps, self._updates = state, steps, Cache(_CACHED_UPDATES)

    def _loaded_group(self, present: Group, saved: Group) -> Group:
        defaults = self._defaults_for(present)
        if missing := [name for name in defaults if name not in saved]:
            raise ValueError(
                f"load_state_dict got the state of another optimizer: {type(self).__name__} needs {missing}."
            )
        group = copy.deepcopy(dict(saved)) | {"params": present["params"]}
        self.check(group)
        return group | {name: tuple(group[name]) for name, x in defaults.items() if type(x) is tuple}

    def _loaded_state(
        self, key: str, saved: Mapping[str, Any], parameter: Variable, group: Group
    ) -> tuple[int, dict[str, Variable]]:
        """The saved arrays may be whole, or those of this rank's part."""
        shapes = {name: array.shape for name, array in self.init(parameter, group).items()}
        own = parameter.shape if parameter.held is None else parameter.held.shape
        shapes |= {
            name: own for name, x in saved.items() if own != parameter.shape and getattr(x, "shape", None) == own
        }
        if missing := [name for name in ("step", *shapes) if name not in saved]:
            raise ValueError(f"load_state_dict needs {missing} in {key!r}, got only {list(saved)}.")
        step = _plain(saved["step"])
        if not isinstance(step, int | float) or not (step >= 0 and step % 1 == 0):
            raise ValueError(f"load_state_dict needs a whole number of 0 or more for '{key}.step', got {step!r}.")
        dtype = widened(parameter.dtype)
        return int(step), {
            name: Variable(fitted(f"{key}.{name}", value, shapes.get(name, parameter.shape), dtype, parameter))
            for name, value in saved.items()
            if name != "step"
        }

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_updates": Cache(_CACHED_UPDATES)}  # a copy's updates must be of its own Parameters

    def __repr__(self) -> str:
        lines = [
            f"  {len(group['params'])} parameters: " + ", ".join(f"{k}={v}" for k, v in group.items() if k != "params")
            for group in self.param_groups
        ]
        return "\n".join([f"{type(self).__name__}(", *lines, ")"])


def _held(parameter: Variable) -> Variable:
    assert parameter.held is not None, "a parameter of another stage has no gradient here"
    return parameter.held


def _full_weight(parameter: Variable, state: dict[str, Variable]) -> Tensor:
    weight = parameter.detach()
    if parameter.dtype not in HALVES:
        return weight
    # Wherever the master copy no longer rounds to the parameter, that has been assigned, and it is the truth.
    master = state[_MASTER]
    return ops.where(master.astype(weight.dtype) == weight, master, weight)


def zeros_for(parameter: Variable) -> Array:
    """State of the parameter's shape. It comes from the host, so that the first step is the same work as the rest."""
    return np.zeros(parameter.shape, widened(parameter.dtype))


def check_range(name: str, value: Any, below: float = np.inf) -> None:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < below:
        limit = "" if below == np.inf else f" and below {below}"
        raise ValueError(f"{name} must be a finite number of at least 0{limit}, got {value!r}.")


def check_count(name: str, value: Any, least: int = 0) -> None:
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}.")


def _is_well_formed(saved: Any) -> bool:
    match saved:
        case {"state": Mapping() as state, "param_groups": [*groups]}:
            return all(isinstance(each, Mapping) for each in (*state.values(), *groups))
    return False


def _ordered(parameters: Any) -> list[Any]:
    if isinstance(parameters, set | frozenset):
        raise TypeError("an optimizer needs its parameters in a fixed order, for its saved state; got a set.")
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    return value.tolist() if isinstance(value, np.generic | np.ndarray | Tensor) else value
