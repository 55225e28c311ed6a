import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tabane as tb
from tabane import models, nn
from tabane.models.gpt2 import GPT2, GPT2Config
from tabane.models.mixtral import Mixtral, MixtralConfig
from tabane.tensors import random_stream

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
SHARDED = {"max_shard_bytes": 2000}


def vit(**changes):
    sizes = {"image_size": 4, "patch_size": 2, "layers": 1, "heads": 2, "width": 8, "hidden": 8}
    return models.ViT(models.ViTConfig(3, **sizes | changes))


def is_same(a, b):
    ours, theirs = a.state_dict(), b.state_dict()
    return a.config == b.config and all(np.array_equal(ours[key], theirs[key]) for key in ours | theirs)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)


@pytest.fixture
def folder(tmp_path):
    vit().save_pretrained(tmp_path)
    return tmp_path


def test_loading_computes_nothing_and_gives_a_trainable_model_in_eval_mode(folder):
    with tb.profile() as profile:
        model = models.from_pretrained(folder)
        tb.eval(model.state_dict())
    assert profile.launches == 0
    assert not any(module.training for module in model.modules())
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_dtype_is_float32_unless_asked(tmp_path):
    model = vit().astype(tb.bfloat16)
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / CONFIG).read_text())["dtype"] == "bfloat16"
    assert {x.dtype for x in models.from_pretrained(tmp_path).parameters()} == {tb.float32}
    loaded = models.from_pretrained(tmp_path, dtype="bfloat16")
    assert is_same(loaded, model)
    assert loaded(np.ones((3, 4, 4))).dtype == tb.bfloat16


def test_shards_respect_the_size_and_replace_earlier_weights(folder):
    (folder / "notes.txt").write_text("mine")
    for _ in range(2):
        model = vit()
        model.save_pretrained(folder, **SHARDED)
        shards = set(json.loads((folder / INDEX).read_text())["weight_map"].values())
        assert len(shards) > 1
        assert all(sum(x.nbytes for x in load_file(folder / name).values()) <= 2000 for name in shards)
        assert set(os.listdir(folder)) == {CONFIG, INDEX, "notes.txt", *shards}
        assert is_same(models.from_pretrained(folder), model)
    model.save_pretrained(folder)
    assert set(os.listdir(folder)) == {CONFIG, WEIGHTS, "notes.txt"}


@pytest.mark.parametrize("before", [{}, SHARDED], ids=["whole", "sharded"])
@pytest.mark.parametrize("after", [{}, SHARDED], ids=["whole", "sharded"])
@pytest.mark.parametrize("norm_eps", [1e-12, 1e-3], ids=["same config", "new config"])
def test_a_save_that_stops_at_any_rename_never_leaves_a_mixture(tmp_path, monkeypatch, before, after, norm_eps):
    old, new, folder, states = vit(), vit(norm_eps=norm_eps), tmp_path / "model", []
    old.save_pretrained(folder, **before)
    replace = Path.replace

    def copy_and_replace(draft, target):
        states.append(shutil.copytree(folder, tmp_path / str(len(states))))
        return replace(draft, target)

    monkeypatch.setattr(Path, "replace", copy_and_replace)
    new.save_pretrained(folder, **after)
    assert len(states) > 1
    for state in states:
        if old.config == new.config or (state / CONFIG).exists():
            loaded = models.from_pretrained(state)
            assert is_same(loaded, old) or is_same(loaded, new)


def test_a_full_disk_leaves_the_old_model(folder, monkeypatch):
    old, written = models.from_pretrained(folder), []

    def fill_up(*arguments):
        if written:
            raise OSError("No space left on device")
        written.append(save_file(*arguments))

    monkeypatch.setattr("safetensors.numpy.save_file", fill_up)
    with pytest.raises(OSError, match="No space"):
        vit(layers=2).save_pretrained(folder, **SHARDED)
    assert set(os.listdir(folder)) == {CONFIG, WEIGHTS}
    assert is_same(models.from_pretrained(folder), old)


