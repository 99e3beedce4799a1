"""`kilnline diff` and DVC's own diffs, on two commits of a real text pipeline."""

import json
import re
import shutil
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml
from safetensors import numpy as numpy_files
from safetensors import torch as torch_files

from kilnline.cli.main import main
from kilnline.compare.weights import compare_weights
from kilnline.core.errors import KilnlineError
from kilnline.scoring.evaluation import Chart, write_evaluation
from tests.outputs import EVALUATION
from tests.pipelines import TINY_TEXT
from tests.project import ROOT, Project
from tests.terminal import on_a_terminal

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """`old` and HEAD differ in their corpus and vocabulary. The run `new` is HEAD."""
    project = Project(tmp_path_factory.mktemp("diff"), *TINY_TEXT, "text.tokenizer.vocab_size=400")
    project.run("dvc", "remote", "add", "-d", "folder", tmp_path_factory.mktemp("remote"))
    project.repro()
    project.commit()
    project.run("git", "tag", "old")
    project.set("text.data.max_documents=300", "text.tokenizer.vocab_size=420")
    project.kilnline("run", "--name", "new")
    project.commit()
    project.run("dvc", "push", "--all-commits")
    return project


@pytest.fixture
def project(history, tmp_path_factory, monkeypatch):
    copy = history.copied_into(tmp_path_factory.mktemp("copy"))
    monkeypatch.chdir(copy.root)
    return copy


@pytest.fixture
def diff(capsys):
    def printed(*arguments):
        assert main(["diff", *map(str, arguments)]) == 0
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in arguments else output

    return printed


def test_revisions_differ_in_causes_and_inside_artifacts(project, diff):
    found = diff("old", "HEAD", "--json")
    assert (found["format"], found["format_version"]) == ("kilnline-diff", 1)
    assert {one["name"]: (one["a"], one["b"]) for one in found["params"]} == {
        "text.data.max_documents": (200, 300),
        "text.tokenizer.vocab_size": (400, 420),
    }
    assert found["inputs"] == found["missing"] == []
    causes = {one["stage"]: one["because"] for one in found["stages"] if one["outputs"] == "differ"}
    assert causes["ingest@text"] == ["text.data.max_documents"]
    assert causes["tokenizer@text"] == ["text.tokenizer.vocab_size", "ingest@text"]

    text = found["branches"]["text"]
    totals = [sum(count[side] for count in text["counts"]) for side in "ab"]
    assert totals == pytest.approx([200, 300], abs=5)  # less held-out near-duplicates
    merges = text["merges"]
    assert merges["lost"]
    assert len(merges["added"]) - len(merges["lost"]) == merges["b"] - merges["a"] == 20
    assert {"name": "vocab_size", "a": 400, "b": 420} in text["tokenizer"]
    assert {"name": "lm_head.weight", "a": [400, 128], "b": [420, 128]} in text["weights"]["shapes"]
    assert (
        text["scores"]["b"]["value"] == project.json("reports/text/metrics.json")["bits_per_byte"]
    )
    [delta] = text["scores"]["deltas"]
    [held_out] = (count for count in text["counts"] if count["split"] == "val")
    assert (delta["pairs"], text["scores"]["unpaired"]) == (
        held_out["a"],
        held_out["b"] - held_out["a"],
    )
    assert delta["a"] == pytest.approx(text["scores"]["a"]["value"])
    assert delta["low"] < delta["delta"] < delta["high"]


def test_every_kind_of_side_gives_the_same_answer(project, diff, tmp_path, monkeypatch):
    expected = diff("old", "HEAD", "--json")["branches"]["text"]
    for side in ("new", "workspace", ".kilnline/runs/new"):
        assert diff("old", side, "--json")["branches"]["text"] == expected
    from_exports = expected | {"tokenizer": None}  # an export has no TOKENIZER_STATS.json
    assert diff("old", "data/text/export", "--json")["branches"]["text"] == from_exports

    project.run("dvc", "get", ".", "data/text/export", "--rev", "old", "-o", tmp_path / "a")
    shutil.copytree("data/text/export", tmp_path / "b")
    monkeypatch.chdir(tmp_path)  # no project here
    assert diff("a", "b", "--json")["branches"]["text"] == from_exports
    assert "Nothing differs." in diff("a", "a")


def test_without_arguments_it_shows_edits_that_have_not_run(project, diff):
    assert diff().startswith("Nothing differs.\n")
    project.set("text.evaluate.samples=1")
    project.append("kilnline/report/page.py", "EDITED = 1")
    found = diff("--json")
    assert found["params"] == [{"name": "text.evaluate.samples", "a": 0, "b": 1}]
    assert found["inputs"] == [{"path": "kilnline/report/page.py", "kind": "code"}]
    due = ["evaluate@text", "export@text", "report@text"]
    assert [(one["stage"], one["outputs"]) for one in found["stages"]] == [
        (stage, "out of date") for stage in due
    ]
    assert found["out_of_date"] == {"workspace": due}


