"""Continuing prompts with a language model. See docs/generation.md."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

import tabane as tb
from tabane.data import Vocabulary
from tabane.models.decoding import Decoder
from tabane.models.language import LanguageModel
from tabane.models.prompts import as_list, is_several, tokens_of
from tabane.models.sampling import Sampler
from tabane.models.text_stream import TextStream
from tabane.models.tokenizer import Tokenizer
from tabane.models.transformer import Transformer


def generate(model: LanguageModel, prompt: Any, count: int, **options: Any) -> Any:
    """What follows the prompt: text if there is a `tokenizer`, and otherwise a list of ids.

    Several prompts give a list of those. The arguments are those of `stream`.
    """
    several = is_several(prompt)
    results: list[list[Any]] = [[] for _ in range(len(as_list(prompt)) if several else 1)]
    for piece in stream(model, prompt, count, **options):
        row, piece = piece if several else (0, piece)
        results[row].append(piece)
    joined = results if options.get("tokenizer") is None else ["".join(pieces) for pieces in results]
    return joined if several else joined[0]


def stream(
    model: LanguageModel,
    prompt: Any,
    count: int,
    *,
    tokenizer: Tokenizer | Vocabulary | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    stop: str | Iterable[str] = (),
    end_ids: int | Iterable[int] | None = None,
    source: Any = None,
    forget: bool = False,
) -> Iterator[Any]:
    """Up to `count` tokens that follow the prompt, each computed when it is asked for. `tb.seed` makes them repeatable.

    It yields pieces of text if there is a `tokenizer`, and otherwise ids. With several prompts it yields pairs of a
    prompt's index and such a piece.

    Args:
        prompt: text, ids or chat messages, or a list of those. None may be longer than the context.
        temperature: 0 always takes the likeliest token.
        top_k: only so many of the likeliest tokens can be drawn.
        top_p: of those, only the fewest whose probabilities add up to this share.
        stop: strings that end the text. They are left out of it.
        end_ids: tokens that do the same; by default the tokenizer's.
        source: for the encoder-decoder Transformer, what the encoder reads, in the prompt's forms. The prompt then
            starts the decoder.
        forget: lets a text outgrow the model's context, by dropping its earlier half each time. Otherwise a `count`
            that might do so is refused.
    """
    if not isinstance(model, LanguageModel):
        raise TypeError(f"generate needs a language model, got a {type(model).__name__}.")
    if not isinstance(count, int | np.integer) or count < 0:
        raise ValueError(f"generate needs a count that is a whole number, 0 or more, got {count}.")
    sampler, stops = Sampler(temperature, top_k, top_p), [stop] if isinstance(stop, str) else list(stop)
    if stops and (tokenizer is None or not all(isinstance(x, str) and x for x in stops)):
        raise ValueError(f"stop takes strings that are not empty, and needs tokenizer=; got {stops}. See also end_ids.")
    prompts = tokens_of("prompt", prompt, tokenizer, model.config)
    longest, context = max(map(len, prompts)), model.config.context
    if not forget and context and count > (room := context - longest + 1):  # the last token is never read
        raise ValueError(
            f"a prompt of {longest} tokens and {count} more would pass the model's context of {context}; ask for at "
            f"most {room}. In Python, forget=True goes on by dropping the earlier half of the text."
        )
    sources = None if source is None else tokens_of("source", source, tokenizer, model.config)
    if sources and not isinstance(model, Transformer):
        raise ValueError(f"source is for an encoder, and a {type(model).__name__} has none; put it in the prompt.")
    if sources and len(sources) != len(prompts):
        raise ValueError(f"generate needs a source for each prompt, got {len(sources)} and {len(prompts)}.")
    ends = _ends(end_ids, tokenizer, model.config.vocabulary)
    texts = [] if tokenizer is None else [TextStream(tokenizer.decode, ids, stops) for ids in prompts]
    seed = 0 if temperature == 0 else int(tb.random.randint((), 0, 2**62))
    pieces = _pieces(model, prompts, sources, int(count), sampler, seed, ends, texts)
    return pieces if is_several(prompt) else (piece for _, piece in pieces)


def _ends(given: int | Iterable[int] | None, tokenizer: Tokenizer | Vocabulary | None, vocabulary: int) -> set[int]:
    if given is None:
        return set(tokenizer.end_ids if isinstance(tokenizer, Tokenizer) else ())
    ends = set(as_list(given) if isinstance(given, Iterable) else [given])
    if not all(isinstance(x, int | np.integer) and 0 <= x < vocabulary for x in ends):
        raise ValueError(f"end_ids takes ids in the vocabulary of {vocabulary}, got {given!r:.80}; for text, use stop.")
    return ends


def _pieces(
    model: LanguageModel,
    prompts: Sequence[list[int]],
    sources: Sequence[list[int]] | None,
    count: int,
    sampler: Sampler,
    seed: int,
    end_ids: Collection[int],
    texts: Sequence[TextStream],
) -> Iterator[tuple[int, int | str]]:
    if not count:
        return
    # Each row draws for itself, so that it does not matter when the others end.
    live = {row: np.random.default_rng([seed, row]) for row in range(len(prompts))}
    with Decoder(model, prompts, count, sources) as decoder:
        for left in reversed(range(count)):
            tokens = {row: sampler.choose(decoder.logits[row], rng) for row, rng in live.items()}
            for row, token in tokens.items():
                is_last = token in end_ids or not left
                if texts:
                    text = ("" if token in end_ids else texts[row].add(token)) + (
                        texts[row].finish() if is_last else ""
                    )
                    is_last |= texts[row].stopped
                    if text:
                        yield row, text
                elif token not in end_ids:
                    yield row, token
                if is_last:
                    del live[row]
            if not live:
                return
            decoder.advance({row: tokens[row] for row in live})
