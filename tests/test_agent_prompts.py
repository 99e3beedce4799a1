"""Rows of prompts, with a reward function."""

import decimal
import json
import random
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from kilnline.branches.agent.chat import ChatEncoder
from kilnline.branches.agent.data.settings import DataSettings
from kilnline.branches.agent.data.store import ROW_SPLITS, read_rows
from kilnline.branches.agent.environment import Prompt
from kilnline.branches.agent.prompts.environment import PromptEnvironment
from kilnline.branches.agent.prompts.evaluate import constant_replies
from kilnline.branches.agent.prompts.ingest import split_rows, store_prompts
from kilnline.branches.agent.prompts.reward import Reward
from kilnline.branches.agent.prompts.rows import parse_row
from kilnline.branches.agent.saved import trained_with
from kilnline.core.errors import KilnlineError
from kilnline.core.files import content_hash
from kilnline.engine.learner import Learner
from kilnline.project.checks import check_project
from kilnline.project.dependencies import take_fingerprint
from kilnline.project.params import load_params
from kilnline.scoring.evaluation import read_evaluation
from tests.audit import audit_tokenizer, random_model
from tests.browser import check_report
from tests.examples import files_in
from tests.hub_server import COMMIT, NAME, serve_dataset
from tests.odd_files import STORED
from tests.project import ROOT, STAGES, Project
from tests.test_agent_pipeline import run_card
from tests.test_agent_reinforce import objective_of

COLOURS = ["red", "green", "blue", "grey"]
ROWS = [{"prompt": f"Box {at} is {COLOURS[at % 4]}", "answer": COLOURS[at % 4]} for at in range(60)]
REWARDS = """
calls = []

def exact(completion, row):
    calls.append(row.get("prompt"))
    return completion.strip() == row.pop("answer")

def varied(completion, row):
    return (len(completion) + len(row["answer"])) % 3

def given(completion, row):
    return row["value"]
"""
JOB = (
    *("branches=[agent]", "runtime.progress=false", "runtime.device=cpu"),
    *("agent.source=rows.jsonl", "agent.data.reward=rewards:varied"),
)
BRIEF = "agent.train={steps: 3, batch_size: 2, samples: 4, max_action_tokens: 3, validations: 1}"


def write_lines(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def message(role, content):
    return {"role": role, "content": content}


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A working folder with rows and rewards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "rewards.py").write_text(REWARDS)
    write_lines(tmp_path / "rows.jsonl", ROWS)
    yield tmp_path
    sys.modules.pop("rewards", None)


@pytest.fixture
def project(here):
    random_model().save_pretrained(here / "chat")
    audit_tokenizer().save_pretrained(here / "chat")
    return Project(here, *JOB, BRIEF, "agent.model.chat_model=chat")


def stored(here, source="rows.jsonl", reward="rewards:exact", **changes):
    store_prompts(source, DataSettings(reward=reward, **changes), here)
    return {split: read_rows(here, split) for split in ROW_SPLITS}


@pytest.mark.parametrize("kind", ["csv", "tsv", "parquet", "json"])
@pytest.mark.parametrize("is_chat", [False, True])
def test_files_as_pandas_saves_them(here, kind, is_chat):
    def contents(splits):
        return [(row.prompt, row.fields["answer"]) for rows in splits.values() for row in rows]

    table = pd.DataFrame(ROWS).rename(columns={"prompt": "Prompt"})
    table["price"] = decimal.Decimal("1.50")
    if is_chat:
        table["Prompt"] = [[message("user", text)] for text in table["Prompt"]]
    name = f"table.{kind}"
    if kind == "parquet":
        table.to_parquet(name)
    elif kind == "json":
        table.to_json(name, orient="records", indent=1)
    else:
        table.to_csv(name, sep="," if kind == "csv" else "\t", encoding="utf-8-sig")
    assert contents(stored(here, name)) == contents(stored(here))


