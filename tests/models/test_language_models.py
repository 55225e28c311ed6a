import json

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.language import scrambled, tiny

import tabane as tb
from tabane import models, nn, optim
from tabane.models import language
from tabane.models.language import SIZES
from tabane.models.pretrained import ARCHITECTURES

IDS = np.random.default_rng(0).integers(11, size=(2, 20))
TARGETS = np.pad(IDS[:, 1:], ((0, 0), (0, 1)), constant_values=-100)
EVERY_MODEL = pytest.mark.parametrize("name", models.LANGUAGE_MODELS)

SHARED = {"vocab_size": 11, "hidden_size": 32, "num_hidden_layers": 2}
LLAMA = SHARED | {"intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
ROUTED = LLAMA | {"router_aux_loss_coef": 0.5, "output_router_logits": True}
HUB_CONFIGS = {
    "gpt2": {"vocab_size": 11, "n_embd": 32, "n_layer": 2, "n_head": 2, "scale_attn_by_inverse_layer_idx": True},
    "llama": LLAMA | {"rope_theta": 100, "rope_scaling": LLAMA3, "head_dim": 16, "tie_word_embeddings": True},
    "mistral": LLAMA | {"sliding_window": 4, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    "mixtral": ROUTED | {"num_local_experts": 4},
    "mamba": SHARED,
    "jamba": ROUTED | {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1},
}
# From transformers 5.27, for those fields and scrambled weights: three of the last logits, the loss, and the norm of
# the embedding's gradient.
EXPECTED = {
    "gpt2": [-2.40326, 0.84921, -0.92863, 3.81555, 3.76877],
    "llama": [2.09006, 2.97058, -0.31155, 4.39041, 7.66911],
    "mistral": [3.46103, -0.61633, -0.02327, 4.88219, 4.61085],
    "mixtral": [2.86579, -2.84219, -6.04762, 5.68036, 8.18112],
    "mamba": [7.92527, -0.14981, -1.16786, 4.12592, 6.55117],
    "jamba": [-3.81869, 1.29189, -3.70983, 5.45196, 6.24187],
}


def from_fields(kind, **changes):
    fields = models.HubFields(HUB_CONFIGS[kind] | changes)
    model = ARCHITECTURES[kind].from_hub_config(fields)
    fields.finish()
    return model.eval()


@pytest.mark.parametrize("kind", HUB_CONFIGS)
def test_logits_loss_and_gradient_match_transformers(kind):
    model = scrambled(from_fields(kind))
    loss = model.loss(IDS, TARGETS)
    loss.backward()
    found = [*model(IDS).numpy()[1, -1, :3], loss.item(), np.linalg.norm(next(model.parameters()).grad.numpy())]
    np.testing.assert_allclose(found, EXPECTED[kind], rtol=2e-4, atol=2e-4)


@EVERY_MODEL
def test_it_is_causal_and_the_batch_axis_is_optional(name):
    with tb.device("reference"):
        model = tiny(name)
        expected = model(IDS).numpy()
        np.testing.assert_allclose(model(tb.batched(IDS)).numpy(), expected, atol=1e-3)
        np.testing.assert_allclose(model(IDS[None]).numpy()[0], expected, atol=1e-3)
        for length in (1, 18):
            np.testing.assert_allclose(model(IDS[1, :length].tolist()).numpy(), expected[1, :length], atol=1e-3)


@EVERY_MODEL
def test_examples_of_different_lengths_batch_by_themselves(name):
    with tb.device("reference"):
        model, rows, found = tiny(name), [IDS[0, :6], IDS[1, :6], IDS[0, 6:10]], []
        for automatic in (True, False):
            with tb.autobatch(automatic):
                model.zero_grad()
                tb.stack([model.loss(row[:-1], row[1:]) for row in rows]).sum().backward()
                gradients = [x.grad for x in model.parameters() if x.grad is not None]
                tb.eval(gradients)
            found.append(np.concatenate([x.numpy().ravel() for x in gradients]))
    np.testing.assert_allclose(*found, atol=1e-4 * np.abs(found[1]).max())


@EVERY_MODEL
def test_it_learns_a_pattern_that_needs_memory(name):
    cls, text = models.LANGUAGE_MODELS[name], np.resize([1, 2, 1, 3, 1, 4], (2, 21))
    model = cls(cls.config_class().preset("tiny", 11))
    optimizer = optim.Adam(model.parameters(), lr=0.004)
    for _ in range(120):
        optimizer.zero_grad()
        model.loss(text[:, :-1], text[:, 1:]).backward()
        optimizer.step()
    assert model.cross_entropy(text[:, :-1], text[:, 1:]).item() < 0.2  # the last token alone gives 0.55


@EVERY_MODEL
@pytest.mark.parametrize("size", SIZES)
def test_every_preset_is_valid(name, size):
    assert models.LANGUAGE_MODELS[name].config_class().preset(size, 65).vocabulary == 65


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in models.LANGUAGE_MODELS),
        ("llama", {"scaled_embedding": True}),
        ("llama", {"scaled_embedding": True, "tied": True, "z_loss": 0.01}),
        ("llama", {"rope": models.Rope(100, "llama3", 8, original_context=32)}),
    ],
)
def test_a_saved_model_loads_with_the_same_loss(name, changes, tmp_path):
    with tb.device("reference"):
        model = tiny(name, **changes)
        model.save_pretrained(tmp_path)
        loaded = models.from_pretrained(tmp_path)
        assert loaded.loss(IDS, TARGETS).item() == pytest.approx(model.loss(IDS, TARGETS).item(), rel=1e-5)
    assert "scaled" not in (tmp_path / "config.json").read_text()