def test_saving_draws_no_random_numbers(tmp_path):
    model, position = vit(), random_stream.get_state()
    model.save_pretrained(tmp_path)
    assert random_stream.get_state() == position


def test_a_model_whose_layers_were_replaced_is_not_saved(tmp_path):
    model = vit()
    model.classifier = nn.Linear(8, 7)
    with pytest.raises(ValueError, match=r"classifier\.weight.*reset_classifier"):
        model.save_pretrained(tmp_path)
    assert not os.listdir(tmp_path)


def test_labels_and_token_ids_are_saved_again(folder):
    notes = {"id2label": {"0": "cat", "1": "dog", "2": "é"}, "eos_token_id": 2}
    edit_json(folder / CONFIG, **notes)
    models.from_pretrained(folder).save_pretrained(folder / "copy")
    assert notes.items() <= json.loads((folder / "copy" / CONFIG).read_text()).items()


def test_tied_weights_are_saved_once_and_load_from_either_name(tmp_path):
    model, table = GPT2(GPT2Config.preset("tiny", 11, bias=True)), "transformer.wte.weight"
    model.save_pretrained(tmp_path)
    assert "lm_head.weight" not in load_file(tmp_path / WEIGHTS)
    edit_weights(tmp_path, lambda saved: {key.replace(table, "lm_head.weight"): x for key, x in saved.items()})
    loaded = models.from_pretrained(tmp_path)
    assert is_same(loaded, model)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    edit_weights(tmp_path, lambda saved: saved | {table: saved["lm_head.weight"] + 1})
    with pytest.raises(tb.FormatError, match=r"different values.*lm_head\.weight"):
        models.from_pretrained(tmp_path)


def test_an_old_checkpoint_without_the_prefix_and_with_masks_loads(tmp_path):
    model = GPT2(GPT2Config.preset("tiny", 11, bias=True))
    model.save_pretrained(tmp_path)
    edit_weights(tmp_path, lambda saved: {key.removeprefix("transformer."): x for key, x in saved.items()})
    edit_weights(tmp_path, lambda saved: saved | {"h.0.attn.bias": np.tri(32, dtype=bool)})
    assert is_same(models.from_pretrained(tmp_path), model)
    other = GPT2(model.config)
    other.load_state_dict(load_file(tmp_path / WEIGHTS))
    assert is_same(other, model)


