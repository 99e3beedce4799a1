"""Checkpoints last as long as their runs, and forcing trains again. All under real DVC."""

import shutil

import pytest

from kilnline.cli.main import main
from kilnline.project.cache import cache_folder, cached_files, locked_outputs
from tests.faults.__main__ import BRANCHES
from tests.pipelines import Background
from tests.project import Project, wait_for
from tests.tiny import write_corpus

pytestmark = pytest.mark.slow

EXTENDABLE = (
    *("branches=[text]", "text.source=corpus.txt", "text.tokenize.block_size=32"),
    "text.model={hidden: 16, mlp: 32, layers: 1, heads: 2}",
    "text.train={steps: 10, batch_size: 2, schedule: wsd, wsd_warmup: 2, precision: float32}",
)


def set_release(project, version):
    """Of the versions that a record names, kilnline's own is the one that a test can change."""
    text = f'[project]\nname = "kilnline"\nversion = "{version}"\n'
    (project.root / "pyproject.toml").write_text(text)


def trained_with(project, branch="text"):
    return project.json(f"data/{branch}/model/training.json")["versions"]["kilnline"]


def run(project, name, *overrides, force=False):
    options = [f"--set={override}" for override in overrides] + (["--force"] if force else [])
    return project.kilnline("run", "--target", "train", "--name", name, *options).stdout


def folders(project):
    return {file.parent for file in project.root.glob(".kilnline/checkpoints/*/*/0*.safetensors")}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """With a model in the workspace, and a run named `long`."""
    project = Project(tmp_path_factory.mktemp("trained"), *EXTENDABLE)
    write_corpus(project.root / "corpus.txt")
    set_release(project, "1")
    project.repro("train")
    run(project, "long", "text.train.steps=40")
    return project


@pytest.fixture
def project(trained, tmp_path, monkeypatch):
    copy = trained.copied_into(tmp_path)
    monkeypatch.chdir(copy.root)
    return copy


@pytest.fixture
def command(capsys):
    def output(*arguments):
        capsys.readouterr()
        assert main(["checkpoints", *arguments]) == 0
        return capsys.readouterr().out

    return output


def test_forcing_trains_again_but_a_model_that_was_never_cached_is_recovered(project):
    set_release(project, "2")
    (model, *_) = [out for out in locked_outputs(project.root)["train@text"] if "nfiles" in out]
    objects = cached_files(cache_folder(project.root), model)
    max(objects.values(), key=lambda file: file.stat().st_size).unlink()
    shutil.rmtree(project.root / "data/text/model")
    assert project.repro("train") == ["train@text"]
    assert "resuming at step 10" in project.output and trained_with(project) == "1"
    assert "train@text: cached" in run(project, "cached")
    assert project.json(".kilnline/runs/cached/run.json")["versions"]["kilnline"] == "1"

    project.repro("--force", "--single-item", "train@text")
    assert "resuming" not in project.output and "step 10, validation" in project.output
    assert trained_with(project) == "2" and len(folders(project)) == 2


@pytest.mark.parametrize("branch", ["physics", "mae", "agent"])
def test_forcing_trains_again_in_the_other_branches(tmp_path, branch):
    project = Project(tmp_path, f"branches=[{branch}]", *BRANCHES[branch][0])
    set_release(project, "1")
    project.repro("train")
    set_release(project, "2")
    project.repro("--force", "--single-item", f"train@{branch}")
    assert "resuming" not in project.output and trained_with(project, branch) == "2"


def test_a_runs_checkpoints_outlive_other_runs_and_go_with_it(project, command):
    assert "resuming" not in run(project, "forced", "text.train.steps=20", force=True)
    for seed in range(1, 8):
        project.set(f"text.train.seed={seed}")
        project.run_here("text", "train")
    assert len(folders(project)) == 7  # two named runs', the workspace's and four spares
    (project.root / ".kilnline/runs/long").rename(project.root / ".kilnline/runs/renamed")
    shutil.rmtree(project.root / ".kilnline/runs/forced")
    said = command("--clear")
    assert "belongs to renamed" in said and "belongs to workspace" in said and "of 5 run(s)" in said

    project.set("text.train.seed=0")
    assert "resuming at step 28, the last" in run(project, "longer", "text.train.steps=60")


def test_missing_checkpoints_are_named_and_no_setting_is_blamed(project, command, capsys):
    assert "of 1 run(s)" in command("--clear", "long")
    project.set("text.train.steps=60")
    project.run_here("text", "train")
    said = capsys.readouterr().err
    assert "the checkpoints of run long are missing" in said and "To extend runs" not in said


def test_an_interrupted_named_run_is_cleared_only_by_name(project, command):
    def interrupt(*options):
        before = set(project.root.glob(".kilnline/checkpoints/*/*/0*.safetensors"))
        endless = ["--set=text.train.steps=1000000", "--set=runtime.checkpoint_seconds=0"]
        words = ["run", "--target=train", "--name=big", "--set=text.train.lr=0.001", *endless]
        with Background(project, "python", "-m", "kilnline", *words, *options) as started:
            pattern = ".kilnline/checkpoints/*/*/0*.safetensors"
            wait_for(lambda: set(project.root.glob(pattern)) - before or started.process.poll())
        wait_for(lambda: "running" not in command())
        started.wait()
        return started.output

    interrupt()
    assert "which is interrupted and belongs to big" in command("--clear")
    assert "resuming at step" in interrupt("--force")
    assert "of 1 run(s)" in command("--clear", "big") and len(folders(project)) == 2
