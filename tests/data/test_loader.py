import itertools
import json
import threading
from collections import Counter, namedtuple

import numpy as np
import pytest

import tabane as tb
from tabane import nn, optim
from tabane.data import Arrays, DataLoader, Subset, default_collate
from tabane.nn import functional as F

PATIENCE = 30  # seconds before a test that would hang fails


class Calling:
    def __init__(self, count, function):
        self.count, self.function = count, function

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.function(index)


class Blocks(Calling):
    """Notes which blocks are asked for."""

    def __init__(self, blocks):
        super().__init__(sum(blocks), lambda index: index)
        self.blocks, self.fetched = blocks, set()

    def fetch(self, number):
        self.fetched.add(number)


def lists(batches, count=None):
    return [batch.tolist() for batch in itertools.islice(batches, count)]


def flat(batches):
    return [x for batch in lists(batches) for x in batch]


def noisy(x):
    return x + tb.random.uniform(x.shape)


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    yield
    assert [x for x in set(threading.enumerate()) - before if "read-ahead" in x.name] == []


def test_batches_are_in_order_and_the_last_may_be_short():
    assert lists(DataLoader(np.arange(5), 2)) == [[0, 1], [2, 3], [4]]
    loader = DataLoader(list(range(5)), 2, drop_last=True)
    assert (lists(loader), len(loader)) == ([[0, 1], [2, 3]], 2)


def test_each_epoch_and_seed_has_its_own_permutation():
    loader = DataLoader(np.arange(300), 7, shuffle=True)
    orders = [flat(loader), flat(loader), flat(DataLoader(np.arange(300), 7, True, seed=1))]
    assert all(sorted(order) == list(range(300)) for order in orders)
    assert len(set(map(tuple, orders))) == 3
    loader.set_epoch(1)
    assert flat(loader) == orders[1]


def test_an_epoch_in_order_needs_no_index():
    loader = DataLoader(range(10**15), 2)
    loader.load_state_dict(loader.state_dict() | {"batch": 10**14})
    assert lists(loader, 1) == [[2 * 10**14, 2 * 10**14 + 1]]


@pytest.mark.parametrize("make", [lambda: np.arange(23), lambda: Blocks([4, 1, 0, 7, 3, 8])], ids=["plain", "blocks"])
@pytest.mark.parametrize("settings", [{}, {"drop_last": True}, {"rank": 0, "world_size": 6}], ids=str)
def test_resuming_anywhere_gives_the_same_batches(make, settings):
    def loader(workers):
        return DataLoader(make(), 3, True, num_workers=workers, transform=noisy, seed=5, **settings)

    whole, batches, states = loader(3), [], []
    while whole.epoch < 3:
        for batch in whole:
            batches.append(batch.tolist())
            states.append(json.loads(json.dumps(whole.state_dict())))
    assert lists(loader(2).forever(), len(batches)) == batches
    for done, state in enumerate(states, 1):
        resumed, rest = loader(done % 3), []
        resumed.load_state_dict(state)
        for epoch in range(resumed.epoch, 3):
            resumed.set_epoch(epoch)
            rest += lists(resumed)
        assert rest == batches[done:]


def test_training_resumes_with_the_same_bits_in_the_second_epoch(tmp_path):
    rng = np.random.default_rng(0)
    dataset = Arrays(rng.normal(size=(20, 4)).astype(np.float32), rng.integers(3, size=20))

    def train(steps, workers, resume=False):
        tb.seed(1)
        model = nn.Sequential(nn.Dropout(0.3), nn.Linear(4, 3))
        loader = DataLoader(dataset, 4, True, num_workers=workers, transform=lambda x, y: (noisy(x), y))
        parts = {"model": model, "optimizer": optim.SGD(model.parameters(), lr=0.1, momentum=0.9), "loader": loader}
        if resume:
            saved = tb.load(tmp_path / "run")
            tb.random.set_state(saved.pop("random"))
            for name, state in saved.items():
                parts[name].load_state_dict(state)
        for x, y in itertools.islice(loader.forever(), steps):
            parts["optimizer"].zero_grad()
            F.cross_entropy(model(x), y).backward()
            parts["optimizer"].step()
        tb.save(tmp_path / "run", {k: x.state_dict() for k, x in parts.items()} | {"random": tb.random.get_state()})
        return model[1].weight.numpy().tobytes()

    expected = train(13, workers=0)
    assert train(7, workers=4) != expected
    assert train(6, workers=2, resume=True) == expected


