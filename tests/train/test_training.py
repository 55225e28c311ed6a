import itertools
import json
import math
import os

import numpy as np
import pytest

import tabane as tb
from tabane.data import Corpus
from tabane.models import GPT2Config, generate
from tabane.train import Checkpoint, Recipe, Run, Trainer

TEXT = "abcdefg" * 60


def new_trainer(text=TEXT, layers=1, dropout=0.0, **recipe):
    config = GPT2Config(7, layers=layers, heads=2, width=16, context=8, residual_dropout=dropout)
    return Trainer(config, Corpus(text, "text"), Recipe(**{"steps": 10, "batch": 4, "lr": 0.01} | recipe))


def train(folder, stop_after=None, **settings):
    with Run(folder, new_trainer(**settings), save_every=4) as run:
        return [step.step for step in itertools.islice(run.steps(), stop_after)]


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_learning_rate_warms_up_and_decays():
    rates = [Recipe(steps=2000).lr_at(step) for step in (1, 50, 100, 1050, 2000)]
    assert rates == pytest.approx([1e-5, 5e-4, 1e-3, 5.5e-4, 1e-4])
    assert Recipe(steps=1).lr_at(1) == pytest.approx(1e-4)


def test_a_pattern_is_learned():
    trainer = new_trainer(steps=100)
    assert trainer.validation_loss() == pytest.approx(math.log(7), abs=0.2)
    while not trainer.finished:
        trainer.step()
    assert trainer.validation_loss() < 0.1
    assert generate(trainer.model, "cd", 12, tokenizer=trainer.tokenizer, temperature=0) == "efgabcdefgab"


def test_the_validation_loss_weighs_every_token_alike():
    trainer = new_trainer("".join(np.random.default_rng(0).choice(list("abcdefg"), 420)))
    tokens, losses = trainer.corpus.tokens[378:], []
    for start in range(0, 41, 8):
        window = tokens[start : start + 9]
        logits = trainer.model(window[:-1]).numpy()
        losses += [np.log(np.exp(row).sum()) - row[target] for row, target in zip(logits, window[1:])]
    assert trainer.validation_loss() == pytest.approx(np.mean(losses), rel=1e-5)


@pytest.mark.parametrize(("stop_after", "resumed_at"), [(2, 1), (4, 5), (7, 5)])
@pytest.mark.parametrize("torn_line", [b"", b'{"st', b'{"step": 8, "lo'])
def test_a_resumed_run_has_the_uninterrupted_runs_bits(tmp_path, stop_after, resumed_at, torn_line):
    train(tmp_path / "whole")
    train(tmp_path / "parts", stop_after)
    with open(tmp_path / "parts/metrics.jsonl", "ab") as metrics:
        metrics.write(torn_line)
    assert train(tmp_path / "parts") == list(range(resumed_at, 11))
    assert train(tmp_path / "parts") == []
    assert files(tmp_path / "parts") == files(tmp_path / "whole")
    assert [json.loads(line)["step"] for line in files(tmp_path / "parts")["metrics.jsonl"].splitlines()] == [
        *range(1, 11)
    ]


def test_dropout_repeats_on_resuming_and_is_off_for_validation(tmp_path):
    train(tmp_path / "whole", dropout=0.5)
    train(tmp_path / "parts", 5, dropout=0.5)
    train(tmp_path / "parts", dropout=0.5)
    assert files(tmp_path / "parts") == files(tmp_path / "whole")
    assert new_trainer(dropout=0.5).validation_loss() == new_trainer().validation_loss()
    assert new_trainer(dropout=0.5).step().loss != new_trainer().step().loss


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.02}, "lr was 0.01 and is now 0.02"),
        ({"steps": 20, "seed": 1}, "steps was 10 and is now 20; recipe seed was 0 and is now 1"),
        ({"layers": 2}, "layers was 1 and is now 2"),
        ({"text": TEXT[::-1]}, "data sha256 was"),
    ],
)
def test_a_changed_run_is_refused_with_the_difference(tmp_path, change, message):
    train(tmp_path, 6)
    before = files(tmp_path)
    with pytest.raises(ValueError, match=message):
        train(tmp_path, **change)
    assert files(tmp_path) == before


@pytest.mark.parametrize("poison", [math.nan, 1e38])
@pytest.mark.parametrize("next_action", [Run.save, lambda run: list(run.steps())], ids=["save", "step"])
def test_a_diverged_model_is_never_saved(tmp_path, poison, next_action):
    with Run(tmp_path, new_trainer(), save_every=4) as run:
        list(itertools.islice(run.steps(), 5))
        before = files(tmp_path)
        for weight in run.trainer.parameters:
            weight.assign(np.full(weight.shape, poison))
        with pytest.raises(FloatingPointError, match="diverged"):
            next_action(run)
    assert files(tmp_path) == before


def test_two_runs_cannot_share_a_folder(tmp_path):
    with Run(tmp_path, new_trainer()), pytest.raises(BlockingIOError, match="another run"):
        train(tmp_path)
    assert train(tmp_path, 1) == [1]


@pytest.mark.parametrize("name", ["metrics.jsonl", "checkpoint.safetensors"])
@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("write", [lambda path: path.write_text("my notes"), lambda path: tb.save(path, {"a": 1})])
def test_files_of_others_are_refused_and_kept(tmp_path, name, has_run, write):
    if has_run:
        train(tmp_path, 5)
    write(tmp_path / name)
    before = files(tmp_path)
    with pytest.raises((ValueError, FileExistsError), match=name):
        train(tmp_path)
    assert files(tmp_path) == before


def test_unrelated_files_are_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    train(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint.safetensors", "metrics.jsonl", "notes.txt"]


def test_a_newer_checkpoint_is_refused(tmp_path):
    tb.save(tmp_path / "checkpoint.safetensors", {"format": "tabane-checkpoint", "version": 2})
    with pytest.raises(tb.FormatError, match=r"version 2.*upgrade"):
        Checkpoint.load(tmp_path)
