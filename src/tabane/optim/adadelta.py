"""Adadelta."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tabane.ir.types import Array
from tabane.optim import formulas
from tabane.optim.optimizer import Coefficients, Group, Optimizer, check_range, zeros_for
from tabane.tensors.core import Tensor
from tabane.tensors.variables import Variable


class Adadelta(Optimizer):
    """Scales the gradient by the root mean square of past steps over its own. Weight decay is added to the gradient."""

    def __init__(
        self,
        params: Iterable[Variable] | Iterable[Group],
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay, "maximize": maximize})

    def check(self, group: Group) -> None:
        for name in ("lr", "eps", "weight_decay"):
            check_range(name, group[name])
        check_range("rho", group["rho"], below=1)

    def init(self, parameter: Variable, group: Group) -> dict[str, Array]:
        return {name: zeros_for(parameter) for name in ("square_avg", "acc_delta")}

    def coefficients(self, group: Group, step: int) -> Coefficients:
        rho, decay = formulas.shares(group["rho"]), group["weight_decay"] or None
        return float(group["lr"]), rho, float(group["eps"]), decay, bool(group["maximize"])

    @staticmethod
    def update(weight: Tensor, gradient: Tensor, state: dict[str, Variable], *coefficients: Any) -> Tensor:
        rate, rho, eps, decay, maximize = coefficients
        gradient = formulas.penalized(gradient, weight, decay, maximize)
        return formulas.descended(
            weight, formulas.adadelta(gradient, state["square_avg"], state["acc_delta"], rho, eps), rate
        )
