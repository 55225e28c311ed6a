import hashlib
import json
import struct

import numpy as np
import pytest

import tabane as tb
from tabane.data import PADDING, DataLoader, Shards, ShardWriter, TokenWindows

RAGGED = [list(range(n, 2 * n)) for n in (3, 0, 9, 1, 0, 14, 2, 5)]


def write(folder, records=RAGGED, dtype="uint16", **settings):
    with ShardWriter(folder, dtype, **{"shard_size": 40} | settings) as writer:
        for record in records:
            writer.add(record)
    return folder


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_bytes_are_the_documented_ones(tmp_path):
    write(tmp_path, [[1, 2], [], [3]], shard_size=1000, metadata={"tokenizer": "束"})
    expected = struct.pack("<3H2x4q", 1, 2, 3, 0, 2, 2, 3)
    sha256 = hashlib.sha256(expected).hexdigest()
    name = f"00000-{sha256[:16]}.shard"
    assert (tmp_path / name).read_bytes() == expected
    assert json.loads((tmp_path / "manifest.json").read_bytes()) == {
        "format": "tabane-shards",
        "version": 1,
        "dtype": "uint16",
        "shape": [None],
        "compression": None,
        "metadata": {"tokenizer": "束"},
        "shards": [{"file": name, "records": 3, "rows": 3, "size": 40, "stored_size": 40, "sha256": sha256}],
    }


def test_ragged_records_come_back_as_lists_in_any_order(tmp_path):
    shards = Shards(write(tmp_path / "束 ね"))
    assert len(shards.manifest.shards) > 2 and [x.tolist() for x in shards] == RAGGED
    assert [x.tolist() for x in shards.read_batch([7, 0, -3, 0])] == [RAGGED[i] for i in (7, 0, -3, 0)]
    assert type(shards.read_batch([1, 4])) is list
    assert [x.tolist() for x in Shards(write(tmp_path / "empty", [[], []]))] == [[], []]


@pytest.mark.parametrize(("dtype", "shape"), [(tb.bfloat16, (2, 3)), ("int8", ()), ("float64", (None, 3))])
def test_dtypes_and_shapes(tmp_path, dtype, shape):
    records = np.random.default_rng(0).integers(50, size=(11, *(size or 2 for size in shape)))
    batch = np.asarray(Shards(write(tmp_path, records, dtype, shape=shape)).read_batch([10, 2, 5]))
    assert batch.dtype == dtype and batch.tolist() == records[[10, 2, 5]].tolist()


def test_named_fields(tmp_path):
    dtype = np.dtype([("image", "u1", (1, 3)), ("label", "i8")], align=True)
    records = [([[n, n, 9]], -n) if n % 2 else {"label": -n, "image": [[n, n, 9]]} for n in range(10)]
    shards = Shards(write(tmp_path, records, dtype))
    images, labels = next(iter(DataLoader(shards, 10, True)))
    assert images.tolist() == [[[-n, -n, 9]] for n in labels] and sorted(-labels) == list(range(10))
    assert shards[3][1] == -3


def test_more_shards_than_open_maps(tmp_path):
    shards = Shards(write(tmp_path, range(150), shape=(), shard_size=1))
    assert shards.read_batch(np.arange(150)[::-1]).tolist() == list(range(150))[::-1]


@pytest.mark.parametrize(
    ("record", "message"),
    [([70000], "70000, which uint16"), ([-1], "-1, which"), ([0.5], "0.5"), (["1"], "numbers"), ([[1]], r"\(1, 1\)")],
)
def test_a_record_that_does_not_fit_is_refused_and_the_rest_are_kept(tmp_path, record, message):
    with ShardWriter(tmp_path, "uint16") as writer:
        writer.add([1])
        with pytest.raises((tb.DTypeError, tb.ShapeError), match=message):
            writer.add(record)
    assert [x.tolist() for x in Shards(tmp_path)] == [[1]]
    with pytest.raises(ValueError, match="closed"):
        writer.add([2])


def test_earlier_shards_stand_until_their_replacement_is_whole(tmp_path):
    before = files(write(tmp_path / "a"))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write(tmp_path / "a")
    with pytest.raises(tb.DTypeError):
        write(tmp_path / "a", [*RAGGED[::-1], [-1]], overwrite=True)
    assert files(tmp_path / "a") == before
    assert files(write(tmp_path / "a", RAGGED[:4], overwrite=True)) == files(write(tmp_path / "b", RAGGED[:4]))


def test_damage_is_named(tmp_path):
    path = sorted(write(tmp_path).glob("*.shard"))[0]
    Shards(tmp_path).verify()
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    with pytest.raises(tb.FormatError, match=f"{path.name} is damaged: its SHA-256"):
        Shards(tmp_path).verify()
    with pytest.raises(tb.FormatError, match=f"{path.name} is damaged: its offsets"):
        list(Shards(tmp_path))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(tb.FormatError, match=f"{path.name} is damaged: it has"):
        Shards(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.update(version=2), "version 2.*upgrade"),
        (lambda x: x.update(format="other"), "format"),
        (lambda x: x.update(dtype="object"), "object"),
        (lambda x: x.update(shape=[-1]), "positive"),
        (lambda x: x.update(compression="lz4"), "lz4"),
        (lambda x: x.update(encrypted=True), "encrypted"),
        (lambda x: x.pop("shards"), "'shards' is missing"),
        (lambda x: x["shards"][0].update(rows=1000), "contradict"),
        (lambda x: x["shards"][0].update(records="3"), "records cannot be '3'"),
        (lambda x: x["shards"][0].update(file="../outside"), "file cannot be"),
        (lambda x: x["shards"][0].update(file="/outside"), "file cannot be"),
        (lambda x: x["shards"][0].update(sha256="../outside"), "sha256 cannot be"),
    ],
)
def test_a_bad_manifest_is_refused_before_anything_is_written(tmp_path, change, message):
    path = write(tmp_path / "set") / "manifest.json"
    manifest = json.loads(path.read_bytes())
    change(manifest)
    path.write_text(json.dumps(manifest))
    with pytest.raises(tb.FormatError, match=rf"manifest\.json .*{message}"):
        Shards(tmp_path / "set", tmp_path / "cache")
    assert [x.name for x in tmp_path.iterdir()] == ["set"]


def test_token_windows_run_across_records_and_stop_at_a_shards_end(tmp_path):
    windows = TokenWindows(Shards(write(tmp_path, [[1, 2], [3, 4, 5], [6, 7, 8, 9], [10]], shard_size=32)), 3)
    inputs, targets = next(iter(DataLoader(windows, 9)))
    assert inputs.dtype == targets.dtype == np.int64
    assert inputs.tolist() == [[1, 2, 3], [4, 0, 0], [6, 7, 8], [9, 0, 0]]
    assert targets.tolist() == [[2, 3, 4], [5, PADDING, PADDING], [7, 8, 9], [10, PADDING, PADDING]]
    assert [y.tolist() for _, y in TokenWindows(np.arange(5), 2)] == [[1, 2], [3, 4]]
    with pytest.raises(ValueError, match="integers with one axis"):
        TokenWindows(np.ones(5), 2)


def test_a_loader_does_not_resume_on_other_records(tmp_path):
    state = DataLoader(Shards(write(tmp_path / "a"))).state_dict()
    DataLoader(Shards(write(tmp_path / "moved"))).load_state_dict(state)
    with pytest.raises(ValueError, match="digest was"):
        DataLoader(Shards(write(tmp_path / "b", RAGGED[::-1]))).load_state_dict(state)
