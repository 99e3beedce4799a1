"""The one rule for rows: a key that holds text and that no reader takes is named, with its count.

A reader asks `unread_notes` about each row and counts the notes in a `Counter`. A note is its own
final wording, so the counters of several shards simply add up, and can be stored as JSON.
"""

import re
import sys
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

# Keys that say which row this is or where it came from, in any format. `is_metadata` adds the
# keys that end as an identifier or an address does.
METADATA = frozenset(
    {
        *("id", "idx", "index", "ind", "uid", "uuid", "guid", "hash", "url", "source", "dataset"),
        *("split", "license", "licence", "language", "lang", "date", "timestamp", "created_at"),
        *("meta", "metadata", "__index_level_0__"),
    }
)
_METADATA_ENDINGS = ("_id", "_ids", "_url", "_hash")
_UNREAD = ", which is not read ("  # in every note about a key
_LONGEST_KEY = 60  # characters
_MOST_NAMED = 20
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*", re.IGNORECASE)


def holds_text(value: Any) -> bool:
    """Whether there are words in a value, or anywhere inside it.

    A number does not count even as a string, since a table's cells are all strings.
    """
    if isinstance(value, str):
        return bool(value.strip()) and not _NUMBER.fullmatch(value)
    if isinstance(value, Mapping):
        return any(holds_text(item) for item in value.values())
    if isinstance(value, list | tuple):
        return any(holds_text(item) for item in value)
    return False


def unread_notes(
    row: Mapping[Any, Any], known: Collection[str], fix: str, inside: str = ""
) -> list[str]:
    """Return a note for each key of `row` that holds text and is not among `known`.

    `known` has the keys that were read and the format's own metadata, in any case. `fix` names the
    setting that maps such a key, as in "to read it, set text.data.field". For an object within a
    row, `inside` is the key that it lies under.
    """
    lowered = {key.lower() for key in known}
    notes = []
    for key, value in row.items():
        name = str(key).lower()
        if name in lowered or is_metadata(name) or not holds_text(value):
            continue
        path = f"{inside}.{key}" if inside else str(key)
        notes.append(unread_note(path, fix))
    return notes


def unread_note(key: str, fix: str, subject: str = "rows with text under") -> str:
    """Return the note for one key, for a reader that knows by other means that it goes unread."""
    return f"{subject} {key[:_LONGEST_KEY]!r}{_UNREAD}{fix})"


def shortened(notes: Mapping[str, int]) -> dict[str, int]:
    """Return the notes to show. Where each row has keys of its own, only the commonest are named.

    Notes about anything else pass through.
    """
    unread = Counter({note: count for note, count in notes.items() if _UNREAD in note})
    rare = {note for note, _ in unread.most_common()[_MOST_NAMED:]}
    shown = {note: count for note, count in notes.items() if count and note not in rare}
    if rare:
        shown["more keys that hold text and are not read"] = len(rare)
    return shown


def print_notes(notes: Mapping[str, int], prefix: str = "") -> None:
    """Print each note once, with its count, on standard error."""
    for note, count in shortened(notes).items():
        print(f"{prefix}{note}: {count:,}", file=sys.stderr)


def is_metadata(name: str) -> bool:
    return name in METADATA or name.endswith(_METADATA_ENDINGS)
