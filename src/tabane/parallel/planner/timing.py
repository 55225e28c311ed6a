"""A step's time: each stage's arithmetic and messages, put through the pipeline's schedule."""

from __future__ import annotations

from typing import NamedTuple

from tabane.parallel.layout import Layout
from tabane.parallel.planner import closed_forms
from tabane.parallel.planner.cluster import Cluster
from tabane.parallel.planner.job import Job
from tabane.parallel.planner.memory import MIXED_PRECISION, Profile, block_activations, held_by
from tabane.parallel.planner.simulator import StageTime

_ATTENTION_BACKWARD = 2.5  # times the forward pass, since it computes the scores again
_ACTIVATION_TRIPS = 3  # how often the elements that a block saves cross the memory bus, in each direction
_WEIGHTS_IN_A_BLOCK = 9  # a Llama's: four for attention, three for the MLP and two norms
_UPDATE_BYTES = 32  # for each parameter: clipping reads the gradient, and Adam reads four values and writes three


class StepTime(NamedTuple):
    """Seconds on the busiest rank. Messages count only as far as no arithmetic hides them."""

    compute: float
    tensor: float
    context: float
    expert: float
    pipeline: float
    bubble: float
    data: float
    update: float

    @property
    def total(self) -> float:
        return sum(self)


class Timing:
    """The times of one layout, for any micro-batch."""

    def __init__(self, job: Job, layout: Layout, cluster: Cluster, profile: Profile = MIXED_PRECISION) -> None:
        self.job, self.layout, self.cluster, self._bytes = job, layout, cluster, profile.element_bytes
        self._most_logits = profile.most_logits
        self._tensor, self._context = cluster.link(layout, "tp"), cluster.link(layout, "cp")
        self._pipeline, self._experts = cluster.link(layout, "pp"), cluster.link(layout, "dp")
        self._flops, self._bus = cluster.tflops * 1e12 * cluster.efficiency, cluster.memory_bandwidth * 1e9
        self._layers = job.model.layers // (layout.pp * layout.virtual)
        self._held = held = held_by(layout.pp - 1, job.model, layout)
        self._updating = _UPDATE_BYTES * (held.shard if layout.zero else held.whole) / self._bus
        # Each expert under ep has copies only along the context axis.
        own = self._layers * layout.virtual * job.model.expert_weights / (layout.tp * layout.ep) * (layout.ep > 1)
        copies = cluster.link(layout, "dp", "cp")
        self._reducing, self._gathering = (
            copies.gather(size * (held.whole - own)) + (self._context.gather(size * own) if own else 0)
            for size in (4, self._bytes)
        )
        if layout.zero == 3:  # each weight travels alone, and not in a bucket
            latency = self._layers * layout.virtual * _WEIGHTS_IN_A_BLOCK * copies.gather(0)
            self._reducing, self._gathering = self._reducing + latency, self._gathering + latency

    def stages(self, micro_batch: int) -> tuple[StageTime, StageTime]:
        """Any stage but the last, and the last, which also has the output layer."""
        return self._stages(micro_batch)[:2]

    def step(self, micro_batch: int) -> StepTime:
        layout, count = self.layout, self.job.batch // (micro_batch * self.layout.dp)
        stage, last, messages = self._stages(micro_batch)
        busy = closed_forms.busy_time(layout, count, stage, last)
        bubble = max(closed_forms.duration(layout, count, stage, last) - busy, 0)
        tensor, context, expert, pipeline, data = (count * layout.virtual * each for each in messages)
        updates = count * stage.update
        compute = busy - tensor - context - expert - pipeline - data - updates
        if layout.schedule != "pipedream":
            data, updates = data + self._at_the_end(stage), self._updating
        return StepTime(compute, tensor, context, expert, pipeline, bubble, data, updates)

    def _stages(self, micro_batch: int) -> tuple[StageTime, StageTime, tuple[float, ...]]:
        model, layout, cluster, layers = self.job.model, self.layout, self.cluster, self._layers
        tokens = self.job.sequence * micro_batch / layout.cp
        stream = tokens * model.width * self._bytes
        local = stream / (layout.tp if layout.sp else 1)

        # Each of the three passes moves the weights or their gradients, so a small micro-batch is bound by memory.
        products = 2 * tokens * model.active_weights / layout.tp / self._flops
        products += 4 * self._held.block / self._bus + cluster.layer_overhead * 1e-6
        attention = tokens * model.attention_flops(self.job.sequence) / layout.tp / self._flops
        elementwise = _ACTIVATION_TRIPS * tokens * block_activations(model, layout) * self._bytes / self._bus
        logits = tokens * model.vocabulary / layout.tp
        head = (2 * logits * model.width) / self._flops + 4 * (logits + model.table_weights / layout.tp) / self._bus

        tensor = layers * 4 * self._tensor.gather(stream)
        expert = layers * 2 * self._experts.all_to_all(model.top_k * local) if layout.ep > 1 else 0
        pipeline = self._pipeline.send(local)
        ring = (layout.cp - 1) * self._context.send(2 * tokens * model.key_width / layout.tp * self._bytes)
        ring_forward = layers * cluster.exposed(ring, attention)
        ring_backward = layers * cluster.exposed(2 * ring, 2 * attention)
        alike = layers * (products + elementwise) + tensor + expert + pipeline
        forward = alike + layers * attention + ring_forward
        backward = alike + layers * _ATTENTION_BACKWARD * attention + ring_backward
        weight = layers * products

        # Sharded weights and gradients travel with every micro-batch.
        gathering = cluster.exposed(self._gathering / layout.virtual, forward) if layout.zero == 3 else 0
        reducing = cluster.exposed(self._reducing / layout.virtual, backward + weight) if layout.zero >= 2 else 0
        if layout.zero == 3 and self._held.shard < self._held.whole:
            # Within a pass, each collective copies its operand in and its result out, which no arithmetic hides.
            copying = 2 * (self._held.whole + self._held.shard) / layout.virtual / self._bus
            gathering, reducing = gathering + self._bytes * copying, reducing + 4 * copying
        stage = StageTime(forward + gathering, backward + gathering + reducing, weight)
        if layout.schedule == "pipedream":
            stage = stage._replace(update=self._at_the_end(stage) + self._updating)
        again = head * (self.job.sequence * micro_batch * model.vocabulary > self._most_logits)
        last = StageTime(stage.forward + head, stage.input + head + again, weight + head, stage.update)
        return (
            stage,
            last,
            (2 * tensor, ring_forward + ring_backward, 2 * expert, 2 * pipeline, 2 * gathering + reducing),
        )

    def _at_the_end(self, stage: StageTime) -> float:
        """What an update waits for: the last backward pass hides its gradients, and the next forward its weights."""
        layout, exposed = self.layout, self.cluster.exposed
        others = layout.virtual - 1 / self._layers  # all blocks but one
        reducing = exposed((2, 1, 0, 0)[layout.zero] * self._reducing, others * stage.backward)
        gathering = exposed(self._gathering, others * stage.forward) if layout.zero in (1, 2) else 0
        if layout.schedule == "chimera":
            twins = 4 * self._held.whole
        else:
            twins = 4 * self.job.model.tied * self.job.model.table_weights / layout.tp
        return reducing + gathering + (self._pipeline.send(twins) if twins else 0)
