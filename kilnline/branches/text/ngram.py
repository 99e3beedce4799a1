"""A 4-gram model with interpolated, modified Kneser-Ney smoothing (Chen and Goodman, 1998).

An n-gram is one 64-bit key, with 16 bits for each token and the predicted token lowest. So sorted
keys are grouped by their context, and masking a key shortens its context.
"""

from collections.abc import Iterator

import numpy as np

from kilnline.tokens.packed import START, TARGET, TokenFile

_ORDER, _BITS = 4, 16
_LAST_ID = 2**_BITS - 1
_SPAN = 2**16  # the tokens of one stretch of a sample


def ngram_losses(train: TokenFile, val: TokenFile, most_tokens: int) -> tuple[np.ndarray, int]:
    """Each validation label's loss in nats, and the number of training tokens that were counted."""
    spans = list(_sample(len(train.tokens), most_tokens))
    ids, shares = _short_ids(train, spans)
    keys = np.concatenate([_keys(train, span, ids) for span in spans])
    counted, wanted = len(keys), _keys(val, slice(0, len(val.tokens)), ids)
    # From the longest context down. `left` is the probability that shorter ones may still give.
    found, left = np.zeros(len(wanted)), np.ones(len(wanted))
    for order in range(_ORDER, 0, -1) if counted else ():
        mask = np.uint64(2 ** (_BITS * order) - 1)
        # Below the highest order, a count is of the different tokens that came before.
        keys, counts = np.unique(keys & mask, return_counts=True)
        own, reserved = _estimates(keys, counts, wanted & mask)
        found += left * own
        left *= reserved
    is_target, losses = val.flags[1:] & TARGET > 0, np.zeros(len(val.tokens) - 1)
    found += left / (int(ids.max()) + 1)
    losses[is_target] = -np.log(found * shares[val.tokens[1:][is_target]])
    return losses, counted


def _sample(length: int, most: int) -> Iterator[slice]:
    """Stretches from all over the file, which may be sorted by source or by topic."""
    count = -(-min(length, most) // _SPAN)
    for part in range(count):
        start, size = (length - 1) * part // count, -(-most // count)
        yield slice(start, min(start + size, (length - 1) * (part + 1) // count) + 1)


def _short_ids(train: TokenFile, spans: list[slice]) -> tuple[np.ndarray, np.ndarray]:
    """In a vocabulary too large for 16 bits, the rarest tokens share one id by their frequency."""
    counts = np.ones(train.vocab_size)
    if train.vocab_size > _LAST_ID + 1:
        for span in spans:
            counts += np.bincount(train.tokens[span], minlength=len(counts))
    ids = np.minimum((-counts).argsort(kind="stable").argsort(), _LAST_ID)
    return ids.astype(np.uint64), counts / np.bincount(ids, counts)[ids]


def _keys(file: TokenFile, span: slice, ids: np.ndarray) -> np.ndarray:
    """Of the scored tokens. A context that would leave its document repeats the first token."""
    lead = min(span.start, _ORDER - 2)  # with the span's own first token, a whole context
    span = slice(span.start - lead, span.stop)
    tokens, flags = ids[file.tokens[span]], file.flags[span]
    index = np.arange(len(tokens))
    at = np.flatnonzero((flags & TARGET > 0) & (index > lead))
    first = np.maximum.accumulate(np.where(flags & START, index, 0))[at]
    keys = tokens[at]
    for back in range(1, _ORDER):
        keys |= tokens[np.maximum(at - back, first)] << np.uint64(_BITS * back)
    return keys


def _estimates(
    keys: np.ndarray, counts: np.ndarray, wanted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each wanted n-gram's discounted share of its context, and the share that is held back."""
    discounts = _discounts(counts)[np.minimum(counts, 3)]
    last = np.uint64(_LAST_ID)
    start, end = keys.searchsorted(wanted & ~last), keys.searchsorted(wanted | last, "right")

    def of_context(values: np.ndarray) -> np.ndarray:
        sums = np.append(0, values).cumsum()
        return sums[end] - sums[start]

    at = np.minimum(keys.searchsorted(wanted), len(keys) - 1)
    own = np.where(keys[at] == wanted, counts[at] - discounts[at], 0)
    total = np.maximum(of_context(counts), 1)
    return own / total, np.where(end > start, of_context(discounts) / total, 1)


def _discounts(counts: np.ndarray) -> np.ndarray:
    """For counts of 0, 1, 2, and 3 or more. The bounds matter only for tiny or repeated texts."""
    often = np.maximum(np.bincount(np.minimum(counts, 5), minlength=5), 1)
    rate, k = often[1] / (often[1] + 2 * often[2]), np.arange(1, 4)
    return np.append(0, np.clip(k - (k + 1) * rate * often[2:5] / often[1:4], 0.1, k))
