"""The planner's peak memory and step time beside measured ones, for a Llama on two ranks of one thread each."""

import argparse
import dataclasses
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import tabane as tb
from tabane import models, nn, optim
from tabane.parallel.layout import Layout
from tabane.parallel.planner import FLOAT32, Architecture, Choices, Cluster, Job, Plan, plans_for, this_machine
from tabane.parallel.planner.memory import held_by, state_of

RANKS, MIB = 2, 2**20
LAYOUTS = ["dp=2", "dp=2,zero=1", "dp=2,zero=2", "dp=2,zero=3", "tp=2", "cp=2", "pp=2", "pp=2,schedule=zb-h1"]


def seconds(action: Callable[[], Any], count: int) -> float:
    """The median, after two runs that compile and allocate."""
    times = []
    for _ in range(2 + count):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def measure_machine() -> dict[str, float]:
    """On all ranks at once, as in training. No model is run."""
    world = tb.parallel.init()
    x, weight, long = tb.random.normal((256, 1024)), tb.random.normal((1024, 1024)), tb.random.normal((1 << 24,))
    short, message = np.zeros(16, np.float32), np.zeros(1 << 21, np.float32)
    tb.eval(x, weight, long)
    world.barrier()
    rates = {
        "tflops": 2 * x.size * 1024 / seconds(lambda: tb.eval(x @ weight.T), 50) / 1e12,
        "efficiency": 1,
        "memory_bandwidth": 2 * 4 * long.size / seconds(lambda: tb.eval(long + 1), 20) / 1e9,
    }
    return rates | {
        "node_latency": seconds(lambda: world.all_reduce(short).wait(), 200) / 2 * 1e6,
        "node_bandwidth": message.nbytes / seconds(lambda: world.all_reduce(message).wait(), 30) / 1e9,
    }


def measure_layout(layout: Layout, arguments: argparse.Namespace) -> dict[str, float]:
    world = tb.parallel.init()
    model = tb.parallel.shard(models.Llama(config_of(arguments)), layout)
    optimizer = optim.AdamW(model.parameters(), 1e-4)
    shape = arguments.batch // (arguments.micro_batch * layout.dp), arguments.micro_batch, arguments.sequence + 1
    tokens = np.random.default_rng(world.rank if layout.dp > 1 else 0).integers(arguments.vocabulary, size=shape)
    batches = [(each[:, :-1], each[:, 1:]) for each in tokens]

    def step() -> None:
        optimizer.zero_grad()
        losses = tb.parallel.backward(model, model.loss, batches)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        tb.eval(losses)

    own = seconds(step, arguments.steps), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    slowest, fullest = map(max, zip(*world.gather_objects(own)))
    return {"seconds": slowest, "bytes": fullest * (1 if sys.platform == "darwin" else 1024)}


def config_of(arguments: argparse.Namespace) -> models.LlamaConfig:
    width = arguments.width
    sizes = {"layers": arguments.layers, "heads": width // 64, "kv_heads": width // 128, "hidden": width * 11 // 4}
    return models.LlamaConfig(arguments.vocabulary, width=width, context=arguments.sequence, **sizes)


def on_two_ranks(task: str) -> dict[str, float]:
    """In new processes, so that the peak memory is this task's own."""
    launcher = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or "mpiexec"
    command = [launcher, "-n", str(RANKS), sys.executable, __file__, *sys.argv[1:], "--task", task]
    threads = {"TABANE_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=os.environ | threads, stdout=subprocess.PIPE, check=True, timeout=600)
    return json.loads(done.stdout.splitlines()[-1])


def predict(job: Job, machine: Cluster, layout: Layout, micro_batch: int) -> Plan:
    sizes = {field.name: getattr(layout, field.name, micro_batch) for field in dataclasses.fields(Choices)}
    [plan] = plans_for(job, machine, Choices(**sizes), FLOAT32)
    return plan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=LAYOUTS)
    sizes = {"layers": 8, "width": 512, "vocabulary": 4096, "sequence": 256, "batch": 4, "micro-batch": 1, "steps": 3}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--task", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if task := arguments.task:
        result = measure_machine() if task == "machine" else measure_layout(Layout.parse(task), arguments)
        if tb.parallel.init().rank == 0:
            print(json.dumps(result))
        return

    job = Job(Architecture.of(config_of(arguments)), arguments.batch, arguments.sequence, RANKS)
    machine = dataclasses.replace(this_machine(RANKS), **on_two_ranks("machine"))
    print(
        f"{machine.tflops * 1e3:.0f} GFLOP/s and {machine.memory_bandwidth:.1f} GB/s of memory on each rank; "
        f"{machine.node_bandwidth:.1f} GB/s and {machine.node_latency:.0f} µs between them.\n"
        f"{job.model.parameters:,} parameters, and {job.batch} sequences of {job.sequence} tokens a step.\n\n"
        f"{'':22}{'peak MiB':>10}{'predicted':>10}{'error':>7}{'step ms':>10}{'predicted':>10}{'error':>7}"
    )
    peaks = {}
    for text in arguments.layouts:
        layout = Layout.parse(text).fitted(RANKS)
        plan, measured = predict(job, machine, layout, arguments.micro_batch), on_two_ranks(str(layout))
        peaks[layout] = measured["bytes"]
        pairs = (measured["bytes"] / MIB, plan.memory.total / MIB), (measured["seconds"] * 1e3, plan.time.total * 1e3)
        print(
            f"{text:22}",
            *(f"{real:10.0f}{ours:10.0f}{ours / real - 1:+7.0%}" for real, ours in pairs),
            sep="",
            flush=True,
        )

    stages = [Layout(dp=RANKS, zero=zero) for zero in range(4)]
    if peaks.keys() >= set(stages):
        states = [sum(state_of(held_by(0, job.model, each), each.zero, 4, 8)) for each in stages]
        print(f"\n{'MiB':6}{'peak':>8}{'state by the formula':>22}{'saved':>8}{'by the formula':>16}")
        for each, state in zip(stages, states):
            saved, expected = peaks[stages[0]] - peaks[each], states[0] - state
            print(
                f"ZeRO-{each.zero}{peaks[each] / MIB:8.0f}{state / MIB:22.0f}{saved / MIB:8.0f}{expected / MIB:16.0f}"
            )


if __name__ == "__main__":
    main()
