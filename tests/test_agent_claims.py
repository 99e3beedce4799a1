"""What the agent's report and card say of a policy must be true of it."""

import sys

import numpy as np
import pytest

from kilnline.branches.agent.aids import Aids, aids_of
from kilnline.branches.agent.audit.environment import AuditGame
from kilnline.branches.agent.audit.outcomes import Judge
from kilnline.branches.agent.audit.varied import whole_tokens
from kilnline.branches.agent.chat import load_chat_tokenizer
from kilnline.branches.agent.data.store import Task, read_task
from kilnline.branches.agent.reporting import reward_change
from kilnline.engine.history import TRAINING, TRAINING_FILE
from kilnline.lm.models import save_model
from kilnline.scoring.evaluation import read_evaluation
from tests.audit import audit_of, random_model
from tests.project import Project

TINY = (
    *("branches=[agent]", "runtime.progress=false", "runtime.device=cpu"),
    "agent.data={held_out_cases: 6, warm_cases: 20}",
    "agent.train={steps: 1, batch_size: 2, warm_steps: 2, validation_cases: 1}",
    "agent.evaluate={unconstrained_cases: 0}",
)
CONTRARY = """
from kilnline.branches.agent.audit.environment import AuditGame

class Contrary(AuditGame):
    def __init__(self):
        super().__init__("fixed")

    def step(self, action):
        return super().step(action) | {"reward": 3.0 * (action["action_type"] == "REQUEST_INFO")}
"""


def pages(project):
    """The verdict, the card's first paragraph and the report."""
    verdict = read_evaluation(project.root / "data/agent/evaluation").verdict
    card = (project.root / "data/agent/export/README.md").read_text()
    about = card.partition("# kilnline agent model\n\n")[2].partition("\n")[0]
    return verdict, about, (project.root / "reports/agent/index.html").read_text()


def test_the_report_and_the_card_name_the_aids_first(tmp_path):
    project = Project(tmp_path, *TINY, "agent.data.level=varied", "agent.train.warm_drill_steps=3")
    project.set("agent.model={layers: 3, options: {head_dim: 24, rope_theta: 1000000.0}}")
    project.run_here("agent")
    verdict, about, report = pages(project)
    aids = verdict.partition(" Mean held-out reward")[0]
    for aid in ("set by hand", "3 steps of supervised drills", "frozen", "warm start of 2 steps"):
        assert aid in aids
    assert about.startswith(f"A small language model. {aids}") and "random weights" not in about
    assert "Besides reward, this policy had help" in report


@pytest.mark.parametrize(
    ("level", "chat_model", "warm_steps", "expected"),
    [
        ("varied", None, 5, Aids(5, 7, has_set_heads=False, has_fitted_tokens=True)),  # too small
        ("fixed", None, 5, Aids(5)),
        ("fixed", None, 0, Aids()),
        ("varied", "some/model", 5, Aids()),
    ],
)
def test_an_aid_that_was_asked_for_and_not_used_is_not_named(
    tmp_path, level, chat_model, warm_steps, expected
):
    save_model(random_model(), tmp_path / "before")
    params = {
        "model": {"chat_model": chat_model, "layers": 2},
        "train": {"warm_steps": warm_steps, "warm_drill_steps": 7},
    }
    TRAINING.write(tmp_path / TRAINING_FILE, {"params": params})
    assert aids_of(tmp_path, Task("builtin", level=level)) == expected
    assert bool(expected.sentence()) == any(expected)


def test_a_new_project_has_no_aid_and_shows_the_score_under_shift(tmp_path):
    brief = "agent.train={steps: 1, batch_size: 2, validation_cases: 1}"
    project = Project(tmp_path, *TINY[:4], TINY[-1], brief, "preset=laptop")
    project.run_here("agent")
    assert (
        aids_of(tmp_path / "data/agent/model", read_task(tmp_path / "data/agent/tokens")) == Aids()
    )
    verdict, about, report = pages(project)
    metrics = project.json("reports/agent/metrics.json")
    assert metrics["plain"]["reward"] == metrics["reward"] and metrics["shifted"]["cases"] == 6
    assert "with new names and thresholds" in verdict and "Under shift" in report
    assert "had help" not in report and "It began with random weights." in about


def test_only_drills_bring_the_fitted_tokenizer(tmp_path):
    def added_tokens(drill_steps):
        project.set(f"agent.train.warm_drill_steps={drill_steps}")
        project.run_here("agent", "ingest", "tokenizer")
        return set(load_chat_tokenizer(tmp_path / "data/agent/tokenizer").get_added_vocab())

    project = Project(tmp_path, *TINY, "agent.data.level=varied")
    assert added_tokens(3) >= set(whole_tokens())
    assert not added_tokens(0) & {" Nar", " 10"}  # a syllable and an amount


def test_an_audit_of_ones_own_is_scored_by_its_own_rewards_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    project = Project(tmp_path, *TINY, "agent.source=contrary:Contrary")
    (tmp_path / "contrary.py").write_text(CONTRARY)
    project.run_here("agent")
    del sys.modules["contrary"]
    metrics = project.json("reports/agent/metrics.json")
    assert metrics["oracle"]["reward"] == 3 and "shifted" not in metrics
    _, about, report = pages(project)
    assert "came from your environment" in report
    assert "new names and thresholds" not in report and "never trained on" not in report
    assert "warm start of 2 steps" in about and "It began with random weights." in about


def test_only_the_same_cases_and_rewards_count_as_the_builtin_audit():
    judge = Judge(audit_of(), audit_of().cases(range(6)))
    assert judge.agrees_with(audit_of())
    assert not judge.agrees_with(audit_of(lambda: AuditGame("varied")))


@pytest.mark.parametrize(
    ("after", "verb", "is_clear"),
    [
        ([0, 0] * 10, "fell", True),
        ([0, 1] * 9 + [0, 0], "fell", False),
        ([1, 1] * 10, "went", False),
    ],
)
def test_the_verdict_says_when_reward_fell(after, verb, is_clear):
    text = reward_change(np.array([1.0, 0.0] * 10), np.array(after, float))
    assert f"reward {verb} from 0.5" in text and ("clearly worse" in text) == is_clear
