"""Throughput and accuracy of a small CNN on Fashion-MNIST, on four ranks of which one is five times slower.

A normal step is the median of a run with no slow rank. The slow rank sleeps so that each of its steps, and each of its
trial steps, lasts five of those. A run's time is all of `Trainer.fit`, with the steps before the rank is detached.
"""

import argparse
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tabane as tb
from tabane import data, nn, optim
from tabane.adaptive import RelaxedSync
from tabane.nn import functional as F
from tabane.train import Trainer

RANKS, SLOWNESS, BATCH = 4, 5, 128


class Result(NamedTuple):
    seconds: float
    step: float  # the median
    accuracy: float
    decisions: list[str]


class Sleeper:
    """Makes at least `period` pass between calls, until `duration` has passed since the first."""

    def __init__(self, period: float, duration: float = np.inf) -> None:
        self.period, self.duration, self.first, self.last = period, duration, 0.0, 0.0

    def __call__(self) -> None:
        self.first = self.first or time.perf_counter()
        if self.last - self.first < self.duration:
            time.sleep(max(self.last + self.period - time.perf_counter(), 0))
        self.last = time.perf_counter()


def read_split(folder: Path, name: str) -> data.Arrays:
    images, labels = (data.read_idx(folder / f"{name}-{part}-ubyte.gz") for part in ("images-idx3", "labels-idx1"))
    return data.Arrays(images[:, None].astype(np.float32) / 255, labels.astype(np.int64))


def small_cnn() -> nn.Module:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*stage(1, 16), *stage(16, 32), nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


def train(
    splits: list[data.Arrays], steps: int, seed: int, slow_rank: int, sleeper: Sleeper | None, is_relaxed: bool
) -> Result:
    world = tb.parallel.init()
    tb.seed(seed)
    model = tb.parallel.shard(small_cnn(), f"dp={RANKS}")

    def loss(images: np.ndarray, labels: np.ndarray) -> tb.Tensor:
        if sleeper and world.rank == slow_rank:
            sleeper()
        return F.cross_entropy(model(images), labels)

    def score(images: np.ndarray, labels: np.ndarray) -> dict[str, tb.Tensor]:
        logits = model(images)
        return {"loss": F.cross_entropy(logits, labels), "accuracy": (logits.argmax(axis=1) == labels).mean()}

    share = {"rank": world.rank, "world_size": RANKS}
    loader = data.DataLoader(splits[0], BATCH // RANKS, shuffle=True, drop_last=True, seed=seed, **share)
    optimizer = optim.AdamW(model.parameters(), lr=3e-3)
    policies, stamps = [RelaxedSync(model)] * is_relaxed, []
    options = {"policies": policies, "callbacks": [lambda *_: stamps.append(time.perf_counter())]}
    schedule = optim.lr_scheduler.WarmupCosineLR(optimizer, steps // 20, steps)
    trainer = Trainer(model, loss, optimizer, loader, schedule=schedule, **options)
    world.barrier()
    start = time.perf_counter()
    trainer.fit(steps, progress=False)
    seconds, step = time.perf_counter() - start, statistics.median(b - a for a, b in itertools.pairwise(stamps))
    seconds, step = world.gather_objects([seconds, step])[(slow_rank + 1) % RANKS]
    trainer.validation_fn = score
    accuracy = 100 * trainer.evaluate(data.DataLoader(splits[1], 250))["accuracy"]
    return Result(seconds, step, accuracy, [str(x) for policy in policies for x in policy.decisions])


def measure(arguments: argparse.Namespace) -> None:
    splits = [read_split(arguments.folder, name) for name in ("train", "t10k")]
    steps = arguments.epochs * (len(splits[0]) // BATCH)

    def say(line: str) -> None:
        if tb.parallel.init().rank == 0:
            print(line, flush=True)

    def run(name: str, seed: int, sleeper: Sleeper | None = None, is_relaxed: bool = False) -> Result:
        result = train(splits, steps, seed, arguments.slow_rank, sleeper, is_relaxed)
        rate = steps * BATCH / result.seconds
        say(f"{name:28}{seed:5}{result.seconds:9.1f}{result.step * 1e3:9.1f}{rate:10,.0f}{result.accuracy:10.2f}")
        for decision in result.decisions:
            say(f"    {decision}")
        return result

    train(splits, 30, 0, 0, None, False)  # compiles
    say(f"{RANKS} ranks of one thread on {os.cpu_count()} cores; {steps} steps of {BATCH} images.\n")
    say(f"{'':28}{'seed':>5}{'seconds':>9}{'step ms':>9}{'images/s':>10}{'accuracy':>10}")
    seeds = range(arguments.seeds)
    normal = [run("no slow rank", seed) for seed in seeds]
    period = SLOWNESS * statistics.median(x.step for x in normal)
    run("no slow rank, relaxed", 0, None, True)
    waiting = run("waiting", 0, Sleeper(period))
    relaxed = [run("relaxed", seed, Sleeper(period), True) for seed in seeds]
    run("relaxed, recovering halfway", 0, Sleeper(period, normal[0].seconds / 2), True)
    # Waiting changes no bit of the result, so the runs with no slow rank give its accuracy for every seed.
    gaps = [ours.accuracy - theirs.accuracy for ours, theirs in zip(relaxed, normal)]
    gain = waiting.seconds / statistics.fmean(x.seconds for x in relaxed)
    say(f"\nRelaxed: {gain:.2f}× the throughput of waiting. Accuracy: {', '.join(f'{x:+.2f}' for x in gaps)} points.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--slow-rank", type=int, choices=range(RANKS), default=0)
    arguments = parser.parse_args()
    if tb.parallel.init().size > 1:
        return measure(arguments)
    launcher = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or "mpiexec"
    threads = {"TABANE_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    subprocess.run([launcher, "-n", str(RANKS), sys.executable, *sys.argv], env=os.environ | threads, check=True)


if __name__ == "__main__":
    main()