def test_a_loop_that_was_left_keeps_its_position_and_the_next_is_a_whole_epoch():
    loader = DataLoader(np.arange(6), 2)
    for _ in loader:
        break
    assert (loader.state_dict()["batch"], loader.epoch) == (1, 0)
    assert lists(loader.forever(), 1) == [[2, 3]]
    assert (flat(loader), loader.epoch) == ([0, 1, 2, 3, 4, 5], 2)


def test_a_loop_does_not_go_on_from_a_position_that_was_replaced():
    loader = DataLoader(np.arange(6), 2)
    with pytest.raises(RuntimeError, match="new position"):
        for _ in loader:
            loader.set_epoch(4)
    assert loader.epoch == 4


def test_another_loaders_state_is_refused_with_the_difference():
    state = DataLoader(np.arange(6), 2).state_dict()
    with pytest.raises(ValueError, match="examples was 6 and is 7; seed was 0 and is 1"):
        DataLoader(np.arange(7), 2, seed=1).load_state_dict(state)
    with pytest.raises(ValueError, match="batch 3, and an epoch has only 3"):
        DataLoader(np.arange(6), 2).load_state_dict(state | {"batch": 3})
    with pytest.raises(ValueError, match=r"got \['step'\]"):
        DataLoader(np.arange(6), 2).load_state_dict({"step": 1})


def test_noise_differs_by_example_batch_epoch_and_rank_but_not_by_workers_and_spares_the_models_stream():
    dataset = Calling(8, lambda _: tb.random.uniform(()).item())

    def noise(workers, rank):
        settings = {"num_workers": workers, "rank": rank, "world_size": 2}
        loader = DataLoader(dataset, 2, transform=lambda x: tb.concat([x, tb.random.uniform(2)]), **settings)
        return flat(loader) + flat(loader)

    position = tb.random.get_state()
    first = noise(0, 0)
    assert len({*first, *noise(0, 1)}) == 32
    assert tb.random.get_state() == position
    tb.seed(9)
    assert noise(3, 0) == first


def test_a_seeded_block_has_its_own_stream():
    def draw(*key):
        with tb.random.seeded(*key):
            return tb.random.uniform(()).item()

    assert draw(0) == tb.random.uniform(()).item()
    assert len({draw(0), draw(0, 0), draw(0, 0, 0), draw(0, 1, 0), draw(0, 0, 1), draw(1, 0, 0)}) == 6
    with pytest.raises(tb.TraceError, match="around the call"):
        tb.compile(lambda x: x + draw(0))(tb.ones(1))


def test_the_ranks_batches_make_up_one_ranks():
    whole = DataLoader(np.arange(27), 6, True)
    ranks = [DataLoader(np.arange(27), 2, True, rank=rank, world_size=3) for rank in range(3)]
    assert [flat(parts) for parts in zip(*ranks)] == lists(whole)
    whole.load_state_dict(ranks[2].state_dict())


