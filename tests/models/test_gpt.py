import numpy as np
import pytest

import tabane as tb
from tabane.models import GPT, GPTConfig, generate

CONFIG = GPTConfig(vocabulary=11, layers=2, heads=2, width=8, context=6, bias=True)


@pytest.fixture
def model():
    model, rng = GPT(CONFIG), np.random.default_rng(0)
    model.load_state_dict({name: rng.normal(0, 0.7, x.shape) for name, x in model.state_dict().items()})
    return model


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def numpy_logits(model, ids):
    w = {name: x.numpy().astype(np.float64) for name, x in model.state_dict().items()}

    def linear(name, x):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["tokens.weight"][ids] + w["positions.weight"][: len(ids)]
    mask = np.triu(np.full((len(ids), len(ids)), -np.inf), 1)
    for block in ("blocks.0", "blocks.1"):
        q1, q2, k1, k2, v1, v2 = np.split(linear(f"{block}.attention.qkv", norm(f"{block}.attention_norm", x)), 6, -1)
        heads = [softmax(q @ k.T / 2 + mask) @ v for q, k, v in ((q1, k1, v1), (q2, k2, v2))]
        x = x + linear(f"{block}.attention.out", np.hstack(heads))
        h = linear(f"{block}.up", norm(f"{block}.mlp_norm", x))
        x = x + linear(f"{block}.down", h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))))
    return norm("norm", x) @ w["tokens.weight"].T


def test_logits_match_numpy_with_a_visible_a_hidden_or_no_batch_axis(model):
    ids = np.random.default_rng(1).integers(11, size=(3, 5))
    expected = np.stack([numpy_logits(model, row) for row in ids])
    for logits in (model(ids), model(tb.batched(ids)), tb.stack([model(row) for row in ids])):
        np.testing.assert_allclose(logits.numpy(), expected, atol=1e-4)


def test_the_small_size_starts_as_nanogpt_does():
    weights = GPT(GPTConfig.preset("small", 65)).state_dict()
    assert sum(x.size for x in weights.values()) == 65 * 128 + 64 * 128 + 4 * 12 * 128**2 + 9 * 128
    for name, x in weights.items():
        if x.ndim == 2:
            residual = name.endswith(("out.weight", "down.weight"))
            assert x.numpy().std() == pytest.approx(0.02 / 8**0.5 if residual else 0.02, rel=0.05), name


def test_wrong_sizes_are_explained(model):
    with pytest.raises(tb.ShapeError, match=r"from 1 to 6, got \(7,\)"):
        model(np.zeros(7, int))
    with pytest.raises(ValueError, match="multiple of its heads, got 8 and 3"):
        GPTConfig(11, layers=1, heads=3, width=8, context=6)


@pytest.mark.parametrize("prompt", [[3], [1, 2, 3, 4, 5, 6, 7, 8]])
@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1e-320}, {"temperature": 9, "top_k": 1}])
def test_greedy_generation_matches_an_unpadded_loop(model, prompt, options):
    tokens = list(prompt)
    for _ in range(10):
        tokens.append(numpy_logits(model, tokens[-6:])[-1].argmax())
    assert list(generate(model, prompt, 10, **options)) == tokens[len(prompt) :]


def test_draws_follow_the_tempered_probabilities_of_the_top_k(model):
    logits = numpy_logits(model, [3, 4])[-1]
    expected = softmax(np.where(logits >= np.sort(logits)[-4], logits / 3, -np.inf))
    draws = [next(generate(model, [3, 4], 1, temperature=3, top_k=4)) for _ in range(400)]
    assert set(draws) == set(np.flatnonzero(expected))
    np.testing.assert_allclose(np.bincount(draws, minlength=11) / 400, expected, atol=0.07)


def test_a_growing_text_compiles_nothing(model):
    tokens = generate(model, [3], 12)
    next(tokens)
    with tb.profile() as profile:
        list(tokens)
    assert profile.compilations == 0


@pytest.mark.parametrize(
    "wrong", [{"prompt": []}, {"count": -1}, {"temperature": -1}, {"temperature": np.nan}, {"top_k": 0}]
)
def test_wrong_settings_raise_at_the_call(model, wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        generate(model, **{"prompt": [1], "count": 1} | wrong)
