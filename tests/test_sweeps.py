"""Stored sweeps as tables, as a page and as a side of a diff, on runs with known scores."""

import csv
import io
import json
import re
import shlex
import shutil
from base64 import b64decode
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from safetensors.numpy import save_file

from kilnline.cli.main import build_parser, main
from kilnline.config.layers import with_overrides
from kilnline.config.schema import dotted
from kilnline.core.files import content_hash, read_json, write_json, write_text
from kilnline.engine.history import TRAINING
from kilnline.project.layout import Layout
from kilnline.report.curves import Curves, overlaid_losses
from kilnline.runs.listing import LISTING
from kilnline.runs.records import RUN
from kilnline.runs.request import Request, check
from kilnline.runs.results import Result, measured, ranked
from kilnline.runs.sweep import SWEEP, Sweep, expand, write_sweep
from kilnline.scoring.evaluation import Headline, Item
from tests.browser import check_page, opened
from tests.outputs import write_outputs
from tests.project import ROOT, Project

STORED = ROOT / "tests/stored"
MARKUP = "=</text><h6>&|b"
UNMEASURED = "seed variance is unmeasured"


def keep_run(root, name, overrides, score, weights=1000, tokens=800):
    """A kept run, as its stages would leave it."""
    kept = root / ".kilnline/runs" / name
    paths = Layout(kept, "text")
    params = {"preset": "smoke", "branches": ["text"], "text": {"train": {"seed": 0}}}
    params = with_overrides(params, overrides)
    values = score + np.linspace(-1, 1, 8) * (0.5 + score / 1000)
    items = [Item(str(at), "documents", value) for at, value in enumerate(values.tolist())]
    write_outputs(paths.data, headline=Headline("bits", score, True), items=items, extra={"x": 2.0})
    shutil.move(paths.data / "reports", paths.reports)
    save_file({"w": np.ones(1)}, paths.model / "model.safetensors")
    training = read_json(paths.model / "training.json") | {"params": params["text"]}
    costs = {"weights": weights, "tokens": tokens, "flops": 5 * weights * tokens}
    TRAINING.write(paths.model / "training.json", training | costs)
    write_text(kept / "params.yaml", yaml.safe_dump(params))
    stages = {
        f"{stage}@text": {
            "cmd": stage,
            "outs": [{"path": f"data/text/{out}", "md5": content_hash(paths.data / out)}],
        }
        for stage, out in (("train", "model"), ("evaluate", "evaluation"))
    }
    record = {"finished": f"2026-01-01T00:00:00.{len(list(kept.parent.iterdir())):03}+00:00"}
    record |= {"deployment": None, "overrides": overrides, "branches": ["text"], "ran": []}
    RUN.write(kept / "run.json", record | {"stages": stages})
    return kept


def keep_sweep(root, name, grid, outcome, seeds=(0,)):
    """`outcome` takes a point's values and a seed, and gives a score, then any costs."""
    results = []
    for number, point in enumerate(expand(grid) if grid else [{}], 1):
        group = f"{name}-{number}" if grid else name
        for seed in seeds:
            run = f"{group}-seed{seed}" if len(seeds) > 1 else group
            overrides = [*map("=".join, point.items()), f"text.train.seed={seed}"]
            kept = keep_run(
                root, run, overrides, *outcome(*map(yaml.safe_load, point.values()), seed)
            )
            results.append(measured(Result(run, "text", point, group=group), kept))
    write_sweep(root, Sweep(name, ["preset=smoke"], ranked(results), len(results)))


def law(weights, tokens):
    return 1.5 + 30 / weights**0.4 + 50 / tokens**0.3


def by_the_law(model, tokens, seed):
    weights = 100 * model["hidden"] ** 2
    return law(weights, tokens) * (1 + 0.001 * np.sin(weights + tokens)), weights, tokens


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweeps")
    scores = {0.01: 3.0, 0.02: 2.0, 0.04: 2.01}
    rates = ["text.train.lr=0.01,0.02,0.04"]
    keep_sweep(root, "rates", rates, lambda lr, seed: [scores[lr] + seed / 50], (0, 1, 2))
    keep_sweep(root, "base", [], lambda seed: [3 + seed / 50], (0, 1, 2))
    keep_sweep(root, "lucky", [], lambda seed: [1 + seed / 50], (3, 4, 5))
    keep_sweep(root, "once", [f"text.source='{MARKUP}',b"], lambda text, seed: [float(len(text))])
    sizes = ",".join(f"{{hidden: {width}, layers: 2}}" for width in (16, 32, 64))
    keep_sweep(
        root, "law", [f"text.model={sizes}", "text.train.tokens=100000,400000,1600000"], by_the_law
    )
    keep_sweep(root, "few", [f"text.model={sizes}", "text.train.tokens=100000,400000"], by_the_law)
    keep_run(root, "large", [], law(819_200, 3_200_000), 819_200, 3_200_000)
    return root


