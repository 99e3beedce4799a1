"""Scores as sentences, tables, charts and transcripts."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kilnline.branches.agent.audit.cases import DECISIONS, Action, Case
from kilnline.branches.agent.audit.outcomes import MEASURES, Estimate, Judge
from kilnline.branches.agent.audit.prompts import describe
from kilnline.branches.agent.data.store import Task
from kilnline.branches.agent.reporting import AFTER, BEFORE, reward_curves, shown_cases
from kilnline.core.locations import BUILTIN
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


Shift = tuple[Comparison, Comparison]  # plain and shifted


def metrics(scores: Scores, best: str, gap: Estimate | None, shift: Shift) -> dict[str, Any]:
    overall = scores[OVERALL]
    return {
        **_flat(overall[AFTER] | {"gap_closed": gap}),  # type: ignore[operator]
        "tiers": {tier: _flat(found[AFTER]) for tier, found in scores.items() if tier != OVERALL},
        "best_constant": {"reward": _reward(overall, best).value},
        **{
            key: _flat({**one.policy, "gap_closed": one.gap}) | {"cases": one.cases}
            for key, one in zip(("plain", "shifted"), shift, strict=True)
        },
        **{
            name.replace(",", "").replace(" ", "_").lower(): {
                measure: estimate.value for measure, estimate in found.items() if estimate
            }
            for name, found in overall.items()
            if name != AFTER
        },
    }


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


def verdict(overall: ByPolicy, best: str, gap: Estimate | None, shift: Shift, source: str) -> str:
    after, before, constant, ceiling = (
        _reward(overall, name) for name in (AFTER, BEFORE, best, ORACLE)
    )
    text = (
        f"Mean held-out reward went from {before.value:.3f} before REINFORCE to {after.value:.3f} "
        f"after (95% interval {after.low:.3f} to {after.high:.3f}). The best constant policy, "
        f"{best}, gets {constant.value:.3f} and the oracle {ceiling.value:.3f}"
    )
    if gap is None:
        text += ", which is no clear gap to close."
    elif gap.low <= 0:
        text += ", so the policy is not clearly better than a constant."
    else:
        text += (
            f", so the policy closes {gap.value:.0%} of the gap ({gap.low:.0%} to {gap.high:.0%})."
        )
    plain, shifted = (f"{one.policy['reward'].value:.3f} with {one.title}" for one in shift)
    text += f" It earns {plain}, and {shifted}."
    origin = (
        "are synthetic"
        if source == BUILTIN
        else "came from your environment, the shifted ones from the builtin one"
    )
    return f"{text} The cases {origin}, and this is no compliance advice."


def tables(
    scores: Scores,
    counts: Mapping[str, Mapping[str, int]],
    answers: Sequence[Action],
    taken: Sequence[Action | None],
    shift: Shift,
) -> list[Table]:
    columns = ["policy", "cases", *MEASURES.values()]
    brief: list[list[Cell]] = [
        [name, counts[OVERALL][name], *(one and round(one.value, 3) for one in found.values())]  # type: ignore[list-item]
        for name, found in scores[OVERALL].items()
    ]
    pairs = Counter(
        (answer.action_type, action.action_type if action else "invalid")
        for answer, action in zip(answers, taken, strict=True)
    )
    written = (*DECISIONS, "invalid")
    confusion: list[list[Cell]] = [
        [right, *(pairs[right, decision] for decision in written)] for right in DECISIONS
    ]
    return [
        Table("Held-out cases", columns, brief),
        Table("Decisions after REINFORCE", ["right decision", *written], confusion),
        Table(
            "Under shift, with 95% intervals",
            ["cases with", "cases", "mean reward", "accuracy", "best constant", "gap closed"],
            [
                [
                    title,
                    cases,
                    *map(
                        _with_interval,
                        (policy["reward"], policy["accuracy"], constant["reward"], gap),
                    ),
                ]
                for title, cases, policy, constant, gap in shift
            ],
        ),
        *(
            Table(
                f"{'All tiers' if tier == OVERALL else f'Tier {tier}'}, with 95% intervals",
                columns,
                [
                    [name, counts[tier][name], *map(_with_interval, found.values())]
                    for name, found in policies.items()
                ],
            )
            for tier, policies in scores.items()
        ),
    ]


def _with_interval(estimate: Estimate | None) -> Cell:
    return None if estimate is None else "{:.3f} ({:.3f} to {:.3f})".format(*estimate)


def charts(scores: Scores, model: Path, best: str) -> list[Chart]:
    by_tier = {
        name: [_reward(found, name).value for found in scores.values()]
        for name in (BEFORE, best, AFTER, ORACLE)
    }
    return [
        Chart("Held-out reward", "tier", "mean reward", list(scores), by_tier),
        *reward_curves(model, {one: _reward(scores[OVERALL], one).value for one in (best, ORACLE)}),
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
