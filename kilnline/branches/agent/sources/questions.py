"""Questions and answers for the prompts, from a file or a Hub data set."""

import itertools
import json
import sys
from collections import Counter
from typing import Any

from kilnline.branches.agent.data.settings import DataSettings
from kilnline.branches.agent.sources.tables import open_rows
from kilnline.core.errors import KilnlineError, Wording
from kilnline.core.table_files import column_name
from kilnline.core.text_files import Corrupt, whole_characters
from kilnline.core.unread import print_notes, unread_notes

_COLUMNS = ("question", "answer")
_UNREAD_FIX = Wording("to have it read, make it part of `question` or `answer`")


def read_questions(settings: DataSettings) -> tuple[list[list[str]], str]:
    """Return [question, answer] pairs, and a sentence on where they came from."""
    if settings.questions is None:
        return [], ""
    origin, rows = open_rows(settings.questions, settings, _COLUMNS)
    pairs = []
    notes = Counter[str]()
    for place, row in itertools.islice(rows, settings.max_questions):
        if isinstance(row, Corrupt):
            raise row.at(place)
        cells = row.items() if isinstance(row, dict) else ()
        fields = {column_name(key): cell for key, cell in cells}
        pairs.append([_text(fields, column, place) for column in _COLUMNS])
        notes.update(unread_notes(fields, _COLUMNS, _UNREAD_FIX))
    print_notes(notes, "warning: agent.data.questions: ")
    if not pairs:
        raise KilnlineError(f"agent.data.questions: {origin} holds no questions. Add some.")
    limit = settings.max_characters
    cut = sum(len(text) > limit for pair in pairs for text in pair)
    if cut:
        print(f"{cut:,} texts were cut at agent.data.max_characters ({limit})", file=sys.stderr)
    sentence = f" Prompts draw on {len(pairs):,} questions from {origin}."
    return [[text[:limit] for text in pair] for pair in pairs], sentence


def _text(fields: dict[str, Any], column: str, place: str) -> str:
    """Return a cell as one line, so that it cannot pose as a case's evidence."""
    value = fields.get(column)
    is_number = isinstance(value, int | float) and value == value  # pandas's null is NaN
    text = json.dumps(value) if is_number else value
    if not isinstance(text, str) or not text.strip():
        raise KilnlineError(
            f"{place}: no text under {column!r}. Give each row a question and an answer."
        )
    checked = whole_characters(text)
    if isinstance(checked, Corrupt):
        raise checked.at(place)
    return " ".join(text.split())
