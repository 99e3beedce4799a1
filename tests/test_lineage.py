"""A run is never scored on what an earlier run of its chain trained on."""

import json
import random
import re
import shutil
import textwrap

import numpy as np
import pytest

from kilnline.branches.agent.audit.prompts import describe
from kilnline.branches.agent.data.store import read_cases
from kilnline.branches.mae.data.chips import Chips
from kilnline.branches.mae.data.places import record_places, unseen_places
from kilnline.branches.mae.sources.grids import Area
from kilnline.branches.text.data.corpus import Conversation, read_documents
from kilnline.branches.text.data.unseen import as_document
from kilnline.cli.main import main
from kilnline.core.errors import KilnlineError
from kilnline.scoring.evaluation import read_evaluation
from kilnline.scoring.lineage import LINEAGE_FILE, Lineage, read_lineage
from kilnline.scoring.seen_text import Document, record_text, seen_documents
from kilnline.tokens.packed import TOKENS, TOKENS_FILE
from kilnline.tokens.turns import Turn
from tests import imagery, tuning
from tests.corpora import ingested, json_lines, write_files
from tests.hub_server import NAME, serve_dataset
from tests.project import ROOT, Project
from tests.test_agent_pipeline import TINY as TINY_AGENT

STORED = ROOT / "tests/stored"
WORDS = [
    "kiln",
    "clay",
    "glaze",
    "wheel",
    "shelf",
    "bowl",
    "the",
    "a",
    "warm",
    "dry",
    "turns",
    "holds",
    "cracks",
    "in",
    "under",
    "and",
]


def paragraphs(count, seed):
    """Of one to five lines, as in a book."""
    rng = random.Random(seed)
    texts = (" ".join(rng.choices(WORDS, k=rng.randint(12, 60))) for _ in range(count))
    return [textwrap.fill(text, 70) for text in texts]


def book(texts):
    return "\n\n".join(texts)


OLD, HELD, NEW, FRESH = (paragraphs(count, seed) for seed, count in enumerate((200, 10, 100, 7)))
CUTS = {
    "paragraphs": lambda texts: texts,
    "lines": lambda texts: "\n".join(texts).splitlines(),
    "one file": lambda texts: [book(texts)],
    "chapters": lambda texts: [book(texts[at : at + 9]) for at in range(0, len(texts), 9)],
    "unwrapped": lambda texts: [text.replace("\n", " ") for text in texts],
    "pieces": lambda texts: [piece for text in texts for piece in textwrap.wrap(text, 128)],
}


def record_of(texts, held_out=()):
    documents = map(as_document, texts)
    return record_text(documents, sum(map(len, texts)), map(as_document, held_out))


def seen(texts, *records):
    return seen_documents([as_document(text) for text in texts], records).tolist()


@pytest.mark.parametrize("trained", CUTS)
@pytest.mark.parametrize("held_out", ["paragraphs", "one file", "chapters", "unwrapped", "pieces"])
def test_text_is_found_however_it_is_cut_and_new_text_is_not(trained, held_out):
    record = record_of(CUTS[trained](OLD))
    found = seen(CUTS[held_out](OLD), record)
    assert all(found) or (held_out == "unwrapped" and np.mean(found) > 0.95)
    # A piece of a word or two may well be a line of any text.
    assert not any(seen([text for text in CUTS[held_out](NEW) if len(text) > 30], record))


@pytest.mark.parametrize("trained", ["paragraphs", "one file", "lines"])
def test_single_lines_are_found(trained):
    assert all(seen(CUTS["lines"](OLD), record_of(CUTS[trained](OLD))))


def test_a_document_counts_by_how_much_of_it_was_trained_on():
    mixed = [book([*OLD[:5], *NEW[:10]]), book([OLD[6], *NEW[10:]])]
    assert seen(mixed, record_of(OLD)) == [True, False]


def test_boilerplate_and_a_runs_own_held_out_text_are_not_dropped():
    licence = book(paragraphs(3, 9))
    record = record_of([f"{licence}\n{text}" for text in OLD], held_out=[OLD[0]])
    assert not any(seen([f"{licence}\n{text}" for text in NEW], record))
    assert seen([OLD[0]], record) == [False]
    assert seen([OLD[0]], record, record_of(OLD[:2])) == [True]


