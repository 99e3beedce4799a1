"""A sweep's groups of seeds, best first, with what the evidence allows one to say of them."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from kilnline.compare.laws import Scaling, advice_tables, as_data, fit_scalings, law_notes
from kilnline.compare.links import report_address
from kilnline.compare.scores import UNMEASURED, compare_scores
from kilnline.compare.standings import Standings, kept_evaluation, standings, with_held_out
from kilnline.core.advice import flag_or_field
from kilnline.core.errors import KilnlineError, listed
from kilnline.core.files import csv_text
from kilnline.runs.records import RUN_FILE, RUNS
from kilnline.runs.results import Group, Result, kept_folder, mean_of, run_results, varied_settings
from kilnline.runs.summaries import report_path
from kilnline.runs.sweep import SWEEP, Sweep
from kilnline.scoring.evaluation import Cell, Evaluation, Table
from kilnline.scoring.seeds import FEWEST_SEEDS
from kilnline.scoring.tables import Link, escape_markdown, format_cell, plain_table, titled_markdown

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
        names = dict.fromkeys(name for run in runs for name in run.extra)
        return {name: mean_of(run.extra.get(name) for run in runs) for name in names}


@dataclass
class Ranking:
    sweep: Sweep
    rows: dict[str, list[Row]] = field(default_factory=dict)  # by branch
    notes: list[str] = field(default_factory=list)
    scalings: list[Scaling] = field(default_factory=list)
    reports: set[tuple[str, str]] = field(default_factory=set)  # each run and branch that has one

    def linked(self, name: str, results: Sequence[Result], base: str | None) -> str:
        """Link a name to the first report among `results`. `base` is as in `compare.links`."""
        for result in results:
            if base is not None and (result.run, result.branch) in self.reports:
                return Link(name, report_address(base, result.run, result.branch))
        return name


def rank(
    root: Path, sweep: Sweep, budgets: Sequence[float] = (), checks: Sequence[str] = ()
) -> Ranking:
    """Rank each branch's groups of seeds, and fit scaling laws where the grid allows them.

    `budgets` are FLOPs to find the best size for, and `checks` are runs to predict.
    """
    for name in checks:
        if not (root / RUNS / name / RUN_FILE).is_file():
            raise KilnlineError(f"--check: there is no run named {name}. See `kilnline runs`.")
    checked = [result for name in checks for result in run_results(root / RUNS / name)]
    sweep = replace(sweep, results=[with_held_out(root, result) for result in sweep.results])
    ranking = Ranking(sweep, reports=_reports(root, sweep))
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
    predicted = {check.run for scaling in ranking.scalings for check in scaling.checks}
    if lost := set(checks) - predicted:
        metric = ranking.scalings[0].metric
        raise KilnlineError(
            f"--check: {min(lost)} has no {metric} on the held-out data of {sweep.name}, so its "
            "score does not compare with the law. Name a run with the sweep's source and data."
        )
    return ranking


def _reports(root: Path, sweep: Sweep) -> set[tuple[str, str]]:
    found = set()
    for result in sweep.results:
        folder = kept_folder(root, result)
        if folder and (folder / report_path(result.branch)).is_file():
            found.add((result.run, result.branch))
    return found


def _without_ranks(sweep: Sweep, branch: str) -> Sweep:
    """Clear the stored ranks, which earlier releases gave whatever a run was scored on."""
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
    # Seed variance could have put any of the other groups first.
    comparisons = sum(bool(group.scored) for group in groups) - 1
    rows = []
    for rank, (group, own) in enumerate(zip(groups, settings, strict=True), 1):
        verdict = None
        if rank > 1 and len(best) >= FEWEST_SEEDS:
            changed_keys = {key for key, _ in own.items() ^ settings[0].items()}
            verdict = _against_best(best, _evaluations(root, group), changed_keys, comparisons)
        rows.append(Row(group, rank if group.scored else None, own, verdict))
    return rows


def _against_best(
    best: list[Evaluation], other: list[Evaluation], changed_keys: set[str], comparisons: int
) -> str | None:
    """Return a diff's verdict on a group, or None if none of its runs is kept."""
    if not other:
        return None
    only_seeds = bool(changed_keys) and all(key.endswith(".seed") for key in changed_keys)
    scores = compare_scores(
        best, other, only_seeds=only_seeds, comparisons=comparisons, by_group=False
    )
    return scores.deltas[0].verdict if scores.deltas else "too few pairs"


def _evaluations(root: Path, group: Group) -> list[Evaluation]:
    return list(filter(None, (kept_evaluation(root, result) for result in group.scored)))


