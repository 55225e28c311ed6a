"""The benchmark workloads, free of any framework: initial weights, batches and optimizer.

Every implementation starts from these weights and sees these batches, so equal losses show that
equal work was timed. Matrices are (out, in); convolution kernels are (out, in, height, width).
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from corpora import Corpora

BATCHES = 24


@dataclass
class Workload:
    weights: dict[str, np.ndarray]
    batches: list[Any]
    optimizer: str | None  # "sgd", "adam" with betas (0.9, 0.999) and eps 1e-8, or None if nothing is trained
    lr: float
    config: dict[str, int] = field(default_factory=dict)


def initial(shapes: dict[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)

    def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) == 1:
            return np.full(shape, name.endswith("gain"), np.float32)
        return (rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)

    return {name: draw(name, shape) for name, shape in shapes.items()}


def linear(name: str, inputs: int, outputs: int) -> dict[str, tuple[int, ...]]:
    return {f"{name}.w": (outputs, inputs), f"{name}.b": (outputs,)}


def lstm(name: str, inputs: int, hidden: int) -> dict[str, tuple[int, ...]]:
    """One bias; gates in the order input, forget, cell, output."""
    return linear(name, inputs, 4 * hidden) | {f"{name}.u": (4 * hidden, hidden)}


def norm(name: str, width: int) -> dict[str, tuple[int, ...]]:
    return {f"{name}.gain": (width,), f"{name}.b": (width,)}


def transformer(words: int, positions: int, width: int, layers: int) -> dict[str, tuple[int, ...]]:
    shapes = {"embed": (words, width), "position": (positions, width)} | norm("final", width)
    for i in range(layers):
        shapes |= norm(f"{i}.norm1", width) | linear(f"{i}.qkv", width, 3 * width)
        shapes |= linear(f"{i}.proj", width, width) | norm(f"{i}.norm2", width)
        shapes |= linear(f"{i}.up", width, 4 * width) | linear(f"{i}.down", 4 * width, width)
    return shapes


def chunks(items: list[Any], size: int) -> list[Any]:
    return [items[i * size : (i + 1) * size] for i in range(min(BATCHES, len(items) // size))]


def fashion(data: Corpora, size: int) -> list[tuple[np.ndarray, np.ndarray]]:
    images, labels = data.images()
    pixels = images.reshape(-1, 1, 28, 28).astype(np.float32) / 255
    return list(zip(chunks(pixels, size), chunks(labels.astype(np.int64), size)))


def windows(tokens: np.ndarray, size: int, length: int) -> list[tuple[np.ndarray, np.ndarray]]:
    starts = np.random.default_rng(1).integers(len(tokens) - length - 1, size=(BATCHES, size, 1))
    return [(tokens[s + np.arange(length)], tokens[s + np.arange(length) + 1]) for s in starts]


def treelstm(data: Corpora, hidden: int = 128, size: int = 32) -> Workload:
    """Binary Tree-LSTM on the Stanford Sentiment Treebank; the loss sums over nodes, averages over trees."""
    trees, words = data.trees()
    shapes = {"embed": (words, hidden)} | linear("leaf", hidden, 3 * hidden)
    shapes |= linear("node", 2 * hidden, 5 * hidden) | linear("out", hidden, 5)
    return Workload(initial(shapes), chunks(trees, size), "sgd", 0.01)


def tagger(data: Corpora, hidden: int = 128, size: int = 32) -> Workload:
    """BiLSTM tagger on WikiNER whose words also get a character BiLSTM; the loss averages over sentences."""
    tagged, words, letters, tags = data.sentences()
    shapes = {"embed": (words, 64), "letter": (letters, 32)} | linear("out", 2 * hidden, tags)
    for way in ("fwd", "bwd"):
        shapes |= lstm(f"char.{way}", 32, 32) | lstm(f"word.{way}", 128, hidden)
    return Workload(initial(shapes), chunks(tagged, size), "sgd", 0.01)


def mlp(data: Corpora, hidden: int = 256, size: int = 64) -> Workload:
    """784-hidden-hidden-10 with ReLU on Fashion-MNIST."""
    shapes = linear("0", 784, hidden) | linear("1", hidden, hidden) | linear("out", hidden, 10)
    return Workload(initial(shapes), [(x.reshape(size, -1), y) for x, y in fashion(data, size)], "adam", 1e-3)


def charlstm(data: Corpora, hidden: int = 256, size: int = 32) -> Workload:
    """Two-layer character LSTM over 64 steps of Shakespeare."""
    shapes = {"embed": (65, 64)} | lstm("0", 64, hidden) | lstm("1", hidden, hidden) | linear("out", hidden, 65)
    return Workload(initial(shapes), windows(data.characters(), size, 64), "adam", 1e-3)


def resnet(data: Corpora, hidden: int = 16, size: int = 64) -> Workload:
    """ResNet-20 with batch normalization and projection shortcuts on Fashion-MNIST."""
    shapes = {"stem.w": (hidden, 1, 3, 3)} | norm("stem.norm", hidden) | linear("out", 4 * hidden, 10)
    inputs = hidden
    for block in range(9):
        width = hidden << block // 3
        shapes |= {f"{block}.a.w": (width, inputs, 3, 3), f"{block}.b.w": (width, width, 3, 3)}
        shapes |= norm(f"{block}.a.norm", width) | norm(f"{block}.b.norm", width)
        if width != inputs:
            shapes |= {f"{block}.skip.w": (width, inputs, 1, 1)} | norm(f"{block}.skip.norm", width)
        inputs = width
    return Workload(initial(shapes), fashion(data, size), "sgd", 0.01)


def gpt(data: Corpora, hidden: int = 128, size: int = 12) -> Workload:
    """Four pre-norm GPT-2 blocks (tanh GELU, tied output) over 64 characters: nanoGPT's CPU size."""
    shapes = transformer(65, 64, hidden, 4)
    return Workload(initial(shapes), windows(data.characters(), size, 64), "adam", 1e-3, {"layers": 4, "heads": 4})


