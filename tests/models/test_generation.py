import gc
import weakref

import numpy as np
import pytest
from support.language import byte_tokenizer, tiny

import tabane as tb
from tabane import models
from tabane.data import Vocabulary
from tabane.models import decoding, generate, stream
from tabane.models.decoding import Decoder
from tabane.models.sampling import Sampler
from tabane.models.text_stream import TextStream
from tabane.runtime.buffers import pool

TEXT = np.random.default_rng(0).integers(11, size=80).tolist()
LETTERS = Vocabulary("abcdefghijk")


@pytest.fixture(scope="module")
def llama():
    return tiny("llama")


@pytest.fixture
def tokenizer(tmp_path):
    return byte_tokenizer(tmp_path)


def uncached(name, **changes):
    """The last logits of a twin on the reference device."""
    with tb.device("reference"):
        model = tiny(name, **changes)
    return tb.device("reference")(lambda ids, **inputs: model(ids, **inputs).numpy()[-1])


@pytest.mark.parametrize("name", models.LANGUAGE_MODELS)
def test_cached_logits_are_those_of_each_whole_text(name):
    """The rows differ in length, one finishes early, and the others outgrow the context of 32."""
    model, expected, texts = tiny(name), uncached(name), [TEXT[:1], TEXT[3:24], TEXT[30:32]]
    with Decoder(model, texts, 36, None) as decoder:
        for step, token in enumerate(TEXT[40:76]):
            rows = range(3 if step < 3 else 2)
            for row in rows:
                np.testing.assert_allclose(decoder.logits[row], expected(texts[row]), atol=2e-3)
                texts[row] = [*texts[row], token]
                if len(texts[row]) > (model.config.context or 100):
                    texts[row] = texts[row][-17:]
            decoder.advance(dict.fromkeys(rows, token))


def test_a_long_prompt_is_read_in_pieces(monkeypatch):
    monkeypatch.setattr(decoding, "_LARGEST_PIECE", 16)
    with tb.device("reference"), Decoder(tiny("gpt", context=37), [TEXT[:35]], 2, None) as decoder:
        np.testing.assert_allclose(decoder.logits[0], uncached("gpt", context=37)(TEXT[:35]), atol=1e-3)


def test_the_encoder_decoder_decodes_from_its_sources():
    expected, sources, texts = uncached("transformer"), [TEXT[:3], TEXT[5:25]], [[0], [0]]
    with tb.device("reference"):
        with Decoder(tiny("transformer"), texts, 20, sources) as decoder:
            for _ in range(20):
                for row, text in enumerate(texts):
                    np.testing.assert_allclose(decoder.logits[row], expected(text, source=sources[row]), atol=1e-3)
                    text.append(int(decoder.logits[row].argmax()))
                decoder.advance({row: text[-1] for row, text in enumerate(texts)})
        assert generate(tiny("transformer"), [0], 20, source=sources[1], temperature=0) == texts[1][1:]


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1e-320}, {"top_k": 1}, {"top_p": 1e-9}])
def test_greedy_generation_matches_a_plain_loop(llama, options):
    tokens, expected = [3], uncached("llama")
    for _ in range(10):
        tokens.append(expected(tokens).argmax())
    assert generate(llama, [3], 10, **options) == tokens[1:]


@pytest.mark.parametrize("name", ["llama", "jamba"])
def test_several_prompts_give_what_each_gives_alone(name):
    with tb.device("reference"):
        model, prompts = tiny(name), [TEXT[:1], TEXT[3:24], TEXT[30:32]]
        options = {"temperature": 0, "forget": True}
        alone = [generate(model, prompt, 40, **options) for prompt in prompts]  # one cache serves all three
        assert generate(model, prompts, 40, **options) == alone
        end = alone[0][3]
        ended = [tokens[: [*tokens, end].index(end)] for tokens in alone]
        assert generate(model, prompts, 40, **options, end_ids=end) == ended
    assert [len(tokens) for tokens in alone] == [40] * 3


def test_the_longest_count_that_is_allowed_forgets_nothing(llama):
    tokens, expected = TEXT[:30], uncached("llama")
    for _ in range(3):
        tokens = [*tokens, expected(tokens).argmax()]
    assert generate(llama, TEXT[:30], 3, temperature=0) == tokens[30:]


def test_a_hidden_batch_is_several_prompts(llama):
    prompts = [[1, 2, 3], [4, 5, 6]]
    assert generate(llama, tb.batched(prompts), 3, temperature=0) == generate(llama, prompts, 3, temperature=0)


def test_streams_of_one_model_do_not_disturb_each_other(llama):
    alone = [generate(llama, prompt, 8, temperature=0) for prompt in ([1], [2, 3])]
    assert list(zip(*(stream(llama, prompt, 8, temperature=0) for prompt in ([1], [2, 3])))) == list(zip(*alone))


def test_a_token_is_one_call_and_another_prompt_is_not_traced(llama, monkeypatch):
    generate(llama, [3], 5)
    monkeypatch.delattr(models.Llama, "features")
    with tb.profile() as profile:
        generate(llama, [4, 5, 6], 12, temperature=0)
    assert (profile.calls, profile.compilations, profile.forced_copies) == (12, 0, {})


@pytest.mark.parametrize("name", ["gpt", "llama", "mixtral", "jamba"])
def test_a_token_does_not_copy_the_keys_and_values(name):
    with Decoder(tiny(name, context=4096), [TEXT[:5]], 4000, None) as decoder:
        decoder.advance({0: 1})
        before = pool.allocated
        decoder.advance({0: 2})
        assert pool.allocated - before < 4096 * 16 * 4 // 8  # far less than one layer's keys