@pytest.mark.parametrize("make", [lambda: np.arange(25), lambda: Blocks([4, 1, 9, 3, 8])], ids=["plain", "blocks"])
@pytest.mark.parametrize(("shuffle", "drop_last"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize("world_size", [1, 2, 4, 7])
def test_ranks_get_equal_shares_that_cover_the_examples(make, shuffle, drop_last, world_size):
    settings = {"drop_last": drop_last, "world_size": world_size}
    loaders = [DataLoader(make(), 3, shuffle, rank=rank, **settings) for rank in range(world_size)]
    shares = list(map(lists, loaders))
    assert len({tuple(map(len, share)) for share in shares}) == 1 and len(shares[0]) == len(loaders[0])
    seen = Counter(x for share in shares for batch in share for x in batch)
    if drop_last:
        assert seen.total() == len(seen) == 25 - 25 % (3 * world_size)
    else:
        assert sorted(seen) == list(range(25)) and seen.total() - 25 < world_size


def test_blocks_are_mixed_in_growing_groups_and_a_rank_keeps_to_its_own():
    dataset = Blocks([40] * 14)
    loader = DataLoader(dataset, 40, True, rank=1, world_size=2)
    epochs = [[set(batch // 40) for batch in loader] for _ in range(4)]
    assert all(list(map(len, epoch)) == [1, 2, 2, 4, 4, 4, 4] for epoch in epochs)
    assert len({min(epoch[0]) for epoch in epochs}) > 1
    assert dataset.fetched <= set().union(*itertools.chain(*epochs)) == set(range(7, 14))


def test_a_subset_keeps_the_blocks_if_it_ascends():
    dataset = Blocks([3, 3, 3])
    assert Subset(dataset, [1, 2, 8]).blocks == [2, 0, 1]
    assert sorted(flat(DataLoader(Subset(dataset, range(2, 5)), 2, True))) == [2, 3, 4] and 2 not in dataset.fetched
    assert lists(DataLoader(Subset(dataset, [-1, 0]), 2)) == [[8, 0]]
    with pytest.raises(IndexError, match="no example 9 among 9"):
        Subset(dataset, range(10))


def test_workers_read_together_while_the_caller_works_and_no_further_than_their_depth():
    together, sixth, read = threading.Barrier(3, timeout=PATIENCE), threading.Event(), []

    def example(index):
        read.append(index)
        if index < 3:
            together.wait()
        if index == 6:
            sixth.set()
        return index

    loader = DataLoader(Calling(100, example), num_workers=3, prefetch_factor=2)
    for _ in loader:
        assert sixth.wait(PATIENCE)
        break
    assert max(read) == 6 and loader.state_dict()["batch"] == 1


@pytest.mark.parametrize("workers", [0, 3])
def test_an_error_comes_at_its_batch(workers):
    loader, seen = DataLoader(Calling(20, lambda index: 1 / (index - 7)), 2, num_workers=workers), []
    with pytest.raises(ZeroDivisionError, match="example 7 of the Calling"):
        seen.extend(loader)
    assert len(seen) == loader.state_dict()["batch"] == 3


def test_whole_batches_are_read_at_once_unless_a_subclass_changes_the_examples():
    class Whole(Calling):
        def read_batch(self, indices):
            return -indices

    class Doubled(Arrays):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)

    assert lists(DataLoader(Whole(3, None), 3)) == [[0, -1, -2]]
    assert lists(DataLoader(Doubled(np.arange(3)), 3)) == [[0, 2, 4]]


def test_collation():
    examples = [(np.ones((2, 1), np.uint8), n, np.arange(n), "a", ((1, 2), n), {"k": n / 2}) for n in (1, 3)]
    fixed, numbers, ragged, words, trees, named = default_collate(examples)
    assert (fixed.shape, fixed.dtype, numbers.tolist(), named["k"].tolist()) == ((2, 2, 1), "u1", [1, 3], [0.5, 1.5])
    assert type(ragged) is list and lists(ragged) == [[0], [0, 1, 2]]
    assert (words, trees) == (["a", "a"], [((1, 2), 1), ((1, 2), 3)])
    pair = namedtuple("pair", "x y")
    assert default_collate([pair(tb.ones(2), 0)] * 3).x.tolist() == [[1, 1]] * 3
    assert list(DataLoader([(1, 2), 3], 2, collate_fn=list)) == [[(1, 2), 3]]
    for unlike in [(1, 2), 3], [(1, 2), (3,)], [{"a": 1}, {"b": 1}]:
        with pytest.raises(ValueError, match="collate_fn=list"):
            default_collate(unlike)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DataLoader(iter([1])), "length and indexing"),
        (lambda: DataLoader((np.ones(3), np.ones(3))), r"Arrays\(x, y\)"),
        (lambda: DataLoader([]), "1 or more examples"),
        (lambda: DataLoader([1, 2], 3, drop_last=True), "3 or more examples"),
        (lambda: DataLoader([1], 0), "batch_size must be 1 or more"),
        (lambda: DataLoader([1], 1.0), "batch_size must be an integer"),
        (lambda: DataLoader([1, 2], rank=2, world_size=2), "below world_size"),
        (lambda: DataLoader([1], sampler=[0]), "sampler"),
        (lambda: Arrays(np.ones((3, 2)), np.ones(4)), r"\(3, 2\), \(4,\)"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
