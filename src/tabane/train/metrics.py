"""metrics.jsonl, which has a line for each step. See docs/formats.md."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from tabane.data.lines import FilePath

FILE_NAME = "metrics.jsonl"
Metrics = dict[str, float]

_WATCHED = {"loss": "the loss", "grad_norm": "the gradient's norm", "validation_loss": "the validation loss"}
_LINE_START = b'{"step": '
_WHOLE_LINE = re.compile(re.escape(_LINE_START) + rb"(\d+), .*\n")


def diverged(step: int, what: str, value: float) -> FloatingPointError:
    return FloatingPointError(f"training diverged at step {step}: {what} is {value:.3g}")


def require_finite(step: int, metrics: Mapping[str, float]) -> None:
    for name, what in _WATCHED.items():
        if not math.isfinite(metrics.get(name, 0)):
            raise diverged(step, what, metrics[name])


def as_numbers(metrics: Mapping[str, Any]) -> Metrics:
    """Reads each tensor or NumPy scalar."""
    numbers = {name: x.item() if hasattr(x, "item") else x for name, x in metrics.items()}
    for name, x in numbers.items():
        if not isinstance(x, int | float):
            raise TypeError(f"a metric is one number, got {x!r:.60} for {name!r}.")
    return numbers


def averaged(means: Iterable[tuple[Metrics, float]]) -> Metrics:
    """Each metric's mean over the batches that give it, each of which comes with its weight."""
    pairs: dict[str, list[tuple[float, float]]] = {}
    for each, weight in means:
        for name, x in each.items():
            pairs.setdefault(name, []).append((x * weight, weight))
    return {name: sum(x for x, _ in found) / sum(weight for _, weight in found) for name, found in pairs.items()}


def read_metrics(folder: FilePath) -> Iterator[dict[str, Any]]:
    """Each step's metrics, in order. The run may still be training."""
    with Path(folder, FILE_NAME).expanduser().open("rb") as file:
        yield from (json.loads(line) for line in file if line.endswith(b"\n"))


def append_line(file: BinaryIO, step: int, metrics: Metrics) -> None:
    record = {"step": step} | {name: x if math.isfinite(x) else None for name, x in metrics.items()}  # JSON has no NaN
    line = json.dumps(record).encode() + b"\n"
    try:
        while line:
            line = line[file.write(line) :]
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(file.name)) from None


def drop_lines_after(path: Path, step: int) -> None:
    """Cuts off the steps that the checkpoint does not hold, and a line that a crash left unfinished."""
    kept = size = 0
    with open(path, "r+b") as file:
        for number, line in enumerate(file, 1):
            size += len(line)
            if whole := _WHOLE_LINE.fullmatch(line):
                kept = size if int(whole[1]) <= step else kept
            elif line.endswith(b"\n") or not _LINE_START.startswith(line.rstrip(b"\0")[: len(_LINE_START)]):
                raise ValueError(f"line {number} of {path} is not from this run; remove it, or move the file.")
        if kept < size:
            file.truncate(kept)
