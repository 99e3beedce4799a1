"""Reading files of minimal pairs and of multiple-choice questions. No row is skipped."""

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from kilnline.branches.text.question_rows import (
    ANSWER_KEYS,
    QUESTION_KEYS,
    Asked,
    no_such_choice,
    read_asked,
    required_text,
)
from kilnline.branches.text.settings import QuestionSettings
from kilnline.branches.text.sources.keyed import BadRow, Keyed, usual_name
from kilnline.core.errors import KilnlineError, Wording
from kilnline.core.files import list_files
from kilnline.core.locations import local_path
from kilnline.core.row_files import ROW_KINDS, TABLES, file_rows
from kilnline.core.table_files import TITLE_LINES, column_name, find_header
from kilnline.core.text_files import (
    Corrupt,
    as_text,
    file_kind,
    naming_damage,
    numbered_lines,
    open_unpacked,
)
from kilnline.core.unread import print_notes

_PAIR_KEYS = (("sentence_good", "sentence_bad"), ("good", "bad"))
_GROUP_KEYS = ("group", "linguistics_term", "subject", "category", "uid")
# What benchmarks document beside their questions: other forms of them, and notes on their making.
_METADATA = (
    *_GROUP_KEYS,
    *ANSWER_KEYS,
    *("activity_label", "ctx_a", "ctx_b", "split_type", "question_concept", "mc2_targets", "src"),
    *("sent1", "sent2", "gold_source", "fold_ind", "qid", "link", "dialect", "ds", "field"),
    *("one_prefix_prefix", "one_prefix_word_good", "one_prefix_word_bad", "two_prefix_word"),
    *("two_prefix_prefix_good", "two_prefix_prefix_bad", "dependency_prefix"),
)
_TO_READ_IT = Wording("text.evaluate.rename can give it a usual name, such as context")
_ANSWERS_FROM = "text.evaluate.answers_from"
_EXAMPLE_ROWS = 3  # a test of up to so many rows is only an example, as the manual's is


class Question(NamedTuple):
    """A minimal pair is a question without any text, whose first choice is right."""

    text: str
    choices: list[str]
    answer: int
    group: str


class _Row(NamedTuple):
    place: str
    asked: Asked
    group: str


def read_questions(
    location: str,
    *,
    pairs: bool,
    settings: QuestionSettings | None = None,
    notes: Counter[str] | None = None,
) -> list[Question]:
    """Read a file, or all such files in a folder. Without `notes` to count in, they are printed."""
    settings = settings or QuestionSettings()
    source = local_path(location)
    assert source is not None
    files = [file for file in list_files(source) if file_kind(file) in ROW_KINDS]
    counted = Counter[str]() if notes is None else notes
    questions = []
    for file in files:
        name = str(PurePosixPath(location, *file.relative_to(source).parts))
        rows = list(_rows(file, name, pairs, settings, counted))
        questions += _answered(rows, name, settings, counted, is_alone=len(files) == 1)
    if not questions:
        fix = "Add some" if files else f"Give a file that ends in {', '.join(ROW_KINDS)}"
        raise KilnlineError(f"{location} holds no rows. {fix}.")
    if notes is None:
        print_notes(counted, f"{location}: ")
    return questions


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except BadRow as error:
        raise KilnlineError(f"{place}: {error}.") from None


def _rows(
    file: Path, name: str, pairs: bool, settings: QuestionSettings, notes: Counter[str]
) -> Iterator[_Row]:
    needed = _header_names(file, name, pairs, settings) if file_kind(file) in TABLES else ()
    for place, record in file_rows(file, name, needed):
        if isinstance(record, Corrupt):
            raise KilnlineError(f"{place}: {record.problem}. {record.fix}.")
        row = Keyed(record if isinstance(record, dict) else {}, settings.rename)
        with _at(place):
            asked = _read_pair(row) if pairs else read_asked(row)
        group = next((str(row.peek(key)).strip() for key in _GROUP_KEYS if row.peek(key)), "")
        notes.update(row.unread(_METADATA, _TO_READ_IT))
        yield _Row(place, asked, group)


def _header_names(file: Path, name: str, pairs: bool, settings: QuestionSettings) -> list[str]:
    """Return two columns by which a table's header is known, as the table names them."""
    with naming_damage(name), open_unpacked(file) as stream:
        top = _top_lines(as_text(stream), name)
    renamed = {usual_name(own): usual_name(usual) for own, usual in settings.rename.items()}

    def usual(cell: str) -> str:
        key = usual_name(column_name(cell))
        return renamed.get(key, key)

    wanted = _PAIR_KEYS if pairs else tuple(itertools.product(QUESTION_KEYS, ANSWER_KEYS))
    for keys in wanted:
        header = find_header(top, usual, keys)
        if header:
            cells = dict(top)[header.line].split(header.separator)
            return [column_name(cell) for cell in cells if usual(cell) in keys]
    raise KilnlineError(
        f"{name}: no header names the columns {' and '.join(wanted[0])}. Add one, or give its "
        "columns those names with text.evaluate.rename."
    )


