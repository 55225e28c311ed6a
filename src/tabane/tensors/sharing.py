"""What the core asks about Parameters that several ranks share. `tabane.parallel` gives the answers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from tabane.tensors.core import Tensor
    from tabane.tensors.graph import Value
    from tabane.tensors.variables import Variable


class Sharing(Protocol):
    number: int  # the same on every rank, so that all of them take several models in one order
    is_split: bool  # whether a rank updates only parts of the weights

    def held(self, parameter: Variable) -> Variable | None:
        """What this rank's optimizer updates in the parameter's place. Gradients and optimizer state have its shape."""

    def cut(self, parameter: Variable, whole: Tensor) -> Tensor:
        """This rank's part of an array of the parameter's shape."""

    def assigned(self, parameter: Variable, value: Value) -> Value:
        """Takes this rank's part of a new value, and gives what the parameter itself should point to."""

    def reduce(self, gradients: dict[Any, Tensor]) -> None:
        """Collective. Takes its own leaves' new gradients out of the dict, and adds their mean to each `grad`."""

    def forget(self, parameter: Variable) -> None:
        """Drops a gradient that has not been reduced yet."""

    def after_update(self, parameters: Sequence[Variable]) -> None:
        """Collective."""

    def is_primary(self, parameter: Variable) -> bool:
        """Whether this rank is the first of those that hold the same part."""

    def joint_norm(self, own: Tensor, order: float) -> Tensor:
        """Collective. The norm of all the ranks' norms."""


def sharings_of(leaves: Iterable[Any]) -> list[Sharing]:
    return sorted(filter(None, {getattr(leaf, "sharing", None) for leaf in leaves}), key=lambda sharing: sharing.number)


def refuse_split(name: str, parameters: Iterable[Variable]) -> None:
    if any(sharing.is_split for sharing in sharings_of(parameters)):
        raise ValueError(f"{name} needs whole weights on every rank; use a layout with only dp, and zero=0.")
