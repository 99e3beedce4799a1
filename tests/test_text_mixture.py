"""Several corpora, by weight."""

import json
import random
from collections import Counter

import numpy as np
import pytest

from kilnline.branches.text.data.corpus import Conversation, by_source, corpus_files, documents_in
from kilnline.core.errors import KilnlineError
from kilnline.core.files import content_hash
from kilnline.lm.mixture import MixedObjective, Schedule
from kilnline.lm.models import load_with_tokenizer
from kilnline.lm.settings import LmTrainSettings
from kilnline.project.checks import check_project
from kilnline.scoring.evaluation import read_evaluation
from kilnline.tokens.packed import TokenFile
from tests.corpora import DOCUMENTS, PARAGRAPHS, json_lines, write_files
from tests.project import ROOT, STAGES, Project
from tests.tuning import CHATS, TINY, due_after, named_run

NUMBERS = [" ".join(map(str, range(at, at + 9))) for at in range(100)]
MIXTURE = (
    "text.source=[{path: kilns.txt, weight: 1}, "
    "{path: numbers.jsonl, weight: 3, data: {field: body}}, {path: chats.jsonl, weight: 0}]"
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    files = {
        "kilns.txt": PARAGRAPHS,
        "numbers.jsonl": json_lines({"body": one} for one in NUMBERS),
        "chats.jsonl": json_lines({"messages": one} for one in CHATS),
        "goal.txt": "\n\n".join(
            [*DOCUMENTS[:5], *NUMBERS[:5], *(f"{at} bowls" for at in range(9))]
        ),
    }
    return Project(write_files(tmp_path_factory.mktemp("mixture"), files), *TINY, MIXTURE).root


@pytest.fixture(scope="module")
def mixed(root):
    return named_run(root, "mixed")


def test_every_stretch_of_a_schedule_has_the_shares():
    rng = random.Random(0)
    for _ in range(30):
        weights = [rng.choice([0, 1, 0.1, rng.random(), 1e3]) for _ in range(rng.randint(0, 4))]
        weights.insert(rng.randint(0, len(weights)), 0.7)
        schedule, taken = Schedule(weights), Counter()
        for row in range(100):
            source, before = schedule.place(row)
            assert before == taken[source] and weights[source]
            taken[source] += 1
            expected = np.array(weights) / sum(weights) * (row + 1)
            assert np.abs(schedule.counts(row + 1) - expected).max() < len(weights)


def test_the_report_says_what_training_really_drew(mixed):
    model, tokenizer = load_with_tokenizer(mixed.export)
    weights = {"kilns.txt": 1, "numbers.jsonl": 3, "chats.jsonl": 0}
    objective = MixedObjective(model, mixed.paths.tokens, LmTrainSettings(batch_size=8), weights)
    batches = (objective.batch(step, range(8))["input_ids"].tolist() for step in range(40))
    texts = [tokenizer.decode(row) for batch in batches for row in batch]
    assert sum("a" in text for text in texts) == 80 and not any("user" in one for one in texts)
    sources, file = mixed.metrics()["sources"], TokenFile(mixed.paths.tokens, "train")
    shares = [one["token_share"] for one in sources.values()]
    assert shares == pytest.approx([0.25, 0.75, 0], abs=0.01)
    assert sources["numbers.jsonl"]["epochs"] == 240 / file.sources["numbers.jsonl"].rows > 1
    rows = np.concatenate([objective.chosen_rows(step, range(8)) for step in range(40)])
    assert np.ptp([*Counter(rows[rows >= file.sources["kilns.txt"].rows]).values()]) == 1
    assert (
        "75% of the rows" in objective.describe(40)[1] and "warning" in objective.describe(999)[1]
    )
    assert list(rows[11:16]) == list(objective.chosen_rows(1, range(3, 8)))
    scores = [one["bits_per_byte"] for one in sources.values()]
    assert mixed.metrics()["bits_per_byte"] == pytest.approx(np.mean(scores))
    assert scores[2] > 2 * scores[0], "what was never trained on costs most"
    assert all(word in mixed.page() for word in ("token share", "epochs", "numbers.jsonl"))
    assert {item.group for item in read_evaluation(mixed.export).items} == set(weights)


def test_other_weights_give_the_same_token_files(root, mixed):
    other = named_run(root, "other", "text.source.0.weight=9", stages=STAGES[:3])
    for name in ("dataset", "tokenizer", "tokens"):
        assert content_hash(other.paths.data / name) == content_hash(mixed.paths.data / name)
    assert due_after(root, lambda: ["text.source.0.weight=9"]) == ["ingest", "train"]
    (root / "more").mkdir()
    (root / "more/a.txt").write_text("one")
    own = "text.source.0.data={validation: more}"
    assert due_after(root, lambda: (root / "more/a.txt").write_text("two"), own) == ["ingest"]


def test_a_shared_validation_file_is_the_headline_and_repeats_no_source(root):
    run = named_run(root, "goal", "text.data.validation=goal.txt", "text.train.steps=2")
    held = by_source(corpus_files(run.paths.dataset, "val"))
    assert list(documents_in(held["goal.txt"])) == [f"{at} bowls" for at in range(9)]
    assert {item.group for item in read_evaluation(run.export).items} == {"goal.txt"}
    assert len(run.metrics()["sources"]) == 3


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("[{path: kilns.txt, weight: -1}]", r"source\.0\.weight: -1\.0 is out of range"),
        ("[{path: kilns.txt, weight: 0}]", "no corpus has a weight above 0"),
        ("[]", "no corpus has a weight above 0"),
        ("[{path: kilns.txt, wieght: 1}]", "Did you mean text.source.0.weight"),
        ("[{path: kilns.txt}]", r"source\.0\.weight: is missing"),
        ("[{path: kilns.txt, weight: .nan}]", "Set it to a number"),
        ("[kilns.txt]", "expected keys and values"),
        ("[{path: builtin, weight: 1}, {path: builtin, weight: 2}]", "named twice"),
        ("[{path: builtin, weight: 1}, {path: none.txt, weight: 2}]", "'none.txt' does not exist"),
        ("[{path: builtin, weight: 1, data: {feild: a}}]", r"0\.data\.feild: .*data\.field"),
    ],
)
def test_a_wrong_mixture_is_refused(root, monkeypatch, source, said):
    monkeypatch.chdir(root)
    with pytest.raises(KilnlineError, match=said):
        check_project(root, [f"text.source={source}"])


def test_a_stored_mixture_opens_whole():
    stored = ROOT / "tests/stored/0.2/mixture"
    sources = by_source(corpus_files(stored / "dataset", "train"))
    plain, chats = (list(documents_in(files)) for files in sources.values())
    assert plain[0] == "Document №0." and isinstance(chats[0], Conversation)
    assert chats[0] == "user: 0 clay?\nassistant: It is grey."
    file = TokenFile(stored / "tokens", "train")
    assert [*file.sources] == [*sources] == ["a.txt", "b.jsonl"]
    assert sum(one.rows for one in file.sources.values()) == file.rows
    counts = json.loads((stored / "tokens/tokens.json").read_text())["splits"]["train"]
    assert counts["documents"] == len(plain) + len(chats)