@pytest.fixture
def say(kept, monkeypatch, capsys):
    monkeypatch.chdir(kept)

    def printed(*words, status=0):
        assert main([*map(str, words)]) == status
        output = capsys.readouterr()
        if status:
            return output.err
        if "--csv" in words:
            return list(csv.DictReader(io.StringIO(output.out)))
        return json.loads(output.out) if "--json" in words else output.out

    return printed


def scores_of(say, *sides):
    return say("diff", *sides, "--json")["branches"]["text"]["scores"]


def test_a_sweep_groups_its_seeds_in_every_form(say):
    groups = say("runs", "rates", "--json")["groups"]
    assert [(one["name"], one["score"], one["sd"], one["against_best"]) for one in groups] == [
        ("rates-2", pytest.approx(2.02), pytest.approx(0.02), None),
        ("rates-3", pytest.approx(2.03), pytest.approx(0.02), "within noise"),
        ("rates-1", pytest.approx(3.02), pytest.approx(0.02), "worse"),
    ]
    for row, group in zip(say("runs", "rates", "--csv"), groups, strict=True):
        assert row["text.train.lr"] == group["values"]["text.train.lr"] and row["x"] == "2.0"
        for key in ("score", "sd", "seeds", "weights", "tokens", "flops"):
            assert float(row[key]) == group[key]
    last = r"3\W+rates-1\W+0.01\W+3.02\W+0.02\W+3\W+worse\W+2\W.*\W1,000\W+800\W+4,000,000"
    for form in ((), ("--markdown",)):
        text = say("runs", "rates", *form)
        assert re.search(last, text) and UNMEASURED not in text


def test_the_list_of_runs_has_scores_and_costs_in_every_form(say):
    listed = {one["name"]: one for one in LISTING.check(say("runs", "--json"), "")["runs"]}
    assert (listed["law-9"]["sweep"], listed["large"]["sweep"]) == ("law", None)
    [row] = (one for one in say("runs", "--csv") if one["name"] == "large")
    for found in (row, listed["large"]):
        figures = [float(found[key]) for key in ("score", "weights", "tokens", "flops")]
        assert figures == [law(819_200, 3_200_000), 819_200, 3_200_000, 5 * 819_200 * 3_200_000]
    for form in ((), ("--markdown",)):
        assert re.search(r"large .* 819,200\W+3,200,000\W+1.31e13", say("runs", *form))


def test_one_seed_says_in_every_form_that_seed_variance_is_unmeasured(say, tmp_path):
    for command in (("runs", "once"), ("diff", "once-1", "once-2")):
        page = tmp_path / f"{command[0]}.html"
        outputs = [
            say(*command, *form) for form in (("--markdown",), ("--json",), ("--html", page))
        ]
        assert all(UNMEASURED in str(text) for text in (*outputs, page.read_text()))
    [delta] = scores_of(say, "once-1", "once-2")["deltas"]
    assert delta["high"] < 0 and delta["verdict"] == "unproven"


def test_groups_and_sweeps_are_sides_of_a_diff(say):
    found = scores_of(say, "base", "rates-2")
    [delta] = found["deltas"]
    assert (found["luck"], delta["verdict"]) == ("measured", "better")
    # Student's interval for three runs a side, whose standard deviation is 0.02.
    assert (delta["low"], delta["high"]) == pytest.approx((-1.04534, -0.95466), abs=1e-4)
    assert scores_of(say, "rates-2", "base")["deltas"][0]["verdict"] == "worse"

    [chosen] = scores_of(say, "base", ".kilnline/sweeps/rates")["deltas"]
    assert chosen["delta"] == delta["delta"] and chosen["high"] > delta["high"]
    assert "rates stands for rates-2, the best of its 3 rows" in say("diff", "base", "rates")
    assert "Nothing differs" in say("diff", "base", "base")


