"""The workloads in Tabane: plain modules and a plain training step. Trees and sentences go one at a time."""

import numpy as np

import tabane as tb
from tabane import nn, optim
from tabane.nn import functional as F


def linear(weights, name):
    outputs, inputs = weights[f"{name}.w"].shape
    layer = nn.Linear(inputs, outputs)
    layer.load_state_dict({"weight": weights[f"{name}.w"], "bias": weights[f"{name}.b"]})
    return layer


def layer_norm(weights, name):
    layer = nn.LayerNorm(len(weights[f"{name}.gain"]))
    layer.load_state_dict({"weight": weights[f"{name}.gain"], "bias": weights[f"{name}.b"]})
    return layer


def embedding(weights, name):
    return nn.Embedding.from_pretrained(weights[name], freeze=False)


def with_lstm_weights(layer, weights, **names):
    """Loads the LSTM of each name under its key's suffix. Those have one bias, so the other stays zero."""
    state = {}
    for suffix, name in names.items():
        w, u, b = (weights[f"{name}.{part}"] for part in "wub")
        state |= {f"weight_ih_{suffix}": w, f"weight_hh_{suffix}": u, f"bias_ih_{suffix}": b}
        state[f"bias_hh_{suffix}"] = np.zeros_like(b)
        getattr(layer, f"bias_hh_{suffix}").requires_grad_(False)
    layer.load_state_dict(state)
    return layer


def sizes(weights, name):
    """An LSTM's input size and hidden size."""
    return weights[f"{name}.w"].shape[1], weights[f"{name}.u"].shape[1]


def bilstm(weights, name):
    layer = nn.LSTM(*sizes(weights, f"{name}.fwd"), bidirectional=True)
    return with_lstm_weights(layer, weights, l0=f"{name}.fwd", l0_reverse=f"{name}.bwd")


class Classifier(nn.Module):
    def loss(self, batch):
        x, y = batch
        return F.cross_entropy(self(tb.tensor(x)), y, axis=-1)


class MLP(Classifier):
    def __init__(self, weights):
        super().__init__()
        self.first, self.second, self.out = (linear(weights, name) for name in ("0", "1", "out"))

    def forward(self, x):
        return self.out(self.second(self.first(x).relu()).relu())


class Block(nn.Module):
    def __init__(self, weights, i, heads):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = (layer_norm(weights, f"{i}.{name}") for name in ("norm1", "norm2"))
        self.qkv, self.proj = (linear(weights, f"{i}.{name}") for name in ("qkv", "proj"))
        self.up, self.down = (linear(weights, f"{i}.{name}") for name in ("up", "down"))

    def forward(self, x):
        batch, length, _ = x.shape
        qkv = tb.split(self.qkv(self.norm1(x)), 3, axis=-1)
        q, k, v = (part.reshape(batch, length, self.heads, -1).swapaxes(1, 2) for part in qkv)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.proj(attended.swapaxes(1, 2).reshape(x.shape))
        return x + self.down(F.gelu(self.up(self.norm2(x)), approximate="tanh"))


class GPT(Classifier):
    def __init__(self, weights, layers, heads):
        super().__init__()
        self.embed, self.position = nn.Parameter(weights["embed"]), nn.Parameter(weights["position"])
        self.blocks = nn.Sequential(*(Block(weights, i, heads) for i in range(layers)))
        self.final = layer_norm(weights, "final")

    def forward(self, ids):
        return F.linear(self.final(self.blocks(F.embedding(ids, self.embed) + self.position)), self.embed)


class CharLSTM(Classifier):
    def __init__(self, weights):
        super().__init__()
        self.embed, self.out = embedding(weights, "embed"), linear(weights, "out")
        self.lstm = with_lstm_weights(nn.LSTM(*sizes(weights, "0"), 2, batch_first=True), weights, l0="0", l1="1")

    def forward(self, ids):
        return self.out(self.lstm(self.embed(ids))[0])


class PlainTreeLSTM(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.embed = embedding(weights, "embed")
        self.leaf, self.node, self.out = (linear(weights, name) for name in ("leaf", "node", "out"))

    def emit(self, gate, c, label):
        h = tb.sigmoid(gate) * tb.tanh(c)
        return h, c, F.cross_entropy(self.out(h), label)

    def start(self, word, label):
        i, o, u = tb.split(self.leaf(self.embed(word)), 3)
        return self.emit(o, tb.sigmoid(i) * tb.tanh(u), label)

    def join(self, h1, c1, h2, c2, label):
        i, f1, f2, o, u = tb.split(self.node(tb.concat([h1, h2])), 5)
        return self.emit(o, tb.sigmoid(i) * tb.tanh(u) + tb.sigmoid(f1) * c1 + tb.sigmoid(f2) * c2, label)

    def encode(self, tree, losses):
        if tree.children:
            left, right = tree.children
            h, c, loss = self.join(*self.encode(left, losses), *self.encode(right, losses), tree.label)
        else:
            h, c, loss = self.start(tree.word, tree.label)
        losses.append(loss)
        return h, c

    def loss(self, trees):
        losses = []
        for tree in trees:
            self.encode(tree, losses)
        return tb.stack(losses).sum() / len(trees)


class TreeLSTM(PlainTreeLSTM):
    """The same code, with one recorded call for each node."""

    start, join = tb.compile(PlainTreeLSTM.start), tb.compile(PlainTreeLSTM.join)


class Tagger(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.embed, self.letter = embedding(weights, "embed"), embedding(weights, "letter")
        self.char, self.word, self.out = bilstm(weights, "char"), bilstm(weights, "word"), linear(weights, "out")

    @tb.compile
    def spell(self, letters):
        _, (h, _) = self.char(self.letter(letters))
        return h.flatten()

    @tb.compile
    def tag(self, words, spellings, tags):
        states, _ = self.word(tb.concat([self.embed(words), spellings], axis=1))
        return F.cross_entropy(self.out(states), tags, reduction="sum")

    def forward(self, sentence):
        words, spellings, tags = zip(*sentence)
        spelled = tb.stack([self.spell(np.array(letters)) for letters in spellings])
        return self.tag(np.array(words), spelled, np.array(tags))

    def loss(self, sentences):
        return tb.stack([self(sentence) for sentence in sentences]).mean()


MODELS = {"mlp": MLP, "gpt": GPT, "charlstm": CharLSTM, "treelstm": TreeLSTM, "tagger": Tagger}


def make_step(name, workload, mode, bf16):
    """Returns a function that trains on one batch and gives its loss."""
    if name not in MODELS:
        raise SystemExit(f"{name} is not supported on Tabane yet; these are: {', '.join(MODELS)}")
    if bf16:
        raise SystemExit("mixed precision is not supported on Tabane yet")
    if mode == "plain" and name != "treelstm":
        raise SystemExit(f"only treelstm has a plain mode, and {name} does not")
    model = (PlainTreeLSTM if mode == "plain" else MODELS[name])(workload.weights, **workload.config)
    optimizer = {"adam": optim.Adam, "sgd": optim.SGD}[workload.optimizer](model.parameters(), lr=workload.lr)

    def step(batch):
        loss = model.loss(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
