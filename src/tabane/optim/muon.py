"""Muon, with AdamW for the parameters that are not hidden matrices."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

from tabane.ir.types import Array
from tabane.nn.module import Module
from tabane.optim import formulas
from tabane.optim.adam import Adam
from tabane.optim.hidden import muon_groups
from tabane.optim.newton_schulz import PUBLISHED, Iteration, orthogonalized_all
from tabane.optim.optimizer import Coefficients, Group, Member, Optimizer, check_count, check_range, zeros_for
from tabane.tensors.core import Tensor
from tabane.tensors.variables import Variable

_ADJUSTMENTS = (None, "original", "match_rms_adamw")


class _MatrixStep(NamedTuple):
    rate: float
    shrink: float | None
    momentum: formulas.Shares
    nesterov: bool
    stacked: bool
    transposed: bool
    adjustment: str | None
    iteration: Any


class Muon(Optimizer):
    """Steps each matrix against its momentum, with the singular values moved near 1. Start from `Muon.for_model`.

    The Newton–Schulz iteration is in float32, or with bfloat16 products if `step()` is called under `tb.autocast`.
    Weight decay shrinks the weights directly, as in AdamW. A parameter group may also have these keys:

    - `use_muon`: if False, the group is AdamW's, and has its settings, by default those of the `adamw_` arguments.
    - `stacked`: if True, the last two axes are a matrix, as in a stack of experts. If False, all axes after the first
      are its columns, as in a convolution. A parameter with three axes could be either, so its group must say.
    - `transposed`: if True, the rows are the layer's inputs, not its outputs.

    Args:
        adjust_lr_fn: the step is scaled by √max(1, outputs / inputs). "match_rms_adamw" scales it by
            0.2·√max(outputs, inputs) instead, so that AdamW's learning rate and weight decay suit it.
    """

    needs_whole_weights = True

    def __init__(
        self,
        params: Iterable[Variable] | Iterable[Group],
        lr: float = 0.02,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = PUBLISHED[:3],
        eps: float = PUBLISHED.eps,
        ns_steps: int = PUBLISHED.steps,
        adjust_lr_fn: str | None = None,
        *,
        adamw_lr: float = 3e-4,
        adamw_betas: tuple[float, float] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        adamw_weight_decay: float = 0.0,
    ) -> None:
        if isinstance(params, Module):
            raise TypeError("Muon needs Parameters or groups of them, got a Module; use Muon.for_model(model).")
        adamw: Group = {"lr": adamw_lr, "betas": adamw_betas, "eps": adamw_eps, "weight_decay": adamw_weight_decay}
        self._adamw = adamw | {"amsgrad": False, "maximize": False, "decoupled_weight_decay": True, "use_muon": False}
        Adam.check(self._adamw)
        defaults: Group = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        defaults |= {"ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}
        super().__init__(params, defaults | {"use_muon": True, "stacked": None, "transposed": False})

    @classmethod
    def for_model(
        cls,
        model: Module,
        *,
        head: Module | None = None,
        adamw: Iterable[Module | Variable] = (),
        **settings: Any,
    ) -> Self:
        """Muon for the matrices of a model's linear, convolutional, recurrent, attention and expert layers.

        AdamW gets the rest, in the last group: embeddings, the head, gains, biases, routers, the first convolution,
        depthwise ones, and Parameters that belong to no such layer.

        Args:
            head: the output layer. By default it is the one that the model's `head_name` names, or else its last
                linear or convolutional layer.
            adamw: further Modules and Parameters for AdamW.
            settings: the constructor's.
        """
        return cls(muon_groups(model, head, adamw), **settings)

    def _defaults_for(self, group: Mapping[str, Any]) -> Group:
        return self.defaults if group.get("use_muon", True) else self._adamw

    def check(self, group: Group) -> None:
        if not group["use_muon"]:
            return Adam.check(group)
        for name in ("lr", "weight_decay", "eps"):
            check_range(name, group[name])
        check_range("momentum", group["momentum"], below=1)
        check_count("ns_steps", group["ns_steps"])
        match group["ns_coefficients"]:
            case [numbers.Real(), numbers.Real(), numbers.Real()]:
                pass
            case other:
                raise ValueError(f"ns_coefficients must be three numbers, got {other!r}.")
        if group["adjust_lr_fn"] not in _ADJUSTMENTS:
            raise ValueError(f"adjust_lr_fn must be one of {_ADJUSTMENTS}, got {group['adjust_lr_fn']!r}.")
        for p in group.get("params", ()):
            if p.ndim < 2 or not p.size:
                raise ValueError(
                    f"Muon updates matrices, got a Parameter of shape {p.shape}; use Muon.for_model(model), "
                    "or put it in a group with 'use_muon': False, which AdamW updates."
                )
            if p.ndim == 3 and group["stacked"] is None:
                raise ValueError(
                    f"Muon cannot tell whether shape {p.shape} is a stack of matrices or a convolution's weight; "
                    "use Muon.for_model(model), or give its group 'stacked': True or False."
                )

    def init(self, parameter: Variable, group: Group) -> dict[str, Array]:
        return {"momentum_buffer": zeros_for(parameter)} if group["use_muon"] else Adam.init(parameter, group)

    def coefficients(self, group: Group, step: int) -> Coefficients:
        if not group["use_muon"]:
            return Adam.coefficients(group, step)
        lr, decay = float(group["lr"]), group["weight_decay"]
        a, b, c = map(float, group["ns_coefficients"])
        return _MatrixStep(
            lr,
            1 - lr * decay if decay else None,
            formulas.shares(group["momentum"]),
            bool(group["nesterov"]),
            bool(group["stacked"]),
            bool(group["transposed"]),
            group["adjust_lr_fn"],
            Iteration(a, b, c, float(group["eps"]), int(group["ns_steps"])),
        )

    @classmethod
    def update_all(cls, members: list[Member]) -> list[Tensor]:
        weights: dict[int, Tensor] = {}
        alike: dict[int, dict[int, Member]] = {}
        for index, member in enumerate(members):
            if isinstance(member.coefficients, _MatrixStep):
                alike.setdefault(id(member.coefficients), {})[index] = member
            else:
                weights[index] = Adam.update(member.weight, member.gradient, member.state, *member.coefficients)
        for each in alike.values():
            weights.update(zip(each, _updated_matrices(list(each.values()))))
        return [weights[index] for index in range(len(members))]


def _updated_matrices(members: list[Member]) -> list[Tensor]:
    step: _MatrixStep = members[0].coefficients
    directions = orthogonalized_all([_momentum(member, step) for member in members], step.iteration)
    return [
        formulas.descended(weight, direction.reshape(weight.shape) * _scale(direction, step), step.rate, step.shrink)
        for (weight, *_), direction in zip(members, directions)
    ]


def _momentum(member: Member, step: _MatrixStep) -> Tensor:
    """As a stack of matrices."""
    rule = formulas.looking_ahead if step.nesterov else formulas.running_mean
    mean = rule(member.state["momentum_buffer"], member.gradient, step.momentum)
    return mean.reshape(-1, *mean.shape[-2:]) if step.stacked else mean.reshape(1, len(mean), -1)


def _scale(matrices: Tensor, step: _MatrixStep) -> float:
    _, rows, columns = matrices.shape
    if step.adjustment == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(max(1, columns / rows if step.transposed else rows / columns))
