"""The workloads in Tabane: plain modules and a plain training step."""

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


class MLP(nn.Module):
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


class GPT(nn.Module):
    def __init__(self, weights, layers, heads):
        super().__init__()
        self.embed, self.position = nn.Parameter(weights["embed"]), nn.Parameter(weights["position"])
        self.blocks = nn.Sequential(*(Block(weights, i, heads) for i in range(layers)))
        self.final = layer_norm(weights, "final")

    def forward(self, ids):
        return F.linear(self.final(self.blocks(F.embedding(ids, self.embed) + self.position)), self.embed)


MODELS = {"mlp": MLP, "gpt": GPT}


def make_step(name, workload, mode, bf16):
    """Returns a function that trains on one batch and gives its loss."""
    if name not in MODELS:
        raise SystemExit(f"{name} is not supported on Tabane yet; {' and '.join(MODELS)} are")
    if bf16:
        raise SystemExit("mixed precision is not supported on Tabane yet")
    model = MODELS[name](workload.weights, **workload.config)
    optimizer = {"adam": optim.Adam, "sgd": optim.SGD}[workload.optimizer](model.parameters(), lr=workload.lr)

    def step(batch):
        x, y = batch
        loss = F.cross_entropy(model(tb.tensor(x)), y, axis=-1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
