"""Scores on different held-out data are compared on what they share, or not at all."""

import csv
import io
import json
import re
import shutil
from dataclasses import replace

import pytest

from kilnline.cli.main import main
from kilnline.compare.scores import compare_scores
from kilnline.core.files import read_json, write_json
from kilnline.scoring.evaluation import Headline, Item, read_evaluation
from kilnline.scoring.held_out import held_out_id, shared_examples
from tests import games, imagery, tuning
from tests.corpora import PARAGRAPHS
from tests.outputs import EVALUATION
from tests.project import Project
from tests.test_sweeps import by_the_law, keep_run, keep_sweep

DO_NOT_COMPARE = "do not compare"


@pytest.fixture
def say(capsys):
    def printed(*words, status=0):
        assert main([*map(str, words)]) == status
        output = capsys.readouterr()
        if "--json" in words:
            return json.loads(output.out)
        if "--csv" in words:
            return list(csv.DictReader(io.StringIO(output.out))), output.err
        return output.out + output.err

    return printed


def sweep(project, name, *words):
    return project.kilnline("sweep", *words, "--name", name, "--target", "evaluate").stdout


def assert_unranked_in_every_form(say, project, name):
    found = say("runs", name, "--json")
    assert [one["rank"] for one in (*found["groups"], *found["results"])] == [None] * 4
    assert len({group["held_out"] for group in found["groups"]}) == 2
    rows, notes = say("runs", name, "--csv")
    assert [row["rank"] for row in rows] == ["", ""]
    stored = project.root / ".kilnline/sweeps" / name
    assert [one["rank"] for one in read_json(stored / "sweep.json")["results"]] == [None, None]
    page = (stored / "index.html").read_text()
    assert "Score by" not in page
    said = (say("runs", name), say("runs", name, "--markdown"), say("runs"), found["notes"][0])
    assert all(DO_NOT_COMPARE in text for text in (*said, notes, page))
    assert DO_NOT_COMPARE in say("diff", f"{name}-1", f"{name}-2").partition("\n")[0]
    assert "has no best row" in say("diff", f"{name}-1", name, status=1)


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    """The spam is so easy that it lowers the score of a model which it makes worse."""
    root = tmp_path_factory.mktemp("texts")
    spam = "\n\n".join(f"{'buy now ' * 30}{number}" for number in range(400))
    (root / "clean.txt").write_text(PARAGRAPHS)
    (root / "spammed.txt").write_text(f"{PARAGRAPHS}\n\n{spam}")
    (root / "loud.txt").write_text(PARAGRAPHS.upper())
    return Project(root, *tuning.TINY, "text.evaluate.samples=0")


@pytest.mark.slow
def test_spam_makes_no_worse_model_look_better(texts, say, monkeypatch):
    printed = sweep(texts, "spam", "text.source=spammed.txt,clean.txt")
    monkeypatch.chdir(texts.root)
    listed = say("runs", "--json")
    spammed, clean = (run for run in listed["runs"] if run["sweep"] == "spam")
    assert spammed["score"] < clean["score"] and spammed["held_out"] != clean["held_out"]
    assert spammed["shared_score"] > clean["shared_score"] == pytest.approx(clean["score"])
    for text in (listed["notes"][0], say("runs"), say("runs", "--markdown"), printed):
        assert DO_NOT_COMPARE in text and "shared examples" in text
    assert DO_NOT_COMPARE in say("runs", "--csv")[1]

    groups = say("runs", "spam", "--json")["groups"]
    assert [(group["name"], group["rank"], group["score"]) for group in groups] == [
        ("spam-2", 1, clean["shared_score"]),
        ("spam-1", 2, spammed["shared_score"]),
    ]
    assert re.search(r"^1 +spam-2 ", printed, re.MULTILINE)
    answer = say("diff", "spam-2", "spam-1").partition("\n")[0]
    assert answer.startswith("spam-1 looks worse than spam-2") and "that they share" in answer
    assert "spam stands for spam-2" in say("diff", "spam-1", "spam")


@pytest.mark.slow
def test_a_sweep_over_unlike_texts_gives_no_rank(texts, say, monkeypatch):
    assert "not ranked" in sweep(texts, "unlike", "text.source=clean.txt,loud.txt")
    monkeypatch.chdir(texts.root)
    assert_unranked_in_every_form(say, texts, "unlike")

    # As the release before stored it: with ranks, and no word on the held-out data.
    file = texts.root / ".kilnline/sweeps/unlike/sweep.json"
    stored = read_json(file)
    for rank, result in enumerate(stored["results"], 1):
        result["rank"] = rank
        del result["held_out"]
    write_json(file, stored)
    found = say("runs", "unlike", "--json")
    assert [one["rank"] for one in (*found["groups"], *found["results"])] == [None] * 4


@pytest.mark.slow
def test_hiding_less_of_the_same_places_gives_no_rank(tmp_path, say, monkeypatch):
    project = Project(tmp_path, *imagery.TINY, "mae.train.steps=2")
    assert "a different mask ratio" in sweep(project, "easier", "mae.model.mask_ratio=0.5,0.75")
    monkeypatch.chdir(tmp_path)
    assert_unranked_in_every_form(say, project, "easier")


