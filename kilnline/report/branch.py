"""One run's page, from its evaluation and export folders."""

import base64
from pathlib import Path
from typing import Any

from kilnline.engine.history import TRAINING, TRAINING_FILE
from kilnline.export.checks import checks_table, read_checks
from kilnline.export.folder import EXPORT, EXPORT_FILE, flattened
from kilnline.report.curves import expert_loads, training_curves
from kilnline.report.page import render_page
from kilnline.report.rollouts import packed_rollouts
from kilnline.scoring.evaluation import Cell, Table, read_evaluation


def branch_page(evaluation_folder: Path, export: Path) -> str:
    evaluation = read_evaluation(evaluation_folder)
    manifest, training = EXPORT.read(export / EXPORT_FILE), TRAINING.read(export / TRAINING_FILE)
    rollouts, checks = packed_rollouts(evaluation_folder), read_checks(export)
    pictures = [
        (picture.title, base64.b64encode((evaluation_folder / picture.file).read_bytes()).decode())
        for picture in evaluation.pictures
    ]
    return render_page(
        "branch.html",
        ["charts.js", "player.js"] if rollouts else ["charts.js"],
        title=f"kilnline {manifest['branch']} model",
        manifest=manifest,
        evaluation=evaluation,
        training=training,
        curves=training_curves(training),
        loads=expert_loads(training),
        rollouts=rollouts,
        pictures=pictures,
        checks=checks_table(checks) if checks else None,
        params=_by_section(flattened(manifest["params"])),
        counts=_counts(manifest["dataset"]["counts"]),
    )


def _by_section(params: dict[str, str]) -> dict[str, dict[str, str]]:
    sections: dict[str, dict[str, str]] = {}
    for key, value in params.items():
        section, _, name = key.partition(".")
        sections.setdefault(section, {})[name or section] = value
    return sections


def _counts(splits: dict[str, dict[str, Any]]) -> Table:
    groups = dict.fromkeys(group for counts in splits.values() for group in counts)
    rows: list[list[Cell]] = [
        [group, *(counts.get(group) for counts in splits.values())] for group in groups
    ]
    return Table("Examples", ["", *splits], rows)
