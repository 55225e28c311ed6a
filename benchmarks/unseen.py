"""Trains on examples that never recur, and counts what is compiled and launched for them."""

import argparse
import itertools
import statistics
import time
from pathlib import Path

from corpora import corpora
from on_tabane import make_step
from workloads import WORKLOADS

import tabane as tb

SIZE, WARM_UP, COUNTED, TIMED = 32, 12, 32, 8  # a batch's examples, and then numbers of batches


def launches_by_lengths(data: Path | None) -> None:
    workload = WORKLOADS["sentences"](corpora(data))
    step = make_step("sentences", workload, None, False)
    words = list(itertools.chain.from_iterable(workload.batches[0]))
    for distinct in (2, 4, 8, 16, 32):
        with tb.profile() as profile:
            step([words[i : i + 5 + i % distinct] for i in range(SIZE)])
        print(f"sentences {distinct:2} distinct lengths in a batch: {profile.launches} launches")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder of real data sets; without it, the data is synthetic")
    args = parser.parse_args()
    print(f"{corpora(args.data).label} data", flush=True)
    for name in ("treelstm", "tagger", "sentences"):
        workload = WORKLOADS[name](corpora(args.data), size=3 * SIZE)
        step = make_step(name, workload, None, False)
        batches = (batch[i : i + SIZE] for batch in workload.batches for i in range(0, len(batch), SIZE))
        for batch in itertools.islice(batches, WARM_UP):
            step(batch)
        with tb.profile() as profile:
            steps = len([step(batch) for batch in itertools.islice(batches, COUNTED)])
        times = []
        for batch in itertools.islice(batches, TIMED):
            start = time.perf_counter()
            step(batch)
            times.append(time.perf_counter() - start)
        print(
            f"{name:9} {steps * SIZE} new examples: {profile.compilations} compilations,"
            f" {profile.launches / steps:.0f} launches a step; then {statistics.median(times) * 1e3:.1f} ms a step",
            flush=True,
        )
    launches_by_lengths(args.data)


if __name__ == "__main__":
    main()
