"""A document's tokens are <bos>, its text and <eos>; all but <bos> are predicted."""

from collections.abc import Iterable, Iterator

import numpy as np
from tokenizers import Tokenizer

from kilnline.tokens.bpe import BOS, EOS
from kilnline.tokens.packed import START, TARGET, Run

_BATCH_CHARACTERS = 2**20


def encode_documents(tokenizer: Tokenizer, documents: Iterable[str]) -> Iterator[Run]:
    bos, eos = tokenizer.token_to_id(BOS), tokenizer.token_to_id(EOS)
    for batch in _batches(documents):
        for encoding in tokenizer.encode_batch_fast(batch, add_special_tokens=False):
            tokens = np.array([bos, *encoding.ids, eos])
            flags = np.full(len(tokens), TARGET, np.uint8)
            flags[0] = START
            yield Run(tokens, flags)


def _batches(documents: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for document in documents:
        batch.append(document)
        size += len(document)
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch
