"""`tabane train`."""

import dataclasses
import os
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Exit, Option

import tabane as tb
from tabane.cli.config import read_config
from tabane.cli.generate import print_sample
from tabane.models import LANGUAGE_MODELS
from tabane.models.language import SIZES
from tabane.parallel import Layout, init, sharing_of
from tabane.train import Run, Stopped
from tabane.train.language import LanguageTrainer, Preset, Pretrained, Recipe, open_texts
from tabane.train.language.recipe import OptimizerName
from tabane.train.replicas import is_asynchronous
from tabane.train.run import SAVE_EVERY
from tabane.train.trainer import Precision

_MODELS = ", ".join(LANGUAGE_MODELS)
_TEXTS = "Files of text or JSON Lines, or the folder or URL of a prepared corpus."
_PARALLEL = "How to use the ranks of mpiexec or srun, such as dp=2,tp=2; or auto, for the planner's choice."
_TUNING_LR, _LORA_LR = 5e-5, 5e-4


def train(
    texts: Annotated[
        list[str] | None, Argument(metavar="[TEXT]...", help=_TEXTS, show_default="Python's documentation")
    ] = None,
    model: Annotated[str, Option(help=f"One of {_MODELS}; or a pretrained model's folder or name on the Hub.")] = "gpt",
    size: Annotated[str | None, Option(help=f"One of {', '.join(SIZES)}.", show_default=Preset.size)] = None,
    steps: Annotated[int, Option(min=1, help="Optimizer steps.")] = Recipe.steps,
    batch: Annotated[
        int, Option(min=1, help="Windows of text, or conversations, a step, over all ranks.")
    ] = Recipe.batch,
    accumulate: Annotated[int, Option(min=1, help="Run each batch in so many pieces, to save memory.")] = 1,
    window: Annotated[
        int | None, Option(min=1, help="Tokens in each window.", show_default="depends on the model")
    ] = None,
    optimizer: Annotated[OptimizerName, Option(help="Muon takes only the hidden matrices.")] = Recipe.optimizer,
    lr: Annotated[float | None, Option(help="The peak learning rate.", show_default="depends on the model")] = None,
    seed: Annotated[int, Option(min=0, help="Decides the initial weights and the batches.")] = Recipe.seed,
    out: Annotated[Path | None, Option(help="The run's folder.", show_default="runs/ and the text's name")] = None,
    save_every: Annotated[int, Option(min=1, help="Steps between checkpoints.")] = SAVE_EVERY,
    evaluate_every: Annotated[
        int | None, Option(min=1, help="Steps between validations.", show_default="only at the end")
    ] = None,
    lora: Annotated[
        int | None, Option(min=1, metavar="RANK", help="Train only adapters on a pretrained model.")
    ] = None,
    precision: Annotated[Precision, Option(help="Of the matrix products.")] = Recipe.precision,
    gradient_skip: Annotated[bool, Option(help="Freeze the first layers once they have converged.")] = False,
    content_aware: Annotated[bool, Option(help="Both --precision auto and --gradient-skip.")] = False,
    relaxed_sync: Annotated[bool, Option(help="Go on without ranks that are slow.")] = False,
    parallel: Annotated[
        str | None, Option(metavar="LAYOUT|auto", help=_PARALLEL, show_default="data parallelism")
    ] = None,
    cache: Annotated[Path | None, Option(help="A folder on local disk to stage a prepared corpus in.")] = None,
    tensorboard: Annotated[bool, Option(help="Write TensorBoard events.")] = False,
    plot: Annotated[bool, Option(help="Draw the loss to loss.png.")] = False,
    config: Annotated[
        Path | None,
        Option(metavar="FILE.toml", help="Reads these options from a file.", callback=read_config, is_eager=True),
    ] = None,
) -> None:
    """Train a new language model, or fine-tune a pretrained one. The same command, run again, resumes."""
    is_first = init().rank == 0
    layout = parallel if parallel == "auto" else Layout() if parallel is None else Layout.parse(parallel)
    origin: Preset | Pretrained
    if model in LANGUAGE_MODELS:
        if lora is not None:
            raise ValueError(f"--lora adapts a pretrained model, and --model {model} is a new one; leave it out.")
        origin = Preset(model, Preset.size if size is None else size)
        sizes = SIZES[origin.size]
        title, window = f"a {origin.size} {LANGUAGE_MODELS[model].__name__}", window or sizes["context"]
        usual_lr = 3e-3 * 128 / sizes["width"]  # under Adam the best rate falls in proportion to the width
    else:
        if "/" not in model and not Path(model).is_dir():
            raise BadParameter(f"{model!r} is none of {_MODELS}, a folder or an 'owner/name'.", param_hint="--model")
        if size is not None:
            raise ValueError(f"--size is for a new model, and {model} is pretrained; leave it out.")
        origin, title = Pretrained(model, lora), f"adapters on {model}" if lora else model
        usual_lr = _LORA_LR if lora else _TUNING_LR
    lr = usual_lr if lr is None else lr
    if content_aware:
        if precision == "bfloat16":
            raise ValueError(
                "--content-aware chooses the precision itself; leave out --precision, or use --gradient-skip."
            )
        precision, gradient_skip = "auto", True
    recipe = Recipe(
        steps, batch, lr, seed, optimizer, accumulate, window=window, precision=precision, gradient_skip=gradient_skip
    )
    if isinstance(layout, Layout) and is_asynchronous(layout):  # its stages have no joint gradient to clip
        recipe = dataclasses.replace(recipe, max_grad_norm=None)
    source = open_texts(*texts or (), cache=cache)
    trainer = LanguageTrainer(
        origin, source, recipe, layout=layout, relaxed_sync=relaxed_sync, evaluate_every=evaluate_every
    )
    folder = out or Path("runs", _name_of(texts[0]) if texts else "python-docs")
    try:
        with trainer.resumable(folder, save_every=save_every, tensorboard=tensorboard, plot=plot) as run:
            if is_first:
                _announce(run, trainer, title, source.name)
            loss = trainer.fit(steps)["validation_loss"]
    except FloatingPointError as error:
        raise FloatingPointError(
            f"{error}. {folder} keeps the checkpoint of step {run.saved_step}; try a lower --lr in another --out."
        ) from None
    except Stopped as stop:
        if is_first:
            print(f"Stopped, and saved step {stop.step} in {folder}. Run the same command to resume.")
        raise Exit(128 + stop.signal) from None
    if is_first:
        _conclude(trainer, loss, folder, forget=isinstance(origin, Preset))


