"""The Trainer, checkpoints and `tabane train` on real ranks, against one process."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from support import ranks
from support.language import tiny
from support.training import at_step

import tabane as tb
from tabane import nn, optim, parallel
from tabane.cli import main
from tabane.data import PADDING, Arrays, DataLoader
from tabane.parallel import checkpoints
from tabane.train import Checkpoint, Run, Stopped, Trainer, read_metrics

STEPS, BATCH = 4, 4


def new_trainer(layout=None, accumulate=1, **options):
    """The rows have from 0 to 8 targets. At step 2, the second half of the batch has none."""
    tb.seed(0)
    model, rng = tiny("gpt"), np.random.default_rng(0)
    ids, targets = rng.integers(11, size=(2, 18, 8))
    targets[np.arange(8) >= np.array([1, 8, 3, 0, 2, 5, 0, 0, *rng.integers(1, 9, 10)])[:, None]] = PADDING
    share = {"rank": 0, "world_size": 1}
    if layout:
        mesh = parallel.sharing_of(parallel.shard(model, layout)).mesh
        share = {"rank": mesh.coordinates["dp"], "world_size": mesh.sizes["dp"]}
    loader = DataLoader(Arrays(ids, targets), BATCH // share["world_size"] // accumulate, drop_last=True, **share)
    optimizer = optim.Adam(model.parameters(), lr=0.01, eps=1e-3)
    options = {"max_grad_norm": 1.0, "validation": DataLoader(Arrays(ids, targets), 6)} | options
    return Trainer(model, model.loss, optimizer, loader, accumulate=accumulate, **options)


def train(folder, steps, layout=None, **options):
    trainer = new_trainer(layout, **options)
    with trainer.resumable(folder, save_every=1):
        return trainer.fit(steps, progress=False)


def a_step_on_each(folder, layouts):
    return [train(folder, step, layout) for step, layout in enumerate(layouts, 1)]


def arrays_of(state, path=""):
    if isinstance(state, dict):
        return {name: x for key, value in state.items() for name, x in arrays_of(value, f"{path}.{key}").items()}
    return {path: np.asarray(state)} if isinstance(state, tb.Tensor | np.ndarray | int) else {}


def assert_same_logs(folder, expected_folder):
    logged, expected = list(read_metrics(folder)), list(read_metrics(expected_folder))
    assert [{name: line[name] for name in wanted} for line, wanted in zip(logged, expected, strict=True)] == [
        pytest.approx(line, rel=1e-4) for line in expected
    ]


@pytest.fixture
def on_reference():
    with tb.device("reference"):
        yield {"env": {"TABANE_DEVICE": "reference"}}


def test_a_run_moves_between_layouts_and_one_process(tmp_path, on_reference):
    layouts = ["dp=2,zero=1", "dp=2", "tp=2", "pp=2", "dp=2,zero=3", "cp=2,zero=2"]
    expected = a_step_on_each(tmp_path / "alone", [None] * (len(layouts) + 1))
    first, second = ranks.on_ranks(2, a_step_on_each, tmp_path / "moved", layouts, **on_reference)
    assert first == second == [pytest.approx(x, rel=1e-4) for x in expected[:-1]]

    [pieces] = (tmp_path / "moved").glob("*.pieces")
    sizes = [sum(x.size for x in arrays_of(tb.load(file)).values()) for file in sorted(pieces.iterdir())]
    whole = sum(x.size for x in arrays_of(Checkpoint.load(tmp_path / "alone").parts).values())
    assert sizes == [pytest.approx(whole / 2, rel=0.02)] * 2

    train(tmp_path / "moved", len(layouts) + 1)
    assert_same_logs(tmp_path / "moved", tmp_path / "alone")
    moved, alone = (arrays_of(Checkpoint.load(tmp_path / name).parts) for name in ("moved", "alone"))
    assert moved.keys() == alone.keys() and not pieces.exists()
    for name, array in alone.items():
        np.testing.assert_allclose(moved[name], array, rtol=1e-3, atol=1e-5, err_msg=name)


def accumulated(layouts):
    return [new_trainer(layout, accumulate=2).fit(STEPS, progress=False) for layout in layouts]


def test_micro_batches_weigh_as_much_as_their_targets(on_reference):
    expected = pytest.approx(new_trainer().fit(STEPS, progress=False), rel=1e-4)
    assert ranks.on_ranks(2, accumulated, ["dp=2,zero=2", "pp=2"], **on_reference)[1] == [expected] * 2


def trouble_on_rank_1(folder):
    is_troubled = parallel.init().rank == 1

    def stop():
        if is_troubled:
            os.kill(os.getpid(), signal.SIGUSR1)

    with pytest.raises(Stopped) as stopped:
        train(Path(folder, "signal"), STEPS, "dp=2", callbacks=[at_step(2, stop)])
    assert stopped.value.step == Checkpoint.load(Path(folder, "signal")).step == 2

    model = parallel.shard(nn.Linear(2, 2), "dp=2")
    with pytest.raises(FloatingPointError, match="step 2"), Run(Path(folder, "nan"), {"model": model}) as run:
        run.advance(1.0)
        run.advance(np.nan if is_troubled else 1.0)

    def save_or_fail(path, states):
        if is_troubled and "checkpoint-2-" in str(path):
            raise OSError("the disk is full")
        tb.save(path, states)

    checkpoints.save = save_or_fail
    with pytest.raises(OSError, match=r"step 2 could not be saved \(the disk is full\).* still holds step 1"):
        train(Path(folder, "disk"), STEPS, "dp=2,zero=1")
    assert Checkpoint.load(Path(folder, "disk")).step == 1

    with pytest.raises(ValueError, match=r"data rank . of 2, and its loader has rank=0 and world_size=1"):
        Trainer(model, model, optim.SGD(model.parameters()), DataLoader([1, 2]))
    with pytest.raises(ValueError, match="omit max_grad_norm"):
        new_trainer("pp=2,schedule=pipedream")
    trainer = new_trainer("pp=2,schedule=pipedream", accumulate=2, max_grad_norm=None)
    trainer.fit(3, progress=False)
    assert set(trainer.optimizer.steps.values()) == {6}


def test_the_ranks_stop_together(tmp_path, on_reference):
    ranks.on_ranks(2, trouble_on_rank_1, tmp_path, **on_reference)


def test_a_missing_piece_is_named(tmp_path):
    piece = {checkpoints.PIECE: {"shape": [4], "splits": [], "flat": [2, 0]}, "values": np.ones(2)}
    checkpoints.save_pieces(tmp_path, 0, {"model": {"weight": piece}})
    with pytest.raises(tb.FormatError, match=r"only some pieces of model\.weight"):
        checkpoints.load_pieces(tmp_path, 1)


def killed_in_mid_save(arguments):
    def save_or_die(path, states):
        if parallel.init().rank == 1 and "checkpoint-4-" in str(path):
            while not path.with_name("rank-0.safetensors").exists():
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)
        tb.save(path, states)

    checkpoints.save = save_or_die
    main(arguments)


def test_the_command_resumes_after_a_kill_on_another_layout(tmp_path, on_reference, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("book.txt").write_text("".join(np.random.default_rng(0).choice(list("abcde \n"), 900)))
    command = ["train", "book.txt", "--size=tiny", "--steps=6", "--batch=4", "--save-every=2"]
    assert main([*command, "--out=alone"]) == 0

    killed = ranks.attempt(2, killed_in_mid_save, [*command, "--parallel=auto"], **on_reference)
    assert killed.returncode and "rank 1 of 2" in killed.stderr
    assert Checkpoint.load("runs/book").step == 2

    refused = ranks.launch(2, "-m", "tabane", *command, "--accumulate=4", **on_reference)
    assert refused.returncode and refused.stderr.count("accumulate × dp = 4 × 2 = 8, got 4") == 1

    done = ranks.launch(2, "-m", "tabane", *command, "--parallel=pp=2", "--accumulate=2", **on_reference)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("On 2 ranks: pp=2.\nResuming from step 2") == done.stdout.count("Validation loss") == 1
    assert_same_logs("runs/book", "alone")
    assert len(list(Path("runs/book").glob("*.pieces"))) == 1
    capsys.readouterr()
    assert main(["generate", "runs/book", "--prompt=ab", "--tokens=3"]) == 0
    assert capsys.readouterr().out.startswith("ab")
