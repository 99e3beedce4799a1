"""The validation documents that a model is scored on, and how their costs become a score."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from kilnline.branches.text.data.corpus import by_source, corpus_files, scored_text
from kilnline.branches.text.data.unseen import unseen_in
from kilnline.branches.text.tokenize import as_written
from kilnline.scoring.bootstrap import interval, resampled_means
from kilnline.scoring.finite import perplexity
from kilnline.scoring.lineage import Lineage
from kilnline.tokens.packed import TARGET, TokenFile, document_starts


@dataclass(frozen=True)
class HeldOut:
    """The validation documents that no earlier run trained on.

    Arrays, those of `bits` too, have an entry for each document, apart from `owners`.
    """

    documents: list[str]
    sources: np.ndarray  # empty names, unless this is a mixture
    sizes: np.ndarray  # in bytes
    targets: np.ndarray  # how many of its tokens are scored
    owners: np.ndarray  # for each label of the token file, the number of its document
    headline_sources: list[str]  # those that the headline is the mean of
    dropped: int  # the other validation documents

    def bits_of(self, losses: np.ndarray) -> np.ndarray:
        """Sum each label's loss in nats into each document's cost in bits."""
        return np.bincount(self.owners, losses) / math.log(2)

    def bits_per_byte(self, bits: np.ndarray, sources: Sequence[str] = ()) -> float:
        """Return the mean over `sources`, or over those of the headline."""
        return self._mean(bits, self.sizes, sources or self.headline_sources)

    def scores(self, bits: np.ndarray) -> dict[str, Any]:
        loss = self._mean(bits, self.targets, self.headline_sources) * math.log(2)
        bits_per_byte = self.bits_per_byte(bits)
        return {"bits_per_byte": bits_per_byte, "loss": loss, "perplexity": perplexity(loss)}

    def interval(self, bits: np.ndarray, sources: Sequence[str] = ()) -> tuple[float, float]:
        """Return the 95% interval of `bits_per_byte`, by resampling each source's documents."""
        rates = bits / self.sizes
        means = []
        for seed, name in enumerate(sources or self.headline_sources):
            is_own = self.sources == name
            means.append(resampled_means(rates[is_own], self.sizes[is_own], seed))
        return interval(np.mean(means, axis=0))

    def _mean(self, totals: np.ndarray, amounts: np.ndarray, sources: Sequence[str]) -> float:
        """Each source counts equally, so that the weights of a mixture do not move the goal."""
        masks = [self.sources == name for name in sources]
        return float(np.mean([totals[is_own].sum() / amounts[is_own].sum() for is_own in masks]))


def read_held_out(
    corpus: Path, train: TokenFile, val: TokenFile, lineage: Lineage, tokenizer: Tokenizer
) -> HeldOut:
    files = corpus_files(corpus, "val")
    documents = []
    sources = []
    for file in files:
        for document in file.read(unseen_in(file, lineage)):
            documents.append(as_written(tokenizer, document))
            sources.append(file.source)
    owners = np.cumsum(document_starts(val.flags)[1:])
    names = list(by_source(files))
    # The validation text of a whole mixture, if there is any, is the headline by itself.
    given = [name for name in names if name not in train.sources]
    return HeldOut(
        documents=documents,
        sources=np.array(sources),
        # The end token stands for the line break that ends a document.
        sizes=np.array([len(scored_text(document).encode()) + 1 for document in documents]),
        targets=np.bincount(owners, val.flags[1:] & TARGET > 0),
        owners=owners,
        headline_sources=given or names,
        dropped=sum(file.documents for file in files) - len(documents),
    )
