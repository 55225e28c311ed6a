import json

import pytest
import tokenizers

import tabane as tb
from tabane import models

WORDS = ["<s>", "</s>", "?", "user", "assistant", "hello", "there", "stop"]
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'system' %}{{ raise_exception('no system messages') }}{% endif %}
    {% generation %}{{ message.role }} {{ message.content }}{{ eos_token }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}assistant{% endif %}
"""
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture
def folder(tmp_path):
    pipeline = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "?"))
    pipeline.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    pipeline.add_special_tokens(["<s>", "</s>"])
    pipeline.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    pipeline.enable_truncation(2)
    pipeline.enable_padding(length=9)
    pipeline.save(str(tmp_path / "tokenizer.json"))
    settings = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": TEMPLATE}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "config.json").write_text('{"eos_token_id": [7]}')
    return tmp_path


def with_template(folder, template):
    (folder / "chat_template.jinja").write_text(template)
    return models.load_tokenizer(folder)


def test_text_is_neither_padded_nor_cut(folder):
    tokenizer = models.load_tokenizer(folder)
    assert tokenizer.encode("hello there hello") == [0, 5, 6, 5]
    assert tokenizer.decode([0, 5, 6]) == "<s> hello there"
    assert tokenizer.decode(tb.tensor([0, 5, 6]), skip_special_tokens=True) == "hello there"
    assert (len(tokenizer), tokenizer.end_ids) == (8, (7, 1))


def test_a_chat_has_only_the_templates_special_tokens(folder):
    tokenizer = models.load_tokenizer(folder)
    assert tokenizer.chat(HELLO) == [0, 3, 5, 1, 4]
    assert tokenizer.chat(HELLO, add_generation_prompt=False) == [0, 3, 5, 1]
    with pytest.raises(ValueError, match="no system messages"):
        tokenizer.chat([{"role": "system", "content": "hello"}])
    with pytest.raises(ValueError, match="chat needs messages"):
        tokenizer.chat("hello")


def test_the_template_file_comes_before_the_settings(folder):
    assert with_template(folder, "{{ word }} {% if tools is none %}stop{% endif %}").chat(HELLO, word="there") == [6, 7]


def test_the_default_is_chosen_among_named_templates(folder):
    named = [{"name": "tool_use", "template": "stop"}, {"name": "default", "template": "there"}]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert models.load_tokenizer(folder).chat(HELLO) == [6]


def test_tojson_does_not_escape(folder):
    assert with_template(folder, """{{ 'hello' if '<é'|tojson == '"<é"' else 'stop' }}""").chat(HELLO) == [5]


@pytest.mark.parametrize("template", ["{{ messages.__class__.__mro__ }}", "{{ messages.pop() }}", "{% for %}"])
def test_a_template_that_is_unsafe_or_malformed_is_refused(folder, template):
    with pytest.raises(ValueError, match="chat template of"):
        with_template(folder, template).chat(HELLO)


def test_a_saved_tokenizer_is_the_same_and_replaces_an_earlier_one(folder):
    copy = folder / "copy"
    models.load_tokenizer(folder).save(copy)
    saved = models.load_tokenizer(copy)
    assert (saved.chat(HELLO), saved.end_ids) == ([0, 3, 5, 1, 4], (7, 1))
    (folder / "tokenizer_config.json").unlink()
    models.load_tokenizer(folder).save(copy)
    with pytest.raises(ValueError, match="no chat template"):
        models.load_tokenizer(copy).chat(HELLO)


def test_a_missing_or_damaged_tokenizer_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no tokenizer\.json"):
        models.load_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(tb.FormatError, match=r"tokenizer\.json"):
        models.load_tokenizer(tmp_path)
