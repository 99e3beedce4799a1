"""The package installed outside the checkout, and a project of its own that is shared by S3."""

import os
import shutil
import urllib.request

import pytest

from kilnline.cli.main import main
from tests.installed import InstalledProject, install, install_wheel, new_project, source_repository
from tests.pipelines import TINY_TEXT, Background, Served, free_port
from tests.project import STAGES


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return source_repository(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def project(source, tmp_path_factory):
    top = tmp_path_factory.mktemp("installed")
    project = new_project(top / "my projéct", install_wheel(source, top), *TINY_TEXT)
    assert project.repro() == [f"{stage}@text" for stage in ("link", *STAGES)]
    project.commit()
    return project


def test_a_project_from_the_wheel_serves_runs(project):
    assert (project.root / "kilnline").resolve().is_relative_to(project.environment)
    with Served(project, ["kilnline"]) as served:
        run = served.start_run(
            target="tokenizer", overrides=["text.tokenizer.vocab_size=300"], name="x"
        )
        assert served.final_state(run)["type"] == "COMPLETED"
    assert project.json(".kilnline/runs/x/run.json")["ran"] == ["link@text", "tokenizer@text"]
    assert project.run("git", "status", "--porcelain").stdout == ""
    assert "Nothing differs" in project.run("kilnline", "diff").stdout


@pytest.mark.skipif(not shutil.which("moto_server"), reason="moto_server is not on PATH")
def test_a_repaired_clone_that_pulls_from_s3_has_nothing_to_run(project, tmp_path):
    port = free_port()
    address = f"http://127.0.0.1:{port}"
    keys = {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with Background(project, "moto_server", "-H", "127.0.0.1", "-p", port) as server:
        server.expect("Running on")
        urllib.request.urlopen(urllib.request.Request(f"{address}/models", method="PUT")).close()
        project.run("dvc", "remote", "add", "-d", "team", "s3://models/kilnline")
        project.run("dvc", "remote", "modify", "team", "endpointurl", address)
        project.commit()
        project.run("dvc", "push", env=keys)

        project.run("git", "clone", "-q", ".", tmp_path / "clone")
        clone = InstalledProject(tmp_path / "clone", project.environment)
        clone.run("kilnline", "init", ".")
        clone.run("dvc", "pull", env=keys)
    assert clone.repro() == []
    assert clone.run("git", "status", "--porcelain").stdout == ""
    weights = "data/text/export/model.safetensors"
    assert (clone.root / weights).read_bytes() == (project.root / weights).read_bytes()
    # The clone has no run cache, yet a snapshot of it finds the work done.
    clone.run("kilnline", "run", "--set", "runtime.progress=false", "--name", "x")
    assert clone.json(".kilnline/runs/x/run.json")["ran"] == []


def test_a_new_version_from_a_git_url_reruns_the_stages_that_it_affects(source, project, tmp_path):
    with (source.root / "kilnline/report/__init__.py").open("a") as code:
        code.write("# A newer release.\n")
    source.commit()
    packages = install(source, tmp_path / "venv", f"git+{source.root.as_uri()}")
    upgraded = InstalledProject(project.root, tmp_path / "venv")
    upgraded.run("kilnline", "init", ".")
    assert (project.root / "kilnline").resolve() == (packages / "kilnline").resolve()
    assert upgraded.repro() == ["report@text"]

    with (packages / "kilnline/text/sources/__init__.py").open("a") as code:  # an upgrade in place
        code.write("# A still newer release.\n")
    assert upgraded.repro() == ["ingest@text"]

    fresh = new_project(tmp_path / "fresh", tmp_path / "venv", *TINY_TEXT)
    assert fresh.repro("ingest@text") == ["link@text", "ingest@text"]


def test_init_overwrites_nothing(tmp_path, capsys):
    (tmp_path / ".gitignore").write_text("mine")
    assert main(["init", str(tmp_path)]) == 0
    assert {"mine", "/kilnline"} <= set((tmp_path / ".gitignore").read_text().splitlines())
    for name in ("params.yaml", "dvc.yaml"):
        (tmp_path / name).write_text("edited")
    assert main(["init", str(tmp_path)]) == 0
    assert "kept dvc.yaml" in capsys.readouterr().out
    assert (tmp_path / "params.yaml").read_text() == (tmp_path / "dvc.yaml").read_text() == "edited"

    (tmp_path / "other" / "tasks").mkdir(parents=True)
    assert main(["init", str(tmp_path / "other")]) == 1
    assert "is in the way" in capsys.readouterr().err
    assert os.listdir(tmp_path / "other") == ["tasks"]
