"""`train.loss: sampled`: cross-entropy among a sample of the vocabulary (Jean et al., 2015).

A small model learns much more from a large vocabulary, but its head would then be most of the work.
So a label competes only with its row's sample of tokens, in which common ones are likelier.
Subtracting from each logit the log of its token's chance to be sampled makes up for that, and so
the model still learns the probabilities of the whole softmax. Only training uses the sample.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kilnline.lm.cost import SAMPLED_TOKENS
from kilnline.tokens.packed import IGNORED, TokenFile

_COUNTED_TOKENS = 2_000_000
_FREQUENCY_POWER = 0.5  # below 1, so that rare tokens are sampled more often than they occur
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class VocabularySampler:
    """Draws each row's tokens, by their frequency in rows from all over the training file."""

    def __init__(self, file: TokenFile, vocab_size: int) -> None:
        stride = max(1, file.rows * file.block_size // _COUNTED_TOKENS)
        labels = file.read(np.arange(0, file.rows, stride))["labels"]
        counts = np.bincount(labels[labels != IGNORED], minlength=vocab_size)
        chances = inclusion_chances((counts + 1.0) ** _FREQUENCY_POWER, SAMPLED_TOKENS)
        self._ends = chances.cumsum()
        self.log_chances = torch.from_numpy(chances).log().float()

    def samples(self, rows: np.ndarray) -> Tensor:
        """Return distinct tokens for these rows of the run, by systematic sampling (Madow, 1949).

        With the chances laid end to end, points one apart pick each token with its own chance.
        Multiples of the golden ratio spread evenly, so a rare token comes up at steady intervals.
        """
        offsets = (rows + 1) * _GOLDEN_RATIO % 1
        points = offsets[:, None] + np.arange(SAMPLED_TOKENS)
        return torch.from_numpy(self._ends[:-1].searchsorted(points))


def inclusion_chances(weights: np.ndarray, count: int) -> np.ndarray:
    """Return each token's chance to be in a sample of `count`, in proportion to its weight.

    A chance above 1 is cut to 1, and the excess is shared among the other tokens.
    """
    is_certain = np.zeros(len(weights), bool)
    while True:
        scale = (count - is_certain.sum()) / weights[~is_certain].sum()
        chances = np.where(is_certain, 1.0, scale * weights)
        if chances.max() <= 1:
            return chances
        is_certain = chances >= 1


def sampled_losses(
    head: Any, hidden: Tensor, labels: Tensor, samples: Tensor, log_chances: Tensor
) -> Tensor:
    """Return an estimate of each label's cross-entropy, flat, with the sampled loss's gradient.

    `hidden` is (rows, length, width), `labels` (rows, length) and `samples` (rows, sample).
    The value is the estimate, because it is logged and conv mixes it with its pointer.
    The gradient is the sampled loss's, because the estimate's would favour rare tokens.
    """
    targets = labels.clamp_min(0)

    # One lookup for both, since each lookup's gradient is as large as the whole head.
    vectors = F.embedding(torch.cat([samples, targets], dim=1), head.weight)
    sample_vectors, target_vectors = vectors.split([samples.shape[1], targets.shape[1]], dim=1)
    target_logits = (hidden * target_vectors).sum(-1)
    correction = -log_chances[samples][:, None]
    logits = torch.baddbmm(correction, hidden, sample_vectors.mT)  # (rows, length, sample)

    # This estimates the log of the odds that the model gives against the target.
    rivals = logits.masked_fill(samples[:, None] == targets[..., None], -torch.inf)
    log_odds = rivals.float().logsumexp(-1) - target_logits
    # Cross-entropy is softplus of those odds. In the loss, the target is corrected like its rivals.
    sampled = F.softplus(log_odds + log_chances[targets])
    estimate = F.softplus(log_odds.detach())
    gradient_only = sampled - sampled.detach()  # its value is zero
    losses = estimate + gradient_only
    return losses.where(labels != IGNORED, 0).flatten()
