"""The model that learns the most from a given amount of work.

The rule's constants come from `python -m benchmarks.sizes`, whose results are in docs/figures.md.
"""

import math
from typing import NamedTuple

from kilnline.lm.cost import planned_dimensions
from kilnline.lm.settings import LmSettings, Shape

SECONDS_WORTH_COMPILING = 120
_TOKENS_PER_WEIGHT = 10
_SAMPLED_TOKENS_PER_WEIGHT = 30  # such a model keeps much in its tables, which cost no work
_MOST_EPOCHS = 5  # repeated text is nearly as good as new for four (Muennighoff et al., 2023)
# With smaller batches, steps cost more time and teach no more. The larger needs enough steps.
_LEAST_BATCH_TOKENS = 2048
_USUAL_BATCH_TOKENS = 4096
_ENOUGH_STEPS = 1000
_LEAST_POINTER_BLOCK = 512  # a conv model gains more from long rows than attention, and pays less
_LEAST_SAMPLED_VOCABULARY = 16_384  # under a sampled loss, more tokens cost almost nothing
# Width, layers, vocabulary and block size.
LADDER = (
    (32, 1, 1024, 128),
    (48, 1, 2048, 128),
    (64, 2, 2048, 128),
    (96, 2, 2048, 128),
    (128, 3, 2048, 256),
    (192, 4, 4096, 256),
    (256, 5, 4096, 512),
    (384, 6, 8192, 512),
    (512, 8, 16384, 1024),
    (768, 12, 16384, 1024),
    (1024, 16, 32768, 1024),
)


class Sized(NamedTuple):
    shape: Shape
    vocab_size: int
    block: int
    weights: int  # that multiply each token
    tokens: float  # that the work pays for
    best_tokens: int  # for a model of this size

    @property
    def batch_tokens(self) -> int:
        """The tokens in a step: a power of two that grows slowly with the run's length."""
        usual = min(_USUAL_BATCH_TOKENS, self.tokens / _ENOUGH_STEPS)
        return 2 ** round(math.log2(max(self.tokens**0.6 / 6, usual, _LEAST_BATCH_TOKENS)))


def candidates(architecture: str, loss: str, flops: float) -> list[Sized]:
    """List each size of a built-in architecture, with the tokens that `flops` pays for."""
    found = []
    for hidden, layers, vocab_size, block in LADDER:
        if architecture == "conv":
            block = max(block, _LEAST_POINTER_BLOCK)
        head_width = 32 if hidden < 128 else 64
        shape = Shape(hidden, 3 * hidden, layers, hidden // head_width)
        model = planned_dimensions(LmSettings(architecture, "tiny", *shape), vocab_size)
        assert model
        sampled = model._replace(vocab=max(vocab_size, _LEAST_SAMPLED_VOCABULARY)).with_loss(loss)
        if sampled.is_sampled:
            model = sampled
        tokens = flops / (6 * model.active_weights + model.mixing_flops(block))
        per_weight = _SAMPLED_TOKENS_PER_WEIGHT if model.is_sampled else _TOKENS_PER_WEIGHT
        weights = model.active_weights
        found.append(Sized(shape, model.vocab, block, weights, tokens, per_weight * weights))
    return found


def sized_for(architecture: str, loss: str, flops: float, corpus_tokens: float = math.inf) -> Sized:
    """Return the size that gets nearest to its best number of tokens for this work.

    A small corpus gets a larger model, which passes over it less often.
    """

    def misfit(sized: Sized) -> tuple[float, float]:
        excess_epochs = max(0, sized.tokens / corpus_tokens - _MOST_EPOCHS)
        return excess_epochs, abs(math.log(sized.tokens / sized.best_tokens))

    return min(candidates(architecture, loss, flops), key=misfit)
