"""Training a tokenizer or taking the user's, and turning sections into tokens."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

from tabane.data.corpus.cleaning import Section
from tabane.data.extras import from_extra
from tabane.data.text import read_text
from tabane.tensors.serialization import FormatError, replacing

PIPELINE = "tokenizer.json"
FEWEST_TOKENS = 257  # the bytes, and the end of a document
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
# No merge crosses these pieces. They are bounded, or training on text without spaces would take quadratic time.
_PIECES = r" ?[\p{L}\p{M}]{1,24}| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{1,16}|\s{1,32}(?!\S)|\s{1,32}"
_BATCH = 1 << 18  # characters, which the library encodes in parallel


class LoadedTokenizer(Protocol):
    """What `tabane.models.load_tokenizer` returns."""

    end_ids: tuple[int, ...]

    def save(self, folder: str | os.PathLike[str]) -> None: ...


def read_pipeline(path: Path) -> Any:
    library, source = from_extra("tokenizers", "prepare"), read_text(path)
    try:
        return library.Tokenizer.from_str(source)
    except Exception as error:  # the library raises no narrower class
        raise FormatError(f"{path} is not a {PIPELINE}: {error}.") from None


def train(texts: Iterable[str], vocab_size: int, folder: Path) -> Encoder:
    """Trains byte-level BPE, which can encode any text, and saves it."""
    library = from_extra("tokenizers", "prepare")
    splitting = library.pre_tokenizers
    pipeline = library.Tokenizer(library.models.BPE())
    pipeline.pre_tokenizer = splitting.Sequence(
        [
            splitting.Split(library.Regex(_PIECES), "isolated"),
            splitting.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    pipeline.decoder = library.decoders.ByteLevel()
    trainer = library.trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[_ENDS[0]],
        initial_alphabet=splitting.ByteLevel.alphabet(),
        show_progress=False,
    )
    pipeline.train_from_iterator(texts, trainer)
    return _saved(pipeline, _ENDS[0], folder)


def adopt(tokenizer: str | os.PathLike[str] | LoadedTokenizer, end_token: str | None, folder: Path) -> Encoder:
    """Saves a copy of the user's tokenizer."""
    if isinstance(tokenizer, str | os.PathLike):
        if not (path := Path(tokenizer).expanduser()).is_file():
            raise FileNotFoundError(f"{tokenizer} is not a file; give a {PIPELINE}, or what load_tokenizer returns.")
        pipeline = read_pipeline(path)
        return _saved(pipeline, _end_token(pipeline, end_token), folder)
    tokenizer.save(folder)
    pipeline = read_pipeline(folder / PIPELINE)
    if end_token is None and tokenizer.end_ids:
        end_token = pipeline.id_to_token(tokenizer.end_ids[0])
    return Encoder(pipeline, _end_token(pipeline, end_token))


def _end_token(pipeline: Any, given: str | None) -> str:
    if given is None:
        special = {token.content for token in pipeline.get_added_tokens_decoder().values()}
        given = next((token for token in _ENDS if token in special), None)
    if given is None:
        raise ValueError("the tokenizer has no known token to end a document with; name one with --end-token.")
    if pipeline.token_to_id(given) is None:
        raise ValueError(f"the tokenizer has no token {given!r} to end a document with; name one that it has.")
    return given


def _saved(pipeline: Any, end_token: str, folder: Path) -> Encoder:
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end_token}
    for name, text in {PIPELINE: pipeline.to_str(), "tokenizer_config.json": json.dumps(settings)}.items():
        with replacing(folder / name) as file:
            file.write_bytes(text.encode())
    return Encoder(pipeline, end_token)


class Encoder:
    """Starts each document as the tokenizer starts a text, and ends it with one end token."""

    def __init__(self, pipeline: Any, end_token: str) -> None:
        pipeline.no_padding()
        pipeline.no_truncation()
        pipeline.encode_special_tokens = True  # a text that spells one out does not end there
        self._pipeline = pipeline
        self.vocab_size: int = max(pipeline.get_vocab().values()) + 1
        self.end_id: int = pipeline.token_to_id(end_token)
        probe = pipeline.encode("a")
        self._start: list[int] = probe.ids[: len(list(itertools.takewhile(bool, probe.special_tokens_mask)))]
        [self._newline] = self._encode(["\n"])

    def encode(self, sections: Iterable[Section]) -> Iterator[list[int]]:
        for batch in _batches(sections):
            # Some tokenizers put a space before a text. After a newline, the rest of a document is spared that.
            texts = [section.text if section.first else "\n" + section.text for section in batch]
            for section, ids in zip(batch, self._encode(texts)):
                if section.first:
                    ids = self._start + ids
                elif ids[: len(self._newline)] == self._newline:
                    ids = ids[len(self._newline) :]
                else:
                    [ids] = self._encode([section.text])
                yield [*ids, self.end_id] if section.last else ids

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._pipeline.encode_batch_fast(texts, add_special_tokens=False)]


def _batches(sections: Iterable[Section]) -> Iterator[list[Section]]:
    batch, size = [], 0
    for section in sections:
        batch.append(section)
        if (size := size + len(section.text) + 64) >= _BATCH:
            yield batch
            batch, size = [], 0
    yield batch
