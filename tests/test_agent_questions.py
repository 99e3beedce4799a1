import gzip
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kilnline.agent.data.store import read_task
from kilnline.agent.settings import DataSettings
from kilnline.agent.sources.questions import read_questions
from kilnline.core.errors import KilnlineError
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
COMMIT = "c0ffee" + "0" * 34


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


class Hub(BaseHTTPRequestHandler):
    """The data set `our/rules`, with one file."""

    def do_GET(self):
        path, content = self.path.partition("?")[0], JSON_LINES.encode()
        file = {"type": "file", "path": "train.jsonl", "size": len(content), "oid": COMMIT}
        info = {"id": "our/rules", "sha": COMMIT, "siblings": [{"rfilename": "train.jsonl"}]}
        if "/our/rules" not in path:
            self.answer(404, b"", "RepoNotFound")
        elif path.endswith("/train.jsonl") and "/resolve/" in path:
            self.answer(200, content)
        elif path.endswith(f"/tree/{COMMIT}"):
            self.answer(200, json.dumps([file]).encode())
        elif path.endswith(("/rules", f"/revision/{COMMIT}")):
            self.answer(200, json.dumps(info).encode())
        else:
            self.answer(404, b"", "EntryNotFound")

    do_HEAD = do_GET

    def answer(self, status, content, error=""):
        self.send_response(status)
        headers = {"X-Error-Code": error, "X-Repo-Commit": COMMIT, "Content-Length": len(content)}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def test_questions_stream_from_a_hub_and_its_failure_fails_the_stage(tmp_path):
    project = Project(tmp_path, "branches=[agent]", "agent.data.questions=hf://our/absent")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": tmp_path / "hf"}
        command = (sys.executable, "-m", "tasks", "agent", "ingest")
        try:
            failed = project.run(*command, env=env, check=False)
            assert failed.returncode == 1 and failed.stdout.startswith("error: hf://our/absent")
            assert not (tmp_path / "data/agent/dataset").exists()
            project.set("agent.data.questions=hf://our/rules")
            project.run(*command, env=env)
        finally:
            hub.shutdown()
    assert read_task(tmp_path / "data/agent/dataset").questions == PAIRS
    assert COMMIT in project.json("data/agent/dataset/dataset.json")["description"]
