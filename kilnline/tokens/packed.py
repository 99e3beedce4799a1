"""Packed, memory-mapped token files.

A split is two flat arrays: `SPLIT.tokens`, and `SPLIT.flags` with a byte for each token. Row i
reads `block_size` tokens from i * block_size and predicts the same span one token later.
"""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kilnline.core.errors import RESTORE, KilnlineError
from kilnline.core.formats import Format

TOKENS = Format("kilnline-tokens", 2)  # version 1 had no `sources`
TOKENS_FILE = "tokens.json"
START = 1  # a flag: this token begins a document
TARGET = 2  # a flag: this token is predicted, with a loss
IGNORED = -100  # the label of a token without a loss


class Span(NamedTuple):
    """Consecutive tokens and their flags."""

    tokens: np.ndarray
    flags: np.ndarray


class Source(NamedTuple):
    """The training rows of one corpus of a mixture."""

    first_row: int
    rows: int
    tokens: int  # without padding


def padding(size: int, pad_id: int) -> Span:
    return Span(np.full(size, pad_id), np.full(size, START, np.uint8))


def document_starts(flags: np.ndarray) -> np.ndarray:
    """Mark each document's first token. Padding is flagged as documents of one, and is left out."""
    starts = flags & START > 0
    return starts & ~np.append(starts[1:], True)


def token_type(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 2**16 else "<u4"


def write_token_files(
    folder: Path,
    splits: Mapping[str, Iterable[Span]],
    block_size: int,
    vocab_size: int,
    pad_id: int,
) -> dict[str, dict[str, int]]:
    """Write each split's files and the manifest, and return the counts of each split."""
    dtype = token_type(vocab_size)
    counts = {}
    for split, spans in splits.items():
        length = documents = targets = 0
        with (
            (folder / f"{split}.tokens").open("wb") as tokens,
            (folder / f"{split}.flags").open("wb") as flags,
        ):
            for span in spans:
                tokens.write(span.tokens.astype(dtype).tobytes())
                flags.write(span.flags.astype(np.uint8).tobytes())
                length += len(span.tokens)
                documents += int(np.count_nonzero(document_starts(span.flags)))
                targets += int(np.count_nonzero(span.flags & TARGET))
            rows = math.ceil((length - 1) / block_size)
            rest = padding(rows * block_size + 1 - length, pad_id)
            tokens.write(rest.tokens.astype(dtype).tobytes())
            flags.write(rest.flags.tobytes())
        counts[split] = {"rows": rows, "tokens": length, "documents": documents, "targets": targets}
    counts = dict(sorted(counts.items()))
    fields = {"block_size": block_size, "vocab_size": vocab_size, "dtype": dtype, "splits": counts}
    TOKENS.write(folder / TOKENS_FILE, fields)
    return counts


def record_sources(folder: Path, sources: Mapping[str, Source]) -> None:
    listed = {name: source._asdict() for name, source in sources.items()}
    TOKENS.write(folder / TOKENS_FILE, TOKENS.read(folder / TOKENS_FILE) | {"sources": listed})


class TokenFile:
    """One split of a token folder, mapped into memory."""

    def __init__(self, folder: Path, split: str) -> None:
        manifest = TOKENS.read(folder / TOKENS_FILE)
        self.block_size: int = manifest["block_size"]
        self.vocab_size: int = manifest["vocab_size"]
        self.rows: int = manifest["splits"][split]["rows"]
        self.targets: int = manifest["splits"][split]["targets"]
        sources = manifest.get("sources", {})
        self.sources = {name: Source(**fields) for name, fields in sources.items()}
        self.tokens = self._mapped(folder / f"{split}.tokens", manifest["dtype"])
        self.flags = self._mapped(folder / f"{split}.flags", "u1")

    def _mapped(self, path: Path, dtype: str) -> np.ndarray:
        expected = (self.rows * self.block_size + 1) * np.dtype(dtype).itemsize
        if path.stat().st_size != expected:
            raise KilnlineError(
                f"{path} has {path.stat().st_size} bytes, not {expected}. {RESTORE}"
            )
        return np.memmap(path, dtype, "r")

    def read(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Return the inputs, labels and positions of these rows, each as (rows, block_size).

        A position restarts at 0 where a document begins.
        """
        columns = np.arange(self.block_size + 1)
        at = rows[:, None] * self.block_size + columns
        tokens = self.tokens[at].astype(np.int64)
        flags = self.flags[at]
        starts = np.maximum.accumulate(np.where(flags & START, columns, 0), axis=1)
        return {
            "input_ids": np.ascontiguousarray(tokens[:, :-1]),
            "labels": np.where(flags[:, 1:] & TARGET, tokens[:, 1:], IGNORED),
            "positions": np.ascontiguousarray((columns - starts)[:, :-1]),
        }
