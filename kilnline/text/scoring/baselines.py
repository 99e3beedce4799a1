"""What predicting the validation text costs without a neural network."""

import lzma
from collections.abc import Iterable

import numpy as np

from kilnline.tokens.packed import TARGET, TokenFile

_CHUNK = 2**22
_PRIMING_BYTES = 2**23


def unigram_nats(train: TokenFile, val: TokenFile) -> float:
    """The validation tokens' total loss under training frequencies, with add-one smoothing."""
    smoothed = _target_counts(train) + 1
    return float(-(_target_counts(val) * np.log(smoothed / smoothed.sum())).sum())


def _target_counts(file: TokenFile) -> np.ndarray:
    counts = np.zeros(file.vocab_size, np.int64)
    for start in range(0, len(file.tokens), _CHUNK):
        span = slice(start, start + _CHUNK)
        counts += np.bincount(
            file.tokens[span][file.flags[span] & TARGET > 0], minlength=len(counts)
        )
    return counts


def xz_bits(train: Iterable[str], val: Iterable[str]) -> int:
    """The bits that validation adds to an xz stream that has already seen training text."""
    priming = bytearray()
    for document in train:
        priming += document.encode() + b"\n"
        if len(priming) >= _PRIMING_BYTES:
            break
    compressor = lzma.LZMACompressor()
    size = len(compressor.compress(priming))
    size += sum(len(compressor.compress(document.encode() + b"\n")) for document in val)
    return 8 * (size + len(compressor.flush()) - len(lzma.compress(priming)))
