"""A sweep's page: its ranking, all curves overlaid, and any scaling law."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kilnline.compare.laws import Scaling, advice_tables, constants_table, law_notes
from kilnline.compare.ranking import Ranking, Row, ranking_table
from kilnline.compare.standings import in_number_order
from kilnline.core.files import write_text
from kilnline.engine.history import TRAINING, TRAINING_FILE
from kilnline.project.layout import Layout
from kilnline.report.charts import COLOURS, DASHES, Figure, Points, Series
from kilnline.report.curves import Curves, overlaid_losses
from kilnline.report.page import Section, comparison_page
from kilnline.runs.records import SWEEPS
from kilnline.runs.results import kept_folder
from kilnline.runs.sweep import SWEEP_PAGE
from kilnline.scoring.evaluation import Cell, Table

_GREY = COLOURS - 1
_STOPS = 40  # along a fitted line


def keep_page(root: Path, ranking: Ranking) -> Path:
    page = root / SWEEPS / ranking.sweep.name / SWEEP_PAGE
    write_text(page, sweep_page(root, ranking))
    return page


def sweep_page(root: Path, ranking: Ranking) -> str:
    sweep = ranking.sweep
    tables = [ranking_table(*pair) for pair in ranking.rows.items()]
    sections = [Section("Ranking", ranking.notes, tables)]
    for scaling in ranking.scalings:
        advice, constants = advice_tables(scaling), [constants_table(scaling)]
        heading, notes = f"Scaling law of {scaling.label}", [" ".join(law_notes(scaling))]
        sections.append(Section(heading, notes, advice, _law_figures(scaling), constants))
    for branch, rows in ranking.rows.items():
        in_order = sorted(rows, key=lambda row: in_number_order(row.group.name))
        if figures := [*overlaid_losses(_curves(root, in_order)), *_score_figures(in_order)]:
            sections.append(Section(f"Curves of {branch}", charts=figures))
    sections.append(Section("Runs", tables=_run_tables(ranking)))
    return comparison_page(sweep.name, sections, "sweep")


def _curves(root: Path, rows: Sequence[Row]) -> list[Curves]:
    curves = []
    for row, style in zip(rows, _styles(rows), strict=True):
        folders = filter(None, (kept_folder(root, one) for one in row.group.results))
        files = (Layout(folder, row.group.branch).model / TRAINING_FILE for folder in folders)
        trainings = [TRAINING.read(file) for file in files if file.exists()]
        curves.append(Curves(_legend(row.settings) or row.group.name, style, [*trainings]))
    return curves


def _styles(rows: Sequence[Row]) -> list[int]:
    """A colour for each value of the first axis and a dash for the rest, if there are enough."""
    values = [tuple(row.group.values.values()) for row in rows]
    firsts = list(dict.fromkeys(own[:1] for own in values))
    rests = list(dict.fromkeys(own[1:] for own in values))
    if len(rows) <= COLOURS or len(firsts) > COLOURS or len(rests) > len(DASHES):
        return list(range(len(rows)))
    return [firsts.index(own[:1]) + COLOURS * rests.index(own[1:]) for own in values]


def _legend(settings: dict[str, str]) -> str:
    """Keys go by their last word, unless two share it."""
    words = [key.rpartition(".")[2] for key in settings]
    names = words if len(set(words)) == len(words) else list(settings)
    return ", ".join(f"{name}={text}" for name, text in zip(names, settings.values(), strict=True))


def _score_figures(rows: Sequence[Row]) -> list[Figure]:
    """The score along each axis of numbers: a dot for each seed, and a line through the means."""
    rows = [row for row in rows if row.rank]  # a line would join scores that do not compare
    figures = []
    for axis in rows[0].group.values if rows else ():
        try:
            xs = [float(row.group.values[axis]) for row in rows]
        except ValueError:
            continue
        if len(set(xs)) < 2 or not all(map(math.isfinite, xs)):
            continue
        lines: dict[str, tuple[Points, Points]] = {}
        for x, row in sorted(zip(xs, rows, strict=True), key=lambda pair: pair[0]):
            name = _legend({key: text for key, text in row.settings.items() if key != axis})
            means, dots = lines.setdefault(name or "score", ([], []))
            means.append((x, row.group.mean("value")))
            dots += [(x, one.value) for one in row.group.scored if one.value is not None]
        series = [
            Series(name, style, [means], dots)
            for style, (name, (means, dots)) in enumerate(lines.items())
        ]
        metric, is_wide = str(rows[0].group.scored[0].metric), max(xs) >= 4 * min(xs) > 0
        figures.append(Figure(f"Score by {axis}", axis, metric, series, log_x=is_wide))
    return figures


def _law_figures(scaling: Scaling) -> list[Figure]:
    law = scaling.law
    scores = []
    for at, size in enumerate(sorted({point.weights for point in law.points})):
        own = [point for point in law.points if point.weights == size]
        lengths = [point.tokens for point in own]
        along = np.geomspace(min(lengths), max(lengths), _STOPS).tolist()
        cost = own[0].flops / own[0].tokens
        line = [(cost * tokens, law.predict(size, tokens).value) for tokens in along]
        dots = [(point.flops, point.loss) for point in own]
        scores.append(Series(f"{size:,} weights", _beside_grey(at), [line], dots))
    for check in scaling.checks:
        dot = (check.point.flops, check.point.loss)
        scores.append(Series(f"{check.run}, to check", _beside_grey(len(scores)), dots=[dot]))
    figures = [Figure("Scores and the law", "FLOPs", scaling.metric, scores, log_x=True)]
    if not law.has_best_size:
        return figures
    runs = [*law.points, *(check.point for check in scaling.checks)]
    costs = [run.flops for run in runs] + [plan.flops for plan in scaling.plans]
    plans = [law.plan(one) for one in np.geomspace(min(costs), max(costs), _STOPS).tolist()]

    def advised(name: str, style: int, part: str) -> Series:
        rows = [(plan.flops, *getattr(plan, part)) for plan in plans]
        line = [(flops, value) for flops, value, _, _ in rows]
        band = [(flops, low, high) for flops, _, low, high in rows]
        return Series(name, style, [line], band=band)

    scores.append(advised("the best size, with its 95% interval", _GREY + COLOURS, "loss"))
    sizes = [
        advised("the best size, with its 95% interval", 0, "weights"),
        Series("runs", _GREY, dots=[(point.flops, point.weights) for point in law.points]),
    ]
    title = "The best size for a budget"
    return [*figures, Figure(title, "FLOPs", "weights", sizes, log_x=True, log_y=True)]


def _beside_grey(at: int) -> int:
    """The styles in order, without the colour of the law's own line."""
    return at + at // _GREY


def _run_tables(ranking: Ranking) -> list[Table]:
    results = sorted(ranking.sweep.results, key=lambda one: in_number_order(one.run))
    rows: list[list[Cell]] = []
    for one in results:
        own = " ".join(f"{key}={text}" for key, text in one.values.items()) or None
        score = one.error or one.value
        rows.append(
            [one.run, one.branch, one.seed, score, one.held_out, one.train_seconds, one.device, own]
        )
    columns = [
        *("run", "branch", "seed", "score", "held-out data"),
        *("train s", "device", "its overrides"),
    ]
    shared: list[list[Cell]] = [[*one.partition("=")[::2]] for one in ranking.sweep.overrides]
    tables = [Table("Overrides of every run", ["key", "value"], shared)] if shared else []
    return [*tables, Table("Each run", columns, rows)]
