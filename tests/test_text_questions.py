"""Benchmarks' own rows, and answers that may count from 0 or from 1."""

from collections import Counter

import pytest

from kilnline.branches.text.questions import read_questions
from kilnline.branches.text.score import read_test
from kilnline.branches.text.settings import QuestionSettings
from kilnline.core.errors import KilnlineError
from tests.corpora import json_lines, table


@pytest.fixture
def read(tmp_path):
    def run(rows, name="a.jsonl", **settings):
        (tmp_path / name).write_bytes(table(rows) if name == "a.csv" else json_lines(rows))
        notes = Counter()
        found = read_questions(
            str(tmp_path / name), pairs=False, settings=QuestionSettings(**settings), notes=notes
        )
        return found, notes

    return run


def columns(prefix, labels):
    return {f"{prefix}{label}": choice for label, choice in zip(labels, "xyz", strict=True)}


LABELLED = [{"text": text, "label": label} for text, label in zip("xyz", "ABC", strict=True)]
ROWS = {
    "arc": {"id": "q1", "question": {"stem": "Q?", "choices": LABELLED}, "answerKey": "B"},
    "openbookqa": {
        "question_stem": "Q?",
        "choices": {"text": [*"xyz"], "label": [*"ABC"]},
        "answerKey": "B",
    },
    "social iqa": {"context": "", "question": "Q?", **columns("answer", "ABC"), "label": "2"},
    "hellaswag": {"ctx": "Q?", "ctx_a": "Q?", "endings": [*"xyz"], "label": "1", "split": "val"},
    "swag": {"startphrase": "Q?", "sent1": "Q?", **columns("ending", "012"), "label": 1},
    "mmlu-pro": {"question": "Q?", "options": [*"xyz"], "answer": "B", "answer_index": 1},
    "belebele": {"question": "Q?", **columns("mc_answer", "123"), "correct_answer_num": "2"},
    "truthfulqa": {"question": "Q?", "mc1_targets": {"choices": [*"xyz"], "labels": [0, 1, 0]}},
    "big-bench": {"input": "Q?", "target_scores": {"x": 0, "y": 1, "z": 0}},
    "bracketed": {"question": "Q?", "choices": '["x", "y", "z"]', "answer": "(B)"},
}


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_each_benchmarks_row_gives_the_same_question(read, row):
    (question,), notes = read([row])
    assert question[:3] == ("Q?", [*"xyz"], 1)
    assert not any("not read" in note for note in notes)


def test_gaps_premises_and_passages_become_continuations(read):
    gap = {"sentence": "Ann beat Bo as _ ran.", "option1": "Ann", "option2": "Bo", "answer": "1"}
    assert read([gap])[0][0][:3] == ("Ann beat Bo as", ["Ann ran.", "Bo ran."], 0)
    copa = {"premise": "It fell.", "question": "cause", "choice1": "A", "choice2": "B", "label": 1}
    assert read([copa])[0][0][:3] == ("It fell because", ["a", "b"], 1)
    sciq = {"support": "So.", "question": "Q?", "distractor1": "x", "correct_answer": "y"}
    assert read([sciq])[0][0][:3] == ("So.\nQ?", ["x", "y"], 1)


LAYOUTS = [
    ("a.jsonl", {"choices": [*"xyz"]}),
    ("a.jsonl", columns("option_", "123")),
    ("a.csv", columns("", "ABC")),
]


@pytest.mark.parametrize(("name", "choices"), LAYOUTS)
def test_the_file_shows_where_its_answers_start_or_is_refused(read, name, choices):
    def answers(numbers, **settings):
        rows = [{"question": "Q?", **choices, "answer": number} for number in numbers * 6]
        questions, notes = read(rows, name, **settings)
        return [question.answer for question in questions[: len(numbers)]], notes

    assert answers([0, 2]) == ([0, 2], {})
    assert answers([1, 3]) == ([0, 2], {"questions whose answers are read as counting from 1": 12})
    with pytest.raises(KilnlineError, match=r"ambiguous.*text\.evaluate\.answers_from"):
        answers([1, 2])
    assert answers([1, 2], answers_from=0)[0] == [1, 2]
    assert answers([1, 2], answers_from=1)[0] == [0, 1]
    with pytest.raises(KilnlineError, match=r"counts from 1, but at .* from 0"):
        answers([0, 3])
    with pytest.raises(KilnlineError, match="the answer 0 is none of its 3"):
        answers([0, 1], answers_from=1)


def test_only_a_lone_example_is_read_from_0_without_evidence(read, tmp_path):
    row = {"question": "Q?", "choices": [*"xyz"], "answer": 1}
    with pytest.raises(KilnlineError, match="ambiguous"):
        read([row] * 4)
    assert read([row])[0][0].answer == 1
    read([row | {"answer": 3}], "b.jsonl")
    with pytest.raises(KilnlineError, match=r"a\.jsonl: the answers are ambiguous"):
        read_questions(str(tmp_path), pairs=False)


def test_numbers_that_may_be_the_choices_text_are_refused_until_quoted(read):
    rows = [{"question": "2 + 1?", "choices": [3, 5, 7], "answer": 3}]
    with pytest.raises(KilnlineError, match="a position or a choice's text"):
        read(rows)
    assert read([rows[0] | {"answer": "3"}])[0][0].answer == 0
    assert read(rows, answers_from=1)[0][0].answer == 2


def test_unread_keys_are_named_and_rename_reads_them(read):
    rows = [{"Story": "Once.", "Task": "Q?", "A": "x", "B": "y", "answer": "B"}] * 2
    with pytest.raises(KilnlineError, match=r"text\.evaluate\.rename"):
        read(rows, "a.csv")
    ((note, count),) = read(rows, "a.csv", rename={"Task": "question"})[1].items()
    assert "'story'" in note and "text.evaluate.rename" in note and count == 2
    questions, notes = read(rows, "a.csv", rename={"Task": "question", "story": "context"})
    assert questions[0].text == "Once.\nQ?" and not notes


def test_the_score_command_names_its_own_flag(tmp_path):
    row = {"question": "Q?", **columns("", "ABC"), "answer": 1}
    (tmp_path / "a.jsonl").write_bytes(json_lines([row]))
    with pytest.raises(KilnlineError, match="add --data answers_from=0 or answers_from=1"):
        read_test(str(tmp_path / "a.jsonl"), QuestionSettings(), pairs=False)
