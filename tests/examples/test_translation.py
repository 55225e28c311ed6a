import random

import tabane as tb

NUMERALS = {"one": "一", "two": "二", "three": "三", "four": "四", "five": "五", "six": "六"}


def test_it_learns_to_translate_and_reverse(final, tmp_path):
    rng = random.Random(0)
    for part, count in [("train", 640), ("test", 20)]:
        english = [rng.sample(list(NUMERALS), rng.randint(2, 5)) for _ in range(count)]
        japanese = [[NUMERALS[word] for word in reversed(sentence)] for sentence in english]
        for language, sentences in [("en", english), ("ja", japanese)]:
            (tmp_path / f"{part}.{language}").write_text("\n".join(map(" ".join, sentences)), encoding="utf-8")
    assert final("BLEU =", tmp_path, "--width", 16, "--epochs", 10, "--lr", 0.03) >= 80


def test_searching_together_finds_what_searching_alone_does(example):
    sentences = [list(NUMERALS)[start:] for start in range(3, 6)]
    model = example.Translator([(list(NUMERALS), list(NUMERALS.values()))] * 3, width=16).eval()
    model.out.weight.assign(model.out.weight * 20)  # so that no two hypotheses are within rounding of each other
    alone = [example.beam_search(model, sentence) for sentence in sentences]
    assert tb.map(lambda sentence: example.beam_search(model, sentence), sentences) == alone
    assert len(set(map(tuple, alone))) > 1


def test_missing_and_malformed_files_are_named(refusal, tmp_path):
    assert "train.en" in refusal(tmp_path)
    (tmp_path / "train.en").write_text("a\nb\n")
    for content, message in [(b"a\n", "got 2 and 1 lines"), (b"a\n\nb\n", "train.ja:2"), (b"\xff", "Cannot read")]:
        (tmp_path / "train.ja").write_bytes(content)
        assert message in refusal(tmp_path)
