"""Model cards, as the Hub's own library reads them."""

import json
import re
import shlex
import shutil
import subprocess
import threading
from base64 import b64decode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import ModelCard

from kilnline.core.files import read_json, write_json
from kilnline.export.folder import describe_export
from kilnline.scoring.evaluation import Headline, Table, read_evaluation
from kilnline.scoring.tables import escape_markdown
from tests.odd_files import STORED
from tests.outputs import write_outputs
from tests.project import ENVIRONMENT, ROOT


def card_of(data, source, params, about="", **evaluation):
    write_outputs(data, text=source, **evaluation)
    training = data / "model/training.json"
    write_json(training, read_json(training) | {"params": params})
    shutil.copy(STORED / "text/export/tokenizer.json", data / "export")
    describe_export(data / "export", "text", data, about=escape_markdown(about), usage="a /b/c")
    return ModelCard.load(data / "export/README.md")


def test_the_metadata_names_what_came_from_the_hub_and_no_licence(tmp_path):
    model = {"checkpoint": "owner/base@v1", "checkpoint_commit": "c0ffee"}
    source = "hf://datasets/owner/books@main"
    card = card_of(tmp_path, source, {"model": model}, "Tuned from owner/base@v1.")
    data = card.data
    assert (data.library_name, data.pipeline_tag) == ("transformers", "text-generation")
    assert (data.base_model, data.datasets, data.license) == ("owner/base", ["owner/books"], None)
    [result] = data.eval_results
    assert (result.dataset_type, result.metric_name) == ("owner/books", "error")
    assert result.metric_value == read_evaluation(tmp_path / "export").headline.value
    assert "Tuned from owner/base" in card.text and "//datasets/owner/books" in card.text


@pytest.mark.parametrize(
    "folder", ["/home/ada/secret plans", "~/ada_/secret", "../ada/secret", "ada/secret", "secret"]
)
def test_no_local_folder_is_named(tmp_path, folder):
    sources = [f"{folder}/a_.txt", f"{folder}/books/"]
    params = {
        "model": {"checkpoint": f"{folder}/base"},
        "evaluate": {"files": [f"{folder}/é.csv"], "end": "</s>"},
        "mixture": dict.fromkeys(sources, 1),
    }
    card = card_of(
        tmp_path,
        " + ".join(sources),
        params,
        about=f"Tuned from {folder}/base, at 3 px/s.",
        verdict="What /srv/ada/secret/first was trained on is unknown. See https://a.b/c/d.",
        tables=[Table("", ["source"], [[sources[0]]])],
        headline=Headline("error", None, True),
    )
    assert "secret" not in card.content and "ada" not in card.content
    assert (card.data.base_model, card.data.datasets, card.data.eval_results) == (None, None, None)
    for kept in ("Tuned from base, at 3 px/s.", "What first was", "//a.b/c/d", "/s&gt;", "a /b/c"):
        assert kept in card.text


@pytest.mark.parametrize(
    ("start", "name"), [("data/base/export", "base"), ("data/base/model/steps/20", "base\\@20")]
)
def test_an_earlier_branch_goes_by_its_name(tmp_path, start, name):
    card = card_of(tmp_path, "builtin", {"model": {"checkpoint": start}}, f"Tuned from {start}.")
    assert f"Tuned from {name}." in card.text


class UploadHandler(BaseHTTPRequestHandler):
    """The part of the Hub that takes small files. `server.posts` has the last body by route."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        route = self.path.removeprefix("/api/").removeprefix("models/OWNER/NAME/")
        self.server.posts[route] = body
        repository = f"http://127.0.0.1:{self.server.server_port}/OWNER/NAME"
        answer = {"url": repository, "commitUrl": f"{repository}/commit/1", "commitOid": "1"}
        if route == "preupload/main":
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            answer = {"files": [file | plain for file in json.loads(body)["files"]]}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


def test_the_upload_command_of_the_docs_puts_the_card_at_the_top_of_the_repository(tmp_path):
    card = card_of(tmp_path / "data/text", "builtin", {})
    command = re.search(r"^hf upload .*", (ROOT / "docs/exports.md").read_text(), re.MULTILINE)[0]
    with ThreadingHTTPServer(("127.0.0.1", 0), UploadHandler) as hub:
        hub.posts = {}
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_TOKEN": "for this test",
            **{f"HF_HUB_DISABLE_{part}": "1" for part in ("XET", "UPDATE_CHECK", "TELEMETRY")},
        }
        subprocess.run(shlex.split(command), cwd=tmp_path, env=ENVIRONMENT | variables, check=True)
        hub.shutdown()
    lines = map(json.loads, hub.posts["commit/main"].splitlines())
    files = {line["value"]["path"]: line["value"] for line in lines if line["key"] == "file"}
    assert set(files) == {file.name for file in (tmp_path / "data/text/export").iterdir()}
    assert ModelCard(b64decode(files["README.md"]["content"]).decode()).content == card.content
