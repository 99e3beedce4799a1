"""Initial weights with which a new model already predicts a token from the one before it.

A short run spends much of its time learning which tokens follow which. Counting pairs in the
training text gives that in a second. A new model's blocks are the identity, so it is a bigram model
once its embeddings and its head are a low-rank factorisation of those counts (Levy and Goldberg,
2014). Every weight is then trained as usual.
"""

import torch
from torch import Tensor

from kilnline.lm.architectures import CONSTANT_ENTRY, architecture_of
from kilnline.lm.objective import LanguageObjective
from kilnline.tokens.packed import IGNORED

_COUNTED_TOKENS = 4_000_000
# A pair's expected count is smoothed, so that chance meetings of rare tokens count for little.
_PRIOR_TOKENS = 40
_PRIOR_SHARE = 0.3
_FREQUENCY_POWER = 0.25  # how much more closely a common token is fitted than a rare one
_NOISE = 0.05  # relative to a typical embedding; it tells apart the tokens that were never seen
_RIDGE = 0.01


@torch.no_grad()
def start_from_bigrams(objective: LanguageObjective) -> None:
    """Fit the model's embeddings and head to the rows with which its training begins."""
    model = objective.model
    embedding = model.get_input_embeddings().weight
    head = model.get_output_embeddings().weight
    vocab_size, width = embedding.shape

    affinity, frequency = _affinities(_pairs(objective), vocab_size)
    importance = frequency[:, None] ** _FREQUENCY_POWER
    inputs = _factorised(affinity, importance, width - 1)
    outputs = _regressed(affinity, importance, inputs)

    # Entry 0 is the same for every token. Through it, the head gets each token's own frequency.
    constant = torch.full((vocab_size, 1), CONSTANT_ENTRY)
    bias = frequency.log() - frequency.log().mean()
    embedding.copy_(embedding.std() * torch.cat([constant, inputs], dim=1))
    head.copy_(torch.cat([bias[:, None] / CONSTANT_ENTRY, outputs], dim=1))

    architecture = architecture_of(model.config.to_dict())
    assert architecture
    architecture.look_back(model)


def _pairs(objective: LanguageObjective) -> Tensor:
    """Return (2, pairs): tokens, and the scored tokens that follow them.

    The objective chooses the rows, so a mixture's sources count by their weights.
    """
    count = min(objective.rows_per_epoch, _COUNTED_TOKENS // objective.tokens_per_row)
    rows = objective.train_file.read(objective.chosen_rows(0, range(count)))
    tokens = torch.from_numpy(rows["input_ids"])
    labels = torch.from_numpy(rows["labels"])
    is_scored = labels != IGNORED
    return torch.stack([tokens[is_scored], labels[is_scored]])


def _affinities(pairs: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
    """Return how much each token raises each next token's logit, and each token's frequency.

    The first is a smoothed pointwise mutual information. It is 0 for a pair that was never seen,
    and so is kept as a sparse (vocabulary, vocabulary) matrix.
    """
    codes, counts = (pairs[0] * vocab_size + pairs[1]).unique(return_counts=True)
    first = codes // vocab_size
    second = codes % vocab_size
    seen = pairs[0].bincount(minlength=vocab_size).double()
    frequency = pairs[1].bincount(minlength=vocab_size).double() + 1
    frequency /= frequency.sum()
    expected = frequency[second] * (_PRIOR_TOKENS + _PRIOR_SHARE * seen[first])
    values = (counts / expected).log1p()
    places = torch.stack([first, second])
    shape = (vocab_size, vocab_size)
    return torch.sparse_coo_tensor(places, values, shape, check_invariants=True), frequency


def _factorised(affinity: Tensor, importance: Tensor, width: int) -> Tensor:
    """Return (vocabulary, width) embeddings of unit RMS, by a truncated SVD of the affinities.

    Two tokens get similar embeddings if similar tokens follow them.
    """
    vocab_size = len(affinity)
    weighted = affinity * importance * importance.T
    left, strengths, right = torch.svd_lowrank(weighted, min(width, vocab_size))
    vectors = left * strengths.sqrt() / importance

    # A random rotation spreads the strong directions over all entries. It is built on `right`, so
    # that the signs of the singular vectors, which rounding can flip, cancel out.
    mixed = right.T @ torch.randn(vocab_size, width, dtype=right.dtype)
    rotation = torch.linalg.svd(mixed, full_matrices=False)
    vectors = vectors @ rotation.U @ rotation.Vh
    vectors += _NOISE * vectors.std() * torch.randn_like(vectors)
    return torch.nn.functional.rms_norm(vectors, (width,))


def _regressed(affinity: Tensor, importance: Tensor, inputs: Tensor) -> Tensor:
    """Return the (vocabulary, width) head that best gives the affinities, by ridge regression."""
    weighted = inputs * importance**2
    gram = weighted.T @ inputs
    gram += _RIDGE * gram.diagonal().mean() * torch.eye(len(gram))
    return torch.linalg.solve(gram, affinity.T @ weighted, left=False)
