"""`kilnline diff --fail-if-worse`, on kept runs with known scores."""

import json
import shutil
from dataclasses import replace

import pytest

from kilnline.cli.main import main
from kilnline.compare.diff import compare
from kilnline.compare.gate import judge
from kilnline.compare.sources import open_run, open_with_its_seeds
from kilnline.compare.version import StageState
from kilnline.core.files import read_json, write_json
from kilnline.core.yaml_files import write_yaml
from tests.test_sweeps import STORED, keep_run, keep_sweep


def edit(file, change):
    write_json(file, change(read_json(file)))


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    root = tmp_path_factory.mktemp("gate")
    scores = {0.01: 3.0, 0.02: 2.0, 0.04: 2.01}
    rates = ["text.train.lr=0.01,0.02,0.04"]
    keep_sweep(root, "rates", rates, lambda lr, seed: [scores[lr] + seed / 50], (0, 1, 2))

    def scored_otherwise(name, score, change):
        folder = keep_run(root, name, ["text.train.lr=0.5"], score)
        edit(
            folder / "data/text/evaluation/evaluation.json", lambda stored: stored | change(stored)
        )

    def renamed(stored, shared, more=0):
        others = [stored["items"][0] | {"id": f"{shared} {at}"} for at in range(8 - shared + more)]
        return {"items": stored["items"][:shared] + others}

    scored_otherwise("elsewhere", 1.1, lambda stored: renamed(stored, 0))
    scored_otherwise("three-shared", 1.2, lambda stored: renamed(stored, 3))
    scored_otherwise("other-metric", 1.3, lambda stored: {"item_metric": "loss"})
    scored_otherwise("grown", 1.4, lambda stored: renamed(stored, 8, more=20))
    scored_otherwise("by-accident", 1.5, lambda stored: renamed(stored, 4, more=20))
    shutil.rmtree(keep_run(root, "unfetched", [], 1.6) / "data/text/evaluation")
    edit(keep_run(root, "unscored", [], 1.7) / "run.json", lambda stored: stored | {"stages": {}})
    return root


@pytest.mark.parametrize(
    ("a", "b", "status", "line"),
    [
        ("rates-2", "rates-1", 1, "worse: In text, error went from 2.02 for rates-2 to 3.02 for"),
        ("rates-1", "rates-2", 0, "not worse: In text, error went from 3.02"),
        ("rates-2", "rates-3", 0, "change: -0.0353 to +0.0553"),
        ("rates-2", "rates-2", 0, "have the same scores"),
        ("rates-2-seed0", "rates-1-seed0", 1, "leaves out seed variance"),
        ("rates-1-seed0", "rates-2-seed0", 0, "not worse:"),
        ("rates-2-seed0", "rates-2-seed2", 0, "differ only in their seeds"),
        ("rates-2", "grown", 0, "not worse:"),
        ("rates-2", "elsewhere", 2, "share too few held-out examples"),
        ("rates-2", "three-shared", 2, "share too few held-out examples"),
        ("grown", "by-accident", 1, "worse:"),
        ("by-accident", "grown", 2, "share too few held-out examples"),
        ("rates-2", "other-metric", 2, "scored with a different metric"),
        ("rates-2", "unfetched", 2, "the scores of unfetched are missing"),
        ("unscored", "rates-2", 2, "unscored has no scores"),
        ("unscored", "unscored", 2, "unscored has no scores"),
        ("rates-2", "nowhere", 2, "nowhere is no git revision"),
    ],
)
def test_the_status_and_the_last_line(kept, monkeypatch, capsys, a, b, status, line):
    monkeypatch.chdir(kept)
    assert main(["diff", a, b, "--json", "--fail-if-worse"]) == status
    printed = capsys.readouterr()
    assert printed.err.startswith(("not worse: ", "worse: ", "error: cannot compare: ")[status])
    assert line in printed.err
    if b != "nowhere":
        assert json.loads(printed.out)["b"] == b


def ruling_on(a, b):
    return judge(compare(a, b), a, b)


def test_stale_scores_and_other_branches_do_not_pass(kept):
    a = open_run(kept / ".kilnline/runs/rates-2-seed0")
    stale = {"evaluate@text": replace(a.stages["evaluate@text"], is_stale=True)}
    assert "older than its params" in ruling_on(a, replace(a, label="b", stages=stale)).reason
    assert ruling_on(a, replace(a, branches=["tuned"])).outcome == "cannot compare"
    more = ruling_on(a, replace(a, label="b", branches=["text", "tuned"]))
    assert more.outcome == "not worse" and "Only b has tuned" in more.reason


def test_a_change_in_an_earlier_branch_is_not_taken_for_seed_variance(kept):
    def after_base(name, rate):
        run = open_run(kept / ".kilnline/runs" / name)
        export = {"data/base/export": str(rate)}
        weights = {"data/base/export/model.safetensors": str(rate)}
        stages = run.stages | {
            "export@base": StageState("export", ("base.train",), {}, export),
            "train@text": replace(run.stages["train@text"], inputs=weights),
        }
        return replace(run, stages=stages, params=run.params | {"base.train.lr": rate})

    a = after_base("rates-2-seed0", 0.1)
    assert ruling_on(a, after_base("rates-2-seed2", 0.1)).outcome == "not worse"
    b = after_base("rates-2-seed2", 0.2)
    assert ruling_on(a, b).outcome == "worse"
    diff = compare(a, b)
    assert diff.inputs == [] and diff.stages[0].because == ["export@base"]


def test_an_export_is_set_beside_the_branch_of_its_kind(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run = keep_run(tmp_path, "chain", [], 1.0)
    blocks = {"base": {"kind": "text"}, "tuned": {"kind": "text"}}
    write_yaml(run / "params.yaml", {"preset": "smoke", "branches": list(blocks), **blocks})
    made = {"cmd": "export", "outs": [{"path": "data/tuned/export", "md5": "0"}]}
    edit(run / "run.json", lambda stored: stored | {"stages": {"export@tuned": made}})
    for folder in (run / "data/tuned/export", "data/tuned/export", "elsewhere"):
        shutil.copytree(STORED / "0.1/text/export", folder)
    assert main(["diff", "data/tuned/export", "chain", "--fail-if-worse"]) == 0
    assert main(["diff", "elsewhere", "chain", "--fail-if-worse"]) == 2
    assert "several text exports: base, tuned" in capsys.readouterr().err


def test_a_scheduled_run_is_compared_with_all_seeds_of_the_one_before(kept):
    side = open_with_its_seeds(kept, "rates-1-seed2")
    assert (side.label, list(side.by_seed("text")), side.chosen_from) == ("rates-1", [0, 1, 2], 1)
    assert open_with_its_seeds(kept, "grown").repeats == ()
