"""A sweep's groups of seeds, best first, with what the evidence allows one to say of them."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from kilnline.compare.laws import Scaling, advice_tables, as_data, fit_scalings, law_notes
from kilnline.compare.scores import UNMEASURED, compare_scores
from kilnline.compare.standings import Standings, kept_evaluation, standings, with_held_out
from kilnline.core.errors import KilnlineError, listed
from kilnline.core.files import csv_text
from kilnline.runs.records import RUN_FILE, RUNS
from kilnline.runs.results import Group, kept_folder, mean_of, run_results, varied_settings
from kilnline.runs.sweep import SWEEP, Sweep
from kilnline.scoring.evaluation import Cell, Evaluation, Table
from kilnline.scoring.seeds import FEWEST_SEEDS
from kilnline.scoring.tables import escape_markdown, format_cell, plain_table, titled_markdown

_COSTS = {
    "tokens_per_second": "tokens/s",
    "train_seconds": "train s",
    "weights": "weights",
    "tokens": "tokens",
    "flops": "FLOPs",
}


@dataclass(frozen=True)
class Row:
    group: Group
    rank: int | None
    settings: dict[str, str]
    against_best: str | None  # a diff's verdict

    @property
    def extra(self) -> dict[str, float]:
        runs = self.group.scored
        names = dict.fromkeys(name for one in runs for name in one.extra)
        return {name: mean_of(one.extra.get(name) for one in runs) for name in names}


@dataclass
class Ranking:
    sweep: Sweep
    rows: dict[str, list[Row]] = field(default_factory=dict)  # by branch
    notes: list[str] = field(default_factory=list)
    scalings: list[Scaling] = field(default_factory=list)


def rank(
    root: Path, sweep: Sweep, budgets: Sequence[float] = (), checks: Sequence[str] = ()
) -> Ranking:
    """`budgets` are FLOPs to find the best size for, and `checks` runs to predict."""
    for name in checks:
        if not (root / RUNS / name / RUN_FILE).is_file():
            raise KilnlineError(f"--check: there is no run named {name}. See `kilnline runs`.")
    checked = [result for name in checks for result in run_results(root / RUNS / name)]
    sweep = replace(sweep, results=[with_held_out(root, result) for result in sweep.results])
    ranking = Ranking(sweep)
    lawless = []
    for branch in sweep.branches:
        found = standings(root, sweep, branch)
        ranking.rows[branch] = _rows(root, found)
        if found.note:
            ranking.notes.append(found.note)
            ranking.sweep = _without_ranks(ranking.sweep, branch)
        scalings, reasons = fit_scalings(sweep.groups(branch), budgets, checked)
        ranking.scalings += scalings
        lawless += reasons
    ranking.notes += _notes(root, sweep) + lawless
    if (budgets or checks) and not ranking.scalings:
        reason = lawless[0] if lawless else "Sweep the model's size and train.tokens together."
        raise KilnlineError(f"{sweep.name} has no scaling law. {reason}")
    if lost := set(checks) - {one.run for scaling in ranking.scalings for one in scaling.checks}:
        metric = ranking.scalings[0].metric
        raise KilnlineError(
            f"--check: {min(lost)} has no {metric} on the held-out data of {sweep.name}, so its "
            "score does not compare with the law. Name a run with the sweep's source and data."
        )
    return ranking


def _without_ranks(sweep: Sweep, branch: str) -> Sweep:
    """A sweep of an earlier release stored a rank for each run, whatever it was scored on."""
    results = [
        replace(result, rank=None) if result.branch == branch else result
        for result in sweep.results
    ]
    return replace(sweep, results=results)


def _rows(root: Path, found: Standings) -> list[Row]:
    groups = found.groups
    settings = varied_settings(groups)
    if not found.is_ranked:
        return [Row(group, None, own, None) for group, own in zip(groups, settings, strict=True)]
    best = _evaluations(root, groups[0])
    rows = []
    for at, (group, own) in enumerate(zip(groups, settings, strict=True)):
        verdict = None
        if at and len(best) >= FEWEST_SEEDS and (other := _evaluations(root, group)):
            causes = {key for key, _ in own.items() ^ settings[0].items()}
            scores = compare_scores(
                best,
                other,
                only_seeds=bool(causes) and all(key.endswith(".seed") for key in causes),
                # Any of the others could have come first by luck.
                comparisons=sum(bool(one.scored) for one in groups) - 1,
                by_group=False,
            )
            verdict = scores.deltas[0].verdict if scores.deltas else "too few pairs"
        rows.append(Row(group, at + 1 if group.scored else None, own, verdict))
    return rows


def _evaluations(root: Path, group: Group) -> list[Evaluation]:
    return list(filter(None, (kept_evaluation(root, result) for result in group.scored)))


def _notes(root: Path, sweep: Sweep) -> list[str]:
    groups = [group for branch in sweep.branches for group in sweep.groups(branch) if group.scored]
    lone = list(dict.fromkeys(one.name for one in groups if len(one.scored) < FEWEST_SEEDS))
    notes = []
    if lone:
        which = "each" if all(one.name in lone for one in groups) else f"for {listed(lone)}"
        notes.append(f"With one seed {which}, {UNMEASURED} Sweep with --seeds 3 or more.")
    runs = {result.run: result for result in sweep.results}
    if len(runs) < sweep.planned:
        notes.append(f"Only {len(runs)} of the sweep's {sweep.planned} runs have ended.")
    if failed := [name for name, one in runs.items() if one.error]:
        notes.append(f"Failed, and in no mean: {listed(failed)}.")
    if gone := [name for name, one in runs.items() if not (one.error or kept_folder(root, one))]:
        notes.append(f"No longer kept, so in no curve or verdict: {listed(gone)}.")
    return notes


def ranking_table(branch: str, rows: Sequence[Row]) -> Table:
    best = (rows[0].group.scored or rows[0].group.results)[0]
    keys, extra = _columns(rows)
    has_seeds = any(len(row.group.results) > 1 for row in rows)
    spread = ["sd", "seeds", "against the best"][: (2 + (len(rows) > 1)) * has_seeds]
    is_unranked = any(row.group.scored and row.rank is None for row in rows)
    held_out = ["held-out data"] if is_unranked else []
    cells: list[list[Cell]] = []
    for row in rows:
        group = row.group
        has_failed = all(one.error for one in group.results)
        cells.append(
            [
                *(row.rank, group.name, *map(row.settings.get, keys)),
                "failed" if has_failed else group.mean("value"),
                *(group.held_out for _ in held_out),
                *[group.sd, len(group.scored), row.against_best][: len(spread)],
                *map(row.extra.get, extra),
                *map(group.mean, _COSTS),
            ]
        )
    direction = "lower" if best.lower_is_better else "higher"
    title = f"{branch}: {direction} is better" if best.metric else f"{branch}: no scores"
    if is_unranked:
        title = f"{branch}: not ranked, since these scores do not compare"
    score = best.metric or "score"
    columns = ["rank", "run", *keys, score, *held_out, *spread, *extra, *_COSTS.values()]
    return Table(title, columns, cells)


def _columns(rows: Sequence[Row]) -> tuple[list[str], list[str]]:
    """The keys of params, and the names of the user's metrics."""
    keys = dict.fromkeys(key for row in rows for key in row.settings)
    return list(keys), list(dict.fromkeys(name for row in rows for name in row.extra))


