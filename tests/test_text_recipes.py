"""The commands of docs/tuning.md and docs/scoring.md, in order, on tiny models."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from kilnline.branches.physics.sources.packing import scene_text
from kilnline.cli.main import build_parser, main
from kilnline.core.files import content_hash
from kilnline.project.checks import check_project
from tests.corpora import DOCUMENTS, PARAGRAPHS, write_files
from tests.odd_files import STORED
from tests.project import ROOT, STAGES, Project
from tests.scenes import simulated
from tests.test_docs import RECIPES, blocks, commands
from tests.tuning import CHATML, TINY, named_run, write_foreign

pytestmark = pytest.mark.slow

TUNING, SCORING = PAGES = [ROOT / "docs" / name for name in RECIPES]
SMALLER = {
    "bard": ["text.tokenize.block_size=32"],
    "adapted": [
        "physics.tokenizer.codec=kicks",  # the stored export's
        "physics.data.frames=91",
        "physics.train={steps: 2, batch_size: 4, lr: 1e-9}",
    ],
    "short": ["text.train.batch_size=1"],
    "long": ["text.train.batch_size=1"],
    "mixed": ["text.data.max_documents=200", "text.train.steps=4"],
    "tutor": ["text.export.formats=[]"],  # test_text_chat.py runs the GGUF file
    "tested": ["text.train.steps=2"],
}
LAST_STAGE = {"adapted": 4, "short": 4, "long": 4, "mixed": 5}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    pair, question = blocks(SCORING, "json")[0].splitlines()
    files = {
        "shakespeare.txt": PARAGRAPHS,
        "held-out.txt": "\n\n".join(DOCUMENTS[:6]),
        "pairs.jsonl": pair,
        "quiz.jsonl": question,
        "SCENES/train/a.jsonl": scene_text(simulated("avalanche")),
        "SCENES/val/a.jsonl": scene_text(simulated("funnel")),
    }
    root = write_files(tmp_path_factory.mktemp("recipes"), files)
    # A folder goes before the Hub's model of the same name.
    write_foreign(root / "distilbert/distilgpt2")
    write_foreign(root / "HuggingFaceTB/SmolLM2-135M-Instruct", "llama", CHATML)
    shutil.copytree(STORED / "physics/export", root / "data/physics/export")
    return Project(root, *TINY, "text.source=shakespeare.txt").root


@pytest.fixture
def follow(root, monkeypatch, capsys):
    """Run the commands that name any of these runs. Return the runs, and all that was printed."""
    monkeypatch.chdir(root)
    exec(blocks(TUNING, "python")[0], {})

    def run(*names):
        runs = {}
        for words in commands(PAGES):
            if words[0] == "run" and (given := build_parser().parse_args(words)).name in names:
                check_project(root, given.set)
                changes, stages = [*given.set, *SMALLER[given.name]], LAST_STAGE.get(given.name)
                runs[given.name] = named_run(root, given.name, *changes, stages=STAGES[:stages])
            elif words[0] != "run" and set(words) & set(names):
                assert main(words) == 0, words
        assert tuple(runs) == names
        return *runs.values(), "".join(reversed(capsys.readouterr()))

    return run


def weights_of(folder):
    return load_file(folder / "model.safetensors")


def test_every_command_is_followed_here():
    assert all(set(words) & set(SMALLER) for words in commands(PAGES))


def test_tuning_and_scoring_side_by_side(follow):
    bard, said = follow("bard")
    assert "training helped" in bard.page()
    start, tuned = (line.split() for line in said.splitlines()[-2:])
    assert (start[0], tuned[0]) == ("distilbert/distilgpt2", "bard")
    assert float(tuned[1]) < float(start[1])


def test_physics_starts_from_an_export(follow):
    (adapted, _), start = follow("adapted"), STORED / "physics/export"
    torch.testing.assert_close(weights_of(adapted.paths.model), weights_of(start))
    ours, theirs = (folder / "tokenizer.json" for folder in (adapted.paths.tokenizer, start))
    assert content_hash(ours) == content_hash(theirs)


def test_more_steps_go_on_from_the_shorter_run(follow):
    *_, said = follow("short", "long")
    assert blocks(TUNING, "text")[0] in said


def test_a_mixture(follow):
    mixed, _ = follow("mixed")
    shares = {name: one["token_share"] for name, one in mixed.metrics()["sources"].items()}
    assert shares == pytest.approx({"builtin": 0.75, "shakespeare.txt": 0.25}, abs=0.01)


def test_a_chat_model_is_tuned_with_lora(follow):
    tutor, _ = follow("tutor")
    assert "held-out responses" in tutor.page() and "training helped" in tutor.page()
    assert (tutor.export / "chat_template.jinja").read_text() == CHATML


def test_pairs_and_choices(follow):
    tested, said = follow("tested")
    assert tested.metrics()["minimal_pairs"]["pairs.jsonl"]["chance"] == 0.5
    assert tested.metrics()["multiple_choice"]["quiz.jsonl"]["count"] == 1
    assert said.count("chance") >= 2
