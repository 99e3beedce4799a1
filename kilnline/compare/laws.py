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
_SCALE_KEY = re.compile(r"\w+\.(model\.(?!architecture$|init$).*|train\.(steps|tokens|epochs))")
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
    """A law for each combination of the other axes, and why any such combination has none."""
    for budget in budgets:
        if not 1 <= budget < math.inf:
            raise KilnlineError(f"--budget: found {budget}. Give a count of FLOPs, such as 1e15.")
    scalings, notes = [], []
    for family, members in _families(groups).items():
        first = members[0].scored[0]
        # Release 0.1 recorded no FLOPs, and one law must count them in one way.
        guesses = any(one.flops is None for group in members for one in group.scored)
        points = [_point(group, guesses) for group in members]
        if len({one.weights for one in points}) < 2 or len({one.tokens for one in points}) < 2:
            continue
        try:
            if len({group.held_out for group in members if group.held_out}) > 1:
                raise KilnlineError(
                    "A scaling law needs runs that were scored on the same held-out data in the "
                    "same way, and these were not."
                )
            if not first.lower_is_better or min(one.loss for one in points) <= 0:
                raise KilnlineError(f"A scaling law needs a loss, which {first.metric} is not.")
            law = fit_law(points)
        except KilnlineError as error:
            notes.append(f"{_label(first.branch, dict(family))}: {error}")
            continue
        most = max(one.flops for one in points)
        wanted = budgets or [times * most for times in _BUDGETS]
        plans = [law.plan(budget) for budget in wanted] if law.has_best_size else []
        checks = []
        for one in checked:
            if _is_scored_alike(one, first) and one.weights:
                point = _point(Group(one.run, one.branch, {}, [one]), guesses)
                checks.append(Check(one.run, point, law.predict(point.weights, point.tokens)))
        scalings.append(
            Scaling(first.branch, dict(family), str(first.metric), law, plans, checks, guesses)
        )
    return scalings, notes


def _is_scored_alike(run: Result, swept: Result) -> bool:
    """Of a sweep from an earlier release whose runs are gone, the held-out data is unknown."""
    has_score = run.value is not None and (run.branch, run.metric) == (swept.branch, swept.metric)
    return has_score and swept.held_out in (None, run.held_out)


def _families(groups: Sequence[Group]) -> dict[_Values, list[Group]]:
    scored = [group for group in groups if group.scored and group.mean("weights")]
    keys = {key for own in varied_settings(scored) for key in own if _SCALE_KEY.fullmatch(key)}
    scales = {
        axis
        for axis in (scored[0].values if scored else ())
        if any(f"{key}.".startswith(f"{axis}.") for key in keys) and _changes_scale(scored, axis)
    }
    return _by_other_axes(scored, scales)


def _changes_scale(groups: Sequence[Group], axis: str) -> bool:
    """Not every key of a model does: a sweep of its dropout needs a law for each value."""
    return any(
        len({(group.mean("weights"), group.mean("tokens")) for group in along}) > 1
        for along in _by_other_axes(groups, {axis}).values()
    )


def _by_other_axes(groups: Sequence[Group], axes: set[str]) -> dict[_Values, list[Group]]:
    found: dict[_Values, list[Group]] = {}
    for group in groups:
        others = tuple(pair for pair in group.values.items() if pair[0] not in axes)
        found.setdefault(others, []).append(group)
    return found


def _point(group: Group, guesses_flops: bool) -> Point:
    weights, tokens, flops = map(group.mean, ("weights", "tokens", "flops"))
    flops = 6.0 * weights * tokens if guesses_flops or flops is None else flops
    return Point(weights, tokens, flops, group.mean("value"))


def _label(branch: str, family: dict[str, str]) -> str:
    return " ".join([branch, *(f"{key}={text}" for key, text in family.items())])


def law_notes(scaling: Scaling) -> list[str]:
    law = scaling.law
    e, a, b, alpha, beta = (f"{one.value:.4g}" for one in law.constants.values())
    notes = [
        f"{scaling.label}: {scaling.metric} = {e} + {a} / weights^{alpha} + {b} / tokens^{beta}. "
        f"The {len(law.points)} rows scatter about this law by {law.scatter:.1%}. Its intervals "
        "cover that scatter, but not a change of trend beyond the runs."
    ]
    sizes = [point.weights for point in law.points]
    if not law.has_best_size:
        notes.append("It names no best size: more weights or more tokens did not help these runs.")
    elif any(not min(sizes) / 4 <= plan.weights.value <= 4 * max(sizes) for plan in scaling.plans):
        notes.append("A best size lies far outside those tried. Try sizes nearer to it first.")
    if any(plan.tokens.value > 4 * max(one.tokens for one in law.points) for plan in scaling.plans):
        notes.append("Some budgets mean runs far longer than those tried, where it is least sure.")
    if scaling.guesses_flops:
        notes.append("Not every run recorded its FLOPs, so they count as 6 x weights x tokens.")
    return notes


def advice_tables(scaling: Scaling) -> list[Table]:
    plans: list[list[Cell]] = [
        [plan.flops, _counted(plan.weights), _counted(plan.tokens), _spelt(plan.loss)]
        for plan in scaling.plans
    ]
    checks: list[list[Cell]] = [
        [one.run, *one.point[:3], _spelt(one.predicted), one.point.loss, f"{one.error:+.2%}"]
        for one in scaling.checks
    ]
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
    rows: list[list[Cell]] = [[name, *one] for name, one in scaling.law.constants.items()]
    return Table("The law's constants, with 95% intervals", ["", "value", "low", "high"], rows)


def as_data(scaling: Scaling) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        is_record = isinstance(value, tuple) and hasattr(value, "_asdict")
        return {key: plain(one) for key, one in value._asdict().items()} if is_record else value

    return {
        "branch": scaling.branch,
        "values": scaling.family,
        "metric": scaling.metric,
        "constants": {name: plain(one) for name, one in scaling.law.constants.items()},
        "scatter": scaling.law.scatter,
        "budgets": [plain(plan) for plan in scaling.plans],
        "checks": [
            {"run": one.run, **plain(one.point), "predicted": plain(one.predicted)}
            | {"error": one.error}
            for one in scaling.checks
        ],
    }


def _spelt(estimate: Estimate) -> str:
    return "{} ({} to {})".format(*map(format_cell, estimate))


def _counted(estimate: Estimate) -> str:
    """To three digits, which is more than a law knows."""
    return _spelt(Estimate(*(float(f"{value:.3g}") for value in estimate)))
