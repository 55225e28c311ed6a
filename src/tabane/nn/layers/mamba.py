"""Mamba's mixer (Gu and Dao, 2023)."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from tabane.ir.errors import ShapeError
from tabane.ir.types import widened
from tabane.nn import functional as F, init
from tabane.nn.functional.arguments import check_sizes, narrow, wide
from tabane.nn.layers.basic import Identity, Linear, blank
from tabane.nn.layers.normalization import RMSNorm
from tabane.nn.module import Module
from tabane.tensors import functions as ops, random
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor

_FIRST_STEPS = 0.001, 0.1  # each channel's step starts log-uniform between these


class MambaState(NamedTuple):
    """All that a Mamba layer remembers of the positions so far."""

    window: Tensor  # (..., conv_width - 1, channels): the convolution's latest inputs
    scan: Tensor  # (..., channels, state_size), in float32 or wider


class _ShortConvolution(Module):
    """A depthwise Conv1d without padding, for sequences (..., L, channels). Its few taps fuse with what follows."""

    def __init__(self, channels: int, taps: int, bias: bool, device: Any, dtype: Any) -> None:
        self.channels, self.taps = channels, taps
        self.weight = blank((channels, 1, taps), dtype, device)
        self.bias = blank(channels, dtype, device) if bias else None

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.taps)
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor) -> Tensor:
        x, length = wide(input), input.shape[-2] - self.taps + 1
        taps = ops.unstack(self.weight.squeeze(1), axis=1)
        # Unlike an index, a split has fixed bounds, so that each shift is only an offset.
        first, *others = (ops.split(x, [i, i + length], -2)[1] * tap for i, tap in enumerate(taps))
        y = sum(others, first)
        return narrow(y if self.bias is None else y + self.bias, input)


class Mamba(Module):
    """A causal layer from (..., L, width) to the same, whose time and memory are linear in L.

    It has `expand` · width channels, each with a state of `state_size` numbers, and the keys of transformers'
    MambaMixer.

    Args:
        step_rank: the rank of the projection that gives each channel's step; by default width / 16, rounded up.
        bias: whether the projections in and out have one.
        inner_norm_eps: if given, the step, B and C each pass an RMSNorm, as in Jamba.
    """

    def __init__(
        self,
        width: int,
        *,
        state_size: int = 16,
        expand: int = 2,
        conv_width: int = 4,
        step_rank: int | None = None,
        bias: bool = False,
        conv_bias: bool = True,
        inner_norm_eps: float | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        rank = math.ceil(width / 16) if step_rank is None else step_rank
        check_sizes("Mamba", width=width, state_size=state_size, expand=expand, conv_width=conv_width, step_rank=rank)
        channels = expand * width
        self.width, self.channels, self.state_size, self.step_rank = width, channels, state_size, rank
        self.in_proj = Linear(width, 2 * channels, bias, device, dtype)
        self.conv1d = _ShortConvolution(channels, conv_width, conv_bias, device, dtype)
        self.x_proj = Linear(channels, rank + 2 * state_size, False, device, dtype)
        self.dt_proj = Linear(rank, channels, True, device, dtype)
        self.out_proj = Linear(channels, width, bias, device, dtype)
        self.dt_layernorm, self.b_layernorm, self.c_layernorm = (
            Identity() if inner_norm_eps is None else RMSNorm(size, inner_norm_eps, device=device, dtype=dtype)
            for size in (rank, state_size, state_size)
        )
        self.A_log = blank((channels, state_size), widened(self.in_proj.weight.dtype), device)
        self.D = blank(channels, self.A_log.dtype, device)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for child in self.children():
            if not isinstance(child, Identity):
                child.reset_parameters()  # type: ignore[attr-defined]
        place: dict[str, Any] = {"dtype": self.D.dtype, "device": self.D.device}
        steps = ops.exp(random.uniform(self.channels, *map(math.log, _FIRST_STEPS), **place))
        assert self.dt_proj.bias is not None
        self.dt_proj.bias.assign(ops.log(ops.expm1(steps)))  # the inverse of softplus
        self.A_log.assign(ops.broadcast_to(ops.log(ops.arange(1, self.state_size + 1, **place)), self.A_log.shape))
        init.ones_(self.D)

    def _state_shapes(self, *batch_shape: int) -> tuple[tuple[int, ...], ...]:
        return (*batch_shape, self.conv1d.taps - 1, self.channels), (*batch_shape, self.channels, self.state_size)

    def initial_state(self, *batch_shape: int) -> MambaState:
        """The state before the first position, for inputs (*batch_shape, L, width)."""
        (window, scan), dtype, device = self._state_shapes(*batch_shape), self.conv1d.weight.dtype, self.D.device
        return MambaState(ops.zeros(window, dtype, device), ops.zeros(scan, widened(dtype), device))

    @compile
    def forward(self, input: Any) -> Tensor:
        x = ops.asarray(input)
        return self.extend(x, self.initial_state(*x.shape[:-2]))[0]

    @compile
    def extend(self, input: Any, state: MambaState) -> tuple[Tensor, MambaState]:
        """The output for the next positions, and the state after them. Any split of a sequence gives one result."""
        tokens = ops.asarray(input)
        self._check(tokens, state)
        x, gate = ops.split(self.in_proj(tokens), 2, -1)
        history = ops.concat([state.window, x], -2)
        x = F.silu(self.conv1d(history))
        step, b, c = ops.split(self.x_proj(x), [self.step_rank, self.step_rank + self.state_size], -1)
        delta = F.softplus(wide(self.dt_proj(self.dt_layernorm(step))))
        rates = -ops.exp(wide(self.A_log))
        y, scan = ops.selective_scan(wide(x), delta, rates, self.b_layernorm(b), self.c_layernorm(c), state.scan)
        y = narrow((y + wide(x) * self.D) * F.silu(wide(gate)), x)
        return self.out_proj(y), MambaState(history[..., tokens.shape[-2] :, :], scan)

    def _check(self, x: Tensor, state: MambaState) -> None:
        if x.ndim < 2 or x.shape[-1] != self.width or not x.size:
            raise ShapeError(f"Mamba needs an input (..., length, {self.width}) that is not empty, got {x.shape}.")
        found, expected = tuple(part.shape for part in state), self._state_shapes(*x.shape[:-2])
        if found != expected:
            raise ShapeError(
                f"Mamba needs a state of shapes {expected} for an input {x.shape}, got {found}; "
                "start from initial_state(*x.shape[:-2])."
            )
