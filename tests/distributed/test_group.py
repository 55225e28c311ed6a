"""The transport, against NumPy on every rank's data."""

import time

import numpy as np
import pytest
from support.ranks import on_ranks

import tabane as tb
from tabane import distributed
from tabane.distributed import CommunicationError, Mesh, channel, traffic
from tabane.ir.types import DTYPES, widened


def data(rank, shape, dtype=np.float32):
    return np.array(np.random.default_rng(rank).uniform(0, 9, shape), dtype)


def summed(arrays):
    """In rank order, and rounded once."""
    total = arrays[0].astype(widened(arrays[0].dtype))
    for array in arrays[1:]:
        total += array
    return total.astype(arrays[0].dtype)


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype, actual.tobytes()) == (expected.shape, expected.dtype, expected.tobytes())


def check_collectives(group, shape, dtype):
    rank, size = group.rank, group.size
    each = [data(r, shape, dtype) for r in range(size)]
    rows = [data(r, (size, *shape), dtype) for r in range(size)]
    own = each[rank].copy()
    works = [
        (group.all_reduce(own), summed(each)),
        (group.all_reduce(each[rank].copy(), "max"), np.max(each, axis=0)[...]),
        (group.broadcast(each[rank].copy(), size - 1), each[-1]),
        (group.all_gather(each[rank]), np.stack(each)),
        (group.reduce_scatter(rows[rank]), summed([x[rank, ...] for x in rows])),
    ]
    for work, expected in reversed(works):
        assert_same(work.wait(), expected)
    assert works[0][0].wait() is own
    shared = rows[rank].copy()
    group.reduce_scatter(shared, shared[rank, ...])
    assert_same(group.all_gather(shared[rank, ...], shared).wait(), summed(rows))


def check_transfers(group):
    rank, size = group.rank, group.size
    got = group.all_to_all([data(rank, (rank * to, 2)) + to for to in range(size)], [rank * r for r in range(size)])
    for source, array in enumerate(got.wait()):
        assert_same(array, data(source, (rank * source, 2)) + rank)
    ring = group.exchange(data(rank, 50_000), (rank + 1) % size, (rank - 1) % size)
    line = group.exchange(data(rank, 3), rank + 1 if rank + 1 < size else None, rank - 1 if rank else None)
    assert_same(ring.wait(), data((rank - 1) % size, 50_000))
    assert line.wait() is None if rank == 0 else np.array_equal(line.wait(), data(rank - 1, 3))
    assert group.gather_objects({"é": [rank] * rank}) == [{"é": [r] * r} for r in range(size)]
    group.barrier()


def check_messages(world):
    """Large sends cross, tags are taken out of order, and a collective runs in between."""
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    sends = [world.send(data(world.rank, 300_000) + tag, after, tag) for tag in (0, 1)]
    late = world.receive((), np.int64, before, 7)
    world.barrier()
    for tag in (1, 0):
        assert_same(world.receive((300_000,), np.float32, before, tag).wait(), data(before, 300_000) + tag)
    for work in [*sends, world.send(np.array(world.rank), after, 7)]:
        work.wait()
    assert late.wait() == before


def check_disagreements(world):
    x, is_odd_one = np.zeros(4, np.float32), world.rank == 1
    with pytest.raises(CommunicationError, match=r"rank 0 called barrier, but rank 1 called all_reduce 'loss' of"):
        world.all_reduce(x, name="loss").wait() if is_odd_one else world.barrier()
    with pytest.raises(CommunicationError, match=r"all_gather of float32\[4\], but .* of float32\[3\]"):
        world.all_gather(x[: 4 - is_odd_one]).wait()
    with pytest.raises(CommunicationError, match="disagree"):
        world.barrier(name="x" * 300 + str(is_odd_one))
    if world.rank == 0:
        world.send(x, 1), world.send(x, 1)
    for count, sent in [(5, "16 bytes"), (3, "more")] * is_odd_one:
        with pytest.raises(CommunicationError, match=rf"'h' .* expected float32\[{count}\] .* 0, which sent {sent}"):
            world.receive((count,), np.float32, 0, name="h").wait()


