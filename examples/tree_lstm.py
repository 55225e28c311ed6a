"""Five-class sentiment with a binary Tree-LSTM (Tai, Socher and Manning, 2015), written as plain recursion.

    python examples/tree_lstm.py FOLDER

FOLDER holds `train.txt` and `dev.txt` of the Stanford Sentiment Treebank (Socher et al., 2013). Each line is a binary
tree whose every phrase has a label from 0 (very negative) to 4 (very positive): `(3 (2 a) (4 (3 lovely) (2 film)))`.

No two trees have the same shape. Tabane finds the nodes that are ready together, in all the trees of a step, and runs
them as one batch.
"""

import argparse
import random
import re
import sys
from pathlib import Path
from typing import NamedTuple

import tabane as tb
from tabane import nn, optim
from tabane.nn import functional as F

CLASSES = 5
UNKNOWN = 0
BATCH_SIZE = 32
WORD_DROPOUT = 0.1


class Tree(NamedTuple):
    label: int
    word: str | None = None
    children: tuple["Tree", ...] = ()

    def phrases(self):
        """Every subtree, children before their parent."""
        for child in self.children:
            yield from child.phrases()
        yield self


class TreeLSTM(nn.Module):
    def __init__(self, words, width):
        super().__init__()
        self.ids = {word: index for index, word in enumerate(words, start=UNKNOWN + 1)}
        self.embed = nn.Embedding(len(words) + 1, width)
        self.leaf_gates = nn.Linear(width, 3 * width)
        self.join_gates = nn.Linear(2 * width, 5 * width)
        self.classify = nn.Linear(width, CLASSES)
        self.dropout = nn.Dropout(0.5)
        nn.init.normal_(self.embed.weight, std=0.05)

    @tb.compile  # optional: the cell is recorded as one call, which saves Python's time
    def leaf(self, word_id):
        i, o, u = tb.split(self.leaf_gates(self.dropout(self.embed(word_id))), 3)
        c = tb.sigmoid(i) * tb.tanh(u)
        return tb.sigmoid(o) * tb.tanh(c), c

    @tb.compile
    def join(self, left, right):
        (h1, c1), (h2, c2) = left, right
        i, f1, f2, o, u = tb.split(self.join_gates(tb.concat([h1, h2])), 5)
        c = tb.sigmoid(i) * tb.tanh(u) + tb.sigmoid(f1) * c1 + tb.sigmoid(f2) * c2
        return tb.sigmoid(o) * tb.tanh(c), c

    def forward(self, tree):
        """The logits of each of `tree.phrases()`, (phrases, CLASSES). The whole sentence's are last."""
        outputs = []

        def encode(node):
            if node.children:
                h, c = self.join(*map(encode, node.children))
            else:
                dropped = self.training and random.random() < WORD_DROPOUT  # so that UNKNOWN is trained too
                h, c = self.leaf(UNKNOWN if dropped else self.ids.get(node.word, UNKNOWN))
            outputs.append(h)
            return h, c

        encode(tree)
        return self.classify(self.dropout(tb.stack(outputs)))

    def loss(self, tree):
        return F.cross_entropy(self(tree), [phrase.label for phrase in tree.phrases()], reduction="sum")


def train_step(model, optimizer, trees):
    loss = tb.stack([model.loss(tree) for tree in trees]).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


@tb.no_grad()
def root_accuracy(model, trees):
    guesses = tb.stack([model(tree)[-1].argmax() for tree in trees]).tolist()
    return sum(guess == tree.label for guess, tree in zip(guesses, trees)) / len(trees)


def parse(line):
    """The tree on this line, or None if it is malformed."""
    stack = []
    for token in re.findall(r"[()]|[^() \t]+", line):  # a word may hold a no-break space
        match token, stack[-4:]:
            case ")", [*_, "(", "0" | "1" | "2" | "3" | "4" as label, str(word)] if word != "(":
                stack[-3:] = [Tree(int(label), word.lower())]
            case ")", ["(", "0" | "1" | "2" | "3" | "4" as label, Tree() as left, Tree() as right]:
                stack[-4:] = [Tree(int(label), children=(left, right))]
            case ")", _:
                return None
            case _:
                stack.append(token)
    return stack[0] if len(stack) == 1 and isinstance(stack[0], Tree) else None


def read_trees(path):
    try:
        lines = path.read_text(encoding="utf-8").split("\n")
    except (OSError, UnicodeError) as error:
        sys.exit(f"Cannot read {path}: {error}")
    trees = {number: parse(line) for number, line in enumerate(lines, start=1) if line.strip()}
    for number, tree in trees.items():
        if tree is None:
            sys.exit(f"{path}:{number}: expected a binary tree with labels 0 to 4, such as (3 (2 a) (4 gem)).")
    return list(trees.values()) or sys.exit(f"{path} holds no trees.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--lr", type=float, default=0.003)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    random.seed(args.seed)
    tb.seed(args.seed)

    train, dev = read_trees(args.folder / "train.txt"), read_trees(args.folder / "dev.txt")
    words = sorted({phrase.word for tree in train for phrase in tree.phrases() if phrase.word})
    model = TreeLSTM(words, args.width)
    optimizer = optim.Adam(model.parameters(), lr=args.lr)

    for epoch in range(args.epochs):
        optimizer.param_groups[0]["lr"] = args.lr * (1 - epoch / args.epochs)
        random.shuffle(train)
        batches = [train[start : start + BATCH_SIZE] for start in range(0, len(train), BATCH_SIZE)]
        model.train()
        loss = sum(train_step(model, optimizer, batch) for batch in batches) / len(batches)
        print(f"epoch {epoch + 1}  loss {loss:.3f}  root accuracy {root_accuracy(model.eval(), dev):.1%}", flush=True)


if __name__ == "__main__":
    main()
