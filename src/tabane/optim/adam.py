"""Adam and AdamW."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, ClassVar

from tabane.ir.types import Array
from tabane.optim.optimizer import Coefficients, Group, Optimizer, check_range, without_dust, zeros_for
from tabane.tensors import functions as ops
from tabane.tensors.core import Tensor
from tabane.tensors.variables import Variable


class Adam(Optimizer):
    """Steps against the running mean of the gradient over its root mean square. Weight decay adds to the gradient."""

    _decoupled: ClassVar[bool] = False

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
    ) -> None:
        defaults: Group = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"amsgrad": amsgrad, "maximize": maximize})

    def check(self, group: Group) -> None:
        for name in ("lr", "eps", "weight_decay"):
            check_range(name, group[name])
        if not isinstance(group["betas"], tuple | list) or len(group["betas"]) != 2:
            raise ValueError(f"betas must be a pair of numbers, got {group['betas']!r}.")
        for beta in group["betas"]:
            check_range("each of betas", beta, below=1)

    def init(self, parameter: Variable, group: Group) -> dict[str, Array]:
        names = ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * bool(group["amsgrad"])
        return {name: zeros_for(parameter) for name in names}

    def coefficients(self, group: Group, step: int) -> Coefficients:
        # Both bias corrections fold into the rate and eps, which leaves the kernel one root and one division.
        lr, decay, (beta1, beta2) = float(group["lr"]), group["weight_decay"], map(float, group["betas"])
        root = math.sqrt(1 - beta2**step)
        rate, eps = lr * root / (1 - beta1**step), float(group["eps"]) * root
        penalty = decay if decay and not self._decoupled else None
        shrink = 1 - lr * decay if decay and self._decoupled else None
        return rate, eps, 1 - beta1, beta2, 1 - beta2, penalty, shrink, bool(group["amsgrad"]), bool(group["maximize"])

    @staticmethod
    def update(weight: Tensor, gradient: Tensor, state: dict[str, Variable], *coefficients: Any) -> Tensor:
        rate, eps, share1, beta2, share2, penalty, shrink, amsgrad, maximize = coefficients
        if maximize:
            gradient = -gradient
        if penalty is not None:
            gradient = gradient + weight * penalty
        if shrink is not None:
            weight = weight * shrink
        mean, square = state["exp_avg"], state["exp_avg_sq"]
        mean.assign(without_dust(mean + (gradient - mean) * share1))
        square.assign(square * beta2 + gradient * share2 * gradient)
        if amsgrad:
            square = state["max_exp_avg_sq"].assign(ops.maximum(state["max_exp_avg_sq"], square))
        return ops.subtract(weight, mean * rate / (ops.sqrt(square) + eps))


class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly, by lr·weight_decay a step."""

    _decoupled = True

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
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize)
