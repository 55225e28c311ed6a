import errno
import itertools
import math
import os
import signal
import threading

import numpy as np
import pytest
from support.training import EPOCH, Part, at_step, files, new_trainer

import tabane as tb
from tabane import nn
from tabane.train import Checkpoint, Run, Stopped, plot_losses, read_metrics

STEPS = 12


class Crash(Exception):
    pass


def crash():
    raise Crash


def train(folder, steps=STEPS, **options):
    """Returns the step that it resumed from."""
    trainer = new_trainer(**options)
    with trainer.resumable(folder, save_every=4) as run:
        resumed_from = run.step
        trainer.fit(steps, progress=False)
    return resumed_from


@pytest.fixture
def whole(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("whole"))
    return files(folder)


@pytest.mark.parametrize(("crash_at", "saved"), [(2, 0), (5, 4), (11, 8)])
@pytest.mark.parametrize("torn_line", [b"", b'{"st', b'{"step": 11, "lo', b"\0\0"])
def test_a_resumed_run_has_the_uninterrupted_runs_bits(tmp_path, whole, crash_at, saved, torn_line):
    with pytest.raises(Crash):
        train(tmp_path, callbacks=[at_step(crash_at, crash)])
    with open(tmp_path / "metrics.jsonl", "ab") as metrics:
        metrics.write(torn_line)
    assert [train(tmp_path), train(tmp_path)] == [saved, STEPS]
    assert files(tmp_path) == whole
    assert [x["step"] for x in read_metrics(tmp_path)] == [*range(1, STEPS + 1)]


@pytest.mark.parametrize("options", [{"sam": True}, {"accumulate": 2}])
def test_sam_and_accumulation_resume_too(tmp_path, options):
    train(tmp_path / "whole", **options)
    with pytest.raises(Crash):
        train(tmp_path / "parts", callbacks=[at_step(7, crash)], **options)
    train(tmp_path / "parts", **options)
    assert files(tmp_path / "parts") == files(tmp_path / "whole")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_in_the_middle_of_the_second_epoch(tmp_path, whole, number):
    handler = signal.getsignal(number)
    with pytest.raises(Stopped) as stop:
        train(tmp_path, callbacks=[at_step(EPOCH + 2, lambda: signal.raise_signal(number))])
    assert (stop.value.code, stop.value.step) == (128 + number, EPOCH + 2)
    assert signal.getsignal(number) == handler
    assert train(tmp_path) == EPOCH + 2
    assert files(tmp_path) == whole


@pytest.mark.parametrize(
    ("number", "error", "saved"), [(signal.SIGINT, KeyboardInterrupt, 4), (signal.SIGTERM, Stopped, 6)]
)
def test_only_a_second_ctrl_c_stops_at_once(tmp_path, number, error, saved):
    with pytest.raises(error):
        train(tmp_path, callbacks=[at_step(6, lambda: signal.raise_signal(number))] * 2)
    assert Checkpoint.load(tmp_path).step == saved


def test_a_signal_after_the_last_step_is_not_lost(tmp_path):
    with pytest.raises(Stopped), Run(tmp_path, {}) as run:
        run.advance(1.0)
        signal.raise_signal(signal.SIGTERM)
    assert Checkpoint.load(tmp_path).step == 1


def test_a_run_works_outside_the_main_thread(tmp_path):
    thread = threading.Thread(target=train, args=[tmp_path])
    thread.start()
    thread.join()
    assert Checkpoint.load(tmp_path).step == STEPS


def test_a_loop_of_ones_own_resumes(tmp_path):
    def loop(folder, steps):
        x = new_trainer()
        with Run(folder, {"model": x.model, "optimizer": x.optimizer, "data": x.loader}) as run:
            for batch in itertools.islice(x.loader.forever(), steps - run.step):
                loss = x.loss_fn(*batch)
                x.optimizer.zero_grad()
                loss.backward()
                x.optimizer.step()
                run.advance(loss, size=np.int64(8), ratio=math.nan)

    loop(tmp_path / "whole", STEPS)
    loop(tmp_path / "parts", EPOCH + 2)
    loop(tmp_path / "parts", STEPS)
    assert files(tmp_path / "parts") == files(tmp_path / "whole")
    assert {(x["size"], x["ratio"]) for x in read_metrics(tmp_path / "parts")} == {(8, None)}


def test_a_checkpoint_starts_a_run_in_another_folder(tmp_path, whole):
    train(tmp_path / "first", 4)
    trainer = new_trainer()
    Checkpoint.load(tmp_path / "first").restore(trainer.parts)
    with trainer.resumable(tmp_path / "second"):
        trainer.fit(STEPS)
    assert files(tmp_path / "second")["checkpoint.safetensors"] == whole["checkpoint.safetensors"]
    assert next(read_metrics(tmp_path / "second"))["step"] == 5


def test_a_slow_save_holds_its_own_step_while_training_goes_on(tmp_path, monkeypatch):
    def run(folder, steps, *callbacks):
        counts = Part({"array": np.zeros(1), "list": []})

        def count(trainer, metrics):
            counts.state["array"] += 1
            counts.state["list"].append(trainer.steps_done)

        with pytest.raises(Crash):
            train(folder, parts={"counts": counts}, callbacks=[count, *callbacks, at_step(steps, crash)])
        return files(folder)["checkpoint.safetensors"]

    def slow_save(checkpoint, folder):
        assert not checkpoint.step or three_steps_later.wait(30)
        save(checkpoint, folder)

    prompt, save, three_steps_later = run(tmp_path / "prompt", 5), Checkpoint.save, threading.Event()
    monkeypatch.setattr(Checkpoint, "save", slow_save)
    assert run(tmp_path / "slow", 7, at_step(7, three_steps_later.set)) == prompt
    assert Checkpoint.load(tmp_path / "slow").parts["counts"]["array"].item() == 4


