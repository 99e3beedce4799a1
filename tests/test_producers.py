"""A source that one of the user's own stages makes is built first, and never read stale."""

import shutil
from pathlib import Path

import pytest
import yaml

from kilnline.branches.text.data.corpus import read_documents
from kilnline.core.errors import KilnlineError
from kilnline.core.user_stages import outputs_at
from kilnline.project.checks import check_project
from kilnline.project.producers import produced_inputs
from kilnline.runs.request import Request
from kilnline.runs.run import prepare
from kilnline.runs.sweep_plan import inputs_digest
from tests.project import Project
from tests.tiny import write_corpus
from tests.tuning import TINY

CLEAN = """
import pathlib, sys
source, target = map(pathlib.Path, sys.argv[1:])
target.parent.mkdir(exist_ok=True)
target.write_text(source.read_text().replace("warm", {word!r}))
print("cleaning", source)
"""
STAGE = {
    "cmd": "python -S clean.py raw/a.txt cleaned/a.txt",
    "deps": ["clean.py", "raw"],
    "outs": ["cleaned"],
}
FLOW = (
    "from flows.pipeline import pipeline\n"
    "pipeline(overrides=['text.train.seed=1'], target='ingest', name='flowed')"
)


def project_with(root, stages, *changes):
    """The user's stages come last, so DVC would by itself run them after ours."""
    project = Project(root, *TINY, "text.source=cleaned", *changes)
    pipeline = yaml.safe_load((root / "dvc.yaml").read_text())
    pipeline["stages"] |= stages
    (root / "dvc.yaml").write_text(yaml.safe_dump(pipeline, sort_keys=False))
    write_corpus(root / "raw/a.txt")
    clean_to(project, "hot")
    return project


def clean_to(project, word):
    (project.root / "clean.py").write_text(CLEAN.format(word=word))


def words_in(project, run=None):
    folder = project.root / ".kilnline/runs" / run if run else project.root
    return {text.split()[-1] for text in read_documents(folder / "data/text/dataset", "train")}


@pytest.mark.slow
def test_dvc_repro_makes_the_source_first_and_once(tmp_path):
    project = project_with(tmp_path, {"clean": STAGE})
    assert project.repro("ingest", "clean") == ["clean", "ingest@text"]
    assert words_in(project) == {"hot"}
    clean_to(project, "cold")
    assert project.repro("ingest") == ["clean", "ingest@text"]
    assert words_in(project) == {"cold"}

    for name in ("raw", "cleaned"):  # as in a clone that pulled only the data set
        shutil.rmtree(tmp_path / name)
    assert project.repro("ingest") == [] and "cleaned is absent here" in project.output

    write_corpus(tmp_path / "raw/a.txt")
    (tmp_path / "clean.py").write_text("import os; os.mkdir('cleaned')")
    assert "clean left no file" in project.run("dvc", "repro", "ingest", check=False).stdout


@pytest.mark.slow
def test_a_stage_that_link_lists_runs_once_although_dvc_cannot_cache_it(tmp_path):
    project = project_with(tmp_path, {"clean": STAGE | {"always_changed": True}})
    project.replace(
        "dvc.yaml",
        "      always_changed: true",
        "      always_changed: true\n      deps: [cleaned]",
    )
    assert project.repro("ingest", "clean") == ["clean", "ingest@text"]
    clean_to(project, "cold")
    said = project.kilnline(
        "run", "--set", "text.train.seed=1", "--target", "ingest", "--name", "a"
    )
    assert said.stdout.count("cleaning") == 1 and words_in(project, "a") == {"cold"}


@pytest.mark.slow
def test_named_runs_and_sweeps_make_their_own_copy(tmp_path):
    project = project_with(tmp_path, {"clean": STAGE})
    target = ("--target", "ingest", "--name")
    project.kilnline("run", *target, "scratch")
    assert words_in(project) == {"hot"}
    clean_to(project, "cold")
    said = project.kilnline("sweep", "text.train.seed=1,2", *target, "grid").stdout
    assert words_in(project, "grid-1") == words_in(project, "grid-2") == {"cold"}
    assert said.count("cleaning") == 1 and "ingest@text: cached" in said
    assert "hot" in (tmp_path / "cleaned/a.txt").read_text(), "the workspace is left alone"
    assert "ingest@text: cached" in project.kilnline("run", *target, "workspaces").stdout
    assert words_in(project) == {"cold"}


