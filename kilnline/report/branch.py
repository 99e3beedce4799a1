"""One run's page, from its evaluation and export folders."""

import base64
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from markupsafe import Markup

from kilnline.config.runtime import RUN_MARK, RUN_VARIABLE
from kilnline.core.files import read_json, write_text
from kilnline.core.packages import describe_versions
from kilnline.engine.history import TRAINING, TRAINING_FILE, first_score
from kilnline.export.checks import checks_table, read_checks
from kilnline.export.folder import EXPORT, EXPORT_FILE, flattened
from kilnline.report.page import render_page
from kilnline.report.params import in_effect
from kilnline.report.rollouts import packed_rollouts
from kilnline.report.terms import explanations
from kilnline.scoring.evaluation import Cell, Chart, Table, read_evaluation
from kilnline.scoring.tables import score_summary

_LOAD = "expert_load/"  # how a mixture's logged figures start: expert_load/LAYER/EXPERT
_LAST_SHARE = 0.1  # of training, over which the experts' loads are shown
_NOTABLE_RISE = 0.005  # of the best validation loss; a flat curve wobbles by less


def write_report(evaluation_folder: Path, export: Path, reports: Path) -> None:
    # No dependency in dvc.yaml: any training that gave these weights describes them truly, and
    # one that gives them again should not make the report out of date.
    speed = read_json(reports / "speed.json") if (reports / "speed.json").is_file() else {}
    page = reports / "index.html"
    write_text(page, branch_page(evaluation_folder, export, speed, reports.name))
    if RUN_VARIABLE not in os.environ:  # a named run ends with the path of its own copy
        print(closing_words(reports.name, evaluation_folder, export))
        print(f"model:  {os.path.relpath(export)}\nreport: {os.path.relpath(page)}")


def closing_words(branch: str, evaluation_folder: Path, model: Path) -> str:
    """Return the top of the page as text for a terminal. `model` is a model folder or an export."""
    words = score_summary(branch, read_evaluation(evaluation_folder))
    file = model / TRAINING_FILE  # a clone may have pulled the scores alone
    note = file.exists() and overfitting_note(branch, TRAINING.read(file))
    return f"{words}\n{note}\n" if note else words


def branch_page(
    evaluation_folder: Path, export: Path, speed: Mapping[str, Any] | None = None, branch: str = ""
) -> str:
    """Render a branch's report. The export records only its kind, which is its name by default."""
    evaluation = read_evaluation(evaluation_folder)
    manifest = EXPORT.read(export / EXPORT_FILE)
    training = TRAINING.read(export / TRAINING_FILE)
    kind = manifest["branch"]
    branch = branch or kind
    rollouts = packed_rollouts(evaluation_folder)
    checks = read_checks(export)
    pictures = [
        (picture.title, base64.b64encode((evaluation_folder / picture.file).read_bytes()).decode())
        for picture in evaluation.pictures
    ]
    return render_page(
        "branch.html",
        ["charts.js", "player.js"] if rollouts else ["charts.js"],
        title=f"kilnline {branch} model",
        branch=branch,
        run_mark=Markup(RUN_MARK),
        manifest=manifest,
        evaluation=evaluation,
        training=training,
        facts=_facts(training, speed or {}),
        terms=explanations(kind, evaluation),
        overfitting=overfitting_note(branch, training),
        curves=training_curves(training),
        loads=expert_loads(training),
        rollouts=rollouts,
        pictures=pictures,
        checks=checks_table(checks) if checks else None,
        params=_by_section(flattened(in_effect(manifest["params"]))),
        versions=describe_versions(training.get("versions", {})),
        counts=_counts(manifest["dataset"]["counts"]),
    )


def _facts(training: Mapping[str, Any], speed: Mapping[str, Any]) -> dict[str, Cell]:
    facts = {name: training[name] for name in ("weights", "steps", "tokens")}
    facts |= {"FLOPs": float(training.get("flops") or 0), "device": speed.get("device")}
    if speed.get("seconds"):
        facts["training time"] = _duration(speed["seconds"])
    return {name: value for name, value in facts.items() if value}


def _duration(seconds: float) -> str:
    if seconds >= 2 * 3600:
        return f"{seconds / 3600:.3g} h"
    if seconds >= 2 * 60:
        return f"{seconds / 60:.3g} min"
    return f"{seconds:.3g} s"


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


def overfitting_note(branch: str, training: Mapping[str, Any]) -> str | None:
    """Return a note if validation ended worse than it once was, or an earlier step was kept."""
    measured = training["validation"]
    if not measured:
        return None
    best = min(measured, key=first_score)
    last = measured[-1]
    kept = training.get("kept_step") or last["step"]
    rise = first_score(last) - first_score(best)
    if kept == last["step"] and rise <= _NOTABLE_RISE * abs(first_score(best)):
        return None
    found = (
        f"Validation got worse towards the end: its loss was {first_score(best):.4g} at step "
        f"{best['step']:,}, and {first_score(last):.4g} at step {last['step']:,}."
    )
    if kept != last["step"]:
        return (
            f"{found} This model has the weights of step {kept:,}. That step was chosen on the "
            "validation data, which flatters its validation scores a little."
        )
    return (
        f"{found} This model has the last weights. Set {branch}.train.keep: best to keep the "
        "best ones, or train for less time or on more data."
    )


def training_curves(training: Mapping[str, Any]) -> list[Chart]:
    """Chart each logged figure, with the train and validation series that it has."""
    logs = {split: training[split] for split in ("train", "validation")}
    names = dict.fromkeys(name for log in logs.values() for entry in log for name in entry)
    charts = []
    for name in names:
        if name == "step" or name.startswith(_LOAD):
            continue
        known = {
            split: {entry["step"]: entry[name] for entry in log if name in entry}
            for split, log in logs.items()
        }
        steps = sorted({step for values in known.values() for step in values})
        series: dict[str, list[Any]] = {
            split: [values.get(step) for step in steps] for split, values in known.items() if values
        }
        label = name.replace("_", " ")
        charts.append(Chart(label.capitalize(), "step", label, steps, series))
    return charts


def expert_loads(training: Mapping[str, Any]) -> dict[str, list[float]]:
    """Return each expert's share of its layer's tokens over the last tenth of training."""
    count = max(1, round(_LAST_SHARE * len(training["train"])))
    entries = training["train"][-count:]
    loads: dict[tuple[int, ...], float] = {}
    for entry in entries:
        for name, load in entry.items():
            if name.startswith(_LOAD):
                place = tuple(map(int, name.split("/")[1:]))
                loads[place] = loads.get(place, 0) + load / len(entries)
    layers: dict[str, list[float]] = {}
    for (layer, _), load in sorted(loads.items()):
        layers.setdefault(f"layer {layer}", []).append(load)
    return layers
