"""Feeding a language model sequences that grow a token at a time, through its cache."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

import tabane as tb
from tabane import Tensor
from tabane.ir.types import Array, widened
from tabane.models.cache import Cache, Pass, Remembering, Room
from tabane.models.language import LanguageModel, evaluating
from tabane.models.transformer import Transformer
from tabane.runtime import cache as bounded

# Each shape costs a trace and a plan, so sizes are rounded to a few.
_LEAST_CAPACITY = 512
_LEAST_PIECE, _LARGEST_PIECE = 16, 512  # of a prompt that may be padded
_EXACT_PIECES = (256, 64, 16, 4, 1)  # of one that may not

# A trace belongs to one Cache, so the next call reuses it. For a larger one, tracing is the least of the costs.
_IDLE_CACHES, _IDLE_BYTES = 4, 2**28
_idle: weakref.WeakKeyDictionary[LanguageModel, bounded.Cache[Any, Cache]] = weakref.WeakKeyDictionary()


def _rounded(size: int, least: int, most: float) -> int:
    return int(min(max(1 << (size - 1).bit_length(), least), most))


def _pass(cache: Cache, ids: Tensor, starts: Tensor, row: Tensor | None, source_lengths: Tensor | None) -> Pass:
    return Pass(starts[:, None] + tb.arange(ids.shape[1], device=ids.device), cache, row, None, source_lengths)


@tb.compile(atomic=True)
def _extend(model: LanguageModel, cache: Cache, ids: Tensor, last: Tensor, *place: Any) -> Tensor:
    """Adds ids (rows, length) to the cache, and gives the logits after those at `last`."""
    features = model.features(ids, _pass(cache, ids, *place))
    if ids.shape[1] == 1:
        return model.logits(features[:, 0])
    # Indexing would add a check, and nothing before a check is overwritten in place.
    is_last = tb.arange(ids.shape[1], device=ids.device) == last
    return model.logits(tb.where(is_last[:, None], features, 0.0).sum(1).astype(features.dtype))


@tb.compile(atomic=True)
def _remember(model: Transformer, cache: Cache, ids: Tensor, *place: Any) -> None:
    model.remember(ids, _pass(cache, ids, *place))


class Decoder:
    """A context manager that holds a Cache with a row for each prompt. `logits` are those of each row's next token.

    When a row outgrows the context, the model keeps the later half and reads it again, so a token still takes constant
    time on average.
    """

    logits: Array

    def __init__(
        self, model: LanguageModel, prompts: Sequence[list[int]], count: int, sources: Sequence[list[int]] | None
    ) -> None:
        self._model, self._modules, self._sources = model, list(model.modules()), sources
        self._seen = [list(prompt) for prompt in prompts]
        self._context = model.config.context or math.inf
        self._starts = np.zeros(len(prompts), np.int64)  # where each row's next token goes
        self._source_lengths = np.zeros_like(self._starts) if isinstance(model, Transformer) else None
        longest_source = max(map(len, sources)) if sources else self._context
        self._room = Room(
            len(prompts),
            _rounded(max(map(len, prompts)) + count, _LEAST_CAPACITY, self._context),
            _rounded(int(longest_source), _LEAST_CAPACITY, self._context) if isinstance(model, Transformer) else 0,
        )
        shapes = {x: tuple(x.cache_shapes(self._room)) for x in self._modules if isinstance(x, Remembering)}
        self._can_pad = not any(layer.recurrent for layer in shapes)
        self._device, self._dtype = model.lm_head.weight.device, widened(model.lm_head.weight.dtype)
        self._key = (*shapes.items(), self._dtype, self._device)
        self._idle = _idle.setdefault(model, bounded.Cache(_IDLE_CACHES))
        idle = self._idle.pop(self._key, None)
        self._cache = idle or Cache(shapes, self._dtype, self._device)

    def __enter__(self) -> Self:
        tb.eval(list(self._model.parameters()))  # weights that are still lazy would get a plan of their own
        self.logits = np.stack([self._read(row) for row in range(self._room.rows)])
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        if error in (None, GeneratorExit) and self._cache.nbytes <= _IDLE_BYTES:  # after an error it may hold NaN
            self._idle.put(self._key, self._cache)

    def advance(self, tokens: dict[int, int]) -> None:
        """Adds a token to some rows. The others are finished for good."""
        ids, starts = np.zeros((self._room.rows, 1), np.int64), np.zeros_like(self._starts)
        stale = [row for row, token in tokens.items() if self._note(row, token)]
        if current := [row for row in tokens if row not in stale]:
            ids[current, 0], starts[current] = [tokens[row] for row in current], self._starts[current]
            self.logits = self._logits(ids, 0, starts, None)
            self._starts[current] += 1
        if stale:
            self.logits = self.logits.copy()
            self.logits[stale] = [self._read(row) for row in stale]

    def _note(self, row: int, token: int) -> bool:
        """Returns whether the row must be read anew."""
        seen = self._seen[row]
        seen.append(token)
        if len(seen) > self._context:
            del seen[: -(int(self._context) // 2 + 1)]
            return True
        return self._encoded_count(len(seen)) != self._encoded_count(len(seen) - 1)

    def _encoded_count(self, length: int) -> int:
        return self._model.encoded_count(length) if isinstance(self._model, Transformer) and not self._sources else 0

    def _read(self, row: int) -> Array:
        """Fills a row from position 0, a piece at a time, and gives its logits."""
        cut = self._encoded_count(len(self._seen[row]))
        source, tokens = self._sources[row] if self._sources else self._seen[row][:cut], self._seen[row][cut:]
        if self._source_lengths is not None:
            self._source_lengths[row] = len(source)
        if source:
            size = _rounded(len(source), _LEAST_PIECE, self._room.source_positions)
            self._call(_remember, [_padded(source, size)], np.zeros(1, np.int64), row)
        start = 0
        while left := len(tokens) - start:
            if self._can_pad:
                size = _rounded(left, _LEAST_PIECE, min(_LARGEST_PIECE, self._room.positions - start))
            else:
                size = next(size for size in _EXACT_PIECES if size <= left)
            piece = tokens[start : start + size]
            logits = self._logits(_padded(piece, size), len(piece) - 1, np.array([start]), row)
            start += len(piece)
        self._starts[row] = start
        found: Array = logits[0]
        return found

    def _logits(self, ids: Array, last: int, starts: Array, row: int | None) -> Array:
        logits = np.asarray(self._call(_extend, [ids, np.array([last])], starts, row), self._dtype)
        if not np.isfinite(logits).all():
            raise FloatingPointError("the model's logits are not finite; its weights have diverged.")
        return logits

    def _call(self, function: Any, operands: list[Array], starts: Array, row: int | None) -> Any:
        row, lengths = None if self._room.rows == 1 else row, self._source_lengths
        place = starts, row, lengths if lengths is None or row is None else lengths[[row]]
        tensors = [None if x is None else tb.tensor(x, device=self._device) for x in (*operands, *place)]
        with tb.no_grad(), evaluating(self._modules):
            return function(self._model, self._cache, *tensors)


def _padded(tokens: list[int], size: int) -> Array:
    """Attention is causal, and later tokens overwrite the padding's keys, so it changes nothing."""
    return np.array([tokens + [0] * (size - len(tokens))])