def test_a_stack_of_experts_has_a_key_for_each(tmp_path):
    model, key = (
        Mixtral(MixtralConfig.preset("tiny", 11, head_width=16)),
        "model.layers.1.block_sparse_moe.experts.2.w3.weight",
    )
    model.save_pretrained(tmp_path)
    assert np.array_equal(load_file(tmp_path / WEIGHTS)[key], model.model.layers[1].block_sparse_moe.w3[2].numpy())
    assert is_same(models.from_pretrained(tmp_path), model)
    edit_weights(tmp_path, lambda saved: {name: x for name, x in saved.items() if name != key})
    with pytest.raises(models.UnsupportedError, match=rf"lacks '{key}'\.$"):
        models.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "'bert'.*vit"),
        ({"architecture": "resnet18d"}, "'resnet18d'.*resnet18"),
        ({"architectures": ["ViTModel"]}, "ViTModel"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_act": "relu"}, 'hidden_act="relu"'),
        ({"hidden_size": "8"}, 'hidden_size="8".*int'),
        ({"hidden_size": 8.5}, "hidden_size=8.5"),
        ({"num_hidden_layers": True}, "num_hidden_layers=true"),
        ({"layer_norm_eps": None}, "layer_norm_eps=null"),
        ({"num_hidden_layers": 2}, "lacks 'vit.encoder.layer.1"),
        ({"qkv_bias": False}, "unexpected.*query.bias"),
        ({"intermediate_size": 9}, r"intermediate.dense.weight' of shape \(8, 8\).*\(9, 8\)"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(folder, changes, message):
    edit_json(folder / CONFIG, **changes)
    with pytest.raises(ValueError, match=message):
        models.from_pretrained(folder)


def test_timms_unknown_arguments_are_refused(tmp_path):
    (tmp_path / CONFIG).write_text('{"architecture": "resnet18", "model_args": {"output_stride": 8}}')
    with pytest.raises(models.UnsupportedError, match="output_stride=8"):
        models.from_pretrained(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor_loads(folder, encoding):
    (folder / CONFIG).write_text((folder / CONFIG).read_text(), encoding, newline="\r\n")
    assert models.from_pretrained(folder).config.width == 8


@pytest.mark.parametrize("text", ["", "[]", '{"model_type": "vit",}', '{"model_type": "vit", "model_type": "gpt2"}'])
def test_a_damaged_config_is_named(folder, text):
    (folder / CONFIG).write_text(text)
    with pytest.raises(tb.FormatError, match=CONFIG):
        models.from_pretrained(folder)


def test_quantized_and_truncated_weights_are_refused(folder):
    edit_weights(folder, lambda saved: saved | {"classifier.weight": np.ones((3, 8), np.int8)})
    with pytest.raises(models.UnsupportedError, match=r"classifier\.weight' as I8"):
        models.from_pretrained(folder)
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-4])
    with pytest.raises(tb.FormatError, match="truncated"):
        models.from_pretrained(folder)


@pytest.mark.parametrize("name", ["../model.safetensors", "{}/model.safetensors", "..\\a.safetensors", "a.bin", 3])
def test_an_index_names_only_safetensors_files_beside_it(folder, name):
    vit().save_pretrained(folder / "inner", **SHARDED)
    edit_json(folder / "inner" / INDEX, weight_map={"classifier.bias": name.format(folder) if name != 3 else name})
    with pytest.raises(tb.FormatError, match="in its folder"):
        models.from_pretrained(folder / "inner")


def test_a_missing_shard_is_named(folder):
    vit().save_pretrained(folder, **SHARDED)
    (shard := next(folder.glob("model-00002-*"))).unlink()
    with pytest.raises(FileNotFoundError, match=shard.name):
        models.from_pretrained(folder)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves tmp_path as every repository on the Hub, and lists the requests."""
    requests = []

    def snapshot_download(name, *, revision, allow_patterns, tqdm_class):
        requests.append((revision, allow_patterns))
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    return requests


def test_shards_come_from_the_commit_that_the_config_came_from(hub, tmp_path):
    model = vit()
    model.save_pretrained(tmp_path, **SHARDED)
    assert is_same(models.from_pretrained("someone/model", revision="v1"), model)
    first, *later = (revision for revision, _ in hub)
    assert (first, set(later)) == ("v1", {tmp_path.name})


def test_pickle_files_are_neither_fetched_nor_opened(hub, folder):
    (folder / WEIGHTS).rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="pickle"):
        models.from_pretrained("someone/model")
    assert {name for _, names in hub for name in names} == {CONFIG, INDEX, WEIGHTS}


def test_the_real_client_finds_a_cached_model_offline_and_names_one_that_is_not(tmp_path):
    repository, commit = tmp_path / "models--someone--model", "0" * 40
    vit().save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    code = "from tabane import models\nfor x in 'model', 'other': print(models.from_pretrained('someone/' + x).config)"
    settings = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    finished = subprocess.run([sys.executable, "-c", code], env=settings, capture_output=True, text=True)
    assert finished.stdout.startswith("ViTConfig(classes=3")
    assert "OSError: 'someone/other' is not a folder, and cannot be fetched" in finished.stderr


@pytest.mark.parametrize("name", ["", "nowhere", "./runs/nowhere", "/runs/nowhere"])
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, name):
    with pytest.raises(FileNotFoundError):
        models.from_pretrained(name)
    assert not hub
