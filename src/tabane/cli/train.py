"""`tabane train`."""

import contextlib
import shlex
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

import tabane as tb
from tabane.cli.generate import print_sample
from tabane.cli.progress import Display
from tabane.data import Corpus
from tabane.models.gpt import SIZES, GPTConfig
from tabane.train import Recipe, Run, Trainer


def train(
    texts: Annotated[
        list[Path] | None, Argument(metavar="[TEXT]...", help="UTF-8 files.", show_default="Python's documentation")
    ] = None,
    model: Annotated[Literal["gpt"], Option(help="The architecture.")] = "gpt",
    size: Annotated[str, Option(help=f"One of {', '.join(SIZES)}.")] = "small",
    steps: Annotated[int, Option(min=1, help="Optimizer steps.")] = Recipe.steps,
    batch: Annotated[int, Option(min=1, help="Windows of text in each step.")] = Recipe.batch,
    lr: Annotated[float | None, Option(help="The peak learning rate.", show_default="0.003 * 128 / width")] = None,
    seed: Annotated[int, Option(min=0, help="Decides the initial weights and the batches.")] = Recipe.seed,
    out: Annotated[Path | None, Option(help="The run's folder.", show_default="runs/ and the text's name")] = None,
    save_every: Annotated[int, Option(min=1, help="Steps between checkpoints.")] = 200,
) -> None:
    """Train a character-level language model. The same command, run again, resumes."""
    corpus = Corpus.from_files(texts) if texts else Corpus.from_python_docs()
    config = GPTConfig.preset(size, len(corpus.vocabulary))
    # Under Adam the best rate falls in proportion to the width.
    recipe = Recipe(steps=steps, batch=batch, lr=3e-3 * 128 / config.width if lr is None else lr, seed=seed)
    trainer = Trainer(config, corpus, recipe)
    folder = out or Path("runs", texts[0].stem if texts else "python-docs")
    with Run(folder, trainer, save_every) as run:
        if trainer.finished:
            print(f"The run in {folder} has already finished its {steps} steps. For a new run, give another --out.")
        else:
            print(
                f"Training a {size} {model.upper()} ({sum(p.size for p in trainer.parameters):,} parameters) "
                f"on {corpus.name} ({len(corpus.tokens):,} characters).",
                flush=True,
            )
            _train_to_the_end(run)
    print(f"Validation loss {trainer.validation_loss():.4f}. The checkpoint is in {folder}. A sample:\n")
    tb.seed(seed)
    print_sample(trainer.model, corpus.vocabulary)
    print(f"\nFor more: tabane generate {shlex.quote(str(folder))} --prompt TEXT")


def _train_to_the_end(run: Run) -> None:
    trainer, recipe = run.trainer, run.trainer.recipe
    if trainer.steps_done:
        print(f"Resuming from step {trainer.steps_done} in {run.folder}.", flush=True)
    display = Display(trainer.steps_done, recipe.steps, recipe.batch * trainer.model.config.context)
    try:
        with _deferred_signals() as received, display:
            for step in run.steps():
                display.show(step)
                if received:
                    run.save()
                    break
    except FloatingPointError as error:
        raise FloatingPointError(
            f"{error}. {run.folder} keeps the checkpoint of step {run.saved_step}; try a lower --lr in another --out."
        ) from None
    if received:
        print(f"Stopped, and saved step {run.saved_step} in {run.folder}. Run the same command to resume.")
        raise Exit(128 + received[0])


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Notes the first Ctrl-C or SIGTERM, so that the step in hand can finish. A second one acts at once."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        received.append(number)
        signal.signal(number, handlers[number])

    handlers = {int(number): signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        for number in handlers:
            signal.signal(number, note)
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
