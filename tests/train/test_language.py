import gzip
import json
import math

import numpy as np
import pytest
from support.language import byte_tokenizer
from support.training import at_step, files

import tabane as tb
from tabane.data import Corpus
from tabane.models import GPT2Config, generate
from tabane.train import Checkpoint, Run
from tabane.train.language import LanguageTrainer, Recipe, load_trained, open_texts
from tabane.train.language.texts import RunningText, SlidingWindows

TEXT = "abcdefg" * 60
RANDOM_TEXT = "".join(np.random.default_rng(0).choice(list("abcdefg"), 420))


def new_trainer(text=TEXT, layers=1, dropout=0.0, callbacks=(), **recipe):
    config = GPT2Config(7, layers=layers, heads=2, width=16, context=8, residual_dropout=dropout)
    recipe = Recipe(**{"steps": 10, "batch": 4, "lr": 0.01} | recipe)
    return LanguageTrainer(config, RunningText(Corpus(text, "text")), recipe, callbacks=callbacks)


def train(folder, steps=10, **settings):
    trainer = new_trainer(**settings)
    with trainer.resumable(folder, save_every=4):
        trainer.fit(steps)


def test_the_learning_rate_warms_up_and_decays():
    schedule = new_trainer(steps=2000).schedule
    rates = [schedule.lr_at(step - 1, 1e-3) for step in (1, 50, 100, 1050, 2000)]
    assert rates == pytest.approx([1e-5, 5e-4, 1e-3, 5.5e-4, 1e-4])
    assert new_trainer(steps=1).fit(1)["lr"] == pytest.approx(1e-3)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_pattern_is_learned(optimizer):
    trainer = new_trainer(steps=100, optimizer=optimizer)
    assert trainer.evaluate()["loss"] == pytest.approx(math.log(7), abs=0.2)
    assert trainer.fit(100)["validation_loss"] < 0.1
    assert generate(trainer.model, "cd", 7, tokenizer=trainer.tokenizer, temperature=0) == "efgabcd"
    groups = trainer.optimizer.param_groups
    assert {group["eps"] for group in groups if "betas" in group} == {1e-8}
    assert {(p.ndim, group["weight_decay"]) for group in groups for p in group["params"]} == {(1, 0), (2, 0.1)}
    assert any(group.get("use_muon") for group in groups) == (optimizer == "muon")


def test_the_validation_loss_weighs_every_token_alike():
    trainer = new_trainer(RANDOM_TEXT)
    tokens, losses = trainer.tokenizer.encode(RANDOM_TEXT[378:]), []
    for start in range(0, 41, 8):
        window = tokens[start : start + 9]
        logits = trainer.model(window[:-1]).numpy()
        losses += [np.log(np.exp(row).sum()) - row[target] for row, target in zip(logits, window[1:])]
    assert trainer.evaluate()["loss"] == pytest.approx(np.mean(losses), rel=1e-5)


def test_accumulation_changes_only_the_rounding():
    with tb.device("reference"):
        whole, pieces = (new_trainer(RANDOM_TEXT, accumulate=x).fit(5) for x in (1, 2))
    assert pieces == pytest.approx(whole, rel=1e-4)
    assert whole["tokens"] == 4 * 8


def test_windows_reach_both_ends_of_the_text():
    assert [[x.tolist() for x in pair] for pair in SlidingWindows(np.arange(4), 2)] == [
        [[0, 1], [1, 2]],
        [[1, 2], [2, 3]],
    ]


def test_dropout_repeats_on_resuming_and_is_off_for_validation(tmp_path):
    train(tmp_path / "whole", dropout=0.5)
    with pytest.raises(ZeroDivisionError):
        train(tmp_path / "parts", dropout=0.5, callbacks=[at_step(6, lambda: 1 / 0)])
    train(tmp_path / "parts", dropout=0.5)
    assert files(tmp_path / "parts") == files(tmp_path / "whole")
    assert new_trainer(dropout=0.5).evaluate() == new_trainer().evaluate()
    assert new_trainer(dropout=0.5).fit(1)["loss"] != new_trainer().fit(1)["loss"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.02}, "lr was 0.01 and is now 0.02"),
        ({"batch": 2, "seed": 1}, "batch was 4 and is now 2; recipe seed was 0 and is now 1"),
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


@pytest.mark.parametrize("poison", [math.nan, 1e38, 1e19])
def test_weights_that_the_last_update_ruined_are_never_saved(tmp_path, poison):
    def ruin(trainer, metrics):
        for weight in trainer.model.parameters() if trainer.steps_done == 8 else ():
            weight.assign(np.full(weight.shape, poison))

    with pytest.raises(FloatingPointError, match="diverged at step 8"):
        train(tmp_path, callbacks=[ruin])
    assert Checkpoint.load(tmp_path).step == 4


def test_another_kind_of_run_is_not_taken_for_a_language_model(tmp_path):
    with Run(tmp_path, {}), pytest.raises(tb.FormatError, match=r"Checkpoint\.load"):
        load_trained(tmp_path)


def test_records_are_the_same_text_however_they_were_saved(tmp_path):
    lines = [json.dumps({"text": f"café {i}", "id": i}, ensure_ascii=i % 2) for i in range(30)]
    saved = {
        "plain.txt": "".join(f"café {i}\n" for i in range(30)).encode(),
        "clean.jsonl": "\n".join([*lines, ""]).encode(),
        "メモ帳.JSONL": "\r\n\r\n".join(lines).encode("utf-8-sig"),
        "packed.jsonl.gz": gzip.compress("\n".join(lines).encode()),
    }
    saved["plain.txt.gz"] = gzip.compress(saved["plain.txt"].replace(b"\n", b"\r\n"))
    for name, contents in saved.items():
        (tmp_path / name).write_bytes(contents)
    assert len({open_texts(tmp_path / name).examples(8, None).identity["sha256"] for name in saved}) == 1


def test_a_pretrained_models_end_token_follows_each_record(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "ab"}\n' * 10)
    tokenizer = byte_tokenizer(tmp_path)
    inputs, _ = open_texts(tmp_path / "a.jsonl").examples(6, tokenizer).training[0]
    assert tokenizer.decode(inputs) == "ab<end>ab<end>"
