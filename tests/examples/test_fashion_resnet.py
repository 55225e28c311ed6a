import gzip

import numpy as np
import pytest


def write_idx(path, array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    path.write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes()))


@pytest.fixture
def folder(tmp_path):
    """Stripes that lie or stand, at any phase, under noise."""
    rng = np.random.default_rng(0)
    for name, count in (("train", 128), ("t10k", 40)):
        labels = rng.integers(2, size=count)
        stripes = np.broadcast_to((np.arange(8) + rng.integers(2, size=(count, 1, 1))) % 2, (count, 8, 8))
        images = 150 * np.where(labels[:, None, None], stripes, stripes.mT) + rng.integers(100, size=(count, 8, 8))
        write_idx(tmp_path / f"{name}-images-idx3-ubyte.gz", images)
        write_idx(tmp_path / f"{name}-labels-idx1-ubyte.gz", labels)
    return tmp_path


def test_it_learns_stripes(final, folder):
    assert final("accuracy", folder, "--epochs", 4, "--batch", 16, "--blocks", 1, "--width", 4, "--lr", 0.1) >= 95


def test_augmentation_gives_every_shift_and_mirror_image(example):
    images = np.zeros((400, 9, 9), np.float32)
    images[:, 4, 2] = 1
    _, rows, columns = np.nonzero(example.augmented(np.random.default_rng(0), images))
    assert len(rows) == 400
    assert set(zip(rows, columns)) == {(row, column) for row in (3, 4, 5) for column in (1, 2, 3, 5, 6, 7)}


def test_bad_files_are_named(refusal, folder):
    assert "nowhere" in refusal(folder / "nowhere")
    assert "--batch" in refusal(folder, "--batch", 129)
    labels = folder / "t10k-labels-idx1-ubyte.gz"
    write_idx(labels, np.zeros(39))
    assert "t10k images of shape (40, 8, 8) and labels of shape (39,)" in refusal(folder)
    write_idx(labels, np.zeros((40, 1)))
    assert "labels of shape (40, 1)" in refusal(folder)
    labels.write_bytes(labels.read_bytes()[:-9])
    assert labels.name in refusal(folder)
