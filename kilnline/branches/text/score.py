"""`kilnline score` for text: bits per byte of any models on any corpus."""

import math
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from kilnline.branches.text.data.corpus import Conversation, scored_text
from kilnline.branches.text.data.lineage import lineage_of_model
from kilnline.branches.text.data.settings import DataSettings
from kilnline.branches.text.data.unseen import as_document
from kilnline.branches.text.likelihood import altered_texts, continuations, total_losses
from kilnline.branches.text.questions import Question, read_questions
from kilnline.branches.text.settings import QuestionSettings
from kilnline.branches.text.sources.listing import source_files
from kilnline.branches.text.sources.reading import read_texts
from kilnline.branches.text.tokenize import as_written
from kilnline.core.errors import KilnlineError
from kilnline.core.unread import print_notes
from kilnline.lm.locate import find_model
from kilnline.scoring.bootstrap import interval, resampled_means
from kilnline.scoring.evaluation import Cell, Table
from kilnline.scoring.finite import perplexity
from kilnline.scoring.lineage import Lineage
from kilnline.scoring.seen_text import seen_documents
from kilnline.tokens.chat import Encoded, chat_format

_FEWEST_DOCUMENTS = 4  # with fewer, resampling says nothing about noise
# The readers' messages name params, which this command takes as flags.
_AS_FLAGS = {
    "set text.data.skip_corrupt to true": "add --data skip_corrupt=true",
    "set text.data.flatten_turns to true": "add --data flatten_turns=true",
    "set text.evaluate.answers_from to 0 or 1": "add --data answers_from=0 or answers_from=1",
    "text.evaluate.rename": "--data 'rename={KEY: NAME}'",
    "text.data.rename": "--data 'rename={KEY: NAME}'",
    "et text.data.": "et (with --data KEY=VALUE) ",
    "text.data.": "",
}


class Costs(NamedTuple):
    """What a model makes of a corpus. The arrays have a value for each document."""

    bits: np.ndarray
    sizes: np.ndarray  # in bytes
    tokens: int
    trained_on: int | None  # how many of the documents; None if that cannot be known


def read_corpus(location: str, settings: DataSettings) -> list[str]:
    """Return every document of a file or folder, read as ingest reads them."""
    try:
        with _speaking_of_flags() as notes:
            files = source_files(location, "TEXT", settings, notes, [])
            documents = list(read_texts(files, settings, notes))
    except KilnlineError as error:
        if "no text under" not in str(error) and "no header names" not in str(error):
            raise
        hint = "For a test, add --task minimal-pairs or --task multiple-choice."
        raise KilnlineError(f"{error} {hint}") from None
    if not documents:
        raise KilnlineError(f"{location} holds no text. Check the path.")
    return documents


def read_test(location: str, settings: QuestionSettings, *, pairs: bool) -> list[Question]:
    with _speaking_of_flags() as notes:
        return read_questions(location, pairs=pairs, settings=settings, notes=notes)


@contextmanager
def _speaking_of_flags() -> Iterator[Counter[str]]:
    """Give a counter for notes and print them at the end. Both they and errors name flags."""
    notes = Counter[str]()
    try:
        yield notes
    except KilnlineError as error:
        raise KilnlineError(_with_flags(str(error))) from None
    print_notes({_with_flags(note): count for note, count in notes.items()})


def _with_flags(message: str) -> str:
    for key, flag in _AS_FLAGS.items():
        message = message.replace(key, flag)
    return message


def costs_of(
    name: str, model: Any, tokenizer: Tokenizer, documents: Sequence[str], context: int
) -> Costs:
    """Score each document on its own.

    No end token is scored after plain text, since each model has its own idea of a document. The
    token that ends a conversation's last response is, and counts as one byte.
    """
    with _speaking_of_flags() as notes:
        encoded = _encoded(tokenizer, documents, notes)
    sizes = []
    for document in documents:
        size = len(scored_text(as_written(tokenizer, document)).encode())
        sizes.append(size + 1 if isinstance(document, Conversation) else size)
    altered = altered_texts(tokenizer, documents)
    if altered:
        print(
            f"warning: the tokenizer of {name} does not give {altered:,} of {len(documents):,} "
            "documents back exactly, so its score is better than it should be",
            file=sys.stderr,
        )
    nats = total_losses(model, encoded, context, name, shown=True)
    tokens = sum(sum(text.is_scored) for text in encoded)
    return Costs(nats / math.log(2), np.array(sizes), tokens, _trained_on(name, documents))


