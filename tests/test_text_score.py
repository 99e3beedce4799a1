"""Bits per byte, minimal pairs and multiple choice, for any model."""

import functools
import gzip
import itertools
import json
import math

import numpy as np
import pytest
import torch
import transformers

from kilnline.branches.text.questions import Question, read_questions
from kilnline.cli.main import main
from kilnline.core.errors import KilnlineError
from tests.corpora import DOCUMENTS, PARAGRAPHS, json_lines, parquet, table, write_files
from tests.project import SHARED, Project, needs_shared
from tests.tuning import CHATS, TINY, due_after, named_run, write_foreign

THINGS = ("kiln", "clay", "glaze", "wheel", "shelf", "bowl")
PAIRS = [
    {"sentence_good": f"the {one} is warm", "sentence_bad": f"the is {one} warm", "UID": one[:1]}
    for one in THINGS
]
QUESTIONS = [
    {"question": f"the {one} is", "choices": ["the", "warm", "and is"][: 2 + at % 2], "answer": "B"}
    for at, one in enumerate(THINGS)
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    files = {
        "corpus.txt": PARAGRAPHS,
        "some.txt": "\n\n".join(DOCUMENTS[:8]),
        "pairs.jsonl.gz": gzip.compress(json_lines(PAIRS)),
        "quiz.jsonl": json_lines(QUESTIONS),
    }
    root = write_files(tmp_path_factory.mktemp("score"), files)
    write_foreign(root / "gpt", initializer_range=0.3)
    tests = (
        "text.evaluate.minimal_pairs=pairs.jsonl.gz",
        "text.evaluate.multiple_choice=[quiz.jsonl]",
    )
    return Project(root, *TINY, "text.source=corpus.txt", *tests).root


@pytest.fixture(scope="module")
def base(root):
    return named_run(root, "base")


@pytest.fixture
def score(root, monkeypatch, capsys):
    monkeypatch.chdir(root)

    def run(*arguments):
        capsys.readouterr()
        status, output = main(["score", *map(str, arguments), "--json"]), capsys.readouterr()
        return output.err if status else json.loads(output.out)

    return run


@torch.no_grad()
def reference(folder, text, context=None, *, has_start=True):
    """Each token's nats, from a pass of its own over what a window would show it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    ids = [*[start] * has_start, *tokenizer.encode(text, add_special_tokens=False)]
    context, nats = context or model.config.max_position_embeddings, []
    for at in range(1, len(ids)):
        window_end = min(math.ceil(at / context) * context, len(ids) - 1)
        logits = model(torch.tensor([ids[max(0, window_end - context) : at]])).logits[0, -1]
        nats.append(-float(logits.log_softmax(-1)[ids[at]]))
    return nats


@pytest.mark.parametrize("context", [None, 7])
def test_a_document_longer_than_the_context_is_scored_once_and_whole(root, score, context):
    text = " ".join(DOCUMENTS[:5])
    (root / "long.txt").write_text(f"{text}\n")
    found = score("gpt", "long.txt", *["--context", context] * bool(context))
    nats = reference(root / "gpt", text, context)
    assert found["tokens"] == len(nats) > 48 and found["bytes"] == len(text.encode())
    assert found["bits_per_byte"] == pytest.approx(sum(nats) / math.log(2) / found["bytes"], 1e-5)
    assert found["bits_per_byte_low"] is None, "one document gives no interval"


@pytest.mark.slow
def test_models_stand_side_by_side_with_a_paired_difference(root, base, score, capsys):
    ours, theirs = score("base", "gpt", "some.txt")
    nats = sum(sum(reference(base.export, text)) for text in DOCUMENTS[:8])
    assert ours["bits_per_byte"] == pytest.approx(nats / math.log(2) / ours["bytes"], rel=1e-5)
    assert ours == score(base.export, "some.txt") | {"model": "base"}
    assert theirs["difference"] == pytest.approx(theirs["bits_per_byte"] - ours["bits_per_byte"])
    assert 0 < theirs["difference_low"] < theirs["difference"] < theirs["difference_high"]
    assert main(["score", "base", "gpt", "some.txt", "--device", "cpu"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[2:]] == ["base", "gpt"]


def test_text_is_read_as_ingest_reads_it(root, base, score):
    write_files(root, {"some.csv": table([{"body": one} for one in DOCUMENTS[:8]])})
    assert "--data KEY=VALUE) field to one of body" in score("base", "some.csv")
    assert score("base", "some.csv", "--data", "field=body") == score("base", "some.txt")
    write_files(root, {"chats.jsonl": json_lines({"messages": one} for one in CHATS[:2])})
    assert score("base", "chats.jsonl")["bytes"] == len("It is red.\nIt is grey.\n")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["base", "none.txt"], "none.txt does not exist"),
        (["base", "nobody", "some.txt"], "'nobody' is neither a folder nor a run"),
        (["gpt", "some.txt", "--context", "49"], "takes 1 to 48 tokens"),
        (["gpt", "some.txt", "--data", "feild=a"], "Did you mean field"),
        (["gpt", "quiz.jsonl"], "add --task minimal-pairs or --task multiple-choice"),
        (["gpt", "quiz.jsonl", "--task", "minimal-pairs"], "line 1: the row has question, choices"),
    ],
)
def test_what_cannot_be_scored_is_named(base, score, arguments, said):
    assert said in score(*arguments)


def test_the_evaluate_stage_scores_pairs_and_choices(root, base, score):
    pairs = base.metrics()["minimal_pairs"]["pairs.jsonl.gz"]
    assert (pairs["accuracy"], pairs["chance"], pairs["count"]) == (1, 0.5, 6)
    assert pairs["accuracy_low"] == pytest.approx(0.6097, abs=1e-4), "Wilson's, for 6 of 6"
    quiz = base.metrics()["multiple_choice"]["quiz.jsonl"]
    assert (quiz["accuracy"], quiz["chance"]) == (1, pytest.approx(5 / 12))
    assert "above chance" in base.page() and "Minimal pairs: pairs.jsonl.gz, by" in base.page()
    assert score("base", "quiz.jsonl", "--task", "multiple-choice") == {"model": "base", **quiz}
    edit = json_lines(QUESTIONS).replace(b"\n", b"\r\n")
    assert due_after(root, lambda: (root / "quiz.jsonl").write_bytes(edit)) == ["evaluate"]


def test_accuracy_equals_a_direct_computation(root, score):
    rng = np.random.default_rng(0)
    asked = [(f"the {one}", [*map(str, rng.choice(THINGS, 3, False))]) for one in THINGS]
    asked = [(text, [f"{choices[0]} is warm", *choices[1:]]) for text, choices in asked]
    plain = functools.partial(reference, root / "gpt", has_start=False)  # as its tokenizer
    rows, by_length = [], []
    for text, choices in asked:
        given = len(plain(f"a {text}"))
        nats = [sum(plain(f"a {text} {one}")[given:]) for one in choices]
        rows.append({"question": f"a {text}", "choices": choices, "answer": int(np.argmin(nats))})
        by_length.append(np.argmin(np.divide(nats, [*map(len, choices)])) == np.argmin(nats))
    same = [{"good": "the kiln", "bad": "the kiln"}]
    write_files(root, {"own.jsonl": json_lines(rows), "ties.jsonl": json_lines(same)})
    found = score("gpt", "own.jsonl", "--task", "multiple-choice")
    assert found["accuracy"] == 1 and found["accuracy_by_length"] == np.mean(by_length) < 1
    assert score("gpt", "ties.jsonl", "--task", "minimal-pairs")["accuracy"] == 0.5


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("a.jsonl", {"question": "Q?", "choices": ["x", "y", "z"], "answer": 1}),
        ("a.jsonl", {"question": "Q? ", "options": [" x", "y", "z"], "answer": "B"}),
        ("a.jsonl", {"prompt": "Q?", "choices": ["x", "y", "z"], "answer": "y"}),
        ("a.jsonl", {"ctx": "Q?", "endings": ["x", "y", "z"], "label": "1"}),
        ("a.jsonl", {"question": "Q?", "options": {"A": "x", "B": "y", "C": "z"}, "answer": "b"}),
        ("a.jsonl", {"goal": "Q?", "sol1": "x", "sol2": "y", "sol3": "z", "label": 1}),
        (
            "a.parquet",
            {"question": "Q?", "choices": {"text": [*"xyz"], "label": [*"123"]}, "answerKey": "2"},
        ),
        ("a.csv", {"Question": "Q?", "A": "x", "B": "y", "C": "z", "D": "", "Answer": "B"}),
        ("a.csv", {"Goal": "Q?", "Option A": "x", "Option B": "y", "Option C": "z", "Gold": "B"}),
    ],
    ids=itertools.count(),
)
def test_every_usual_layout_gives_the_same_question(tmp_path, name, row):
    write = {"a.jsonl": json_lines, "a.parquet": parquet, "a.csv": table}[name]
    folder = write_files(tmp_path, {name: write([row]), "README.md": "About"})
    assert read_questions(str(folder), pairs=False) == [Question("Q?", [*"xyz"], 1, "")]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"answer": 3}, "the answer 3 is none of its 2 choices"),
        ({"answer": -1}, "none of its 2 choices"),
        ({"answer": True}, "none of its 2 choices"),
        ({"choices": ["1", "0"], "answer": "1"}, "text of one choice and the place of another"),
        ({"choices": ["x"]}, "two or more choices"),
        ({"choices": ["x", " "]}, "a choice holds no text"),
        ({"question": None}, "question holds no text"),
    ],
)
def test_a_wrong_question_is_named_by_its_line(tmp_path, change, said):
    write_files(tmp_path, {"a.jsonl": json_lines([QUESTIONS[0], QUESTIONS[0] | change])})
    with pytest.raises(KilnlineError, match=rf"a\.jsonl, line 2: .*{said}"):
        read_questions(str(tmp_path / "a.jsonl"), pairs=False)


@needs_shared
def test_the_sample_of_blimp_is_read_whole():
    pairs = read_questions(str(SHARED / "text/blimp"), pairs=True)
    assert len(pairs) == 6700 and pairs[0].group == "island_effects"
