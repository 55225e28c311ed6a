"""A message-passing network (Gilmer et al., 2017) learns breadth-first search, written for one graph.

    python examples/graph_network.py

The graphs are generated: random points in a square, with an edge between those that are close. One node is marked, and
the network must tell every node how many hops away it is. It is tested on graphs larger than any that it trained on.

Each graph has its own numbers of nodes and edges. They run together without being merged into one or padded.
"""

import argparse
from typing import NamedTuple

import numpy as np

import tabane as tb
from tabane import nn, optim
from tabane.nn import functional as F

FAR = 6  # the class of nodes that are at least this many hops away, or cannot be reached
BATCH_SIZE = 32


class Graph(NamedTuple):
    marks: np.ndarray  # (nodes,): 1 for the marked node, and 0 for the others
    senders: np.ndarray  # (edges,)
    receivers: np.ndarray  # (edges,)
    hops: np.ndarray  # (nodes,): the answers


def random_graph(rng, fewest_nodes, most_nodes):
    nodes = rng.integers(fewest_nodes, most_nodes + 1)
    points = rng.uniform(0, np.sqrt(nodes), (nodes, 2))  # as dense in a large graph as in a small one
    senders, receivers = np.nonzero(np.linalg.norm(points[:, None] - points, axis=-1) < 1.5)  # with loops
    hops = np.full(nodes, FAR)
    hops[rng.integers(nodes)] = 0
    for _ in range(FAR):
        np.minimum.at(hops, receivers, hops[senders] + 1)
    return Graph((hops == 0).astype(int), senders, receivers, hops)


class GraphNetwork(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed = nn.Embedding(2, width)
        self.message = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU())
        self.update = nn.GRUCell(width, width)
        self.classify = nn.Linear(width, FAR + 1)

    def forward(self, graph):
        """The logits of each node's distance, (nodes, FAR + 1)."""
        states = self.embed(graph.marks)
        for _ in range(FAR - 1):  # news of the mark travels one hop in each round
            messages = self.message(tb.concat([states[graph.senders], states[graph.receivers]], axis=1))
            states = self.update(tb.segment_max(messages, graph.receivers, len(states)), states)
        return self.classify(states)


def train_step(model, optimizer, graphs):
    loss = tb.stack([F.cross_entropy(model(graph), graph.hops) for graph in graphs]).mean()
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.item()


@tb.no_grad()
def accuracy(model, graphs):
    correct = tb.stack([(model(graph).argmax(axis=1) == graph.hops).sum() for graph in graphs]).sum()
    return correct.item() / sum(len(graph.hops) for graph in graphs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = np.random.default_rng(args.seed)
    tb.seed(args.seed)

    model = GraphNetwork(args.width)
    optimizer = optim.Adam(model.parameters(), lr=args.lr)
    for step in range(args.steps):
        optimizer.param_groups[0]["lr"] = args.lr * (1 - step / args.steps)
        loss = train_step(model, optimizer, [random_graph(rng, 8, 40) for _ in range(BATCH_SIZE)])
        if (step + 1) % 20 == 0:
            print(f"step {step + 1:3}  loss {loss:.4f}", flush=True)

    larger = [random_graph(rng, 50, 100) for _ in range(200)]
    hops = np.concatenate([graph.hops for graph in larger])
    print(f"the commonest answer is right for {np.bincount(hops).max() / len(hops):.1%} of the nodes")
    print(f"accuracy {accuracy(model, larger):.1%}")


if __name__ == "__main__":
    main()
