"""Measures the time and peak memory of `tabane prepare` on an input, and on one ten times as large.

The text is seeded and has no copies, so the indexes grow as fast as they can. Every figure comes from a fresh process.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

SHAPES = {
    "records": ("jsonl", lambda page: json.dumps({"text": page}) + "\n"),
    "one document": ("txt", lambda page: page + "\n\n"),
    "one line": ("txt", lambda page: "".join(page.split())),
}


def pages(size: int) -> Iterator[str]:
    """Of about 2 KB each, in paragraphs of five lines. Words follow Zipf's law."""
    rng = np.random.default_rng(0)
    words = np.array(["".join(rng.choice(list("etaoinshrdlucmfw"), n)) for n in rng.integers(2, 10, 30_000)])
    while size > 0:
        chosen = words[(len(words) ** rng.random((5, 5, 12))).astype(int) - 1].tolist()
        page = "\n\n".join("\n".join(map(" ".join, paragraph)) for paragraph in chosen)
        size -= len(page)
        yield page


def measure(text: Path, out: Path) -> tuple[float, float]:
    """Seconds, and peak resident MB. The tokenizer's sample is small enough to be full for both inputs."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "tabane", "prepare", str(text), f"--out={out}", "--sample-mib=1", "--overwrite"]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit("tabane prepare failed")
    return time.perf_counter() - start, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=1.5, help="the size of the smaller input")
    args = parser.parse_args()
    print(f"{'input':14}{'MB':>8}{'seconds':>10}{'s per MB':>10}{'peak MB':>10}")
    with tempfile.TemporaryDirectory() as root:
        for shape, (suffix, written) in SHAPES.items():
            for times in (1, 10):
                with open(text := Path(root, f"input.{suffix}"), "w") as file:
                    file.writelines(map(written, pages(int(args.megabytes * times * 1e6))))
                size, (seconds, peak) = text.stat().st_size / 1e6, measure(text, Path(root, "out"))
                print(f"{shape:14}{size:8.1f}{seconds:10.2f}{seconds / size:10.2f}{peak:10.0f}", flush=True)


if __name__ == "__main__":
    main()
