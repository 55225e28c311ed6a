"""Images a second of a shuffling loader with crop, flip and MixUp, beside PyTorch's with per-image transforms.

    python loading.py [--peers-python PYTHON] [--seconds 1.5]

Both read uint8 arrays in memory, and give computed float32 batches with soft labels. PyTorch needs torchvision, and is
measured at each of several worker counts.
"""

import argparse
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

CLASSES = 10
EPOCH = 1000  # PyTorch's batches in an epoch, so that its workers are not stopped and started


class Case(NamedTuple):
    examples: int
    stored: int
    crop: int
    padding: int
    batch: int


CASES = {"32 pixels": Case(8192, 32, 32, 4, 128), "224 pixels": Case(512, 256, 224, 0, 32)}


def arrays(case: Case) -> tuple[Any, Any]:
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (case.examples, 3, case.stored, case.stored), np.uint8)
    return images, rng.integers(0, CLASSES, case.examples)


def on_tabane(case: Case, workers: int) -> Iterator[Any]:
    import tabane as tb
    from tabane.data import Arrays, DataLoader, augment

    transform = augment.Compose(
        [
            augment.RandomCrop(case.crop, case.padding),
            augment.RandomHorizontalFlip(),
            augment.ToDtype(tb.float32, scale=True),
            augment.MixUp(num_classes=CLASSES),
        ]
    )
    loader = DataLoader(Arrays(*arrays(case)), case.batch, shuffle=True, num_workers=workers, transform=transform)
    for images, labels in loader.forever():
        tb.eval(images, labels)
        yield images, labels


class PerImage:
    """A dataset and its `collate`, as torchvision's guide to MixUp has them."""

    def __init__(self, case: Case) -> None:
        import torch
        from torchvision.transforms import v2

        self.images, self.labels = map(torch.from_numpy, arrays(case))
        self.transform = v2.Compose(
            [
                v2.RandomCrop(case.crop, case.padding or None),
                v2.RandomHorizontalFlip(),
                v2.ToDtype(torch.float32, scale=True),
            ]
        )
        self.stack, self.mix = torch.utils.data.default_collate, v2.MixUp(num_classes=CLASSES)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Any:
        return self.transform(self.images[index]), self.labels[index]

    def collate(self, examples: list[Any]) -> Any:
        return self.mix(*self.stack(examples))


def on_torch(case: Case, workers: int) -> Iterator[Any]:
    from torch.utils.data import DataLoader, RandomSampler

    dataset = PerImage(case)
    sampler = RandomSampler(dataset, num_samples=EPOCH * case.batch)
    loader = DataLoader(dataset, case.batch, sampler=sampler, num_workers=workers, collate_fn=dataset.collate)
    while True:
        yield from loader


def rate(batches: Iterator[Any], case: Case, workers: int, seconds: float) -> float:
    for images, labels in itertools.islice(batches, 8 + 2 * workers):  # which also uses up what was read ahead
        assert (images.shape, labels.shape) == ((case.batch, 3, case.crop, case.crop), (case.batch, CLASSES))
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        count += len(next(batches)[0])
    return count / elapsed


def measure(side: str, seconds: float) -> None:
    """Prints a line for each case: the best rate, and its number of workers."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    loader, counts = (on_tabane, {1}) if side == "tabane" else (on_torch, {0, 1, cores // 2, cores, cores + cores // 2})
    for case in CASES.values():
        print(*max((rate(loader(case, workers), case, workers, seconds), workers) for workers in sorted(counts)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers-python", default=sys.executable, help="a Python that has PyTorch and torchvision")
    parser.add_argument("--seconds", type=float, default=1.5, help="of each measurement")
    parser.add_argument("--side", choices=["tabane", "torch"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        measure(args.side, args.seconds)
        return

    def run(python: str, side: str) -> list[list[str]]:
        command = [python, __file__, f"--side={side}", f"--seconds={args.seconds}"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{side} failed in {python}: {done.stderr.strip().splitlines()[-1:]}")
        return [line.split() for line in done.stdout.splitlines()]

    results = zip(CASES, run(sys.executable, "tabane"), run(args.peers_python, "torch"))
    print(f"{'images a second':16}{'Tabane':>10}{'PyTorch':>10}{'workers':>9}{'ratio':>8}")
    for name, (ours, _), (theirs, workers) in results:
        print(f"{name:16}{float(ours):10,.0f}{float(theirs):10,.0f}{workers:>9}{float(ours) / float(theirs):7.2f}x")


if __name__ == "__main__":
    main()
