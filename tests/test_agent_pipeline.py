import contextlib
import io
import json
import shutil
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from kilnline.branches.agent import training
from kilnline.branches.agent.audit.cases import parse_action
from kilnline.branches.agent.audit.environment import prompt_of
from kilnline.branches.agent.chat import ChatEncoder, load_chat_tokenizer, messages
from kilnline.branches.agent.data.store import read_cases
from kilnline.branches.agent.policy import Policy
from kilnline.branches.agent.reinforce import Reinforce
from kilnline.branches.agent.saved import load_policy
from kilnline.branches.agent.settings import ReinforceSettings
from kilnline.core.errors import KilnlineError
from kilnline.core.files import content_hash
from kilnline.lm.locate import find_model
from kilnline.lm.models import load_model
from kilnline.lm.pretrained import with_lora
from kilnline.scoring.evaluation import read_evaluation
from kilnline.tokens.packed import IGNORED, TokenFile
from tests.audit import audit_of, audit_server, audit_tokenizer, random_model, training_cases
from tests.audit_oracle import oracle
from tests.browser import check_report
from tests.downloads import CHAT_MODEL, downloads, skip_unless_served
from tests.project import STAGES, Project

pytestmark = pytest.mark.slow

QUIET = ("branches=[agent]", "runtime.progress=false", "runtime.device=cpu")
TINY = (
    *QUIET,
    "agent.data={held_out_cases: 12, warm_cases: 40}",
    "agent.model={hidden: 16, mlp: 32}",
    "agent.train={steps: 3, batch_size: 5, warm_steps: 3, validation_cases: 3}",
    "agent.evaluate={unconstrained_cases: 1}",
)


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("smoke"), *QUIET, "agent.export.formats=[gguf]")
    project.run_here("agent")
    return project


def run_card(export):
    """What the usage example in the model card prints."""
    code = (export / "README.md").read_text().split("```python\n")[1].split("```")[0]
    with contextlib.chdir(export), contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, {})
    return printed.getvalue()


def test_reinforce_beats_the_constants_and_the_warm_start_does_not(smoke):
    metrics = smoke.json("reports/agent/metrics.json")
    assert metrics["gap_closed_low"] > 0
    assert metrics["before_reinforce"]["reward"] <= metrics["best_constant"]["reward"]
    assert metrics["before_reinforce_unconstrained"]["valid_action_rate"] > 0.8
    assert metrics["after_reinforce_unconstrained"]["valid_action_rate"] > 0.8
    assert metrics["oracle"]["reward"] == 1
    assert list(metrics["tiers"]) == ["easy", "medium", "hard"]


def test_the_shifted_score_shows_that_the_fixed_level_needs_no_reading(smoke):
    metrics = smoke.json("reports/agent/metrics.json")
    assert metrics["plain"]["reward"] == metrics["reward"] > metrics["shifted"]["reward_high"]
    tables = read_evaluation(smoke.root / "data/agent/evaluation").tables
    assert {row[1] for row in tables[0].rows} == {150, 30}  # the unconstrained rows have fewer
    assert [row[:2] for row in tables[2].rows][1] == ["new names and thresholds", 150]


def test_the_varied_level_is_scored_on_held_out_names_and_trains_on_drills(tmp_path, capsys):
    project = Project(tmp_path, *TINY, "agent.data.level=varied", "agent.train.warm_drill_steps=5")
    project.run_here("agent", *STAGES[:5])
    metrics = project.json("reports/agent/metrics.json")
    assert metrics["shifted"]["reward"] == metrics["reward"] and metrics["oracle"]["reward"] == 1
    assert "warm start: step 8," in capsys.readouterr().err
    tokenizer = load_chat_tokenizer(tmp_path / "data/agent/tokenizer")
    for one in read_cases(tmp_path / "data/agent/dataset", "held_out")[0].observation[
        "transactions"
    ]:
        assert len(tokenizer.tokenize(f" {one['amount']:,} {one['counterparty']}")) == 4


def test_the_report_works_in_a_browser(smoke):
    assert "oracle" in check_report(smoke.root / "reports/agent/index.html")


def test_the_evaluation_adds_up(smoke):
    evaluation = read_evaluation(smoke.root / "data/agent/evaluation")
    metrics = smoke.json("reports/agent/metrics.json")
    assert np.mean([one.value for one in evaluation.items]) == pytest.approx(
        evaluation.headline.value, abs=1e-6
    )
    confusion = np.array([row[1:] for row in evaluation.tables[1].rows])
    assert confusion.sum() == len({one.id for one in evaluation.items}) == 150
    assert np.trace(confusion) / 150 == pytest.approx(metrics["accuracy"], abs=1e-6)
    assert "no compliance advice" in evaluation.verdict


def test_the_warm_start_holds_only_actions_and_no_answers(smoke):
    data = smoke.root / "data/agent"
    file, tokenizer = TokenFile(data / "tokens", "train"), load_chat_tokenizer(data / "tokenizer")
    cases = read_cases(data / "dataset", "train")[-file.rows :]
    is_right = []
    for case, labels in zip(cases, file.read(np.arange(file.rows))["labels"], strict=True):
        text = tokenizer.decode(labels[labels != IGNORED].tolist()).removesuffix("<eos>")
        is_right.append(parse_action(text, case.target_id).action_type == oracle(case).action_type)
    assert np.mean(is_right) == pytest.approx(1 / 3, abs=0.05)


