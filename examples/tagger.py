"""Named entities with a BiLSTM-CRF (Huang, Xu and Yu, 2015), written for one sentence.

    python examples/tagger.py FOLDER

FOLDER holds `.txt` files of WikiNER (Nothman et al., 2013), with a sentence on each line: `Ada|I-PER wrote|O .|O`.
They are read in the order of their names, and the last tenth of the sentences is held out for evaluation.

The forward algorithm and Viterbi's are each a `tb.scan`. Sentences of all lengths run together, with no padding.
"""

import argparse
import random
import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np

import tabane as tb
from tabane import nn, optim

UNKNOWN = 0
BATCH_SIZE = 16
WORD_DROPOUT = 0.2


class CRF(nn.Module):
    """Scores a sequence of tags as the sum of its emissions, which are (length, tags), and of its transitions."""

    def __init__(self, tags):
        super().__init__()
        self.boundary = tags  # one more state, which comes before the first word and after the last
        self.transitions = nn.Parameter(tb.zeros((tags + 1, tags + 1)))  # [from, to]

    def extend(self, arrivals, emission):
        """From the score of arriving at each state, the score of going through each tag to each next state."""
        return (arrivals[:-1] + emission)[:, None] + self.transitions[:-1]

    def loss(self, emissions, tags):
        """The negative log-likelihood of `tags` among all sequences."""

        def step(arrivals, emission):
            return tb.logsumexp(self.extend(arrivals, emission), axis=0), None

        totals, _ = tb.scan(step, self.transitions[self.boundary], emissions)
        path = np.array([self.boundary, *tags, self.boundary])
        emitted = tb.take_along_axis(emissions, path[1:-1, None], axis=1)
        return totals[self.boundary] - emitted.sum() - self.transitions[path[:-1], path[1:]].sum()

    def decode(self, emissions):
        """The most likely tags, (length,)."""

        def step(arrivals, emission):
            scores = self.extend(arrivals, emission)
            return scores.max(axis=0), scores.argmax(axis=0)

        def step_back(following, best_before):
            tag = best_before[following]
            return tag, tag

        _, pointers = tb.scan(step, self.transitions[self.boundary], emissions)
        return tb.scan(step_back, self.boundary, pointers, reverse=True)[1]


def features(word):
    """The word, its ending and its shape: `McCoy` gives `mccoy`, `coy` and `AaAa`."""
    shape = "".join("A" if c.isupper() else "a" if c.isalpha() else "0" if c.isdigit() else c for c in word)
    return ("word", word.lower()), ("ending", word.lower()[-3:]), ("shape", re.sub(r"(.)\1+", r"\1", shape))


class Tagger(nn.Module):
    def __init__(self, sentences, width):
        super().__init__()
        counts = Counter(feature for words, _ in sentences for word in words for feature in features(word))
        known = [feature for feature, count in counts.items() if count > 1]
        self.ids = {feature: index for index, feature in enumerate(known, start=UNKNOWN + 1)}
        self.tags = sorted({tag for _, tags in sentences for tag in tags})
        self.embed = nn.Embedding(len(known) + 1, width)
        self.lstm = nn.LSTM(3 * width, width, bidirectional=True)
        self.emit = nn.Linear(2 * width, len(self.tags))
        self.crf = CRF(len(self.tags))
        self.dropout = nn.Dropout(0.5)
        nn.init.normal_(self.embed.weight, std=0.1)

    def id_of(self, feature):
        dropped = self.training and random.random() < WORD_DROPOUT  # so that the context has to be used
        return UNKNOWN if dropped else self.ids.get(feature, UNKNOWN)

    def emissions(self, words):
        ids = [[self.id_of(feature) for feature in features(word)] for word in words]
        states, _ = self.lstm(self.dropout(self.embed(ids).flatten(1)))
        return self.emit(self.dropout(states))

    def loss(self, words, tags):
        return self.crf.loss(self.emissions(words), [self.tags.index(tag) for tag in tags])

    def forward(self, words):
        return [self.tags[index] for index in self.crf.decode(self.emissions(words)).tolist()]


def train_step(model, optimizer, sentences):
    loss = tb.stack([model.loss(words, tags) for words, tags in sentences]).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def entities(tags):
    """The set of (start, end, kind). An entity is a run of one kind, and `B-` begins a new one."""
    spans = []
    for place, (previous, tag) in enumerate(zip(["O", *tags], tags)):
        if tag.startswith("I-") and tag[2:] == previous[2:]:
            spans[-1][1] = place + 1
        elif tag != "O":
            spans.append([place, place + 1, tag[2:]])
    return set(map(tuple, spans))


@tb.no_grad()
def evaluate(model, sentences):
    """The share of words that get the right tag, and the F1 score of whole entities."""
    guesses = tb.map(model, [words for words, _ in sentences])  # each reads its tags, but they still run together
    truths = [tags for _, tags in sentences]
    accuracy = np.mean(np.concatenate(guesses) == np.concatenate(truths))
    pairs = list(zip(map(entities, guesses), map(entities, truths)))
    return accuracy, 2 * sum(len(a & b) for a, b in pairs) / max(sum(len(a) + len(b) for a, b in pairs), 1)


def read_sentences(path):
    """Yields the words and the tags of each line."""
    try:
        lines = path.read_text(encoding="utf-8").split("\n")
    except (OSError, UnicodeError) as error:
        sys.exit(f"Cannot read {path}: {error}")
    for number, line in enumerate(lines, start=1):
        tokens = [re.fullmatch(r"(.+)\|(O|[BI]-\w+)", token) for token in line.split()]
        if not all(tokens):
            sys.exit(f"{path}:{number}: expected word|tag pairs, such as Ada|I-PER wrote|O.")
        if tokens:
            yield [token[1] for token in tokens], [token[2] for token in tokens]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    random.seed(args.seed)
    tb.seed(args.seed)

    sentences = [sentence for path in sorted(args.folder.glob("*.txt")) for sentence in read_sentences(path)]
    if len(sentences) < 2:
        sys.exit(f"{args.folder} must be a folder of .txt files with at least 2 sentences; found {len(sentences)}.")
    split = len(sentences) * 9 // 10
    train, held_out = sentences[:split], sentences[split:]
    model = Tagger(train, args.width)
    optimizer = optim.Adam(model.parameters(), lr=args.lr)

    for epoch in range(args.epochs):
        optimizer.param_groups[0]["lr"] = args.lr * (1 - epoch / args.epochs)
        random.shuffle(train)
        batches = [train[start : start + BATCH_SIZE] for start in range(0, len(train), BATCH_SIZE)]
        model.train()
        loss = sum(train_step(model, optimizer, batch) for batch in batches) / len(batches)
        accuracy, f1 = evaluate(model.eval(), held_out)
        print(f"epoch {epoch + 1:2}  loss {loss:.3f}  tag accuracy {accuracy:.1%}  entity F1 {f1:.1%}", flush=True)


if __name__ == "__main__":
    main()