def _top_lines(text: IO[str], name: str) -> list[tuple[int, str]]:
    return list(itertools.islice(numbered_lines(text, name), TITLE_LINES))


def _read_pair(row: Keyed) -> Asked:
    keys = next((pair for pair in _PAIR_KEYS if row.has(*pair)), None)
    if keys is None:
        raise BadRow(
            f"the row has {row.described()}",
            f"A minimal pair needs {' and '.join(_PAIR_KEYS[0])}. Give other keys those names "
            "with text.evaluate.rename",
        )
    sentences = [required_text(row.take(key), key) for key in keys]
    return Asked("", sentences, answer=0, number=None, first_number=None, is_listed=False)


def _answered(
    rows: list[_Row], name: str, settings: QuestionSettings, notes: Counter[str], *, is_alone: bool
) -> list[Question]:
    """Return a file's questions, once it is settled where its numbered answers start."""
    numbered = [row for row in rows if row.asked.number is not None]
    is_example = is_alone and len(rows) <= _EXAMPLE_ROWS
    first = _first_number(numbered, name, settings, notes, is_example) if numbered else 0
    questions = []
    for place, asked, group in rows:
        is_stated = settings.answers_from is not None or asked.first_number is not None
        with _at(place):
            answer = _right_choice(asked, first, is_stated)
        questions.append(Question(asked.text, asked.choices, answer, group))
    return questions


def _first_number(
    rows: list[_Row], name: str, settings: QuestionSettings, notes: Counter[str], is_example: bool
) -> int:
    """Return whether a file's answers count from 0 or from 1, or refuse it if nothing tells.

    An answer of 0 shows the first, and one that equals the number of its choices the second.
    """
    if settings.answers_from is not None:
        return settings.answers_from
    documented = rows[0].asked.first_number
    if documented is None:  # a string that is a choice's text need be no position
        rows = [row for row in rows if row.asked.answer is None]
    if not rows:
        return 0
    for place, asked, _ in rows:
        if asked.number not in range(len(asked.choices) + 1):
            with _at(place):
                raise no_such_choice(asked.number, len(asked.choices))
    from_zero = next((row.place for row in rows if row.asked.number == 0), None)
    from_one = next((row.place for row in rows if row.asked.number == len(row.asked.choices)), None)
    if from_zero and from_one:
        raise KilnlineError(
            f"{from_one}: the answer counts from 1, but at {from_zero} it counts from 0. Correct "
            "one of them."
        )
    if from_zero:
        return 0
    if documented is None:
        _require_positions(rows, name)
    if from_one or documented == 1:
        notes[Wording("questions whose answers are read as counting from 1")] += len(rows)
        return 1
    if documented is None:
        _require_usual_layout(rows, name, is_example)
        notes[Wording("questions whose answers are read as counting from 0")] += len(rows)
    return 0


def _require_positions(rows: list[_Row], name: str) -> None:
    if all(str(row.asked.number) in row.asked.choices for row in rows):
        raise KilnlineError(
            f"{name}: the answers are ambiguous, since each may be a position or a choice's text. "
            f"For positions, set {_ANSWERS_FROM} to 0 or 1. Otherwise answer with letters."
        )


def _require_usual_layout(rows: list[_Row], name: str, is_example: bool) -> None:
    """An example with lists of choices is taken at the manual's word, which counts from 0."""
    if is_example and all(row.asked.is_listed for row in rows):
        return
    raise KilnlineError(
        f"{name}: the answers are ambiguous. None is 0 and none is the number of its choices, so "
        f"they may count from 0 or from 1. Say which: set {_ANSWERS_FROM} to 0 or 1."
    )


def _right_choice(asked: Asked, first: int, is_stated: bool) -> int:
    """`is_stated` says that numbers are known to be positions, even those that are a choice too."""
    position = None
    if asked.number is not None and asked.number - first in range(len(asked.choices)):
        position = asked.number - first
    if position is None:
        if asked.answer is None:
            raise no_such_choice(asked.number, len(asked.choices))
        return asked.answer
    if is_stated or asked.answer is None or asked.choices[asked.answer] == asked.choices[position]:
        return position
    raise BadRow(
        f"the answer '{asked.number}' is the text of one choice and the place of another",
        f"Give the right choice's letter, or for positions set {_ANSWERS_FROM} to 0 or 1",
    )
