"""Multi-head attention."""

from __future__ import annotations

import math
from typing import Any

from tabane.ir.errors import DTypeError, ShapeError
from tabane.ir.types import FLOATS, bool_
from tabane.nn import functional as F, init
from tabane.nn.functional.arguments import check_probability, narrow, wide
from tabane.nn.layers.basic import Linear, blank
from tabane.nn.module import Module
from tabane.tensors import functions as ops
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor


class MultiheadAttention(Module):
    """Attention by `num_heads` heads, between projections in and out.

    Sequences are (length, width), or with a batch axis (length, N, width), or with `batch_first` (N, length, width).
    Keys and values have the widths `kdim` and `vdim`, by default `embed_dim`.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ValueError(
                f"MultiheadAttention needs num_heads to divide embed_dim, got {num_heads} and {embed_dim}."
            )
        check_probability("MultiheadAttention's dropout", dropout)
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = embed_dim if kdim is None else kdim, embed_dim if vdim is None else vdim
        self.dropout, self.batch_first = dropout, batch_first
        packed = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = blank((3 * embed_dim, embed_dim), dtype, device) if packed else None
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
            None if packed else blank((embed_dim, width), dtype, device) for width in (embed_dim, self.kdim, self.vdim)
        )
        self.in_proj_bias = blank(3 * embed_dim, dtype, device) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.out_proj.reset_parameters()
        for weight in (self.in_proj_weight, self.q_proj_weight, self.k_proj_weight, self.v_proj_weight):
            if weight is not None:
                init.xavier_uniform_(weight)
        for bias in (self.in_proj_bias, self.out_proj.bias):
            if bias is not None:
                init.zeros_(bias)

    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output, shaped like `query`, and the weights ([N,] [heads,] L, S), or None unless `need_weights`.

        `key_padding_mask` is ([N,] S), and `attn_mask` is (L, S) or (N·heads, L, S). Each holds floats to add, or
        True where attention is *not* allowed. `is_causal` needs no mask. With need_weights=False, the scores are
        never stored.
        """
        inputs = (query,) if query is key is value else (query, key, value)
        return self._attend(inputs, key_padding_mask, attn_mask, is_causal, need_weights, average_attn_weights)

    @compile
    def _attend(
        self, inputs: tuple[Any, ...], padding: Any, mask: Any, is_causal: bool, need_weights: bool, average: bool
    ) -> tuple[Tensor, Tensor | None]:
        q, k, v = map(self._split_heads, self._projected([ops.asarray(x) for x in inputs]))
        mask, p = self._joint_mask(padding, mask, q, k), self.dropout if self.training else 0.0
        weights = None
        if need_weights:
            weights = F.dropout(_attention_weights(q, k, mask, is_causal), p)
            heads = narrow(weights @ wide(v), v)
            weights = narrow(weights.mean(-3) if average else weights, v)
        else:
            heads = F.scaled_dot_product_attention(q, k, v, mask, p, is_causal)
        return self.out_proj(self._swapped(heads.swapaxes(-2, -3).flatten(-2))), weights

    def _swapped(self, x: Tensor) -> Tensor:
        """From the caller's order of axes to batch first, or back."""
        return x.swapaxes(0, 1) if x.ndim == 3 and not self.batch_first else x

    def _split_heads(self, x: Tensor) -> Tensor:
        x = self._swapped(x)
        return x.reshape(*x.shape[:-1], self.num_heads, self.head_dim).swapaxes(-2, -3)

    def _projected(self, inputs: list[Tensor]) -> list[Tensor]:
        given = inputs if len(inputs) == 3 else inputs * 3
        q, k, v = (self._swapped(x).shape for x in given)
        widths = self.embed_dim, self.kdim, self.vdim
        if (
            len(q) not in (2, 3)
            or len(k) != len(q)
            or (q[:-2], k[:-1]) != (k[:-2], v[:-1])
            or (q[-1], k[-1], v[-1]) != widths
        ):
            raise ShapeError(
                f"MultiheadAttention with batch_first={self.batch_first} needs a query, key and value of widths "
                f"{widths}, with one batch size and a value for each key, got {', '.join(str(x.shape) for x in given)}."
            )
        if len(inputs) == 1:
            return ops.split(F.linear(inputs[0], self.in_proj_weight, self.in_proj_bias), 3, -1)
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        weights = separate if self.in_proj_weight is None else ops.split(self.in_proj_weight, 3)
        biases = (None,) * 3 if self.in_proj_bias is None else ops.split(self.in_proj_bias, 3)
        return list(map(F.linear, inputs, weights, biases))

    def _joint_mask(self, padding: Any, mask: Any, q: Tensor, k: Tensor) -> Tensor | None:
        """Both masks as floats to add to the scores."""
        *batch, heads, queries, _ = q.shape
        keys, joint = k.shape[-2], None
        if mask is not None:
            joint = _additive("attn_mask", mask, (queries, keys), (math.prod(batch) * heads, queries, keys))
            joint = joint if joint.ndim == 2 else joint.reshape(*batch, heads, queries, keys)
        if padding is not None:
            by_key = _additive("key_padding_mask", padding, (*batch, keys)).reshape(*batch, 1, 1, keys)
            joint = by_key if joint is None else joint + by_key
        return joint


def _attention_weights(q: Tensor, k: Tensor, added: Tensor | None, is_causal: bool) -> Tensor:
    """How much each query takes from each key, (..., L, S), in float32 or wider."""
    scores = wide(q) @ wide(k).mT * q.shape[-1] ** -0.5
    if added is not None:
        scores = scores + added.astype(scores.dtype)
    if is_causal:
        queries, keys = (ops.arange(length, device=scores.device) for length in scores.shape[-2:])
        scores = ops.where(keys <= queries[:, None], scores, -math.inf)
    return ops.softmax(scores)


def _additive(name: str, given: Any, *shapes: tuple[int, ...]) -> Tensor:
    mask = ops.asarray(given)
    if mask.shape not in shapes:
        raise ShapeError(f"MultiheadAttention needs {name} of shape {' or '.join(map(str, shapes))}, got {mask.shape}.")
    if mask.dtype != bool_ and mask.dtype not in FLOATS:
        raise DTypeError(f"MultiheadAttention needs {name} of bools or floats, got {mask.dtype}; use mask != 0.")
    return ops.where(mask, -math.inf, 0.0) if mask.dtype == bool_ else mask
