"""A small run with every kind of state: shuffling, augmentation, dropout, batch norm, Adam and a schedule.

As a program, it trains in a folder and prints each step: python training.py FOLDER STEPS [PAUSE_AT]
"""

import sys
import threading

import numpy as np

import tabane as tb
from tabane import nn, optim
from tabane.data import Arrays, DataLoader, augment
from tabane.nn import functional as F
from tabane.train import Trainer

EPOCH = 5  # steps


class Part:
    """Any state."""

    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def new_trainer(lr=0.01, sam=False, total_steps=100, **options):
    tb.seed(1)
    rng = np.random.default_rng(0)
    images = Arrays(rng.normal(size=(8 * EPOCH, 1, 4, 4)).astype(np.float32), rng.integers(3, size=8 * EPOCH))
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3))
    optimizer = optim.Adam(model.parameters(), lr=lr)
    optimizer = optim.SAM(optimizer, model) if sam else optimizer
    loader = DataLoader(images, 8, shuffle=True, transform=augment.RandomHorizontalFlip(), seed=3)
    schedule = optim.lr_scheduler.WarmupCosineLR(optimizer, 3, total_steps)
    options = {"schedule": schedule, "max_grad_norm": 1.0, "validation": DataLoader(images, 8)} | options
    return Trainer(model, lambda x, y: F.cross_entropy(model(x), y), optimizer, loader, **options)


def at_step(step, action):
    return lambda trainer, metrics: action() if trainer.steps_done == step else None


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def main(folder, steps, pause_at=0):
    def report(trainer, metrics):
        print(trainer.steps_done, flush=True)

    ballast = Part(np.zeros(1 << 20, np.float32))  # so that a save takes a while
    callbacks = [report, at_step(int(pause_at), threading.Event().wait)]
    trainer = new_trainer(total_steps=int(steps), evaluate_every=7, callbacks=callbacks, parts={"ballast": ballast})
    print("starting", flush=True)
    with trainer.resumable(folder, save_every=3, tensorboard=True):
        trainer.fit(int(steps), progress=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
