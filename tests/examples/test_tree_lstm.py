import random

import pytest

WORDS = {"Awful": 0, "dull": 1, "fair": 2, "good": 3, "superb": 4}


def phrase(rng, depth):
    """A label and a tree. `not` reverses the sentiment of its sibling, and `film` keeps it."""
    if not depth:
        word, label = rng.choice(list(WORDS.items()))
        return label, f"({label} {word})"
    label, inner = phrase(rng, depth - 1)
    if rng.random() < 0.5:
        return 4 - label, f"({4 - label} (2 not) {inner})"
    return label, f"({label} {inner} (2 film))"


def test_it_learns_negation(final, tmp_path):
    rng = random.Random(0)
    for name, count in [("train.txt", 320), ("dev.txt", 50)]:
        (tmp_path / name).write_text("".join(phrase(rng, rng.randrange(4))[1] + "\n" for _ in range(count)))
    assert final("root accuracy", tmp_path, "--width", 32, "--epochs", 10, "--lr", 0.03) >= 90


def test_phrases_are_read_children_first(example):
    tree = example.parse("(3 (2 8\N{NO-BREAK SPACE}1/2) (4 (1 Fine) (0 4)))")
    assert [each[:2] for each in tree.phrases()] == [(2, "8\xa01/2"), (1, "fine"), (0, "4"), (4, None), (3, None)]


@pytest.mark.parametrize(
    "line", ["word", "(2 a", "(2 a))", "(5 a)", "(2 ()", "(2 a b)", "(2 (2 a))", "(2 a) (2 b)", "(2 (2 a) (2 b) (2 c))"]
)
def test_a_malformed_tree_is_named_by_its_line(refusal, tmp_path, line):
    (tmp_path / "train.txt").write_text(f"(2 fine)\n{line}\n")
    assert "train.txt:2: expected a binary tree" in refusal(tmp_path)


def test_a_missing_binary_or_empty_file_is_named(refusal, tmp_path):
    assert "train.txt" in refusal(tmp_path)
    for content in (b"\xff", b"\n"):
        (tmp_path / "train.txt").write_bytes(content)
        assert "train.txt" in refusal(tmp_path)
