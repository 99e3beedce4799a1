import gzip
import json
import sys

import pytest

from kilnline.branches.agent.data.settings import DataSettings
from kilnline.branches.agent.data.store import read_task
from kilnline.branches.agent.sources.questions import read_questions
from kilnline.core.errors import KilnlineError
from tests.hub_server import COMMIT, NAME, serve_dataset
from tests.project import Project

PAIRS = [["What is a café's limit?", 'It is "9,000"; no more.'], ["Who files?", "The bank."]]
JSON_LINES = "".join(json.dumps({"question": q, "answer": a}) + "\n" for q, a in PAIRS)
TABLE = """question,answer
What is a café's limit?,"It is ""9,000"";
no more."
Who files?,The bank.
"""
SEMICOLONS = """Our notes

id; Question ;ANSWER
1;What is a café's limit?;"It is ""9,000""; no more."
;;
2;Who files?;The bank."""


def read(tmp_path, name, content, **changes):
    (tmp_path / name).write_bytes(content)
    return read_questions(DataSettings(questions=str(tmp_path / name), **changes))[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("q.jsonl", JSON_LINES.encode()),
        ("Q.JSONL.gz", gzip.compress(f"\n{JSON_LINES}\n".encode("utf-8-sig"), mtime=0)),
        ("q.csv", TABLE.replace("\n", "\r\n").encode("utf-16")),
        ("q.csv", SEMICOLONS.encode()),
    ],
    ids=["jsonl", "gzip", "utf-16", "semicolons"],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path, name, content) == PAIRS


def test_a_column_of_text_that_is_not_read_is_named_once(tmp_path, capsys):
    table = b"id,Question,answer,context,year\na,Who?,We.,Article 4,2020\nb,When?,Now.,Annex,2021\n"
    assert len(read(tmp_path, "q.csv", table)) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "'context', which is not read" in line and line.endswith(": 2")


def test_a_number_is_an_answer(tmp_path):
    assert read(tmp_path, "q.json", b'[{"question": "1 + 1?", "answer": 2}]') == [["1 + 1?", "2"]]


def test_limits_are_applied_aloud(tmp_path, capsys):
    limits = {"max_questions": 1, "max_characters": 4}
    assert read(tmp_path, "q.jsonl", JSON_LINES.encode(), **limits) == [["What", "It i"]]
    assert "2 texts were cut" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("q.jsonl", "", "holds no questions"),
        ("q.jsonl", JSON_LINES[:-9], "line 2: not JSON"),
        ("q.jsonl", '{"question": "Why?"}', "line 1: no text under 'answer'"),
        ("q.jsonl", '{"question": "\\ud800", "answer": "a"}', "line 1.*surrogate"),
        ("q.csv", "a,b\nc,d\n", "no line names the columns"),
        ("q.csv", "question,answer\nWhy?,Well, because\n", "line 2: more cells"),
        ("q.csv", 'question,answer\nWhy?,"Because\n', "line 2: unexpected end"),
        ("q.pdf", "", "is no .jsonl or .csv"),
    ],
)
def test_a_broken_file_is_named(tmp_path, name, text, message):
    with pytest.raises(KilnlineError, match=message):
        read(tmp_path, name, text.encode())


@pytest.mark.slow
def test_questions_stream_from_a_hub_and_its_failure_fails_the_stage(tmp_path):
    (tmp_path / "hub").mkdir()
    (tmp_path / "hub/train.jsonl").write_text(JSON_LINES)
    project = Project(tmp_path / "p", "branches=[agent]", "agent.data.questions=hf://our/absent")
    command = (sys.executable, "-m", "tasks", "agent", "ingest")
    with serve_dataset(tmp_path / "hub") as hub:
        failed = project.run(*command, env=hub.environment, check=False)
        assert failed.returncode == 1 and failed.stdout.startswith("error: hf://our/absent")
        assert not (project.root / "data/agent/dataset").exists()
        project.set(f"agent.data.questions=hf://{NAME}")
        project.run(*command, env=hub.environment)
    assert read_task(project.root / "data/agent/dataset").questions == PAIRS
    assert COMMIT in project.json("data/agent/dataset/dataset.json")["description"]