def test_a_diff_opens_with_its_answer_in_every_form(say, tmp_path):
    doubt = "but that may be seed variance"
    for a, b, answer in [
        ("base", "rates-2", "rates-2 is better than base: error went from 3.02 to 2.02."),
        ("rates-2", "base", "base is worse than rates-2: error went from 2.02 to 3.02."),
        ("rates-2", "rates-3", "rates-3 is within noise of rates-2: error went from 2.02 to 2.03."),
        ("base-seed0", "rates-2", f"rates-2 looks better than base-seed0, {doubt}"),
        ("rates-2", "base-seed0", f"base-seed0 looks worse than rates-2, {doubt}"),
        ("base", "lucky", "lucky differs from base only by seed variance"),
    ]:
        assert say("diff", a, b, "--html", tmp_path / "page.html").startswith(answer)
        assert say("diff", a, b, "--markdown").split("\n\n")[1].startswith(f"**{answer}")
        page = (tmp_path / "page.html").read_text()
        assert page.index(answer) < page.index("<h2>")
    assert "If anything, rates-3 looks worse." in say("diff", "rates-2", "rates-3")


def test_sides_that_differ_only_in_seeds_get_no_verdict_however_far_apart(say):
    for sides in (("base", "lucky"), ("base-seed0", "lucky-seed3"), ("base-seed0", "lucky")):
        found = scores_of(say, *sides)
        assert found["deltas"][0]["high"] < -1
        assert found["deltas"][0]["verdict"] == "luck of the seed"
        assert "differ only in their seeds" in say("diff", *sides)


def test_a_deleted_or_replaced_run_is_named_and_not_used(say, kept, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(kept, tmp_path / "copy"))
    runs = tmp_path / "copy/.kilnline/runs"
    for name in ("rates-2-seed0", "rates-2-seed1"):
        shutil.rmtree(runs / name)
    (runs / "large").rename(runs / "rates-2-seed1")
    assert "rates-2 lacks rates-2-seed0, rates-2-seed1" in say("diff", "base", "rates")
    assert scores_of(say, "base", "rates")["luck"] == "unmeasured"
    assert "No longer kept" in say("runs", "rates", "--html", "page.html")
    shutil.rmtree(runs / "rates-2-seed2")
    assert "has no run to compare" in say("diff", "base", "rates", status=1)
    write_json(runs.with_name("sweeps") / "rates/sweep.json", SWEEP.stamp({"results": [{}]}))
    assert "sweep.json is damaged" in say("runs", "rates", status=1)


def test_a_law_names_the_best_size_and_predicts_a_larger_run(say):
    [found] = say("runs", "law", "--budget", "1e13", "--check", "large", "--json")["laws"]
    sizes = np.geomspace(1e3, 1e8, 5000)
    [plan], [large] = found["budgets"], found["checks"]
    assert (
        plan["weights"]["low"] < sizes[law(sizes, 2e12 / sizes).argmin()] < plan["weights"]["high"]
    )
    assert 5 * plan["weights"]["value"] * plan["tokens"]["value"] == pytest.approx(1e13)
    assert abs(large["error"]) < 0.005
    assert large["predicted"]["low"] < large["loss"] < large["predicted"]["high"]
    assert "These runs have 3, 2 and 6." in say("runs", "few")
    for words, advice in [
        (("few", "--budget", "1e13"), "needs 3 sizes, 3 lengths"),
        (("rates", "--budget", "1e13"), "Sweep the model's size and train.tokens"),
        (("law", "--budget", "nan"), "Give a count of FLOPs"),
        (("law", "--check", "nowhere"), "no run named nowhere"),
    ]:
        assert advice in say("runs", *words, status=1)


def test_a_key_of_the_model_that_is_not_its_size_gets_a_law_for_each_value(
    say, tmp_path, monkeypatch
):
    def outcome(width, dropout, tokens, seed):
        score, *costs = by_the_law({"hidden": width}, tokens, seed)
        return score + dropout, *costs

    axes = ("model.hidden=16,32,64", "model.options.dropout=0,1", "train.tokens=1000,4000,16000")
    keep_sweep(tmp_path, "both", [f"text.{axis}" for axis in axes], outcome)
    monkeypatch.chdir(tmp_path)
    laws = say("runs", "both", "--json")["laws"]
    assert [one["values"] for one in laws] == [{"text.model.options.dropout": one} for one in "01"]
    assert all(one["scatter"] < 0.002 for one in laws)


def test_the_page_overlays_every_curve_and_saves_its_charts(say, tmp_path):
    say("runs", "law", "--html", tmp_path / "law.html")
    with opened(tmp_path / "law.html") as page:
        assert "the best size for a budget" in page.inner_text("main")
        chart = page.locator(".chart", has_text="Training loss")
        assert chart.locator("polyline").count() == 9
        chart.locator(".legend li", has_text="hidden=64, tokens=400000").hover()
        assert chart.locator(".dimmed").count() == 8
        with page.expect_download() as saving:
            chart.get_by_text("Save as SVG").click()
        assert saving.value.suggested_filename == "training-loss.svg"
        picture = ElementTree.parse(saving.value.path())
        check_page(page)
    lines = picture.findall(".//{*}g[@stroke]")
    assert len({(one.get("stroke"), one.get("stroke-dasharray")) for one in lines}) == 9
    assert [len(one.get("points").split()) for one in picture.findall(".//{*}polyline")] == [40] * 9