def print_ranking(ranking: Ranking, form: str) -> None:
    """`form` is text, markdown, csv or json."""
    if form == "json":
        print(json.dumps(_as_json(ranking), indent=1))
    elif form == "csv":
        print(_as_csv(ranking), end="")
        for note in ranking.notes:
            print(note, file=sys.stderr)
    else:
        print(ranking_text(ranking, form))


def ranking_text(ranking: Ranking, form: str) -> str:
    is_markdown = form == "markdown"
    table, text = (titled_markdown, escape_markdown) if is_markdown else (plain_table, format_cell)
    parts = [table(ranking_table(*pair)) for pair in ranking.rows.items()]
    parts += map(text, ranking.notes)
    for scaling in ranking.scalings:
        parts += [text(" ".join(law_notes(scaling))), *map(table, advice_tables(scaling))]
    return "\n\n".join(parts)


def _figures(row: Row) -> dict[str, Any]:
    group = row.group
    return {
        "metric": group.scored[0].metric if group.scored else None,
        "score": group.mean("value"),
        "sd": group.sd,
        "seeds": len(group.scored),
        "against_best": row.against_best,
        **{name: group.mean(name) for name in _COSTS},
        "held_out": group.held_out,
    }


def _as_csv(ranking: Ranking) -> str:
    rows = [row for own in ranking.rows.values() for row in own]
    keys, extra = _columns(rows)
    cells = [
        [
            *(row.group.branch, row.rank, row.group.name, *map(row.settings.get, keys)),
            *_figures(row).values(),
            *map(row.extra.get, extra),
        ]
        for row in rows
    ]
    return csv_text(["branch", "rank", "run", *keys, *_figures(rows[0]), *extra], cells)


def _as_json(ranking: Ranking) -> dict[str, Any]:
    groups = [
        {"name": row.group.name, "branch": branch, "rank": row.rank, "values": row.group.values}
        | {"runs": [one.run for one in row.group.results], **_figures(row), "extra": row.extra}
        for branch, rows in ranking.rows.items()
        for row in rows
    ]
    notes = [*ranking.notes, *(note for one in ranking.scalings for note in law_notes(one))]
    more = {"groups": groups, "laws": [*map(as_data, ranking.scalings)], "notes": notes}
    return SWEEP.stamp(asdict(ranking.sweep) | more)
