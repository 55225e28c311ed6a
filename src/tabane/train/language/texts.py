"""What a language model learns from: running text, conversations, or a prepared corpus."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tabane.data import PADDING, Batch, ChatLines, Corpus, Dataset, Subset, TokenWindows, padded
from tabane.data.windows import windows_at
from tabane.ir.types import Array
from tabane.models import Tokenizer
from tabane.train.language.own_tokenizer import OwnTokenizer

WINDOW, CHAT_WINDOW = 128, 1024
_MOST_WINDOWS = 1 << 22  # that overlap; each epoch shuffles them all
_LENGTH_STEP = 32


class Examples(NamedTuple):
    training: Dataset
    validation: Dataset
    identity: dict[str, Any]  # the same for the same examples, wherever and however they are stored
    summary: str
    collate_fn: Callable[[list[Any]], Any] | None = None
    workers: int = 1


class Texts(abc.ABC):
    name: str
    usual_window = WINDOW  # for a model that is pretrained, or whose context has no limit

    @abc.abstractmethod
    def own_tokenizer(self) -> tuple[OwnTokenizer, int]:
        """The tokenizer for a new model, and the size of its vocabulary."""

    @abc.abstractmethod
    def examples(self, window: int, pretrained: Tokenizer | None) -> Examples:
        """Pairs of inputs and targets, in the tokens of a pretrained model or else of `own_tokenizer`."""


def last_held_out(dataset: Dataset, name: str, unit: str, most: int | None = None) -> tuple[Subset, Subset]:
    """The last tenth is for validation."""
    if (count := len(dataset)) < 2:
        raise ValueError(f"{name} has {count} {unit}, and training and validation need one each; give more.")
    cut = max(count * 9 // 10, count - (most or count))
    return Subset(dataset, np.arange(cut)), Subset(dataset, np.arange(cut, count))


class RunningText(Texts):
    """With `documents`, which are the corpus in pieces, a pretrained model's end token follows each."""

    def __init__(self, corpus: Corpus, documents: Sequence[str] | None = None) -> None:
        self.name, self._corpus, self._documents = corpus.name, corpus, documents

    def own_tokenizer(self) -> tuple[OwnTokenizer, int]:
        return OwnTokenizer(self._corpus.vocabulary.characters), len(self._corpus.vocabulary)

    def examples(self, window: int, pretrained: Tokenizer | None) -> Examples:
        corpus = self._corpus
        training, validation = corpus.split(window) if pretrained is None else self._tokens(window, pretrained)
        if len(training) <= window or len(validation) < 2:
            raise ValueError(
                f"{self.name} is too short: it has {len(training)} tokens for training and {len(validation)} for "
                f"validation, and needs {window + 1} and 2; give more text, or a smaller window."
            )
        identity = {
            "characters": len(corpus.tokens),
            "sha256": corpus.digest,
            "tokens": len(training) + len(validation),
        }
        summary = f"{len(corpus.tokens):,} characters"
        return Examples(SlidingWindows(training, window), TokenWindows(validation, window), identity, summary, None, 0)

    def _tokens(self, window: int, tokenizer: Tokenizer) -> Sequence[Array]:
        if self._documents is None:  # the same text is held out, whatever the tokenizer
            return [np.array(tokenizer.encode(self._corpus.vocabulary.decode(x))) for x in self._corpus.split(window)]
        end = tokenizer.end_ids[:1] or tokenizer.encode("\n", add_special_tokens=False)
        tokens = np.concatenate([[*tokenizer.encode(document), *end] for document in self._documents])
        return np.split(tokens, [len(tokens) * 9 // 10])


class SlidingWindows:
    """A window at every position, so that a short text is not cut in the same places each epoch.

    In a long one they are further apart.
    """

    def __init__(self, tokens: Array, length: int) -> None:
        self._tokens, self._length = tokens, length
        self._stride = min(length, 1 + len(tokens) // _MOST_WINDOWS)

    def __len__(self) -> int:
        return -(-(len(self._tokens) - self._length) // self._stride)

    def __getitem__(self, index: int) -> tuple[Array, ...]:
        return tuple(field[0] for field in self.read_batch(np.array([range(len(self))[index]])))

    def read_batch(self, indices: Array) -> Batch:
        return windows_at(self._tokens, indices * self._stride, self._length)


class Conversations(Texts):
    usual_window = CHAT_WINDOW

    def __init__(self, paths: Sequence[Path]) -> None:
        self.name, self._paths = " + ".join(map(str, paths)), paths

    def own_tokenizer(self) -> tuple[OwnTokenizer, int]:
        raise self._needs_a_template("a new model")

    def examples(self, window: int, pretrained: Tokenizer | None) -> Examples:
        if pretrained is None or pretrained.chat_template is None:
            raise self._needs_a_template(pretrained.name if pretrained else "a new model")
        lines = ChatLines(self._paths, pretrained, window)

        def collate(examples: list[Batch]) -> Batch:
            """Pads to one of a few lengths, since each new shape is planned anew."""
            inputs, targets = padded(examples)
            more = (0, 0), (0, min(-inputs.shape[1] % _LENGTH_STEP, window - inputs.shape[1]))
            return np.pad(inputs, more), np.pad(targets, more, constant_values=PADDING)

        identity = {"conversations": len(lines), "sha256": lines.digest}
        parts = last_held_out(lines, self.name, "conversation")
        return Examples(*parts, identity, f"{len(lines):,} conversations", collate)

    def _needs_a_template(self, model: str) -> ValueError:
        return ValueError(
            f"{self.name} holds conversations, and {model} has no chat template; use a pretrained model that has one."
        )
