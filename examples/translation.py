"""English to Japanese with LSTMs and attention (Luong, Pham and Manning, 2015), decoded by beam search.

    pip install -e '.[examples]'
    python examples/translation.py FOLDER

FOLDER holds `train.en`, `train.ja`, `test.en` and `test.ja` of small_parallel_enja, which Oda prepared from the
Tanaka Corpus. Line n of a `.ja` file translates line n of the `.en` file, and both have spaces between their words.

The model is written for one sentence, and the search for one hypothesis at a time. The search reads values to decide
what to do next, so it runs under `tb.map`, which batches every hypothesis of every sentence all the same.
"""

import argparse
import random
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import sacrebleu

import tabane as tb
from tabane import nn, optim
from tabane.nn import functional as F

UNKNOWN, END = 0, 1  # END also starts the decoder
BATCH_SIZE = 64
BEAM_SIZE = 4


class Vocabulary:
    def __init__(self, sentences):
        counts = Counter(word for sentence in sentences for word in sentence)
        self.words = ["<unk>", "</s>", *(word for word, count in counts.items() if count > 2)]
        self.ids = {word: index for index, word in enumerate(self.words)}

    def __len__(self):
        return len(self.words)

    def encode(self, sentence):
        return [self.ids.get(word, UNKNOWN) for word in sentence]


class Translator(nn.Module):
    def __init__(self, pairs, width):
        super().__init__()
        self.source, self.target = map(Vocabulary, zip(*pairs))
        self.embed_source = nn.Embedding(len(self.source), width)
        self.embed_target = nn.Embedding(len(self.target), width)
        self.encoder = nn.LSTM(width, width, bidirectional=True)
        self.decoder = nn.LSTM(width, 2 * width)
        self.combine = nn.Linear(4 * width, width)
        self.out = nn.Linear(width, len(self.target))
        self.dropout = nn.Dropout(0.2)

    def encode(self, sentence):
        """A vector for each word, (length, 2 * width), and the decoder's first state: both directions' last."""
        memory, (h, c) = self.encoder(self.dropout(self.embed_source(self.source.encode(sentence))))
        return memory, (h.reshape(1, -1), c.reshape(1, -1))

    def decode(self, ids, memory, state):
        """The logits of the word after each of `ids`, (length, words), and the state after the last."""
        queries, state = self.decoder(self.dropout(self.embed_target(ids)), state)
        context = F.scaled_dot_product_attention(queries, memory, memory)
        return self.out(self.dropout(tb.tanh(self.combine(tb.concat([queries, context], axis=1))))), state

    def loss(self, sentence, translation):
        ids = self.target.encode(translation)
        logits, _ = self.decode([END, *ids], *self.encode(sentence))
        return F.cross_entropy(logits, [*ids, END], reduction="sum")


class Hypothesis(NamedTuple):
    log_probability: float
    ids: list[int]
    state: tuple[tb.Tensor, tb.Tensor]


@tb.no_grad()
def beam_search(model, sentence):
    """The translation with the best log-probability per word. Each one that ends narrows the beam by one."""
    memory, state = model.encode(sentence)
    beam, finished = [Hypothesis(0.0, [END], state)], []
    for _ in range(2 * len(sentence) + 10):
        logits, states = zip(*(model.decode(each.ids[-1:], memory, each.state) for each in beam))
        scores = tb.stack([F.log_softmax(row[0], -1) + each.log_probability for row, each in zip(logits, beam)])
        best, places = tb.topk(scores.flatten(), min(BEAM_SIZE - len(finished), scores.size))
        parents, beam = beam, []
        for score, place in zip(best.tolist(), places.tolist()):  # a read: the other sentences catch up here
            parent, word = divmod(place, len(model.target))
            (finished if word == END else beam).append(Hypothesis(score, [*parents[parent].ids, word], states[parent]))
        if not beam:
            break
    winner = max(finished or beam, key=lambda each: each.log_probability / (len(each.ids) - 1))
    return [model.target.words[index] for index in winner.ids if index != END]


def train_step(model, optimizer, pairs):
    loss = tb.stack([model.loss(sentence, translation) for sentence, translation in pairs]).mean()
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 5.0)
    optimizer.step()
    return loss.item()


def read_sentences(path):
    try:
        lines = path.read_text(encoding="utf-8").rstrip("\n").split("\n")
    except (OSError, UnicodeError) as error:
        sys.exit(f"Cannot read {path}: {error}")
    sentences = [line.split() for line in lines]
    if [] in sentences:
        sys.exit(f"{path}:{sentences.index([]) + 1}: expected a sentence, got an empty line.")
    return sentences


def read_pairs(stem):
    english, japanese = read_sentences(stem.with_suffix(".en")), read_sentences(stem.with_suffix(".ja"))
    if len(english) != len(japanese):
        sys.exit(f"{stem}.en and {stem}.ja must match line for line, got {len(english)} and {len(japanese)} lines.")
    return list(zip(english, japanese))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--lr", type=float, default=0.004)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    random.seed(args.seed)
    tb.seed(args.seed)

    train, test = read_pairs(args.folder / "train"), read_pairs(args.folder / "test")
    model = Translator(train, args.width)
    optimizer = optim.Adam(model.parameters(), lr=args.lr)

    for epoch in range(args.epochs):
        optimizer.param_groups[0]["lr"] = args.lr * (1 - epoch / args.epochs)
        random.shuffle(train)
        batches = [train[start : start + BATCH_SIZE] for start in range(0, len(train), BATCH_SIZE)]
        loss = sum(train_step(model, optimizer, batch) for batch in batches) / len(batches)
        print(f"epoch {epoch + 1}  loss {loss:.3f}", flush=True)

    model.eval()
    sentences, references = zip(*test)
    translations = tb.map(lambda sentence: beam_search(model, sentence), sentences)
    for sentence, translation in zip(sentences[:5], translations):
        print(*sentence, "->", *translation)
    bleu = sacrebleu.BLEU(tokenize="none", force=True)  # the corpus is already split into words
    print(bleu.corpus_score(list(map(" ".join, translations)), [list(map(" ".join, references))]))
    print(bleu.get_signature())


if __name__ == "__main__":
    main()
