"""Rows as other trainers document them, and the tokens that chat templates make of them."""

import itertools
import json
import re
from collections import Counter

import pytest
import transformers

from kilnline.branches.text.data.corpus import read_documents, scored_text
from kilnline.branches.text.data.settings import DataSettings
from kilnline.branches.text.sources.conversations import read_row
from kilnline.branches.text.sources.rows import documents_of
from kilnline.branches.text.tokenize import as_written
from kilnline.core.errors import KilnlineError
from kilnline.core.text_files import Corrupt
from kilnline.tokens.chat import ChatFormat
from kilnline.tokens.pretrained import open_tokenizer
from kilnline.tokens.turns import Call, Turn
from tests.corpora import ingested, json_lines, parquet, table, write_files
from tests.project import ROOT
from tests.tuning import CHATML, END, foreign_tokenizer

TIDE = {"name": "tide", "parameters": {"port": "string"}}
TOOLS = [{"type": "function", "function": TIDE}]
CALL = {"name": "tide", "arguments": {"port": "Brest"}}
ASK = {"role": "user", "content": "Tide?"}
RESULT = {"role": "tool", "content": "4 m"}
SAY = {"role": "assistant", "content": "High."}
CALLING = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": CALL}],
}
# As Qwen3's: reasoning is written only after the last prompt, and always in the last response.
THINKER = """\
{%- if tools %}{{ '<|im_start|>system\\n' }}{{ tools | tojson }}{{ '<|im_end|>\\n' }}{% endif %}
{%- set last = namespace(at=0) %}
{%- for m in messages %}
{%- if m.role == 'user' and not m.content.endswith('</result>') %}{% set last.at = loop.index %}
{%- endif %}{% endfor %}
{%- for m in messages %}
{%- set halves = m.content.split('</think>') %}
{%- set inline = halves[0].replace('<think>', '') | trim if halves | length > 1 else '' %}
{%- set thought = m.reasoning_content or inline %}
{{- '<|im_start|>' + m.role + '\\n' }}
{%- if m.role == 'assistant' and loop.index > last.at and (thought or loop.last) %}
{{- '<think>' + thought + '</think>' }}{% endif %}
{{- halves[-1] | trim }}
{%- for call in m.tool_calls or [] %}
{{- '<call>' + call.function.name + call.function.arguments | tojson }}{% endfor %}
{{- '<|im_end|>\\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}
{%- if enable_thinking is false %}{{ '<think></think>' }}{% endif %}{% endif %}"""


def read(row, **settings):
    return read_row(row, DataSettings(**settings))


def conversation(row, **settings):
    (document,) = read(row, **settings).documents
    assert not isinstance(document, Corrupt), document
    return document


class Checkpoint:
    """A tokenizer with a template, as transformers loads it and as we do."""

    def __init__(self, folder, template):
        foreign_tokenizer(template, eos_token=END).save_pretrained(folder)
        self.theirs = transformers.AutoTokenizer.from_pretrained(folder)
        self.ours = open_tokenizer(folder, "")
        self.chat = ChatFormat(self.ours)
        self.notes = Counter()

    def encode(self, row, **settings):
        document = conversation(row, **settings)
        return self.chat.encode(document.turns, document.variables, self.notes)

    def scored(self, row, **settings):
        runs = itertools.groupby(zip(*self.encode(row, **settings), strict=True), lambda p: p[1])
        return [self.theirs.decode([token for token, _ in run]) for flag, run in runs if flag]

    def assert_equal_tokens(self, row):
        options = {"tools": row.get("tools"), **row.get("chat_template_kwargs", {})}
        expected = self.theirs.apply_chat_template(row["messages"], **options)["input_ids"]
        assert self.encode(row).ids == expected


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return Checkpoint(tmp_path_factory.mktemp("thinker"), THINKER)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return Checkpoint(tmp_path_factory.mktemp("plain"), None)


def parts(kind, value):
    return [{"type": kind, "value": value}]


