"""One row of a multiple-choice test, in the layouts that benchmarks are published in."""

import re
import string
from typing import Any, NamedTuple

from kilnline.branches.text.sources.conversations import CHOICES_KEYS
from kilnline.branches.text.sources.keyed import BadRow, Keyed, from_json
from kilnline.core.errors import Wording
from kilnline.core.text_files import Corrupt, whole_characters

QUESTION_KEYS = (
    *("question", "question_stem", "prompt", "query", "goal", "ctx", "startphrase", "sentence"),
    *("context", "input", "inputs"),
)
ANSWER_KEYS = (
    *("answer", "label", "answerkey", "answer_key", "gold", "answer_idx", "answer_index"),
    *("cop", "correct_answer_num", "correct_answer"),
)
_CONTEXT_KEYS = ("context", "passage", "article", "paragraph", "support", "flores_passage")
_SCORED_KEYS = ("mc1_targets", "target_scores")  # TruthfulQA's and BIG-bench's
_CHOICE_COLUMN = re.compile(r"(choice|option|ending|sol|answer|mc_answer|op|)_?([a-z]|\d+)")
_WRONG_COLUMN = re.compile(r"(distractor|incorrect_answer)_?\d+")  # SciQ's and GPQA's
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,9}(\.0)?")
_CONNECTIVES = {"cause": "because", "effect": "therefore"}  # COPA's questions
# Keys by which a benchmark's rows are known, and the number that it gives the first choice.
_BENCHMARKS = {
    ("ctx", "endings", "label"): 0,  # HellaSwag
    ("goal", "sol1", "label"): 0,  # PIQA
    ("premise", "choice1", "label"): 0,  # COPA
    ("ending0",): 0,  # SWAG
    ("answer0",): 0,  # Cosmos QA
    ("context", "answera", "label"): 1,  # Social IQa
    ("sentence", "option1", "answer"): 1,  # WinoGrande
    ("mc_answer1", "correct_answer_num"): 1,  # Belebele
}


class Asked(NamedTuple):
    """A row whose answer may still be a number, since only its file shows where numbers start."""

    text: str
    choices: list[str]
    answer: int | None  # the place of the choice whose label or text is given
    number: int | None  # the answer, if it can be read as a number
    first_number: int | None  # as the row's benchmark documents it
    is_listed: bool  # the choices are a plain list


class _Choices(NamedTuple):
    values: list[Any]
    labels: list[str]  # in small letters, if the row gives any
    right: int | None = None  # where the choices themselves say which is right
    is_listed: bool = False


def read_asked(row: Keyed) -> Asked:
    stem = row.take("question") if isinstance(row.peek("question"), dict) else None
    nested = Keyed(stem, {}) if stem else row  # ARC's own files put both under `question`
    key = nested.first("stem", *QUESTION_KEYS)
    choices = _choices(nested)
    has_answer = choices.right is not None or any(map(row.has, ANSWER_KEYS))
    if not any(map(nested.has, ("stem", *QUESTION_KEYS))) or len(choices.values) < 2:
        raise _incomplete(row)
    if not has_answer:
        raise _incomplete(row)
    question = required_text(nested.take(key) if key else None, key or "question")
    texts = [required_text(value, "a choice") for value in choices.values]
    answer, number = _answer(row, choices, texts)
    question, texts = _as_continuation(row, key, question, texts)
    first_number = next((first for keys, first in _BENCHMARKS.items() if row.has(*keys)), None)
    return Asked(question, texts, answer, number, first_number, choices.is_listed)


def required_text(value: Any, name: str) -> str:
    if type(value) not in (str, int, float) or value != value or not str(value).strip():
        raise BadRow(f"{name} holds no text", "Fill it in, or remove the row")
    text = whole_characters(str(value).strip())
    if isinstance(text, Corrupt):
        raise BadRow(text.problem, text.fix)
    return text


def no_such_choice(answer: Any, count: int) -> BadRow:
    return BadRow(
        Wording(f"the answer {answer!r:.60} is none of its {count} choices"),
        Wording("Give the right choice's position, its letter or its text"),
    )


def _incomplete(row: Keyed) -> BadRow:
    return BadRow(
        Wording(f"the row has {row.described()}"),
        Wording(
            "A question needs question, answer, and two or more choices: a list under choices, or "
            "columns A, B and so on. Give other keys those names with text.evaluate.rename, as in "
            "{task: question}"
        ),
    )


