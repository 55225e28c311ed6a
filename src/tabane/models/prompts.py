"""The forms that a prompt may take: text, token ids, chat messages, or a list of those."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tabane import Tensor
from tabane.data import Vocabulary
from tabane.models.language import LanguageConfig
from tabane.models.tokenizer import Tokenizer


def as_list(x: Any) -> Any:
    return x.tolist() if isinstance(x, Tensor | np.ndarray) else list(x) if isinstance(x, tuple | range) else x


def is_several(given: Any) -> bool:
    items = as_list(given)
    return isinstance(items, list) and bool(items) and isinstance(as_list(items[0]), str | list)


def tokens_of(
    what: str, given: Any, tokenizer: Tokenizer | Vocabulary | None, config: LanguageConfig
) -> list[list[int]]:
    """The ids of each prompt, which are known to fit the model."""
    if not is_several(given):
        return [_checked(f"the {what}", _encoded(given, tokenizer), config)]
    return [_checked(f"{what} {i}", _encoded(each, tokenizer), config) for i, each in enumerate(as_list(given))]


def _encoded(prompt: Any, tokenizer: Tokenizer | Vocabulary | None) -> Any:
    prompt = as_list(prompt)
    if isinstance(prompt, str):
        if tokenizer is None:
            raise ValueError("generate needs tokenizer= to read text; see load_tokenizer.")
        return as_list(tokenizer.encode(prompt))
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], Mapping):
        if not isinstance(tokenizer, Tokenizer):
            raise ValueError("chat messages need a pretrained model's tokenizer, with its chat template.")
        return tokenizer.chat(prompt)
    return prompt


def _checked(name: str, ids: Any, config: LanguageConfig) -> list[int]:
    if not isinstance(ids, list) or not all(isinstance(x, int | np.integer) for x in ids):
        raise TypeError(f"{name} must be text, a list of integer ids or a list of chat messages, got {ids!r:.80}.")
    if not ids:
        raise ValueError(f"{name} is empty, and needs at least one token.")
    if config.context is not None and len(ids) > config.context:
        raise ValueError(f"{name} has {len(ids)} tokens, past the model's context of {config.context}; shorten it.")
    if wrong := [x for x in ids if not 0 <= x < config.vocabulary]:
        raise ValueError(f"{name} has the id {wrong[0]}, outside the model's vocabulary of {config.vocabulary}.")
    return list(map(int, ids))
