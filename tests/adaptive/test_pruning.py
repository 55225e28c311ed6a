"""Coupled channels: a pruned model must equal the original with the missing weights set to zero."""

import copy
import subprocess
import sys

import numpy as np
import pytest

import tabane as tb
from tabane import models, nn
from tabane.adaptive import Channels, load_pruned, save_pruned
from tabane.nn import functional as F

rng = np.random.default_rng(0)
IMAGES = rng.normal(size=(2, 3, 8, 8)).astype(np.float32)
ROWS = rng.normal(size=(3, 6)).astype(np.float32)
TOKENS = rng.normal(size=(2, 5, 16)).astype(np.float32)
IDS = rng.integers(20, size=(2, 5))


@pytest.fixture(autouse=True)
def _on_reference():
    with tb.device("reference"):
        yield


class Net(nn.Module):
    def __init__(self, run, **members):
        self._run = run
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self._run(self, x)


def scrambled(model):
    """No two numbers in a weight are equal, so those that are left show where they were."""
    draws = np.random.default_rng(1)
    for p in model.parameters():
        scale = 4 / np.sqrt(p.size / p.shape[0]) if p.ndim > 1 else 2
        p.assign(draws.permutation(np.linspace(-0.5, 0.51, p.size)).reshape(p.shape) * scale)
    for name, buffer in model.named_buffers():
        if "running" in name:
            buffer.assign(draws.uniform(0.5, 1.5, buffer.shape))
    return model.eval()


def check_against_zeroing(model, small, x):
    zeroed = copy.deepcopy(model)
    for whole, part in zip(zeroed.parameters(), small.parameters(), strict=True):
        whole.assign(np.where(np.isin(whole.numpy(), part.numpy()), whole.numpy(), 0))
    expected = zeroed(x).numpy()
    np.testing.assert_allclose(small(x).numpy(), expected, rtol=1e-4, atol=1e-5 * np.abs(expected).max())
    assert not np.allclose(model(x).numpy(), expected, rtol=1e-3)


def halved(model, x):
    channels = Channels(scrambled(model), x)
    assert not channels.left_whole
    small = channels.prune({name: 0.5 for name, group in channels.groups.items() if group.exact})
    check_against_zeroing(model, small, x)
    return small


def conv(inputs, outputs, size=3, **options):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, **options)


def stated(layer):
    return layer.in_channels, layer.out_channels, layer.groups


def test_the_channels_with_the_least_l1_norm_go():
    model = nn.Sequential(nn.Linear(6, 4), nn.Sigmoid(), nn.Linear(4, 2))
    first = np.outer([-3, 0.1, 2, -0.2], np.ones(6)).astype(np.float32)
    model[0].weight.assign(first), model[2].weight.assign(np.ones((2, 4)))
    small = Channels(model, ROWS).prune(0.5)
    np.testing.assert_array_equal(small[0].weight, first[[0, 2]])
    assert (small[0].out_features, small[2].in_features, small[2].out_features) == (2, 2, 2)
    assert model[0].weight.shape == (4, 6) and model[0].out_features == 4


def test_residuals_and_concatenations():
    def run(m, x):
        a = F.relu(m.norm(m.a(x)))
        both = tb.concat([x, a + m.b(a), F.max_pool2d(m.c(x), 3, 1, 1)], axis=1)
        return m.up(F.dropout(m.after(both), 0.5, m.training))

    layers = {"a": conv(3, 8), "b": conv(8, 8), "c": conv(3, 6), "up": nn.ConvTranspose2d(17, 2, 2, 2)}
    small = halved(Net(run, **layers, norm=nn.BatchNorm2d(8), after=nn.BatchNorm2d(17)), IMAGES)
    assert [stated(x)[:2] for x in (small.a, small.b, small.c, small.up)] == [(3, 4), (4, 4), (3, 3), (10, 2)]
    assert (small.norm.num_features, small.after.num_features, small.after.running_var.shape) == (4, 10, (10,))


