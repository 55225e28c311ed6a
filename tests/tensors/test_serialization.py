import errno
import json
import math
import os
import struct
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import tabane as tb
from tabane.ir.types import DTYPES


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def foreign_file(dtype, shape, data):
    header = json.dumps({"x": {"dtype": dtype, "shape": shape, "data_offsets": [0, len(data)]}}).encode()
    return struct.pack("<Q", len(header)) + header + data


@pytest.mark.parametrize("dtype", sorted(DTYPES, key=str), ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)], ids=str)
def test_every_dtype_keeps_its_bits(path, dtype, shape):
    noise = np.random.default_rng(0).integers(2 if dtype == tb.bool else 256, size=48, dtype=np.uint8)
    array = noise.view(dtype)[: math.prod(shape)].reshape(shape)
    tb.save(path, {"array": array, "tensor": tb.tensor(array, dtype)})
    for x in tb.load(path).values():
        assert (x.shape, x.dtype, x.numpy().tobytes()) == (shape, dtype, array.tobytes())


def test_any_memory_layout_keeps_its_values(path):
    a = np.arange(12, dtype=np.float32).reshape(3, 4)
    arrays = [a.T, a[::-1, ::2], np.broadcast_to(a[0], (5, 4)), a.astype(">f4")]
    tb.save(path, [*arrays, (tb.tensor(a, requires_grad=True) + 1).T])
    assert [x.tolist() for x in tb.load(path)] == [x.tolist() for x in [*arrays, a.T + 1]]


def test_scalars_and_containers_keep_their_types(path):
    tree = {
        "z": [1, 1.0, True, None, "é\n", -0.0, 2**80, math.nan, math.inf, -math.inf, "nan"],
        0: {"0": (0.9, 0.99), 0: (), None: [], 1.5: {}},
        "tensor": {"tensor": "x", "float": "inf"},
    }
    tb.save(path, tree)
    assert repr(tb.load(path)) == repr(tree)
    tb.save(path, [np.float32(0.5), np.int8(3), np.True_, np.float64("inf")])
    assert repr(tb.load(path)) == "[0.5, 3, True, inf]"


def test_clashing_names_stay_apart(path):
    one, two, three = (np.array(i) for i in (1, 2, 3))
    tb.save(path, {"a.b": one, "a": {"b": two}, "__metadata__": three})
    loaded = tb.load(path)
    assert [x.item() for x in (loaded["a.b"], loaded["a"]["b"], loaded["__metadata__"])] == [1, 2, 3]


def test_files_are_exchanged_with_other_programs(path):
    tb.save(path, {"layer.weight": tb.tensor([1.0, 2.0])})
    assert safetensors.numpy.load_file(path)["layer.weight"].tolist() == [1, 2]
    safetensors.numpy.save_file({"a.b": np.array([0.1])}, path, {"format": "pt"})
    assert tb.load(path)["a.b"].tolist() == [0.1]
    path.write_bytes(foreign_file("BF16", [2], b"\x80\x3f\x00\xc0"))
    assert tb.load(path)["x"].tolist() == [1, -2]


def test_a_loaded_tensor_outlives_its_file(path):
    tb.save(path, {"x": np.ones(5000, np.float32)})
    x = tb.load(path)["x"]
    path.write_bytes(b"")
    assert (x.numpy() == 1).all()


def test_every_truncation_is_reported(path):
    tb.save(path, {"x": np.ones(3)})
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(tb.FormatError, match=r"weights\.safetensors is truncated[^\n]*$"):
            tb.load(path)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"PK\x03\x04 a zip file, as torch.save writes", "not a safetensors file"),
        (foreign_file("F8_E4M3", [1], b"\0"), "'x' as F8_E4M3"),
        (safetensors.numpy.save({}, {"tabane": '{"version": 2}'}), "version 2.*upgrade"),
        (safetensors.numpy.save({}, {"tabane": '{"version": 1, "tree": {"tensor": "x"}}'}), "damaged"),
        (safetensors.numpy.save({}, {"tabane": "{"}), "damaged"),
    ],
    ids=["zip", "fp8", "newer", "missing tensor", "bad json"],
)
def test_unreadable_files_are_explained(path, contents, message):
    path.write_bytes(contents)
    with pytest.raises(tb.FormatError, match=message):
        tb.load(path)


def test_wrong_paths_are_named(path):
    with pytest.raises(FileNotFoundError, match=r"weights\.safetensors'"):
        tb.load(path)
    with pytest.raises(FileNotFoundError, match=r"safetensors/inner'"):
        tb.save(path / "inner", {})
    with pytest.raises(FileExistsError, match="not a regular file"):
        tb.save(path.parent, {})
    with pytest.raises(TypeError, match="path first"):
        tb.save({}, path)


def test_what_cannot_be_stored_is_located(path):
    with pytest.raises(TypeError, match=r"set in arrays\['a'\]\[1\]"):
        tb.save(path, {"a": [0, {1}]})
    with pytest.raises(tb.DTypeError, match="complex"):
        tb.save(path, {"a": np.array([1j])})
    with pytest.raises(tb.ShapeError, match="unbatched"):
        tb.save(path, {"a": tb.batched(np.ones(3))})
    assert not os.listdir(path.parent)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file(path, monkeypatch, failure):
    def write_half(arrays, draft, metadata):
        draft.write_bytes(b"half")
        raise failure

    tb.save(path, {"version": "old"})
    monkeypatch.setattr(safetensors.numpy, "save_file", write_half)
    with pytest.raises(type(failure)):
        tb.save(path, {"version": "new"})
    assert tb.load(path) == {"version": "old"}
    assert os.listdir(path.parent) == [path.name]


def test_permissions_and_links_are_kept(path):
    link, ordinary = path.with_name("link"), path.with_name("ordinary")
    ordinary.touch()
    tb.save(path, 1)
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    tb.save(link, 2)
    assert (link.is_symlink(), tb.load(path), path.stat().st_mode & 0o777) == (True, 2, 0o640)


def test_importing_tabane_does_not_import_safetensors():
    subprocess.run([sys.executable, "-c", "import sys, tabane; assert 'safetensors' not in sys.modules"], check=True)