def three_ranks():
    world = distributed.init()
    state = tb.random.get_state()
    for dtype in sorted(DTYPES, key=str):
        check_collectives(world, (7, 3), dtype)
    for shape in [(), (0,), (5000,), (300_001,)]:
        check_collectives(world, shape, tb.float32)
    check_collectives(world, (600_001,), tb.bfloat16)
    check_transfers(world)
    check_messages(world)
    check_disagreements(world)

    pair = world.split(world.rank == 1, -world.rank, "pair")
    check_collectives(pair, (300_001,), tb.float32)
    check_transfers(pair)

    channel._SHARED_FROM, channel._LONGEST_MESSAGE = 1 << 60, 100_000  # as between nodes, and with huge arrays
    check_collectives(world, (1_500_001,), tb.float32)
    check_transfers(world)

    traffic.clear()
    work = world.all_reduce(np.ones(300, np.float32))
    while not work.is_done:  # it gets there without being waited for
        time.sleep(0.001)
    world.all_gather(world.reduce_scatter(np.ones((3, 100), np.float32)).wait()).wait()
    return {"state": state, "pair": [pair.rank, pair.size], "traffic": traffic}


def test_three_ranks_agree_with_numpy():
    results = on_ranks(3, three_ranks)
    assert len({x["state"] for x in results}) == 1
    assert [x["pair"] for x in results] == [[1, 2], [0, 1], [0, 2]]
    assert results[0]["traffic"] == {"all_reduce": 1600, "reduce_scatter": 800, "all_gather": 800}


def mesh_members():
    world = distributed.init()
    mesh = Mesh(world, dp=2, tp=2)
    assert mesh.group("tp") is mesh.group("cp", "tp") is Mesh(world, dp=2, tp=2).group("tp")
    members = [mesh.group(*axes).gather_objects(world.rank) for axes in (["dp"], ["tp"], ["pp"], ["tp", "dp"])]
    return mesh.coordinates, members


def test_the_tensor_axis_is_innermost():
    coordinates, members = on_ranks(4, mesh_members)[2]
    assert coordinates == {"dp": 1, "pp": 0, "cp": 0, "tp": 0}
    assert members == [[0, 2], [2, 3], [2], [0, 1, 2, 3]]


def test_one_process_is_a_world_of_one():
    world = distributed.init()
    assert world is distributed.init() and (world.rank, world.size) == (0, 1)
    traffic.clear()
    check_collectives(world.split(0, 0, "part"), (4,), tb.float32)
    check_transfers(world)
    assert traffic.total() == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda world: world.all_reduce(tb.ones(2)), "all_reduce needs a NumPy array, got a Tensor"),
        (lambda world: world.all_reduce(np.ones((2, 3)).T), "not C-contiguous"),
        (lambda world: world.all_reduce(np.frombuffer(b"ab", np.uint8)), "read-only"),
        (lambda world: world.all_reduce(np.ones(2), "mean"), "'sum' or 'max', got 'mean'"),
        (lambda world: world.all_gather(np.ones(2), np.ones(2)), r"`out` to be float64\[1, 2\]"),
        (lambda world: world.reduce_scatter(np.ones(2)), "a row for each of 1 ranks"),
        (lambda world: world.broadcast(np.ones(2), 1), "below 1; got 1"),
        (lambda world: world.send(np.ones(2), 0), "another rank"),
        (lambda world: Mesh(world, dp=2, tp=3), "2 × 1 × 1 × 3 = 6, and the number of ranks is 1"),
        (lambda world: Mesh(world).group("ep"), "no axis 'ep'"),
        (lambda world: distributed.init(timeout=0), "positive timeout"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(distributed.init())
