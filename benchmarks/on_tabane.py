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


def conv_norm(weights, name, stride=1):
    outputs, inputs, size, _ = weights[f"{name}.w"].shape
    conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    norm = nn.BatchNorm2d(outputs, track_running_stats=False)
    conv.load_state_dict({"weight": weights[f"{name}.w"]})
    norm.load_state_dict({"weight": weights[f"{name}.norm.gain"], "bias": weights[f"{name}.norm.b"]})
    return nn.Sequential(conv, norm)


class Residual(nn.Module):
    def __init__(self, weights, i):
        super().__init__()
        shrinks = f"{i}.skip.w" in weights
        self.first, self.second = conv_norm(weights, f"{i}.a", 2 if shrinks else 1), conv_norm(weights, f"{i}.b")
        self.skip = conv_norm(weights, f"{i}.skip", 2) if shrinks else nn.Identity()

    def forward(self, x):
        return (self.second(self.first(x).relu()) + self.skip(x)).relu()


class ResNet(Classifier):
    def __init__(self, weights):
        super().__init__()
        self.stem, self.out = conv_norm(weights, "stem"), linear(weights, "out")
        self.blocks = nn.Sequential(*(Residual(weights, i) for i in range(9)))

    def forward(self, x):
        return self.out(self.blocks(self.stem(x).relu()).mean((-2, -1)))


def split_heads(x, heads):
    return x.reshape(*x.shape[:-1], heads, -1).swapaxes(-3, -2)


def join_heads(x):
    return x.swapaxes(-3, -2).flatten(-2)


class Block(nn.Module):
    def __init__(self, weights, i, heads):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = (layer_norm(weights, f"{i}.{name}") for name in ("norm1", "norm2"))
        self.qkv, self.proj = (linear(weights, f"{i}.{name}") for name in ("qkv", "proj"))
        self.up, self.down = (linear(weights, f"{i}.{name}") for name in ("up", "down"))

    def forward(self, x):
        qkv = tb.split(self.qkv(self.norm1(x)), 3, axis=-1)
        q, k, v = (split_heads(part, self.heads) for part in qkv)
        x = x + self.proj(join_heads(F.scaled_dot_product_attention(q, k, v, is_causal=True)))
        return x + self.down(F.gelu(self.up(self.norm2(x)), approximate="tanh"))


class GPT(Classifier):
    def __init__(self, weights, layers, heads):
        super().__init__()
        self.embed, self.position = nn.Parameter(weights["embed"]), nn.Parameter(weights["position"])
        self.blocks = nn.Sequential(*(Block(weights, i, heads) for i in range(layers)))
        self.final = layer_norm(weights, "final")

    def logits(self, ids, positions):
        return F.linear(self.final(self.blocks(F.embedding(ids, self.embed) + positions)), self.embed)

    def forward(self, ids):
        return self.logits(ids, self.position)


class SentenceGPT(GPT):
    @tb.compile
    def forward(self, ids, targets):
        return F.cross_entropy(self.logits(ids, self.position[: len(ids)]), targets, reduction="sum")

    def loss(self, lines):
        losses = [self(np.array(line[:-1]), np.array(line[1:])) for line in lines]
        return tb.stack(losses).sum() / sum(len(line) - 1 for line in lines)


def projection(weights, name):
    outputs, inputs = weights[name].shape
    layer = nn.Linear(inputs, outputs, bias=False)
    layer.load_state_dict({"weight": weights[name]})
    return layer


def rms_norm(weights, name):
    layer = nn.RMSNorm(len(weights[f"{name}.gain"]), eps=1e-5)
    layer.load_state_dict({"weight": weights[f"{name}.gain"]})
    return layer


