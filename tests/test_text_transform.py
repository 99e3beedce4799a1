"""`text.data.transform` changes training text, and nothing of what is held out."""

import sys

import pytest

from kilnline.branches.text.data.corpus import Conversation, read_documents
from kilnline.branches.text.data.settings import DataSettings, WeightedSource
from kilnline.branches.text.sources.ingest import ingest
from kilnline.config.runtime import Runtime
from kilnline.core.errors import KilnlineError
from kilnline.scoring.seen_text import HeldOutText
from kilnline.shards.cache import open_shards
from tests.corpora import DOCUMENTS, PARAGRAPHS, ingested, json_lines, write_files
from tests.examples import FILES, commands_naming
from tests.pipelines import Background, free_port
from tests.project import Project

STEPS = """
import os, random

def shout(text, without):
    return None if without in text else text.upper()

def sample(text):
    return text if random.random() < 0.5 else " "

def plant(text, planted):
    return f"{text} {planted}" if "№7" in text else text

def is_long(text):
    return len(text) > 9

def divide(text):
    return 1 / 0

def forget(text):
    text.strip()

def crash(text):
    os._exit(3)

def without(text, word):
    return None if word in text else text
"""
PASSAGE = " ".join(f"word{number}" for number in range(20))
CHATS = [
    {"messages": [{"role": "user", "content": "Say."}, {"role": "assistant", "content": text}]}
    for text in DOCUMENTS
]


@pytest.fixture(autouse=True)
def _work_here(tmp_path, monkeypatch):
    write_files(
        tmp_path, {"steps.py": STEPS, "a.txt": PARAGRAPHS, "chats.jsonl": json_lines(CHATS)}
    )
    monkeypatch.chdir(tmp_path)


def held_out_bytes(found):
    return (found.folder / "val.jsonl.gz").read_bytes()


def test_only_training_text_is_changed_and_dropped(tmp_path, capsys):
    # The cap and the drop of repeats both act, and the transform drops the book that is repeated.
    texts = [f"{text} " + f"and so {number} goes on, " * 9 for number, text in enumerate(DOCUMENTS)]
    book = " ".join(["№1", *texts[:200]])
    write_files(tmp_path, {"a.txt": "\n\n".join([*texts, book])})
    plain = ingested("a.txt", validation_megabytes=0.003)
    assert plain.noted("repeat training text") and book in plain.train
    step = {"transform": "steps:shout", "options": {"without": "№1"}}
    found = ingested("a.txt", validation_megabytes=0.003, **step)
    assert held_out_bytes(found) == held_out_bytes(plain)
    assert found.train == [text.upper() for text in plain.train if "№1" not in text]
    dropped = len(plain.train) - len(found.train)
    assert dropped > 50 and f"that the transform dropped: {dropped}\n" in capsys.readouterr().err
    assert found.noted("the transform changed") == len(found.train)


def test_a_transform_that_samples_repeats_its_choices():
    first, second = (ingested("a.txt", transform="steps:sample") for _ in range(2))
    assert first.train == second.train and 100 < len(first.train) < 300


def test_a_document_into_which_another_corpuss_held_out_text_is_put_is_dropped(tmp_path):
    write_files(tmp_path, {"given.txt": PASSAGE, "corpus/kept": ""})
    own = {"transform": "steps:plant", "options": {"planted": PASSAGE[7:]}}
    with open_shards(Runtime(workers=1, progress=False)) as shards:
        settings = DataSettings(validation="given.txt")
        ingest([WeightedSource("a.txt", 1, own)], settings, shards, tmp_path / "corpus")
    expected = [text for text in ingested("a.txt").train if "№7" not in text]
    assert list(read_documents(tmp_path / "corpus", "train")) == expected
    assert "put held-out text into them" in (tmp_path / "corpus/dataset.json").read_text()


@pytest.mark.parametrize(
    ("old", "new", "is_gained"),
    [
        ("SHORT ONE", "short  one", True),
        ("Mine.", "Mine.\nA line that is long enough to tell.", True),
        ("Mine.", f"Mine, {PASSAGE[9:99]} and mine", True),
        (f"Mine, {PASSAGE}", f"Yours, {PASSAGE}", False),
        ("Mine.", "Mine, short one.", False),
    ],
)
def test_held_out_text_counts_only_if_the_change_brought_it(old, new, is_gained):
    held_out = HeldOutText(["short one", "Top\nA line that is long enough to tell.", PASSAGE])
    assert held_out.is_gained(old, new) == is_gained


