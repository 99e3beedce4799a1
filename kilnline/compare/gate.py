"""Decides from a diff whether b may pass, for `--fail-if-worse` and for scheduled runs."""

from dataclasses import dataclass
from typing import Literal

from kilnline.compare.diff import BranchDiff, Diff, shared_branches
from kilnline.compare.scores import Scores
from kilnline.compare.version import Version
from kilnline.scoring.tables import format_cell

Outcome = Literal["worse", "cannot compare", "not worse"]
_GRAVEST_FIRST: tuple[Outcome, ...] = ("worse", "cannot compare", "not worse")


@dataclass(frozen=True)
class Ruling:
    outcome: Outcome
    reason: str  # whole sentences


def judge(diff: Diff, a: Version, b: Version) -> Ruling:
    """Rule on each branch that both sides have, and return the gravest of those rulings."""
    branches = shared_branches(a, b)
    if not branches:
        return Ruling("cannot compare", f"{a.label} and {b.label} have no branch in common.")
    rulings = {branch: _judge_branch(diff, a, b, branch) for branch in branches}
    outcome = min((ruling.outcome for ruling in rulings.values()), key=_GRAVEST_FIRST.index)
    reasons = [
        f"In {branch}, {ruling.reason}"
        for branch, ruling in rulings.items()
        if outcome == "not worse" or ruling.outcome != "not worse"
    ]
    for side in (a, b):
        for branch in side.branches:
            if branch not in branches:
                reasons.append(f"Only {side.label} has {branch}, which was not judged.")
    return Ruling(outcome, format_cell(" ".join(reasons)))


def _judge_branch(diff: Diff, a: Version, b: Version, branch: str) -> Ruling:
    inside = diff.branches.get(branch, BranchDiff())
    for side in (a, b):
        obstacle = _obstacle(diff, side, branch)
        if obstacle:
            return Ruling("cannot compare", obstacle)
    if inside.scores is None:
        return Ruling("not worse", f"{a.label} and {b.label} have the same scores.")
    return _judge_scores(inside.scores, a.label, b.label)


def _obstacle(diff: Diff, side: Version, branch: str) -> str | None:
    """Say why a side has no scores that stand for its params, code and data, if that is so."""
    path = f"data/{branch}/evaluation"
    runs = side.by_seed(branch).values()
    is_export = bool(side.data_hashes)
    if not is_export and not all(run.output_hash(path) for run in runs):
        return f"{side.label} has no scores. Run it as far as evaluate@{branch}."
    if side.is_out_of_date or f"evaluate@{branch}" in diff.out_of_date.get(side.label, []):
        return (
            f"the scores of {side.label} are older than its params, code or data. Bring it up to "
            "date with `dvc repro`."
        )
    for missing in diff.missing:
        if missing.path == path:
            return f"the scores of {missing.version} are missing. Get them with: {missing.command}"
    return None


def _judge_scores(scores: Scores, a: str, b: str) -> Ruling:
    """Rule by the widest interval that the runs allow.

    With one seed on a side it covers only the choice of examples. A diff calls such a difference
    unproven, but a gate that waited for proof could never stop a single run.
    """
    if scores.conflict:
        return Ruling(
            "cannot compare", f"{a} and {b} were scored with a different {scores.conflict}."
        )
    too_few = Ruling(
        "cannot compare",
        f"{a} and {b} share too few held-out examples. Score both on the same held-out data.",
    )
    if not scores.deltas or scores.deltas[0].verdict == "too few pairs":
        return too_few
    overall = scores.deltas[0]
    change = (
        f"{scores.metric} went from {format_cell(overall.a)} for {a} to {format_cell(overall.b)} "
        f"for {b} (95% interval of the change: {overall.low:+.3g} to {overall.high:+.3g})."
    )
    if scores.looks == "worse" and overall.verdict in ("worse", "unproven"):
        if overall.verdict == "unproven":
            change += " A side has one seed, so that interval leaves out seed variance."
        return Ruling("worse", change)
    if not (scores.same_held_out or scores.shares_enough):
        return too_few
    if overall.verdict == "luck of the seed":
        change += " They differ only in their seeds."
    return Ruling("not worse", change)
