"""The policy before and after REINFORCE on the held-out cases, beside the baselines."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from kilnline.branches.agent.audit import summary
from kilnline.branches.agent.audit.cases import Action, Case, parse_action
from kilnline.branches.agent.audit.environment import AuditEnvironment, prompt_of
from kilnline.branches.agent.audit.outcomes import Estimate, Judge, estimates, gap_closed
from kilnline.branches.agent.audit.summary import ORACLE, OVERALL, UNCONSTRAINED, Comparison, Shift
from kilnline.branches.agent.data.settings import VARIED
from kilnline.branches.agent.data.store import Task
from kilnline.branches.agent.environment import HELD_OUT_SEEDS, VALIDATION_SEEDS
from kilnline.branches.agent.environments import open_environment
from kilnline.branches.agent.policy import Policy
from kilnline.branches.agent.reporting import AFTER, BEFORE, reward_change, reward_headline
from kilnline.branches.agent.saved import load_policy, scoring_precision
from kilnline.branches.agent.settings import EvaluateSettings
from kilnline.branches.agent.unseen import Overlap
from kilnline.config.runtime import Runtime
from kilnline.core.locations import BUILTIN
from kilnline.engine.memory import in_batches
from kilnline.scoring.evaluation import Evaluation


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
    """Return the evaluation, its metrics, and the observations and answers for users' metrics."""

    def write(policy: Policy, chosen: Sequence[Case]) -> list[str]:
        prompts = [prompt_of(case, task.questions) for case in chosen]
        with scoring_precision(model, device):
            batches = in_batches(policy.decide, prompts, settings.batch_size)
            return [text for batch in batches for text in batch]

    judge = Judge(environment, cases)
    has_shift = _is_builtin(task, judge)
    other_level = None
    written = {}
    for name in (AFTER, BEFORE):
        policy = load_policy(model, before=name == BEFORE).to(device)
        written[name] = write(policy, cases)
        if name == AFTER and has_shift:
            other_level = _judge_other_level(task, len(cases), overlap, partial(write, policy))
        # Constraints make every action valid, so the first cases are decoded without them too.
        if policy.constrained and settings.unconstrained_cases:
            policy.constrained = False
            written[name + UNCONSTRAINED] = write(policy, cases[: settings.unconstrained_cases])
    held_out = _judge(judge, written)
    shift = _shift(task, held_out, other_level) if other_level else None

    scores = {}
    counts = {}
    for tier, by_policy in _by_tier(cases, held_out.outcomes).items():
        scores[tier] = {name: estimates(outcomes) for name, outcomes in by_policy.items()}
        counts[tier] = {name: len(outcomes) for name, outcomes in by_policy.items()}
    rewards = {name: found[:, 0] for name, found in held_out.outcomes.items()}
    metrics = summary.metrics(scores, held_out.best, held_out.gap, shift)
    change = reward_change(rewards[BEFORE], rewards[AFTER])
    headline = reward_headline(rewards[AFTER])
    verdict = summary.verdict(
        scores[OVERALL], held_out.best, held_out.gap, shift, headline.decimals
    )
    evaluation = Evaluation(
        headline=headline,
        verdict=f"{change} {verdict}",
        tables=summary.tables(scores, counts, held_out.judge.answers, held_out.actions, shift),
        charts=summary.charts(scores, model, held_out.best),
        item_metric="reward",
        items=summary.items(cases, rewards[AFTER]),
        samples=summary.transcripts(held_out.judge, task, written, rewards, settings.transcripts),
    )
    return evaluation, metrics, [case.observation for case in cases], written[AFTER]


def _is_builtin(task: Task, judge: Judge) -> bool:
    """Whether this is the builtin audit, in this process or behind a server.

    Only then do the builtin shifted cases say anything about the policy.
    """
    if task.source == BUILTIN:
        return True
    with open_environment(Task(BUILTIN, level=task.level), Runtime()) as builtin:
        return judge.agrees_with(builtin)


def _judge_other_level(
    task: Task, count: int, overlap: Overlap, write: Callable[[Sequence[Case]], list[str]]
) -> _Judged:
    """Judge the policy on shifted cases, or on plain ones if its held-out cases are shifted."""
    seeds = VALIDATION_SEEDS[::-1] if task.level == VARIED else HELD_OUT_SEEDS
    with open_environment(Task(BUILTIN, level=VARIED), Runtime()) as varied:
        cases = overlap.unseen(varied.cases(seeds[:count]))
        return _judge(Judge(varied, cases), {AFTER: write(cases)})


def _shift(task: Task, held_out: _Judged, other_level: _Judged) -> Shift:
    plain = other_level if task.level == VARIED else held_out
    shifted = held_out if task.level == VARIED else other_level
    return (
        plain.comparison("names and thresholds as in training"),
        shifted.comparison("new names and thresholds"),
    )


def _by_tier(
    cases: Sequence[Case], outcomes: dict[str, np.ndarray]
) -> dict[str, dict[str, np.ndarray]]:
    """Split each policy's outcomes by tier. A policy may have played only the first cases."""
    tiers = np.array([case.tier for case in cases])
    by_tier = {OVERALL: outcomes}
    for tier in dict.fromkeys(case.tier for case in cases):
        if tier != OVERALL:
            by_tier[tier] = {
                name: rows[tiers[: len(rows)] == tier] for name, rows in outcomes.items()
            }
    return by_tier


def _judge(judge: Judge, written: Mapping[str, Sequence[str]]) -> _Judged:
    """Play what each policy wrote, and the baselines, on the judge's cases."""
    cases = judge.cases
    actions = {
        name: [parse_action(text, case.target_id) for text, case in zip(texts, cases, strict=False)]
        for name, texts in written.items()
    }
    constants = {f"always {decision}": found for decision, found in judge.constants().items()}
    outcomes = {name: judge.outcomes(taken) for name, taken in actions.items()}
    outcomes |= {"random": judge.random_outcomes(), **constants}
    outcomes[ORACLE] = judge.outcomes(judge.answers)
    best = max(constants, key=lambda name: outcomes[name][:, 0].sum())
    gap = gap_closed(*(outcomes[name][:, 0] for name in (AFTER, best, ORACLE)))
    return _Judged(judge, actions[AFTER], outcomes, best, gap)