@pytest.mark.parametrize(
    "row",
    [
        {"tools": TOOLS, "messages": [ASK, CALLING, RESULT, SAY]},
        {
            "functions": [TIDE],
            "messages": [
                ASK,
                {"role": "assistant", "function_call": CALL | {"arguments": '{"port":"Brest"}'}},
                {"role": "function", "content": "4 m"},
                SAY,
            ],
        },
        {
            "tools": json.dumps([TIDE]),
            "conversations": [
                {"from": "human", "value": "Tide?"},
                {"from": "function_call", "value": json.dumps(CALL)},
                {"from": "observation", "value": "4 m"},
                {"from": "gpt", "value": "High."},
            ],
        },
        {
            "tools": json.dumps(TOOLS),
            "messages": [
                {"role": "user", "content": parts("text", "Tide?"), "loss_weight": 0.0},
                {"role": "assistant", "content": parts("tool_call", json.dumps(CALL))},
                {"role": "tool", "content": parts("text", "4 m")},
                {"role": "assistant", "content": parts("text", "High."), "loss_weight": 1.0},
            ],
        },
        {"tools": TOOLS, "prompt": [ASK], "completion": [CALLING, RESULT, SAY]},
        {"tools": TOOLS, "messages": json.dumps([ASK, CALLING, RESULT, SAY])},
        {
            "tools": json.dumps(TOOLS),
            "prompt": json.dumps([ASK]),
            "completion": json.dumps([CALLING, RESULT, SAY]),
        },
        {
            "tools": [{"name": "tide", "input_schema": TIDE["parameters"]}],
            "messages": [
                ASK,
                SAY
                | {"content": [{"type": "tool_use", "name": "tide", "input": {"port": "Brest"}}]},
                ASK | {"content": [{"type": "tool_result", "content": "4 m"}]},
                SAY,
            ],
        },
    ],
    ids=["openai", "older openai", "sharegpt", "parts", "trl", "a string", "cells", "anthropic"],
)
def test_a_call_is_a_scored_response_in_every_form(plain, thinker, row):
    assert read(row).notes == []
    assert plain.scored(row) == [f"<tool_call>{json.dumps(CALL)}</tool_call>{END}", f"High.{END}"]
    assert json.dumps(TOOLS[0]) in plain.theirs.decode(plain.encode(row).ids)
    expected = thinker.theirs.apply_chat_template([ASK, CALLING, RESULT, SAY], tools=TOOLS)
    assert thinker.encode(row).ids == expected["input_ids"]
    assert thinker.scored(row)[0] == '<call>tide{"port": "Brest"}<|im_end|>'


def test_a_row_that_holds_only_a_call_is_kept(plain):
    assert "Brest" in plain.scored({"messages": [ASK, CALLING | {"content": None}]})[0]


@pytest.mark.parametrize(
    "response",
    [
        SAY | {"reasoning_content": "Moon."},
        {"role": "assistant", "content": "<think>\nMoon.\n</think>\n\nHigh."},
    ],
)
def test_the_template_decides_which_reasoning_is_kept(thinker, response):
    row = {"messages": [ASK, response, ASK, response]}
    thinker.notes.clear()
    thinker.assert_equal_tokens(row)
    assert [(note[:25], count) for note, count in thinker.notes.items()] == [
        ("responses whose reasoning", 1)
    ]
    assert thinker.scored(row) == ["High.<|im_end|>", "<think>Moon.</think>High.<|im_end|>"]
    counted = scored_text(as_written(thinker.ours, conversation(row)))
    assert counted == "High.\n<think>\nMoon.\n</think>\n\nHigh."


def test_a_template_that_reads_the_end_of_a_prompt_gets_it_unchanged(thinker):
    result = {"role": "user", "content": "<result>4 m</result>"}
    row = {"messages": [ASK, SAY | {"reasoning_content": "Moon."}, result, SAY]}
    thinker.assert_equal_tokens(row)
    assert thinker.scored(row) == [
        "<think>Moon.</think>High.<|im_end|>",
        "<think></think>High.<|im_end|>",
    ]


