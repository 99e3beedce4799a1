"""A sweep's page: its ranking, each row's curves, and any scaling law."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from kilnline.compare.laws import Scaling, advice_tables, constants_table, law_notes
from kilnline.compare.links import base_for
from kilnline.compare.ranking import Ranking, Row, ranking_table
from kilnline.compare.standings import in_number_order
from kilnline.core.files import write_text
from kilnline.engine.history import TRAINING, TRAINING_FILE
from kilnline.project.layout import Layout
from kilnline.report.charts import COLOURS, Figure, Series
from kilnline.report.curves import (
    SPREAD,
    Curves,
    colour_of,
    mean_with_band,
    overlaid_losses,
    spans_widely,
    told_apart,
)
from kilnline.report.page import Section, comparison_page
from kilnline.runs.records import SWEEPS
from kilnline.runs.results import Group, kept_folder
from kilnline.runs.sweep import SWEEP_PAGE
from kilnline.scoring.evaluation import Cell, Table

_GREY = COLOURS - 1
_STOPS = 40  # along a fitted line


def keep_page(root: Path, ranking: Ranking) -> Path:
    page = root / SWEEPS / ranking.sweep.name / SWEEP_PAGE
    write_text(page, sweep_page(root, ranking, base_for(page, root)))
    return page


def sweep_page(root: Path, ranking: Ranking, base: str) -> str:
    """Render the page, whose links to the runs' reports start with `base`."""
    sweep = ranking.sweep
    tables = [ranking_table(ranking, branch, base) for branch in ranking.rows]
    sections = [Section("Ranking", ranking.notes, tables)]
    for scaling in ranking.scalings:
        section = Section(
            f"Scaling law of {scaling.label}",
            notes=[" ".join(law_notes(scaling))],
            summary=advice_tables(scaling),
            charts=_law_figures(scaling),
            tables=[constants_table(scaling)],
        )
        sections.append(section)
    for branch, rows in ranking.rows.items():
        in_order = sorted(rows, key=lambda row: in_number_order(row.group.name))
        figures = overlaid_losses(_curves(root, in_order)) + _score_figures(in_order)
        if figures:
            sections.append(Section(f"Curves of {branch}", charts=figures))
    sections.append(Section("Runs", tables=_run_tables(ranking, base)))
    return comparison_page(sweep.name, sections, "sweep")


def _curves(root: Path, rows: Sequence[Row]) -> list[Curves]:
    styles = told_apart(colour_of(row.group.name) for row in rows)
    curves = []
    for row, style in zip(rows, styles, strict=True):
        results = row.group.scored or row.group.results
        folders = filter(None, (kept_folder(root, result) for result in results))
        files = (Layout(folder, row.group.branch).model / TRAINING_FILE for folder in folders)
        trainings = [TRAINING.read(file) for file in files if file.exists()]
        curves.append(Curves(_legend(row.settings) or row.group.name, style, trainings))
    return curves


def _legend(settings: dict[str, str]) -> str:
    """Name a row by its settings. Keys go by their last word, unless two share it."""
    words = [key.rpartition(".")[2] for key in settings]
    names = words if len(set(words)) == len(words) else list(settings)
    return ", ".join(f"{name}={text}" for name, text in zip(names, settings.values(), strict=True))


def _score_figures(rows: Sequence[Row]) -> list[Figure]:
    """Chart the score along each axis of the grid whose values are numbers."""
    rows = [row for row in rows if row.rank]  # a line would join scores that do not compare
    if not rows:
        return []
    figures = []
    for axis in rows[0].group.values:
        try:
            xs = [float(row.group.values[axis]) for row in rows]
        except ValueError:
            continue
        if len(set(xs)) < 2 or not all(map(math.isfinite, xs)):
            continue
        # Rows that agree on all other axes form a line.
        lines: dict[str, list[tuple[float, Group]]] = {}
        for x, row in sorted(zip(xs, rows, strict=True), key=lambda pair: pair[0]):
            name = _legend({key: text for key, text in row.settings.items() if key != axis})
            lines.setdefault(name or "score", []).append((x, row.group))
        series = [_score_series(name, style, lines[name]) for style, name in enumerate(lines)]
        label = str(rows[0].group.scored[0].metric)
        if any(entry.band for entry in series):
            label += f", {SPREAD}"
        figures.append(Figure(f"Score by {axis}", axis, label, series, log_x=spans_widely(xs)))
    return figures


