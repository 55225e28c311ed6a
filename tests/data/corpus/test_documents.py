import gzip
import json
import tracemalloc

import pytest
from hypothesis import given, settings, strategies as st
from support.prose import hanzi

import tabane as tb
from tabane.data.corpus import Rules
from tabane.data.corpus.cleaning import Cleaner
from tabane.data.corpus.documents import documents
from tabane.data.corpus.records import text_of

LONG = 'aé漢😀"\\\n' * 20_000


def read(path, unit="auto", field="text"):
    return [(source.removeprefix(str(path)), "".join(pieces)) for source, pieces in documents(path, unit, field)]


def test_units(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbfa\r\nb\r \n\nc")
    assert read(path) == [("", "a\nb\n \n\nc")]
    assert read(path, "paragraph") == [(", line 1", "a\nb\n"), (", line 5", "c")]
    assert read(path, "line") == [(", line 1", "a\n"), (", line 2", "b\n"), (", line 5", "c")]


@pytest.mark.parametrize("padding", range(4))
def test_a_long_line_is_not_cut_inside_a_character(tmp_path, padding):
    line = "x" * padding + "😀" * 32_768
    (path := tmp_path / "a.txt").write_bytes(f"{line}\nb\n{line}".encode())
    assert read(path, "line") == [(", line 1", line + "\n"), (", line 2", "b\n"), (", line 3", line)]


@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_records_of_any_length(tmp_path, ensure_ascii):
    records = [{"body": "a"}, {"html": LONG, "meta": {"body": "no"}, "title": "body", "body": LONG}, {"body": ""}]
    lines = "\r\n\r\n".join(json.dumps(x, ensure_ascii=ensure_ascii) for x in records)
    (path := tmp_path / "a.JSONL.gz").write_bytes(gzip.compress(lines.encode("utf-8-sig")))
    assert read(path, field="body") == [(", line 1", "a"), (", line 3", LONG), (", line 5", "")]


STRINGS = st.just("text") | st.text('a"\\{}[]:,\nu😀é', max_size=12)
VALUES = st.recursive(STRINGS | st.none(), lambda x: st.lists(x, max_size=3) | st.dictionaries(STRINGS, x, max_size=3))


@settings(deadline=None, derandomize=True)
@given(st.dictionaries(STRINGS, VALUES, max_size=4), STRINGS, st.booleans(), st.integers(1, 9))
def test_streaming_agrees_with_the_json_module(others, text, ensure_ascii, size):
    line = json.dumps(others | {"text": text}, ensure_ascii=ensure_ascii)
    pieces = (line[start : start + size] for start in range(0, len(line), size))
    assert "".join(text_of(pieces, "text", "a.jsonl", 1)) == text


@pytest.mark.parametrize("filler", ["", "x" * 200_000], ids=["short", "long"])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "@', "line 2 is not a JSON object"),
        (b'{"text": "@"', "line 2 is not a JSON object"),
        (b'{"text": "@\\q"}', "line 2 is not a JSON object"),
        (b'{"text": "\\ud83d@"}', "line 2 is not a JSON object"),
        (b'{"text": "@\\udc00"}', "line 2 is not a JSON object"),
        (b'[{"text": "@"}]', "line 2 is not a JSON object"),
        (b'{"body": "@"}', r"line 2 has no field 'text', only \['body'\]"),
        (b'{"text": null, "x": "@"}', "line 2 has None for 'text'"),
        (b'{"text": "@\xe9"}', r"not UTF-8 text \(byte 0xe9 on line 2\)"),
    ],
)
def test_a_broken_record_is_named(tmp_path, line, message, filler):
    (path := tmp_path / "a.jsonl").write_bytes(b'{"text": "fine"}\n' + line.replace(b"@", filler.encode()))
    with pytest.raises(tb.FormatError, match=f"a.jsonl.*{message}"):
        read(path)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_one_enormous_line_is_never_held_whole(tmp_path, name):
    (path := tmp_path / name).write_text(
        '{"text": "' + "。".join(hanzi(i, 499) for i in range(3000)) + '"}', encoding="utf-8"
    )
    cleaner = Cleaner(Rules())
    list(cleaner.clean(["fills the table of letters"], ""))
    tracemalloc.start()
    try:
        kept = sum(len(x.text) for source, text in documents(path, "auto", "text") for x in cleaner.clean(text, source))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert kept >= 1_499_999 and peak < path.stat().st_size / 2
