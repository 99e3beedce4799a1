"""The scaling laws of a sweep that varies size and length, and what they advise."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kilnline.core.errors import KilnlineError
from kilnline.runs.results import Group, Result, varied_settings
from kilnline.scoring.evaluation import Cell, Table
from kilnline.scoring.scaling import Estimate, Law, Plan, Point, fit_law
from kilnline.scoring.tables import format_cell

_BUDGETS = (1, 4, 16)  # times the FLOPs of the costliest run
_FLOPS_A_WEIGHT_AND_TOKEN = 6.0  # two forwards and four backwards
_FAR = 4  # times beyond the runs, where advice gets a warning
_SCALE_KEY = re.compile(r"[^.]+\.(model\.(?!architecture$|init$).*|train\.(steps|tokens|epochs))")
_Values = tuple[tuple[str, str], ...]  # of some axes


@dataclass(frozen=True)
class Check:
    """A kept run beside the law's prediction for it."""

    run: str
    point: Point
    predicted: Estimate

    @property
    def error(self) -> float:
        return self.predicted.value / self.point.loss - 1


@dataclass(frozen=True)
class Scaling:
    branch: str
    family: dict[str, str]  # the values of the axes that are neither size nor length
    metric: str
    law: Law
    plans: list[Plan]
    checks: list[Check]
    guesses_flops: bool

    @property
    def label(self) -> str:
        return _label(self.branch, self.family)


def fit_scalings(
    groups: Sequence[Group], budgets: Sequence[float], checked: Sequence[Result]
) -> tuple[list[Scaling], list[str]]:
    """Fit a law for each family: the groups that differ only in their size and length.

    Also returns a note for each family that varies both and still has no law.
    """
    for budget in budgets:
        if not 1 <= budget < math.inf:
            raise KilnlineError(f"--budget: found {budget}. Give a count of FLOPs, such as 1e15.")
    scalings = []
    notes = []
    for family, members in _families(groups).items():
        sizes = {group.mean("weights") for group in members}
        lengths = {group.mean("tokens") for group in members}
        if len(sizes) < 2 or len(lengths) < 2:
            continue
        try:
            scalings.append(_fit_family(dict(family), members, budgets, checked))
        except KilnlineError as error:
            notes.append(f"{_label(members[0].branch, dict(family))}: {error}")
    return scalings, notes


def _fit_family(
    family: dict[str, str],
    members: Sequence[Group],
    budgets: Sequence[float],
    checked: Sequence[Result],
) -> Scaling:
    first = members[0].scored[0]
    # Release 0.1 recorded no FLOPs, and one law must count them in one way.
    guesses_flops = any(run.flops is None for group in members for run in group.scored)
    points = [_point(group, guesses_flops) for group in members]
    if len({group.held_out for group in members if group.held_out}) > 1:
        raise KilnlineError(
            "A scaling law needs runs that were scored on the same held-out data in the same way, "
            "and these were not."
        )
    if not first.lower_is_better or min(point.loss for point in points) <= 0:
        raise KilnlineError(f"A scaling law needs a loss, which {first.metric} is not.")
    law = fit_law(points)

    if not budgets:
        costliest = max(point.flops for point in points)
        budgets = [times * costliest for times in _BUDGETS]
    plans = [law.plan(budget) for budget in budgets] if law.has_best_size else []
    checks = []
    for result in checked:
        if _is_scored_alike(result, first) and result.weights:
            point = _point(Group(result.run, result.branch, {}, [result]), guesses_flops)
            checks.append(Check(result.run, point, law.predict(point.weights, point.tokens)))
    return Scaling(first.branch, family, str(first.metric), law, plans, checks, guesses_flops)


def _is_scored_alike(run: Result, swept: Result) -> bool:
    """Whether a run's score compares with that of one of the sweep's runs.

    Earlier releases did not store which data a sweep was scored on, and then any data will do.
    """
    has_score = run.value is not None and (run.branch, run.metric) == (swept.branch, swept.metric)
    return has_score and swept.held_out in (None, run.held_out)


def _families(groups: Sequence[Group]) -> dict[_Values, list[Group]]:
    """Sort the groups by their values on the axes that change neither size nor length."""
    scored = [group for group in groups if group.scored and group.mean("weights")]
    if not scored:
        return {}
    keys = {key for own in varied_settings(scored) for key in own if _SCALE_KEY.fullmatch(key)}
    scale_axes = {
        axis
        for axis in scored[0].values
        if any(f"{key}.".startswith(f"{axis}.") for key in keys) and _changes_scale(scored, axis)
    }
    return _by_other_axes(scored, scale_axes)


