"""The 4-gram baseline, against a plain reading of Chen and Goodman's formulas."""

from collections import Counter

import numpy as np
import pytest

from kilnline.branches.text.ngram import ngram_losses
from kilnline.tokens.packed import START, TARGET, Span, TokenFile, write_token_files

BOS = 1


def files(folder, train, val, vocab_size):
    def spans(documents):
        for one in documents:
            yield Span(np.array([BOS, *one]), np.array([START] + [TARGET] * len(one)))

    write_token_files(folder, {"train": spans(train), "val": spans(val)}, 16, vocab_size, 0)
    return TokenFile(folder, "train"), TokenFile(folder, "val")


def documents(seed, count):
    rng = np.random.default_rng(seed)
    return [(2 + rng.zipf(1.4, rng.integers(1, 30)) % 200).tolist() for _ in range(count)]


def grams(texts):
    padded = ([BOS] * 3 + one for one in texts)
    return [tuple(one[at - 3 : at + 1]) for one in padded for at in range(3, len(one))]


def plain_losses(train, val, vocab_size):
    tables = [Counter(grams(train))]
    for _ in range(3):
        tables.insert(0, Counter(gram[1:] for gram in tables[0]))
    probabilities = np.full(len(grams(val)), 1 / vocab_size)
    for order, table in enumerate(tables, 1):
        n = Counter(table.values()) | Counter(range(1, 5))  # none may be zero
        y = n[1] / (n[1] + 2 * n[2])
        discount = {k: k - (k + 1) * y * n[k + 1] / n[k] for k in (1, 2, 3)}
        discount = {0: 0} | {k: max(value, 0.1) for k, value in discount.items()}
        totals, held = Counter(), Counter()
        for gram, count in table.items():
            totals[gram[:-1]] += count
            held[gram[:-1]] += discount[min(count, 3)]
        for at, gram in enumerate(one[-order:] for one in grams(val)):
            if total := totals[gram[:-1]]:
                own = table[gram] - discount[min(table[gram], 3)]
                probabilities[at] = (own + held[gram[:-1]] * probabilities[at]) / total
    return -np.log(probabilities)


def test_it_equals_the_textbook_model(tmp_path):
    train, val = documents(0, 6000), documents(1, 40)  # more than one stretch of tokens
    stored = files(tmp_path, train, val, 210)
    losses, counted = ngram_losses(*stored, 10**6)
    assert counted == stored[0].targets > 2**16
    assert losses[losses > 0] == pytest.approx(plain_losses(train, val, 210))


@pytest.mark.parametrize("vocab_size", [210, 70_000])
@pytest.mark.parametrize("train", [documents(0, 300), [[3, 4, 5]] * 50, [[3]]])
def test_probabilities_sum_to_one(tmp_path, train, vocab_size):
    stored = files(tmp_path, train, [[3, 4, token] for token in range(vocab_size)], vocab_size)
    losses = ngram_losses(*stored, 10**6)[0]
    assert np.exp(-losses[2 : 4 * vocab_size : 4]).sum() == pytest.approx(1)


def test_a_limit_samples_the_whole_file(tmp_path):
    train = [[3, 4] * 50] * 2000 + [[5, 6] * 50] * 2000
    losses, counted = ngram_losses(*files(tmp_path, train, [[5, 6] * 4], 8), 150_000)
    assert 145_000 < counted <= 150_000
    assert losses[1:8].max() < 0.1
