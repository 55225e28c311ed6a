"""Real processes that are killed, and a disk that really fills."""

import contextlib
import os
import random
import resource
import shutil
import signal
import struct
import subprocess
import sys
import time

import numpy as np
import pytest
from support import training
from support.training import Part, files, new_trainer
from tensorboardX.proto.event_pb2 import Event

from tabane.train import Checkpoint, read_metrics

KILLS, LIFE = 20, 12  # a child makes at most so many steps
STEPS = KILLS * LIFE + 5


@contextlib.contextmanager
def child(*arguments):
    command = [sys.executable, training.__file__, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "starting\n"
            yield process
        finally:
            process.kill()


def scalars(folder):
    [path] = (folder / "tensorboard").iterdir()
    found, rest = [], path.read_bytes()
    while rest:
        [length] = struct.unpack_from("<Q", rest)
        event, rest = Event.FromString(rest[12 : 12 + length]), rest[16 + length :]
        found += [(event.step, x.tag, x.simple_value) for x in event.summary.value]
    return found


def is_saving(folder):
    return any(name.endswith(".draft") for name in os.listdir(folder))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    with child(folder := tmp_path_factory.mktemp("whole"), STEPS) as process:
        assert process.wait() == 0
    return folder


def assert_ends_as(whole, folder):
    with child(folder, STEPS) as process:
        assert process.wait() == 0
    assert sorted(os.listdir(folder)) == ["checkpoint.safetensors", "metrics.jsonl", "tensorboard"]
    assert files(folder) == files(whole)
    logged = [(x["step"], tag, np.float32(x[tag])) for x in read_metrics(whole) for tag in x if tag != "step"]
    assert scalars(folder) == scalars(whole) == logged


def test_twenty_kills_lose_only_the_steps_since_a_checkpoint(tmp_path, whole):
    rng, saved, torn_saves = random.Random(0), 0, 0
    for number in range(KILLS):
        with child(tmp_path, STEPS, saved + LIFE) as process:
            # Some die while they resume, some at any step, and some once a save is under way.
            steps = [int(process.stdout.readline()) for _ in range(rng.randint(1, 7) if number % 4 else 0)]
            deadline = time.monotonic() + 1
            while number % 2 and not is_saving(tmp_path) and time.monotonic() < deadline:
                time.sleep(0.0001)
            time.sleep(rng.uniform(0, 0.001 if number % 2 else 0.03))
            process.kill()
            steps += map(int, process.stdout)
            assert process.wait() == -signal.SIGKILL
        torn_saves += is_saving(tmp_path)
        if steps:
            assert steps[0] == saved + 1
            saved = Checkpoint.load(tmp_path).step
            assert saved >= steps[-1] - 2 * 3  # one save was under way, and the next was waiting for it
    assert torn_saves and saved
    assert_ends_as(whole, tmp_path)


def test_a_process_saves_on_each_signal_and_says_so_in_its_status(tmp_path, whole):
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        with child(tmp_path, STEPS) as process:
            steps = [process.stdout.readline()]
            process.send_signal(number)
            steps += process.stdout
            assert process.wait() == 128 + number
        assert Checkpoint.load(tmp_path).step == int(steps[-1])
    assert_ends_as(whole, tmp_path)


def test_another_process_is_kept_out_until_the_first_dies(tmp_path):
    with child(tmp_path, STEPS, 1) as process:
        process.stdout.readline()
        with pytest.raises(BlockingIOError, match="another run"):
            training.main(tmp_path, STEPS)
    training.main(tmp_path, STEPS)


@pytest.fixture(params=["small file system", "limit on a file's size"])
def disk(request, tmp_path):
    """A folder, and a context manager in which it has no room for a checkpoint."""

    @contextlib.contextmanager
    def filled():
        (tmp_path / "filler").write_bytes(bytes(shutil.disk_usage(tmp_path).free - 50_000))
        yield
        (tmp_path / "filler").unlink()

    @contextlib.contextmanager
    def limited():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    if request.param != "small file system":
        yield tmp_path, limited
    elif subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("this user cannot mount a file system")
    else:
        yield tmp_path, filled
        subprocess.run(["umount", tmp_path], check=True)


def test_a_full_disk_leaves_the_previous_checkpoint_whole(disk, tmp_path_factory):
    def train(folder, steps):
        trainer = new_trainer(validation=None, parts={"ballast": Part(np.zeros(100_000, np.float32))})
        with trainer.resumable(folder, save_every=4):
            trainer.fit(steps, progress=False)
        return files(folder)

    folder, full = disk[0] / "run", disk[1]
    expected, before = train(tmp_path_factory.mktemp("roomy"), 12), train(folder, 4)
    with full(), pytest.raises(OSError, match=r"step 8 could not be saved.*(No space|too large).*holds step 4"):
        train(folder, 12)
    assert files(folder)["checkpoint.safetensors"] == before["checkpoint.safetensors"]
    assert not is_saving(folder)
    assert train(folder, 12) == expected
