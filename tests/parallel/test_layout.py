import re

import pytest

from tabane.parallel.layout import Layout


@pytest.mark.parametrize(
    "text", ["dp=1", "dp=2,tp=2,zero=1,sp=1,schedule=zb-h1", "dp=4,cp=2,ep=4", "pp=2,virtual=3,schedule=interleaved"]
)
def test_a_layout_prints_as_it_is_written(text):
    assert str(Layout.parse(text)) == text


def test_parsing_gives_the_fields():
    layout = Layout.parse(" tp = 2, dp=3,sp=true,cp=5,pp=7,zero=3,schedule=GPipe")
    assert {layout} == {Layout(dp=3, tp=2, cp=5, pp=7, zero=3, sp=True, schedule="gpipe")}
    assert layout.ranks == 210
    assert Layout.parse("ep=4") == Layout(dp=4, ep=4)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "written like 'dp=2,tp=2'"),
        ("dp=2 tp=2", "dp must be a whole number, got '2 tp=2'"),
        ("dp=2,tp", "has the item 'tp'"),
        ("zeros=1", "is 'zero'"),
        ("dp=2,dp=4", "sets dp twice"),
        ("tp=0", "tp must be a whole number of 1 or more, got 0"),
        ("ep=0", "ep must be a whole number of 1 or more, got 0"),
        ("pp=-2", "pp must be a whole number"),
        ("zero=4", "0, 1, 2 or 3, got 4"),
        ("tp=2,sp=2", "sp must be 0 or 1"),
        ("sp=1", "needs tp ≥ 2, got tp=1"),
        ("dp=4,ep=2", "ep must be 1 or dp, got ep=2 and dp=4"),
        ("pp=2,virtual=2", "virtual=2 needs schedule=interleaved"),
        ("pp=2,schedule=interleaved", "got pp=2 and virtual=1"),
        ("pp=3,schedule=chimera", "an even pp, got 3"),
        ("schedule=zb", "no schedule 'zb'"),
    ],
)
def test_a_bad_layout_is_refused(text, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        Layout.parse(text)


def test_an_omitted_dp_takes_the_ranks_that_are_left():
    assert Layout.parse("tp=2,zero=1").fitted(8) == Layout(dp=4, tp=2, zero=1)
    assert Layout(tp=2).fitted(2) == Layout(tp=2)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("dp=2,tp=2", "2 × 1 × 1 × 2 = 4, not 6"),
        ("dp=1,tp=2", "2 × 1 × 1 × 1 = 2, not 6"),
        ("tp=2,pp=2", "6 is not a multiple of tp × cp × pp = 2 × 1 × 2 = 4"),
    ],
)
def test_the_wrong_number_of_ranks_shows_the_arithmetic(text, words):
    with pytest.raises(ValueError, match=words):
        Layout.parse(text).fitted(6)
