"""Stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tabane.ir.types import Array
from tabane.optim import formulas
from tabane.optim.optimizer import Coefficients, Group, Optimizer, check_range, zeros_for
from tabane.tensors.core import Tensor
from tabane.tensors.variables import Variable


class SGD(Optimizer):
    """Steps against the gradient, or against its running sum with `momentum`. Weight decay is added to the gradient."""

    def __init__(
        self,
        params: Iterable[Variable] | Iterable[Group],
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"nesterov": nesterov, "maximize": maximize})

    def check(self, group: Group) -> None:
        for name in ("lr", "momentum", "dampening", "weight_decay"):
            check_range(name, group[name])
        if group["nesterov"] and (group["dampening"] or not group["momentum"]):
            raise ValueError(
                f"nesterov needs momentum and no dampening, got {group['momentum']} and {group['dampening']}."
            )

    def init(self, parameter: Variable, group: Group) -> dict[str, Array]:
        return {"momentum_buffer": zeros_for(parameter)} if group["momentum"] else {}

    def coefficients(self, group: Group, step: int) -> Coefficients:
        dampening = group["dampening"]
        share = (1.0 if step == 1 else 1.0 - dampening) if dampening else None  # the first gradient counts in full
        momentum, decay = group["momentum"] or None, group["weight_decay"] or None
        return float(group["lr"]), momentum, share, decay, bool(group["nesterov"]), bool(group["maximize"])

    @staticmethod
    def update(weight: Tensor, gradient: Tensor, state: dict[str, Variable], *coefficients: Any) -> Tensor:
        rate, momentum, share, decay, nesterov, maximize = coefficients
        direction = gradient = formulas.penalized(gradient, weight, decay, maximize)
        if momentum is not None:
            push = gradient if share is None else gradient * share
            velocity = formulas.running_sum(state["momentum_buffer"], push, momentum)
            direction = gradient + velocity * momentum if nesterov else velocity
        return formulas.descended(weight, direction, rate)
