"""`kilnline score` for text: bits per byte of any models on any corpus."""

import math
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from kilnline.branches.text.data.corpus import Conversation, scored_text
from kilnline.branches.text.data.settings import DataSettings
from kilnline.branches.text.data.unseen import as_document
from kilnline.branches.text.likelihood import altered_texts, continuations, total_losses
from kilnline.branches.text.sources.listing import source_files
from kilnline.branches.text.sources.reading import read_texts
from kilnline.core.errors import KilnlineError
from kilnline.lm.locate import find_model
from kilnline.scoring.bootstrap import interval, resampled_means
from kilnline.scoring.evaluation import Cell, Table
from kilnline.scoring.finite import perplexity
from kilnline.scoring.lineage import Lineage, read_lineage
from kilnline.scoring.seen_text import seen_documents
from kilnline.tokens.chat import ChatFormat

_FEWEST_DOCUMENTS = 4  # with fewer, resampling says nothing about noise
_AS_FLAGS = {
    "set text.data.skip_corrupt to true": "add --data skip_corrupt=true",
    "et text.data.": "et (with --data KEY=VALUE) ",
    "text.data.": "",
}


class Costs(NamedTuple):
    """Of each document."""

    bits: np.ndarray
    sizes: np.ndarray  # in bytes
    tokens: int
    trained_on: int | None  # how many of the documents; None if that cannot be known


def read_corpus(location: str, settings: DataSettings) -> list[str]:
    """Every document of a file or folder, read as ingest reads them."""
    notes = Counter[str]()
    try:
        documents = list(
            read_texts(source_files(location, "TEXT", settings, notes, []), settings, notes)
        )
    except KilnlineError as error:
        message = str(error)
        for key, flag in _AS_FLAGS.items():
            message = message.replace(key, flag)
        if "no text under" in message or "no header names" in message:
            message += " For a test, add --task minimal-pairs or --task multiple-choice."
        raise KilnlineError(message) from None
    for note, count in (+notes).items():
        print(f"{note}: {count:,}", file=sys.stderr)
    if not documents:
        raise KilnlineError(f"{location} holds no text. Check the path.")
    return documents


def costs_of(
    name: str, model: Any, tokenizer: Tokenizer, documents: Sequence[str], context: int
) -> Costs:
    """No end token is scored after plain text, since each model has its own idea of a document."""
    plain = [("", one) for one in documents if not isinstance(one, Conversation)]
    texts, chat = iter(continuations(tokenizer, plain)), None
    encoded, sizes = [], []
    for document in documents:
        if is_chat := isinstance(document, Conversation):
            chat = chat or ChatFormat(tokenizer)
            encoded.append(chat.encode(document.turns))
        else:
            encoded.append(next(texts))
        sizes.append(len(scored_text(document).encode()) + is_chat)  # the turn's end is a byte
    if altered := altered_texts(tokenizer, documents):
        print(
            f"warning: the tokenizer of {name} does not give {altered:,} of {len(documents):,} "
            "documents back exactly, so its score is better than it should be",
            file=sys.stderr,
        )
    nats = total_losses(model, encoded, context, name, shown=True)
    tokens = sum(sum(one.is_scored) for one in encoded)
    return Costs(nats / math.log(2), np.array(sizes), tokens, _trained_on(name, documents))


def _trained_on(name: str, documents: Sequence[str]) -> int | None:
    """They are scored all the same, since every model must get the text that was asked for."""
    folder, commit = find_model(name, "text", "MODEL")
    lineage = Lineage(unknown=[name]) if commit else read_lineage(folder, name)
    count = int(seen_documents([as_document(text) for text in documents], lineage.records).sum())
    if count:
        print(
            f"warning: {name} was trained on {count:,} of {len(documents):,} documents, so its "
            "score is better than it would be on new text",
            file=sys.stderr,
        )
    return None if lineage.unknown and not count else count


def summarise(costs: Mapping[str, Costs]) -> tuple[dict[str, dict[str, Any]], Table]:
    """Later models are compared with the first, document by document."""
    first, scores = next(iter(costs.values())), {}
    rows: list[list[Cell]] = []
    for name, (bits, sizes, tokens, trained_on) in costs.items():
        loss = float(bits.sum() * math.log(2) / max(tokens, 1))
        scores[name] = one = _estimate("bits_per_byte", bits, sizes)
        one |= {"loss": loss, "perplexity": perplexity(loss), "tokens": tokens}
        one |= {"bytes": int(sizes.sum()), "documents": len(sizes)}
        one["trained_on_documents"] = trained_on
        rows.append([name, one["bits_per_byte"], _spelt(one, "bits_per_byte"), loss, tokens])
        if bits is not first.bits:
            one |= _estimate("difference", bits - first.bits, sizes)
            rows[-1] += [one["difference"], _spelt(one, "difference")]
        elif len(costs) > 1:
            rows[-1] += [None, None]
    columns = ["model", "bits per byte", "95% interval", "loss", "tokens"]
    columns += ["minus the first", "95% interval"] * (len(costs) > 1)
    title = f"{len(first.sizes):,} documents, {first.sizes.sum():,} bytes"
    return scores, Table(title, columns, rows)


def _estimate(name: str, bits: np.ndarray, sizes: np.ndarray) -> dict[str, Any]:
    is_enough = len(sizes) >= _FEWEST_DOCUMENTS
    low, high = interval(resampled_means(bits / sizes, sizes)) if is_enough else (None, None)
    return {name: float(bits.sum() / sizes.sum()), f"{name}_low": low, f"{name}_high": high}


def _spelt(scores: Mapping[str, Any], name: str) -> str | None:
    low, high = scores[f"{name}_low"], scores[f"{name}_high"]
    return None if low is None else f"{low:.3f} to {high:.3f}"
