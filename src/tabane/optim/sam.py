"""Sharpness-aware minimization."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from tabane.nn.module import Module
from tabane.optim.optimizer import Group, Optimizer, check_range
from tabane.optim.regularizers import l2_penalty
from tabane.tensors import functions as ops, random_stream
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor
from tabane.tensors.graph import set_all
from tabane.tensors.modes import enable_grad
from tabane.tensors.sharing import refuse_split
from tabane.tensors.variables import Variable

_Result = TypeVar("_Result")


class SAM:
    """Has `optimizer` step with the gradient from a point `rho` uphill, measured by one norm over all its parameters.

    It has no state of its own, and stands in for the optimizer with a schedule or in a checkpoint.

    Args:
        model: its buffers, such as batch norm's statistics, keep only what the first pass did. None if there is none.
    """

    def __init__(self, optimizer: Optimizer, model: Module | None, rho: float = 0.05) -> None:
        if not isinstance(optimizer, Optimizer) or not isinstance(model, Module | None):
            raise TypeError(
                f"SAM needs an Optimizer and a Module, got a {type(optimizer).__name__} and a {type(model).__name__}; "
                "write SAM(optim.SGD(model.parameters(), lr=0.1), model, rho=0.05)."
            )
        check_range("rho", rho)
        self.optimizer, self.model, self.rho = optimizer, model, rho

    @property
    def param_groups(self) -> list[Group]:
        return self.optimizer.param_groups

    @property
    def state(self) -> dict[Variable, dict[str, Variable]]:
        return self.optimizer.state

    @property
    def defaults(self) -> Group:
        return self.optimizer.defaults

    def add_param_group(self, param_group: Group) -> None:
        self.optimizer.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    def step(self, closure: Callable[[], _Result]) -> _Result:
        """Calls `closure` twice and steps. Returns the first result, which is from the weights as they were.

        The closure computes the loss and calls `backward()`. Each call starts with no gradients and makes the same
        random draws, so both drop the same units. If it raises, the weights are as they were.
        """
        refuse_split("SAM", (p for group in self.param_groups for p in group["params"]))
        position = random_stream.get_state()
        result = self._gradients_from(closure)
        uphill = {
            p: (gradient, bool(group.get("maximize")))
            for group in self.param_groups
            for p in group["params"]
            if p.requires_grad and (gradient := p.grad) is not None
        }
        if not uphill:
            raise RuntimeError("SAM's closure gave its parameters no gradient; it must call loss.backward().")
        with _restored([*uphill, *(() if self.model is None else self.model.buffers())]):
            _climb(uphill, float(self.rho))
            uphill.clear()  # so that the two passes' gradients are not held at once
            random_stream.set_state(position)
            self._gradients_from(closure)
        self.optimizer.step()
        return result

    def _gradients_from(self, closure: Callable[[], _Result]) -> _Result:
        self.zero_grad()
        with enable_grad():
            return closure()


@contextlib.contextmanager
def _restored(variables: list[Variable]) -> Iterator[None]:
    """Points them back at the very same values, which subtracting the move would not give."""
    values = [variable._value for variable in variables]
    try:
        yield
    finally:
        set_all(variables, "_value", values)


def _climb(uphill: dict[Variable, tuple[Tensor, bool]], rho: float) -> None:
    for parameter, weight in zip(uphill, _climbed(list(uphill), list(uphill.values()), rho)):
        parameter.assign(weight)


@compile
def _climbed(weights: list[Tensor], slopes: list[tuple[Tensor, bool]], rho: float) -> list[Tensor]:
    scale = rho / (ops.sqrt(l2_penalty([gradient for gradient, _ in slopes])) + 1e-12)
    return [
        (weight + gradient * (-scale if maximize else scale)).astype(weight.dtype).detach()
        for weight, (gradient, maximize) in zip(weights, slopes)
    ]
