"""Times two ranks of one thread: against one rank, and against PyTorch's DDP and FSDP over Gloo.

    python parallel.py [--peers-python PYTHON] [--data DIR] [--rounds 3] [--layouts dp=2 dp=2,zero=3] [gpt] [llama]

Every entry gives each data rank the same batch size, so the one rank does half the work of a step. Entries take turns
round by round. Exits 1 if the losses differ.
"""

import argparse
import contextlib
import itertools
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from corpora import corpora
from workloads import WORKLOADS

RANKS = 2
SIZES = {"gpt": 6, "llama": 1}  # sequences on each rank
STEPS = {"gpt": 100, "llama": 6}  # that are timed
WARM_UP = 4
ONE_RANK, PEERS = "one rank", ("ddp", "fsdp")
SETTINGS = {"TABANE_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))


def tabane_step(name, workload, layout):
    import on_tabane

    import tabane as tb

    world = tb.parallel.init()
    model = on_tabane.MODELS[name](workload.weights, **workload.config)
    if layout != ONE_RANK:
        tb.parallel.shard(model, layout)
    return world.rank, on_tabane.training_step(model, workload, contextlib.nullcontext())


def torch_step(name, workload, peer, rank, store):
    import on_torch
    import torch
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo", f"file://{store}", world_size=RANKS, rank=rank)
    weights, config = on_torch.weights_and_config(name, workload)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = torch.nn.ParameterList(weights.values())

        def forward(self, x, y):
            return getattr(on_torch, name)(dict(zip(weights, self.weights)), config, x, y)

    if peer == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(Model(), gradient_as_bucket_view=True, static_graph=True)
    else:
        model = fully_shard(Model())  # as one unit, which gathers the weights only once a step
    return rank, on_torch.training_step(model, model.parameters(), workload, False)


def run_rank(args):
    """Rank 0 prints its losses and its median step."""
    [name], sizes = args.workloads, {"hidden": args.hidden} if args.hidden else {}
    workload = WORKLOADS[name](corpora(args.data), size=RANKS * SIZES[name], **sizes)
    if args.entry in PEERS:
        rank, step = torch_step(name, workload, args.entry, args.rank, args.store)
    else:
        rank, step = tabane_step(name, workload, args.entry)
    own = slice(rank * SIZES[name], (rank + 1) * SIZES[name])
    batches = itertools.cycle([(x[own], y[own]) for x, y in workload.batches])
    losses, times = [], []
    for batch in itertools.islice(batches, WARM_UP + (args.steps or STEPS[name])):
        start = time.perf_counter()
        losses.append(step(batch))
        times.append(time.perf_counter() - start)
    if rank == 0:
        print(json.dumps({"step_ms": statistics.median(times[WARM_UP:]) * 1e3, "losses": losses[:WARM_UP]}))
    if args.entry in PEERS:
        import torch

        torch.distributed.barrier()
        torch.distributed.destroy_process_group()  # or Gloo's threads may abort the exit


def measure(name, entry, args):
    command = [__file__, name, "--entry", entry]
    command += [f"--{option}={value}" for option in ("data", "hidden", "steps") if (value := getattr(args, option))]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        if entry in PEERS:
            commands = [[args.peers_python, *command, f"--rank={x}", f"--store={folder}/store"] for x in range(RANKS)]
        else:
            commands = [[*[MPIEXEC, "-n", str(RANKS)] * (entry != ONE_RANK), sys.executable, *command]]
        processes = [subprocess.Popen(x, stdout=subprocess.PIPE, env=os.environ | SETTINGS) for x in commands]
        for process in processes:
            running.callback(process.kill)
        output = processes[0].communicate(timeout=600)[0]
        if processes[0].returncode or any(process.wait(60) for process in processes):
            sys.exit(f"{name} failed with {entry}.")
    return json.loads(output.splitlines()[-1])


def compare(name, args):
    peers = PEERS if args.peers_python else ()
    entries = [ONE_RANK, *peers, *args.layouts]
    rounds = [{entry: measure(name, entry, args) for entry in entries} for _ in range(args.rounds)]
    times = {entry: statistics.median(each[entry]["step_ms"] for each in rounds) for entry in entries}
    reference, are_all_same = rounds[0][entries[1]]["losses"], True
    print(f"{name:6} {ONE_RANK:14} {times[ONE_RANK]:9.2f} ms/step")
    for entry in entries[1:]:
        is_same = all(math.isclose(a, b, rel_tol=1e-4) for a, b in zip(rounds[0][entry]["losses"], reference))
        are_all_same &= is_same
        ratios = [f"{RANKS * times[ONE_RANK] / times[entry]:.2f}x one rank's throughput"]
        ratios += [f"{times[peer] / times[entry]:.2f}x {peer}" for peer in peers]
        verdict = "same losses" if is_same else "LOSSES DIFFER"
        print(f"{name:6} {entry:14} {times[entry]:9.2f} ms/step  {verdict}", *ratios * (entry not in peers), sep="  ")
    return are_all_same


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(SIZES))
    parser.add_argument("--peers-python", help="a Python that has PyTorch; without it, only Tabane runs")
    parser.add_argument("--layouts", nargs="+", default=["dp=2", "dp=2,zero=3"], help="each must have dp=2")
    parser.add_argument("--data", type=Path, help="the folder of real data sets; without it, the data is synthetic")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--hidden", type=int)
    for option, kind in {"entry": str, "rank": int, "store": str}.items():  # for the processes that it starts
        parser.add_argument(f"--{option}", type=kind, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(SIZES):
        parser.error(f"the workloads are {' and '.join(SIZES)}, got {unknown.pop()}")
    if args.entry:
        return run_rank(args)
    print(f"real data from {args.data}" if args.data else "synthetic data; --data DIR reads the real sets", flush=True)
    return [compare(name, args) for name in args.workloads].count(False) > 0


if __name__ == "__main__":
    sys.exit(main())