def _score_series(name: str, style: int, groups: Sequence[tuple[float, Group]]) -> Series:
    """Draw the groups' means at their x, with their band and a dot for each seed."""
    scores = [
        (x, [run.value for run in group.scored if run.value is not None]) for x, group in groups
    ]
    dots = [(x, score) for x, by_seed in scores for score in by_seed]
    return replace(mean_with_band(name, style, scores), dots=dots)


def _law_figures(scaling: Scaling) -> list[Figure]:
    """Chart the scores with the law through them, and the best size for each budget."""
    law = scaling.law
    scores = []
    for at, size in enumerate(sorted({point.weights for point in law.points})):
        own = [point for point in law.points if point.weights == size]
        lengths = [point.tokens for point in own]
        along = np.geomspace(min(lengths), max(lengths), _STOPS).tolist()
        cost = own[0].flops / own[0].tokens
        line = [(cost * tokens, law.predict(size, tokens).value) for tokens in along]
        dots = [(point.flops, point.loss) for point in own]
        scores.append(Series(f"{size:,} weights", _beside_grey(at), line, dots))
    for check in scaling.checks:
        dot = (check.point.flops, check.point.loss)
        scores.append(Series(f"{check.run}, to check", _beside_grey(len(scores)), dots=[dot]))
    figures = [Figure("Scores and the law", "FLOPs", scaling.metric, scores, log_x=True)]
    if not law.has_best_size:
        return figures
    runs = [*law.points, *(check.point for check in scaling.checks)]
    costs = [run.flops for run in runs] + [plan.flops for plan in scaling.plans]
    budgets = np.geomspace(min(costs), max(costs), _STOPS).tolist()
    plans = [law.plan(budget) for budget in budgets]

    def advised(name: str, style: int, part: str) -> Series:
        rows = [(plan.flops, *getattr(plan, part)) for plan in plans]
        line = [(flops, value) for flops, value, _, _ in rows]
        band = [(flops, low, high) for flops, _, low, high in rows]
        return Series(name, style, line, band=band)

    scores.append(advised("the best size, with its 95% interval", _GREY + COLOURS, "loss"))
    sizes = [
        advised("the best size, with its 95% interval", 0, "weights"),
        Series("runs", _GREY, dots=[(point.flops, point.weights) for point in law.points]),
    ]
    title = "The best size for a budget"
    return [*figures, Figure(title, "FLOPs", "weights", sizes, log_x=True, log_y=True)]


def _beside_grey(at: int) -> int:
    """Count through the styles, skipping grey, which is the colour of the law's own line."""
    return at + at // _GREY


def _run_tables(ranking: Ranking, base: str) -> list[Table]:
    tables = []
    shared: list[list[Cell]] = []
    for override in ranking.sweep.overrides:
        key, _, value = override.partition("=")
        shared.append([key, value])
    if shared:
        tables.append(Table("Overrides of every run", ["key", "value"], shared))

    rows: list[list[Cell]] = []
    for result in sorted(ranking.sweep.results, key=lambda result: in_number_order(result.run)):
        overrides = " ".join(f"{key}={text}" for key, text in result.values.items())
        cells: dict[str, Cell] = {
            "run": ranking.linked(result.run, [result], base),
            "branch": result.branch,
            "seed": result.seed,
            "score": result.error or result.value,
            "held-out data": result.held_out,
            "train s": result.train_seconds,
            "device": result.device,
            "its overrides": overrides or None,
        }
        rows.append(list(cells.values()))
    return [*tables, Table("Each run", list(cells), rows)]
