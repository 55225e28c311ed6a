"""Mixtures of experts, and their gate."""

from __future__ import annotations

import math
from typing import Any

from tabane.ir.errors import ShapeError
from tabane.nn import functional as F, init
from tabane.nn.functional.arguments import check_sizes, narrow
from tabane.nn.functional.routing import Routing, route
from tabane.nn.layers.basic import blank
from tabane.nn.module import Module
from tabane.tensors import functions as ops
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor
from tabane.tensors.variables import Parameter


def _as_in_linear(weight: Parameter) -> None:
    bound = 1 / math.sqrt(weight.shape[-1])
    init.uniform_(weight, -bound, bound)


class TopKGate(Module):
    """Chooses `top_k` of the `experts` for each token (..., width), in float32 even under `tb.autocast`.

    Args:
        noisy: in training, adds normal noise of a learned size to the scores. The weights then start at zero.
        normalize: a token's weights sum to 1. Otherwise they are its chosen experts' shares of a softmax over all,
            which is what lets a gate with top_k=1 learn from the output.
    """

    def __init__(
        self,
        width: int,
        experts: int,
        top_k: int,
        *,
        noisy: bool = False,
        normalize: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        check_sizes("TopKGate", width=width, experts=experts, top_k=top_k)
        if top_k > experts:
            raise ValueError(f"TopKGate needs a top_k of at most its {experts} experts, got {top_k}.")
        self.width, self.experts, self.top_k, self.noisy, self.normalize = width, experts, top_k, noisy, normalize
        self.weight = blank((experts, width), dtype, device)
        self.noise_weight = blank((experts, width), dtype, device) if noisy else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.noise_weight is None:
            _as_in_linear(self.weight)
        else:
            init.zeros_(self.weight)
            init.zeros_(self.noise_weight)

    def forward(self, input: Any) -> Routing:
        x = ops.asarray(input)
        if x.shape[-1:] != (self.width,):
            raise ShapeError(f"TopKGate needs tokens (..., {self.width}), got {x.shape}.")
        return route(x, self.weight, self.noise_weight if self.training else None, self.top_k, self.normalize)


class MixtureOfExperts(Module):
    """A feed-forward layer in which each token (..., width) passes through the `top_k` experts that a gate chooses.

    Expert e is the SwiGLU `w2[e] @ (silu(w1[e] @ x) * (w3[e] @ x))`. Only the chosen experts are computed, and no token
    is dropped. Gives the output and the Routing, which `F.load_balancing_loss` and its like take. `noisy` and
    `normalize` are the `TopKGate`'s.
    """

    def __init__(
        self,
        width: int,
        hidden: int,
        experts: int,
        top_k: int,
        *,
        noisy: bool = False,
        normalize: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        check_sizes("MixtureOfExperts", hidden=hidden)
        self.hidden = hidden
        self.gate = TopKGate(width, experts, top_k, noisy=noisy, normalize=normalize, device=device, dtype=dtype)
        self.w1 = blank((experts, hidden, width), dtype, device)
        self.w2 = blank((experts, width, hidden), dtype, device)
        self.w3 = blank((experts, hidden, width), dtype, device)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.gate.reset_parameters()
        for weight in (self.w1, self.w2, self.w3):
            _as_in_linear(weight)

    @compile
    def forward(self, input: Any) -> tuple[Tensor, Routing]:
        x = ops.asarray(input)
        routing = self.gate(x)

        def project(rows: Tensor, weight: Tensor) -> Tensor:
            return ops.grouped_matmul(rows, weight.mT, routing.choices)

        copies = ops.broadcast_to(x[..., None, :], (*routing.choices.shape, x.shape[-1]))
        outputs = project(F.silu(project(copies, self.w1)) * project(copies, self.w3), self.w2)
        return narrow((outputs * routing.weights[..., None]).sum(-2), outputs), routing
