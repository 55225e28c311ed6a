"""A stream of tokens as examples for a language model."""

from __future__ import annotations

from typing import Any

import numpy as np

from tabane.data.arguments import at_least
from tabane.data.datasets import digest_of
from tabane.data.parts import Parts
from tabane.data.shards import Shards
from tabane.data.windows import Batch, windows_at
from tabane.ir.types import Array


class TokenWindows:
    """Consecutive windows of `length` tokens, as (inputs, targets), where the targets are the next tokens.

    The tokens are an array, or the records of `Shards` end to end. A window never needs two shards: the last of each is
    padded, with targets of -100. So every token but a shard's first is a target once.
    """

    def __init__(self, tokens: Shards | Array, length: int) -> None:
        self.length = at_least(1, "length", length)
        self._tokens = tokens if isinstance(tokens, Shards) else np.asarray(tokens)
        dtype, shape = self._tokens.dtype, self._tokens.shape
        if dtype.kind not in "iu" or len(shape) != 1:
            raise ValueError(f"TokenWindows needs integers with one axis, got {dtype} of shape {shape}.")
        if isinstance(self._tokens, Shards):
            counts = [shard.rows * (shape[0] or 1) for shard in self._tokens.manifest.shards]
        else:
            counts = [len(self._tokens)]
        self._parts = Parts(-(-max(count - 1, 0) // self.length) for count in counts)
        self.blocks = self._parts.sizes if getattr(tokens, "blocks", None) else None
        self.digest = digest_of(getattr(tokens, "digest", counts), self.length)

    def __len__(self) -> int:
        return self._parts.total

    def __getitem__(self, index: int) -> Batch:
        inputs, targets = self.read_batch([index])
        return inputs[0], targets[0]

    def read_batch(self, indices: Any) -> Batch:
        pairs = self._parts.gather(indices, self._pairs)
        return pairs[:, 0].copy(), pairs[:, 1].copy()

    def fetch(self, number: int) -> Array:
        """The tokens of one shard."""
        return self._tokens.rows(number).reshape(-1) if isinstance(self._tokens, Shards) else self._tokens

    def _pairs(self, number: int, windows: Array) -> Array:
        return np.stack(windows_at(self.fetch(number), windows * self.length, self.length), axis=1)
