"""What a real `dvc repro` runs again, and what it leaves alone."""

import json
import shutil
import tomllib

import pytest
import torch
import transformers

from kilnline.cli.main import main
from kilnline.core.files import content_hash
from tests.pipelines import Background
from tests.project import ROOT, STAGES, Project, wait_for
from tests.tiny import write_corpus

pytestmark = pytest.mark.slow

TINY = (
    *("branches=[text]", "text.tokenize.block_size=32", "text.evaluate.samples=0"),
    "text.model={hidden: 16, mlp: 32, layers: 1, heads: 2}",
    "text.train.steps=4",
)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Committed and pushed, with a source that git ignores."""
    project = Project(tmp_path_factory.mktemp("finished"), *TINY, "text.source=corpus")
    project.append(".gitignore", "/corpus")
    write_corpus(project.root / "corpus/a.txt")
    project.run("dvc", "remote", "add", "-d", "folder", tmp_path_factory.mktemp("remote"))
    assert project.repro() == [f"{stage}@text" for stage in STAGES]
    project.commit()
    project.run("dvc", "push")
    return project


@pytest.fixture
def project(finished, tmp_path, monkeypatch):
    copy = finished.at(shutil.copytree(finished.root, tmp_path / "project"))
    monkeypatch.chdir(copy.root)
    return copy


def test_only_code_that_a_stage_loads_reruns_it(project, capsys):
    project.append("kilnline/core/errors.py", "# A remark.")
    project.replace("kilnline/lm/loss.py", '"""Cross-entropy', '"""The cross-entropy')
    project.append("kilnline/engine/optimizers/lion.py", "UNUSED = 1")
    project.append("kilnline/project/params.py", "MERGED = 1")  # its result is hashed instead
    assert project.repro() == []
    project.replace("kilnline/engine/optimizers/muon.py", "_RMS = 0.2", "_RMS = 0.3")
    assert main(["diff", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["inputs"] == [
        {"path": "kilnline/engine/optimizers/muon.py", "kind": "code"}
    ]
    assert project.repro("train") == ["train@text"]
    project.append("kilnline/branches/text/sources/ingest.py", "READ = 1")
    assert project.repro("ingest") == ["ingest@text"]


def test_a_language_models_edit_does_not_retrain_the_mae(tmp_path):
    small = ("mae.data={image_size: 8, frames: 2, places: 10}", "mae.train.steps=1")
    project = Project(tmp_path, "branches=[mae]", *small)
    assert "train@mae" in project.repro("train")
    for file in tmp_path.glob("kilnline/lm/**/*.py"):
        project.append(file, "EDITED = 1")
    assert project.repro("train") == []


def test_data_is_hashed_as_ingest_lists_it(tmp_path):
    project = Project(tmp_path / "project", *TINY, "text.source=~/latest")

    def ingested(home="home"):
        """Whether the stage ran, and so made another corpus."""
        dataset = project.root / "data/text/dataset"
        before = dataset.exists() and content_hash(dataset)
        ran = project.repro("ingest", env={"HOME": str(tmp_path / home)})
        assert bool(ran) == (content_hash(dataset) != before)
        return bool(ran)

    for seed, name in enumerate(("v1/a", "v1/nested/b", "v2/a", "linked/c", "other/latest/a")):
        write_corpus(tmp_path / f"{name}.txt", seed)
    (tmp_path / "v1/nested/.dvc").mkdir()
    (tmp_path / "v1/more").symlink_to(tmp_path / "linked")
    (tmp_path / "home").mkdir()
    (tmp_path / "home/latest").symlink_to(tmp_path / "v1")
    assert ingested()
    (tmp_path / "v1/.DS_Store").write_text("clutter")
    (tmp_path / "v1/a.txt").touch()
    assert not ingested()
    for edited in ("linked/c.txt", "v1/nested/b.txt"):
        project.append(tmp_path / edited, "\nMore words.")
        assert ingested(), edited
    (tmp_path / "home/latest").unlink()
    (tmp_path / "home/latest").symlink_to(tmp_path / "v2")
    assert ingested()
    assert ingested("other")


def test_a_source_in_a_preset_is_tracked(tmp_path):
    project = Project(tmp_path, *TINY, "text.source=auto")
    for seed, name in enumerate("ab"):
        write_corpus(tmp_path / f"{name}.txt", seed)
    project.replace("presets/text.yaml", "smoke:\n", "smoke:\n  source: a.txt\n")
    assert project.repro("ingest") == ["ingest@text"]
    project.append("a.txt", "\nMore words.")
    assert project.repro("ingest") == ["ingest@text"]
    project.replace("presets/text.yaml", "a.txt", "b.txt")
    assert project.repro("ingest") == ["ingest@text"]
    assert project.json("data/text/dataset/dataset.json")["source"] == "b.txt"


def test_named_runs_do_not_read_an_unchanged_source_again(project, tmp_path):
    project.repro("link")
    # Every Python process then notes the files that it opens in the corpus.
    hook = f"""
import sys
def note(event, arguments):
    if event == "open" and "/corpus/" in str(arguments[0]):
        open({str(tmp_path / "opened")!r}, "w").close()