def test_a_rows_own_options_reach_the_template(thinker):
    row = {"messages": [ASK, SAY], "chat_template_kwargs": {"enable_thinking": False}}
    assert thinker.scored(row) == ["High.<|im_end|>"]


def test_tokens_that_would_differ_from_the_templates_are_refused(tmp_path):
    shortens = Checkpoint(tmp_path, CHATML.replace("m.content", "m.content[-25:]"))
    with pytest.raises(KilnlineError, match="tokens that apply_chat_template gives"):
        shortens.encode({"messages": [ASK, SAY | {"content": "It is high until noon."}]})


@pytest.mark.parametrize(
    "template",
    [
        "{{ bos_token }}" + CHATML,
        {"default": CHATML + "\n", "tool_use": "\n" + THINKER},
        CHATML.replace("m.content", "m.content[0].text"),
    ],
    ids=["no start token", "named templates", "parts only"],
)
def test_a_template_writes_what_it_does_with_its_own_tokenizer(tmp_path, template):
    checkpoint = Checkpoint(tmp_path, template)
    messages = [ASK, SAY]
    if "[0]" in template:
        messages = [turn | {"content": [{"text": turn["content"]}]} for turn in messages]
    checkpoint.assert_equal_tokens({"messages": messages})
    checkpoint.assert_equal_tokens({"messages": messages, "tools": TOOLS})


def test_arguments_are_serialised_for_a_template_that_takes_a_string(tmp_path):
    checkpoint = Checkpoint(tmp_path, THINKER.replace("arguments | tojson", "arguments"))
    assert 'tide{"port": "Brest"}' in checkpoint.scored({"messages": [ASK, CALLING]})[0]


def test_a_template_without_calls_is_refused_and_the_advice_works(tmp_path):
    checkpoint = Checkpoint(tmp_path, CHATML)
    row = {"tools": TOOLS, "messages": [ASK, CALLING, RESULT, SAY | {"thinking": "Moon."}]}
    with pytest.raises(KilnlineError, match=r"leaves out a tool call.*text\.data\.flatten_turns"):
        checkpoint.encode(row)
    checkpoint.encode({"tools": TOOLS, "messages": [ASK, SAY]})
    assert "whose tools the chat template leaves out" in checkpoint.notes.popitem()[0]
    called, said = checkpoint.scored(row, flatten_turns=True)
    assert "Brest" in called and "Moon." in said and not checkpoint.notes
    assert "string" in checkpoint.theirs.decode(checkpoint.encode(row, flatten_turns=True).ids)


RUDE = {"role": "assistant", "content": "Go away."}
SPLIT = [{"type": "text", "text": "Hm,", "train": False}, {"type": "text", "text": "High."}]
DETAIL = [{"begin_offset": 3, "end_offset": 7, "train": True}]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASK, RUDE | {"weight": 0}, ASK, SAY | {"weight": 1}]},
        {"messages": [ASK, RUDE | {"train": False}, SAY]},
        {"messages": [ASK, SAY, ASK, RUDE | {"loss_weight": 0.0}]},
        {"prompt": [ASK, RUDE, ASK], "completion": [SAY], "label": True},
        {"messages": [ASK, RUDE | {"masked": True}, ASK, SAY | {"masked": False}]},
        {"messages": [ASK, RUDE | {"loss_mask": 0}, ASK, SAY]},
        {"chosen": [ASK, SAY], "rejected": [ASK, RUDE]},
        {"prompt": [ASK, RUDE], "completion": [SAY]},
        {"prompt": "Tide?", "chosen": "High.", "rejected": "Go away."},
        {"messages": [ASK], "chosen": SAY, "rejected": RUDE},
        {"messages": [ASK, SAY | {"content": SPLIT}]},
        {"messages": [ASK, SAY | {"content": "Hm,High.", "train_detail": DETAIL}]},
    ],
    ids=itertools.count(),
)
def test_what_is_marked_as_not_to_be_trained_on_gets_no_loss(plain, row):
    assert plain.scored(row) == [f"High.{END}"]
    assert scored_text(conversation(row)) == "High."


