"""The runs of `time_to_score.py` in PyTorch, from Tabane's initial weights."""

import numpy as np
import torch
from on_torch import attend, split_heads
from score_tasks import BETAS, CONTEXT, LLAMA, MOMENTUM, SMOOTHING
from torch.nn import functional as F
from workloads import rotary_tables

COS, SIN = map(torch.tensor, rotary_tables(CONTEXT, LLAMA["width"] // LLAMA["heads"]))


def resnet(p, x, training):
    def layer(conv, norm, x, stride=1):
        w = p[f"{conv}.weight"]
        statistics = (p[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        return F.batch_norm(F.conv2d(x, w, None, stride, w.shape[-1] // 2), *statistics, training)

    is_large = p["conv1.weight"].shape[-1] == 7
    x = F.relu(layer("conv1", "bn1", x.contiguous(memory_format=torch.channels_last), 1 + is_large), inplace=True)
    x = F.max_pool2d(x, 3, 2, 1) if is_large else x
    for block in [key.removesuffix(".conv1.weight") for key in p if key.endswith(".conv1.weight")]:
        halves = f"{block}.downsample.0.weight" in p
        y = F.relu(layer(f"{block}.conv1", f"{block}.bn1", x, 1 + halves), inplace=True)
        x = layer(f"{block}.downsample.0", f"{block}.downsample.1", x, 2) if halves else x
        x = F.relu(layer(f"{block}.conv2", f"{block}.bn2", y) + x, inplace=True)
    return F.linear(x.mean((2, 3)), p["fc.weight"], p["fc.bias"])


def llama(p, x, training):
    def norm(name, x):
        return F.rms_norm(x, x.shape[-1:], p[f"model.{name}.weight"], 1e-6)

    def rotated(x):
        first, second = x.chunk(2, -1)
        return (x * COS + torch.cat([-second, first], -1) * SIN).to(x.dtype)

    def linear(i, name, x):
        return F.linear(x, p[f"model.layers.{i}.{name}_proj.weight"])

    x = F.embedding(x, p["model.embed_tokens.weight"])
    for i in range(LLAMA["layers"]):
        h = norm(f"layers.{i}.input_layernorm", x)
        q, k, v = (split_heads(linear(i, f"self_attn.{name}", h), LLAMA["heads"]) for name in "qkv")
        x = x + linear(i, "self_attn.o", attend(rotated(q), rotated(k), v))
        h = norm(f"layers.{i}.post_attention_layernorm", x)
        x = x + linear(i, "mlp.down", F.silu(linear(i, "mlp.gate", h)) * linear(i, "mlp.up", h))
    return F.linear(norm("norm", x), p["lm_head.weight"])


def prepare(task, entry, weights):
    """As in `score_tabane.py`. The entry is "torch", perhaps with "-bf16" and "-compile"."""
    p = {name: torch.tensor(x) for name, x in np.load(weights).items() if x.ndim}
    p = {name: x.to(memory_format=torch.channels_last) if x.ndim == 4 else x for name, x in p.items()}
    trained = [x.requires_grad_() for name, x in p.items() if "running" not in name]
    matrices, others = ([x for x in trained if (x.ndim > 1) == wide] for wide in (True, False))
    groups = [{"params": matrices, "weight_decay": task.decay}, {"params": others, "weight_decay": 0}]
    model = llama if task.is_text else resnet
    if task.takes_adam:
        optimizer = torch.optim.AdamW(groups, betas=BETAS, fused=True)
    else:
        optimizer = torch.optim.SGD(groups, momentum=MOMENTUM, nesterov=True, fused=True)

    def loss_of(x, y):
        with torch.autocast("cpu", torch.bfloat16, enabled="bf16" in entry):
            logits = model(p, x, True).flatten(0, -2)
            return F.cross_entropy(logits, y.flatten(), label_smoothing=0 if task.is_text else SMOOTHING)

    loss_of = torch.compile(loss_of) if "compile" in entry else loss_of

    def train(x, y, rate):
        for group in optimizer.param_groups:
            group["lr"] = rate
        loss = loss_of(torch.from_numpy(x), torch.from_numpy(y))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    @torch.no_grad()
    def logits(x):
        return model(p, torch.from_numpy(x), False).numpy()

    return train, logits