@pytest.mark.slow
def test_a_flow_reads_a_folder_of_outputs_and_the_users_own_files(tmp_path):
    each = {
        "cmd": "python -S clean.py raw/${item}.txt cleaned/${item}.txt",
        "deps": ["clean.py", "raw/${item}.txt"],
        "outs": ["cleaned/${item}.txt"],
    }
    project = project_with(tmp_path / "project", {"clean": {"foreach": ["a"], "do": each}})
    write_corpus(project.root / "cleaned/by_hand.txt", seed=1)
    project.append("cleaned/a.txt", "an old copy")
    project.run("python", "-c", FLOW, env={"PREFECT_HOME": str(tmp_path / "prefect")})
    assert words_in(project, "flowed") == {"hot", "warm"}


@pytest.mark.slow
def test_a_pipeline_in_a_subfolder_and_a_dvc_experiment(tmp_path):
    project = project_with(tmp_path, {"clean": STAGE})
    project.commit()
    project.run("dvc", "exp", "run", "--temp", "--name", "tried", "ingest")
    project.run("dvc", "exp", "apply", "tried", check=False)  # it misses the later stages
    assert words_in(project) == {"hot"}

    stage = STAGE | {"cmd": "python -S ../clean.py ../raw/a.txt cleaned/a.txt"}
    stage["deps"] = ["../clean.py", "../raw"]
    project.append("prepare/dvc.yaml", yaml.safe_dump({"stages": {"clean": stage}}))
    clean_to(project, "cold")
    given = ("--set", "text.source=prepare/cleaned", "--target", "ingest")
    project.kilnline("run", *given, "--name", "below")
    assert words_in(project, "below") == {"cold"}


@pytest.mark.parametrize(
    "change",
    [
        "physics.source=made/scenes",
        "mae.source=./made/",
        "agent.data.questions=made/questions.csv",
        "text.source=[{path: builtin, weight: 1}, {path: made, weight: 1}]",
        "text.model.checkpoint=made/model",  # which also reads like a name on the Hub
        "text.evaluate.metrics=[probes:count]",
    ],
)
def test_every_kind_of_input_may_be_made_by_a_stage(tmp_path, monkeypatch, change):
    branch = change.partition(".")[0]
    stages = {"make": {"cmd": "true", "outs": [{"made": {"cache": False}}]}}
    project = project_with(tmp_path, stages, "text.source=builtin", f"branches=[{branch}]", change)
    project.append("probes.py", '__inputs__ = ["made/words.txt"]\ndef count(): ...')
    monkeypatch.chdir(tmp_path)
    produced = produced_inputs(tmp_path, check_project(tmp_path).branches[branch])
    assert [output.stage for output in produced] == ["make"]
    assert outputs_at(tmp_path, Path("made-by-hand")) == []


def test_a_stage_that_reads_the_branchs_own_results_is_refused(tmp_path):
    project = project_with(tmp_path, {"clean": STAGE | {"deps": ["data/text/export"]}})
    with pytest.raises(KilnlineError, match="dvc freeze clean"):
        project.run_here("text", "link")
    assert "dvc freeze clean" in project.kilnline("run", check=False).stdout


@pytest.mark.slow
def test_a_resumed_sweep_sees_edits_though_its_source_is_not_made_yet(tmp_path, monkeypatch):
    project = project_with(tmp_path, {"clean": STAGE}, "text.data.validation=held.txt")
    write_corpus(tmp_path / "held.txt", seed=1)
    monkeypatch.chdir(tmp_path)

    def digest():
        with prepare(tmp_path, Request("any", ("text.train.seed=1",)), print) as run:
            return inputs_digest(run)

    first = digest()
    project.append("data/text/fingerprints/train.json", "as the workspace left it")
    assert digest() == first
    project.append("kilnline/lm/loss.py", "EDITED = 1")
    second = digest()
    clean_to(project, "cold")
    third = digest()
    write_corpus(tmp_path / "held.txt", seed=2)
    assert len({first, second, third, digest()}) == 4
