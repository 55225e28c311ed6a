import unicodedata

import pytest
from hypothesis import given, settings, strategies as st
from support.prose import GOOD, book, hanzi, words

from tabane.data.corpus.sections import SECTION, sections


def in_pieces(text, size):
    return (text[start : start + size] for start in range(0, len(text), size))


@pytest.mark.parametrize(
    ("text", "form", "expected"),
    [
        ("cafe\u0301 か\u3099 Ａ²", "NFC", "café が Ａ²"),
        ("cafe\u0301 ｶﾞ Ａ²", "NFKC", "café ガ A2"),
        ("cafe\u0301", "none", "cafe\u0301"),
        ("\n \n  a \t\r\nb\rc\u2028d\n\n \n\n\n\te\n\n", "NFC", "  a\nb\nc\nd\n\n\n\te"),
        ("\x1b[1;32mok\x1b[0m [32m", "NFC", "ok [32m"),
        ("\ufeffa\x1b\x00b\x9b", "NFC", "ab"),
        ("ไป\u200bมา 👩\u200d🔬 می\u200cروم", "NFC", "ไป\u200bมา 👩\u200d🔬 می\u200cروم"),
    ],
)
def test_normalization(text, form, expected):
    assert list(sections([text], form)) == [expected]


@pytest.mark.parametrize(
    ("text", "is_boundary"),
    [
        (book(0, 400), lambda left, right: left.endswith("\n\n")),
        (book(0, 400).replace("\n\n", "\n"), lambda left, right: left.endswith("\n")),
        (words(0, 15_000), lambda left, right: right.startswith(" ")),
        ("。".join(hanzi(i, 30) for i in range(2000)), lambda left, right: left.endswith("。")),
        (GOOD["Thai"] * 500, lambda left, right: unicodedata.category(right[0]) != "Mn"),
        (hanzi(0, 60_000), lambda left, right: True),
        ("!" * 60_000, lambda left, right: True),
    ],
    ids=["paragraphs", "lines", "words", "clauses", "marks", "characters", "nothing"],
)
def test_a_long_text_is_cut_at_its_largest_units_and_loses_nothing(text, is_boundary):
    found = list(sections([text], "NFC"))
    assert "".join(found) == text and len(found) > 3
    assert all(SECTION // 8 <= len(x) <= SECTION for x in found)
    assert all(map(is_boundary, found, found[1:]))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.text("ae\u0301\u0323 \r\n\x07\u1100\u1161", min_size=1, max_size=9), st.integers(7, 40_000))
def test_the_result_does_not_depend_on_how_the_text_arrives(motif, size):
    text = f"x{motif}" * 8000
    [once] = sections([f"x{motif}x"], "NFC")
    found = list(sections(in_pieces(text + "x", size), "NFC"))
    assert "".join(found) == once[:-1] * 8000 + "x"
    assert found == list(sections([text + "x"], "NFC"))


@pytest.mark.parametrize("motif", ["\r\n", "\r\x07\n", "\x1b[32m", "e\u0301\u0323", "  \n", "\n\n\n\n"])
def test_a_sequence_may_straddle_two_pieces(motif):
    [expected] = sections([f"x{motif}y"], "NFC")
    for inside in range(1, len(motif)):
        start = "x" * (SECTION - inside - 1)
        assert "".join(sections([f"{start}x{motif}y"], "NFC")) == start + expected


def test_a_preface_does_not_shift_the_later_cuts():
    text = book(1, 2000)
    plain, shifted = (set(sections([x], "NFC")) for x in (text, book(2, 25) + "\n\n" + text))
    assert len(plain & shifted) > 0.8 * len(plain)