@pytest.mark.parametrize(
    ("row", "note"),
    [
        ({"prompt": "a", "completion": "b", "label": False}, "label is false"),
        ({"instruction": "a", "output": "b", "kto_tag": "FALSE"}, "kto_tag is false"),
        ({"messages": [ASK, RUDE], "weight": 0}, "weight is false or 0"),
        ({"messages": [ASK, RUDE | {"weight": 0}]}, "each response is marked"),
    ],
)
def test_an_unwanted_row_is_dropped_and_counted(row, note):
    documents, (noted,) = read(row)
    assert documents == [] and note in noted


def test_keys_beside_the_turns_are_read():
    alpaca = {"instruction": "c", "output": "d", "system": "s", "history": [["a", "b"]]}
    assert conversation(alpaca) == "system: s\nuser: a\nassistant: b\nuser: c\nassistant: d"
    assert conversation({"system": "s", "messages": [ASK, SAY]}).turns[0] == Turn("system", "s")
    earlier = {"history": [ASK, SAY], "prompt": "c", "response": "d"}
    assert conversation(earlier) == "user: Tide?\nassistant: High.\nuser: c\nassistant: d"


def test_keys_that_only_share_a_usual_name_are_named_and_stop_nothing():
    row = {"prompt": "a", "response": "b", "history": "Built in 1900.", "tools": ["saw"]}
    documents, notes = read(row)
    assert documents == ["user: a\nassistant: b"]
    assert [note.split("'")[1] for note in notes] == ["history", "tools"]


def test_a_calls_unknown_keys_are_refused_or_named():
    call = {"name": "tide", "params": {"day": 3}, "why": "To see."}
    row = {"messages": [ASK, CALLING | {"tool_calls": [{"function": call}]}]}
    assert "{params: arguments}" in read(row).documents[0].fix
    (document,), (note,) = read(row, rename={"params": "arguments"})
    assert document.turns[1].calls == (Call("tide", {"day": 3}),)
    assert "'tool_calls.why'" in note


def test_a_responses_unknown_flag_is_named_and_rename_follows_it():
    row = {"messages": [ASK, RUDE | {"learn": False}, ASK, SAY]}
    assert "'messages.learn'" in read(row).notes[0]
    assert scored_text(conversation(row, rename={"learn": "train"})) == "High."


@pytest.mark.parametrize(
    ("key", "turn"),
    [
        ("dialog", lambda role, words: {"who": role, "utterance": words}),
        ("contents", lambda role, words: {"role": role, "parts": [{"text": words}]}),
        ("messages", lambda role, words: {"role": role, "message": words}),
    ],
)
def test_the_advice_for_turns_in_a_form_of_their_own_gives_conversations(key, turn):
    def first(**settings):
        row = {key: [turn("user", "Tide?"), turn("model", "High.")]}
        return next(documents_of([(1, row)], DataSettings(**settings), Counter()))[1]

    advice = first().fix
    rename = dict(re.findall(r"(\w+): (role|content)", advice))
    field = re.search(r"field to (\w+) and", advice)
    assert scored_text(first(field=field[1] if field else "text", rename=rename)) == "High."


def test_a_second_think_block_is_counted(tmp_path):
    checkpoint = Checkpoint(tmp_path, CHATML.replace("m.content", "'<think></think>' + m.content"))
    checkpoint.assert_equal_tokens({"messages": [ASK, SAY | {"content": "<think>a</think>b"}]})
    assert "second think block" in checkpoint.notes.popitem()[0]


