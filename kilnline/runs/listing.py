"""Every kept run with its score and cost, as `kilnline runs` prints them."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kilnline.core.files import csv_text
from kilnline.core.formats import Format
from kilnline.project.layout import Layout
from kilnline.runs.records import RUNS, list_records
from kilnline.runs.results import run_results
from kilnline.runs.sweep import list_sweeps
from kilnline.scoring.evaluation import Table, read_evaluation
from kilnline.scoring.held_out import shared_examples
from kilnline.scoring.tables import escape_markdown, plain_table, titled_markdown

LISTING = Format("kilnline-runs", 1)
_SHOWN = (
    *("name", "finished", "deployment", "sweep", "branch", "metric", "score"),
    *("weights", "tokens", "flops", "overrides"),
)
_IN_DATA_ONLY = ("lower_is_better", "seed", "tokens_per_second", "train_seconds", "device")
_COMPARING = ("held_out", "shared_score")  # shown beside the score once they tell something
_HEADINGS = {
    "finished": "finished (UTC)",
    "flops": "FLOPs",
    "held_out": "held-out data",
    "shared_score": "on shared examples",
}


def listing(root: Path, form: str) -> str:
    """Return the runs as text, markdown, csv or json."""
    rows, notes = run_rows(root)
    if form == "json":
        return json.dumps(LISTING.stamp({"runs": rows, "notes": notes}), indent=1)
    for row in rows:
        row["overrides"] = " ".join(row["overrides"])
    if form == "csv":
        for note in notes:
            print(note, file=sys.stderr)
        return _as_csv(rows)
    table = _as_table(rows, is_across_data=bool(notes))
    if form == "markdown":
        return "\n\n".join([titled_markdown(table), *map(escape_markdown, notes)])
    return "\n\n".join([plain_table(table), *notes])


def run_rows(root: Path) -> tuple[list[dict[str, Any]], list[str]]:
    """Return a row for each branch of each run, oldest first, and notes on what compares."""
    rows = _rows(root)
    notes = _compare_across_data(root, rows)
    return rows, notes


def _as_csv(rows: list[dict[str, Any]]) -> str:
    keys = (*_SHOWN, *_IN_DATA_ONLY, *_COMPARING)
    extra = list(dict.fromkeys(name for row in rows for name in row["extra"]))
    cells = [[*map(row.get, keys), *map(row["extra"].get, extra)] for row in rows]
    return csv_text([*keys, *extra], cells).removesuffix("\n")


def _as_table(rows: list[dict[str, Any]], is_across_data: bool) -> Table:
    shown = list(_SHOWN)
    if is_across_data:
        comparing = [key for key in _COMPARING if any(row[key] is not None for row in rows)]
        after_score = shown.index("score") + 1
        shown[after_score:after_score] = comparing
    cells = []
    for row in rows:
        to_the_second = row["finished"][: len("YYYY-MM-DDThh:mm:ss")]
        row = row | {"finished": to_the_second.replace("T", " ")}
        cells.append([row[key] for key in shown])
    return Table(f"Runs in {RUNS}", [_HEADINGS.get(key, key) for key in shown], cells)


def _compare_across_data(root: Path, rows: list[dict[str, Any]]) -> list[str]:
    """Fill in `shared_score` where a branch's runs differ in their held-out data, and say so."""
    notes = []
    for branch in dict.fromkeys(row["branch"] for row in rows):
        scored = [row for row in rows if row["branch"] == branch and row["held_out"]]
        if len({row["held_out"] for row in scored}) < 2:
            continue
        folders = [Layout(root / RUNS / row["name"], branch).evaluation for row in scored]
        shared = shared_examples([read_evaluation(folder) for folder in folders])
        advice = "`kilnline diff A B` compares two runs on the examples that they share."
        if shared.can_rank:
            advice = f"Compare them by their {shared.label}."
            for row, score in zip(scored, shared.scores(), strict=True):
                row["shared_score"] = score
        notes.append(
            f"{branch}: These runs differ in their held-out data or in how it was scored. Where "
            f"they do, their scores do not compare. {advice}"
        )
    return notes


def _rows(root: Path) -> list[dict[str, Any]]:
    sweeps = {
        (result.run, result.finished): sweep.name
        for sweep in list_sweeps(root)
        for result in sweep.results
    }
    rows = []
    for record in list_records(root):
        for result in run_results(root / RUNS / record.name):
            known = asdict(result) | {
                "name": record.name,
                "deployment": record.deployment,
                "sweep": sweeps.get((record.name, record.finished)),
                "score": result.value,
                "shared_score": None,
                "overrides": record.overrides,
            }
            keys = (*_SHOWN, *_IN_DATA_ONLY, *_COMPARING, "extra")
            rows.append({key: known[key] for key in keys})
    return rows
