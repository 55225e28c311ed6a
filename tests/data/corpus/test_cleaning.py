import pytest
from support.prose import GOOD, book, hanzi, words

from tabane.data.corpus import Report, Rules
from tabane.data.corpus.cleaning import Cleaner
from tabane.data.corpus.quality import repetition
from tabane.data.corpus.rules import OPTIONAL, REASONS

PAGE, FOOTER, SPAM = book("page", 4), words("footer", 14), "buy now! " * 40
LICENCE = book("licence", 1)


def clean(texts, **rules):
    """What is left of each text, and the count for each reason. Also checks that the report adds up."""
    cleaner = Cleaner(Rules(**rules))
    left = ["".join(section.text for section in cleaner.clean([x], f"text {i}")) for i, x in enumerate(texts)]
    report = cleaner.report
    assert (report.read.documents, report.read.bytes) == (len(texts), len("".join(texts).encode()))
    assert (report.kept.documents, report.kept.bytes) == (sum(map(bool, left)), len("".join(left).encode()))
    assert report.read.bytes == report.normalized + sum(x.bytes for x in report.dropped.values()) + report.kept.bytes
    whole = sum(x.count for reason, x in report.dropped.items() if REASONS[reason] == "document")
    assert report.read.sections == whole + report.kept.sections
    assert all(bool(x.count) <= len(x.examples) <= min(x.count, 3) for x in report.dropped.values())
    assert Report.from_json(report.to_json()) == report
    return left, {reason: x.count for reason, x in report.dropped.items() if x.count}


# The documents, and what is left of the last.
CASES = {
    "short": (["Not found"], ""),
    "few-letters": (["1999 | 23.5 | 17.25 | 880 kg"], ""),
    "other-script": ([GOOD["Thai"]], ""),
    "repetitive": (["今すぐ購入" * 40], ""),
    "duplicate": ([GOOD["Han"][:20], GOOD["Han"][:20] + "\r\n"], ""),
    "near-duplicate": ([hanzi(0, 300), hanzi(0, 300) + "转载"], ""),
    "repetitive-paragraph": ([f"{PAGE}\n\n" + SPAM.replace("! ", "\n").strip()], PAGE),
    "duplicate-paragraph": ([f"{LICENCE}\n\n{book(1, 4)}", f"{LICENCE}\n\n{PAGE}"], PAGE),
    "repetitive-line": ([f"{SPAM}\n{PAGE}"], PAGE),
    "duplicate-line": ([f"{book(i, 2)}\n{FOOTER}" for i in range(6)], book(5, 2)),
}


@pytest.mark.parametrize("reason", OPTIONAL)
def test_each_reason_drops_its_own_and_can_be_switched_off(reason):
    texts, expected = CASES[reason]
    scripts = ("Latin", "Japanese")
    left, counts = clean(texts, scripts=scripts)
    assert (left, counts) == ([*texts[:-1], expected], {reason: 1})
    assert reason not in clean(texts, scripts=scripts, keep=(reason,))[1]


def test_a_document_can_be_emptied():
    assert clean([f"{PAGE}\n\n{LICENCE}", LICENCE])[1] == {"duplicate-paragraph": 1, "emptied": 1}


@pytest.mark.parametrize("script", GOOD)
def test_good_text_is_kept_with_or_without_spaces(script):
    texts = list(GOOD.values())
    assert clean(texts, min_letters=0.8) == (texts, {})
    kept = [name for name, text in zip(GOOD, clean(texts, scripts=(script,), min_script=0.99)[0]) if text]
    assert kept == (["Japanese", "Han"] if script == "Japanese" else [script])


def test_a_play_keeps_its_speakers_refrains_and_rulers():
    turns = ["ROMEO:\nAy.", "NURSE:\nWith hey, ho, the wind and the rain.", "-" * 79]
    play = "\n\n".join(f"{turns[i % 3]}\n\nJULIET:\n{words(i, 12)}" for i in range(1500))
    assert clean([play]) == ([play], {})


def test_a_fault_in_a_huge_document_costs_only_its_own_part():
    before, after = book(0, 300), book(1, 300)
    [left], counts = clean([f"{before}\n\n{SPAM * 200}\n\n{after}"])
    assert left.startswith(book(0, 280)) and left.endswith(after[5000:]) and "buy" not in left and counts["repetitive"]


def test_a_second_edition_of_a_long_book_adds_little():
    text = book(0, 1000)
    (first, second), counts = clean([text, f"{book('preface', 10)}\n\n{text.replace('tea', 'Tea')}"])
    assert first == text and len(second) < 0.1 * len(text) and counts["near-duplicate"] > 10


def test_length_is_that_of_the_whole_document():
    long, short = book(0, 300), book(1, 150)
    assert clean([long, short], min_bytes=len(long))[0] == [long, ""]


def test_repetition_is_the_share_of_runs_seen_before():
    text = hanzi(0, 100) + hanzi(1, 150) * 3
    runs = [text[i : i + 32] for i in range(len(text) - 31)]
    assert repetition(text) == pytest.approx(1 - len(set(runs)) / len(runs))


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"keep": ("dups",)}, "no reason 'dups'.*near-duplicate"),
        ({"scripts": ("Elvish",)}, "no script 'Elvish'"),
        ({"scripts": ("Han,Thai",)}, "no script"),
        ({"similarity": 80}, "from 0.5 to 1, got 80"),
        ({"min_letters": float("nan")}, "min_letters"),
        ({"normalization": "NFD"}, "NFC, NFKC, none"),
    ],
)
def test_bad_rules_are_refused(rules, message):
    with pytest.raises(ValueError, match=message):
        Cleaner(Rules(**rules))