def _changes_scale(groups: Sequence[Group], axis: str) -> bool:
    """Whether the weights or tokens vary along an axis. A model's dropout changes neither."""
    return any(
        len({(group.mean("weights"), group.mean("tokens")) for group in along}) > 1
        for along in _by_other_axes(groups, {axis}).values()
    )


def _by_other_axes(groups: Sequence[Group], axes: set[str]) -> dict[_Values, list[Group]]:
    found: dict[_Values, list[Group]] = {}
    for group in groups:
        others = tuple((axis, text) for axis, text in group.values.items() if axis not in axes)
        found.setdefault(others, []).append(group)
    return found


def _point(group: Group, guesses_flops: bool) -> Point:
    weights = group.mean("weights")
    tokens = group.mean("tokens")
    flops = group.mean("flops")
    if guesses_flops or flops is None:
        flops = _FLOPS_A_WEIGHT_AND_TOKEN * weights * tokens
    return Point(weights, tokens, flops, group.mean("value"))


def _label(branch: str, family: dict[str, str]) -> str:
    return " ".join([branch, *(f"{key}={text}" for key, text in family.items())])


def law_notes(scaling: Scaling) -> list[str]:
    """State the law as a formula, and then the reasons to doubt its advice."""
    law = scaling.law
    e, a, b, alpha, beta = (f"{constant.value:.4g}" for constant in law.constants.values())
    notes = [
        f"{scaling.label}: {scaling.metric} = {e} + {a} / weights^{alpha} + {b} / tokens^{beta}. "
        f"The {len(law.points)} rows scatter about this law by {law.scatter:.1%}. Its intervals "
        "cover that scatter, but not a change of trend beyond the runs."
    ]
    sizes = [point.weights for point in law.points]
    longest = max(point.tokens for point in law.points)
    advised_sizes = [plan.weights.value for plan in scaling.plans]
    if not law.has_best_size:
        notes.append("It names no best size: more weights or more tokens did not help these runs.")
    elif any(not min(sizes) / _FAR <= size <= _FAR * max(sizes) for size in advised_sizes):
        notes.append("A best size lies far outside those tried. Try sizes nearer to it first.")
    if any(plan.tokens.value > _FAR * longest for plan in scaling.plans):
        notes.append("Some budgets mean runs far longer than those tried, where it is least sure.")
    if scaling.guesses_flops:
        notes.append("Not every run recorded its FLOPs, so they count as 6 x weights x tokens.")
    return notes


def advice_tables(scaling: Scaling) -> list[Table]:
    plans: list[list[Cell]] = [
        [plan.flops, _counted(plan.weights), _counted(plan.tokens), _with_interval(plan.loss)]
        for plan in scaling.plans
    ]
    checks: list[list[Cell]] = []
    for check in scaling.checks:
        weights, tokens, flops, loss = check.point
        predicted = _with_interval(check.predicted)
        checks.append([check.run, weights, tokens, flops, predicted, loss, f"{check.error:+.2%}"])
    tables = [
        Table(
            f"{scaling.label}: the best size for a budget, with 95% intervals",
            ["FLOPs", "weights", "tokens", scaling.metric],
            plans,
        ),
        Table(
            f"{scaling.label}: {scaling.metric} by the law, and as measured",
            ["run", "weights", "tokens", "FLOPs", "predicted", "measured", "error"],
            checks,
        ),
    ]
    return [table for table in tables if table.rows]


def constants_table(scaling: Scaling) -> Table:
    rows: list[list[Cell]] = [[name, *value] for name, value in scaling.law.constants.items()]
    return Table("The law's constants, with 95% intervals", ["", "value", "low", "high"], rows)


def as_data(scaling: Scaling) -> dict[str, Any]:
    """Return the law as `--json` prints it."""
    budgets = [
        {
            "flops": plan.flops,
            "weights": plan.weights._asdict(),
            "tokens": plan.tokens._asdict(),
            "loss": plan.loss._asdict(),
        }
        for plan in scaling.plans
    ]
    checks = [
        {
            "run": check.run,
            **check.point._asdict(),
            "predicted": check.predicted._asdict(),
            "error": check.error,
        }
        for check in scaling.checks
    ]
    return {
        "branch": scaling.branch,
        "values": scaling.family,
        "metric": scaling.metric,
        "constants": {name: value._asdict() for name, value in scaling.law.constants.items()},
        "scatter": scaling.law.scatter,
        "budgets": budgets,
        "checks": checks,
    }


def _with_interval(estimate: Estimate) -> str:
    value, low, high = map(format_cell, estimate)
    return f"{value} ({low} to {high})"


def _counted(estimate: Estimate) -> str:
    """Format a count to three digits, which is more than a law knows."""
    return _with_interval(Estimate(*(float(f"{value:.3g}") for value in estimate)))
