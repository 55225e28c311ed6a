"""A GPU's memory in mixed precision, after Fujii, Watanabe and Yokota (arXiv:2411.06465).

It assumes fused attention and no recomputation, and leaves out buffers and fragmentation, for which the verdict
keeps a margin. Experts, ungated MLPs, ZeRO-2 and 3, and schedules other than 1F1B are counted in the same way.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from tabane.parallel.layout import Layout
from tabane.parallel.planner import closed_forms
from tabane.parallel.planner.architecture import Architecture
from tabane.parallel.planner.job import Job

GIB = 2**30
SAFE_SHARE = 0.8
Verdict = Literal["safe", "risky", "oom"]


class Memory(NamedTuple):
    """The bytes on one rank."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    logits: float
    buffers: float = 0
    runtime: float = 0

    @property
    def state(self) -> float:
        return self.weights + self.gradients + self.optimizer

    @property
    def total(self) -> float:
        return sum(self)

    def verdict(self, capacity: float) -> Verdict:
        total = self.total
        return "safe" if total <= SAFE_SHARE * capacity else "risky" if total <= capacity else "oom"


class Profile(NamedTuple):
    """How a framework keeps its numbers."""

    memory: Callable[[Job, Layout, int], Memory]  # for a size of micro-batch
    element_bytes: int  # of weights and activations
    most_logits: float = math.inf  # a micro-batch with more computes them again for its backward pass


class Held(NamedTuple):
    """The parameters of one rank, before ZeRO, and its share of them if ZeRO cuts them among their copies."""

    whole: float
    shard: float
    block: float  # of one block, which ZeRO-3 gathers at a time


def held_by(rank: int, model: Architecture, layout: Layout) -> Held:
    """`rank` counts along the pipeline."""
    tp, pp, copies = layout.tp, layout.pp, layout.dp * layout.cp
    stages = (rank, pp - 1 - rank) if layout.schedule == "chimera" else (rank,)
    is_first, is_last = 0 in stages, pp - 1 in stages
    tables = (is_first or is_last) if model.tied else is_first + is_last
    layers = len(stages) * model.layers // pp
    shared = (layers * model.block_weights + tables * model.table_weights) / tp
    shared += is_first * model.position_weights + is_last * model.norm_weights * model.width
    experts = model.expert_weights / (tp * layout.ep)
    block = model.block_weights / tp + experts
    return Held(shared + layers * experts, (shared + layers * experts * layout.ep) / copies, block)


def state_of(held: Held, zero: int, weight_bytes: int, optimizer_bytes: int) -> tuple[float, float, float]:
    """The bytes of the weights, the float32 gradients and the optimizer's state."""
    weights, gradients, optimizer = (held.shard if zero >= stage else held.whole for stage in (3, 2, 1))
    return weight_bytes * weights, 4 * gradients, optimizer_bytes * optimizer


def block_activations(model: Architecture, layout: Layout) -> float:
    """The 16-bit elements that one block saves for a token, on one tensor rank."""
    outside = (4 + model.dropout) * model.width  # the inputs of two norms and two sublayers, and two masks of bytes
    inside = 2 * (model.query_width + model.key_width) + (4 if model.gated else 2) * model.top_k * model.hidden
    if model.experts:
        outside += 2 * model.top_k * model.width + 2 * model.experts  # the experts' inputs and outputs; the router's
    return inside / layout.tp + outside / (layout.tp if layout.sp else 1)


def gpu_memory(job: Job, layout: Layout, micro_batch: int) -> Memory:
    """That of the first stage for the paper's schedules, and of the fullest rank for the others."""
    if layout.schedule in ("1f1b", "interleaved"):
        return _on_rank(0, job, layout, micro_batch)
    return max((_on_rank(rank, job, layout, micro_batch) for rank in {0, layout.pp // 2, layout.pp - 1}), key=sum)


def _on_rank(rank: int, job: Job, layout: Layout, micro_batch: int) -> Memory:
    model, pp, held = job.model, layout.pp, held_by(rank, job.model, layout)
    in_flight = closed_forms.activations(layout, job.batch // (micro_batch * layout.dp), rank) / layout.virtual
    weights, gradients, optimizer = state_of(held, layout.zero, 2, 12)
    if layout.schedule == "pipedream":
        weights *= in_flight
    if held.shard < held.whole:
        gradients += (layout.zero >= 2) * 4 * held.block
        weights += (layout.zero >= 3) * 2 * 2 * held.block  # the block in use, and the next
    tokens = job.sequence * micro_batch / layout.cp
    stream = model.width / (layout.tp if layout.sp else 1)
    activations = (
        in_flight * tokens * (2 * block_activations(model, layout) * model.layers / pp + (not rank) * 8 * stream)
    )
    at_the_end = in_flight * (rank == pp - 1)
    if layout.schedule == "chimera":
        at_the_end = rank in (0, pp - 1)
    return Memory(
        weights, gradients, optimizer, activations, at_the_end * tokens * 4 * (stream + model.vocabulary / layout.tp)
    )


MIXED_PRECISION = Profile(gpu_memory, 2)