def test_a_conversation_is_seen_whole_or_by_its_responses():
    def chat(prompt, response):
        turns = [("system", book(HELD)), ("user", prompt), ("assistant", response)]
        return Conversation([Turn(*turn) for turn in turns])

    record = record_of([chat("2 + 2?", "4."), chat("Recite.", OLD[0])])
    asked = [chat("2 + 2?", "4."), chat("1 + 3?", "4."), chat("Recite.", NEW[0])]
    assert seen(asked, record) == [True, False, False]
    assert seen([chat("Again.", OLD[0]), OLD[0]], record) == [True, True]


def test_a_lineage_is_read_back_and_damage_is_refused(tmp_path):
    record = record_text([Document("a", "a")], 1)
    Lineage(unknown=["owner/name"]).then(record).then(record).write(tmp_path)
    found = read_lineage(tmp_path)
    assert (len(found.records), found.unknown) == (1, ["owner/name"])
    assert seen(["a", "b"], *found.records) == [True, False]
    whole = (tmp_path / LINEAGE_FILE).read_bytes()
    for damaged in (whole[:-3], whole[:-1] + b"\x7f", b""):
        (tmp_path / LINEAGE_FILE).write_bytes(damaged)
        with pytest.raises(KilnlineError, match=r"lineage\.index is damaged"):
            read_lineage(tmp_path)


def test_validation_that_is_cut_out_of_the_runs_own_training_text_is_dropped(tmp_path, monkeypatch):
    chapters = json_lines({"text": text} for text in CUTS["chapters"](OLD))
    long = [text for text in (*OLD, *NEW) if len(text) > 100]
    write_files(
        tmp_path / "books", {"train.jsonl": chapters, "valid.txt": book(long[:4] + long[-9:])}
    )
    monkeypatch.chdir(tmp_path)
    corpus = ingested("books")
    assert corpus.val == long[-9:] and corpus.noted("repeat training text") == 4


def test_near_duplicates_within_a_source_are_not_held_out(tmp_path, monkeypatch):
    twins = [f"Version {number}: {text}" for text in OLD if len(text) > 150 for number in (1, 2)]
    (tmp_path / "twins.txt").write_text(book([*twins, *NEW]))
    monkeypatch.chdir(tmp_path)
    corpus = ingested("twins.txt")
    trained = book(corpus.train)
    assert corpus.val and not any(
        text.partition(": ")[2] in trained for text in set(corpus.val) & set(twins)
    )
    assert corpus.noted("repeat training text") == len(twins) + len(NEW) - len(corpus.all) > 0


def test_scores_on_a_source_that_only_repeats_itself_say_so(books):
    twins = [f"Version {number}: {text}" for text in HELD if len(text) > 150 for number in range(6)]
    (books.root / "twins.txt").write_text(book(twins))
    page = tuning.named_run(books.root, "twins", "text.source=twins.txt").page()
    assert "these scores say nothing of new text" in page


def said_everywhere(project, branch, env=None):
    """By the stage, the summary, the report and the card."""
    files = (f"reports/{branch}/index.html", f"data/{branch}/export/README.md")
    texts = [(project.root / file).read_text() for file in files]
    return [project.output, project.kilnline("summary", env=env).stdout, *texts]


@pytest.fixture(scope="module")
def books(tmp_path_factory):
    files = {"books/train.txt": OLD, "books/valid.txt": HELD, "new.txt": NEW}
    root = tmp_path_factory.mktemp("books")
    write_files(root, {name: book(texts) for name, texts in files.items()})
    quick = ("text.source=books", "text.train.steps=2", "text.evaluate.samples=0")
    project = Project(root, *tuning.TINY, *quick)
    tuning.named_run(root, "base")
    return project


@pytest.mark.slow
@pytest.mark.parametrize("document", ["paragraph", "file"])
def test_tuning_on_the_first_runs_training_text_stops_before_training(books, document):
    changes = ("text.model.checkpoint=base", "text.source=books/train.txt")
    words = [
        word for one in (*changes, f"text.data.document={document}") for word in ("--set", one)
    ]
    done = books.kilnline("run", *words, check=False)
    assert done.returncode == 1 and "train@text" not in done.stdout
    assert re.search(r"was trained on all \d+ validation .* Set text.data.validation", done.stdout)