def test_a_background_save_runs_none_of_the_steps_pending_work(tmp_path):
    """Otherwise the disk's timing would decide how calls are batched and fused, and so the bits."""
    checkpoint, one = Checkpoint.of({"model": nn.Linear(2, 2)}), tb.ones(2)
    tb.eval(one)
    with tb.profile() as profile:
        pending = [one + i for i in range(3000)]
        thread = threading.Thread(target=checkpoint.save, args=[tmp_path])
        thread.start()
        thread.join()
    assert pending and profile.launches == 0


@pytest.mark.parametrize("steps", [8, STEPS])
def test_a_failed_background_save_is_reported(tmp_path, monkeypatch, steps):
    def save_or_fail(checkpoint, folder):
        if checkpoint.step == 8:
            raise OSError(errno.EIO, "Input/output error")
        save(checkpoint, folder)

    save = Checkpoint.save
    monkeypatch.setattr(Checkpoint, "save", save_or_fail)
    with pytest.raises(OSError, match=r"step 8 could not be saved.*Input/output.*still holds step 4"):
        train(tmp_path, steps)
    assert Checkpoint.load(tmp_path).step == 4


@pytest.mark.parametrize(
    ("at", "message"), [(6, "step 7: the loss is nan"), (8, "step 8: an element of model.1.weight")]
)
def test_weights_that_are_not_finite_are_never_saved(tmp_path, at, message):
    def poison(trainer, metrics):
        if trainer.steps_done == at:
            trainer.model[1].weight.assign(trainer.model[1].weight.at[0, 0].set(math.nan))

    with pytest.raises(FloatingPointError, match=message):
        train(tmp_path, callbacks=[poison])
    assert Checkpoint.load(tmp_path).step == 4
    assert [x["step"] for x in read_metrics(tmp_path)] == [*range(1, at + 1)]


@pytest.mark.parametrize("dtype", [tb.float32, tb.bfloat16])
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_only_an_array_that_began_so_may_be_infinite(tmp_path, dtype, poison):
    part = Part({"mask": tb.tensor([0, -math.inf]), "flags": np.ones(2, bool), "sum": tb.zeros(3, dtype)})
    with (
        pytest.raises(FloatingPointError, match=r"step 2: an element of part\.sum"),
        Run(tmp_path, {"part": part}) as run,
    ):
        run.advance(1.0)
        run.save()
        part.state["sum"] = tb.tensor([0, poison, 1], dtype)
        run.advance(1.0)
    assert Checkpoint.load(tmp_path).step == 1


def test_nothing_is_saved_after_an_error_that_was_caught(tmp_path):
    trainer = new_trainer(callbacks=[at_step(6, crash)])
    with trainer.resumable(tmp_path / "fit", save_every=4), pytest.raises(Crash):
        trainer.fit(STEPS)
    assert Checkpoint.load(tmp_path / "fit").step == 4
    with Run(tmp_path / "own", {}) as run:
        run.advance(1.0)
        with pytest.raises(FloatingPointError, match="step 2"):
            run.advance(math.inf)
        with pytest.raises(RuntimeError, match="has had an error"):
            run.save()
    assert Checkpoint.load(tmp_path / "own").step == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.02}, "initial_lr was 0.01 and is now 0.02"),
        ({"total_steps": 50}, "schedule total_steps was 100 and is now 50"),
        ({"sam": True, "accumulate": 2}, "rho was None and is now 0.05; accumulate was 1 and is now 2"),
        ({"parts": {"extra": Part(1)}}, "list of parts was .* and is now .*extra"),
    ],
)
def test_a_changed_run_is_refused_with_the_difference(tmp_path, change, message):
    train(tmp_path, 6)
    before = files(tmp_path)
    with pytest.raises(ValueError, match=message):
        train(tmp_path, **change)
    assert files(tmp_path) == before


def test_two_runs_cannot_share_a_folder(tmp_path):
    with new_trainer().resumable(tmp_path), pytest.raises(BlockingIOError, match="another run"):
        train(tmp_path)
    assert train(tmp_path, 1) == 0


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


@pytest.mark.parametrize(("parts", "message"), [({"step": Part(1)}, "another name"), ({"x": [1]}, "needs state_dict")])
def test_a_part_that_cannot_be_saved_is_refused_at_the_start(tmp_path, parts, message):
    with pytest.raises((TypeError, ValueError), match=message), Run(tmp_path, parts):
        pass


def test_the_plot_shows_the_logged_losses(tmp_path):
    trainer = new_trainer(evaluate_every=2)
    with trainer.resumable(tmp_path, plot=True):
        trainer.fit(5)
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    training, validation = plot_losses(tmp_path).axes[0].lines
    assert list(training.get_ydata()) == [x["loss"] for x in read_metrics(tmp_path)]
    assert list(validation.get_xdata()) == [2, 4, 5]
