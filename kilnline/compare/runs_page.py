"""The page of all runs: a table to sort, filter and tick, and each deployment's score over time."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kilnline.compare.links import COMPARE_PAGE, report_address, sweep_address
from kilnline.compare.overview import Entry, overview
from kilnline.report.charts import STYLES, Figure
from kilnline.report.curves import SPREAD, colour_of, mean_with_band
from kilnline.report.page import render_page
from kilnline.runs.records import RUNS, SWEEPS, is_valid_name
from kilnline.runs.sweep import SWEEP_PAGE
from kilnline.scoring.tables import Link

_BY_HAND = (
    "/default"  # ends the name of a deployment that has no schedule, unless the user adds one
)
_DIFFERENT_DATA = (
    "Scores compare only on the same held-out data, so each set is ranked by itself. A diff "
    "compares two runs on the examples that they share."
)


def runs_page(root: Path, base: str, *, is_served: bool) -> str:
    """Render the page. As a file it cannot make a diff, and shows the command for one instead."""
    found = overview(root)
    entries = found.entries
    scales = dict.fromkeys(entry.scale for entry in entries if entry.scale)
    places = {scale: place for place, scale in enumerate(scales)}  # the newest first
    rows = []
    for entry in entries:
        row = {
            "entry": entry,
            "colour": colour_of(entry.name),
            "link": _link(root, base, entry, is_served),
            "argument": _diff_argument(root, entry),
            "score": _score(entry, places[entry.scale]) if entry.scale else None,
        }
        rows.append(row)
    trends = _trends(entries)
    return render_page(
        "runs.html",
        ["charts.js", "runs.js"],
        title=f"Runs of {root.resolve().name}",
        rows=rows,
        notes=found.notes,
        scale_note=_DIFFERENT_DATA if len(scales) > 1 else None,
        scheduled=[figure for name, figure in trends if not name.endswith(_BY_HAND)],
        by_hand=[figure for name, figure in trends if name.endswith(_BY_HAND)],
        compare_page=f"{base}/{COMPARE_PAGE}" if is_served else "",
        most_ticks=STYLES,
    )


def _link(root: Path, base: str, entry: Entry, is_served: bool) -> Link | None:
    if entry.has_report and entry.branch:
        return Link("report", report_address(base, entry.name, entry.branch))
    if entry.kind == "run" or entry.sweep is None:
        return None
    # A sweep writes its page when it ends. Until then, only the server can draw it.
    if is_served or (root / SWEEPS / entry.sweep / SWEEP_PAGE).is_file():
        return Link("ranking", sweep_address(base, entry.sweep))
    return None


def _diff_argument(root: Path, entry: Entry) -> str:
    """Name a row for `kilnline diff` in a shell. A renamed folder may be called anything."""
    if entry.kind == "run" and not is_valid_name(entry.name):
        return shlex.quote(str(RUNS / entry.name))
    if entry.kind == "group" and not entry.is_part and (root / RUNS / entry.name).exists():
        return shlex.quote(str(SWEEPS / entry.name))  # the name alone would mean the run
    return shlex.quote(entry.name)


def _score(entry: Entry, place: int) -> dict[str, Any]:
    """Describe a row's score. Rows are sorted by `place` first, so only like ranks against like."""
    group = entry.scores
    assert group, "only a row with a score has a scale"
    value = group.mean("value")
    first = group.scored[0]
    return {
        "value": value,
        "sd": group.sd,
        "metric": first.metric,
        "direction": "lower" if first.lower_is_better else "higher",
        "held_out": group.held_out,
        "place": place,
        "badness": value if first.lower_is_better else -value,
    }


def _trends(entries: Sequence[Entry]) -> list[tuple[str, Figure]]:
    """Chart the score over time for each deployment and branch that has two, by deployment."""
    histories: dict[tuple[str, str | None, str | None], list[Entry]] = {}
    for entry in reversed(entries):
        if entry.deployment and entry.scale and not entry.is_part:
            metric, _ = entry.scale
            histories.setdefault((entry.deployment, entry.branch, metric), []).append(entry)
    return [
        (deployment, _trend(f"{deployment}: {branch}", history))
        for (deployment, branch, _), history in histories.items()
        if len(history) > 1
    ]


def _trend(title: str, history: Sequence[Entry]) -> Figure:
    """Chart these rows, oldest first. The line breaks where the held-out data changed."""
    times = []
    by_seed = []
    for entry in history:
        assert entry.finished and entry.scores, "only a kept run gives a row a score"
        times.append(entry.finished.timestamp())
        runs = entry.scores.scored
        by_seed.append([run.value for run in runs if run.value is not None])
    changed = [at for at in range(1, len(history)) if history[at].scale != history[at - 1].scale]
    breaks = [(times[at - 1] + times[at]) / 2 for at in changed]
    metric = str(runs[0].metric)
    series = mean_with_band(metric, 0, list(zip(times, by_seed, strict=True)))
    label = f"{metric}, {'lower' if runs[0].lower_is_better else 'higher'} is better"
    if series.band:
        label += f", {SPREAD}"
    return Figure(
        title,
        "finished (UTC)",
        label,
        [replace(series, dots=series.line)],
        x_is_time=True,
        breaks=breaks,
        break_label="the held-out data changed",
    )
