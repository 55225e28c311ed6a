"""Tabane's own float32 runs, on the ranks of one machine."""

from __future__ import annotations

import dataclasses
import os

from tabane.models import LanguageConfig
from tabane.models.language import _MANY_LOGITS
from tabane.nn.functional.output_layer import _chunk_starts
from tabane.parallel.layout import Layout
from tabane.parallel.planner import closed_forms
from tabane.parallel.planner.architecture import COVERED, Architecture
from tabane.parallel.planner.cluster import Cluster
from tabane.parallel.planner.job import Job
from tabane.parallel.planner.memory import GIB, Memory, Profile, held_by, state_of
from tabane.parallel.planner.search import Choices, Plan, merit, plans_for

# Fitted to the peak resident memory of real runs, which benchmarks/prediction.py checks.
_RUNTIME, _MPI, _TRACES = 130 * 2**20, 25 * 2**20, 25 * 2**20  # Python, NumPy and LLVM; then what each of those adds
_ZERO_COPIES = (0, 0.5, 1.0, 0.5)  # of a rank's weights, for each stage: the shards and wholes on their way
_ACCUMULATING_COPIES = 0.8

_MARGIN = 1.25  # a smaller gain over data parallelism is within the error of the predicted times


def cpu_memory(job: Job, layout: Layout, micro_batch: int) -> Memory:
    """The peak resident memory of the fullest rank, under Adam."""
    return max((_on_rank(rank, job, layout, micro_batch) for rank in {0, layout.pp // 2, layout.pp - 1}), key=sum)


def _on_rank(rank: int, job: Job, layout: Layout, micro_batch: int) -> Memory:
    model, count, held = job.model, job.batch // (micro_batch * layout.dp), held_by(rank, job.model, layout)
    if not (rank or model.tied):  # tp splits only the weights of products
        rest = model.table_weights * (1 - 1 / layout.tp)
        held = held._replace(whole=held.whole + rest, shard=held.shard + rest / (layout.dp * layout.cp))
    weights, gradients, optimizer = state_of(held, layout.zero, 4, 8)
    in_flight = closed_forms.activations(layout, count, rank) / layout.virtual
    tokens = job.sequence * micro_batch // layout.cp
    activations = 4 * in_flight * tokens * _saved_by_block(model, layout) * model.layers / layout.pp
    logits = 4 * tokens * _saved_by_loss(model, layout, micro_batch * job.sequence) * (rank == layout.pp - 1)
    logits *= in_flight if layout.schedule in ("gpipe", "zb-h1") else 1

    is_sharded = held.shard < held.whole
    if layout.ranks == 1:  # the gradients before clipping take the activations' place
        copies = max(1 - (activations + logits) / weights, 0)
    else:
        copies = _ZERO_COPIES[layout.zero] * is_sharded + (in_flight - 1) * (layout.schedule == "pipedream")
        copies += _ACCUMULATING_COPIES * (count > 1 and layout.pp == 1 and not (is_sharded and layout.zero == 2))
    is_traced = layout.ranks > layout.dp or layout.ep > 1 or layout.zero == 3
    runtime = _RUNTIME + _MPI * (layout.ranks > 1) + _TRACES * is_traced
    return Memory(weights, gradients, optimizer, activations, logits, 4 * copies * held.whole, runtime)


def _saved_by_block(model: Architecture, layout: Layout) -> float:
    """The elements for each token: the operands and results of products and of attention."""
    outside = (4 + 2 * model.top_k * bool(model.experts)) * model.width
    inside = 4 * model.query_width + (2 + model.gated) * model.top_k * model.hidden
    if layout.cp > 1:  # a result for each chunk of the ring, and the keys and values that came by
        inside += 2 * layout.cp * (model.query_width + model.key_width)
    return inside / layout.tp + outside / (layout.tp if layout.sp else 1)


def _saved_by_loss(model: Architecture, layout: Layout, tokens: int) -> float:
    chunks = len(_chunk_starts(model.vocabulary)) if tokens * model.vocabulary > _MANY_LOGITS else 1
    return 2 * model.vocabulary / (chunks * layout.tp) + (2 + chunks) * model.width


FLOAT32 = Profile(cpu_memory, 4, _MANY_LOGITS)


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
    whole_weights: bool = False,
    machine: Cluster | None = None,
) -> Layout:
    """The fastest synchronous layout that fits in memory, for `batch` sequences a step over all ranks.

    Each data rank runs its part of the batch in `accumulate` pieces. ZeRO goes no further than memory needs. With
    `whole_weights`, which Muon needs, or for a model that the formulas do not cover, it is plain data parallelism.
    """
    plans: dict[Layout, Plan] = {}
    if type(config) in COVERED and not whole_weights and ranks > 1:
        job, machine = Job(Architecture.of(config), batch, sequence, ranks), machine or this_machine(ranks)
        for zero in range(4):
            for plan in plans_for(job, machine, Choices(zero=zero, sp=False), FLOAT32):
                lower = plans.get(sizes := dataclasses.replace(plan.layout, zero=0))
                if plan.accumulation == accumulate and (not lower or _fits_better(plan, lower)):
                    plans[sizes] = plan
    if plans:
        best, plain = min(plans.values(), key=merit), plans.get(Layout(dp=ranks))
        if plain and plain.verdict == "safe" and plain.time.total < _MARGIN * best.time.total:
            return plain.layout
        return best.layout
    if batch % (accumulate * ranks):
        raise ValueError(
            f"no layout suits a batch of {batch}: data parallelism needs a multiple of accumulate × ranks = "
            f"{accumulate} × {ranks} = {accumulate * ranks}. Change the batch, or give a layout."
        )
    return Layout(dp=ranks)


def _fits_better(plan: Plan, other: Plan) -> bool:
    return other.verdict != "safe" and plan.memory.total < other.memory.total
