"""Trains nanoGPT's CPU recipe on Tiny Shakespeare with AdamW and with Muon, and prints each one's validation loss."""

import argparse
import math
import time
from pathlib import Path

import numpy as np

import tabane as tb
from tabane import nn, optim
from tabane.data import Corpus, DataLoader, TokenWindows
from tabane.data.windows import windows_at
from tabane.models import GPT2, GPT2Config

BATCH, CONTEXT, BETAS, DECAY = 12, 64, (0.9, 0.99), 0.1


def adamw(model: nn.Module, args: argparse.Namespace) -> optim.Optimizer:
    matrices = [p for p in model.parameters() if p.ndim >= 2]
    gains = [p for p in model.parameters() if p.ndim < 2]
    return optim.AdamW([{"params": matrices}, {"params": gains, "weight_decay": 0}], args.lr, BETAS, weight_decay=DECAY)


def muon(model: nn.Module, args: argparse.Namespace) -> optim.Optimizer:
    return optim.Muon.for_model(model, lr=args.muon_lr, weight_decay=DECAY, adamw_lr=args.lr, adamw_betas=BETAS)


OPTIMIZERS = {"adamw": adamw, "muon": muon}


def train(name: str, corpus: Corpus, args: argparse.Namespace) -> str:
    start = time.perf_counter()
    training, validation = corpus.split(CONTEXT)
    tb.seed(args.seed)
    model = GPT2(GPT2Config(len(corpus.vocabulary), layers=4, heads=4, width=128, context=CONTEXT, bias=False))
    parameters, optimizer = list(model.parameters()), OPTIMIZERS[name](model, args)
    schedule = optim.lr_scheduler.WarmupCosineLR(optimizer, min(100, args.steps // 10), args.steps, final_ratio=0.1)
    for done in range(args.steps):
        starts = np.random.default_rng([done, args.seed]).integers(len(training) - CONTEXT, size=BATCH)
        loss = model.loss(*windows_at(training, starts, CONTEXT))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        if (done + 1) % 100 == 0:
            print(
                f"{name:6} step {done + 1:5}  loss {loss.item():.4f}  {time.perf_counter() - start:6.1f} s", flush=True
            )
    seconds, count = time.perf_counter() - start, len(validation) - 1
    with tb.no_grad():
        batches = DataLoader(TokenWindows(validation, CONTEXT), BATCH)
        total = math.fsum(float(model.eval().cross_entropy(*batch, reduction="sum")) for batch in batches)
    return f"{name:6} validation loss {total / count:.4f} over {count:,} characters, trained in {seconds:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds shakespeare/input.txt")
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument(
        "--lr", type=float, default=1e-3, help="AdamW's peak rate, also within Muon (default: nanoGPT's)"
    )
    parser.add_argument("--muon-lr", type=float, default=0.02, help="the peak rate of Muon's hidden matrices")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    corpus = Corpus.from_files([args.data / "shakespeare/input.txt"])
    print(*[train(name, corpus, args) for name in args.optimizers], sep="\n")


if __name__ == "__main__":
    main()