def test_messages_reach_the_model_as_its_template_writes_them(here):
    parts = [{"type": "text", "text": "And "}, {"type": "text", "text": "<eos>?"}]
    turns = [message("user", "Two?"), message("assistant", "2"), message("user", parts)]
    rows = [
        {"prompt": [message("system", f"Rule {at} <eos>"), *turns], "answer": "3"}
        for at in range(3)
    ]
    write_lines(here / "rows.jsonl", rows)
    [row] = stored(here, system="Unused.")["train"]
    assert row.prompt == (row.fields["prompt"][0]["content"], ("Two?", "2", "And <eos>?"), ())
    objective = objective_of(PromptEnvironment(here))
    asked = []
    objective.model.register_forward_pre_hook(
        lambda _, __, inputs: asked.append(inputs["input_ids"]), with_kwargs=True
    )
    objective(objective.batch(0, range(1)))
    expected = f"<bos>{row.prompt.system[:6]} < eos>\nTwo?\n2<eos>And < eos>?\n"
    assert audit_tokenizer().decode(asked[0][0]) == expected
    assert parse_row("", ROWS[0], "Be brief.").prompt == Prompt("Be brief.", ("Box 0 is red",))


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ('{"prompt": "cut', "not JSON"),
        ('"only text"', "Write a row as"),
        ('{"question": "Why?"}', r"no `prompt` among \['question'\]"),
        ('{"prompt": " "}', "`prompt` is ' '"),
        ('{"prompt": null}', "`prompt` is None"),
        ('{"prompt": ["Why?"]}', "cannot read the message 'Why"),
        ('{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}', "Images"),
        ('{"prompt": [{"role": "system", "content": "a"}]}', "end with user"),
        (json.dumps({"prompt": [message("user", "a"), message("assistant", "b")]}), "end with"),
        (json.dumps({"prompt": [message("tool", "a"), message("user", "b")]}), "take turns"),
        (json.dumps({"prompt": '[{"role": user}]'}), "looks like a list of messages"),
        ('{"prompt": "\\ud800"}', "surrogate"),
    ],
)
def test_a_bad_row_is_named(here, line, problem):
    with (here / "rows.jsonl").open("a") as file:
        file.write(line)
    with pytest.raises(KilnlineError, match=rf"rows\.jsonl, line 61: .*{problem}"):
        stored(here)


@pytest.mark.parametrize("rows", [[], ROWS[:2] * 20])
def test_too_few_prompts_are_refused(here, rows):
    write_lines(here / "rows.jsonl", rows)
    with pytest.raises(KilnlineError, match="too few different prompts"):
        stored(here)


def test_equal_prompts_stay_on_one_side_whatever_the_order():
    def boxes(records, most=100):
        splits = split_rows([parse_row("", record, None) for record in records], most)
        return [sorted(row.text.split()[1] for row in rows) for rows in splits.values()]

    loud = [{"prompt": row["prompt"].upper() + "\n"} for row in ROWS]
    chats = [{"prompt": [message("user", row["prompt"])]} for row in ROWS]
    repeated = random.Random(0).sample(ROWS + loud + chats, 180)
    assert boxes(repeated) == [sorted(own * 3) for own in boxes(ROWS)]
    assert [len(own) for own in boxes(ROWS)] == [42, 6, 12]
    assert set(boxes(ROWS, most=7)[2]) < set(boxes(ROWS)[2])


def test_an_epoch_takes_each_training_row_once_and_no_other(here):
    splits = stored(here)
    objective = objective_of(PromptEnvironment(here), batch_size=21, samples=2)
    calls = sys.modules["rewards"].calls

    def asked_in(work):
        calls.clear()
        with torch.no_grad():
            work()
        return set(calls)

    first, second = (
        asked_in(lambda step=step: objective(objective.batch(step, range(21)))) for step in (0, 1)
    )
    assert first | second == {row.text for row in splits["train"]} and not first & second
    assert asked_in(objective.validate) == {row.text for row in splits["validation"][:2]}


def test_a_reward_that_raises_names_its_line_and_the_row(here):
    write_lines(here / "rows.jsonl", [*ROWS, {"prompt": "Why?", "solution": "So."}])
    with pytest.raises(KilnlineError) as raised:
        stored(here)
    for part in ("rewards.py, line 6", "KeyError", "rows.jsonl, line 61", "'solution'"):
        assert part in str(raised.value)