def _encoded(tokenizer: Tokenizer, documents: Sequence[str], notes: Counter[str]) -> list[Encoded]:
    plain = [("", text) for text in documents if not isinstance(text, Conversation)]
    encoded_texts = iter(continuations(tokenizer, plain))  # in one batch, which is faster
    encoded = []
    for document in documents:
        if isinstance(document, Conversation):
            encoded.append(chat_format(tokenizer).encode(document.turns, document.variables, notes))
        else:
            encoded.append(next(encoded_texts))
    return encoded


def _trained_on(name: str, documents: Sequence[str]) -> int | None:
    """Count the documents that a model was trained on, or return None if that is unknown.

    They are scored all the same, since every model must get the text that was asked for.
    """
    folder, commit = find_model(name, "text", "MODEL")
    lineage = Lineage(unknown=[name]) if commit else lineage_of_model(folder, name)
    count = int(seen_documents([as_document(text) for text in documents], lineage.records).sum())
    if count:
        print(
            f"warning: {name} was trained on {count:,} of {len(documents):,} documents, so its "
            "score is better than it would be on new text",
            file=sys.stderr,
        )
    return None if lineage.unknown and not count else count


def summarise(costs: Mapping[str, Costs]) -> tuple[dict[str, dict[str, Any]], Table]:
    """Return each model's scores, and their table.

    Later models are compared with the first, document by document.
    """
    first = next(iter(costs.values()))
    columns = ["model", "bits per byte", "95% interval", "loss", "tokens"]
    if len(costs) > 1:
        columns += ["minus the first", "95% interval"]
    scores = {}
    rows = []
    for name, cost in costs.items():
        own = _scores(cost)
        row: list[Cell] = [name, own["bits_per_byte"], _interval_text(own, "bits_per_byte")]
        row += [own["loss"], cost.tokens]
        if cost is not first:
            # Two chat templates may keep different parts of a conversation.
            bits = cost.bits * (first.sizes / cost.sizes)
            own |= _estimate("difference", bits - first.bits, first.sizes)
            row += [own["difference"], _interval_text(own, "difference")]
        elif len(costs) > 1:
            row += [None, None]
        scores[name] = own
        rows.append(row)
    title = f"{len(first.sizes):,} documents, {first.sizes.sum():,} bytes"
    return scores, Table(title, columns, rows)


def _scores(cost: Costs) -> dict[str, Any]:
    loss = float(cost.bits.sum() * math.log(2) / max(cost.tokens, 1))
    return _estimate("bits_per_byte", cost.bits, cost.sizes) | {
        "loss": loss,
        "perplexity": perplexity(loss),
        "tokens": cost.tokens,
        "bytes": int(cost.sizes.sum()),
        "documents": len(cost.sizes),
        "trained_on_documents": cost.trained_on,
    }


def _estimate(name: str, bits: np.ndarray, sizes: np.ndarray) -> dict[str, Any]:
    """Return bits per byte under `name`, with its 95% interval if there are enough documents."""
    is_enough = len(sizes) >= _FEWEST_DOCUMENTS
    low, high = interval(resampled_means(bits / sizes, sizes)) if is_enough else (None, None)
    return {name: float(bits.sum() / sizes.sum()), f"{name}_low": low, f"{name}_high": high}


def _interval_text(scores: Mapping[str, Any], name: str) -> str | None:
    low = scores[f"{name}_low"]
    high = scores[f"{name}_high"]
    return None if low is None else f"{low:.3f} to {high:.3f}"