def test_the_advised_validation_file_is_scored_whole(books):
    changes = ("text.source=books/train.txt", "text.data.validation=books/valid.txt")
    run = tuning.named_run(books.root, "advised", "text.model.checkpoint=base", *changes)
    assert run.metrics()["earlier_training"] == {"held_out_dropped": 0, "is_known": True}
    assert len(read_evaluation(run.export).items) == len(HELD) and "Dropped" not in run.page()


@pytest.mark.slow
def test_a_chain_drops_what_any_of_its_runs_trained_on(books, tmp_path, capsys):
    project = books.copied_into(tmp_path)
    root = project.root
    second = tuning.named_run(root, "second", "text.model.checkpoint=base", "text.source=new.txt")
    trained = list(read_documents(second.paths.dataset, "train"))
    shutil.copytree(second.export, root / "start")
    shutil.rmtree(root / ".kilnline/runs")  # the export alone must tell
    write_files(root, {"third/train.txt": book(paragraphs(40, 8))})
    write_files(root, {"third/valid.txt": book([*OLD[:3], *FRESH, *trained[:2]])})
    project.set("text.model.checkpoint=start", "text.source=third")
    project.repro()
    assert all("5 of 12 held-out documents" in text for text in said_everywhere(project, "text"))
    scored = read_evaluation(root / "data/text/evaluation").items
    assert [item.weight for item in scored] == [len(text) + 1 for text in FRESH]
    # Training validates on the same documents.
    assert TOKENS.read(root / "data/text/tokens" / TOKENS_FILE)["splits"]["val"]["documents"] == 7

    capsys.readouterr()
    assert main(["score", str(root / "start"), str(root / "third/valid.txt"), "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["trained_on_documents"] == 5 and "5 of 12" in printed.err

    # The lineage is an input. Without it, as in an export of an earlier release, nothing is known.
    (root / "start" / LINEAGE_FILE).unlink()
    assert "evaluate@text" in project.repro()
    unknown = "What start was trained on is unknown"
    assert all(unknown in text for text in said_everywhere(project, "text"))
    later = tuning.named_run(root, "later", "text.model.checkpoint=data/text/export")
    assert unknown in later.page() and not later.metrics()["earlier_training"]["is_known"]


def test_a_corpus_that_was_only_scored_is_not_in_the_lineage(books):
    mixture = "text.source=[{path: books, weight: 1}, {path: new.txt, weight: 0}]"
    records = read_lineage(tuning.named_run(books.root, "mixed", mixture).export).records
    assert all(seen(OLD, *records)) and not any(seen(NEW, *records))


@pytest.mark.slow
def test_a_mae_is_not_scored_on_ground_that_an_earlier_run_trained_on(tmp_path, capsys):
    imagery.write_site(tmp_path / "images/farm", size=96)
    settings = ("mae.source=images", "mae.train.steps=2", "mae.data.validation_share=0.5")
    project = Project(tmp_path, *imagery.TINY, *settings)
    base = tuning.named_run(tmp_path, "base")
    tuning.named_run(tmp_path, "second", "mae.model.checkpoint=base")
    project.set("mae.model.checkpoint=second", "mae.data.seed=1")
    project.repro()

    def corners(folder):
        return {tuple(chip.corner) for chip in Chips(folder, "val")}

    held, unseen = corners(tmp_path / "data/mae/dataset"), corners(base.paths.dataset)
    assert corners(tmp_path / "data/mae/tokens") == held & unseen != held
    dropped = f"{len(held - unseen)} of {len(held)} held-out places"
    assert all(dropped in text for text in said_everywhere(project, "mae"))
    before, after = map(read_evaluation, (base.export, tmp_path / "data/mae/export"))
    assert {item.id for item in after.items} < {item.id for item in before.items}

    score = ("score", base.export, tmp_path / "images")
    assert imagery.kilnline(*score, "--data", "seed=1") == 0
    assert dropped in capsys.readouterr().out
    # One chip of the whole site overlaps the training chips, and the other lies elsewhere.
    imagery.write_site(tmp_path / "images/town", east=600_000)
    assert imagery.kilnline(*score, "--data", "chip_windows=12") == 1
    assert "none is left to score on" in capsys.readouterr().err


@pytest.mark.parametrize("east", [500_000, 780_000])  # where the grid is north-up, and is not
@pytest.mark.parametrize("windows", [1, 2, 4])
def test_ground_is_found_in_chips_of_another_size_and_its_neighbours_are_not(
    tmp_path, east, windows
):
    imagery.write_site(tmp_path / "farm", size=128, east=east)
    imagery.ingested(tmp_path / "farm", tmp_path / "a", validation_share=0.5)
    imagery.ingested(tmp_path / "farm", tmp_path / "b", chip_windows=windows, seed=1)

    def pixels(chip):
        return Area(*chip.corner, *chip.usable.shape[1:]).slices()

    is_trained = np.zeros((128, 128), bool)
    for chip in Chips(tmp_path / "a", "train"):
        is_trained[pixels(chip)] = True
    expected = [not is_trained[pixels(chip)].any() for chip in Chips(tmp_path / "b", "val")]
    lineage = Lineage([record_places(tmp_path / "a")])
    assert unseen_places(tmp_path / "b", lineage).tolist() == expected


def test_a_published_mae_is_said_to_have_unknown_training_data(tmp_path):
    imagery.write_published(tmp_path / "prithvi")
    changes = ("mae.data={image_size: 16, places: 6}", "mae.train={steps: 1, batch_size: 2}")
    root = Project(tmp_path, *imagery.TINY, *changes).root
    run = tuning.named_run(root, "tuned", "mae.model.checkpoint=prithvi")
    assert "What prithvi was trained on is unknown" in run.page()
    assert read_lineage(run.export).unknown == ["prithvi"]


@pytest.mark.slow
def test_an_agent_is_not_scored_on_cases_that_its_chat_model_trained_on(tmp_path):
    project = Project(tmp_path, *tuning.TINY, *TINY_AGENT, "agent.train.batch_size=1")
    project.run_here("agent", "ingest")
    dataset = tmp_path / "data/agent/dataset"
    cases = read_cases(dataset, "train")
    shown = [*read_cases(dataset, "held_out")[:5], *cases[:30]]
    for name, some in (("train", shown), ("valid", cases[30:])):
        rows = (json.dumps({"prompt": describe(case), "response": "FLAG"}) for case in some)
        write_files(tmp_path, {f"demos/{name}.jsonl": "\n".join(rows)})
    demos = ("text.source=demos", "text.train.steps=1", "text.evaluate.samples=0")
    tuning.named_run(tmp_path, "taught", "branches=[text]", *demos)
    project.set("agent.model.chat_model=taught", "agent.train.steps=1")
    project.repro()
    assert all("5 of 12 held-out cases" in text for text in said_everywhere(project, "agent"))
    assert len(read_evaluation(tmp_path / "data/agent/export").items) == 7
    assert len(read_lineage(tmp_path / "data/agent/export").records) == 2


def test_a_stored_lineage_finds_what_it_did():
    lineage = read_lineage(STORED / "0.3/text")
    found = seen([OLD[0], book(OLD[1:5]).replace("\n", " "), NEW[0]], *lineage.records)
    assert found == [True, True, False] and lineage.unknown == ["owner/name"]


@pytest.mark.slow
def test_a_hub_model_is_said_to_have_unknown_training_data(books, tmp_path):
    project = books.copied_into(tmp_path)
    project.set(f"text.model.checkpoint={NAME}")
    with serve_dataset(tuning.write_foreign(tmp_path / "hub")) as hub:
        project.repro(env=hub.environment)
        said = said_everywhere(project, "text", env=hub.environment)
    assert all(f"What {NAME} was trained on is unknown" in text for text in said)


def test_a_stored_maes_lineage_data_set_and_scores_open():
    stored = STORED / "0.3/mae"
    [record] = read_lineage(stored).records
    for name, places in record_places(stored / "dataset").items():
        np.testing.assert_allclose(places, record[name])
    # Chips of 16 pixels of 10 metres.
    np.testing.assert_allclose(record["places"][:, 2] * 111_320, 80, rtol=0.01)
    evaluation = read_evaluation(stored)
    assert evaluation.conditions["mask ratio"] == 0.75 and len(evaluation.scale) == 6
    assert evaluation.items[0].unscaled > evaluation.items[0].value
