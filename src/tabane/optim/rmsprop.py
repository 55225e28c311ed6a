"""RMSprop."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tabane.ir.types import Array
from tabane.optim import formulas
from tabane.optim.optimizer import Coefficients, Group, Optimizer, check_range, zeros_for
from tabane.tensors.core import Tensor
from tabane.tensors.variables import Variable


class RMSprop(Optimizer):
    """Steps against the gradient over its root mean square, or with `centered` over its standard deviation.

    `momentum` sums those steps, and weight decay is added to the gradient.
    """

    def __init__(
        self,
        params: Iterable[Variable] | Iterable[Group],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        defaults = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay, "momentum": momentum}
        super().__init__(params, defaults | {"centered": centered, "maximize": maximize})

    def check(self, group: Group) -> None:
        for name in ("lr", "eps", "weight_decay", "momentum"):
            check_range(name, group[name])
        check_range("alpha", group["alpha"], below=1)

    def init(self, parameter: Variable, group: Group) -> dict[str, Array]:
        wanted = {"square_avg": True, "momentum_buffer": group["momentum"], "grad_avg": group["centered"]}
        return {name: zeros_for(parameter) for name in wanted if wanted[name]}

    def coefficients(self, group: Group, step: int) -> Coefficients:
        rate, alpha, eps = float(group["lr"]), formulas.shares(group["alpha"]), float(group["eps"])
        momentum, decay = group["momentum"] or None, group["weight_decay"] or None
        return rate, alpha, eps, momentum, decay, bool(group["centered"]), bool(group["maximize"])

    @staticmethod
    def update(weight: Tensor, gradient: Tensor, state: dict[str, Variable], *coefficients: Any) -> Tensor:
        rate, alpha, eps, momentum, decay, centered, maximize = coefficients
        gradient = formulas.penalized(gradient, weight, decay, maximize)
        direction = formulas.rmsprop(gradient, state["square_avg"], alpha, eps, state["grad_avg"] if centered else None)
        if momentum is not None:
            direction = formulas.running_sum(state["momentum_buffer"], direction, momentum)
        return formulas.descended(weight, direction, rate)
