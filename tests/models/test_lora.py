import copy
import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tabane as tb
from tabane import models, nn, optim
from tabane.models.gpt2 import GPT2, GPT2Config
from tabane.nn import functional as F

X = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
IDS = np.arange(9)


def mlp(width=5):
    return nn.Sequential({"up": nn.Linear(4, width), "tanh": nn.Tanh(), "down": nn.Linear(width, 3)})


def gpt2():
    return GPT2(GPT2Config.preset("tiny", 11, layers=1, bias=True)).eval()


def trainable(model):
    return {key: x for key, x in model.named_parameters() if x.requires_grad}


def as_if_trained(model):
    for parameter in trainable(model).values():
        nn.init.normal_(parameter, std=0.2)
    return model


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_update_is_the_scaled_product(device):
    model = as_if_trained(models.add_lora(nn.Sequential(nn.Linear(4, 3)), 2, alpha=6))
    w, b, down, up = (x.numpy() for x in model.parameters())
    np.testing.assert_allclose(model(X).numpy(), X @ (w + 3 * up @ down).T + b, atol=1e-6)
    np.testing.assert_allclose(F.linear(X, model[0].weight, model[0].bias).numpy(), model(X).numpy(), atol=1e-6)


def test_it_starts_as_the_base_model_and_learns_with_that_frozen():
    model = gpt2()
    logits, frozen = model(IDS).numpy(), [(x, x.numpy()) for x in model.parameters()]
    models.add_lora(model, 4)
    np.testing.assert_allclose(model(IDS).numpy(), logits, atol=1e-6)
    assert len(trainable(model)) == 8
    optimizer = optim.Adam(model.parameters(), lr=0.02)
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(model(IDS), IDS + 1).backward()
        optimizer.step()
    assert model(IDS).argmax(axis=-1).tolist() == (IDS + 1).tolist()
    assert all(x.grad is None and np.array_equal(x.numpy(), before) for x, before in frozen)


@pytest.mark.parametrize(("build", "x"), [(mlp, X), (gpt2, IDS)], ids=["linear", "transposed"])
def test_merged_and_reloaded_adapters_give_the_same_output(build, x, tmp_path):
    base = build()
    model = as_if_trained(models.add_lora(copy.deepcopy(base), 2, alpha=3))
    expected = model(x).numpy()
    assert not np.allclose(base(x).numpy(), expected, atol=1e-3)
    models.save_lora(model, tmp_path)
    assert list(models.merge_lora(model).state_dict()) == list(base.state_dict())
    np.testing.assert_allclose(model(x).numpy(), expected, atol=1e-5)
    np.testing.assert_array_equal(models.load_lora(base, tmp_path)(x).numpy(), expected)


def test_the_files_are_pefts(tmp_path):
    models.save_lora(models.add_lora(gpt2(), 2, targets="c_attn"), tmp_path)
    layer = "transformer.h.0.attn.c_attn"
    assert {key: x.shape for key, x in load_file(tmp_path / "adapter_model.safetensors").items()} == {
        f"base_model.model.{layer}.lora_A.weight": (2, 32),
        f"base_model.model.{layer}.lora_B.weight": (96, 2),
    }
    expected = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": [layer], "fan_in_fan_out": True}
    assert expected.items() <= json.loads((tmp_path / "adapter_config.json").read_text()).items()


def test_an_unfrozen_layer_is_saved_with_the_adapters(tmp_path):
    base = mlp()
    model = models.add_lora(copy.deepcopy(base), 2, targets=["up"])
    model.down.requires_grad_()
    models.save_lora(as_if_trained(model), tmp_path)
    np.testing.assert_array_equal(models.load_lora(base, tmp_path)(X).numpy(), model(X).numpy())
    assert trainable(base).keys() == trainable(model).keys()
    model.up.bias.requires_grad_()
    with pytest.raises(ValueError, match=r"up\.base_layer"):
        models.save_lora(model, tmp_path)


def test_a_layer_that_has_finished_learning_is_saved_too(tmp_path):
    base = mlp()
    model = models.add_lora(copy.deepcopy(base), 2, targets=["up"])
    model.down.requires_grad_()
    for p in as_if_trained(model).down.parameters():
        p.retire_()
    models.save_lora(model, tmp_path)
    np.testing.assert_array_equal(models.load_lora(base, tmp_path)(X).numpy(), model(X).numpy())


def test_a_vits_layers_go_by_transformers_present_names_and_load_by_its_earlier_ones(tmp_path):
    base = models.ViT(models.ViTConfig(2, image_size=4, patch_size=2, layers=1, heads=1, width=4, hidden=4))
    model = as_if_trained(models.add_lora(copy.deepcopy(base), 2, targets="query"))
    models.save_lora(model, tmp_path)
    saved = load_file(file := tmp_path / "adapter_model.safetensors")
    now, before = "vit.layers.0.attention.q_proj", "vit.encoder.layer.0.attention.attention.query"
    assert f"base_model.model.{now}.lora_A.weight" in saved
    for name in (now, before):
        save_file({key.replace(now, name): x for key, x in saved.items()}, file)
        loaded = models.load_lora(copy.deepcopy(base), tmp_path).get_submodule(before)
        np.testing.assert_array_equal(loaded.weight.numpy(), model.get_submodule(before).weight.numpy())


def test_adapters_of_a_bfloat16_model_are_float32():
    model = models.add_lora(mlp().astype(tb.bfloat16), 2)
    assert {x.dtype for x in trainable(model).values()} == {tb.float32}
    assert model(tb.tensor(X, tb.bfloat16)).dtype == tb.bfloat16
    assert {x.dtype for x in models.merge_lora(model).parameters()} == {tb.bfloat16}


def test_rank_stabilized_adapters_are_scaled_by_the_root(tmp_path):
    models.save_lora(models.add_lora(mlp(), 4, alpha=6), tmp_path)
    edit_config(tmp_path, use_rslora=True)
    layer = models.load_lora(mlp(), tmp_path).up
    assert layer.alpha / layer.rank == 3


@pytest.mark.parametrize(
    ("build", "changes", "message"),
    [
        (mlp, {"use_dora": True}, "use_dora"),
        (mlp, {"init_lora_weights": "pissa"}, "pissa"),
        (mlp, {"layer_replication": [[0, 1]]}, "layer_replication"),
        (mlp, {"r": 3}, r"lora_A.weight' of shape \(2, 4\)"),
        (lambda: mlp(6), {}, "lora_B"),
        (gpt2, {}, "no layer of this GPT2.*lora_A"),
    ],
)
def test_adapters_that_do_not_fit_leave_the_model_unchanged(tmp_path, build, changes, message):
    models.save_lora(models.add_lora(mlp(), 2), tmp_path)
    edit_config(tmp_path, **changes)
    model = build()
    before = trainable(model).keys()
    with pytest.raises(ValueError, match=message):
        models.load_lora(model, tmp_path)
    assert trainable(model).keys() == before


def test_misuse_is_refused(tmp_path):
    model = gpt2()
    with pytest.raises(ValueError, match=r"'q_proj'.*'c_attn'"):
        models.add_lora(model, targets=["c_fc", "q_proj"])
    with pytest.raises(ValueError, match=r"lm_head.*tied"):
        models.add_lora(model, targets="lm_head")
    with pytest.raises(ValueError, match="rank"):
        models.add_lora(model, 0)
    with pytest.raises(ValueError, match="no adapters"):
        models.merge_lora(model)
    with pytest.raises(ValueError, match="already has adapters"):
        models.add_lora(models.add_lora(model))
    with pytest.raises(ValueError, match="merge_lora"):
        model.save_pretrained(tmp_path)
