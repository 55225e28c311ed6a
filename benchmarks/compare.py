"""Runs Tabane and every peer on each workload and prints a table.

    python compare.py [--peers-python PYTHON] [--data DIR] [--bf16] [--rounds 3] [WORKLOAD ...]

Implementations take turns round by round, so that drift of the machine hits them alike. Other
options (--data, --hidden, --size, --seconds) go on to measure.py. Exits 1 if ours fails or its losses differ.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
FIXED = ("mlp", "charlstm", "resnet", "gpt", "llama")
DYNAMIC = ("treelstm", "tagger", "sentences", "beam")
PASSED_ON = ("data", "hidden", "size", "seconds")
PEERS = {
    "torch": ("on_torch.py", DYNAMIC + FIXED),
    "torch-compile": ("on_torch.py", ("mlp", "resnet", "gpt", "llama")),
    "jax": ("on_jax.py", FIXED),
    "dynet": ("on_dynet.py", ("treelstm", "tagger")),
}


def measure(python: str, file: Path, options: list[str]) -> dict[str, Any] | None:
    done = subprocess.run([python, HERE / "measure.py", file, *options], capture_output=True, text=True)
    if done.returncode:
        print(f"{file.name} {' '.join(options)}: {done.stderr.strip().splitlines()[-1:]}", file=sys.stderr)
        return None
    return json.loads(done.stdout.splitlines()[-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=DYNAMIC + FIXED)
    parser.add_argument("--ours", type=Path, default=HERE / "on_tabane.py")
    parser.add_argument("--ours-python", default=sys.executable, help="a Python that has Tabane")
    parser.add_argument("--peers-python", default=sys.executable, help="a Python that has PyTorch, JAX and DyNet")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bf16", action="store_true")
    for option in PASSED_ON:
        parser.add_argument(f"--{option}")
    args = parser.parse_args()
    passed_on = [f"--{option}={value}" for option in PASSED_ON if (value := getattr(args, option))]
    tolerance = 2e-2 if args.bf16 else 2e-3
    print(f"real data from {args.data}" if args.data else "synthetic data; --data DIR reads the real sets", flush=True)
    ratios, failed = [], False
    for workload in args.workloads:
        entries = {
            mode: (args.peers_python, HERE / file, [workload, "--mode", mode, *passed_on])
            for mode, (file, runs) in PEERS.items()
            if workload in runs
        }
        if args.bf16:  # a user would pick a peer's faster precision, so both compete
            narrow = {mode: entry for mode, entry in entries.items() if mode != "dynet"}
            entries |= {f"{mode}-bf16": (*entry[:2], [*entry[2], "--bf16"]) for mode, entry in narrow.items()}
        options = [workload, *passed_on] + ["--bf16"] * args.bf16
        if workload == "treelstm":
            entries["ours-plain"] = (args.ours_python, args.ours, [*options, "--mode", "plain"])
        entries["ours"] = (args.ours_python, args.ours, options)
        rounds = [{mode: measure(*entry) for mode, entry in entries.items()} for _ in range(args.rounds)]
        reference = rounds[0]["torch"]
        if not reference:
            sys.exit("PyTorch gives the reference losses, and its run failed; check --peers-python and --data.")
        times = {}
        for mode in entries:
            results = [result for r in rounds if (result := r[mode])]
            if not results:
                failed |= mode.startswith("ours")
                continue
            last = results[-1]
            same = all(math.isclose(a, b, rel_tol=tolerance) for a, b in zip(last["losses"], reference["losses"]))
            failed |= mode.startswith("ours") and not same
            times[mode] = statistics.median(result["step_ms"] for result in results)
            print(
                f"{workload:9} {mode:18} {times[mode]:9.2f} ms/step  first step {last['first_step_s']:5.1f} s"
                f"  {last['peak_mb']:5} MB  {'same losses' if same else 'LOSSES DIFFER'}",
                flush=True,
            )
        if (plain := times.pop("ours-plain", None)) and "dynet" in times:
            print(f"{workload:9} with no decorator, {plain / times['dynet']:.2f}x DyNet's time")
        if ours := times.pop("ours", None):
            ratios.append(min(times.values()) / ours)
            print(f"{workload:9} {ratios[-1]:.2f}x the fastest peer ({min(times, key=times.__getitem__)})")
    if ratios:
        print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")
    return failed


if __name__ == "__main__":
    sys.exit(main())