def test_auto_is_shown_as_the_value_that_was_used(project, diff):
    project.set("text.train.lr=0.003", "text.model.hidden=64", "text.train.clip=0.5")
    assert {one["name"]: (one["a"], one["b"]) for one in diff("--json")["params"]} == {
        "text.train.lr": (0.012, 0.003),
        "text.model.hidden": (128, 64),
        "text.train.clip": (1.0, 0.5),
    }
    project.run("git", "checkout", ".")
    project.set("text.train.lr=0.012")
    assert diff("--json")["params"] == []


def test_a_source_file_counts_as_data_and_its_name_stays_text(project, diff):
    (project.root / "<b>a|b.txt").write_text("Some text.\n")
    project.set("text.source=<b>a|b.txt")
    assert diff("--json")["inputs"] == [{"path": "<b>a|b.txt", "kind": "data"}]
    assert r"| text.source | builtin | &lt;b&gt;a\|b.txt |" in diff("--markdown")
    diff("--html", "page.html")
    assert "&lt;b&gt;a|b.txt" in (project.root / "page.html").read_text()


def test_the_page_overlays_both_curves(project, diff, tmp_path):
    diff("old", "new", "--html", tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text().count("<polyline") == 4  # training and validation


def test_seeds_train_under_a_bar_on_a_terminal_and_are_a_side_of_a_diff(project, diff):
    words = ("run", "--seeds", "2", "--name", "both", "--target", "evaluate")
    screen = on_a_terminal(project, sys.executable, "-m", "kilnline", *words)
    assert re.search(r"\rtrain@text \| train: +0%\|.*\| 0/4 ", screen) and "\x1e" not in screen
    assert screen.count("train@text | train: step 4/4") == screen.count("train@text: cached") == 1
    path = ".kilnline/runs/both-seed{}/reports/text/metrics.json"
    scores = [project.json(path.format(seed))["bits_per_byte"] for seed in (0, 1)]
    assert re.search(rf"both +{np.mean(scores):.4g} +{np.std(scores, ddof=1):.4g} +2 ", screen)
    assert (project.root / ".kilnline/sweeps/both/index.html").read_text().count("<polygon") == 2

    found = diff("old", "both", "--json")
    assert {"name": "text.train.seed", "a": 0, "b": [0, 1]} in found["params"]
    assert found["branches"]["text"]["scores"]["by_seed"]["b"] == scores
    assert "With one seed for a, seed variance is unmeasured" in diff("old", "both")
    for sides in (("both-seed0", "both-seed1"), ("workspace", "both"), ("HEAD", "both-seed1")):
        found = diff(*sides, "--json")["branches"]["text"]["scores"]
        assert found["luck"] == "only seeds differ"
        assert found["deltas"][0]["verdict"] in ("luck of the seed", "within noise")


def test_a_missing_artifact_is_named_with_a_command_that_fetches_it(project, diff):
    project.run("dvc", "gc", "-w", "-f")
    found = diff("old", "HEAD", "--json")
    assert found["branches"]["text"]["weights"] is None
    [missing] = (one for one in found["missing"] if one["path"] == "data/text/model")
    assert missing["command"] in diff("old", "HEAD")
    [score] = (
        one for one in found["branches"]["text"]["metrics"] if one["name"] == "bits_per_byte"
    )
    assert score["a"] != score["b"] == project.json("reports/text/metrics.json")["bits_per_byte"]
    assert diff("old", "HEAD").startswith("Only the scores in git are here")
    project.run(*missing["command"].split())
    assert diff("old", "HEAD", "--json")["branches"]["text"]["weights"]


def test_unknown_and_ambiguous_names_are_refused(project, capsys):
    assert main(["diff", "nowhere"]) == 1
    assert "nowhere is no git revision" in capsys.readouterr().err
    project.run("git", "tag", "new")
    assert main(["diff", "new"]) == 1
    assert "both a run and a git revision" in capsys.readouterr().err


def test_a_clone_that_pulls_from_a_folder_has_nothing_to_run(project, tmp_path):
    project.run("git", "clone", "-q", ".", tmp_path / "clone")
    in_clone = ("dvc", "--cd", tmp_path / "clone")
    project.run(*in_clone, "pull")
    status = json.loads(project.run(*in_clone, "status", "--json").stdout)
    assert status == {"link@text": ["always changed"]}


def test_the_workflow_for_pull_requests_posts_the_diff_and_fails_a_worse_one(project, tmp_path):
    """Its last step runs in a clone, as on GitHub, with a `gh` that prints what it is given."""
    page = (ROOT / "docs/diffing.md").read_text()
    workflow = yaml.safe_load(re.search(r"```yaml\n(# .github.*?)```", page, re.DOTALL)[1])
    script = 'gh() { echo "gh $*"; cat "$5"; }\n' + workflow["jobs"]["diff"]["steps"][-1]["run"]
    base = project.run("git", "rev-parse", "HEAD").stdout.strip()
    project.set("text.train.lr=0.00001")
    assert main(["diff", "--fail-if-worse"]) == 2  # the edit has not run yet
    project.kilnline("run")
    project.commit()
    project.run("dvc", "push")
    project.run("git", "clone", "-q", ".", tmp_path / "clone")
    clone = project.at(tmp_path / "clone")
    clone.run("git", "checkout", "-q", "--detach")
    job = clone.run("bash", "-ec", script, env={"BASE": base, "NUMBER": "7"}, check=False)
    log, _, comment = job.stdout.partition("gh pr comment 7 --body-file diff.md\n")
    assert job.returncode == 1 and "\nworse: In text, bits per byte went from" in log, job.stdout
    assert f"workspace looks worse than {base}" in comment
    assert "| text.train.lr | 0.012 | 1e-05 |" in comment


def test_dvcs_own_commands_work(project):
    assert "data/text/model/" in project.run("dvc", "diff", "old").stdout
    assert "max_documents" in project.run("dvc", "params", "diff", "old").stdout
    assert "bits_per_byte" in project.run("dvc", "metrics", "diff", "old").stdout
    project.run("dvc", "plots", "diff", "old", "-o", ".kilnline/plots")
    assert "reports/text/loss.csv" in (project.root / ".kilnline/plots/index.html").read_text()


def test_names_from_data_stay_text_in_dvcs_plots(project, tmp_path):
    name = "</script><b>x"
    chart = Chart("", "", "", [name], {f"<!--{name}": [1.0]})
    write_evaluation(
        replace(EVALUATION, charts=[chart]), {}, tmp_path, project.root / "reports/text"
    )
    project.run("dvc", "plots", "show", "reports/text/scores.csv")
    page = (project.root / "dvc_plots/index.html").read_text()
    assert "/script\\uff1e" in page and "<b>" not in page and "<!--" not in page
    assert "dvc_plots" not in project.run("git", "status", "--porcelain").stdout


def test_an_experiment_is_a_revision(project, diff):
    change = "text.tokenizer.vocab_size=425"
    project.run("dvc", "exp", "run", "-n", "larger", "-S", change, "tokenizer@text")
    found = diff("HEAD", "larger", "--json")
    assert found["params"] == [{"name": "text.tokenizer.vocab_size", "a": 420, "b": 425}]
    assert len(found["branches"]["text"]["merges"]["added"]) == 5
    assert found["out_of_date"]["larger"][:2] == ["tokenize@text", "train@text"]


def saved(folder, tensors, module=numpy_files):
    folder.mkdir()
    module.save_file(tensors, folder / "model.safetensors")
    return folder


def test_relative_change_is_by_layer_and_needs_little_memory(tmp_path):
    big = np.ones((4096, 4096), np.float32)
    same = {"blocks.10.w": np.ones(3), "scale": np.array(2.0), "empty": np.ones((0, 2))}
    a = {"blocks.2.w": big, "blocks.2.b": np.full(1, 3 * 4096.0), "head.bias": np.zeros(2), **same}
    b = a | {"blocks.2.w": 2 * big, "head.bias": np.ones(2), "new": np.ones(5)}
    folders = saved(tmp_path / "a", a), saved(tmp_path / "b", b)
    (tmp_path / "b/steps").mkdir()
    saved(tmp_path / "b/steps/5", same)  # a model along the way is no part of the final one
    tracemalloc.start()
    weights = compare_weights(*folders)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < big.nbytes
    assert [(layer.name, layer.relative_change) for layer in weights.layers] == [
        ("blocks.2", pytest.approx(10**-0.5)),
        ("blocks.10", 0),
        ("head", None),
        ("scale", 0),
    ]
    assert [(one.name, one.a, one.b) for one in weights.shapes] == [("new", None, [5])]


def test_bfloat16_weights_are_read_and_damaged_ones_named(tmp_path):
    a = saved(tmp_path / "a", {"w": torch.ones(4)}, torch_files)
    b = saved(tmp_path / "b", {"w": torch.full((4,), 1.5, dtype=torch.bfloat16)}, torch_files)
    assert compare_weights(a, b).layers[0].relative_change == 0.5
    (b / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(KilnlineError, match="is damaged"):
        compare_weights(a, b)
