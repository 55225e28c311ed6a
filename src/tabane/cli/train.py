"""`tabane train`."""

import contextlib
import shlex
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Exit, Option

import tabane as tb
from tabane.cli.generate import print_sample
from tabane.cli.progress import Display
from tabane.data import Corpus
from tabane.models import LANGUAGE_MODELS, LanguageConfig
from tabane.models.language import SIZES
from tabane.train import Pretrained, Recipe, Run, Trainer
from tabane.train.loop import WINDOW

_MODELS = ", ".join(LANGUAGE_MODELS)
_TUNING_LR, _LORA_LR = 5e-5, 5e-4


def train(
    texts: Annotated[
        list[Path] | None, Argument(metavar="[TEXT]...", help="UTF-8 files.", show_default="Python's documentation")
    ] = None,
    model: Annotated[str, Option(help=f"One of {_MODELS}; or a pretrained model's folder or name on the Hub.")] = "gpt",
    size: Annotated[str | None, Option(help=f"One of {', '.join(SIZES)}.", show_default="small")] = None,
    steps: Annotated[int, Option(min=1, help="Optimizer steps.")] = Recipe.steps,
    batch: Annotated[int, Option(min=1, help="Windows of text in each step.")] = Recipe.batch,
    window: Annotated[
        int | None, Option(min=1, help="Tokens in each window.", show_default=f"the size's context, or {WINDOW}")
    ] = None,
    lr: Annotated[float | None, Option(help="The peak learning rate.", show_default="depends on the model")] = None,
    seed: Annotated[int, Option(min=0, help="Decides the initial weights and the batches.")] = Recipe.seed,
    out: Annotated[Path | None, Option(help="The run's folder.", show_default="runs/ and the text's name")] = None,
    save_every: Annotated[int, Option(min=1, help="Steps between checkpoints.")] = 200,
    lora: Annotated[
        int | None, Option(min=1, metavar="RANK", help="Train only adapters on a pretrained model.")
    ] = None,
    precision: Annotated[Literal["float32", "bfloat16"], Option(help="Of the matrix products.")] = Recipe.precision,
) -> None:
    """Train a new model on characters, or fine-tune a pretrained one. The same command, run again, resumes."""
    corpus = Corpus.from_files(texts) if texts else Corpus.from_python_docs()
    origin: LanguageConfig | Pretrained
    if model in LANGUAGE_MODELS:
        if lora is not None:
            raise ValueError(f"--lora adapts a pretrained model, and --model {model} is a new one; leave it out.")
        size = "small" if size is None else size
        origin = LANGUAGE_MODELS[model].config_class().preset(size, len(corpus.vocabulary))
        title, window = f"a {size} {LANGUAGE_MODELS[model].__name__}", window or SIZES[size]["context"]
        usual_lr = 3e-3 * 128 / SIZES[size]["width"]  # under Adam the best rate falls in proportion to the width
    else:
        if "/" not in model and not Path(model).is_dir():
            raise BadParameter(f"{model!r} is none of {_MODELS}, a folder or an 'owner/name'.", param_hint="--model")
        if size is not None:
            raise ValueError(f"--size is for a new model, and {model} is pretrained; leave it out.")
        origin, title = Pretrained(model, lora), f"adapters on {model}" if lora else model
        usual_lr = _LORA_LR if lora else _TUNING_LR
    recipe = Recipe(steps, batch, usual_lr if lr is None else lr, seed, window=window, precision=precision)
    trainer = Trainer(origin, corpus, recipe)
    folder = out or Path("runs", texts[0].stem if texts else "python-docs")
    with Run(folder, trainer, save_every) as run:
        if trainer.finished:
            print(f"The run in {folder} has already finished its {steps} steps. For a new run, give another --out.")
        else:
            print(
                f"Training {title} ({sum(p.size for p in trainer.parameters):,} parameters) "
                f"on {corpus.name} ({len(corpus.tokens):,} characters).",
                flush=True,
            )
            _train_to_the_end(run)
    print(f"Validation loss {trainer.validation_loss():.4f}. The checkpoint is in {folder}. A sample:\n")
    tb.seed(seed)
    print_sample(trainer.model, trainer.tokenizer)
    print(f"\nFor more: tabane generate {shlex.quote(str(folder))} --prompt TEXT")


def _train_to_the_end(run: Run) -> None:
    trainer, recipe = run.trainer, run.trainer.recipe
    if trainer.steps_done:
        print(f"Resuming from step {trainer.steps_done} in {run.folder}.", flush=True)
    display = Display(trainer.steps_done, recipe.steps, recipe.batch * trainer.window)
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
