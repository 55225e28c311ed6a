"""Ranks that divide the batches of absent ones."""

import numpy as np
import pytest

from tabane.data import DataLoader


class Blocks(list):
    blocks = (20, 20, 20, 12)

    def fetch(self, block):
        pass


@pytest.mark.parametrize("kind", [list, Blocks])
@pytest.mark.parametrize("absent", [[0], [1, 3], [0, 1, 2]])
def test_the_global_batches_stay_the_same(kind, absent):
    def loaders():
        return [DataLoader(kind(range(72)), 5, shuffle=True, rank=rank, world_size=4) for rank in range(4)]

    expected = [sorted(np.concatenate(batches)) for batches in zip(*loaders())]
    present = [loader for loader in loaders() if loader.rank not in absent]
    for loader in present:
        next(iter(loader))
        loader.cover(absent)
    for wanted, *batches in zip(expected[1:], *present, strict=True):
        assert sorted(np.concatenate(batches)) == wanted
        sizes = np.array([len(batch) for batch in batches])
        assert np.ptp(sizes) <= 1
        assert [loader.weight for loader in present] == pytest.approx(sizes / sizes.mean())


@pytest.mark.parametrize("absent", [[0, 1], [2]])
def test_some_rank_must_be_left(absent):
    with pytest.raises(ValueError, match="ranks below 2, and not all"):
        DataLoader([1, 2], world_size=2).cover(absent)
