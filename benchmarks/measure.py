"""Times one implementation on one workload, in a process of its own, and prints one JSON line.

    python measure.py on_torch.py treelstm [--data DIR] [--mode torch] [--bf16] [--hidden 256] [--size 8]

An implementation is a file with make_step(name, workload, mode, bf16). A timed step
takes the raw batch and returns the loss as a float: graph building and input conversion count.
"""

import argparse
import itertools
import json
import resource
import runpy
import statistics
import time
from pathlib import Path

from corpora import corpora
from workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("implementation")
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--data", type=Path, help="the folder of real data sets; without it, the data is synthetic")
    parser.add_argument("--mode")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--hidden", type=int)
    parser.add_argument("--size", type=int)
    parser.add_argument("--seconds", type=float, default=4)
    args = parser.parse_args()
    sizes = {key: value for key in ("hidden", "size") if (value := getattr(args, key))}
    data = corpora(args.data)
    workload = WORKLOADS[args.workload](data, **sizes)

    start = time.perf_counter()
    implementation = runpy.run_path(args.implementation)
    step = implementation["make_step"](args.workload, workload, args.mode, args.bf16)
    batches = itertools.cycle(workload.batches)
    losses = [step(next(batches))]
    first = time.perf_counter() - start
    losses += [step(next(batches)) for _ in range(3)]

    times: list[float] = []
    deadline = time.perf_counter() + args.seconds
    while len(times) < 5 or time.perf_counter() < deadline:
        start = time.perf_counter()
        step(next(batches))
        times.append(time.perf_counter() - start)
    result = {
        "workload": args.workload,
        "data": data.label,
        "mode": args.mode,
        "bf16": args.bf16,
        "step_ms": round(statistics.median(times) * 1e3, 3),
        "mean_ms": round(statistics.mean(times) * 1e3, 3),
        "first_step_s": round(first, 2),
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        "losses": [round(loss, 4) for loss in losses],
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
