import io
import json
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from support.interrupts import handled
from support.prose import GOOD, book, hanzi, words
from tokenizers import decoders, normalizers, processors

import tabane as tb
from tabane.data.corpus import open_prepared, output, prepare
from tabane.data.corpus.cleaning import Section
from tabane.data.corpus.spool import Spool

TEXTS = [*GOOD.values(), "a text may spell out <|endoftext|> or </s>", book(0, 200), hanzi(0, 20_000)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    Path("a.txt").write_text(GOOD["Latin"])


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in Path(folder).iterdir()}


def documents_in(prepared):
    tokens = np.concatenate([prepared.shards.rows(n) for n in range(len(prepared.shards.manifest.shards))])
    assert tokens[-1] == prepared.end_id and len(tokens) == prepared.report.tokens
    return [x[:-1].tolist() for x in np.split(tokens, np.flatnonzero(tokens == prepared.end_id)[:-1] + 1)]


def llama_like(extra=0):
    """It starts a text with a token and a space, and has limits that must not apply."""
    names = ["<s>", "</s>", "▁", *(f"<0x{i:02X}>" for i in range(256))]
    vocabulary = {name: i for i, name in enumerate([*(f"<{i}>" for i in range(extra)), *names])}
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    pipeline.add_special_tokens(names[:2])
    pipeline.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    pipeline.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    pipeline.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", extra)])
    pipeline.enable_truncation(16)
    pipeline.save("llama.json")
    pipeline.no_truncation()
    pipeline.encode_special_tokens = True
    return pipeline


@pytest.mark.parametrize("compress", [False, True])
def test_the_shards_decode_to_the_documents(compress):
    report = prepare("a.jsonl", "new/out", vocab_size=500, shard_size=20_000, compress=compress)
    prepared = open_prepared("new/out", cache="cache" if compress else None)
    assert prepared.report == report and prepared.vocab_size == 500 and prepared.shards.dtype == np.uint16
    assert len(prepared.shards.manifest.shards) > 1 and len(prepared.shards) == report.kept.sections > len(TEXTS)
    expected = [unicodedata.normalize("NFC", text) for text in TEXTS]
    assert [prepared.tokenizer.decode(ids) for ids in documents_in(prepared)] == expected
    loaded = tb.models.load_tokenizer(prepared.folder)
    assert loaded.end_ids == (prepared.end_id,) and loaded.encode(TEXTS[0]) == documents_in(prepared)[0]


@pytest.mark.parametrize(("extra", "dtype"), [(0, np.uint16), (1 << 16, np.uint32)])
def test_a_given_tokenizer_encodes_each_document_as_it_would_whole(extra, dtype):
    pipeline = llama_like(extra)
    prepare("a.jsonl", "out", tokenizer="llama.json")
    prepared = open_prepared("out")
    assert prepared.shards.dtype == dtype and prepared.end_id == extra + 1
    assert documents_in(prepared) == [pipeline.encode(unicodedata.normalize("NFC", text)).ids for text in TEXTS]


def test_the_same_text_gives_the_same_tokens_however_it_was_saved():
    text = f"{GOOD['Japanese']}\n\n{book(0, 200).replace('e', 'é')}\n"
    Path("a.txt").write_bytes(text.encode())
    Path("本 é.txt").write_bytes(
        unicodedata.normalize("NFD", "\n" + text[:-1]).replace("\n", " \r\n").encode("utf-8-sig")
    )
    prepare("a.txt", "clean", vocab_size=400)
    prepare("本 é.txt", "messy", vocab_size=400)
    assert contents("clean") | {"report.json": None} == contents("messy") | {"report.json": None}


def test_the_sample_is_bounded_and_comes_from_everywhere():
    spool = Spool((Section(f"{i:04}" + "x" * 96, True, True) for i in range(5000)), io.BytesIO())
    chosen = np.array([int(text[:4]) for text in spool.sample(50_000)])
    assert len(chosen) == 500 and 200 < (chosen % 2).sum() < 300 and 200 < (chosen < 2500).sum() < 300
    assert len(list(spool.sample(500_000))) == 5000


def test_only_an_earlier_output_is_replaced_and_only_when_asked():
    Path("out").mkdir()
    prepare("a.jsonl", "out", vocab_size=300)
    earlier = contents("out")
    with pytest.raises(FileExistsError, match="--overwrite"):
        prepare("a.txt", "out")
    with pytest.raises(FileExistsError, match="holds the input"):
        prepare("out/report.json", "out", unit="file", overwrite=True)
    with pytest.raises(FileExistsError, match="is a file"):
        prepare("a.txt", "a.txt", overwrite=True)
    with pytest.raises(FileExistsError, match=r"notes\.md"):
        prepare("a.txt", "out", overwrite=True, progress=lambda _: Path("out/notes.md").touch())
    Path("out/notes.md").unlink()
    assert contents("out") == earlier
    Path("link").symlink_to("out")
    prepare("a.txt", "link", overwrite=True)
    prepare("a.txt", "fresh")
    assert Path("link").is_symlink() and contents("out") == contents("fresh") != earlier


def test_an_interrupt_anywhere_leaves_the_earlier_output_or_the_new_one():
    def interrupt():
        raise KeyboardInterrupt

    Path("b.txt").write_text(words(0, 30))
    prepare("b.txt", "new")
    outcomes, point = set(), 0
    while "finished" not in outcomes:
        prepare("a.txt", "out", overwrite=True)
        earlier = contents("out")
        try:
            handled(lambda: prepare("b.txt", "out", overwrite=True), interrupt, point, output.__file__)
            outcomes.add("finished")
        except KeyboardInterrupt:
            outcomes.add(
                "earlier" if contents("out") == earlier else "new" if contents("out") == contents("new") else "?"
            )
        point += 1
    assert outcomes == {"earlier", "new", "finished"}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"texts": []}, ValueError, "at least one file"),
        ({"texts": ["a.txt", "missing.txt"]}, FileNotFoundError, "missing.txt"),
        ({"texts": "."}, IsADirectoryError, "name the files in it"),
        ({"texts": "blank.txt"}, ValueError, "no text in blank.txt"),
        ({"texts": "numbers.txt"}, ValueError, "left nothing.*--keep few-letters"),
        ({"unit": "record"}, tb.FormatError, "a.txt, line 1 is not a JSON object"),
        ({"unit": "page"}, ValueError, "unit must be one of"),
        ({"vocab_size": 256}, ValueError, "257 or more"),
        ({"tokenizer": "a.txt"}, tb.FormatError, "a.txt is not a tokenizer.json"),
        ({"tokenizer": "llama.json", "vocab_size": 300}, ValueError, "leave it out"),
        ({"tokenizer": "llama.json", "end_token": "<end>"}, ValueError, "no token '<end>'"),
        ({"end_token": "</s>"}, ValueError, "only for a given tokenizer"),
    ],
)
def test_a_refusal_leaves_nothing(options, error, message):
    llama_like()
    Path("blank.txt").write_text("\n \n")
    Path("numbers.txt").write_text("1 2 3 4 5 6 7 8")
    before = contents(".")
    with pytest.raises(error, match=message):
        prepare(**{"texts": "a.txt", "out": "out"} | options)
    assert contents(".") == before


def test_another_folder_is_not_opened():
    with pytest.raises(tb.FormatError, match="not a prepared corpus"):
        open_prepared(".")


def test_a_field_needs_records():
    with pytest.raises(ValueError, match="--unit record"):
        prepare("a.txt", "out", field="body")
