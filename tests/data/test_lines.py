import gzip

import pytest

import tabane as tb
from tabane.data import DataLoader, JsonLines, TextLines, read_lines, read_records

CLEAN = '{"text": "Café\u2028束ね\x85", "n": 1}\n{"text": "\\ud83d\\ude42", "n": 2}\n{"n": 3}\n'
RECORDS = [{"text": "Café\u2028束ね\x85", "n": 1}, {"text": "🙂", "n": 2}, {"n": 3}]
SAVED = {
    "plain": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN[:-1],
    "blank lines": "\ufeff\n" + CLEAN.replace("\n", "\n \t\n\n"),
    "joined files": CLEAN.replace("\n", "\n\ufeff"),
}


@pytest.mark.parametrize("saved", SAVED)
def test_the_way_a_file_was_saved_does_not_matter(tmp_path, saved):
    path, clean, zipped = tmp_path / "束 é.jsonl", tmp_path / "clean", tmp_path / "a.jsonl.gz"
    path.write_bytes(SAVED[saved].encode())
    clean.write_bytes(CLEAN.encode())
    zipped.write_bytes(gzip.compress(path.read_bytes()))
    assert [record for _, record in read_records(zipped)] == list(JsonLines(path)) == RECORDS
    assert list(TextLines(str(path))) == CLEAN.split("\n")[:3]
    assert JsonLines(path).digest == JsonLines(clean).digest != JsonLines([clean, clean]).digest


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (b'{"a": 1', ", line 3 is not a JSON object .* at column 8"),
        (b'{"a": 1}{"a": 2}', ", line 3 is not a JSON object .Extra data"),
        (b"```json", ", line 3 is not a JSON object .*```json"),
        (b"[1, 2]", r", line 3 is not a JSON object \(it is \[1, 2\]"),
        (b'{"a": "\\ud83d"}', ", line 3 .*surrogate"),
        (b"[" * 100_000, ", line 3 is not a JSON object"),
        (b'{"a": "caf\xe9"}', " is not UTF-8 text .byte 0xe9 on line 3"),
        (b"\0\0", " is not UTF-8 text .a zero byte on line 3"),
    ],
    ids=range(8),
)
def test_a_broken_record_is_named_at_the_start(tmp_path, broken, message):
    (tmp_path / "a.jsonl").write_bytes(b"{}\r\n\r\n" + broken + b"\r\n{}")
    with pytest.raises(tb.FormatError, match=rf"a\.jsonl{message}"):
        JsonLines(tmp_path / "a.jsonl")


def test_batches_across_files(tmp_path):
    paths = [tmp_path / "a", tmp_path / "b"]
    paths[0].write_text('{"n": 1}\n{"n": 2}')
    paths[1].write_text('{"n": 3}\n\n{"m": 4}')
    assert JsonLines(paths).read_batch([3, 0, 2]) == [{"m": 4}, {"n": 1}, {"n": 3}]
    batches = iter(DataLoader(JsonLines(paths, lambda record: record["n"]), 3))
    assert next(batches).tolist() == [1, 2, 3]
    with pytest.raises(KeyError, match="b, line 3"):
        next(batches)


def test_unusable_files(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("one\ntwo")
    lines = TextLines(path)
    path.write_text("\n \n")
    with pytest.raises(tb.FormatError, match=r"a\.txt has changed"):
        lines[0]
    with pytest.raises(tb.FormatError, match=r"a\.txt is empty"):
        TextLines(path)
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"one\ntwo\n")[:-5])
    with pytest.raises(ValueError, match="decompress it first"):
        TextLines(tmp_path / "a.gz")
    with pytest.raises(tb.FormatError, match=r"a\.gz is a damaged gzip file"):
        list(read_lines(tmp_path / "a.gz"))
