"""The data behind the workloads: public data sets read from a folder, or seeded stand-ins of the same shapes."""

import gzip
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")  # package dataset-fashion-mnist

Sentence = list[tuple[int, list[int], int]]  # each token's word, letters and tag


@dataclass
class Tree:
    label: int
    word: int = -1
    children: tuple["Tree", ...] = ()


def _cut(tokens: np.ndarray, lengths: np.ndarray) -> list[list[int]]:
    return [part.tolist() for part in np.split(tokens, lengths.cumsum()[:-1])]


class Real:
    label = "real"

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def trees(self) -> tuple[list[Tree], int]:
        """The Stanford Sentiment Treebank, and its number of distinct words."""
        words: dict[str, int] = {}

        def parse(line: str) -> Tree:
            stack: list[list[Any]] = [[]]
            for token in re.findall(r"[()]|[^ ()\n]+", line):
                if token == "(":
                    stack.append([])
                elif token != ")":
                    stack[-1].append(token)
                else:
                    label, *rest = stack.pop()
                    if isinstance(rest[0], str):
                        stack[-1].append(Tree(int(label), word=words.setdefault(rest[0], len(words))))
                    else:
                        stack[-1].append(Tree(int(label), children=tuple(rest)))
            return stack[0][0]

        with open(self.folder / "sst/train.txt", encoding="utf-8") as lines:
            return [parse(line) for line in lines], len(words)

    def sentences(self) -> tuple[list[Sentence], int, int, int]:
        """WikiNER, and its numbers of distinct words, letters and tags."""
        words: dict[str, int] = {}
        letters: dict[str, int] = {}
        tags: dict[str, int] = {}

        def encode(token: str) -> tuple[int, list[int], int]:
            word, tag = token.rsplit("|", 1)
            spelled = [letters.setdefault(c, len(letters)) for c in word]
            return words.setdefault(word, len(words)), spelled, tags.setdefault(tag, len(tags))

        with open(self.folder / "wikiner/dev.txt", encoding="utf-8") as lines:
            sentences = [[encode(token) for token in line.split()] for line in lines if line.strip()]
        return sentences, len(words), len(letters), len(tags)

    def images(self) -> tuple[np.ndarray, np.ndarray]:
        """The bytes of Fashion-MNIST's 10,000 test images, and their labels."""
        folder = own if (own := self.folder / "fashion-mnist").exists() else DEBIAN_FASHION

        def read(name: str, header: int) -> np.ndarray:
            return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)

        return read("t10k-images-idx3-ubyte.gz", 16), read("t10k-labels-idx1-ubyte.gz", 8)

    def characters(self) -> np.ndarray:
        """Tiny Shakespeare, which has 65 distinct characters."""
        return np.unique(np.fromfile(self.folder / "shakespeare/input.txt", np.uint8), return_inverse=True)[1]

    def words(self) -> tuple[np.ndarray, int]:
        """Penn Treebank text, and its number of distinct words."""
        text = (self.folder / "ptb/dev.txt").read_text(encoding="utf-8").split()
        words, tokens = np.unique(text, return_inverse=True)
        return tokens, len(words)

    def lines(self) -> tuple[list[list[int]], int]:
        """The same text, sentence by sentence."""
        tokens, words = self.words()
        lines = (self.folder / "ptb/dev.txt").read_text(encoding="utf-8").splitlines()
        return _cut(tokens, np.array([length for line in lines if (length := len(line.split()))])), words


class Synthetic:
    """Has the real data's vocabulary sizes, and the means and spreads of its lengths. Tokens follow Zipf's law."""

    label = "synthetic"

    def __init__(self) -> None:
        self.rng = np.random.default_rng(2)

    def _tokens(self, vocabulary: int, count: int) -> np.ndarray:
        frequencies = 1 / np.arange(1, vocabulary + 1)
        return self.rng.choice(vocabulary, count, p=frequencies / frequencies.sum())

    def _lengths(self, mean: float, deviation: float, count: int) -> np.ndarray:
        return self.rng.gamma((mean / deviation) ** 2, deviation**2 / mean, count).round().clip(1).astype(int)

    def _sequences(self, vocabulary: int, lengths: np.ndarray) -> list[list[int]]:
        return _cut(self._tokens(vocabulary, lengths.sum()), lengths)

    def trees(self) -> tuple[list[Tree], int]:
        def grow(words: list[int]) -> Tree:
            label = int(self.rng.integers(5))
            if len(words) == 1:
                return Tree(label, word=words[0])
            cut = 1 + int(self.rng.random() ** 4 * (len(words) - 1))  # English branches to the right
            return Tree(label, children=(grow(words[:cut]), grow(words[cut:])))

        return [grow(words) for words in self._sequences(18_280, self._lengths(20.1, 9.5, 8_544))], 18_280

    def sentences(self) -> tuple[list[Sentence], int, int, int]:
        lengths = self._lengths(24.4, 14.5, 1_700)
        count = lengths.sum()
        spellings = self._sequences(155, self._lengths(4.3, 2.7, count))
        tokens = zip(self._tokens(8_504, count).tolist(), spellings, self._tokens(5, count).tolist())
        return [[next(tokens) for _ in range(length)] for length in lengths], 8_504, 155, 5

    def images(self) -> tuple[np.ndarray, np.ndarray]:
        pixels = self.rng.integers(-128, 256, 10_000 * 784, np.int16).clip(0).astype(np.uint8)
        return pixels, self.rng.integers(10, size=10_000, dtype=np.uint8)

    def characters(self) -> np.ndarray:
        return self._tokens(65, 100_000)

    def words(self) -> tuple[np.ndarray, int]:
        return self._tokens(6_021, 70_000), 6_021

    def lines(self) -> tuple[list[list[int]], int]:
        return self._sequences(6_021, self._lengths(20.9, 10.0, 3_370)), 6_021


Corpora = Real | Synthetic


def corpora(folder: Path | None) -> Corpora:
    return Synthetic() if folder is None else Real(folder)