class LlamaBlock(nn.Module):
    def __init__(self, weights, i, heads, kv_heads):
        super().__init__()
        self.heads, self.kv_heads = heads, kv_heads
        self.norm1, self.norm2 = (rms_norm(weights, f"{i}.{name}") for name in ("norm1", "norm2"))
        self.q, self.k, self.v, self.proj = (projection(weights, f"{i}.{name}") for name in ("q", "k", "v", "proj"))
        self.gate, self.up, self.down = (projection(weights, f"{i}.{name}") for name in ("gate", "up", "down"))

    def forward(self, x, positions, frequencies):
        h = self.norm1(x)
        q = split_heads(self.q(h), self.heads)
        k, v = (split_heads(layer(h), self.kv_heads) for layer in (self.k, self.v))
        q, k = (F.rotary_embedding(part, positions, frequencies) for part in (q, k))
        x = x + self.proj(join_heads(F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)))
        h = self.norm2(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Llama(Classifier):
    def __init__(self, weights, layers, heads, kv_heads):
        super().__init__()
        self.embed, self.out = embedding(weights, "embed"), projection(weights, "out")
        self.blocks = nn.ModuleList(LlamaBlock(weights, i, heads, kv_heads) for i in range(layers))
        self.final = rms_norm(weights, "final")
        self.frequencies = nn.Buffer(F.rotary_frequencies(self.embed.embedding_dim // heads))

    def forward(self, ids):
        x, positions = self.embed(ids), tb.arange(ids.shape[-1])
        for block in self.blocks:
            x = block(x, positions, self.frequencies)
        return self.out(self.final(x))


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


class BeamSearch(nn.Module):
    def __init__(self, weights, width, end, limit):
        super().__init__()
        self.width, self.end, self.limit = width, end, limit
        self.embed, self.out = embedding(weights, "embed"), linear(weights, "out")
        self.lstm = with_lstm_weights(nn.LSTM(*sizes(weights, "lstm")), weights, l0="lstm")
        self.cell = nn.LSTMCell(*sizes(weights, "lstm"))
        self.cell.load_state_dict({key.removesuffix("_l0"): x for key, x in self.lstm.state_dict().items()})

    @tb.compile
    def start(self, context, word):
        _, (h, c) = self.lstm(self.embed(context))
        return tb.full((1,), word), tb.zeros(1), h, c

    @tb.compile
    def extend(self, words, scores, h, c):
        h, c = self.cell(self.embed(words), (h, c))
        vocabulary = self.out.out_features
        only_end = tb.where(tb.arange(vocabulary) == self.end, 0.0, -np.inf)
        log_p = tb.where((words == self.end)[:, None], only_end, F.log_softmax(self.out(h)))
        scores, choices = tb.topk((scores[:, None] + log_p).flatten(), self.width)
        parents = choices // vocabulary
        return parents, choices % vocabulary, scores, h[parents], c[parents]

    def forward(self, prompt):
        """The best continuation of one prompt, and its log-probability."""
        words, scores, h, c = self.start(np.array(prompt[:-1]), prompt[-1])
        hypotheses = [[]]
        for _ in range(self.limit):
            parents, words, scores, h, c = self.extend(words, scores, h, c)
            hypotheses = [[*hypotheses[parent], word] for parent, word in zip(parents.tolist(), words.tolist())]
            if hypotheses[0][-1] == self.end:
                break
        return hypotheses[0], scores.tolist()[0]

    def total_score(self, prompts):
        with tb.no_grad():
            return sum(score for _, score in tb.map(self, prompts))


MODELS = {
    "mlp": MLP,
    "resnet": ResNet,
    "gpt": GPT,
    "llama": Llama,
    "charlstm": CharLSTM,
    "treelstm": TreeLSTM,
    "tagger": Tagger,
    "sentences": SentenceGPT,
    "beam": BeamSearch,
}


def make_step(name, workload, mode, bf16):
    """Returns a function that trains on one batch, or decodes it, and gives its loss."""
    if mode == "plain" and name != "treelstm":
        raise SystemExit(f"only treelstm has a plain mode, and {name} does not")
    model = (PlainTreeLSTM if mode == "plain" else MODELS[name])(workload.weights, **workload.config)
    precision = tb.autocast("bfloat16", enabled=bf16)
    if name == "beam":
        return precision(model.total_score)
    return training_step(model, workload, precision)


def training_step(model, workload, precision):
    optimizer = {"adam": optim.Adam, "sgd": optim.SGD}[workload.optimizer](model.parameters(), lr=workload.lr)

    def step(batch):
        with precision:
            loss = model.loss(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
