"""A ResNet-20 (He et al., 2016) learns to classify Fashion-MNIST's pictures of clothes.

    python examples/fashion_resnet.py [FOLDER]

The folder holds the data set's four gzipped IDX files, such as train-images-idx3-ubyte.gz. The default is where
Debian's package dataset-fashion-mnist puts them. MNIST's files work too.

The rate rises and falls once (Smith and Topin, 2019), which gets far in a few epochs.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import tabane as tb
from tabane import data, models, optim
from tabane.nn import functional as F

SHIFT = 1  # the most pixels that a training image is moved by
WARM_UP = 0.25  # the share of the steps in which the rate rises


def read_split(folder, name):
    """Images (count, height, width) from 0 to 1, and their labels."""
    try:
        images, labels = (data.read_idx(folder / f"{name}-{part}-ubyte.gz") for part in ("images-idx3", "labels-idx1"))
    except (OSError, tb.FormatError) as error:
        sys.exit(f"{error}. Give the folder of Fashion-MNIST's files; see --help.")
    if images.ndim != 3 or not images.size or labels.shape != images.shape[:1]:
        sys.exit(f"{folder} has {name} images of shape {images.shape} and labels of shape {labels.shape}.")
    return images.astype(np.float32) / 255, labels.astype(np.int64)


def augmented(rng, images):
    """Each image is moved a little, and mirrored half of the time."""
    count = len(images)
    padded = np.pad(images, ((0, 0), (SHIFT, SHIFT), (SHIFT, SHIFT)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, images.shape[1:], axis=(1, 2))
    moved = windows[np.arange(count), *rng.integers(2 * SHIFT + 1, size=(2, count))]
    return np.where(rng.random((count, 1, 1)) < 0.5, moved[..., ::-1], moved)


def one_cycle(progress):
    return min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP))


def train_step(model, optimizer, images, labels):
    loss = F.cross_entropy(model(images[:, None]), labels, label_smoothing=0.1)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


@tb.no_grad()
def accuracy(model, images, labels, batch_size):
    model.eval()
    batches = (images[start : start + batch_size, None] for start in range(0, len(images), batch_size))
    return np.mean(np.concatenate([model(batch).argmax(axis=1).numpy() for batch in batches]) == labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--blocks", type=int, default=3, help="in each of the three stages")
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--lr", type=float, default=0.2, help="the peak rate")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    (images, labels), test = read_split(args.folder, "train"), read_split(args.folder, "t10k")
    if not 1 < args.batch <= len(images):
        sys.exit(f"--batch must be from 2 to the {len(images)} training images, got {args.batch}.")
    rng = np.random.default_rng(args.seed)
    tb.seed(args.seed)

    sizes = {"depths": (args.blocks,) * 3, "width": args.width}
    model = models.ResNet(models.ResNetConfig(classes=int(labels.max()) + 1, channels=1, small_images=True, **sizes))
    optimizer = optim.SGD(model.parameters(), lr=args.lr, momentum=0.9, nesterov=True, weight_decay=5e-4)
    steps = len(images) // args.batch
    for epoch in range(args.epochs):
        model.train()
        losses = []
        for step, batch in enumerate(rng.permutation(len(images))[: steps * args.batch].reshape(steps, -1)):
            optimizer.param_groups[0]["lr"] = args.lr * one_cycle((epoch + (step + 0.5) / steps) / args.epochs)
            losses.append(train_step(model, optimizer, augmented(rng, images[batch]), labels[batch]))
        score = accuracy(model, *test, args.batch)
        print(f"epoch {epoch + 1}  loss {np.mean(losses):.4f}  test accuracy {score:.2%}", flush=True)


if __name__ == "__main__":
    main()
