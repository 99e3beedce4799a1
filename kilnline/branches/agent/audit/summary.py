"""Scores as sentences, tables, charts and transcripts."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kilnline.branches.agent.audit.cases import DECISIONS, Action, Case
from kilnline.branches.agent.audit.outcomes import MEASURES, Estimate, Judge
from kilnline.branches.agent.audit.prompts import describe
from kilnline.branches.agent.data.store import Task
from kilnline.branches.agent.reporting import AFTER, BEFORE, reward_curves, shown_cases
from kilnline.scoring.evaluation import Cell, Chart, Item, Sample, Table

ORACLE = "oracle"
UNCONSTRAINED = ", unconstrained"
OVERALL = "all"
ByPolicy = Mapping[str, Mapping[str, Estimate | None]]  # then by measure
Scores = Mapping[str, ByPolicy]  # by tier


class Comparison(NamedTuple):
    """The policy after REINFORCE and the best constant one, on one set of cases."""

    title: str
    cases: int
    policy: Mapping[str, Any]
    constant: Mapping[str, Any]
    gap: Estimate | None


Shift = tuple[Comparison, Comparison]  # plain and shifted, which only the builtin audit has


def metrics(scores: Scores, best: str, gap: Estimate | None, shift: Shift | None) -> dict[str, Any]:
    """Lay out metrics.json: the trained policy at the top, and a section for each other one."""
    overall = scores[OVERALL]
    sections: dict[str, Any] = _flat({**overall[AFTER], "gap_closed": gap})
    tiers = [tier for tier in scores if tier != OVERALL]
    sections["tiers"] = {tier: _flat(scores[tier][AFTER]) for tier in tiers}
    sections["best_constant"] = {"reward": _reward(overall, best).value}
    if shift:
        for key, comparison in zip(("plain", "shifted"), shift, strict=True):
            sections[key] = _flat({**comparison.policy, "gap_closed": comparison.gap})
            sections[key]["cases"] = comparison.cases
    for name, measures in overall.items():
        if name != AFTER:
            key = name.replace(",", "").replace(" ", "_").lower()
            sections[key] = {measure: found.value for measure, found in measures.items() if found}
    return sections


def _flat(found: Mapping[str, Estimate | None]) -> dict[str, float]:
    return {
        f"{measure}{ending}": number
        for measure, estimate in found.items()
        if estimate
        for ending, number in zip(("", "_low", "_high"), estimate, strict=True)
    }


def _reward(found: ByPolicy, name: str) -> Estimate:
    reward = found[name]["reward"]
    assert reward is not None
    return reward


def verdict(
    overall: ByPolicy, best: str, gap: Estimate | None, shift: Shift | None, decimals: int | None
) -> str:
    """Set the policy beside the best constant and the oracle, and say whose the cases are."""
    constant = _reward(overall, best).value
    ceiling = _reward(overall, ORACLE).value
    form = f".{decimals}f"
    text = (
        f"The best constant policy, {best}, gets {constant:{form}} and the oracle {ceiling:{form}}"
    )
    if gap is None:
        text += ", which is no clear gap to close."
    elif gap.low <= 0:
        text += ", so the policy is not clearly better than a constant."
    else:
        text += (
            f", so the policy closes {gap.value:.0%} of the gap ({gap.low:.0%} to {gap.high:.0%})."
        )
    if shift is None:
        return f"{text} The cases came from your environment, and this is no compliance advice."
    plain, shifted = (f"{side.policy['reward'].value:{form}} with {side.title}" for side in shift)
    text += f" It earns {plain}, and {shifted}."
    return f"{text} The cases are synthetic, and this is no compliance advice."


def tables(
    scores: Scores,
    counts: Mapping[str, Mapping[str, int]],
    answers: Sequence[Action],
    taken: Sequence[Action | None],
    shift: Shift | None,
) -> list[Table]:
    brief = _policy_table("Held-out cases", scores[OVERALL], counts[OVERALL], _value)
    found = [brief, _confusion_table(answers, taken)]
    if shift:
        found.append(_shift_table(shift))
    for tier, policies in scores.items():
        name = "All tiers" if tier == OVERALL else f"Tier {tier}"
        title = f"{name}, with 95% intervals"
        found.append(_policy_table(title, policies, counts[tier], _with_interval))
    return found


def _policy_table(
    title: str,
    policies: ByPolicy,
    counts: Mapping[str, int],
    cell: Callable[[Estimate | None], Cell],
) -> Table:
    rows: list[list[Cell]] = []
    for name, measures in policies.items():
        rows.append([name, counts[name], *map(cell, measures.values())])
    return Table(title, ["policy", "cases", *MEASURES.values()], rows)


def _confusion_table(answers: Sequence[Action], taken: Sequence[Action | None]) -> Table:
    pairs = Counter(
        (answer.action_type, action.action_type if action else "invalid")
        for answer, action in zip(answers, taken, strict=True)
    )
    written = (*DECISIONS, "invalid")
    rows: list[list[Cell]] = []
    for right in DECISIONS:
        rows.append([right, *(pairs[right, decision] for decision in written)])
    return Table("Decisions after REINFORCE", ["right decision", *written], rows)


def _shift_table(shift: Shift) -> Table:
    rows: list[list[Cell]] = []
    for title, cases, policy, constant, gap in shift:
        shown = (policy["reward"], policy["accuracy"], constant["reward"], gap)
        rows.append([title, cases, *map(_with_interval, shown)])
    columns = ["cases with", "cases", "mean reward", "accuracy", "best constant", "gap closed"]
    return Table("Under shift, with 95% intervals", columns, rows)


def _value(estimate: Estimate | None) -> Cell:
    return None if estimate is None else round(estimate.value, 3)


def _with_interval(estimate: Estimate | None) -> Cell:
    return None if estimate is None else "{:.3f} ({:.3f} to {:.3f})".format(*estimate)


def charts(scores: Scores, model: Path, best: str) -> list[Chart]:
    by_tier = {
        name: [_reward(found, name).value for found in scores.values()]
        for name in (BEFORE, best, AFTER, ORACLE)
    }
    levels = {name: _reward(scores[OVERALL], name).value for name in (best, ORACLE)}
    return [
        Chart("Held-out reward", "tier", "mean reward", list(scores), by_tier),
        *reward_curves(model, levels),
    ]


def items(cases: Sequence[Case], rewards: np.ndarray) -> list[Item]:
    return [
        Item(hashlib.sha256(json.dumps(case).encode()).hexdigest()[:16], case.tier, float(reward))
        for case, reward in zip(cases, rewards, strict=True)
    ]


def transcripts(
    judge: Judge,
    task: Task,
    written: Mapping[str, Sequence[str]],
    rewards: Mapping[str, np.ndarray],
    count: int,
) -> list[Sample]:
    samples = []
    for at, note in shown_cases(rewards[AFTER], count):
        case = judge.cases[at]
        lines = [describe(case, task.questions), "", f"right: {judge.answers[at].text()}"]
        for name in (BEFORE, AFTER):
            lines.append(f"{name}: {written[name][at]} (reward {rewards[name][at]:g})")
        samples.append(Sample(f"Seed {case.seed}, {case.tier}{note}", "\n".join(lines)))
    return samples
