"""Times attention, a Mamba block, a mixture of experts and decoding beside the fastest form that each peer has.

Both sides get the same inputs and weights, and their results must agree. Every time comes from a fresh process.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

Step = Callable[[], float]  # does the work once, and gives a number that sums it up

CHAT_MODEL, PROMPT, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", list(range(100, 132)), 64
WIDTH, TOKENS = 768, 512  # those of mamba-130m
EXPERTS, EXPERT_WIDTH, EXPERT_HIDDEN, EXPERT_TOKENS = 8, 512, 1024, 2048
PEERS = {
    "attention": ["sdpa", "jax"],
    "mamba": ["mambapy"],  # without that package, transformers' backward pass is quadratic in the length
    "mamba-forward": ["eager", "mambapy"],
    "experts": ["eager", "grouped_mm"],
    "experts-forward": ["eager", "grouped_mm"],
    "decode": ["float32"],
    "decode-bfloat16": ["bfloat16"],
    "long-attention": ["sdpa"],
}


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def weights_like(shape: tuple[int, ...], name: str) -> np.ndarray:
    return normal(*shape, seed=sum(name.encode())) / np.float32(shape[-1] ** 0.5)


def attention_shape(case: str) -> tuple[int, ...]:
    return (1, 8, 4096, 64) if case == "attention" else (1, 1, 32_768, 64)


def on_tabane(case: str, mode: str) -> Step:
    import tabane as tb
    from tabane import models, nn
    from tabane.nn import functional as F

    if case.startswith("decode"):
        model = models.from_pretrained(CHAT_MODEL, dtype=tb.bfloat16 if "bfloat16" in case else tb.float32)
        return lambda: len(models.generate(model, PROMPT, NEW_TOKENS, temperature=0))
    if "attention" in case:
        leaves = [nn.Parameter(normal(*attention_shape(case), seed=i)) for i in range(3)]

        def forward() -> Any:
            return F.scaled_dot_product_attention(*leaves, is_causal=True)
    else:
        is_mamba = case.startswith("mamba")
        layer = nn.Mamba(WIDTH) if is_mamba else nn.MixtureOfExperts(EXPERT_WIDTH, EXPERT_HIDDEN, EXPERTS, 2)
        layer.load_state_dict({name: weights_like(x.shape, name) for name, x in layer.state_dict().items()})
        x = nn.Parameter(normal(2, TOKENS, WIDTH) if is_mamba else normal(1, EXPERT_TOKENS, EXPERT_WIDTH))
        leaves = [x, *layer.parameters()]

        def forward() -> Any:
            return layer(x) if is_mamba else layer(x)[0]

    def step() -> float:
        if case.endswith("forward"):
            with tb.no_grad():
                return tb.square(forward()).sum().item()
        for leaf in leaves:
            leaf.grad = None
        tb.square(forward()).sum().backward()
        tb.eval([leaf.grad for leaf in leaves])
        return abs(leaves[0].grad).sum().item()

    return step


def on_jax(case: str) -> Step:
    import jax

    leaves = [jax.numpy.asarray(normal(*attention_shape(case), seed=i).swapaxes(1, 2)) for i in range(3)]
    gradient = jax.jit(jax.grad(lambda xs: (jax.nn.dot_product_attention(*xs, is_causal=True) ** 2).sum()))
    return lambda: float(abs(jax.block_until_ready(gradient(leaves))[0]).sum())


def transformers_layer(case: str, mode: str) -> Any:
    import torch
    from transformers.models.mamba import modeling_mamba as mamba
    from transformers.models.mixtral import modeling_mixtral as mixtral

    if case.startswith("mamba"):
        layer = mamba.MambaMixer(mamba.MambaConfig(hidden_size=WIDTH, use_mambapy=mode == "mambapy"), 0)
        state = {name: weights_like(tuple(x.shape), name) for name, x in layer.state_dict().items()}
    else:
        sizes = {"hidden_size": EXPERT_WIDTH, "intermediate_size": EXPERT_HIDDEN, "num_local_experts": EXPERTS}
        layer = mixtral.MixtralSparseMoeBlock(mixtral.MixtralConfig(**sizes, experts_implementation=mode))
        up = [weights_like((EXPERTS, EXPERT_HIDDEN, EXPERT_WIDTH), name) for name in ("w1", "w3")]
        state = {
            "gate.weight": weights_like((EXPERTS, EXPERT_WIDTH), "gate.weight"),
            "experts.gate_up_proj": np.concatenate(up, 1),
            "experts.down_proj": weights_like((EXPERTS, EXPERT_WIDTH, EXPERT_HIDDEN), "w2"),
        }
    layer.load_state_dict({name: torch.tensor(x) for name, x in state.items()})
    return layer.train(not case.endswith("forward"))


def on_torch(case: str, mode: str) -> Step:
    import torch

    if case.startswith("decode"):
        from transformers import AutoModelForCausalLM

        model, ids = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=mode), torch.tensor([PROMPT])
        options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None}
        return torch.inference_mode()(lambda: model.generate(ids, **options).shape[1] - len(PROMPT))
    if "attention" in case:
        leaves = [torch.tensor(normal(*attention_shape(case), seed=i), requires_grad=True) for i in range(3)]

        def forward() -> Any:
            return torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=True)
    else:
        layer = transformers_layer(case, mode)
        x = normal(2, TOKENS, WIDTH) if case.startswith("mamba") else normal(1, EXPERT_TOKENS, EXPERT_WIDTH)
        leaves = [torch.tensor(x, requires_grad=True), *layer.parameters()]

        def forward() -> Any:
            return layer(leaves[0])

    def step() -> float:
        if case.endswith("forward"):
            with torch.inference_mode():
                return forward().square().sum().item()
        for leaf in leaves:
            leaf.grad = None
        forward().square().sum().backward()
        return leaves[0].grad.abs().sum().item()

    return step


def measure(case: str, mode: str, seconds: float) -> dict[str, float]:
    step = on_jax(case) if mode == "jax" else (on_tabane if mode == "tabane" else on_torch)(case, mode)
    result, times = step(), []
    while len(times) < 2 or sum(times) < seconds:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1e-6 if sys.platform == "darwin" else 1.024e-3)
    return {"ms": statistics.median(times) * 1e3, "mb": peak, "result": result}


def compare(case: str, args: argparse.Namespace) -> str:
    runs: dict[str, list[dict[str, float]]] = {mode: [] for mode in ["tabane", *PEERS[case] * bool(args.peers_python)]}
    for _ in range(args.rounds):
        for mode, found in runs.items():
            python = sys.executable if mode == "tabane" else args.peers_python
            command = [python, __file__, case, f"--child={mode}", f"--seconds={args.seconds}"]
            found.append(json.loads(subprocess.check_output(command).splitlines()[-1]))
    ms = {mode: statistics.median(run["ms"] for run in found) for mode, found in runs.items()}
    ours, line = runs["tabane"][0], f"{case:16}{ms['tabane']:9.1f} ms{runs['tabane'][0]['mb']:7.0f} MB"
    for mode, (theirs, *_) in runs.items():
        if not np.isclose(ours["result"], theirs["result"], rtol=2e-3):
            raise SystemExit(f"{case}: Tabane gives {ours['result']}, but {mode} gives {theirs['result']}")
    if best := min(list(runs)[1:], key=ms.__getitem__, default=None):
        line += f"   {best:11}{ms[best]:9.1f} ms{runs[best][0]['mb']:7.0f} MB{ms[best] / ms['tabane']:8.2f}x"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(PEERS), help=f"any of {', '.join(PEERS)}")
    parser.add_argument("--peers-python", help="an interpreter with PyTorch, JAX, transformers and mambapy")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.cases) - set(PEERS):
        parser.error(f"there is no case {', '.join(sorted(unknown))}")
    for case in args.cases:
        print(json.dumps(measure(case, args.child, args.seconds)) if args.child else compare(case, args), flush=True)


if __name__ == "__main__":
    main()