@pytest.mark.parametrize(
    ("name", "key", "shape"),
    [
        ("gpt", "transformer.h.0.attn.c_attn.weight", (32, 96)),
        ("gpt", "transformer.h.0.attn.c_attn.bias", (96,)),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.3.w2.weight", (32, 48)),
        ("jamba", "model.layers.1.feed_forward.experts.3.gate_proj.weight", (48, 32)),
        ("jamba", "model.layers.1.feed_forward.router.weight", (4, 32)),
        ("mamba", "backbone.layers.0.mixer.conv1d.weight", (64, 1, 4)),
    ],
)
def test_keys_are_the_hubs(name, key, shape, tmp_path):
    tiny(name).save_pretrained(tmp_path)
    assert load_file(tmp_path / "model.safetensors")[key].shape == shape


@EVERY_MODEL
def test_a_state_dict_has_the_checkpoints_keys_and_loads_its_tensors(name, tmp_path):
    with tb.device("reference"):
        model = tiny(name, **{"bias": True} if name == "gpt" else {})
        model.save_pretrained(tmp_path)
        saved, other = load_file(tmp_path / "model.safetensors"), type(model)(model.config)
        assert other.load_state_dict(saved) == ([], [])
        state = other.state_dict()
        assert state.keys() - saved.keys() == ({"lm_head.weight"} if model.config.tied else set())
        assert all(np.array_equal(state[key], x) for key, x in saved.items())
        assert all(map(np.array_equal, model.state_dict().values(), state.values()))
        stacks = {key.rpartition(".")[2] for key, _ in other.named_parameters() if key not in saved}
        assert stacks == ({"w1", "w2", "w3"} if name in ("mixtral", "jamba") else set())


def test_experts_load_singly_or_stacked_and_inside_another_module():
    model, stem = nn.ModuleDict({"lm": tiny("jamba")}), "lm.model.layers.1.feed_forward."
    weight, key = model.get_submodule(stem[:-1]).w3, stem + "experts.2.up_proj.weight"
    before = weight.numpy()
    missing, unexpected = model.load_state_dict({key: np.ones((48, 32))}, strict=False)
    assert (set(missing), unexpected) == (model.state_dict().keys() - {key}, [])
    np.testing.assert_array_equal(weight.numpy(), np.where(np.arange(4)[:, None, None] == 2, 1, before))
    with pytest.raises(tb.ShapeError, match=rf"\(48, 32\) for '{key}'"):
        model.load_state_dict(model.state_dict() | {key: np.ones(3)})
    with pytest.raises(ValueError, match=r"up_proj\.weight' unexpected"):
        model.load_state_dict(model.state_dict() | {stem + "w3": before})
    model.load_state_dict(dict(model.named_parameters()) | {stem + "w3": before})
    np.testing.assert_array_equal(model.state_dict(prefix="a.")["a." + key].numpy(), before[2])


