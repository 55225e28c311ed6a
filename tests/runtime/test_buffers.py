"""The pool of freed blocks."""

import numpy as np
import pytest

from tabane.runtime import buffers
from tabane.runtime.buffers import ALIGNMENT, Buffer, pool

MIB = 1 << 20


@pytest.fixture(autouse=True)
def empty_pool():
    for free in pool.blocks.values():
        free.clear()


def test_a_block_is_aligned_and_little_larger_than_asked():
    for nbytes in [*range(200), *np.random.default_rng(0).integers(MIB, size=200).tolist()]:
        buffer = Buffer(nbytes)
        assert buffer.address % ALIGNMENT == 0
        assert buffer.nbytes == nbytes <= buffer.block.size <= max(1.125 * nbytes, nbytes + ALIGNMENT)


def test_ever_changing_sizes_share_a_few_blocks():
    assert len({Buffer(nbytes).address for nbytes in range(MIB + 1, 2 * MIB, 1000)}) == 8


def test_one_size_is_bounded_as_it_is_released():
    held = [Buffer(64 * MIB) for _ in range(20)]  # never written, so they take no real memory
    del held
    assert 0 < pool.idle <= buffers._IDLE_LIMIT


def test_many_sizes_are_bounded_together():
    held = [Buffer(size * MIB) for size in range(16, 64)]
    del held
    Buffer(buffers._TRIM_EVERY + 1)
    assert pool.idle <= buffers._IDLE_LIMIT + 2 * buffers._TRIM_EVERY


def test_a_block_beyond_the_limit_is_never_kept():
    Buffer(buffers._IDLE_LIMIT + 1)
    assert pool.idle == 0
