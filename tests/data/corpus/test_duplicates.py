import collections
import random

import numpy as np
import pytest
from support.prose import hanzi, words

from tabane.data.corpus.duplicates import SHINGLE, Copies, NearCopies, signature


def jaccard(a, b):
    a, b = ({x[i : i + SHINGLE] for i in range(len(x) - SHINGLE + 1)} for x in (a, b))
    return len(a & b) / len(a | b)


def pair(seed, similarity):
    """A text, and one with scattered changes that bring it near the similarity."""
    text = hanzi(seed, 800) if seed % 2 else words(seed, 140)
    changed = list(text)
    changes = round(len(text) * (1 - similarity) / (1 + similarity) / SHINGLE)
    for place in random.Random(seed).sample(range(SHINGLE, len(text) - SHINGLE, SHINGLE), changes):
        changed[place] = "#"
    return text, "".join(changed)


def test_copies_are_counted_as_a_counter_does():
    rng, copies, truth = random.Random(0), Copies(), collections.Counter()
    for _ in range(20_000):
        text = str(rng.randrange(8000))
        assert copies.add(text) == truth[text]
        truth[text] += 1


def test_signatures_estimate_the_similarity_as_independent_permutations_would():
    pairs = [pair(seed, 0.5) for seed in range(300)]
    errors = [np.mean(signature(a) == signature(b)) - jaccard(a, b) for a, b in pairs]
    assert abs(np.mean(errors)) < 0.01
    assert np.std(errors) == pytest.approx((0.25 / 128) ** 0.5, rel=0.15)


@pytest.mark.parametrize("threshold", [0.6, 0.8, 0.9])
def test_the_recall_is_as_documented(threshold):
    index, found = NearCopies(threshold), collections.defaultdict(list)
    pairs = [pair(seed, threshold + (0.11, 0, -0.16)[seed % 3] - 0.01 * (threshold > 0.85)) for seed in range(1200)]
    assert not any(index.add(a) for a, _ in pairs)
    for a, b in pairs:
        excess = jaccard(a, b) - threshold
        group = "above" if excess >= 0.0999 else "below" if excess <= -0.15 else "at" if abs(excess) < 0.02 else None
        found[group].append(index.add(b))
    assert min(len(found[group]) for group in ("above", "at", "below")) > 150
    assert np.mean(found["above"]) >= 0.98 and 0.25 < np.mean(found["at"]) < 0.7 and np.mean(found["below"]) <= 0.01


def test_case_and_spacing_do_not_hide_a_copy():
    index, text = NearCopies(0.8), words(0, 100)
    assert not index.add(text)
    assert index.add(text.upper().replace(" ", " \n"))


def test_pages_that_share_a_template_are_kept_and_their_copies_are_still_found():
    index, template = NearCopies(0.8), words("template", 120)
    pages = [f"{template} {words(seed, 60)}" for seed in range(300)]
    assert sum(map(index.add, pages)) == 0
    assert sum(index.add(page + " more") for page in pages) == 300