@pytest.mark.parametrize("value", [None, "1", [1.0], float("nan"), float("inf")])
def test_a_reward_that_is_no_number_is_refused(here, value):
    row = parse_row("rows.jsonl, line 4", {"prompt": "Why?", "value": value}, None)
    with pytest.raises(KilnlineError, match=r"rewards:given returned .*\n.*'So\.'.*line 4"):
        Reward("rewards:given")("So.", row)


@pytest.mark.parametrize("value", [True, 1, np.float32(1), np.True_, torch.tensor(1.0)])
def test_any_kind_of_number_is_a_reward(here, value):
    row = parse_row("", ROWS[0], None)._replace(fields={"value": value})
    assert Reward("rewards:given")("", row) == 1.0


def test_a_prompt_that_is_too_long_is_named_before_training(here):
    [*_, row] = stored(here)["held_out"]
    number = int(row.place.split()[-1])
    lengths = {row.prompt: 99}
    environment = PromptEnvironment(here)
    environment.require_room(ChatEncoder(audit_tokenizer()).prompts, 50)
    with pytest.raises(KilnlineError, match=f"line {number}: the prompt has 99 tokens"):
        environment.require_room(lambda batch: [range(lengths.get(one, 1)) for one in batch], 50)


def test_the_constants_have_the_answers_the_models_replies_and_a_list_of_all():
    rows = [parse_row("", row, None) for row in ROWS]
    constants = constant_replies(rows, [["It is red."], ["Hm."]])
    assert constants == ["", "It is red.", "Hm.", *COLOURS, "red green blue grey"]


def test_no_constant_earns_much_on_the_documented_task(here):
    source = files_in((ROOT / "docs/agent.md").read_text())["choices.py"]
    task = {"__name__": "__main__"}
    exec(source, task)
    rows = list(map(json.loads, (here / "choices.jsonl").read_text().splitlines()))
    words = " ".join(task["WORDS"].values()).split()
    # Only the order of the words that a reply names counts, so each kind's list is a best try.
    for reply in (*words, *task["WORDS"].values(), " ".join(words)):
        assert np.mean([task["reward"](reply, row) for row in rows]) < 0.2
    assert all(task["reward"](f"It is the {row['answer']}.", row) == 1 for row in rows)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ("agent.data.reward=null", "also needs agent.data.reward"),
        ("agent.data.reward=exact", "Set it to MODULE:NAME"),
        ("agent.data.reward=rewards:exakt", "has no exakt"),
        ("agent.source=builtin", "rewards of its own"),
        ("agent.source=http://127.0.0.1:1", "rewards of its own"),
        ("agent.source=absent.jsonl", "does not exist"),
        ("agent.data.prompt=Hello", "no use for it"),
    ],
)
def test_wrong_params_are_refused_before_any_work(project, change, problem):
    with pytest.raises(KilnlineError, match=problem):
        check_project(project.root, [change])


def test_a_chat_model_takes_the_presets_values_for_one():
    def train(*changes):
        params = load_params(ROOT, ["branches=[agent]", *changes])
        return params.branches["agent"].settings.train

    chat = "agent.model.chat_model=some/model"
    assert (train(chat).optimizer, train(chat).lr) == ("adamw", None)
    assert train().optimizer == "muon" and train().lr
    assert train(chat, "agent.train.lr=0.1").lr == 0.1


def test_the_rows_and_the_reward_are_fingerprinted(project):
    def fingerprints():
        branch = project.params().branches["agent"]
        return {stage: take_fingerprint(branch, stage) for stage in STAGES}

    def changed_by(name, line):
        before = fingerprints()
        project.append(name, line)
        return [stage for stage, now in fingerprints().items() if now != before[stage]]

    assert changed_by("rewards.py", "SCALE = 2") == ["ingest", "train", "evaluate"]
    assert changed_by("rows.jsonl", json.dumps(ROWS[0])) == ["ingest"]


def test_stored_rows_open():
    dataset = STORED.with_name("0.3") / "prompts"
    splits = [read_rows(dataset, split) for split in ROW_SPLITS]
    assert [len(rows) for rows in splits] == [4, 1, 1]
    assert {row.prompt.system for rows in splits for row in rows} == {None, "Be brief."}


