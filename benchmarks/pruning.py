"""Prunes a ResNet-20 that was trained on 10,000 Fashion-MNIST images, and times its inference before and after.

    python benchmarks/pruning.py [--width 32] [--baseline FILE]

The rates are chosen on 5,000 other training images. The test images are used only for the last lines.
"""

import argparse
import logging
import statistics
import sys
import time
from pathlib import Path

import numpy as np

import tabane as tb
from tabane import adaptive, models, optim

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from fashion_resnet import accuracy, augmented, one_cycle, read_split, train_step

TRAINING, VALIDATION, BATCH = 10_000, 5_000, 128


def train(model, images, labels, epochs, lr, seed):
    rng, steps = np.random.default_rng(seed), len(images) // BATCH
    optimizer = optim.SGD(model.train().parameters(), lr=lr, momentum=0.9, nesterov=True, weight_decay=5e-4)
    for epoch in range(epochs):
        for step, batch in enumerate(rng.permutation(len(images))[: steps * BATCH].reshape(steps, -1)):
            optimizer.param_groups[0]["lr"] = lr * one_cycle((epoch + (step + 0.5) / steps) / epochs)
            train_step(model, optimizer, augmented(rng, images[batch]), labels[batch])


@tb.no_grad()
def milliseconds(networks, images, rounds):
    """The median for each. They take turns, so that both meet the same noise."""
    x, times = tb.tensor(images[:, None]), [[] for _ in networks]
    for _ in range(rounds + 1):
        for network, own in zip(networks, times):
            start = time.perf_counter()
            network.eval()(x).numpy()
            own.append(time.perf_counter() - start)
    return [1000 * statistics.median(own[1:]) for own in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--retrain", type=int, default=3, help="epochs in each round")
    parser.add_argument("--speedup", type=float, default=2.5, help="where the search stops, by its own estimate")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--baseline", type=Path, help="keeps the trained weights between runs")
    parser.add_argument("--control", action="store_true", help="also retrains the original, without pruning it")
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s", stream=sys.stdout)
    (images, labels), test = read_split(args.folder, "train"), read_split(args.folder, "t10k")
    training, validation = (images[:TRAINING], labels[:TRAINING]), (images[-VALIDATION:], labels[-VALIDATION:])
    tb.seed(args.seed)

    config = models.ResNetConfig(classes=10, channels=1, small_images=True, depths=(3, 3, 3), width=args.width)
    model = models.ResNet(config)
    if args.baseline and args.baseline.exists():
        model.load_state_dict(tb.load(args.baseline))
    else:
        train(model, *training, args.epochs, 0.2, args.seed)
        if args.baseline:
            tb.save(args.baseline, model.state_dict())

    def retrain(network):
        train(network, *training, args.retrain, 0.05, args.seed + 1)

    start = time.perf_counter()
    policy = adaptive.Pruning(
        images[:BATCH, None],
        score=lambda network: accuracy(network, *validation, BATCH),
        retrain=retrain,
        budget=0.01,
        speedup=args.speedup,
    )
    networks = model, policy.run(model)
    seconds, epochs = time.perf_counter() - start, policy.steps_done * args.retrain
    print(f"\nThe search took {seconds:.0f} s, with {epochs} epochs of retraining.\n")

    rows = {
        "Weights": [f"{sum(p.size for p in each.parameters()):,}" for each in networks],
        "Test accuracy": [f"{accuracy(each, *test, BATCH):.2%}" for each in networks],
    }
    for count, rounds in ((BATCH, 30), (1, 200)):
        before, after = milliseconds(networks, test[0][:count], rounds)
        rows[f"A batch of {count}"] = [f"{before:.2f} ms", f"{after:.2f} ms ({after / before:.2f} of it)"]
    print("| | Original | Pruned |\n|---|---|---|")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |")
    if args.control:
        retrain(model)
        print(
            f"\nAfter one round's retraining, the original has a test accuracy of {accuracy(model, *test, BATCH):.2%}."
        )


if __name__ == "__main__":
    main()
