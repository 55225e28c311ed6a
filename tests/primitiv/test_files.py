"""The expected bytes are spelled out from the format's description, and not made by the code under test."""

import numpy as np
import pytest

from tabane.primitiv import Model, Parameter, Shape, config, devices, functions as F, initializers, optimizers

hexadecimal = bytes.fromhex
HEADER = "ce00000000 ce00000001"
VECTOR = "91 ce00000002 ce00000001 c408 0000803f 00000040"  # [2] = (1, 2)
MATRIX = "92 ce00000002 ce00000002 ce00000001 c410 0000803f 00004040 00000040 00008040"  # rows (1, 2) and (3, 4)
SCALAR = "90 ce00000001 c404 000000bf"  # -0.5
PARAMETER = hexadecimal("ce00000000 ce00000001 ce00000200 91 ce00000002 ce00000001 c408 0000803f 00000040 ce00000000")
MODEL = hexadecimal(
    f"{HEADER} ce00000300 ce00000002  92 a161 a177 {MATRIX} ce00000001 a16d {SCALAR}  91 a162 {VECTOR} ce00000000"
)
OPTIMIZER = b"".join(
    [
        hexadecimal(f"{HEADER} ce00000400 81 af") + b"Optimizer.epoch" + hexadecimal("ce00000003 84"),
        b"\xb2Optimizer.lr_scale" + hexadecimal("ca3f800000"),
        b"\xb5Optimizer.l2_strength" + hexadecimal("ca00000000"),
        b"\xb8Optimizer.clip_threshold" + hexadecimal("ca40a00000"),
        b"\xa7SGD.eta" + hexadecimal("ca3f000000"),
    ]
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.data"


def sevens():
    return Parameter([3], initializers.Constant(7))


def tree():
    model = Model()
    model.b, model.a = sevens(), Model()
    model.a.w = sevens()
    return model


def test_a_parameter_both_ways(path):
    param = Parameter([2], initializers.Constant(0))
    param.value.reset_by_vector([1, 2])
    param.add_stats("m", [2])
    param.save(str(path), with_stats=False)
    assert path.read_bytes() == PARAMETER and len(PARAMETER) == 41

    loaded, device = sevens(), devices.Eigen()
    value = loaded.value
    loaded.gradient.reset(1)
    loaded.load(str(path), device=device)
    assert (value.to_list(), loaded.gradient.to_list(), loaded.shape()) == ([1, 2], [0, 0], Shape([2]))
    assert loaded.device() is device
    F.parameter(loaded).backward()
    assert loaded.gradient.to_list() == [1, 1]


def test_a_model_both_ways(path):
    path.write_bytes(MODEL)
    model = tree()
    model.load(path)
    assert model.a.w.value.to_ndarrays()[0].tolist() == [[1, 2], [3, 4]]
    assert (model.a.w.stats["m"].to_float(), model.b.value.to_list()) == (-0.5, [1, 2])
    path.unlink()
    model.save(path)
    assert path.read_bytes() == MODEL

    model.absent = sevens()
    model.load(path, with_stats=False)
    assert "m" not in model.a.w.stats and model.absent.value.to_list() == [7] * 3


def test_an_optimizer_both_ways(path):
    path.write_bytes(OPTIMIZER)
    optimizer = optimizers.SGD()
    optimizer.load(path)
    assert (optimizer.get_epoch(), optimizer.get_gradient_clipping(), optimizer.eta()) == (3, 5, 0.5)
    path.unlink()
    optimizer.save(path)
    assert path.read_bytes() == OPTIMIZER


@pytest.mark.parametrize(
    ("letters", "size", "name_head", "data_head"),
    [(31, 63, "bf", "c4fc"), (32, 64, "d920", "c50100"), (256, 16384, "da0100", "c600010000")],
)
def test_lengths_take_their_shortest_form(path, letters, size, name_head, data_head):
    values, name = np.arange(size, dtype="<f4"), "n" * letters
    model, loaded = Model(), Model()
    model.add(name, Parameter([size], initializers.Constant(0)))
    model[name].value.reset_by_vector(values)
    model.save(path)
    expected = f"91 {name_head} {name.encode().hex()} 91 ce{size:08x} ce00000001 {data_head} {values.tobytes().hex()}"
    assert path.read_bytes() == hexadecimal(f"{HEADER} ce00000300 ce00000001 {expected} ce00000000")
    loaded.add(name, Parameter())
    loaded.load(path)
    assert loaded[name].value.to_list() == values.tolist()


def test_names_follow_the_configured_encoding(path):
    model = Model()
    model.add("束", sevens())
    config.set_encoding("shift_jis")
    model.save(path)
    model.load(path)
    assert config.get_encoding() == "shift_jis" and b"\x91\xa2\x91\xa9" in path.read_bytes()
    config.set_encoding()
    with pytest.raises(RuntimeError, match="set_encoding"):
        model.load(path)


def state(x):
    if isinstance(x, Model):
        return [state(param) for param in x.get_all_parameters().values()]
    return (x.value.to_list(), "m" in x.stats) if isinstance(x, Parameter) else x.get_configs()


def check_refused(path, make, data, reason):
    path.write_bytes(data)
    target = make()
    with pytest.raises(RuntimeError, match=rf"cannot load .*saved\.data: .*{reason}"):
        target.load(path)
    assert state(target) == state(make())


@pytest.mark.parametrize(
    ("make", "data"), [(sevens, PARAMETER), (tree, MODEL), (optimizers.SGD, OPTIMIZER)], ids=list("pmo")
)
def test_every_truncation_is_refused_and_changes_nothing(path, make, data):
    for length in range(len(data)):
        check_refused(path, make, data[:length], "truncated")


@pytest.mark.parametrize(
    ("make", "data", "reason"),
    [
        (sevens, MODEL, "its type is Model, not Parameter"),
        (tree, OPTIMIZER, "its type is Optimizer, not Model"),
        (optimizers.SGD, PARAMETER, "its type is Parameter, not Optimizer"),
        (sevens, hexadecimal(f"{HEADER} ce00000500"), "its type is 0x500"),
        (sevens, hexadecimal("ce00000000 ce00000002") + PARAMETER[10:], "version is 0.2"),
        (sevens, hexadecimal("00 01 cd0200") + PARAMETER[15:], "not a primitiv file"),
        (sevens, PARAMETER + b"\0", "end at byte 41 of 42"),
        (sevens, PARAMETER.replace(hexadecimal("91 ce00000002"), hexadecimal("91 ceffffffff")), "has 8 bytes"),
        (sevens, PARAMETER.replace(hexadecimal("91 ce00000002"), hexadecimal("91 ce00000000")), "not a shape"),
        (sevens, PARAMETER.replace(hexadecimal("91 ce00000002 ce00000001"), hexadecimal("90 ce00000002")), "batch"),
        (tree, MODEL.replace(b"\xa1b", b"\xa1c"), r"Parameter at \('c',\)"),
        (optimizers.SGD, OPTIMIZER.replace(hexadecimal("ca40a0"), hexadecimal("cac0a0")), "clip_threshold needs"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_wrong_file_is_refused_and_changes_nothing(path, make, data, reason):
    check_refused(path, make, data, reason)


def test_missing_files_and_folders_are_named(path):
    with pytest.raises(RuntimeError, match=r"cannot load .*saved\.data: No such file"):
        sevens().load(path)
    with pytest.raises(RuntimeError, match=r"cannot save .*saved\.data/inner: No such file"):
        sevens().save(path / "inner")


def test_a_failed_save_keeps_the_old_file(path):
    path.write_bytes(MODEL)
    halfway, invalid = tree(), tree()
    halfway.b.add_stats("束", [1])
    invalid.c = Parameter()
    config.set_encoding("ascii")
    for model, reason in [(halfway, "not ascii"), (invalid, r"\('c',\)")]:
        with pytest.raises(RuntimeError, match=reason):
            model.save(path)
        assert path.read_bytes() == MODEL and list(path.parent.iterdir()) == [path]