@pytest.mark.parametrize(("outputs", "groups"), [(8, 8), (16, 8), (12, 4), (6, 2)])
def test_grouped_convolutions_lose_whole_groups(outputs, groups):
    small = halved(nn.Sequential(conv(3, 8), conv(8, outputs, groups=groups), nn.ReLU(), conv(outputs, 2)), IMAGES)
    assert stated(small[1]) == (4, outputs // 2, groups // 2)


@pytest.mark.parametrize("affine", [True, False])
def test_group_norms_lose_whole_groups(affine):
    small = halved(nn.Sequential(conv(3, 12), nn.GroupNorm(4, 12, affine=affine), conv(12, 2)), IMAGES)
    assert (small[0].out_channels, small[1].num_groups) == (6, 2)


@pytest.mark.parametrize("axis", [1, -1])
def test_flattening_into_a_linear_layer(axis):
    def run(m, x):
        return m.fc(tb.moveaxis(F.avg_pool2d(m.conv(x), 2), 1, axis).reshape(-1, m.features))

    small = halved(Net(run, conv=conv(3, 4), fc=nn.Linear(64, 2), features=64, epochs=64), IMAGES)
    assert (small.fc.in_features, small.features, small.epochs) == (32, 32, 64)


@pytest.mark.parametrize("join", [lambda a, b: F.silu(a) * b, lambda a, b: tb.concat([b, tb.tanh(a)], -1)])
def test_the_parts_of_a_split_stay_equal(join):
    width = join(tb.ones((1, 4)), tb.ones((1, 4))).shape[1]
    model = Net(lambda m, x: m.out(join(*tb.split(m.fc(x), 2, -1))), fc=nn.Linear(6, 8), out=nn.Linear(width, 2))
    assert halved(model, ROWS).fc.out_features == 4


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_a_norm_across_channels_takes_its_statistics_from_those_left(norm):
    model = scrambled(nn.Sequential(nn.Linear(6, 8), norm(8, 1e-5), nn.Linear(8, 2)))
    channels = Channels(model, ROWS)
    small, kept = channels.remove({"0.weight:0": [1, 2, 6]}), [0, 3, 4, 5, 7]
    w = {name: x.numpy() for name, x in model.state_dict().items()}
    h = ROWS @ w["0.weight"][kept].T + w["0.bias"][kept]
    h = h - h.mean(1, keepdims=True) if norm is nn.LayerNorm else h
    h = h / np.sqrt((h * h).mean(1, keepdims=True) + 1e-5) * w["1.weight"][kept] + w.get("1.bias", np.zeros(8))[kept]
    np.testing.assert_allclose(small(ROWS), h @ w["2.weight"][:, kept].T + w["2.bias"], atol=1e-5)
    assert small[1].normalized_shape == (5,) and not channels.groups["0.weight:0"].exact


def test_heads_in_a_fused_projection_with_explicit_scores():
    def run(m, x):
        q, k, v = m.qkv(x).reshape(*x.shape[:2], 3, m.count, m.each).transpose(2, 0, 3, 1, 4)
        mixed = tb.softmax(q @ k.mT / m.each**0.5) @ v
        return x + m.out(mixed.swapaxes(1, 2).reshape(*x.shape[:2], m.width))

    small = halved(Net(run, qkv=nn.Linear(16, 48), out=nn.Linear(16, 16), each=4, count=4, width=16), TOKENS)
    assert (small.count, small.each, small.width, small.qkv.out_features) == (2, 4, 8, 24)


@pytest.mark.parametrize("weights", [False, True])
def test_multihead_attention(weights):
    attention = nn.MultiheadAttention(16, 4, dropout=0.1, batch_first=True)
    small = halved(Net(lambda m, x: m.mha(x, x, x, need_weights=weights)[0], mha=attention), TOKENS).mha
    assert (small.embed_dim, small.num_heads, small.head_dim, small.in_proj_weight.shape) == (16, 2, 4, (24, 16))


def test_experts_lose_the_same_hidden_units():
    small = halved(Net(lambda m, x: m.moe(x)[0], moe=nn.MixtureOfExperts(16, 12, 4, 2)), TOKENS).moe
    assert (small.hidden, small.w2.shape) == (6, (4, 16, 6))


def test_a_layer_that_only_training_uses_shrinks_too():
    def run(m, x):
        h = m.fc(x)
        return m.out(h) + m.extra(h) if m.training else m.out(h)

    small = halved(Net(run, fc=nn.Linear(6, 8), out=nn.Linear(8, 2), extra=nn.Linear(8, 2)), ROWS)
    assert small.extra.in_features == 4 and not small.training


@pytest.mark.parametrize(
    "between",
    [
        lambda h: tb.cumsum(h, axis=1),
        lambda h: tb.sort(h, axis=1),
        lambda h: h[:, ::-1],
        lambda h: tb.roll(h, 3, axis=1),
        lambda h: h * np.arange(8, dtype=np.float32),
        lambda h: h * tb.arange(8),
        lambda h: h[:, [1, 0, 3, 2, 5, 4, 7, 6]],
        tb.softmax,
        lambda h: h @ h.T @ h,
    ],
)
def test_what_is_not_understood_is_left_whole(between):
    model = Net(lambda m, x: m.b(between(m.a(x))), a=nn.Linear(6, 8), b=nn.Linear(8, 2))
    assert not Channels(model, ROWS).groups


@pytest.mark.parametrize("between", [lambda h: h.reshape(3, 8, 1)[..., 0], lambda h: h / h.shape[1] ** 0.5])
def test_a_size_that_the_code_fixes_is_left_whole_with_the_reason(between):
    def run(m, x):
        return m.c(m.b(between(m.a(x))))

    model = scrambled(Net(run, a=nn.Linear(6, 8), b=nn.Linear(8, 8), c=nn.Linear(8, 2)))
    channels = Channels(model, ROWS)
    assert (list(channels.left_whole), list(channels.groups)) == (["a.weight:0"], ["b.weight:0"])
    check_against_zeroing(model, channels.prune(0.5), ROWS)
    with pytest.raises(ValueError, match="code fixes this size"):
        channels.prune({"a.weight:0": 0.5})


def test_finding_channels_leaves_no_trace():
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    model[0].weight.requires_grad_(False), model[2].eval()
    tb.seed(3)
    small, after = Channels(model, ROWS).prune(0.5), tb.random.normal((2,)).tolist()
    tb.seed(3)
    assert after == tb.random.normal((2,)).tolist()
    for each in (model, small):
        assert [x.training for x in each] == [True, True, False, True] and each[1].num_batches_tracked.item() == 0
    assert [p.requires_grad for p in small[0].parameters()] == [False, True]


LANGUAGE = {"layers": 2, "width": 16, "heads": 4, "context": 8, "hidden": 12}
ZOO = {
    "resnet": lambda: models.ResNet(models.ResNetConfig(classes=3, depths=(1, 1), width=4, stochastic_depth=0.1)),
    "efficientnet": lambda: models.EfficientNet(models.EfficientNetConfig(3, width_scale=0.1, depth_scale=0.3)),
    "vit": lambda: models.ViT(models.ViTConfig(3, image_size=8, patch_size=4, layers=2, heads=4, width=16, hidden=12)),
    "llama": lambda: models.Llama(models.LlamaConfig(20, kv_heads=2, padding_id=0, **LANGUAGE)),
    "one key head": lambda: models.Llama(models.LlamaConfig(20, kv_heads=1, **LANGUAGE)),
    "gpt2": lambda: models.GPT2(models.GPT2Config(20, bias=True, **LANGUAGE)),
}


@pytest.mark.parametrize("name", ZOO)
def test_the_zoo_prunes_trains_saves_and_loads(name, tmp_path):
    model = scrambled(ZOO[name]())
    x = IDS if isinstance(model, models.LanguageModel) else IMAGES
    channels = Channels(model, x)
    exact = [name for name, group in channels.groups.items() if group.exact]
    assert not channels.left_whole
    assert (len(exact), len(channels.groups)) == {"resnet": (4, 4), "efficientnet": (23, 23)}.get(name, (4, 5))
    check_against_zeroing(model, channels.prune(dict.fromkeys(exact, 0.5)), x)

    small = channels.prune(0.5)
    assert sum(p.size for p in small.parameters()) < 0.45 * sum(p.size for p in model.parameters())
    save_pruned(tmp_path / "small", small)
    loaded = load_pruned(tmp_path / "small", ZOO[name]().eval())
    np.testing.assert_array_equal(loaded(x), small(x))
    assert repr(loaded) == repr(small)
    loaded.train()(x).sum().backward()
    assert all(p.grad.shape == p.shape for p in loaded.parameters())
    with pytest.raises(ValueError, match="save_pruned"):
        small.save_pretrained(tmp_path / "hub")


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_pruned_language_model_generates_with_its_smaller_cache(name):
    model = scrambled(ZOO[name]())
    models.generate(model, [1, 2], 2, temperature=0)  # what that compiles must not reach the copy
    small, ids = Channels(model, IDS).prune(0.5), [1, 2]
    for _ in range(4):
        ids.append(int(small(ids)[-1].argmax()))
    assert models.generate(small, [1, 2], 4, temperature=0) == ids[2:]
    assert (small.lm_head.weight is next(small.parameters())) == (name == "gpt2")


def test_a_fresh_process_loads_it(tmp_path):
    source = "nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 3, groups=8), nn.Flatten(), nn.Linear(288, 2))"
    small = Channels(eval(source), IMAGES).prune(0.25)
    save_pruned(tmp_path / "small", small), tb.save(tmp_path / "x", IMAGES)
    script = f"""
import tabane as tb; from tabane import nn
with tb.device("reference"):
    tb.save("y", tb.adaptive.load_pruned("small", {source})(tb.load("x")))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(tb.load(tmp_path / "y"), small(IMAGES), atol=1e-6)


def test_bad_files_and_arguments_are_refused(tmp_path):
    def build(width):
        return nn.Sequential(nn.Linear(6, width), nn.Linear(width, 2))

    channels, path = Channels(build(8), ROWS), tmp_path / "file"
    save_pruned(path, channels.prune(0.5))
    with pytest.raises(ValueError, match=r"not cut from this Sequential: '0\.weight'"):
        load_pruned(path, build(3))
    for state, message in [(tb.load(path) | {"version": 2}, "version 2"), (build(8).state_dict(), "not written by")]:
        tb.save(path, state)
        with pytest.raises(tb.FormatError, match=message):
            load_pruned(path, build(8))
    for rates, message in [(1.0, "below 1"), ({"1.weight:0": 0.5}, "the groups are '0.weight:0'")]:
        with pytest.raises(ValueError, match=message):
            channels.prune(rates)
    for numbers in (range(8), [8], [-1]):
        with pytest.raises(ValueError, match="must keep one"):
            channels.remove({"0.weight:0": numbers})
    with pytest.raises(tb.TraceError, match="Pruning traces"):
        Channels(Net(lambda m, x: x * x.sum().item()), ROWS)
