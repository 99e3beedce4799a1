"""Finished runs, kept by name in .kilnline/runs with the layout of a project."""

import os
import re
import secrets
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from kilnline.config.runtime import RUN_MARK
from kilnline.core.errors import KilnlineError
from kilnline.core.files import atomic_folder, write_text
from kilnline.core.formats import Format
from kilnline.core.locations import RUNS, STATE
from kilnline.core.packages import versions
from kilnline.engine.history import TRAINING, TRAINING_FILE
from kilnline.project.cache import cached_files
from kilnline.project.layout import Layout
from kilnline.project.retention import tidy
from kilnline.runs.graph import Graph

RUN = Format("kilnline-run", 1)
RUN_FILE = "run.json"
SWEEPS = STATE / "sweeps"
WORKSPACE = "workspace"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")
_LONGEST_WISH = 80  # which leaves room for a suffix


@dataclass(frozen=True)
class Record:
    name: str
    finished: str  # ISO 8601, in UTC
    deployment: str | None
    overrides: list[str]
    branches: list[str]
    ran: list[str]  # the other stages came from the cache
    stages: dict[str, Any]  # their entries in dvc.lock


def is_valid_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None and name != WORKSPACE


def check_spelling(name: str) -> None:
    if not is_valid_name(name):
        raise KilnlineError(
            f"{name!r} cannot name a run. Use up to 100 letters, digits, dots, dashes and "
            f"underscores, and not {WORKSPACE!r}."
        )


def check_name(root: Path, name: str) -> None:
    check_spelling(name)
    if (root / RUNS / name).exists():
        raise KilnlineError(
            f"a run named {name} exists. Choose another name, or delete {RUNS / name}."
        )


def free_name(root: Path, wish: str = "") -> str:
    """Return the nearest valid name that no run or sweep has. Without a wish, it is the time."""
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", wish).strip("_.-")[:_LONGEST_WISH]
    is_taken = any((root / folder / name).exists() for folder in (RUNS, SWEEPS))
    if name and name != WORKSPACE and not is_taken:
        return name
    stem = name or datetime.now(UTC).strftime("%Y%m%d-%H%M%S")
    return f"{stem}-{secrets.token_hex(2)}"


def keep(root: Path, folder: Path, cache: Path, graph: Graph, record: Record) -> Path:
    """Store the run that finished in `folder` under its name, and return where it now lies."""
    check_name(root, record.name)
    with atomic_folder(root / RUNS / record.name) as kept:
        _keep_outputs(folder, cache, graph, record, kept)
        for branch in record.branches:
            _name_report(kept / "reports" / branch / "index.html", record.name)
        shutil.copyfile(folder / "params.yaml", kept / "params.yaml")
        shutil.copytree(folder / "presets", kept / "presets")
        RUN.write(kept / RUN_FILE, {"versions": _made_with(kept, record), **asdict(record)})
    for branch in record.branches:
        tidy(root, branch)  # the run owns its checkpoints from now on
    return root / RUNS / record.name


def _keep_outputs(folder: Path, cache: Path, graph: Graph, record: Record, kept: Path) -> None:
    """Link the cached outputs, and copy the others.

    Hard links to the cache's objects take no space, and `dvc gc` cannot reach them.
    """
    uncached = {path for node in graph.values() for path in node.uncached}
    declared = {path for node in graph.values() for path in node.outputs}
    outputs = [output for stage in record.stages.values() for output in stage.get("outs", [])]
    for output in outputs:
        path = Path(output["path"])
        if path not in declared:
            continue
        files = None if path in uncached else cached_files(cache, output)
        (kept / path).parent.mkdir(parents=True, exist_ok=True)
        if files is not None:
            _link(files, kept)
        elif (folder / path).is_dir():
            shutil.copytree(folder / path, kept / path)
        else:
            shutil.copyfile(folder / path, kept / path)


def _made_with(kept: Path, record: Record) -> dict[str, str]:
    """Return the versions that trained the run's models, which may have come from the cache."""
    used: dict[str, list[str]] = {}
    for branch in record.branches:
        file = Layout(kept, branch).model / TRAINING_FILE
        if file.is_file():
            for library, text in TRAINING.read(file).get("versions", {}).items():
                used.setdefault(library, []).extend(text.split(" and "))
    return versions() | {library: " and ".join(dict.fromkeys(used[library])) for library in used}


def _name_report(page: Path, name: str) -> None:
    """Write the run's name into its copy of the page. Valid names need no escaping.

    The cached page cannot hold a name, since runs share it.
    """
    if not page.is_file():
        return
    text = page.read_text("utf-8", "replace")
    if RUN_MARK in text:
        text = text.replace("<title>", f"<title>{name}: ", 1)
        write_text(page, text.replace(RUN_MARK, f" of run {name}", 1))


def _link(files: Mapping[Path, Path], kept: Path) -> None:
    for path, stored in files.items():
        (kept / path).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(stored, kept / path)
        except OSError:  # the cache is on another disk
            shutil.copyfile(stored, kept / path)


def read_record(folder: Path) -> Record:
    """Read a kept run. Its folder gives its name, so that renaming the folder renames the run."""
    stored = RUN.read(folder / RUN_FILE)
    stored["name"] = folder.name
    return Record(**{field.name: stored[field.name] for field in fields(Record)})


def list_records(root: Path) -> list[Record]:
    """Return the project's kept runs, oldest first."""
    files = (root / RUNS).glob(f"[!.]*/{RUN_FILE}")
    records = [read_record(file.parent) for file in files]
    return sorted(records, key=lambda record: record.finished)
