"""The machines: their arithmetic, and a network of nodes in racks."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

from tabane.parallel.layout import Layout

_INNERMOST_FIRST = ("tp", "cp", "pp", "dp")


class Link(NamedTuple):
    """What joins the ranks of one group."""

    size: int
    latency: float  # seconds
    pair_rate: float  # bytes a second, between the two farthest ranks
    ring_rate: float  # the same in a ring, where one hop out of a node or rack has the share of all its members

    def send(self, nbytes: float) -> float:
        return self.latency + nbytes / self.pair_rate if self.size > 1 else 0

    def gather(self, nbytes: float) -> float:
        """An all-gather or a reduce-scatter of an array of so many bytes in all. An all-reduce is one of each."""
        return self.latency * math.log2(self.size) + (1 - 1 / self.size) * nbytes / self.ring_rate

    def all_to_all(self, nbytes: float) -> float:
        return self.send((1 - 1 / self.size) * nbytes)


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """The defaults are round figures for H100s. A network's bandwidths are in GB/s for each GPU, one way."""

    gpu_memory: float = 80  # GiB
    tflops: float = 989  # the peak in bfloat16
    efficiency: float = 0.6  # the share of that peak which products and attention reach
    memory_bandwidth: float = 3000
    layer_overhead: float = 150  # µs, for each of a micro-batch's three passes through a block
    gpus_per_node: int = 8
    nodes_per_rack: int = 4
    node_bandwidth: float = 360  # within a node
    rack_bandwidth: float = 45  # between the nodes of a rack
    cluster_bandwidth: float = 25  # between racks
    node_latency: float = 5  # µs
    rack_latency: float = 10
    cluster_latency: float = 20
    overlap: float = 0.9  # the share of a message's time that can hide behind arithmetic that does not need it

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            may_be_zero = field.name.endswith(("latency", "overhead", "overlap"))
            if type(value) not in (int, float) or not (0 < value < math.inf or (may_be_zero and value == 0)):
                least = "0 or more" if may_be_zero else "above 0"
                raise ValueError(f"a cluster's {field.name} must be a number {least}, got {value!r:.60}.")
            if field.type == "int" and value % 1:
                raise ValueError(f"a cluster's {field.name} must be a whole number, got {value}.")
            if field.name in ("efficiency", "overlap") and value > 1:
                raise ValueError(f"a cluster's {field.name} is a share, so it must be at most 1, got {value}.")

    def link(self, layout: Layout, *axes: str) -> Link:
        """Of the worst-placed group of ranks that differ only along these axes of the mesh."""
        spread, stride = [], 1
        for axis in _INNERMOST_FIRST:
            size = getattr(layout, axis)
            if axis in axes and size > 1:
                spread.append((stride, size))
            stride *= size
        extent = math.prod(spread[-1]) if spread else 1
        latency, pair_rate, ring_rate = self.node_latency, self.node_bandwidth, self.node_bandwidth
        for gpus, bandwidth, delay in (
            (self.gpus_per_node, self.rack_bandwidth, self.rack_latency),
            (self.gpus_per_node * self.nodes_per_rack, self.cluster_bandwidth, self.cluster_latency),
        ):
            if layout.ranks > gpus and gpus % extent:
                together = math.prod(min(max(gpus // stride, 1), size) for stride, size in spread)
                latency, pair_rate = max(latency, delay), min(pair_rate, bandwidth)
                ring_rate = min(ring_rate, bandwidth * together)
        return Link(math.prod(size for _, size in spread), latency * 1e-6, pair_rate * 1e9, ring_rate * 1e9)

    def exposed(self, message: float, arithmetic: float) -> float:
        """What is left of a message's time when it travels during so much arithmetic."""
        return message - self.overlap * min(message, arithmetic)