def test_new_weights_are_seen_and_a_dropped_model_is_freed():
    model = tiny("llama")
    assert generate(model, [3], 4, temperature=0) != [0] * 4
    weight = model.lm_head.weight
    weight.assign(np.full(weight.shape, np.nan))
    with pytest.raises(FloatingPointError, match="not finite"):
        generate(model, [3], 4)
    weight.assign(np.zeros(weight.shape))
    assert generate(model, [3], 4, temperature=0) == [0] * 4
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_dropout_is_off_and_the_mode_is_kept():
    with tb.device("reference"):
        model = tiny("gpt", residual_dropout=0.9, attention_dropout=0.9)
        assert generate(model, [3], 9, temperature=0) == generate(tiny("gpt"), [3], 9, temperature=0)
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("name", models.LANGUAGE_MODELS)
def test_bfloat16_weights_decode(name):
    with tb.device("reference"):
        model = tiny(name).astype(tb.bfloat16)
        with Decoder(model, [TEXT[:2]], 2, None) as decoder:
            decoder.advance({0: TEXT[2]})
        whole = model(TEXT[:3])
    assert whole.dtype == tb.bfloat16
    np.testing.assert_allclose(decoder.logits[0], whole.numpy()[-1].astype(np.float32), atol=0.3)


def test_a_seed_repeats_a_sample(llama):
    samples = []
    for seed in (1, 1, 2):
        tb.seed(seed)
        samples.append(generate(llama, [3], 20, temperature=3))
    assert samples[0] == samples[1] != samples[2]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1, None, 1, [1, 4, 2, 3]),
        (0.5, None, 1, [1, 16, 4, 9]),
        (1, 3, 1, [0, 4, 2, 3]),
        (1, 99, 0.75, [0, 4, 2, 3]),
        (1, 3, 0.75, [0, 4, 0, 3]),
    ],
)
def test_draws_follow_the_probabilities(temperature, top_k, top_p, weights):
    sampler, rng = Sampler(temperature, top_k, top_p), np.random.default_rng(0)
    shares = np.bincount([sampler.choose(np.log([1.0, 4, 2, 3]), rng) for _ in range(3000)], minlength=4) / 3000
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.03)
    assert (shares > 0).tolist() == [weight > 0 for weight in weights]


@pytest.mark.parametrize(
    ("text", "stops", "pieces"),
    [
        ("é束🙂", [], ["é", "束", "🙂"]),
        ("a the b", ["he "], ["a", " ", "t"]),
        ("abac", ["ac", "abd"], ["ab"]),
        ("aab束x", ["ab束"], ["a"]),
        ("xab", ["abc"], ["x", "ab"]),
        ("ath", ["ath", "t"], ["a"]),
    ],
)
def test_text_comes_in_whole_characters_up_to_a_stop_string(tokenizer, text, stops, pieces):
    texts = TextStream(tokenizer.decode, tokenizer.encode("束束"), stops)
    found = [texts.add(token) for token in tokenizer.encode(text) if not texts.stopped]
    assert [piece for piece in (*found, texts.finish()) if piece] == pieces


def test_a_leading_space_survives_a_tokenizer_that_strips_it():
    words = [" one", " two", ""]
    texts = TextStream(lambda ids: "".join(words[i] for i in ids).removeprefix(" "), [0], [])
    assert [texts.add(token) for token in (1, 2, 0)] == [" two", "", " one"]


def test_text_in_gives_text_out(llama):
    options = {"tokenizer": LETTERS, "temperature": 0}
    text = generate(llama, "cd", 12, **options)
    assert text == LETTERS.decode(generate(llama, np.array([2, 3]), 12, temperature=0))
    assert list(stream(llama, ["cd"], 12, **options)) == [(0, letter) for letter in text]
    assert generate(llama, "cd", 12, stop=text[5:8], **options) == text[: text.index(text[5:8])]
    assert generate(llama, ["cd", "a"], 0, **options) == ["", ""]


def test_messages_pass_the_chat_template_and_the_reply_ends_at_its_token(tokenizer, monkeypatch):
    reply = iter(tokenizer.encode("Hé<end>more"))
    prompts, start = [], Decoder.__init__
    monkeypatch.setattr(Sampler, "choose", lambda *_: next(reply))
    monkeypatch.setattr(Decoder, "__init__", lambda *given: prompts.extend(given[2]) or start(*given))
    with tb.device("reference"):
        assert generate(tiny("llama", 258), [{"role": "user", "content": "Hi"}], 9, tokenizer=tokenizer) == "Hé"
    assert prompts == [tokenizer.encode("user: Hi\nassistant:")]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"prompt": []}, "prompt is empty"),
        ({"prompt": [[1], [1] * 33]}, "prompt 1 has 33 tokens, past the model's context of 32"),
        ({"prompt": [[1], [1] * 30], "count": 4}, "30 tokens and 4 more .* context of 32; ask for at most 3"),
        ({"prompt": [11]}, "id 11"),
        ({"prompt": [1.5]}, "integer ids"),
        ({"prompt": "a"}, "tokenizer="),
        ({"prompt": [{"role": "user"}], "tokenizer": LETTERS}, "chat template"),
        ({"count": -1}, "count"),
        ({"temperature": np.nan}, "temperature"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 0}, "top_p"),
        ({"stop": "a"}, "tokenizer="),
        ({"stop": [""], "tokenizer": LETTERS}, "not empty"),
        ({"end_ids": [11]}, "end_ids .* vocabulary of 11"),
        ({"end_ids": "a"}, "use stop"),
        ({"source": [1]}, "encoder"),
    ],
)
def test_wrong_settings_raise_at_the_call(llama, wrong, message):
    with pytest.raises((ValueError, TypeError), match=message):
        stream(llama, **{"prompt": [1], "count": 1} | wrong)