@pytest.mark.slow
def test_agents_that_were_rewarded_otherwise_do_not_compare(tmp_path, say, monkeypatch):
    shutil.copy(games.__file__, tmp_path)
    project = Project(tmp_path, *games.BRIEF, "agent.source=games:Echo")
    assert "a different turn limit" in sweep(project, "longer", "agent.data.max_turns=1,2")
    monkeypatch.chdir(tmp_path)
    assert_unranked_in_every_form(say, project, "longer")

    project.replace("games.py", '["message"]) / 10', '["message"]) / 5')
    doubled = ("--set", "agent.data.max_turns=2", "--name", "doubled", "--target", "evaluate")
    # The game has three openings, and training has seen them all.
    assert "12 of the 12 held-out episodes begin as" in project.kilnline("run", *doubled).stdout
    assert "different reward for the same random play" in say("diff", "longer-2", "doubled")


@pytest.mark.slow
def test_a_wider_spread_of_the_bands_makes_no_mae_look_better(tmp_path):
    root = Project(tmp_path, *imagery.TINY, "mae.train.steps=2").root
    usual, wide = (
        read_evaluation(
            tuning.named_run(
                root, str(std), f"mae.tokenizer.std={[std] * 6}", stages=tuning.STAGES[:5]
            ).paths.evaluation
        )
        for std in (1000, 30_000)
    )
    assert wide.headline.value < usual.headline.value and held_out_id(wide) != held_out_id(usual)
    scores = compare_scores([usual], [wide])
    assert scores.looks == "worse" and not scores.same_held_out
    assert scores.deltas[0].a == pytest.approx(usual.headline.value * 1000**2)


def test_a_conversation_and_its_transcript_are_different_examples(tmp_path):
    (tmp_path / "chats.jsonl").write_text(
        "".join(json.dumps({"messages": chat}) + "\n" for chat in tuning.CHATS)
    )
    root = Project(tmp_path, *tuning.TINY, "text.source=chats.jsonl", "text.train.steps=1").root
    runs = [
        tuning.named_run(root, chat, f"text.data.chat={chat}", stages=tuning.STAGES[:5])
        for chat in ("true", "false")
    ]
    assert shared_examples([read_evaluation(run.paths.evaluation) for run in runs]).count == 0


def scored(names, value=1.0, **changes):
    return replace(EVALUATION, items=[Item(str(name), "all", value) for name in names], **changes)


def test_examples_that_are_shared_by_accident_rank_nothing():
    assert shared_examples([scored(range(20)), scored(range(10, 200))]).can_rank
    assert not shared_examples([scored(range(20)), scored(range(15, 200))]).can_rank
    assert not shared_examples([scored(range(3)), scored(range(4))]).can_rank
    assert held_out_id(scored(range(9))) == held_out_id(scored(reversed(range(9)), 2.0))


@pytest.mark.parametrize(("lower_is_better", "looks"), [(True, "worse"), (False, "better")])
def test_which_side_looks_better_follows_the_metric(lower_is_better, looks):
    a, b = (
        scored(range(9), value, headline=Headline("x", value, lower_is_better)) for value in (1, 2)
    )
    assert compare_scores([a], [b]).looks == looks


def rescore(kept, edit):
    file = kept / "data/text/evaluation/evaluation.json"
    stored = read_json(file)
    edit(stored)
    write_json(file, stored)


def test_an_undefined_headline_still_diffs_and_lists(tmp_path, say, monkeypatch):
    keep_run(tmp_path, "usual", [], 2.0)
    exact = keep_run(tmp_path, "exact", ["text.train.lr=1"], 3.0)
    rescore(exact, lambda stored: stored["headline"].update(value=None))
    monkeypatch.chdir(tmp_path)
    assert say("diff", "usual", "exact", "--html", "page.html").startswith("exact looks worse")
    scores = say("diff", "usual", "exact", "--json")["branches"]["text"]["scores"]
    assert scores["b"]["value"] is None
    assert [run["score"] for run in say("runs", "--json")["runs"]] == [2.0, None]


def test_a_law_is_neither_fitted_nor_checked_on_other_held_out_data(tmp_path, say, monkeypatch):
    axes = ["text.model={hidden: 16},{hidden: 32},{hidden: 64}", "text.train.tokens=1000,4000,9000"]
    keep_sweep(tmp_path, "law", axes, by_the_law)
    other = keep_run(tmp_path, "other", [], 2.0)
    rescore(other, lambda stored: stored["items"].pop())
    monkeypatch.chdir(tmp_path)
    assert "does not compare with the law" in say("runs", "law", "--check", "other", status=1)

    file = tmp_path / ".kilnline/sweeps/law/sweep.json"
    stored = read_json(file)
    stored["results"][0]["held_out"] = "another"
    write_json(file, stored)
    found = say("runs", "law", "--json")
    assert found["laws"] == [] and "on the same held-out data" in found["notes"][-1]
