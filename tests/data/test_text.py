import unicodedata

import pytest

from tabane.data import Corpus, Vocabulary, read_text

TEXT = "Café 束ね 🙂\n\n\tsecond line\n"


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r").encode(),
        TEXT.removesuffix("\n").encode(),
        unicodedata.normalize("NFD", TEXT).encode(),
    ],
    ids=["plain", "bom", "windows", "cr", "no last newline", "decomposed"],
)
def test_the_way_a_text_was_saved_does_not_matter(tmp_path, saved):
    path = tmp_path / "a.txt"
    path.write_bytes(saved)
    corpus = Corpus.from_files([path, path])
    assert corpus.vocabulary.decode(corpus.tokens) == TEXT * 2
    assert corpus.digest == Corpus(TEXT * 2, "").digest != Corpus(TEXT, "").digest


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf \r\n", "empty"),
        ("one\ncafé\n".encode("cp1252"), "not UTF-8.*0xe9 on line 2"),
        ("text".encode("utf-16"), "not UTF-8"),
        ("text".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_an_unusable_file_is_named(tmp_path, saved, message):
    (tmp_path / "a.txt").write_bytes(saved)
    with pytest.raises(ValueError, match=rf"a\.txt is {message}"):
        read_text(tmp_path / "a.txt")


def test_tokens_are_in_unicode_order():
    vocabulary = Vocabulary("banana 🙂")
    assert vocabulary.encode("🙂nab ").tolist() == [4, 3, 1, 2, 0]
    with pytest.raises(ValueError, match="no 'c', 'z'"):
        vocabulary.encode("zac")


@pytest.mark.parametrize(("context", "shortest"), [(1, 11), (32, 37), (64, 73)])
def test_the_shortest_text_fills_a_window_and_leaves_a_target_for_validation(context, shortest):
    training, validation = Corpus("a" * shortest, "a.txt").split(context)
    assert len(training) > context and len(validation) > 1 and len(training) + len(validation) == shortest
    with pytest.raises(ValueError, match=rf"a\.txt is too short.*at least {shortest}"):
        Corpus("a" * (shortest - 1), "a.txt").split(context)


def test_the_last_tenth_is_held_out():
    training, validation = Corpus("a" * 90 + "b" * 10, "").split(8)
    assert (training.tolist(), validation.tolist()) == ([0] * 90, [1] * 10)
