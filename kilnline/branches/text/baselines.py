"""What held-out text costs without a neural network."""

import lzma
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from kilnline.core.hashes import remembering
from kilnline.tokens.packed import TARGET, TokenFile

_CHUNK = 2**22
_PRIMING_BYTES = 2**23


def unigram_losses(train: TokenFile, val: TokenFile) -> np.ndarray:
    """Return each validation label's loss under training frequencies, with add-one smoothing."""
    counts = np.ones(train.vocab_size, np.int64)
    for start in range(0, len(train.tokens), _CHUNK):
        span = slice(start, start + _CHUNK)
        targets = train.tokens[span][train.flags[span] & TARGET > 0]
        counts += np.bincount(targets, minlength=len(counts))
    loss_by_token = -np.log(counts / counts.sum())
    return np.where(val.flags[1:] & TARGET, loss_by_token[val.tokens[1:]], 0)


def xz_bits(train: Iterable[str], val: Iterable[str]) -> int:
    """Return the bits that validation adds to an xz stream that has already seen training text."""
    priming = bytearray()
    for document in train:
        priming += document.encode() + b"\n"
        if len(priming) >= _PRIMING_BYTES:
            break
    whole = b"".join([priming, *(document.encode() + b"\n" for document in val)])

    def added_bits() -> str:
        with ThreadPoolExecutor(2) as pool:  # lzma works outside Python's lock
            alone, together = pool.map(lambda text: len(lzma.compress(text)), (priming, whole))
        return str(8 * (together - alone))

    with remembering(b"xz after %d bytes" % len(priming)) as answer:  # the same for every model
        return int(answer(whole, added_bits))