def _as_continuation(
    row: Keyed, key: str | None, question: str, choices: list[str]
) -> tuple[str, list[str]]:
    """Return the text that each choice continues, and the choices."""
    if key == "sentence" and "_" in question:  # WinoGrande's choices fill a gap
        before, _, after = question.partition("_")
        return before.rstrip(), [choice + after for choice in choices]
    if question in _CONNECTIVES and row.first("premise"):
        premise = required_text(row.take("premise"), "premise").removesuffix(".")
        clauses = [choice[0].lower() + choice[1:] for choice in choices]
        return f"{premise} {_CONNECTIVES[question]}", clauses
    for context_key in _CONTEXT_KEYS:
        context = row.peek(context_key)
        if context_key != key and isinstance(context, str) and context.strip():
            return f"{required_text(row.take(context_key), context_key)}\n{question}", choices
    return question, choices


def _choices(row: Keyed) -> _Choices:
    key = row.first(*CHOICES_KEYS)
    if key:
        return _listed_choices(from_json(row.take(key), key))
    if row.first(*_SCORED_KEYS):
        return _scored_choices(row.take(*_SCORED_KEYS))
    wrong = [name for name in row.names() if _WRONG_COLUMN.fullmatch(name)]
    if wrong and row.has("correct_answer"):
        values = [row.take(name) for name in (*wrong, "correct_answer")]
        return _Choices(values, [], right=len(wrong))
    return _column_choices(row)


def _listed_choices(value: Any) -> _Choices:
    match value:
        case {"text": list(texts), "label": list(labels)} if len(texts) == len(labels):
            return _Choices(texts, [str(label).lower() for label in labels])
        case dict():  # Parquet gives each row the labels of all rows, with nulls
            given = {label.lower(): text for label, text in value.items() if text is not None}
            return _Choices(list(given.values()), list(given))
        case [{"text": _, "label": _}, *_] if all(isinstance(item, dict) for item in value):
            texts = [item.get("text") for item in value]
            return _Choices(texts, [str(item.get("label")).lower() for item in value])
        case list():
            return _Choices(value, [], is_listed=True)
    return _Choices([], [])


def _scored_choices(value: Any) -> _Choices:
    """Read choices that each have a score, which is 1 for the right one."""
    match value:
        case {"choices": list(texts), "labels": list(scores)} if len(texts) == len(scores):
            pass
        case dict():
            texts = [text for text, score in value.items() if score is not None]
            scores = [value[text] for text in texts]
        case _:
            return _Choices([], [])
    if scores.count(1) != 1:
        raise BadRow(f"{scores.count(1)} of its choices have the score 1", "Give it to only one")
    return _Choices(texts, [], right=scores.index(1))


def _column_choices(row: Keyed) -> _Choices:
    """Read the longest run of keys such as A, B, C or option1, option2."""
    by_prefix: dict[str, dict[str, str]] = {}
    for name in row.names():
        column = _CHOICE_COLUMN.fullmatch(name)
        if column and (column[1] or column[2].isalpha()):
            by_prefix.setdefault(column[1], {})[column[2]] = name
    runs = [_run(columns) for columns in by_prefix.values()]
    run = max(runs, key=len, default={})
    values = [row.take(name) for name in run.values()]
    while values and (values[-1] is None or not str(values[-1]).strip()):
        values.pop()  # a table has columns for the row with the most choices
    labels = [label for label in run if label.isalpha()]
    return _Choices(values, labels[: len(values)])


def _run(columns: dict[str, str]) -> dict[str, str]:
    """Return those columns, by their labels, that follow each other from a, 0 or 1."""
    numbers = map(str, range(0 if "0" in columns else 1, len(columns) + 1))
    run = {}
    for label in string.ascii_lowercase if "a" in columns else numbers:
        if label not in columns:
            break
        run[label] = columns[label]
    return run


def _answer(row: Keyed, choices: _Choices, texts: list[str]) -> tuple[int | None, int | None]:
    """Return the choice that the answer names by its label or text, and the answer as a number."""
    if choices.right is not None:
        return choices.right, None
    value = row.take(*ANSWER_KEYS)
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if type(value) not in (str, int, float):
        raise no_such_choice(value, len(texts))
    given = str(value).strip()
    label = given.lower().removeprefix("(").rstrip(").")
    if label in choices.labels:
        return choices.labels.index(label), None
    by_text = texts.index(given) if isinstance(value, str) and given in texts else None
    if _WHOLE_NUMBER.fullmatch(given):
        return by_text, int(float(given))
    letters = [] if choices.labels else list(string.ascii_lowercase[: len(texts)])
    by_letter = letters.index(label) if label in letters else None
    readings = {place for place in (by_text, by_letter) if place is not None}
    if not readings:
        raise no_such_choice(value, len(texts))
    if len({texts[place] for place in readings}) > 1:
        raise BadRow(
            f"the answer {given!r} is the text of one choice and the place of another",
            Wording("Give the right choice's position as a number"),
        )
    return min(readings), None
