"""Trains nanoGPT's CPU recipe on Tiny Shakespeare, and prints the loss over the whole validation split."""

import argparse
import time
from pathlib import Path

from tabane.data import Corpus
from tabane.models import GPT2Config
from tabane.train import Recipe, Trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds shakespeare/input.txt")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--lr", type=float, default=1e-3, help="the peak learning rate (default: nanoGPT's)")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    # Spelled out, so that a change of the library's defaults does not change the benchmark.
    corpus = Corpus.from_files([args.data / "shakespeare/input.txt"])
    config = GPT2Config(len(corpus.vocabulary), layers=4, heads=4, width=128, context=64, bias=False)
    recipe = Recipe(
        steps=args.steps,
        batch=12,
        lr=args.lr,
        seed=args.seed,
        warmup=100,
        final_lr_ratio=0.1,
        betas=(0.9, 0.99),
        weight_decay=0.1,
        max_grad_norm=1.0,
    )
    start = time.perf_counter()
    trainer = Trainer(config, corpus, recipe)
    while not trainer.finished:
        step = trainer.step()
        if step.step % 100 == 0:
            print(f"step {step.step:5}  loss {step.loss:.4f}  {time.perf_counter() - start:6.1f} s", flush=True)
    print(f"validation loss {trainer.validation_loss():.4f} over {len(trainer.validation_tokens) - 1:,} characters")


if __name__ == "__main__":
    main()
