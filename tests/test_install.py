"""Projects of the installed package: their plug-ins, clones, experiments and upgrades."""

import json
import os
import re
import shutil
import tomllib
import urllib.request

import pytest

from kilnline.cli.main import main
from kilnline.core.packages import EXTRAS, own_version
from tests.examples import FILES, commands_naming, write_examples
from tests.installed import InstalledProject, install, install_wheel, new_project, source_repository
from tests.pipelines import TINY_TEXT, Background, Served, free_port
from tests.project import ROOT, STAGES
from tests.tiny import write_corpus

pytestmark = pytest.mark.slow

ALL = [f"{stage}@text" for stage in STAGES]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return source_repository(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def finished(source, tmp_path_factory):
    """With an optimiser of its own, and a source that git ignores."""
    top = tmp_path_factory.mktemp("installed")
    own = ("text.source=corpus.txt", "text.train.optimizer=signum:build")
    project = new_project(top / "my projéct", install_wheel(source, top), *TINY_TEXT, *own)
    write_examples(project.root)
    write_corpus(project.root / "corpus.txt")
    project.append(".gitignore", "/corpus.txt")
    assert project.repro() == ALL
    project.commit()
    return project


@pytest.fixture
def project(finished, tmp_path_factory):
    return finished.copied_into(tmp_path_factory.mktemp("copy"))


def test_a_project_holds_no_link_and_pins_its_version(finished):
    project = finished
    assert [file for file in project.root.rglob("*") if file.is_symlink()] == []
    assert "dvc repro" in (project.root / "README.md").read_text()
    pins = (project.root / "requirements.txt").read_text()
    assert re.search(rf"^kilnline @ file://.*\.whl\nkilnline=={own_version()}$", pins, re.MULTILINE)


def test_the_docs_architecture_and_optimiser_run_as_written(project):
    assert all(len(FILES[name].splitlines()) < 20 for name in ("ungated.py", "signum.py"))

    def output(words):
        return project.run(*words, *["--target", "train"] * ("sweep" in words)).stdout

    run, sweep, generate = map(output, commands_naming("ungated"))
    assert "train@text: done" in run and "tokenize@text: cached" in run
    assert sweep.count("weights, trained with the model's own pass") == 2
    assert generate.startswith("The function")
    sweep, diff = map(output, commands_naming("signum"))
    assert "signum:build" in sweep and re.search(r"^signum\.py +code", diff, re.MULTILINE)


def test_prefect_runs_a_plugin_but_no_installed_function(project):
    with Served(project, ["kilnline"]) as served:
        own = ["text.evaluate.metrics=[probes:first_word]"]
        run = served.start_run(target="evaluate", overrides=own, name="x")
        assert served.final_state(run)["type"] == "COMPLETED"
        run = served.start_run(overrides=["text.train.optimizer=torch.optim:SGD"])
        assert "the project has no file torch/optim.py" in served.final_state(run)["message"]
    assert project.json(".kilnline/runs/x/run.json")["ran"] == ["link@text", "evaluate@text"]
    assert "first_word" in project.json(".kilnline/runs/x/reports/text/metrics.json")["extra"]
    assert project.run("git", "status", "--porcelain").stdout == ""
    assert "Nothing differs" in project.run("kilnline", "diff").stdout


def test_dvcs_temporary_and_queued_experiments_need_no_options(project, tmp_path):
    # DVC cannot make its copy of a project whose path is not ASCII.
    project = project.at(shutil.copytree(project.root, tmp_path / "plain"))
    experiment = ("dvc", "exp", "run", "train@text", "-S")
    output = project.run(*experiment, "text.train.lr=0.02", "--temp", "-n", "apart").stdout
    assert re.findall("Running stage '(.*)'", output) == ["link@text", "train@text"]
    project.run(*experiment, "text.data.max_documents=100", "--queue", "-n", "queued")
    project.run("dvc", "exp", "run", "--run-all")
    for name, key in (("apart", "text.train.lr"), ("queued", "text.data.max_documents")):
        found = json.loads(project.run("kilnline", "diff", "HEAD", name, "--json").stdout)
        assert [one["name"] for one in found["params"]] == [key] and found["inputs"] == []
        assert found["branches"]["text"]["weights"]
    assert project.run("git", "status", "--porcelain").stdout == ""


@pytest.mark.skipif(not shutil.which("moto_server"), reason="moto_server is not on PATH")
def test_a_clone_that_pulls_from_s3_has_nothing_to_run(project, tmp_path):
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
        clone = project.at(tmp_path / "clone")
        clone.run("dvc", "pull", env=keys)
    assert clone.repro() == []
    assert clone.run("git", "status", "--porcelain").stdout == ""
    weights = "data/text/export/model.safetensors"
    assert (clone.root / weights).read_bytes() == (project.root / weights).read_bytes()
    # The clone has no run cache, yet a snapshot of it finds the work done.
    clone.run("kilnline", "run", "--set", "runtime.progress=false", "--name", "x")
    assert clone.json(".kilnline/runs/x/run.json")["ran"] == []


def test_a_new_version_from_a_git_url_reruns_the_stages_that_it_affects(source, project, tmp_path):
    newer = source.at(shutil.copytree(source.root, tmp_path / "source"))
    newer.append("kilnline/core/errors.py", "# A newer release.")
    newer.append("kilnline/report/page.py", "NEWER = 1")
    newer.replace("pyproject.toml", f'"{own_version()}"', '"99.0"')
    newer.commit()
    install(newer, tmp_path / "venv", f"git+{newer.root.as_uri()}")
    copy = shutil.copytree(project.root, tmp_path / "copy", ignore=shutil.ignore_patterns("tmp"))
    upgraded = InstalledProject(copy, tmp_path / "venv")
    assert upgraded.repro() == ["report@text"]
    assert f"pins kilnline {own_version()}, but this is 99.0" in upgraded.output
    (copy / "requirements.txt").unlink()
    upgraded.run("kilnline", "init", ".")
    pins = (copy / "requirements.txt").read_text()
    assert re.search(r"@ git\+file://.*@\w{40}\nkilnline==99.0", pins)


def test_init_overwrites_nothing(tmp_path, capsys):
    for name in (".gitignore", "README.md", "requirements.txt"):
        (tmp_path / name).write_text("mine")
    assert main(["init", str(tmp_path)]) == 0
    assert {"mine", "/.kilnline/"} <= set((tmp_path / ".gitignore").read_text().splitlines())
    assert (tmp_path / "requirements.txt").read_text().startswith("mine\n")
    for name in ("params.yaml", "dvc.yaml"):
        (tmp_path / name).write_text("mine")
    assert main(["init", str(tmp_path)]) == 0
    assert "kept dvc.yaml" in capsys.readouterr().out
    assert {(tmp_path / name).read_text() for name in ("params.yaml", "dvc.yaml", "README.md")} == {
        "mine"
    }

    (tmp_path / "other" / "tasks").mkdir(parents=True)
    assert main(["init", str(tmp_path / "other")]) == 1
    assert "is in the way" in capsys.readouterr().err
    assert os.listdir(tmp_path / "other") == ["tasks"]


def test_advice_names_the_packages_of_each_extra():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert all(list(EXTRAS[name]) == declared["optional-dependencies"][name] for name in EXTRAS)
