"""`kilnline summary` says when its scores do not belong to the project as it is now."""

import shutil

import pytest

from kilnline.cli.main import main
from tests.hub_server import NAME, serve_dataset
from tests.project import Project
from tests.test_producers import STAGE, clean_to, project_with
from tests.test_remotes import QUICK, write_rows

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    changes = ("text.train.steps=2", "text.evaluate={samples: 0, metrics: [probes:one]}")
    project = project_with(tmp_path_factory.mktemp("finished"), {"clean": STAGE}, *changes)
    project.append("probes.py", "def one():\n    return 1")
    project.repro()
    project.commit()
    return project


@pytest.fixture
def project(finished, tmp_path):
    return finished.copied_into(tmp_path)


@pytest.fixture
def warning(project, capsys):
    def read():
        assert main(["summary", str(project.root)]) == 0
        said = capsys.readouterr().out
        assert "bits a byte" in said
        return "".join(line for line in said.splitlines() if "out of date" in line)

    return read


def test_it_names_what_changed_and_is_silent_once_that_is_undone(project, warning):
    assert warning() == ""
    for edit, said in [
        (lambda: project.set("text.train.lr=0.02"), "text.train.lr changed since train@text"),
        (lambda: project.append("probes.py", "X = 1"), "probes.py changed since evaluate@text"),
        (lambda: clean_to(project, "cold"), "clean.py changed since clean"),
        (lambda: project.set("text.source=raw"), "text.source, "),
        (lambda: project.set("text.export.formats=[onnx]"), "the export is out of date"),
        (lambda: project.append("probes.py", "def"), "may be out of date"),
    ]:
        edit()
        assert said in warning()
        project.run("git", "checkout", ".")
    project.append("probes.py", "# A remark.")
    for name in ("raw", "cleaned", "data/text/dataset"):  # as in a clone
        shutil.rmtree(project.root / name)
    assert warning() == ""


def test_it_warns_after_a_failed_run(project, warning):
    project.append("signum.py", "def build(model, lr):\n    raise ValueError")
    project.set("text.train.optimizer=signum:build")
    assert project.run("dvc", "repro", check=False).returncode
    assert "these scores are out of date" in warning() and "since train@text" in warning()


def test_it_warns_when_the_hub_has_new_data(tmp_path):
    write_rows(tmp_path / "hub/train.jsonl")
    project = Project(tmp_path / "project", *QUICK, f"text.source=hf://{NAME}")
    with serve_dataset(tmp_path / "hub") as hub:
        project.repro("evaluate", env=hub.environment)
        with hub.committing() as folder:
            write_rows(folder / "train.jsonl", seed=1)
        said = project.kilnline("summary", env=hub.environment).stdout
    assert f"scores are out of date, because hf://{NAME}/train.jsonl changed" in said
    assert not any(hub.head in file.read_text() for file in project.root.glob(".kilnline/pins/*"))


def test_it_warns_on_another_git_branch(project, warning):
    project.run("git", "switch", "-c", "other")
    project.replace("probes.py", "return 1", "return 2")
    project.repro("evaluate")
    project.commit()
    assert "the export is out of date" in warning()
    project.run("git", "switch", "main")
    assert "data/text/evaluation is not the result that dvc.lock records" in warning()
    project.run("dvc", "checkout")
    assert warning() == ""
