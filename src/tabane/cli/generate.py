"""`tabane generate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import tabane as tb
from tabane import models
from tabane.data import Vocabulary
from tabane.train import Checkpoint

TOKENS = 300
TEMPERATURE = 0.8


def generate(
    folder: Annotated[Path, Argument(metavar="DIR", help="A folder that `tabane train` wrote.")],
    prompt: Annotated[str, Option(help="The text to continue.", show_default="a new line")] = "",
    tokens: Annotated[int, Option(min=0, help="How many characters to add.")] = TOKENS,
    temperature: Annotated[float, Option(min=0, help="0 always takes the likeliest character.")] = TEMPERATURE,
    seed: Annotated[int | None, Option(help="Makes the sample repeatable.")] = None,
) -> None:
    """Continue a prompt with a trained model."""
    checkpoint = Checkpoint.load(folder)
    model = checkpoint.build_model()
    if seed is not None:
        tb.seed(seed)
    print_sample(model, Vocabulary(checkpoint.vocabulary), prompt, tokens, temperature)


def print_sample(
    model: models.GPT, vocabulary: Vocabulary, prompt: str = "", tokens: int = TOKENS, temperature: float = TEMPERATURE
) -> None:
    """Prints the prompt, then each character as it is drawn."""
    drawn = models.generate(model, vocabulary.encode(prompt or "\n"), tokens, temperature=temperature)
    print(prompt, end="")
    for token in drawn:
        print(vocabulary.decode([token]), end="", flush=True)
    print()