def test_both_spellings_of_the_rope_fields_agree(tmp_path):
    old = from_fields("llama")
    new = from_fields("llama", rope_theta=7, rope_scaling=None, rope_parameters=LLAMA3 | {"rope_theta": 100})
    assert old.config == new.config
    new.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["rope_scaling"] == LLAMA3


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        ("gpt2", "add_cross_attention", True),
        ("gpt2", "activation_function", "tanh"),
        ("llama", "hidden_act", "gelu"),
        ("llama", "rope_scaling", {"rope_type": "yarn", "factor": 4.0}),
        ("llama", "rope_scaling", LLAMA3 | {"beta_fast": 32}),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "sliding_window", 4),
        ("mistral", "layer_types", ["full_attention", "sliding_attention"]),
        ("mixtral", "router_jitter_noise", 0.1),
        ("mamba", "intermediate_size", 50),
        ("jamba", "rope_theta", 100.0),
    ],
)
def test_an_unsupported_field_is_refused_by_name(kind, field, value):
    with pytest.raises(ValueError, match=field):
        from_fields(kind, **{field: value})


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [("mistral", "mlp_bias", True), ("llama", "rope", None), ("jamba", "rope", models.Rope()), ("mamba", "context", 9)],
)
def test_a_model_that_transformers_would_misread_is_not_saved(name, field, value, tmp_path):
    with pytest.raises(models.UnsupportedError, match=field):
        tiny(name, **{field: value}).save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("z_loss", [0.0, 0.1])
def test_the_loss_of_many_logits_never_forms_them(z_loss, monkeypatch):
    model = tiny("llama", z_loss=z_loss)
    logits = model(IDS).numpy()[:, :-1].astype(np.float64)
    totals = np.log(np.exp(logits).sum(-1))
    plain = np.mean(totals - np.take_along_axis(logits, IDS[:, 1:, None], -1)[..., 0])
    monkeypatch.setattr(language, "_MANY_LOGITS", 100)
    monkeypatch.delattr(models.LanguageModel, "logits")
    assert model.cross_entropy(IDS, TARGETS).item() == pytest.approx(plain, rel=1e-5)
    assert model.loss(IDS, TARGETS).item() == pytest.approx(plain + z_loss * np.mean(totals**2), rel=1e-5)


def test_a_scaled_embedding_is_multiplied_by_the_root_of_the_width():
    scaled, plain = tiny("llama", scaled_embedding=True), tiny("llama")
    scaled.load_state_dict(plain.state_dict())
    plain.model.embed_tokens.weight.assign(plain.model.embed_tokens.weight * 32**0.5)
    np.testing.assert_allclose(scaled(IDS).numpy(), plain(IDS).numpy(), atol=1e-3)


def test_the_transformer_reads_all_its_source_and_none_of_the_padding():
    with tb.device("reference"):
        model = tiny("transformer")
        padded = model(IDS[:, :5], source=IDS, source_lengths=[20, 7]).numpy()
        np.testing.assert_allclose(model(IDS[1, :5], source=IDS[1, :7]).numpy(), padded[1], atol=1e-4)
        assert np.abs(model(IDS[1, :5], source=IDS[1, :8]).numpy() - padded[1])[0].max() > 1e-2
        first, other = (model.encode(tb.tensor([1, 2, last])).numpy()[0] for last in (3, 4))
        assert np.abs(first - other).max() > 1e-2


def test_the_small_gpt_starts_as_nanogpt_does():
    weights = dict(models.GPT2(models.GPT2Config.preset("small", 65)).named_parameters())
    assert sum(x.size for x in weights.values()) == 65 * 128 + 64 * 128 + 4 * 12 * 128**2 + 9 * 128
    for name, x in weights.items():
        if x.ndim == 2:
            assert x.numpy().std() == pytest.approx(0.02 / 8**0.5 if "c_proj" in name else 0.02, rel=0.05), name


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gpt", {"heads": 3}, "multiple of its heads, got 32 and 3"),
        ("llama", {"kv_heads": 3}, "multiple of its kv_heads, got 2 and 3"),
        ("mistral", {"window": 0}, "window must be 1 or more"),
        ("mixtral", {"balance_loss": -1}, "balance_loss must be 0 or more"),
        ("jamba", {"attention_offset": 2}, "attention_offset must be below"),
    ],
)
def test_wrong_sizes_are_explained(name, changes, message):
    with pytest.raises(ValueError, match=message):
        tiny(name, **changes)


@pytest.mark.parametrize("name", ["llama", "transformer"])
def test_the_arguments_of_transformers_are_refused_by_name(name):
    with pytest.raises(TypeError, match=r"takes.* ids.* got attention_mask, labels"):
        tiny(name)(IDS, attention_mask=IDS > 0, labels=IDS)


def test_the_config_of_a_relative_is_refused():
    with pytest.raises(TypeError, match="Llama needs a LlamaConfig, got a MistralConfig"):
        models.Llama(models.MistralConfig.preset("tiny", 11))


def test_ids_past_the_context_are_refused():
    with pytest.raises(tb.ShapeError, match=r"context of 32, got \(33,\)"):
        tiny("llama")(np.zeros(33, int))
