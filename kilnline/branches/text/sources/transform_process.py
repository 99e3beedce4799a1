"""The process that applies `text.data.transform` to one shard. `transform.py` starts it."""

import pickle
import random
import sys
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kilnline.branches.text.data.corpus import (
    ENDING,
    Conversation,
    CorpusFile,
    create_part,
    documents_in,
    scored_text,
    stored_line,
)
from kilnline.branches.text.data.settings import DataSettings
from kilnline.branches.text.sources import notes as noted
from kilnline.branches.text.sources.plain_text import cut_to_length
from kilnline.core.errors import KilnlineError, Wording, advice, run_reporting_errors
from kilnline.core.files import write_json
from kilnline.core.plugins import load_plugin, require_tracked_imports
from kilnline.core.processes import exit_with_parent
from kilnline.core.text_files import Corrupt, whole_characters
from kilnline.scoring.seen_text import HeldOutText

KEY = "text.data.transform"
RESULT_FILE = "result.json"
_QUOTED_CHARACTERS = 80  # of a document, in an error


class Order(NamedTuple):
    settings: DataSettings
    files: list[CorpusFile]
    held_out: list[CorpusFile]
    tracked_code: list[str]  # the files in the stage's fingerprint, if it runs as a stage
    seed: int


def transform_files(order: Order, folder: Path) -> dict[str, Any]:
    """Write each file again, as the transform leaves it. One that is left empty is not listed."""
    # A transform that samples, without a generator of its own, then repeats its choices.
    random.seed(order.seed)
    np.random.seed(order.seed)
    transform = _Transform(order)
    written = []
    for number, file in enumerate(order.files):
        lines = []
        for document in file.read():
            lines += [stored_line(kept).encode() for kept in transform.apply(document)]
        if not lines:
            continue
        name = f"{number}{ENDING}"
        with create_part(folder / name) as part:
            part.write(b"".join(lines))
        written.append([name, len(lines), sum(map(len, lines))])
    if order.tracked_code:
        require_tracked_imports(set(order.tracked_code))
    return {"files": written, "notes": transform.notes}


class _Transform:
    def __init__(self, order: Order) -> None:
        assert order.settings.transform
        self._plugin = load_plugin(order.settings.transform, KEY)
        self._settings = order.settings
        self._held_out = HeldOutText(map(scored_text, documents_in(order.held_out)))
        self.notes = Counter[str]()

    def apply(self, document: str) -> list[str]:
        """Return what takes a document's place: nothing, itself, or new text cut to length."""
        text = self._call(document)
        if text is None or not text.strip():
            self.notes[noted.TRANSFORM_DROPPED] += 1
            return []
        if text == document:
            self.notes[noted.TRANSFORM_KEPT] += 1
            return [document]
        if isinstance(document, Conversation):
            raise self._plugin.error(
                f"changed a conversation, which it may only keep or drop.{_naming(document)} "
                "Return such text as it came, or set text.data.chat to false to train on "
                "conversations as plain text."
            )
        # Held-out text must stay as it is, so it is the training document that goes.
        if self._held_out.is_gained(document, text):
            self.notes[noted.TRANSFORM_LEAKED] += 1
            return []
        self.notes[noted.TRANSFORM_CHANGED] += 1
        return [cut for cut in cut_to_length(text, self._settings.max_characters) if cut.strip()]

    def _call(self, document: str) -> str | None:
        try:
            text = self._plugin(str(document), **self._settings.options)
        except KilnlineError as error:
            raise KilnlineError(
                f"{error}\n{KEY} gets each training document, and text.data.options as keywords."
                f"{_naming(document)}"
            ) from None
        if text is None:
            return None
        if not isinstance(text, str):
            raise self._plugin.error(
                f"returned {text!r:.40}, which is no text.{_naming(document)} Return the text to "
                "train on, or None to drop the document."
            )
        if isinstance(whole_characters(text), Corrupt):
            raise self._plugin.error(
                f"returned text with half a surrogate pair.{_naming(document)} Remove that."
            )
        return str(text)


def _naming(document: str) -> Wording:
    return f" The document begins {document[:_QUOTED_CHARACTERS]!r}."


def main() -> None:
    exit_with_parent()
    folder = Path(sys.argv[1])
    order = pickle.load(sys.stdin.buffer)
    try:
        result = transform_files(order, folder)
    except Exception as error:
        message = advice(error)
        if message is None:
            raise
        result = {"error": message}
    write_json(folder / RESULT_FILE, result)


if __name__ == "__main__":
    sys.exit(run_reporting_errors(main))
