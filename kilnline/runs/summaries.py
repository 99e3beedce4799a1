"""What the page of runs shows of each kept run, cached so that a thousand of them list quickly.

Parsing one run's params.yaml and evaluation takes longer than checking that a hundred runs' files
are unchanged. If the cache is deleted, damaged or from another release, the runs are read again.
"""

import json
import math
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from kilnline.config.layers import AUTO
from kilnline.config.schema import dotted
from kilnline.core.errors import KilnlineError, advice
from kilnline.core.files import read_json, write_text
from kilnline.core.locations import STATE
from kilnline.core.packages import own_version
from kilnline.core.yaml_files import read_yaml
from kilnline.engine.history import TRAINING_FILE
from kilnline.project.kinds import KINDS
from kilnline.runs.records import RUN_FILE, RUNS, read_record
from kilnline.runs.results import Result, run_results
from kilnline.scoring.evaluation import EVALUATION_FILE

SUMMARIES_FILE = STATE / "run-summaries.json"
# A file that is valid JSON of the wrong shape fails in any of these ways.
DAMAGE = (KilnlineError, OSError, LookupError, TypeError, ValueError, AttributeError)
_WITHOUT_EFFECT = ("version", "runtime")  # sections of params.yaml that change no result

Stamps = dict[str, list[int] | None]  # a file of the run -> its time and size, if it exists


@dataclass(frozen=True)
class Summary:
    name: str
    finished: str | None = None
    deployment: str | None = None
    overrides: list[str] = field(default_factory=list)
    params: dict[str, str] = field(default_factory=dict)  # see `chosen_params`
    results: list[Result] = field(default_factory=list)  # one for each branch
    reports: list[str] = field(default_factory=list)  # the branches that have one
    damage: str | None = None  # why the run cannot be read


def run_summaries(root: Path) -> list[Summary]:
    """Summarise every folder of a kept run. A damaged run is listed as such, and hides no other."""
    cached = _read_cache(root)
    current = {}
    summaries = []
    for name in kept_names(root):
        folder = root / RUNS / name
        stamps, summary = cached.get(name, ({}, None))
        if summary is None or _stamps(folder, stamps) != stamps:
            stamps, summary = _summarise(folder)
        if not summary.damage:
            current[name] = (stamps, summary)
        summaries.append(summary)
    if current != cached:
        _write_cache(root, current)
    return summaries


def kept_names(root: Path) -> list[str]:
    """Name the folders of kept runs. One whose name starts with a dot is still being written."""
    return sorted(folder.name for folder in (root / RUNS).glob("[!.]*/"))


def report_path(branch: str) -> str:
    """Return where a branch's report lies in a kept run."""
    return f"reports/{branch}/index.html"


def chosen_params(raw: Mapping[str, Any], branches: Collection[str]) -> dict[str, str]:
    """Return what a params.yaml sets that bears on these branches, as text by dotted key."""
    chosen = {}
    for section, values in raw.items():
        is_branch = section in KINDS or (isinstance(values, dict) and "kind" in values)
        if section in _WITHOUT_EFFECT or (is_branch and section not in branches):
            continue
        for key, value in dotted(values, str(section)).items():
            if value not in (None, AUTO):
                chosen[key] = _as_typed(value)
    return chosen


def describe_damage(error: Exception) -> str:
    """Word one of the errors in `DAMAGE`."""
    return advice(error) or f"one of its files is damaged ({error!r}). Restore or delete it."


def _as_typed(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer():  # so that 1.0 does not differ from 1
        value = int(value)
    return json.dumps(value, ensure_ascii=False, default=str)


def _summarise(folder: Path) -> tuple[Stamps, Summary]:
    finished = None
    try:
        record = read_record(folder)
        if datetime.fromisoformat(record.finished).tzinfo is None:
            raise ValueError(f"{record.finished} has no time zone")
        finished = record.finished
        stamps = _stamps(folder, _files_read(record.branches))
        results = run_results(folder)
        if not all(result.value is None or math.isfinite(result.value) for result in results):
            raise ValueError("a score is not a finite number")
        summary = Summary(
            name=record.name,
            finished=record.finished,
            deployment=record.deployment,
            overrides=record.overrides,
            params=chosen_params(read_yaml(folder / "params.yaml"), record.branches),
            results=results,
            reports=[branch for branch in record.branches if stamps[report_path(branch)]],
        )
    except DAMAGE as error:
        damage = describe_damage(error).replace(f"{folder}{os.sep}", "")
        return {}, Summary(folder.name, finished, damage=damage)
    return stamps, summary


def _files_read(branches: list[str]) -> list[str]:
    files = [RUN_FILE, "params.yaml"]
    for branch in branches:
        files.append(f"data/{branch}/evaluation/{EVALUATION_FILE}")
        files.append(f"data/{branch}/model/{TRAINING_FILE}")
        files.append(report_path(branch))
    return files


def _stamps(folder: Path, files: Collection[str]) -> Stamps:
    stamps: Stamps = dict.fromkeys(files)
    for file in files:
        with suppress(OSError):
            status = os.stat(f"{folder}/{file}")
            stamps[file] = [status.st_mtime_ns, status.st_size]
    return stamps


def _read_cache(root: Path) -> dict[str, tuple[Stamps, Summary]]:
    cached = {}
    try:
        stored = read_json(root / SUMMARIES_FILE)
        if stored["release"] != own_version():
            return {}
        for stamps, fields in stored["runs"]:
            results = [Result(**result) for result in fields.pop("results")]
            cached[fields["name"]] = (dict(stamps), Summary(**fields, results=results))
    except DAMAGE:
        return {}
    return cached


def _write_cache(root: Path, current: Mapping[str, tuple[Stamps, Summary]]) -> None:
    runs = [(stamps, asdict(summary)) for stamps, summary in current.values()]
    with suppress(OSError):  # the project may be somebody else's, or on a full disk
        write_text(root / SUMMARIES_FILE, json.dumps({"release": own_version(), "runs": runs}))
