"""The documents in one row of a source: its conversation, or the text under `text.data.field`."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from kilnline.branches.text.data.corpus import Conversation
from kilnline.branches.text.data.settings import DataSettings
from kilnline.branches.text.sources.conversations import (
    CHAT_KEYS,
    Reading,
    is_turn_list,
    missing_half,
    read_row,
    read_turns,
)
from kilnline.branches.text.sources.keyed import usual_name
from kilnline.branches.text.sources.messages import ROLE_KEYS, is_role
from kilnline.branches.text.sources.plain_text import cell_documents
from kilnline.core.errors import Wording
from kilnline.core.text_files import Corrupt, Records, is_undecoded, whole_characters
from kilnline.core.unread import holds_text, unread_notes

OR_A_PAIR = Wording(" (for prompts and their responses, text.data.prompt_field and response_field)")
_TO_READ_IT = "to read it instead, set text.data.field"
_SPEAKER_KEYS = (*ROLE_KEYS, "speaker", "author", "sender")
_MOST_FIELDS_NAMED = 10
_MISSING = object()  # what a dotted path gives where a key is absent

Found = str | Corrupt | None  # a document, a fault in its place, or a null


def documents_of(rows: Records, settings: DataSettings, notes: Counter[str]) -> Records:
    """Yield each row's documents with its number, and count in `notes` what goes unread."""
    for number, row in rows:
        for found in _row_texts(row, settings, notes):
            if isinstance(found, str) and not isinstance(found, Conversation):
                for document in cell_documents(found, settings):
                    yield number, document
            else:
                yield number, found


def column_notes(name: str) -> list[str]:
    """Return what to note of a column of text that was not loaded. Metadata gets no note."""
    return unread_notes({name: "text"}, (), _TO_READ_IT)


def _row_texts(row: Any, settings: DataSettings, notes: Counter[str]) -> list[Found]:
    if isinstance(row, Corrupt):
        return [row]
    reading = read_row(row, settings)
    if reading is not None:
        return _counted(reading, notes)
    path = settings.field if isinstance(row, dict | list) else ""  # a row may be a bare text
    found: list[Found] = []
    has_turns = False
    for value in _values_at(row, path, settings):
        if is_turn_list(value, settings):
            has_turns = True
            found += _counted(read_turns(value, row, settings), notes)
        else:
            found.append(_as_text(value, row, settings))
    # A conversation names its own unread keys, and a corrupt row is counted as that.
    if not has_turns and not any(isinstance(text, Corrupt) for text in found):
        for note in dict.fromkeys(_unread_beside(row, path, "")):
            notes[note] += 1
    return found


def _counted(reading: Reading, notes: Counter[str]) -> list[Found]:
    notes.update(reading.notes)
    return reading.documents


def _values_at(value: Any, path: str, settings: DataSettings) -> Iterator[Any]:
    """Follow a dotted path. Where it passes through a list, each item gives a value."""
    if isinstance(value, list) and (path or not is_turn_list(value, settings)):
        for item in value or [None]:
            yield from _values_at(item, path, settings)
    elif not path or value is None:
        yield value
    elif isinstance(value, dict):
        key, rest = _first_step(value, path)
        yield from _values_at(value.get(key, _MISSING), rest, settings)
    else:
        yield _MISSING


def _first_step(record: dict[str, Any], path: str) -> tuple[str, str]:
    """Split a dotted path into its first key and the rest. A key may itself hold dots."""
    if path in record:
        return path, ""
    key, _, rest = path.partition(".")
    return key, rest


def _unread_beside(value: Any, path: str, inside: str) -> Iterator[str]:
    """Yield a note for each key with text that the dotted path passes by, at any of its levels."""
    if isinstance(value, list) and path:
        for item in value:
            yield from _unread_beside(item, path, inside)
    elif isinstance(value, dict) and path:
        key, rest = _first_step(value, path)
        if len(value) > 1:
            yield from unread_notes(value, (key,), _TO_READ_IT, inside)
        if rest:
            yield from _unread_beside(value.get(key), rest, _joined(inside, key))


def _as_text(value: Any, row: Any, settings: DataSettings) -> Found:
    if isinstance(value, bytes):
        text = value.decode(errors="surrogateescape")
        return Corrupt("its bytes are not UTF-8", "Store them so") if is_undecoded(text) else text
    if value is None or value != value:  # pandas writes a null as NaN
        return None
    if type(value) in (str, int, float):
        return whole_characters(str(value))
    return _no_text(row, settings)


def _no_text(row: Any, settings: DataSettings) -> Corrupt:
    """Say which of the row's keys do hold text."""
    fields = list(dict.fromkeys(_text_fields(row, "")))[:_MOST_FIELDS_NAMED]
    problem = f"no text under {settings.field!r}"
    fix = f"Set text.data.field to one of {', '.join(fields)}" if fields else "Correct it"
    if len(fields) > 1:
        fix += OR_A_PAIR
    half = missing_half(row, settings)
    if half:
        problem += f", and no {half!r}"
        fix += ", or add that"
    for key, value in row.items() if isinstance(row, dict) else ():
        advice = _turns_advice(key, value, settings)
        if advice:
            fix = Wording(
                f"{advice}. Or, to make each turn a plain document, {fix[0].lower()}{fix[1:]}"
            )
            break
    return Corrupt(problem, fix)


def _turns_advice(key: str, value: Any, settings: DataSettings) -> Wording | None:
    """Say how to read a list as a conversation, if it seems to be one in a form of its own."""
    if not (value and isinstance(value, list)) or is_turn_list(value, settings):
        return None
    turn = value[0]
    is_segment = isinstance(turn, dict) and isinstance(turn.get("label"), bool)  # as axolotl's
    if is_segment or (isinstance(turn, str) and usual_name(key) in CHAT_KEYS):
        return 'For a conversation, write each turn as in {"role": "user", "content": "Hello"}'
    names = [name for name in turn if holds_text(turn[name])] if isinstance(turn, dict) else []
    roles = [name for name in names if usual_name(name) in _SPEAKER_KEYS or is_role(turn[name])]
    others = [name for name in names if name not in roles]
    if not (roles and others):
        return None
    content = max(others, key=lambda name: len(str(turn[name])))
    return (
        f"For a conversation, set text.data.field to {key} and text.data.rename to "
        f"{{{roles[0]}: role, {content}: content}}"
    )


def _text_fields(value: Any, path: str) -> Iterator[str]:
    """Yield the dotted paths to text within a value, which itself lies at `path`."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _text_fields(item, _joined(path, key))
    elif isinstance(value, list) and not is_turn_list(value):
        for item in value[:1]:
            yield from _text_fields(item, path)
    elif path and isinstance(value, str | bytes | list):
        yield path


def _joined(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key
