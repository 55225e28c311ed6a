"""Adagrad."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tabane.ir.types import Array
from tabane.optim import formulas
from tabane.optim.optimizer import Coefficients, Group, Optimizer, check_range, zeros_for
from tabane.tensors.core import Tensor
from tabane.tensors.variables import Variable


class Adagrad(Optimizer):
    """Steps against the gradient over the root of its summed squares. Weight decay is added to the gradient."""

    def __init__(
        self,
        params: Iterable[Variable] | Iterable[Group],
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
    ) -> None:
        defaults = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps, "maximize": maximize}
        super().__init__(params, defaults | {"initial_accumulator_value": initial_accumulator_value})

    def check(self, group: Group) -> None:
        for name in ("lr", "lr_decay", "weight_decay", "initial_accumulator_value", "eps"):
            check_range(name, group[name])

    def init(self, parameter: Variable, group: Group) -> dict[str, Array]:
        return {"sum": zeros_for(parameter) + float(group["initial_accumulator_value"])}

    def coefficients(self, group: Group, step: int) -> Coefficients:
        rate = float(group["lr"]) / (1 + (step - 1) * float(group["lr_decay"]))
        return rate, float(group["eps"]), group["weight_decay"] or None, bool(group["maximize"])

    @staticmethod
    def update(weight: Tensor, gradient: Tensor, state: dict[str, Variable], *coefficients: Any) -> Tensor:
        rate, eps, decay, maximize = coefficients
        gradient = formulas.penalized(gradient, weight, decay, maximize)
        return formulas.descended(weight, formulas.adagrad(gradient, state["sum"], eps), rate)
