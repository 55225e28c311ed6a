"""Tabane's own float32 runs, on the ranks of one machine."""

from __future__ import annotations

import os

from tabane.models import LanguageConfig
from tabane.parallel.layout import Layout
from tabane.parallel.planner.architecture import COVERED, Architecture
from tabane.parallel.planner.cluster import Cluster
from tabane.parallel.planner.job import Job
from tabane.parallel.planner.memory import GIB, Memory, held_by, state_of
from tabane.parallel.planner.search import Choices, Plan, Profile, merit, plans_for


def cpu_memory(job: Job, layout: Layout, micro_batch: int) -> Memory:
    held = held_by(0, job.model, layout)
    return Memory(*state_of(held, layout.zero, 4, 8), 0, 0)


FLOAT32 = Profile(cpu_memory, 4)


def this_machine(ranks: int) -> Cluster:
    """Its memory, shared among the ranks, with the rates of a typical core. Nothing is timed, so plans repeat."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Cluster(
        gpu_memory=memory / ranks / GIB,
        tflops=0.1,
        efficiency=0.85,
        memory_bandwidth=10,
        layer_overhead=100,
        gpus_per_node=ranks,
        node_bandwidth=3,
        node_latency=100,
        overlap=0,  # the cores that compute also copy
    )


def best_layout(
    config: LanguageConfig,
    batch: int,
    sequence: int,
    ranks: int,
    *,
    accumulate: int = 1,
    machine: Cluster | None = None,
) -> Layout:
    """The fastest synchronous layout that fits in memory, for `batch` sequences a step over all ranks.

    Each data rank runs its part of the batch in `accumulate` pieces. A model that the formulas do not cover gets
    data parallelism.
    """
    if ranks == 1:
        return Layout()
    if type(config) not in COVERED:
        if batch % (ranks * accumulate):
            raise ValueError(
                f"a {type(config).__name__} is planned only for data parallelism, and the batch is not a multiple of "
                f"accumulate × ranks = {accumulate} × {ranks}: it is {batch}. Change it, or give a layout."
            )
        return Layout(dp=ranks)
    job = Job(Architecture.of(config), batch, sequence, ranks)
    machine = machine or this_machine(ranks)
    plans: list[Plan] = []
    for zero in range(4):
        found = plans_for(job, machine, Choices(zero=zero, sp=False), FLOAT32)
        plans += [x for x in found if x.accumulation == accumulate and (not zero or x.layout.dp > 1)]
    if not plans:
        raise ValueError(
            f"no valid layout on {ranks} ranks has batch = micro-batch × accumulate × dp, for a batch of {batch} and "
            f"accumulate={accumulate}. Make the batch a multiple of {ranks * accumulate}."
        )
    return min(plans, key=merit).layout
