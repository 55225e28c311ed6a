"""Wall time to a fixed validation score: float32, each content-aware policy alone, both together, and PyTorch's best.

    python time_to_score.py --data DIR [--peers-python PYTHON] [--entries ...] [resnet20] [llama] [resnet18]

Every entry runs the same schedule from the same weights, in a process of its own. The time runs from the first batch to
the last update, with compilation and probes. The score must be within 0.5 points, or 1% of the loss, of float32's mean.
"""

import argparse
import dataclasses
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from score_tasks import TASKS

ENTRIES = ("float32", "widths", "skip", "together", "torch")
TORCH_FORMS = ("torch", "torch-bf16", "torch-compile", "torch-bf16-compile")
TRIAL_STEPS = 12
SETTINGS = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # or NumPy's idle threads would spin on the cores


def run_here(args):
    changes = {name: value for name in ("steps", "lr", "drift") if (value := getattr(args, name))}
    task = dataclasses.replace(TASKS[args.tasks[0]], **changes)
    if args.run in TORCH_FORMS:
        import score_torch

        train, logits = score_torch.prepare(task, args.run, args.weights)
    else:
        import score_tabane

        train, logits = score_tabane.prepare(task, args.run, args.seed)
    batches, validation = task.data(args.data, args.seed)
    ends = [time.perf_counter()]
    for step, batch in enumerate(batches):
        train(*batch, task.rate(step))
        ends.append(time.perf_counter())
    score = None if task.steps == TRIAL_STEPS else task.score([(logits(x), y) for x, y in validation])
    print(json.dumps({"seconds": ends[-1] - ends[0], "step": float(np.median(np.diff(ends))), "score": score}))


def run_apart(name, entry, seed, args, *options):
    python = args.peers_python if entry in TORCH_FORMS else sys.executable
    given = [f"--{option}={value}" for option in ("data", "steps", "lr", "drift") if (value := getattr(args, option))]
    command = [
        python,
        __file__,
        name,
        f"--run={entry}",
        f"--seed={seed}",
        *given,
        *["--verbose"] * args.verbose,
        *options,
    ]
    found = json.loads(
        subprocess.run(command, stdout=subprocess.PIPE, check=True, env=SETTINGS).stdout.splitlines()[-1]
    )
    print(f"{name:9} {entry:19} seed {seed}  {found}", file=sys.stderr, flush=True)
    return found


def best_of_torch(name, args):
    """Runs the form with the shortest step in a trial, in which `torch.compile` also fills its cache."""
    import score_tabane

    with tempfile.TemporaryDirectory() as folder:
        state = score_tabane.new_model(TASKS[name], 0).state_dict()
        np.savez(f"{folder}/weights.npz", **{key: x.numpy() for key, x in state.items()})
        weights = f"--weights={folder}/weights.npz"
        form = min(
            args.torch_forms, key=lambda x: run_apart(name, x, 0, args, weights, f"--steps={TRIAL_STEPS}")["step"]
        )
        return form, [run_apart(name, form, 0, args, weights)]


def compare(name, args):
    seeds = {entry: range(args.seeds if entry in ("float32", "together") else 1) for entry in args.entries}
    runs = {entry: [] for entry in args.entries if entry != "torch"}
    for seed in range(args.seeds):  # in turns, so that a drift of the machine's speed meets all alike
        for entry in (entry for entry in runs if seed in seeds[entry]):
            runs[entry].append(run_apart(name, entry, seed, args))
    if args.peers_python and "torch" in args.entries:
        runs |= [best_of_torch(name, args)]
    seconds, scores = ({x: statistics.mean(run[key] for run in runs[x]) for x in runs} for key in ("seconds", "score"))
    for entry, each in runs.items():
        line = f"{name:9} {entry:19} {seconds[entry]:6.1f} s  score {scores[entry]:.4g}"
        line += f" ({', '.join(format(run['score'], '.4g') for run in each)})" * (len(each) > 1)
        if "float32" in runs and not TASKS[name].is_close(scores[entry], scores["float32"]):
            line += "  SCORE MISSED"
        others = (x for x in runs if x != entry and (x == "float32" or x in TORCH_FORMS))
        print(line, *(f"{seconds[x] / seconds[entry]:.2f}x {x}" for x in others), sep="  ", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds shakespeare/input.txt")
    parser.add_argument("--peers-python", help="a Python that has PyTorch; without it, only Tabane runs")
    parser.add_argument("--entries", nargs="+", choices=ENTRIES, default=ENTRIES)
    parser.add_argument("--torch-forms", nargs="+", choices=TORCH_FORMS, default=TORCH_FORMS)
    parser.add_argument("--seeds", type=int, default=3, help="for float32, and for the policies together")
    parser.add_argument("--steps", type=int, help="in place of the task's")
    parser.add_argument("--lr", type=float, help="in place of the task's")
    parser.add_argument(
        "--drift", type=float, help="in place of the task's; with 1, every stage freezes when it is due"
    )
    parser.add_argument("--verbose", action="store_true", help="show the policies' decisions")
    for option, kind in {"run": str, "seed": int, "weights": str}.items():  # for the processes that it starts
        parser.add_argument(f"--{option}", type=kind, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.tasks) - set(TASKS):
        parser.error(f"the tasks are {', '.join(TASKS)}, got {unknown.pop()}")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tabane.adaptive").setLevel(logging.INFO if args.verbose else logging.WARNING)
    if args.run:
        return run_here(args)
    for name in args.tasks:
        compare(name, args)


if __name__ == "__main__":
    main()
