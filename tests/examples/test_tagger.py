import itertools
import random

import numpy as np

import tabane as tb


def test_it_learns_to_tag_names_by_their_context(final, tmp_path):
    rng = random.Random(0)

    def mention():
        cue, tag = rng.choice([("met", "I-PER"), ("in", "I-LOC")])
        names = rng.sample(["Paris", "Jordan", "Sydney", "Florence"], rng.randint(1, 2))
        return " ".join([f"{cue}|O", *(f"{name}|{tag}" for name in names)])

    lines = (" ".join(mention() for _ in range(rng.randint(1, 3))) for _ in range(160))
    (tmp_path / "sentences.txt").write_text("\n".join(lines))
    assert final("entity F1", tmp_path, "--width", 16, "--epochs", 6, "--lr", 0.03) >= 90


def test_the_crf_agrees_with_scoring_every_sequence(example):
    rng = np.random.default_rng(0)
    transitions = rng.normal(size=(4, 4))
    crf = example.CRF(3)
    crf.transitions.assign(transitions)
    sentences = [rng.normal(size=(length, 3)) for length in (1, 4, 2, 5, 3)]
    golds = [rng.integers(3, size=len(emissions)).tolist() for emissions in sentences]
    losses = [crf.loss(tb.tensor(emissions), gold) for emissions, gold in zip(sentences, golds)]
    decoded = [crf.decode(tb.tensor(emissions)) for emissions in sentences]

    for emissions, gold, loss, best in zip(sentences, golds, losses, decoded):
        scores = {
            tags: emissions[range(len(tags)), tags].sum() + transitions[(3, *tags), (*tags, 3)].sum()
            for tags in itertools.product(range(3), repeat=len(emissions))
        }
        np.testing.assert_allclose(loss.item(), np.logaddexp.reduce(list(scores.values())) - scores[*gold], 1e-4)
        assert tuple(best.tolist()) == max(scores, key=scores.get)


def test_entities_end_at_another_kind_or_a_beginning(example):
    tags = ["I-PER", "I-PER", "B-PER", "I-LOC", "O", "I-LOC"]
    assert example.entities(tags) == {(0, 2, "PER"), (2, 3, "PER"), (3, 4, "LOC"), (5, 6, "LOC")}


def test_missing_and_malformed_files_are_named(refusal, tmp_path):
    assert "absent must be a folder of .txt files" in refusal(tmp_path / "absent")
    (tmp_path / "a.txt").write_text("Ada|I-PER\nAda|I-PER wrote\n")
    assert "a.txt:2: expected word|tag" in refusal(tmp_path)
    (tmp_path / "a.txt").write_bytes(b"\xff")
    assert "Cannot read" in refusal(tmp_path)
