"""`tabane generate`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import tabane as tb
from tabane import models
from tabane.cli.encodings import as_text
from tabane.data import Vocabulary
from tabane.models.prompts import tokens_of
from tabane.models.weight_files import CONFIG
from tabane.train.checkpoint import FILE_NAME, Checkpoint
from tabane.train.language.origin import load_language_model
from tabane.train.language.trainer import trained_model

TOKENS = 300
TEMPERATURE = 0.8


def generate(
    name: Annotated[
        str,
        Argument(metavar="DIR|PRETRAINED", help="A run's folder, or a pretrained model's folder or name on the Hub."),
    ],
    prompt: Annotated[str, Option(help="The text to continue.", show_default="a new line")] = "",
    tokens: Annotated[
        int | None, Option(min=0, help="The most tokens to add.", show_default=f"{TOKENS}, or as many as fit")
    ] = None,
    temperature: Annotated[float, Option(min=0, help="0 always takes the likeliest token.")] = TEMPERATURE,
    top_k: Annotated[int | None, Option(min=1, help="Draw only from so many of the likeliest tokens.")] = None,
    top_p: Annotated[float, Option(help="Draw only from the likeliest tokens that add up to this share.")] = 1.0,
    stop: Annotated[list[str] | None, Option(help="End before this text. It may be given several times.")] = None,
    chat: Annotated[bool, Option("--chat", help="Send the prompt as a user's message, and print the reply.")] = False,
    seed: Annotated[int | None, Option(help="Makes the sample repeatable.")] = None,
) -> None:
    """Continue a prompt with a trained or pretrained model."""
    if chat and not prompt:
        raise ValueError("--chat needs a --prompt to reply to.")
    folder = Path(name).expanduser()
    if (folder / FILE_NAME).exists() or (folder.is_dir() and not (folder / CONFIG).exists()):
        model, tokenizer, is_new = trained_model(Checkpoint.load(folder), name)
    else:
        (model, tokenizer), is_new = load_language_model(name), False
    if seed is not None:
        tb.seed(seed)
    prompt, stops = as_text(prompt), list(map(as_text, stop or ()))
    given = [{"role": "user", "content": prompt}] if chat else prompt
    room = _room(model, tokenizer, given)
    # A new model's context is a line or so, and it was trained on windows that start anywhere.
    print_sample(model, tokenizer, given, tokens, temperature, forget=is_new, top_k=top_k, top_p=top_p, stop=stops)
    if is_new and room is not None and (TOKENS if tokens is None else tokens) > room:
        print(
            f"note: this model sees at most {model.config.context} tokens, and forgets earlier text.", file=sys.stderr
        )


def _room(model: models.LanguageModel, tokenizer: models.Tokenizer | Vocabulary, prompt: Any) -> int | None:
    """How many tokens can follow within the context, if there is one. The last is never read."""
    [ids] = tokens_of("prompt", prompt or "\n", tokenizer, model.config)
    return model.config.context and model.config.context - len(ids) + 1


def print_sample(
    model: models.LanguageModel,
    tokenizer: models.Tokenizer | Vocabulary,
    prompt: str | list[dict[str, str]] = "",
    tokens: int | None = None,
    temperature: float = TEMPERATURE,
    **options: Any,
) -> None:
    """Prints the prompt if it is text, then the continuation as it is drawn."""
    if tokens is None:
        tokens = TOKENS if options.get("forget") else min(TOKENS, _room(model, tokenizer, prompt) or TOKENS)
    pieces = models.stream(model, prompt or "\n", tokens, tokenizer=tokenizer, temperature=temperature, **options)
    if isinstance(prompt, str):
        print(prompt, end="")
    for piece in pieces:
        print(piece, end="", flush=True)
    print()
