"""Training on conversations, and talking to the result."""

import io
import itertools
import json
import random
import shlex
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import transformers

from kilnline.branches.text import sampling
from kilnline.branches.text.data.corpus import read_documents
from kilnline.branches.text.models import open_model
from kilnline.branches.text.packing import Packer
from kilnline.cli.main import main
from kilnline.core.errors import KilnlineError
from kilnline.export.llama_cpp import llama_server
from kilnline.export.settings import find_llama_server
from kilnline.tokens.chat import ChatFormat
from kilnline.tokens.packed import IGNORED, START, TARGET, Span, TokenFile
from kilnline.tokens.pretrained import open_tokenizer
from kilnline.tokens.turns import Turn
from tests.corpora import PARAGRAPHS, ingested, json_lines, parquet, table, write_files
from tests.odd_files import STORED
from tests.project import ROOT, STAGES, Project
from tests.tuning import (
    CHATML,
    CHATS,
    COLOURS,
    END,
    TINY,
    foreign_tokenizer,
    named_run,
    write_foreign,
)

PAIRS = [(asked["content"], said["content"]) for asked, said in CHATS]
LONG = [
    Turn("system", "Be brief."),
    *(Turn("user", "kiln?"), Turn("assistant", " Red\n\n№ 1 "), Turn("user", f"Say {END}")),
    Turn("assistant", f"{END}<|im_end|>"),
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    files = {
        "corpus.txt": PARAGRAPHS,
        "chats.jsonl": json_lines({"messages": one} for one in CHATS),
    }
    root = write_files(tmp_path_factory.mktemp("chat"), files)
    return Project(root, *TINY, "text.source=chats.jsonl", "text.tokenize.block_size=64").root


@pytest.fixture(scope="module")
def tutor(root):
    changes = ("text.train.steps=120", "text.export.formats=[gguf]")
    return named_run(root, "tutor", *changes)


def rows(*keys):
    return [dict(zip(keys, pair, strict=True)) for pair in PAIRS]


@pytest.mark.parametrize(
    ("name", "content", "values"),
    [
        ("a.jsonl", json_lines(rows("prompt", "response")), {}),
        ("a.json", json.dumps(rows("Question", "Answer"), indent=1), {}),
        ("a.jsonl", json_lines(one | {"input": ""} for one in rows("instruction", "output")), {}),
        ("a.jsonl", json_lines({"prompt": [a], "completion": [b]} for a, b in CHATS), {}),
        ("a.parquet", parquet([{"messages": one} for one in CHATS]), {}),
        ("a.parquet", parquet(rows("prompt", "completion")), {}),
        ("a.csv", b"Title\r\n" + table(rows("Prompt", "Response"), delimiter=";"), {}),
        ("a.csv", table(rows("q", "text")), {"prompt_field": "q", "response_field": "text"}),
        ("a.parquet", parquet(rows("q", "text")), {"prompt_field": "q", "response_field": "text"}),
        (
            "a.jsonl",
            json_lines(
                {"conversations": [{"from": "human", "value": a}, {"from": "gpt", "value": b}]}
                for a, b in PAIRS
            ),
            {},
        ),
        (
            "a.jsonl",
            json_lines(
                {"chat": [a | {"content": [{"type": "text", "text": a["content"]}]}, b, a]}
                for a, b in CHATS
            ),
            {"field": "chat"},
        ),
    ],
    ids=itertools.count(),
)
def test_every_usual_layout_gives_the_same_conversations(
    tmp_path, monkeypatch, name, content, values
):
    monkeypatch.chdir(tmp_path)
    found = ingested(write_files(tmp_path, {name: content}) / name, **values)
    expected = sorted([Turn("user", a), Turn("assistant", b)] for a, b in PAIRS)
    assert sorted(one.turns for one in found.all) == expected


def test_conversations_that_teach_nothing_are_counted_or_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blank = [{"prompt": "Well?", "response": " "}, {"prompt": "Well?", "response": None}]
    write_files(tmp_path, {"few.jsonl": json_lines([*rows("prompt", "response")[:6], *blank])})
    found = ingested("few.jsonl")
    assert (len(found.all), found.noted("null"), bool(found.val)) == (6, 2, True)
    play = [{"messages": [one | {"role": "Romeo"} for one in chat]} for chat in CHATS]
    write_files(tmp_path, {"play.jsonl": json_lines(play)})
    with pytest.raises(KilnlineError, match=r"play\.jsonl, line 1: .* text\.data\.chat to false"):
        ingested("play.jsonl")
    assert ingested("play.jsonl", chat=False).all[0] == "Romeo: 0 clay?\nRomeo: It is grey."


def test_a_faulty_turn_is_never_trained_on_in_silence(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(*last):
        chats = [{"messages": one} for one in CHATS[:6]]
        return ingested(write_files(tmp_path, {"a.jsonl": json_lines([*chats, *last])}) / "a.jsonl")

    def twice(role, prompt="So?"):
        return {
            "messages": [
                *CHATS[9],
                {"role": "user", "content": prompt},
                {"role": role, "content": "!"},
            ]
        }

    assert Turn("assistant", "!") in [one.turns[-1] for one in read(twice(" Assistant ")).all]
    assert read(twice("assistant", " ")).noted("null") == 1
    with pytest.raises(KilnlineError, match="line 7: a turn has the role 'asistant'"):
        read(twice("asistant"))
    with pytest.raises(KilnlineError, match=r"line 7: .* no 'prompt'"):
        read({"response": "Yes."})


def format_with(folder, template):
    foreign_tokenizer(template, eos_token=END).save_pretrained(folder)
    tokenizer = open_tokenizer(folder, "")
    return tokenizer, ChatFormat(tokenizer)


@pytest.mark.parametrize(
    ("template", "end", "trims"),
    [
        (None, END, False),
        (CHATML, "<|im_end|>", False),
        (CHATML.replace("m.content", "m.content | trim"), "<|im_end|>", True),
        (
            "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + CHATML,
            "<|im_end|>",
            False,
        ),
    ],
    ids=["none", "chatml", "trimming", "no system"],
)
def test_only_responses_and_their_ends_are_scored(tmp_path, template, end, trims):
    tokenizer, chat = format_with(tmp_path, template)
    ids, is_scored = chat.encode(LONG)
    scored = list(itertools.compress(ids, is_scored))
    responses = [one.content.strip() if trims else one.content for one in LONG[2::2]]
    assert tokenizer.decode(scored, skip_special_tokens=False) == end.join([*responses, ""])
    assert [token for token in scored if token >= 290] == [chat.end] * 2, "spellings stay text"
    assert "Be brief." in tokenizer.decode(ids)
    prompt = chat.prompt(LONG[:-1])
    assert ids[: len(prompt)] == prompt and is_scored[len(prompt) - 1 :][:2] == [False, True]


def test_a_template_that_refuses_or_loses_a_turn_says_so(tmp_path):
    turns = [Turn("user", "a"), Turn("tool", "b"), Turn("assistant", "c")]
    loses = CHATML.replace("in messages", "in messages if m.role != 'tool'")
    refuses = "{% if messages[2] %}{{ raise_exception('Too many') }}{% endif %}" + CHATML
    for template, said in ((loses, "leaves out turns of the role 'tool'"), (refuses, "Too many")):
        with pytest.raises(KilnlineError, match=said):
            format_with(tmp_path, template)[1].encode(turns)


def test_no_response_is_lost_or_parted_from_a_prompt_that_fits():
    rng, packer, documents = random.Random(0), Packer(16, 0), []
    for number in range(1, 300):
        flags = [START] + [0] * rng.choice([0, 1, 5, 30]) + [TARGET] * rng.choice([1, 4, 9, 20])
        documents.append(Span(np.full(len(flags), number), np.array(flags, np.uint8)))
    spans = packer.add(Span(*map(np.concatenate, zip(*documents, strict=True))))
    tokens, flags = map(np.concatenate, zip(*spans, strict=True))
    assert packer.tokens == np.count_nonzero(tokens)
    for number, document in enumerate(documents, 1):
        places = np.flatnonzero(tokens == number)
        assert (flags[places] == TARGET).sum() == (document.flags == TARGET).sum()
        if not document.flags.all():
            first = places[np.argmax(flags[places] == TARGET)]
            assert places[0] // 16 == (places[-1] if len(document.flags) <= 16 else first) // 16


@pytest.mark.slow
def test_the_token_file_labels_responses_alone(tutor):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tutor.export)
    file = TokenFile(tutor.paths.tokens, "train")
    labels = file.read(np.arange(file.rows))["labels"]
    said = tokenizer.decode(labels[labels != IGNORED]).split("<eos>")
    assert set(said) == {"", *(response for _, response in PAIRS)}
    turns = next(read_documents(tutor.paths.dataset, "train")).turns
    first = tokenizer.apply_chat_template(
        [{"role": turn.role, "content": turn.content} for turn in turns]
    )["input_ids"]
    assert file.tokens[: len(first)].tolist() == first
    assert "held-out responses" in tutor.page() and "The held-out response: It is" in tutor.page()


def test_it_answers_in_kilnline_chat_and_in_transformers(root, tutor, monkeypatch, capsys):
    monkeypatch.chdir(root)
    for thing, colour in COLOURS.items():
        assert main(["chat", "tutor", "--temperature", "0", f"7 {thing}?"]) == 0
        assert capsys.readouterr().out == f"It is {colour}.\n"
    monkeypatch.chdir(tutor.export)
    example = (tutor.export / "README.md").read_text().split("```")[1].removeprefix("python")
    exec(example.replace("Hello.", "7 glaze?"), {})
    assert capsys.readouterr().out == "It is blue.\n"


def test_a_long_chat_keeps_its_system_message_and_latest_turns(tutor, monkeypatch, capsys):
    tokenizer, prompts = open_model(str(tutor.export), "cpu", trust_remote_code=False)[1], []

    def answer(_, __, ids, *rest):
        prompts.append(tokenizer.decode(ids))
        yield "Yes."

    monkeypatch.setattr(sampling, "_continued", answer)
    monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{at}?\r\n\n" for at in range(9))))
    assert main(["chat", str(tutor.export), "--system", "Hi", "--max-tokens", "2"]) == 0
    assert capsys.readouterr().out == "Yes.\n" * 9
    assert prompts[1] == "system:\nHi\nuser:\n0?\nassistant:\nYes.user:\n1?\nassistant:\n"
    assert prompts[-1].startswith("system:\nHi\nuser:") and "0?" not in prompts[-1]
    assert main(["chat", str(STORED / "text/export"), "Hi"]) == 1
    assert "has no chat template" in capsys.readouterr().err


def test_the_gguf_file_keeps_the_template(tutor):
    path = tutor.export / "model-f16.gguf"
    template = gguf.GGUFReader(path).fields["tokenizer.chat_template"].contents()
    assert template == (tutor.export / "chat_template.jinja").read_text()
    if not (server := find_llama_server()):
        pytest.skip("llama-server is not installed")
    with llama_server(server, path, 64) as ask:
        found = ask("/v1/chat/completions", {"messages": CHATS[2][:1], "temperature": 0})
    assert found["choices"][0]["message"]["content"] == "It is blue."
    own = ChatFormat(open_tokenizer(tutor.export, "")).prompt([Turn(**CHATS[2][0])])
    assert found["usage"]["prompt_tokens"] == len(own)


def test_the_cards_llama_cpp_command_continues_a_text_with_a_chat_model(tutor):
    server = find_llama_server()
    if not server:
        pytest.skip("llama-server is not installed")
    card = (tutor.export / "README.md").read_text().splitlines()
    [printed] = [line for line in card if line.startswith("llama-completion ")]
    program, *arguments = shlex.split(printed)
    command = [Path(server).with_name(program), *arguments, "--threads", "1"]
    done = subprocess.run(command, cwd=tutor.export, input=b"", capture_output=True)
    assert done.returncode == 0, done.stderr[-2000:]
    assert b"interactive mode" not in done.stderr


def test_a_checkpoints_own_template_is_kept_and_generate_stops_at_its_end(root):
    write_foreign(root / "base", "llama", CHATML)
    run = named_run(root, "own", "text.model.checkpoint=base", "text.train.steps=2")
    assert (run.export / "chat_template.jinja").read_text() == CHATML
    assert transformers.GenerationConfig.from_pretrained(run.export).eos_token_id == [290, 292]


def test_a_stored_chat_model_answers_and_scores_as_it_did(tmp_path, capsys):
    export = str(ROOT / "tests/stored/0.2/chat/export")
    assert main(["chat", export, "7 glaze?", "--temperature", "0", "--device", "cpu"]) == 0
    assert capsys.readouterr().out == "It is blue.\n"
    (tmp_path / "a.txt").write_text("The kiln is warm.")
    assert main(["score", export, str(tmp_path / "a.txt"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["bits_per_byte"] == pytest.approx(6.15116, rel=1e-4)


def test_a_run_without_a_template_cannot_be_the_agents_policy(root):
    changes = ("branches=[agent]", "agent.data={held_out_cases: 6, warm_cases: 20}")
    plain = f"agent.model.chat_model={STORED / 'text/export'}"
    with pytest.raises(KilnlineError, match="trained on conversations"):
        named_run(root, "plain", *changes, plain, stages=STAGES[:4])
