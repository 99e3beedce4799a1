"""Kept runs as lists of flat dicts, which `pandas.DataFrame` and `csv.DictWriter` take."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kilnline.compare.causes import params_as_used
from kilnline.compare.sources import open_run
from kilnline.core.errors import KilnlineError
from kilnline.engine.history import TRAINING, TRAINING_FILE
from kilnline.project.layout import Layout
from kilnline.report.curves import tokens_at
from kilnline.runs.listing import run_rows
from kilnline.runs.records import RUNS
from kilnline.runs.results import kept_folder
from kilnline.runs.sweep import list_sweeps

Record = dict[str, Any]


def run_records(root: Path, names: Sequence[str]) -> list[Record]:
    """Return a record for each branch of each run: its row in `kilnline runs`, and its params."""
    records = []
    for row in _chosen_rows(root, names):
        extra = {f"extra.{name}": value for name, value in row.pop("extra").items()}
        params = params_as_used(open_run(root / RUNS / row["name"]))
        del params["branches"]
        records.append(row | extra | params)
    return records


def curve_records(root: Path, names: Sequence[str]) -> list[Record]:
    """Return a record for each step that a run logged, in training and in validation."""
    records = []
    for row in _chosen_rows(root, names):
        file = Layout(root / RUNS / row["name"], row["branch"]).model / TRAINING_FILE
        if not file.exists():  # the run stopped before training
            continue
        training = TRAINING.read(file)
        labels = {key: row[key] for key in ("name", "sweep", "group", "branch", "seed")}
        for split in ("train", "validation"):
            for entry in training[split]:
                place = {"step": entry["step"], "tokens": tokens_at(training, entry["step"])}
                records.append(labels | {"split": split} | place | entry)
    return records


def _chosen_rows(root: Path, names: Sequence[str]) -> list[Record]:
    """Return the rows of these runs, sweeps and groups of seeds, or without names, all rows."""
    groups = {
        result.run: result.group
        for sweep in list_sweeps(root)
        for result in sweep.results
        if kept_folder(root, result)
    }
    rows, _ = run_rows(root)
    for row in rows:
        row["group"] = groups.get(row["name"]) or row["name"]
        row["overrides"] = " ".join(row["overrides"])
    known = {name for row in rows for name in _names_of(row)}
    for name in names:
        if name not in known:
            raise KilnlineError(
                f"{root} keeps no run, sweep or group named {name!r}. `list_runs()` gives them all."
            )
    return [row for row in rows if not names or _names_of(row) & set(names)]


def _names_of(row: Record) -> set[str]:
    return {row["name"], row["group"], row["sweep"]} - {None}
