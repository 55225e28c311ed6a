"""The hyperparameters of a language model's run."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

from tabane import nn, optim
from tabane.data.arguments import at_least
from tabane.optim.hidden import muon_groups
from tabane.optim.lr_scheduler import WarmupCosineLR
from tabane.train.trainer import Precision

OptimizerName = Literal["adamw", "muon"]


@dataclass(frozen=True)
class Recipe:
    """A linear warm-up and a cosine decay. Only matrices have weight decay, and not Mamba's rates."""

    steps: int = 1200
    batch: int = 12  # in each step, however many ranks and pieces it is cut into
    lr: float = 1e-3
    seed: int = 0
    optimizer: OptimizerName = "adamw"
    accumulate: int = 1  # the number of pieces on each data rank
    warmup: int = 100  # steps, but never more than a tenth of the run
    final_lr_ratio: float = 0.1
    betas: tuple[float, float] = (0.9, 0.99)
    eps: float = 1e-8
    weight_decay: float = 0.1
    max_grad_norm: float | None = 1.0
    window: int | None = None  # tokens in each example; by default it depends on the model and the texts
    precision: Precision = "float32"  # of the matrix products
    gradient_skip: bool = False

    def __post_init__(self) -> None:
        for name in ("steps", "batch", "accumulate"):
            at_least(1, name, getattr(self, name))
        at_least(0, "seed", self.seed)
        if not 0 < self.lr < math.inf:
            raise ValueError(f"lr must be positive and finite, got {self.lr}.")
        if self.batch % self.accumulate:
            raise ValueError(
                f"accumulate cuts the batch into equal pieces, and {self.accumulate} does not divide {self.batch}."
            )
        if self.optimizer not in ("adamw", "muon"):
            raise ValueError(f"optimizer must be adamw or muon, got {self.optimizer!r}.")

    def optimizer_for(self, model: nn.Module) -> optim.Optimizer:
        if self.optimizer == "adamw":
            groups = self._by_decay(model, [{"params": list(model.parameters())}])
            return optim.AdamW(groups, self.lr, self.betas, self.eps)
        groups = self._by_decay(model, muon_groups(model, None, ()))
        adamw: dict[str, Any] = {"adamw_lr": self.lr, "adamw_betas": self.betas, "adamw_eps": self.eps}
        return optim.Muon(groups, self.lr, adjust_lr_fn="match_rms_adamw", **adamw)  # so that one rate suits both

    def schedule_for(self, optimizer: optim.Optimizer) -> WarmupCosineLR:
        return WarmupCosineLR(optimizer, min(self.warmup, self.steps // 10), self.steps, self.final_lr_ratio)

    def _by_decay(self, model: nn.Module, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Each group's trained parameters, as those with weight decay and those without."""
        decays = {p: p.ndim >= 2 and not name.endswith("A_log") for name, p in model.named_parameters()}
        return [
            group | {"params": members, "weight_decay": self.weight_decay if decay else 0.0}
            for group in groups
            for decay in (True, False)
            if (members := [p for p in group["params"] if p.requires_grad and decays[p] == decay])
        ]
