import json

import pytest
import tokenizers

import tabane as tb
from tabane.data import PADDING, ChatLines, DataLoader, padded

TEMPLATE = (
    "{% if tools %}{{ tools[0] }};{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


def turns(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(contents)]


@pytest.fixture
def make(tmp_path):
    """A dataset whose tokens are characters, but for the special ones and ":)"."""

    def make(*records, template=TEMPLATE, **settings):
        vocabulary = {x: i for i, x in enumerate([*map(chr, range(128)), ":)"])}
        pipeline = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [(":", ")")]))
        pipeline.decoder = tokenizers.decoders.Fuse()
        pipeline.add_special_tokens(["<s>", "</s>"])
        pipeline.save(str(tmp_path / "tokenizer.json"))
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "chat_template": template}))
        records = [x if isinstance(x, dict) else {"messages": x} for x in records]
        (tmp_path / "chat.jsonl").write_text("\n\n".join(map(json.dumps, records)))
        return ChatLines(tmp_path / "chat.jsonl", tb.models.load_tokenizer(tmp_path), **settings)

    return make


def learnt(dataset, index=0):
    inputs, targets = dataset[index]
    assert all(target in (PADDING, following) for target, following in zip(targets, inputs[1:]))
    return dataset.tokenizer.decode(targets[targets != PADDING])


def test_only_the_replies_and_their_end_tokens_are_targets(make):
    dataset = make([{"role": "system", "content": "Be brief"}, *turns("Hi", "Hello", "Hello", "Hi")])
    assert learnt(dataset) == "Hello</s>Hi</s>"
    assert dataset.tokenizer.decode(dataset[0][0]).startswith("<s>system:Be brief</s>\n<s>user:Hi</s>\n<s>assistant:")


def test_special_cases(make):
    unweighted = turns("a", "b", "c", "d")
    unweighted[1]["weight"] = 0
    dataset = make(turns("a", ") yes"), unweighted, turns("", "hi", "a", "b")[1:], turns("a", "", "c", "d", "e"))
    assert [learnt(dataset, i) for i in range(4)] == [":) yes</s>", "d</s>", "b</s>", "</s>d</s>"]
    with_tools = make({"messages": turns("a", "b"), "tools": ["f"]})
    assert (learnt(with_tools), with_tools.tokenizer.decode(with_tools[0][0][:2])) == ("b</s>", "f;")
    assert learnt(make(turns("a", "b", "c", "d"), template=TEMPLATE.replace("</s>", "."))) == "b.\nd.\n"


def test_batches_are_lists_or_padded(make):
    dataset = make(turns("a", "b"), turns("a", "bcd"), turns("a", "c"))
    assert [type(x) for x in dataset.read_batch([0, 2])] == [list, list]
    inputs, targets = next(iter(DataLoader(dataset, 2, collate_fn=padded)))
    assert inputs[0].tolist() == [*dataset[0][0], 0, 0] and targets[0].tolist() == [*dataset[0][1], PADDING, PADDING]
    assert targets[1].tolist() == dataset[1][1].tolist()


def test_max_length(make):
    assert learnt(make(turns("a", "bcdef"), max_length=21)) == "bc"
    with pytest.raises(tb.FormatError, match=r"chat\.jsonl, line 3: none of the 21 tokens.*max_length"):
        make(turns("a", "b"), turns("a" * 9, "b"), max_length=21)


def test_a_template_that_rewrites_earlier_turns_is_refused(make):
    with pytest.raises(tb.FormatError, match="line 1: the chat template rewrites"):
        make(turns("a", "b"), template="{{ messages | length }}" + TEMPLATE)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"conversations": []}, r"keys \['conversations'\]"),
        (turns("a"), "no reply"),
        ([*turns("a", "b"), {"role": "Assistant", "content": "c"}], 'message 3 needs a "role"'),
        (turns("a", None), "message 2 needs a string"),
        ([*turns("a"), {"role": "assistant", "content": "b", "weight": 0.5}], "0 or 1, got 0.5"),
    ],
)
def test_a_broken_conversation_is_named(make, record, message):
    with pytest.raises(tb.FormatError, match=rf"chat\.jsonl, line 3: .*{message}"):
        make(turns("a", "b"), record)
