"""Measures Tabane's import time, its first gpt step with a cold and a warm kernel cache, and its memory over a run.

Every figure comes from a fresh process. The kernel cache is a temporary folder, so the user's own is untouched.
"""

import argparse
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from corpora import corpora
from workloads import gpt

TIME_IMPORT = "import time; start = time.perf_counter(); import tabane; print(time.perf_counter() - start)"


def resident_mb() -> float:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) / 1024


def train(data: Path | None, steps: int) -> dict[str, Any]:
    """Times the first step as measure.py does: from before Tabane is imported until the loss is read."""
    workload = gpt(corpora(data))
    batches = itertools.cycle(workload.batches)
    start = time.perf_counter()
    from on_tabane import make_step

    step = make_step("gpt", workload, None, False)
    step(next(batches))
    first = time.perf_counter() - start
    resident = {}
    for done in range(2, steps + 1):
        step(next(batches))
        if done % max(steps // 10, 1) == 0 or done == steps:
            resident[done] = resident_mb()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return {"first_step_s": first, "resident_mb": resident, "peak_mb": peak}


def in_new_process(cache: str, *arguments: str) -> Any:
    environment = os.environ | {"TABANE_CACHE_DIR": cache}
    return json.loads(subprocess.check_output([sys.executable, *arguments], env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder of real data sets; without it, the data is synthetic")
    parser.add_argument("--steps", type=int, default=1000, help="how long to watch the memory")
    parser.add_argument("--rounds", type=int, default=3, help="each time is the median of this many")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if args.child:
        print(json.dumps(train(args.data, args.steps)))
        return

    print(f"{corpora(args.data).label} data", flush=True)
    child = [__file__, "--child", *([f"--data={args.data}"] if args.data else [])]
    with tempfile.TemporaryDirectory() as root:
        caches = [os.path.join(root, str(i)) for i in range(args.rounds)]
        seconds = statistics.median(in_new_process(cache, "-c", TIME_IMPORT) for cache in caches)
        print(f"{'import tabane':28}{seconds:8.3f} s", flush=True)
        for state in ("cold", "warm"):
            seconds = statistics.median(in_new_process(cache, *child, "--steps=1")["first_step_s"] for cache in caches)
            print(f"{f'first gpt step, {state} cache':28}{seconds:8.3f} s", flush=True)
        run = in_new_process(caches[0], *child, f"--steps={args.steps}")
    for step, megabytes in run["resident_mb"].items():
        print(f"{f'resident after step {step}':28}{megabytes:8.1f} MB")
    print(f"{'peak resident':28}{run['peak_mb']:8.1f} MB")


if __name__ == "__main__":
    main()
