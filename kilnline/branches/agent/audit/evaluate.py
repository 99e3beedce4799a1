"""The policy before and after REINFORCE on the held-out cases, beside the baselines."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from kilnline.branches.agent.audit import summary
from kilnline.branches.agent.audit.cases import Action, Case, parse_action
from kilnline.branches.agent.audit.environment import AuditEnvironment, prompt_of
from kilnline.branches.agent.audit.oracle import oracle
from kilnline.branches.agent.audit.outcomes import Estimate, Judge, estimates, gap_closed
from kilnline.branches.agent.audit.summary import ORACLE, OVERALL, UNCONSTRAINED, Comparison
from kilnline.branches.agent.data.settings import VARIED
from kilnline.branches.agent.data.store import Task
from kilnline.branches.agent.environment import HELD_OUT_SEEDS, VALIDATION_SEEDS
from kilnline.branches.agent.environments import open_environment
from kilnline.branches.agent.policy import Policy
from kilnline.branches.agent.reporting import AFTER, BEFORE, tie_warning
from kilnline.branches.agent.saved import load_policy, scoring_precision
from kilnline.branches.agent.settings import EvaluateSettings
from kilnline.branches.agent.unseen import Overlap
from kilnline.config.runtime import Runtime
from kilnline.core.locations import BUILTIN
from kilnline.engine.memory import in_batches
from kilnline.scoring.evaluation import Evaluation, Headline


class _Judged(NamedTuple):
    judge: Judge
    actions: list[Action | None]  # after REINFORCE
    outcomes: dict[str, np.ndarray]  # by policy
    best: str  # of the constant policies
    gap: Estimate | None

    def comparison(self, title: str) -> Comparison:
        found = {name: estimates(self.outcomes[name]) for name in (AFTER, self.best)}
        return Comparison(title, len(self.actions), found[AFTER], found[self.best], self.gap)


def evaluate_cases(
    environment: AuditEnvironment,
    task: Task,
    cases: list[Case],
    overlap: Overlap,
    model: Path,
    settings: EvaluateSettings,
    device: torch.device,
) -> tuple[Evaluation, dict[str, Any], list[Any], list[Any]]:
    """Also each case's observation and answer, for the user's own metrics."""

    def write(policy: Policy, some: Sequence[Case]) -> list[str]:
        prompts = [prompt_of(case, task.questions) for case in some]
        with scoring_precision(model, device):
            batches = in_batches(policy.decide, prompts, settings.batch_size)
            return [text for batch in batches for text in batch]

    # Held-out varied cases are shifted already. Their plain score is on training names and values.
    is_shifted = task.level == VARIED
    seeds = (VALIDATION_SEEDS[::-1] if is_shifted else HELD_OUT_SEEDS)[: len(cases)]
    written = {}
    for name in (AFTER, BEFORE):
        policy = load_policy(model, before=name == BEFORE).to(device)
        written[name] = write(policy, cases)
        if name == AFTER:
            with open_environment(Task(BUILTIN, level=VARIED), Runtime()) as varied:
                others = overlap.unseen(varied.cases(seeds))
                other = _judge(varied, others, {AFTER: write(policy, others)})
        # Constraints make every action valid, so the first cases are decoded without them too.
        if policy.constrained and settings.unconstrained_cases:
            policy.constrained = False
            written[name + UNCONSTRAINED] = write(policy, cases[: settings.unconstrained_cases])
    own = _judge(environment, cases, written)
    plain, shifted = (other, own) if is_shifted else (own, other)
    shift = (
        plain.comparison("names and thresholds as in training"),
        shifted.comparison("new names and thresholds"),
    )

    tiers = np.array([case.tier for case in cases])
    groups = {OVERALL: np.ones(len(cases), bool)}
    groups |= {str(tier): tiers == tier for tier in dict.fromkeys(tiers) if tier != OVERALL}
    parts = {
        group: {name: found[members[: len(found)]] for name, found in own.outcomes.items()}
        for group, members in groups.items()
    }
    scores = {
        group: {name: estimates(one) for name, one in parts[group].items()} for group in parts
    }
    counts = {group: {name: len(one) for name, one in parts[group].items()} for group in parts}
    rewards = {name: found[:, 0] for name, found in own.outcomes.items()}
    metrics = summary.metrics(scores, own.best, own.gap, shift)
    verdict = summary.verdict(scores[OVERALL], own.best, own.gap, shift, task.source)
    evaluation = Evaluation(
        headline=Headline("mean reward", metrics["reward"], lower_is_better=False),
        verdict=tie_warning(model) + verdict,
        tables=summary.tables(scores, counts, own.judge.answers, own.actions, shift),
        charts=summary.charts(scores, model, own.best),
        item_metric="reward",
        items=summary.items(cases, rewards[AFTER]),
        samples=summary.transcripts(own.judge, task, written, rewards, settings.transcripts),
    )
    return evaluation, metrics, [case.observation for case in cases], written[AFTER]


def _judge(
    environment: AuditEnvironment, cases: Sequence[Case], written: Mapping[str, Sequence[str]]
) -> _Judged:
    judge = Judge(environment, cases)
    actions = {
        name: [parse_action(text, case.target_id) for text, case in zip(texts, cases, strict=False)]
        for name, texts in written.items()
    }
    constants = {f"always {decision}": found for decision, found in judge.constants().items()}
    outcomes = {name: judge.outcomes(taken) for name, taken in actions.items()}
    outcomes |= {"random": judge.random_outcomes(), **constants}
    outcomes[ORACLE] = judge.outcomes([oracle(case) for case in cases])
    best = max(constants, key=lambda name: outcomes[name][:, 0].sum())
    gap = gap_closed(*(outcomes[name][:, 0] for name in (AFTER, best, ORACLE)))
    return _Judged(judge, actions[AFTER], outcomes, best, gap)
