"""The page for rows that were ticked in the page of runs: a diff of two, or the curves of more."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kilnline.compare.diff import compare
from kilnline.compare.links import Side, report_address, sweep_address
from kilnline.compare.overview import Entry, overview
from kilnline.compare.render import as_page, loss_charts
from kilnline.compare.sources import open_run
from kilnline.compare.version import Version
from kilnline.core.errors import KilnlineError
from kilnline.report.charts import STYLES
from kilnline.report.page import Section, comparison_page
from kilnline.runs.records import RUNS
from kilnline.scoring.evaluation import Cell, Table
from kilnline.scoring.tables import Link

_DIFFERENT_DATA = (
    "These were not scored on the same held-out data. Where it differs, their scores and "
    "validation curves do not compare."
)


def ticked_page(root: Path, base: str, sides: Sequence[Side]) -> str:
    """Render the page. Names are only looked up among the kept runs, and never taken for paths."""
    sides = list(dict.fromkeys(sides))
    if not 2 <= len(sides) <= STYLES:
        raise KilnlineError(f"Tick 2 to {STYLES} runs or groups of seeds.")
    entries = overview(root).entries
    rows = [_rows_of(side, entries) for side in sides]
    versions = [_open(root, own[0]) for own in rows]
    home = Link("All runs", f"{base}/")
    if len(sides) > 2:
        return _curves_page(base, rows, versions, home)
    a, b = versions
    links = [home]
    for own in rows:
        links += _pages_of(base, own)
    return as_page(compare(a, b), a, b, list(dict.fromkeys(links)))


def _rows_of(side: Side, entries: Sequence[Entry]) -> list[Entry]:
    """Return a side's row for each of its branches."""
    rows = [entry for entry in entries if entry.side == side]
    if not rows:
        raise KilnlineError(
            f"There is no {side.kind} named {side.name}. It was deleted or renamed, or is damaged."
        )
    return [row for row in rows if row.sweep == rows[0].sweep]  # two sweeps may name a group alike


def _open(root: Path, entry: Entry) -> Version:
    first, *repeats = (open_run(root / RUNS / run) for run in entry.runs)
    notes = (f"{entry.name} has only {entry.remark}.",) if len(entry.runs) < entry.planned else ()
    return replace(first, label=entry.name, repeats=tuple(repeats), notes=notes)


def _pages_of(base: str, rows: Sequence[Entry]) -> list[Link]:
    """Link to a run's reports, or to the ranking that a group is in."""
    links = []
    for row in rows:
        address = _address(base, row)
        if address and row.kind == "run":
            links.append(Link(f"The {row.branch} report of {row.name}", address))
        elif address:
            links.append(Link(f"The ranking of {row.sweep}", address))
    return links


def _address(base: str, row: Entry) -> str | None:
    if row.kind == "group" and row.sweep:
        return sweep_address(base, row.sweep)
    return report_address(base, row.name, row.branch) if row.has_report and row.branch else None


def _curves_page(
    base: str, rows: Sequence[Sequence[Entry]], versions: Sequence[Version], home: Link
) -> str:
    entries = [entry for own in rows for entry in own]
    sections = []
    for branch in dict.fromkeys(entry.branch for entry in entries if entry.branch):
        own = [entry for entry in entries if entry.branch == branch]
        charts = loss_charts(branch, [side for side in versions if branch in side.branches])
        drawn = {series.name for chart in charts for series in chart.series}
        notes = [f"{entry.name} has no curve." for entry in own if entry.name not in drawn]
        if len({entry.scale for entry in own if entry.scale}) > 1:
            notes.append(_DIFFERENT_DATA)
        sections.append(Section(branch, notes, charts=charts, tables=[_table(base, own)]))
    return comparison_page(f"Curves of {len(rows)} runs or groups", sections, links=[home])


def _table(base: str, entries: Sequence[Entry]) -> Table:
    rows: list[list[Cell]] = []
    for entry in entries:
        address = _address(base, entry)
        name = Link(entry.name, address) if address else entry.name
        changes = " ".join(f"{key}={value}" for key, value in entry.changes.items())
        score = entry.scores.mean("value") if entry.scores else None
        metric, held_out = entry.scale or (None, None)
        rows.append([name, len(entry.runs), changes or None, score, metric, held_out])
    columns = ["run", "seeds", "differs from params.yaml", "score", "metric", "held-out data"]
    return Table("Scores, from the oldest run", columns, rows)