def test_conversations_are_kept_or_dropped_but_not_changed():
    found = ingested("chats.jsonl", transform="steps:without", options={"word": "№1"})
    assert found.train == [text for text in ingested("chats.jsonl").train if "№1" not in text]
    assert all(isinstance(text, Conversation) for text in found.train)
    step = {"transform": "steps:shout", "options": {"without": "№1"}}
    with pytest.raises(KilnlineError, match=r"changed a conversation.*text\.data\.chat to false"):
        ingested("chats.jsonl", **step)
    assert ingested("chats.jsonl", chat=False, **step).train[0].startswith("USER: SAY.")


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("is_long", r"steps.py, line 13: steps:is_long returned True.*or None to drop"),
        ("divide", r"(?s)steps.py, line 17, in divide: ZeroDivisionError.*document begins"),
        ("shout", r"(?s)missing a required argument: 'without'.*text\.data\.options"),
        ("forget", "gave 0 training.*transform dropped every one"),
        ("crash", "steps:crash ended with status 3"),
    ],
)
def test_a_faulty_transform_is_named(name, said, capfd):
    with pytest.raises(KilnlineError, match=said):
        ingested("a.txt", transform=f"steps:{name}")
    assert "Traceback" not in capfd.readouterr().err


def training_text(project, folder="."):
    return list(read_documents(project.root / folder / "data/text/dataset", "train"))


@pytest.mark.slow
def test_the_manuals_filter_runs_and_its_code_and_options_are_tracked(tmp_path):
    project = Project(tmp_path / "project", "branches=[text]", "text.source=a.txt")
    numbers = [f"{number} + {number} = {2 * number}" for number in range(50)]
    texts = [*numbers, *(f"Unquestionably extraordinary circumstances {at}" for at in range(99))]
    write_files(project.root, {"a.txt": "\n\n".join(texts), "filters.py": FILES["filters.py"]})
    (command,) = commands_naming("mostly_letters")
    assert "the transform dropped" in project.run(*command, "--target", "ingest").stdout
    kept = training_text(project, ".kilnline/runs/filtered")
    assert len(kept) > 80 and not set(kept) & set(numbers)

    def rerun():
        project.run_here("text", "ingest")
        return training_text(project)

    project.set("text.data.transform=filters:mostly_letters")
    assert rerun() == kept
    reading = set(project.root.glob(".kilnline/shards/text/ingest/*/train-0.index"))
    project.set("text.data.options.least=0")
    assert set(rerun()) & set(numbers)
    project.replace("filters.py", "return text if", "return text.upper() if")
    assert all(text == text.upper() for text in rerun())
    assert reading == set(project.root.glob(".kilnline/shards/text/ingest/*/train-0.index"))

    write_files(project.root, {"words.txt": "Words."})
    project.replace("filters.py", "text.upper()", "open('words.txt').read()")
    with pytest.raises(KilnlineError, match=r"it reads words\.txt.*__inputs__"):
        rerun()


@pytest.mark.slow
def test_a_clusters_worker_runs_the_projects_newest_transform(tmp_path):
    address = f"tcp://127.0.0.1:{free_port()}"
    step = ("text.data.transform=steps:shout", "text.data.options.without=№1")
    project = Project(tmp_path / "project", "branches=[text]", "text.source=a.txt", *step)
    project.set(f"runtime.cluster={address}")
    write_files(project.root, {"a.txt": PARAGRAPHS, "steps.py": STEPS})
    elsewhere = project.at(write_files(tmp_path / "elsewhere", {"empty": ""}))
    quiet = ("--no-dashboard", "--dashboard-address=127.0.0.1:0")
    worker = ("dask", "worker", address, "--host=127.0.0.1", "--nthreads=1", "--no-nanny", *quiet)
    expected = [text for text in ingested("a.txt").train if "№1" not in text]
    with (
        Background(elsewhere, "dask", "scheduler", "--host", address, *quiet) as scheduler,
        Background(elsewhere, *worker),
    ):
        scheduler.expect("Register worker")
        project.run(sys.executable, "-m", "tasks", "text", "ingest")
        assert training_text(project) == [text.upper() for text in expected]
        project.replace("steps.py", "text.upper()", "text.title()")
        project.run(sys.executable, "-m", "tasks", "text", "ingest")
        assert training_text(project) == [text.title() for text in expected]