sys.addaudithook(note)"""
    project.append(tmp_path / "hook/sitecustomize.py", hook)
    watched = {"PYTHONPATH": str(tmp_path / "hook")}
    sweep = ("sweep", "text.tokenizer.vocab_size=300,310", "--target", "tokenizer")
    assert project.kilnline(*sweep, env=watched).stdout.count("ingest@text: cached") == 2
    assert not (tmp_path / "opened").exists()
    (project.root / "corpus/a.txt").touch()
    assert project.repro("ingest", env=watched) == [] and (tmp_path / "opened").exists()


def test_a_diff_names_the_changed_files_of_a_source(project, capsys):
    write_corpus(project.root / "corpus/new/b.txt", seed=1)
    assert main(["diff", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["inputs"] == [{"path": "corpus/new/b.txt", "kind": "data"}]
    assert found["stages"][0] == {
        "stage": "ingest@text",
        "outputs": "out of date",
        "because": ["corpus/new/b.txt"],
    }


def test_results_record_the_versions_that_made_them(finished):
    release = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    expected = {"kilnline": release, "torch": torch.__version__}
    expected["transformers"] = transformers.__version__
    for file in ("model/training.json", "evaluation/evaluation.json", "export/kilnline.json"):
        assert finished.json(f"data/text/{file}")["versions"] == expected
    for page in ("data/text/export/README.md", "reports/text/index.html"):
        assert f"kilnline {release}, torch" in (finished.root / page).read_text()


def test_a_clone_without_the_source_trains_and_deletes_nothing(finished, tmp_path):
    finished.run("git", "clone", "-q", ".", tmp_path / "clone")
    clone, absent = finished.at(tmp_path / "clone"), "text.source: corpus is absent here"
    clone.run("dvc", "pull", "data/text/tokenizer", "data/text/tokens")
    assert "--allow-missing" in clone.run("dvc", "repro", check=False).stdout
    clone.set("text.train.lr=0.02")
    assert clone.repro("--allow-missing", "train") == ["train@text"]
    clone.run("git", "checkout", ".")
    clone.run("dvc", "pull", "--force")
    assert clone.repro() == [] and absent in clone.output
    clone.append("corpus/.gitkeep", "")
    assert "--force" in clone.kilnline("run", "--force", check=False).stdout
    for command in (["summary"], ["diff"], ["check"]):
        assert absent in clone.kilnline(*command).stdout
    assert "Nothing differs" in clone.kilnline("diff").stdout
    named = clone.kilnline("run", "--set", "text.train.seed=1", "--target", "train").stdout
    assert absent in named and "ingest@text: cached" in named and "train@text: done" in named

    dataset = content_hash(clone.root / "data/text/dataset")
    clone.append("kilnline/branches/text/sources/listing.py", "EDITED = 1")
    assert clone.repro() == [] and "although its code has changed" in clone.output
    for change, said in [
        ("text.data.max_documents=auto", "cannot run again for the change to text.data.max_doc"),
        ("text.data.max_documents=50", "cannot run again for the change to text.data.max_doc"),
        ("text.source=korpus", "'korpus' does not exist. Give the path"),
    ]:
        clone.set(change)
        assert said in clone.run("dvc", "repro", check=False).stdout
    assert content_hash(clone.root / "data/text/dataset") == dataset


def test_an_edit_of_code_during_a_stage_caches_nothing_unless_it_is_a_comment(project):
    hold = "import os, time\ndef wait():\n print('waiting')\n while os.path.exists('hold'):\n"
    project.append("probes.py", f"{hold}  time.sleep(0.02)\n return 1")
    project.set("text.evaluate.metrics=[probes:wait]")
    for edit, status in (("EDITED = 1", 255), ("# A remark.", 0)):
        project.append("hold", "")
        with Background(project, "dvc", "repro", "evaluate", env={"PYTHONUNBUFFERED": "1"}) as run:
            run.expect("waiting")
            project.append("probes.py", edit)
            (project.root / "hold").unlink()
            assert run.wait() == status
        assert ("probes.py changed while the stage ran" in run.output) == bool(status)


def test_training_resumes_after_harmless_changes_and_else_says_why_not(project, capsys):
    project.set("text.train.steps=100000", "runtime.checkpoint_seconds=0")

    def steps():
        found = project.root.glob(".kilnline/checkpoints/text/*/[0-9]*.safetensors")
        return {file for file in found if not file.with_name("finished").exists()}

    def interrupted():
        before = steps()
        with Background(project, "dvc", "repro", "train") as run:
            wait_for(lambda: steps() - before or run.process.poll())
            assert "running" in listing() and "which is running" in listing("--clear")
            run.process.kill()
            run.wait()
        return run.output

    def listing(*arguments):
        assert main(["checkpoints", *arguments]) == 0
        return capsys.readouterr().out

    assert "afresh, because" not in interrupted()
    project.append("kilnline/engine/loop.py", "# A remark.")
    project.append("kilnline/branches/text/evaluate.py", "EDITED = 1")
    project.set("text.train.accumulation=2", "text.train.activation_checkpointing=true")
    assert "`dvc repro` resumes it" in listing()
    assert "resuming at step" in interrupted()

    project.append("kilnline/lm/loss.py", "EDITED = 1")
    project.set("text.train.lr=0.02")
    reason = "text.train.lr, kilnline/lm/loss.py"
    assert f"abandoned  the workspace differs in {reason}" in listing()
    assert f"starting afresh, because {reason} changed" in interrupted()
    (row,) = listing().splitlines()[2:]  # the abandoned one was cleared while that run went on
    assert "which is interrupted" in listing("--clear") and steps()
    assert "of 1 run(s)" in listing("--clear", row.split()[0]) and not steps()


def test_a_finished_run_is_not_passed_off_as_one_with_other_accumulation(project, capsys):
    project.run_here("text", "train")
    assert "resuming at step 4" in capsys.readouterr().err
    project.set("text.train.accumulation=2")
    project.run_here("text", "train")
    assert "resuming" not in capsys.readouterr().err