def _conclude(trainer: LanguageTrainer, loss: float, folder: Path, forget: bool) -> None:
    result = f"Validation loss {loss:.4f}. The checkpoint is in {folder}."
    command = f"tabane generate {shlex.quote(str(folder))} --prompt TEXT"
    if (sharing := sharing_of(trainer.model)) and sharing.is_traced:  # no rank has the whole model
        print(f"{result}\nFor a sample: {command}")
        return
    print(f"{result} A sample:\n")
    tb.seed(trainer.recipe.seed)
    print_sample(trainer.model, trainer.tokenizer, forget=forget)
    print(f"\nFor more: {command}")


def _name_of(source: str) -> str:
    return Path(os.path.abspath(source)).stem


def _announce(run: Run, trainer: LanguageTrainer, model: str, texts: str) -> None:
    if run.step == trainer.recipe.steps:
        print(f"The run in {run.folder} has already finished its {run.step} steps. For a new run, give another --out.")
        return
    count = sum(p.size for p in trainer.model.parameters() if p.requires_grad)
    print(f"Training {model} ({count:,} parameters) on {texts} ({trainer.examples.summary}).", flush=True)
    if trainer.layout.ranks > 1:
        print(f"On {trainer.layout.ranks} ranks: {trainer.layout}.", flush=True)
    if run.step:
        print(f"Resuming from step {run.step} in {run.folder}.", flush=True)
