"""Reading minimal pairs and multiple-choice questions, in the layouts that benchmarks come in."""

import itertools
import re
import string
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from kilnline.branches.text.sources.conversations import CHOICES_KEYS
from kilnline.branches.text.sources.documents import (
    COLUMNAR,
    JSON,
    TABLES,
    Extent,
)
from kilnline.core.columnar_files import columnar_records
from kilnline.core.errors import KilnlineError
from kilnline.core.files import list_files
from kilnline.core.json_files import json_records
from kilnline.core.locations import local_path
from kilnline.core.table_files import column_name, find_header, table_records
from kilnline.core.text_files import (
    Corrupt,
    Records,
    as_text,
    file_kind,
    naming_damage,
    numbered_lines,
    open_unpacked,
    whole_characters,
)

_PAIR_KEYS = (("sentence_good", "sentence_bad"), ("good", "bad"))
_QUESTION_KEYS = ("question", "prompt", "query", "goal", "ctx", "context")
_ANSWER_KEYS = ("answer", "label", "answerkey", "answer_key", "gold")
_GROUP_KEYS = ("group", "linguistics_term", "subject", "category", "uid")
_CHOICE_COLUMN = re.compile(r"(?:(?:choice|option|ending|sol)_?([a-z]|\d+)|([a-z]))")
_TITLE_LINES = 50


class Question(NamedTuple):
    """A minimal pair is a question without any text, whose first choice is right."""

    text: str
    choices: list[str]
    answer: int
    group: str


class _BadRow(Exception):
    """What is wrong, and the fix."""


def read_questions(location: str, *, pairs: bool) -> list[Question]:
    """Of a file, or of all such files in a folder. No row is skipped."""
    source, kinds = local_path(location), (*JSON, *TABLES, *COLUMNAR)
    assert source is not None
    files = [file for file in list_files(source) if file_kind(file) in kinds]
    questions = []
    for file in files:
        extent = Extent(file, str(PurePosixPath(location, *file.relative_to(source).parts)))
        for number, record in _records(extent, pairs):
            try:
                questions.append(_parsed(record, pairs))
            except _BadRow as error:
                raise KilnlineError(f"{extent.place(number)}: {error}.") from None
    if not questions:
        fix = "Add some" if files else f"Give a file that ends in {', '.join(kinds)}"
        raise KilnlineError(f"{location} holds no rows. {fix}.")
    return questions


def _records(extent: Extent, pairs: bool) -> Records:
    kind = file_kind(extent.path)
    with naming_damage(extent.name):
        if kind in COLUMNAR:
            yield from columnar_records(extent.path, extent.name)
            return
        with open_unpacked(extent.path) as stream:
            text = as_text(stream)
            if kind in JSON:
                yield from json_records(text, extent.name)
                return
            lines = numbered_lines(text, extent.name)
            top = list(itertools.islice(lines, _TITLE_LINES))
            wanted = _PAIR_KEYS if pairs else tuple(itertools.product(_QUESTION_KEYS, _ANSWER_KEYS))
            header = next(filter(None, (find_header(top, _key, one) for one in wanted)), None)
            if header is None:
                names = " and ".join(wanted[0])
                raise KilnlineError(f"{extent.name}: no header names the columns {names}. Add one.")
            yield from table_records(itertools.chain(top[header.line :], lines), header)


def _key(name: str) -> str:
    return re.sub(r"[ -]", "_", column_name(name))


def _parsed(record: Any, pairs: bool) -> Question:
    if isinstance(record, Corrupt):
        raise _BadRow(f"{record.problem}. {record.fix}")
    row = {_key(key): one for key, one in record.items()} if isinstance(record, dict) else {}
    group = next((str(row[key]).strip() for key in _GROUP_KEYS if row.get(key)), "")
    if pairs:
        keys = next((pair for pair in _PAIR_KEYS if set(pair) <= set(row)), None)
        if keys is None:
            raise _BadRow(f"{_found(row)}. A minimal pair needs {' and '.join(_PAIR_KEYS[0])}")
        return Question("", [_text(row[key], key) for key in keys], 0, group)
    asked, answered = (
        next((key for key in keys if key in row), None) for keys in (_QUESTION_KEYS, _ANSWER_KEYS)
    )
    labels, choices = _choices(row)
    if not (asked and answered and len(choices) > 1):
        raise _BadRow(
            f"{_found(row)}. A question needs question, answer, and two or more choices: a list "
            "under choices, or columns A, B and so on"
        )
    text = _text(row[asked], asked)
    if asked != "context" and isinstance(row.get("context"), str) and row["context"].strip():
        text = f"{_text(row['context'], 'context')}\n{text}"
    choices = [_text(one, "a choice") for one in choices]
    return Question(text, choices, _answer(row[answered], labels, choices), group)


def _choices(row: dict[str, Any]) -> tuple[list[str], list[Any]]:
    """The labels that the file gives them, if any, and the choices."""
    match next((row[key] for key in CHOICES_KEYS if key in row), None):
        case {"text": list(texts), "label": list(labels)} if len(texts) == len(labels):  # ARC's
            return [*map(str, labels)], texts
        case dict(labelled):
            return [*labelled], [*labelled.values()]
        case list(texts):
            return [], texts
    columns = dict(sorted(_choice_columns(row), key=lambda pair: (len(pair[0]), pair[0])))
    # Beside numbered columns, an answer counts from 0 in some benchmarks and from 1 in others.
    return [label for label in columns if label.isalpha()], [*columns.values()]


def _choice_columns(row: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        if (found := _CHOICE_COLUMN.fullmatch(key)) and value is not None and str(value).strip():
            yield found[1] or found[2], value


def _answer(value: Any, labels: list[str], choices: list[str]) -> int:
    """A number is a position. Text may be a label, a choice itself, or a position too."""
    place = "label" if labels else "position, counting from 0, or its letter"
    fix = f"Give the right choice's {place}, or its text"
    if type(value) in (int, float) and value in range(len(choices)) and str(value) not in labels:
        return int(value)
    text, own = str(value).strip(), [label.lower() for label in labels]
    if text.lower() in own:
        return own.index(text.lower())
    readings = {at for at, choice in enumerate(choices) if choice == text}
    if not labels:
        names = enumerate(zip(string.ascii_lowercase, choices, strict=False))
        readings |= {at for at, (letter, _) in names if text.lower() in (letter, str(at))}
    if not readings or not isinstance(value, str):
        raise _BadRow(f"the answer {value!r:.60} is none of its {len(choices)} choices. {fix}")
    if len({choices[at] for at in readings}) > 1:
        raise _BadRow(
            f"the answer {text!r} is the text of one choice and the place of another. Give the "
            "right choice's letter, or in JSON its position as a number"
        )
    return min(readings)


def _text(value: Any, name: str) -> str:
    if type(value) not in (str, int, float) or value != value or not str(value).strip():
        raise _BadRow(f"{name} holds no text. Fill it in, or remove the row")
    if isinstance(text := whole_characters(str(value).strip()), Corrupt):
        raise _BadRow(f"{text.problem}. {text.fix}")
    return text


def _found(row: dict[str, Any]) -> str:
    return f"the row has {', '.join(row)[:200] or 'no keys'}"
