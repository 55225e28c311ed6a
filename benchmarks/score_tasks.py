"""The three runs of `time_to_score.py`, apart from any framework: their data, their schedules and their scores."""

import gzip
from dataclasses import dataclass

import numpy as np
from corpora import DEBIAN_FASHION, Real

IMAGES, CONTEXT = 10_000, 128
LLAMA = {"layers": 4, "width": 256, "heads": 4, "hidden": 704}
ENLARGEMENT = 96  # pixels, for the pretrained network
SMOOTHING, MOMENTUM, BETAS = 0.1, 0.9, (0.9, 0.99)


@dataclass
class Task:
    name: str
    steps: int
    batch: int
    lr: float
    warm_up: float  # the share of the run in which the rate rises. It then falls to zero.
    decay: float
    drift: float = 0.1  # for Gradient Skip

    @property
    def is_text(self):
        return self.name == "llama"

    @property
    def takes_adam(self):
        return self.name != "resnet20"

    def rate(self, step):
        progress = (step + 0.5) / self.steps
        return self.lr * min(progress / self.warm_up, (1 - progress) / (1 - self.warm_up))

    def data(self, folder, seed):
        """The training batches, as a generator, and the validation batches."""
        rng = np.random.default_rng(seed)
        return self._text(Real(folder).characters(), rng) if self.is_text else self._images(rng)

    def _text(self, characters, rng):
        training, held = np.split(characters, [len(characters) * 9 // 10])
        windows = np.lib.stride_tricks.sliding_window_view(training, CONTEXT + 1)
        batches = (windows[rng.integers(len(windows), size=self.batch)] for _ in range(self.steps))
        held = np.lib.stride_tricks.sliding_window_view(held, CONTEXT + 1)[::CONTEXT]
        held = held[: len(held) // self.batch * self.batch].reshape(-1, self.batch, CONTEXT + 1)
        return ((x[:, :-1].copy(), x[:, 1:].copy()) for x in batches), [
            (x[:, :-1].copy(), x[:, 1:].copy()) for x in held
        ]

    def _images(self, rng):
        (images, labels), (held, answers) = _fashion("train", IMAGES), _fashion("t10k", 10_000)
        moved = np.lib.stride_tricks.sliding_window_view(np.pad(images, ((0, 0), (2, 2), (2, 2))), (28, 28), (1, 2))

        def batches():
            epochs = self.steps * self.batch // IMAGES + 1
            order = np.concatenate([rng.permutation(IMAGES) for _ in range(epochs)])
            for rows in order[: self.steps * self.batch].reshape(self.steps, -1):
                x = moved[rows, *rng.integers(5, size=(2, self.batch))]
                yield self._shown(np.where(rng.random((self.batch, 1, 1)) < 0.5, x[..., ::-1], x)), labels[rows]

        return batches(), zip(map(self._shown, np.split(held, 100)), np.split(answers, 100))

    def _shown(self, x):
        x = (x[:, None] - np.float32(73)) / np.float32(90)
        if self.name == "resnet20":
            return x
        places = np.linspace(0, 27, ENLARGEMENT, dtype=np.float32)
        weights = np.maximum(1 - abs(places[:, None] - np.arange(28, dtype=np.float32)), 0)  # bilinear
        return np.repeat(weights @ x @ weights.T, 3, axis=1)

    def score(self, logits_and_labels):
        """The loss in nats for text, and otherwise the accuracy in points."""
        logits, labels = (np.concatenate(each) for each in zip(*logits_and_labels))
        if not self.is_text:
            return 100 * float(np.mean(logits.argmax(-1) == labels))
        chosen = np.take_along_axis(logits, labels[..., None], -1)[..., 0]
        return float(np.mean(np.logaddexp.reduce(logits.astype(np.float64), -1) - chosen))

    def is_close(self, score, baseline):
        return score <= 1.01 * baseline if self.is_text else score >= baseline - 0.5


def _fashion(split, count):
    images, labels = (
        np.frombuffer(gzip.decompress((DEBIAN_FASHION / f"{split}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=at)
        for name, at in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 28, 28)[:count], labels[:count].astype(np.int64)


TASKS = {
    "resnet20": Task("resnet20", steps=3200, batch=128, lr=0.2, warm_up=0.1, decay=5e-4, drift=0.5),
    "llama": Task("llama", steps=1300, batch=16, lr=1e-3, warm_up=0.05, decay=0.1),
    "resnet18": Task("resnet18", steps=540, batch=64, lr=4e-3, warm_up=0.1, decay=0.05),
}