def _notes(root: Path, sweep: Sweep) -> list[str]:
    """Say what the ranking lacks: seeds, and runs that are unfinished, failed or deleted."""
    groups = [group for branch in sweep.branches for group in sweep.groups(branch) if group.scored]
    lone = list(dict.fromkeys(group.name for group in groups if len(group.scored) < FEWEST_SEEDS))
    notes = []
    if lone:
        which = "each" if all(group.name in lone for group in groups) else f"for {listed(lone)}"
        seeds = flag_or_field(flag="--seeds 3", field="the parameter seeds at 3")
        notes.append(f"With one seed {which}, {UNMEASURED} Sweep with {seeds} or more.")
    runs = {result.run: result for result in sweep.results}
    if len(runs) < sweep.planned:
        notes.append(f"Only {len(runs)} of the sweep's {sweep.planned} runs have ended.")
    failed = [name for name, result in runs.items() if result.error]
    if failed:
        notes.append(f"Failed, and in no mean: {listed(failed)}.")
    gone = [name for name in runs if name not in failed and not kept_folder(root, runs[name])]
    if gone:
        notes.append(f"No longer kept, so in no curve or verdict: {listed(gone)}.")
    return notes


def ranking_table(ranking: Ranking, branch: str, base: str | None) -> Table:
    """Return a branch's ranking, with only those columns that tell something.

    With a `base`, each row links to its report, or to that of its first seed.
    """
    rows = ranking.rows[branch]
    groups = [row.group for row in rows]
    best = (groups[0].scored or groups[0].results)[0]
    keys, extra = _columns(rows)
    is_unranked = any(row.group.scored and row.rank is None for row in rows)

    columns: list[tuple[str, list[Cell]]] = [
        ("rank", [row.rank for row in rows]),
        ("run", [ranking.linked(group.name, group.results, base) for group in groups]),
    ]
    for key in keys:
        columns.append((key, [row.settings.get(key) for row in rows]))
    columns.append((best.metric or "score", [_score_cell(group) for group in groups]))
    if is_unranked:
        columns.append(("held-out data", [group.held_out for group in groups]))
    if any(len(group.results) > 1 for group in groups):
        columns.append(("sd", [group.sd for group in groups]))
        columns.append(("seeds", [len(group.scored) for group in groups]))
        if len(rows) > 1:
            columns.append(("against the best", [row.against_best for row in rows]))
    for name in extra:
        columns.append((name, [row.extra.get(name) for row in rows]))
    for cost, heading in _COSTS.items():
        columns.append((heading, [group.mean(cost) for group in groups]))

    if is_unranked:
        title = f"{branch}: not ranked, since these scores do not compare"
    elif best.metric:
        title = f"{branch}: {'lower' if best.lower_is_better else 'higher'} is better"
    else:
        title = f"{branch}: no scores"
    headings, cells = zip(*columns, strict=True)
    return Table(title, list(headings), [list(row) for row in zip(*cells, strict=True)])


def _score_cell(group: Group) -> Cell:
    has_failed = all(result.error for result in group.results)
    return "failed" if has_failed else group.mean("value")


def _columns(rows: Sequence[Row]) -> tuple[list[str], list[str]]:
    """Return the keys of the params that vary, and the names of the user's metrics."""
    keys = dict.fromkeys(key for row in rows for key in row.settings)
    return list(keys), list(dict.fromkeys(name for row in rows for name in row.extra))


def print_ranking(ranking: Ranking, form: str) -> None:
    """Print the ranking as text, markdown, csv or json."""
    if form == "json":
        print(json.dumps(_as_json(ranking), indent=1))
    elif form == "csv":
        print(_as_csv(ranking), end="")
        for note in ranking.notes:
            print(note, file=sys.stderr)
    else:
        print(ranking_text(ranking, form))


def ranking_text(ranking: Ranking, form: str, base: str | None = None) -> str:
    format_table = titled_markdown if form == "markdown" else plain_table
    format_note = escape_markdown if form == "markdown" else format_cell
    parts = [format_table(ranking_table(ranking, branch, base)) for branch in ranking.rows]
    parts += map(format_note, ranking.notes)
    for scaling in ranking.scalings:
        parts.append(format_note(" ".join(law_notes(scaling))))
        parts += map(format_table, advice_tables(scaling))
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
        {
            "name": row.group.name,
            "branch": branch,
            "rank": row.rank,
            "values": row.group.values,
            "runs": [result.run for result in row.group.results],
            **_figures(row),
            "extra": row.extra,
        }
        for branch, rows in ranking.rows.items()
        for row in rows
    ]
    laws = [as_data(scaling) for scaling in ranking.scalings]
    notes = ranking.notes + [note for scaling in ranking.scalings for note in law_notes(scaling)]
    return SWEEP.stamp(asdict(ranking.sweep) | {"groups": groups, "laws": laws, "notes": notes})
