"""`tabane generate`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import tabane as tb
from tabane import models
from tabane.data import Vocabulary
from tabane.models.weight_files import CONFIG
from tabane.train.checkpoint import FILE_NAME
from tabane.train.language import load_trained
from tabane.train.language.origin import load_language_model

TOKENS = 300
TEMPERATURE = 0.8


def generate(
    name: Annotated[
        str,
        Argument(metavar="DIR|PRETRAINED", help="A run's folder, or a pretrained model's folder or name on the Hub."),
    ],
    prompt: Annotated[str, Option(help="The text to continue.", show_default="a new line")] = "",
    tokens: Annotated[int, Option(min=0, help="The most tokens to add.")] = TOKENS,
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
    is_run = (folder / FILE_NAME).exists() or (folder.is_dir() and not (folder / CONFIG).exists())
    model, tokenizer = load_trained(folder) if is_run else load_language_model(name)
    if seed is not None:
        tb.seed(seed)
    given = [{"role": "user", "content": prompt}] if chat else prompt
    # A run's model forgets, since a new one's context is a line or so.
    print_sample(model, tokenizer, given, tokens, temperature, top_k=top_k, top_p=top_p, stop=stop or (), forget=is_run)


def print_sample(
    model: models.LanguageModel,
    tokenizer: models.Tokenizer | Vocabulary,
    prompt: str | list[dict[str, str]] = "",
    tokens: int = TOKENS,
    temperature: float = TEMPERATURE,
    **options: Any,
) -> None:
    """Prints the prompt if it is text, then the continuation as it is drawn."""
    options.setdefault("forget", True)  # for the sample that ends training
    pieces = models.stream(model, prompt or "\n", tokens, tokenizer=tokenizer, temperature=temperature, **options)
    if isinstance(prompt, str):
        print(prompt, end="")
    for piece in pieces:
        print(piece, end="", flush=True)
    print()
