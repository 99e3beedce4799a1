"""A 4-gram model with interpolated, modified Kneser-Ney smoothing (Chen and Goodman, 1998).

An n-gram is one 64-bit key, with 16 bits for each token and the predicted token lowest. So sorted
keys are grouped by their context, and masking a key shortens its context.
"""

import math
from collections.abc import Iterator

import numpy as np

from kilnline.tokens.packed import START, TARGET, TokenFile

_ORDER = 4
_BITS = 16
_LAST_ID = 2**_BITS - 1
_SPAN = 2**16  # the tokens of one stretch of a sample
_DISCOUNTS = 3  # there is one for counts of 1, one for 2, and one for 3 or more
_LEAST_DISCOUNT = 0.1


def ngram_losses(train: TokenFile, val: TokenFile, most_tokens: int) -> tuple[np.ndarray, int]:
    """Return each validation label's loss in nats, and how many training tokens were counted."""
    spans = list(_sample(len(train.tokens), most_tokens))
    ids, shares = _short_ids(train, spans)
    keys = np.concatenate([_keys(train, span, ids) for span in spans])
    wanted = _keys(val, slice(0, len(val.tokens)), ids)
    probabilities = _probabilities(keys, wanted, int(ids.max()) + 1)
    is_target = val.flags[1:] & TARGET > 0
    losses = np.zeros(len(is_target))
    losses[is_target] = -np.log(probabilities * shares[val.tokens[1:][is_target]])
    return losses, len(keys)


def _probabilities(keys: np.ndarray, wanted: np.ndarray, id_count: int) -> np.ndarray:
    """Return the probability of each wanted n-gram's last token, given the training `keys`.

    Each order, from the longest context down, keeps a share and passes the rest on to the next.
    What is left after the last is spread evenly.
    """
    found = np.zeros(len(wanted))
    left = np.ones(len(wanted))
    for order in range(_ORDER, 0, -1) if len(keys) else ():
        mask = np.uint64(2 ** (_BITS * order) - 1)
        # Below the highest order, a count is of the different tokens that came before.
        keys, counts = np.unique(keys & mask, return_counts=True)
        own, reserved = _estimates(keys, counts, wanted & mask)
        found += left * own
        left *= reserved
    return found + left / id_count


def _sample(length: int, most: int) -> Iterator[slice]:
    """Yield stretches from all over the file, since it may be sorted by source or by topic."""
    count = math.ceil(min(length, most) / _SPAN)
    for number in range(count):
        start = (length - 1) * number // count
        next_start = (length - 1) * (number + 1) // count
        end = min(start + math.ceil(most / count), next_start)
        yield slice(start, end + 1)


def _short_ids(train: TokenFile, spans: list[slice]) -> tuple[np.ndarray, np.ndarray]:
    """Return for each token an id of 16 bits, and the token's share of that id's probability.

    In a vocabulary too large for 16 bits, the rarest tokens share the last id by their frequency.
    """
    counts = np.ones(train.vocab_size)
    if train.vocab_size > _LAST_ID + 1:
        for span in spans:
            counts += np.bincount(train.tokens[span], minlength=len(counts))
    ranks = (-counts).argsort(kind="stable").argsort()
    ids = np.minimum(ranks, _LAST_ID)
    return ids.astype(np.uint64), counts / np.bincount(ids, counts)[ids]


def _keys(file: TokenFile, span: slice, ids: np.ndarray) -> np.ndarray:
    """Return the n-gram that ends at each scored token of the span, other than its first token.

    A context that would leave its document repeats the document's first token instead.
    """
    lead = min(span.start, _ORDER - 2)  # with the span's own first token, a whole context
    span = slice(span.start - lead, span.stop)
    tokens = ids[file.tokens[span]]
    flags = file.flags[span]
    index = np.arange(len(tokens))
    scored = np.flatnonzero((flags & TARGET > 0) & (index > lead))
    document_start = np.maximum.accumulate(np.where(flags & START, index, 0))[scored]
    keys = tokens[scored]
    for back in range(1, _ORDER):
        earlier = np.maximum(scored - back, document_start)
        keys |= tokens[earlier] << np.uint64(_BITS * back)
    return keys


def _estimates(
    keys: np.ndarray, counts: np.ndarray, wanted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each wanted n-gram's discounted share of its context, and the share held back."""
    discounts = _discounts(counts)[np.minimum(counts, _DISCOUNTS)]
    # The keys with a wanted n-gram's context lie between its least and its greatest last token.
    last = np.uint64(_LAST_ID)
    start = keys.searchsorted(wanted & ~last)
    end = keys.searchsorted(wanted | last, "right")

    def sum_over_context(values: np.ndarray) -> np.ndarray:
        sums = np.append(0, values).cumsum()
        return sums[end] - sums[start]

    place = np.minimum(keys.searchsorted(wanted), len(keys) - 1)
    own = np.where(keys[place] == wanted, counts[place] - discounts[place], 0)
    total = np.maximum(sum_over_context(counts), 1)
    reserved = np.where(end > start, sum_over_context(discounts) / total, 1)
    return own / total, reserved


def _discounts(counts: np.ndarray) -> np.ndarray:
    """Return what is taken from a count of 0, 1, 2, and 3 or more.

    They follow from how many n-grams were seen k times. The bounds matter only for tiny or
    repeated texts.
    """
    k = np.arange(1, _DISCOUNTS + 1)
    capped = np.minimum(counts, _DISCOUNTS + 2)
    seen = np.maximum(np.bincount(capped, minlength=_DISCOUNTS + 2), 1)
    rate = seen[1] / (seen[1] + 2 * seen[2])
    discounts = k - (k + 1) * rate * seen[k + 1] / seen[k]
    return np.append(0, np.clip(discounts, _LEAST_DISCOUNT, k))