def test_unread_keys_are_named_and_rename_reads_them():
    turns = [{"role": "Ann", "content": "Tide?"}, SAY | {"why": "Moon."}]
    row = {"id": "r1", "persona": "A pilot.", "messages": turns}
    assert "text.data.rename" in read(row).documents[0].fix
    notes = read(row, rename={"Ann": "user"}).notes
    assert [note.split("'")[1] for note in notes] == ["messages.why", "persona"]
    assert all("text.data.rename" in note for note in notes)
    rename = {"Ann": "user", "why": "reasoning_content", "persona": "system"}
    (document,), notes = read(row, rename=rename)
    assert notes == []
    assert document.turns[::2] == [Turn("system", "A pilot."), Turn("assistant", "High.", "Moon.")]


@pytest.mark.parametrize(
    ("response", "said"),
    [
        (SAY | {"weight": 0.5}, "weight is 0.5"),
        (SAY | {"content": [{"type": "image_url", "image_url": {}}]}, "type 'image_url'"),
        (SAY | {"content": [{"type": "text", "body": "a"}]}, "has no text, but type, body"),
        (SAY | {"tool_calls": [{"function": CALL | {"arguments": "{"}}]}, "not valid JSON"),
        (SAY | {"tool_calls": [7]}, "has no name"),
        ({"speaker": "bot", "content": "a"}, "no role, but speaker, content"),
        (SAY | {"reasoning_content": "\ud83d"}, "half a surrogate"),
    ],
)
def test_a_message_that_cannot_be_read_is_refused_with_the_cause(response, said):
    assert said in read({"messages": [ASK, response]}).documents[0].problem


def test_a_row_cannot_replace_the_template():
    row = {"messages": [ASK, SAY], "chat_template_kwargs": {"chat_template": "x"}}
    assert "no option" in read(row).documents[0].problem


def rich_rows():
    for number in range(40):
        arguments = {"port": f"Port {number}"} if number % 2 else {"day": number}
        calling = CALLING | {"tool_calls": [{"function": CALL | {"arguments": arguments}}]}
        turns = [ASK, RUDE | {"weight": 0}, ASK, calling, RESULT, SAY | {"thinking": "Moon."}]
        described = TIDE | {"description": "Reads it."} if number % 2 else TIDE
        tools = [{"type": "function", "function": described}]
        yield {"tools": tools, "messages": turns, "topic": "Tides", "label": number < 36}


@pytest.mark.parametrize(("name", "write"), [("a.jsonl", json_lines), ("a.parquet", parquet)])
def test_ingest_stores_all_of_a_conversation_and_counts_the_rest(
    tmp_path, monkeypatch, name, write
):
    monkeypatch.chdir(tmp_path)
    found = ingested(write_files(tmp_path, {name: write(list(rich_rows()))}) / name)
    expected = {document: document for document in map(conversation, list(rich_rows())[:36])}
    assert len(found.all) > 30
    for document in found.all:
        assert vars(document) == vars(expected[document])
    assert (found.noted("'topic'"), found.noted("label is false")) == (36, 4)


def test_a_tables_label_and_own_names_are_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"Ask": f"{at}?", "Response": f"{at}!", "Label": at % 2 == 0} for at in range(40)]
    found = ingested(
        write_files(tmp_path, {"a.csv": table(rows)}) / "a.csv", rename={"Ask": "prompt"}
    )
    assert (len(found.all), found.noted("label is false")) == (20, 20)


def test_a_tables_column_of_turns_is_read_as_conversations(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chats = [[ASK | {"content": f"{at}?"}, SAY | {"content": f"{at}!"}] for at in range(40)]
    rows = [{"id": at, "Messages": json.dumps(chat)} for at, chat in enumerate(chats)]
    found = ingested(write_files(tmp_path, {"a.csv": table(rows)}) / "a.csv")
    assert sorted(map(scored_text, found.all)) == sorted(f"{at}!" for at in range(40))


def test_a_stored_corpus_of_version_4_opens():
    document = next(read_documents(ROOT / "tests/stored/0.3/conversations", "train"))
    assert document.variables == {"tools": TOOLS}
    assert document.turns[1] == Turn("assistant", "Go away.", is_context=True)
    assert document.turns[3].calls == (Call("tide", {"day": 0}),)
    assert document.turns[5] == Turn("assistant", "High.", "Moon.")