def sentences(data: Corpora, hidden: int = 256, size: int = 32) -> Workload:
    """The `gpt` model over whole Penn Treebank sentences, each between two end tokens; the loss is per token."""
    lines, words = data.lines()
    shapes = transformer(words + 1, max(map(len, lines)) + 1, hidden, 4)
    marked = [[words, *line, words] for line in lines]
    return Workload(initial(shapes), chunks(marked, size), "adam", 1e-3, {"layers": 4, "heads": 4})


def beam(data: Corpora, hidden: int = 256, size: int = 32) -> Workload:
    """Beam search over a fixed LSTM language model, from an end token and the first half of a Penn Treebank sentence.

    A hypothesis that has ended keeps its place and its score. The search stops when the best has ended, or at the step
    limit. The "loss" is the total log-probability of the best hypotheses.
    """
    lines, words = data.lines()
    weights = initial({"embed": (words + 1, hidden)} | lstm("lstm", hidden, hidden) | linear("out", hidden, words + 1))
    # Untrained, it would find all words equally likely. This gives it favourites, and searches of varied lengths.
    weights["embed"] *= hidden**0.5
    weights["out.w"] *= 25
    weights["out.b"][words] = 9
    prompts = [[words, *line[: (len(line) + 1) // 2]] for line in lines]
    return Workload(weights, chunks(prompts, size), None, 0, {"width": 4, "end": words, "limit": 20})


def llama(data: Corpora, hidden: int = 512, size: int = 1) -> Workload:
    """Four Llama blocks (RMSNorm, rotary, grouped queries, SwiGLU) over 1,024 Penn Treebank words."""
    tokens, words = data.words()
    shapes = {"embed": (words, hidden), "final.gain": (hidden,), "out": (words, hidden)}
    for i in range(4):
        shapes |= {f"{i}.norm1.gain": (hidden,), f"{i}.norm2.gain": (hidden,)}
        shapes |= {f"{i}.q": (hidden, hidden), f"{i}.k": (hidden // 4, hidden), f"{i}.v": (hidden // 4, hidden)}
        shapes |= {f"{i}.proj": (hidden, hidden), f"{i}.gate": (3 * hidden, hidden)}
        shapes |= {f"{i}.up": (3 * hidden, hidden), f"{i}.down": (hidden, 3 * hidden)}
    config = {"layers": 4, "heads": 8, "kv_heads": 2}
    return Workload(initial(shapes), windows(tokens, size, 1024), "adam", 3e-4, config)


def rotary_tables(length: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    angles = np.tile(np.arange(length)[:, None] * 1e4 ** (-np.arange(0, width, 2) / width), 2)
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


WORKLOADS: dict[str, Callable[..., Workload]] = {
    make.__name__: make for make in (treelstm, tagger, sentences, beam, mlp, charlstm, resnet, gpt, llama)
}