def test_the_cards_example_prints_the_policys_own_action(smoke):
    data = smoke.root / "data/agent"
    case = read_cases(data / "dataset", "held_out")[0]
    policy = load_policy(data / "model")
    policy.constrained = False
    assert run_card(data / "export").strip() == policy.decide([prompt_of(case)])[0]
    assert parse_action(policy.decide([prompt_of(case)])[0], case.target_id)
    assert (data / "export/model-f16.gguf").is_file()


def test_a_damaged_store_is_named(smoke, tmp_path):
    dataset = shutil.copytree(smoke.root / "data/agent/dataset", tmp_path / "dataset")
    stored = dataset / "held_out.jsonl"
    stored.write_text("".join(stored.read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(KilnlineError, match=r"held_out\.jsonl is damaged"):
        read_cases(dataset, "held_out")


def test_training_through_the_server_gives_the_same_model_and_scores(tmp_path):
    local = Project(tmp_path / "local", *TINY)
    local.run_here("agent", *STAGES[:5])
    with audit_server() as url:
        remote = Project(tmp_path / "remote", *TINY, f"agent.source={url}")
        remote.run_here("agent", *STAGES[:5])
    for output in ("data/agent/model", "reports/agent/metrics.json"):
        assert content_hash(remote.root / output) == content_hash(local.root / output)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KilnlineError, match=url):
        patch.setattr("kilnline.core.retries.ATTEMPTS", 1)
        remote.run_here("agent", "train")
    assert content_hash(remote.root / "data/agent/model") == content_hash(
        local.root / "data/agent/model"
    )


def test_a_new_learning_rate_keeps_the_warm_start(tmp_path, capsys):
    project = Project(tmp_path, *TINY)
    project.run_here("agent", *STAGES[:4])
    project.set("agent.train.lr=0.001")
    capsys.readouterr()
    project.run_here("agent", "train")
    said = capsys.readouterr().err
    assert "warm start: resuming at step 3\n" in said and "REINFORCE: resuming" not in said


@pytest.mark.parametrize("lora_rank", [2, 0])
def test_a_chat_model_is_trained_with_questions_and_exported(tmp_path, monkeypatch, lora_rank):
    chat, export = tmp_path / "chat é", tmp_path / "data/agent/export"
    random_model("qwen3", head_dim=8).bfloat16().save_pretrained(chat)
    audit_tokenizer().save_pretrained(chat)
    (tmp_path / "q.jsonl").write_text(json.dumps({"question": "Why ``` so?", "answer": "So."}))
    project = Project(tmp_path, *TINY, "agent.data.questions=q.jsonl", "agent.train.kl=0.1")
    project.set(f"agent.model={{chat_model: {chat.name}, lora_rank: {lora_rank}}}")
    project.set("agent.train.activation_checkpointing=true")
    prompt, trained, train = torch.arange(3, 20)[None], [], training.train

    def train_and_probe(objective, *arguments):
        history = train(objective, *arguments)
        trained.append(objective.model.eval()(prompt).logits)
        return history

    monkeypatch.setattr(training, "train", train_and_probe)
    project.run_here("agent")
    torch.testing.assert_close(load_model(export)(prompt).logits, trained[0], atol=1e-4, rtol=0)
    before, after = (load_file(one / "model.safetensors") for one in (chat, export))
    changed = [name for name in after if not torch.equal(before[name].float(), after[name])]
    assert any("_proj" in name for name in changed)
    assert any("norm" in name for name in changed) != bool(lora_rank)
    if lora_rank:  # of the tables, only the row of the token that ends a turn is trained
        head = "lm_head.weight"
        rows = (before[head].float() != after[head]).any(1).nonzero()[:, 0]
        assert rows.tolist() == [audit_tokenizer().eos_token_id]
    assert not list(export.glob("adapter*"))
    assert "Background question: Why" in (tmp_path / "reports/agent/index.html").read_text()
    assert run_card(export).strip()


def test_lora_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(KilnlineError, match="pip install peft"):
        with_lora(None, 2, 0, "lora_rank")


@downloads
def test_smollm2_takes_a_step_through_its_own_template():
    skip_unless_served(CHAT_MODEL)
    folder, commit = find_model(CHAT_MODEL, "text", "chat_model")
    assert len(commit) == 40
    tokenizer, [case] = load_chat_tokenizer(folder), training_cases(1)
    encoder, asked = ChatEncoder(tokenizer), prompt_of(case)
    [prompt], [(head, tails)] = encoder.prompts([asked]), encoder.choices([asked])
    for action, tail in zip(case.legal_actions(), tails, strict=True):
        turns = [
            *messages(tokenizer, asked.system, asked.turns),
            {"role": "assistant", "content": action.text()},
        ]
        whole = tokenizer.apply_chat_template(turns)["input_ids"]
        assert whole[:-1] == [*prompt, *head, *tail]  # but for the line break after the turn
    model = load_model(folder).float()
    with_lora(model, 4, 0, "lora_rank")
    policy = Policy(model, encoder, constrained=True, max_action_tokens=64)
    # Enough samples that their rewards differ, or there would be no gradient.
    settings = ReinforceSettings(validation_cases=1, format_weight=0, samples=512)
    objective = Reinforce(policy, audit_of(), settings)
    loss = objective(objective.batch(0, range(1)))
    assert not loss.logged["tied_cases"]
    loss.penalty.backward()
    assert loss.logged["valid_actions"] == 1
    gradients = {name: one.grad for name, one in model.named_parameters() if one.grad is not None}
    assert all("lora_" in name for name in gradients)
    assert all(one.norm() > 0 for name, one in gradients.items() if "lora_B" in name)
    assert len(gradients) == 30 * 7 * 2
