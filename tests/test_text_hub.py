"""A data set on the Hub gives what the same files give on disk."""

import gzip
import hashlib
import io
import json
import os
import random
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest

from tests.corpora import DOCUMENTS, PARAGRAPHS, ROWS, ingested, json_lines, parquet, table
from tests.corpora import write_files as write
from tests.faults.proxy import faulty_proxy
from tests.hub_server import NAME, serve_dataset
from tests.project import ROOT

pytestmark = pytest.mark.slow

EXPECTED = sorted(DOCUMENTS)
VERSES = [text.replace(", ", ",\n") for text in DOCUMENTS]
CHANGING = [row | {"extra": [1, "one", {"a": 1}, [1]][row["id"] % 4]} for row in ROWS]
_noise = random.Random(0)
SPOKEN = [row | {"audio": {"bytes": _noise.randbytes(5000), "path": "a.wav"}} for row in ROWS]
QUOTATION = [f'"{DOCUMENTS[0]}', *DOCUMENTS[1:-1], f'{DOCUMENTS[-1]}"']


def card(**configuration):
    return f"---\nconfigs: {json.dumps([{'config_name': 'default', **configuration}])}\n---\n"


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


SAME_AS_ON_DISK = {
    "paragraphs": {"train.txt": "\n\n".join(VERSES)},
    "changing types": {"a.jsonl.gz": gzip.compress(json_lines(CHANGING))},
    "audio": {"data/train-00000-of-00001.parquet": parquet(SPOKEN)},
    "audio files": {"metadata.csv": table(ROWS), "a.wav": bytes(10**5)},
    "mixed kinds": {"a.md": "\n\n".join(DOCUMENTS[:200]), "b.jsonl": json_lines(ROWS[200:])},
    "quotation": {"a.tsv": "".join(f"id\t{text}\n" for text in ["text", *QUOTATION])},
    "splits": {"train.jsonl": json_lines(ROWS[:300]), "valid.jsonl": json_lines(ROWS[300:])},
    "separator": {"a.csv": table(ROWS, delimiter=";"), "README.md": card(sep=";")},
}
ONLY_ON_THE_HUB = {
    "zip": {"all.zip": zipped({"in/a.txt": PARAGRAPHS, "__MACOSX/._a.txt": b"\xff"})},
    "options": {"a.json": json.dumps({"rows": ROWS}), "README.md": card(field="rows")},
    "in no split": {"train.txt": PARAGRAPHS, "more.txt": "No.", "test.txt": "No."},
    "named files": {"a.txt": PARAGRAPHS, "b.txt": "No.", "README.md": card(data_files="a.txt")},
}
BROKEN = {
    "bad line": {"a.jsonl": json_lines(ROWS) + b"{x\n"},
    "cut short": {"a.parquet": parquet(ROWS)[:-30]},
    "no zip": {"a.zip": b"PK but no more"},
    "bad options": {"a.json": json.dumps({"rows": ROWS}), "README.md": card(field="absent")},
    "absent file": {"a.txt": PARAGRAPHS, "README.md": card(data_files=["a.txt", "b.txt"])},
}
CASES = SAME_AS_ON_DISK | ONLY_ON_THE_HUB | BROKEN
# The Hub's libraries read their address as they load, so this needs a process of its own.
SCRIPT = """
import contextlib, io, json, sys
from kilnline.core.errors import KilnlineError
from kilnline.core.packages import switch_off_telemetry
from tests.corpora import ingested
switch_off_telemetry()
results = {}
for name, source in json.loads(sys.argv[1]).items():
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        try:
            found = ingested(source)
            results[name] = {"train": found.train, "val": found.val}
        except KilnlineError as error:
            results[name] = {"error": str(error)}
    results[name]["printed"] = printed.getvalue()
print(json.dumps(results))
"""


def commit_of(case):
    return hashlib.sha1(case.encode()).hexdigest()


def ingest_each(sources, folder, environment):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, json.dumps(sources)],
        cwd=folder,
        env=os.environ | environment | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """Each case is one commit of the data set."""
    root = tmp_path_factory.mktemp("hub")
    with serve_dataset(root / "unused") as server:
        for case, files in CASES.items():
            server.commits[commit_of(case)] = write(root / case, files)
        sources = {case: f"hf://{NAME}@{commit_of(case)}" for case in CASES}
        results = ingest_each(sources, root, server.environment)
    return SimpleNamespace(root=root, results=results, sent=server.bytes_sent)


@pytest.mark.parametrize("case", SAME_AS_ON_DISK)
def test_the_hub_gives_what_the_disk_gives(hub, case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    on_disk = ingested(hub.root / case)
    result = hub.results[case]
    assert (result.get("train"), result.get("val")) == (on_disk.train, on_disk.val), result
    assert on_disk.all == sorted({"paragraphs": VERSES, "quotation": QUOTATION}.get(case, EXPECTED))


@pytest.mark.parametrize("case", ONLY_ON_THE_HUB)
def test_archives_and_a_cards_choices_are_followed(hub, case):
    result = hub.results[case]
    assert "error" not in result, result
    assert sorted(result["train"] + result["val"]) == EXPECTED


def test_what_the_hub_leaves_out_is_named(hub):
    printed = hub.results["in no split"]["printed"]
    assert "(such as more.txt): 1" in printed and "(such as test): 1" in printed


def test_a_column_of_audio_is_not_downloaded(hub):
    (file,) = SAME_AS_ON_DISK["audio"].values()
    assert 0 < hub.sent[commit_of("audio")] < len(file) / 10


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("bad line", "a.jsonl, line 401: not JSON"),
        ("cut short", "a.parquet: not readable as Parquet"),
        ("no zip", "a.zip cannot be read"),
        ("bad options", "absent"),
        ("absent file", "b.txt"),
    ],
)
def test_a_fault_in_the_data_is_named_at_once_and_is_not_the_networks(hub, case, cause):
    result = hub.results[case]
    assert f"hf://{NAME}" in result["error"] and cause in result["error"]
    assert "Copy the file again" not in result["error"]
    assert "network" not in result["error"] and "trying again" not in result["printed"]


def test_a_request_that_fails_is_made_again(tmp_path):
    with (
        serve_dataset(write(tmp_path / "hub", {"a.parquet": parquet(ROWS)})) as server,
        faulty_proxy(server.environment["HF_ENDPOINT"]) as proxy,
    ):
        proxy.target = f"GET /datasets/{NAME}/resolve/".encode()
        proxy.faults += ["drop", "drop", "drop", "500"]
        environment = server.environment | {"HF_ENDPOINT": proxy.url}
        result = ingest_each({"": f"hf://{NAME}"}, tmp_path, environment)[""]
    assert "error" not in result and not proxy.faults, result
    assert sorted(result["train"] + result["val"]) == EXPECTED