def test_a_row_is_drawn_as_the_mean_of_its_seeds_with_a_band(say, tmp_path):
    def training(*losses):
        log = [{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)]
        return {"tokens": 20, "steps": 2, "train": log, "validation": log[1:]}

    seeds = Curves("three", 0, [training(4, 1), training(6, 2), training(8, 3)])
    train, validation = overlaid_losses([seeds, Curves("lone", 1, [training(5, 5)])])
    assert train.series[0].line == [(10, 6), (20, 2)]
    assert [series.band for series in train.series] == [[(10, 4, 8), (20, 1, 3)], []]
    assert validation.series[0].dots == [(20, 1), (20, 2), (20, 3)]
    assert "1 sd" in train.y_label

    say("runs", "rates", "--html", tmp_path / "page.html")
    pictures = re.findall(r'base64,([^"]*)"', (tmp_path / "page.html").read_text())
    drawn = [b64decode(picture).decode() for picture in pictures]
    counts = [(svg.count("<polyline"), svg.count("<polygon")) for svg in drawn]
    assert counts == [(3, 3), (3, 3), (1, 1)]  # training, validation, and the score by rate


def test_values_stay_text_in_pages_pictures_and_csv(say, tmp_path):
    assert say("runs", "once", "--csv", "--html", tmp_path / "page.html")[1]["rank"] == "2"
    page = (tmp_path / "page.html").read_text()
    assert "<h6>" not in page
    picture = ElementTree.fromstring(b64decode(re.search(r'base64,([^"]*)"', page)[1]))
    assert f"source='{MARKUP}'" in [one.text for one in picture.findall(".//{*}text")]


def test_the_recipes_in_the_docs(tmp_path, monkeypatch, capsys):
    """Commands that train are validated and leave runs with known scores, which the rest read."""
    text = (ROOT / "docs/experiments.md").read_text()
    settings = yaml.safe_load(re.search(r"```yaml\n(.*?)```", text, re.DOTALL)[1])
    root = Project(tmp_path, *(f"{key}={value}" for key, value in dotted(settings).items())).root
    (root / "plays.txt").touch()
    monkeypatch.chdir(root)

    def outcome(*values):
        return by_the_law(*values) if len(values) == 3 else [sum(values) / 9 + 2]

    read = set()
    for line in re.findall(r"^\$ kilnline (.*)", text.replace("\\\n", ""), re.MULTILINE):
        asked = build_parser().parse_args(words := shlex.split(line))
        if words[0] not in ("run", "sweep"):
            assert main(words) == 0, (line, capsys.readouterr().err)
            read.add(words[0])
            continue
        grid = getattr(asked, "grid", [])
        for point in expand(grid) if grid else [{}]:
            check(root, Request(asked.name, (*asked.set, *map("=".join, point.items()))))
        if grid or asked.seeds > 1:
            keep_sweep(root, asked.name, grid, outcome, range(asked.seeds))
        else:
            keep_run(root, asked.name, asked.set, 3 - len(asked.set) / 9)
    assert read == {"runs", "diff"} and "best size for a budget" in capsys.readouterr().out


def test_what_release_0_1_printed_and_kept_opens(tmp_path, monkeypatch, capsys):
    shutil.copytree(STORED / "0.1/run", tmp_path / ".kilnline/runs/kept-1")
    monkeypatch.chdir(tmp_path)
    sweep = str(STORED / "0.1/sweep.json")
    assert main(["runs", sweep, "--html", "page.html"]) == 0
    assert re.search(
        r"1 +kept-1 +1 +1.065 +10,803 +0.1 +[\d,]+ +[\d,]+ +-", capsys.readouterr().out
    )
    assert (tmp_path / "page.html").read_text().count("<polyline") == 2
    assert main(["runs", "--json"]) == 0
    [run] = json.loads(capsys.readouterr().out)["runs"]
    assert (run["score"], run["seed"], run["flops"]) == (1.0651, 1, None) and run["weights"]
    assert main(["diff", str(STORED / "0.1/physics/export"), sweep]) == 0
    assert UNMEASURED in capsys.readouterr().out
