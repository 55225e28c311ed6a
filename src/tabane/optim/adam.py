"""Adam and AdamW."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tabane.ir.types import Array
from tabane.optim import formulas
from tabane.optim.optimizer import Coefficients, Group, Optimizer, check_range, zeros_for
from tabane.tensors.core import Tensor
from tabane.tensors.variables import Variable


class Adam(Optimizer):
    """Steps against the running mean of the gradient over its root mean square. Weight decay adds to the gradient."""

    def __init__(
        self,
        params: Iterable[Variable] | Iterable[Group],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        defaults: Group = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        super().__init__(params, defaults | {"maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay})

    @staticmethod
    def check(group: Group) -> None:
        for name in ("lr", "eps", "weight_decay"):
            check_range(name, group[name])
        if not isinstance(group["betas"], tuple | list) or len(group["betas"]) != 2:
            raise ValueError(f"betas must be a pair of numbers, got {group['betas']!r}.")
        for beta in group["betas"]:
            check_range("each of betas", beta, below=1)

    @staticmethod
    def init(parameter: Variable, group: Group) -> dict[str, Array]:
        names = ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * bool(group["amsgrad"])
        return {name: zeros_for(parameter) for name in names}

    @staticmethod
    def coefficients(group: Group, step: int) -> Coefficients:
        lr, decay, (beta1, beta2) = float(group["lr"]), group["weight_decay"], map(float, group["betas"])
        rate, eps = formulas.adam_corrected(lr, beta1, beta2, float(group["eps"]), step)
        penalty = decay if decay and not group["decoupled_weight_decay"] else None
        shrink = 1 - lr * decay if decay and group["decoupled_weight_decay"] else None
        betas = map(formulas.shares, (beta1, beta2))
        return rate, eps, *betas, penalty, shrink, bool(group["amsgrad"]), bool(group["maximize"])

    @staticmethod
    def update(weight: Tensor, gradient: Tensor, state: dict[str, Variable], *coefficients: Any) -> Tensor:
        rate, eps, beta1, beta2, penalty, shrink, amsgrad, maximize = coefficients
        gradient = formulas.penalized(gradient, weight, penalty, maximize)
        peak = state["max_exp_avg_sq"] if amsgrad else None
        direction = formulas.adam(gradient, state["exp_avg"], state["exp_avg_sq"], beta1, beta2, eps, peak)
        return formulas.descended(weight, direction, rate, shrink)


class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly, by lr·weight_decay a step."""

    def __init__(
        self,
        params: Iterable[Variable] | Iterable[Group],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True)