@pytest.mark.slow
def test_a_policy_learns_each_rows_own_answer(here):
    rows = [
        {"prompt": f"{row['answer']} {at}", "answer": row["answer"]}
        for at, row in enumerate(ROWS * 5)
    ]
    write_lines(here / "rows.jsonl", rows)
    project = Project(here, *JOB, "agent.data.reward=rewards:exact")
    project.set("agent.train={steps: 40, batch_size: 8, max_action_tokens: 4, warm_steps: 40}")
    project.set("agent.train={entropy: 0, lr: 0.002}")
    project.run_here("agent")
    metrics = project.json("reports/agent/metrics.json")
    assert metrics["reward_low"] > metrics["before_reinforce"]["reward"]
    held_out = read_rows(here / "data/agent/dataset", "held_out")
    shares = [np.mean([row.fields["answer"] == one for row in held_out]) for one in COLOURS]
    assert metrics["best_constant"]["reward"] == pytest.approx(max(shares), abs=1e-6)
    assert metrics["reward_low"] > max(shares) and metrics["held_out_as_in_training"] == 0
    assert run_card(here / "data/agent/export").strip() == held_out[0].fields["answer"]
    assert "constant replies" in check_report(here / "reports/agent/index.html")


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_weights(project, monkeypatch, capsys):
    project.set("runtime.checkpoint_seconds=0")
    clean = project.copied_into(project.root.parent / f"{project.root.name}-clean")
    real_step = Learner.step

    def failing(learner, step):
        if step == 2:
            raise KilnlineError("stopped")
        return real_step(learner, step)

    with monkeypatch.context() as patch, pytest.raises(KilnlineError, match="stopped"):
        patch.setattr(Learner, "step", failing)
        project.run_here("agent")
    project.run_here("agent", *STAGES[3:])
    assert "resuming at step 2" in capsys.readouterr().err
    clean.repro("train@agent")
    assert content_hash(clean.root / "data/agent/model") == content_hash(
        project.root / "data/agent/model"
    )
    assert trained_with(project.root / "data/agent/model")["train"]["lr"] < 0.004
    verdict = read_evaluation(project.root / "data/agent/evaluation").verdict
    assert "were cut off" in verdict and "What chat was trained on is unknown" in verdict


@pytest.mark.slow
def test_a_sweep_ranks_rates_and_not_other_rewards(project):
    def ranks(name, grid):
        project.kilnline("sweep", grid, "--name", name)
        return (project.root / f".kilnline/sweeps/{name}/index.html").read_text()

    assert "a different reward function" not in ranks("rates", "agent.train.lr=0.001,0.01")
    rewards = "agent.data.reward=rewards:varied,rewards:exact"
    assert "a different reward function" in ranks("rewards", rewards)


@pytest.mark.slow
def test_a_chain_is_not_scored_on_prompts_that_its_text_model_was_tuned_on(here):
    chats = [
        {"messages": [message("user", row["prompt"]), message("assistant", row["answer"])]}
        for row in ROWS[:30]
    ]
    write_lines(here / "chats.jsonl", chats)
    text = (
        "text={source: chats.jsonl, model: {architecture: llama, hidden: 16, mlp: 32, heads: 2},"
        "tokenize: {block_size: 32}, train: {steps: 2}, evaluate: {samples: 0}}"
    )
    project = Project(here, *JOB, BRIEF, text, "branches=[text, agent]")
    project.set("agent.model.chat_model=text")
    project.kilnline("run")
    metrics = project.json("reports/agent/metrics.json")
    dropped = metrics["earlier_training"]["held_out_dropped"]
    assert dropped > 0 and metrics["rows"] == 12 - dropped


@pytest.mark.slow
def test_rows_come_from_a_hub(here):
    (here / "hub").mkdir()
    write_lines(here / "hub/train.jsonl", ROWS)
    project = Project(here, *JOB, f"agent.source=hf://{NAME}")
    with serve_dataset(here / "hub") as hub:
        project.run(sys.executable, "-m", "tasks", "agent", "ingest", env=hub.environment)
    assert COMMIT in project.json("data/agent/dataset/dataset.json")["description"]
    found = read_rows(here / "data/agent/dataset", "held_out")
    assert [row.fields for row in found] == [row.fields for row in stored(here)["held_out"]]
