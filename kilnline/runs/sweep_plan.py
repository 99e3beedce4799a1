"""What an unfinished sweep was asked to do, so that the same command can go on with it."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from kilnline.core.formats import Format
from kilnline.core.hashes import output_hash
from kilnline.core.locations import outputs_behind
from kilnline.project.branch import STAGES
from kilnline.project.dependencies import named_paths, path_hashes, stage_code
from kilnline.runs.records import RUN_FILE, RUNS, SWEEPS, free_name, read_record
from kilnline.runs.request import Request
from kilnline.runs.run import Run, prepare

PLAN = Format("kilnline-sweep-plan", 1)
PLAN_FILE = "unfinished.json"  # it is removed once every run has succeeded


@dataclass(frozen=True)
class StoredPlan:
    command: dict[str, Any]
    inputs: dict[str, str]  # `inputs_digest` of each run, by name

    def write(self, root: Path, name: str) -> None:
        PLAN.write(plan_file(root, name), asdict(self))

    def is_kept(self, root: Path, request: Request) -> bool:
        """Whether the sweep has made this run already."""
        folder = root / RUNS / request.name
        if request.name not in self.inputs or not (folder / RUN_FILE).is_file():
            return False
        return read_record(folder).overrides == list(request.overrides)

    def is_current(self, root: Path, request: Request) -> bool:
        """Whether that run would read the same now. If not, new runs do not compare with it."""
        with prepare(root, replace(request, name=free_name(root)), lambda _: None) as run:
            return inputs_digest(run) == self.inputs[request.name]


def plan_file(root: Path, name: str) -> Path:
    return root / SWEEPS / name / PLAN_FILE


def command_of(base: Request, points: Sequence[dict[str, str]], seeds: int) -> dict[str, Any]:
    """Return all of a sweep's request but its name, as plain data."""
    return {
        "overrides": list(base.overrides),
        "target": base.target or None,
        "force": base.force,
        "points": list(points),
        "seeds": seeds,
    }


def read_plan(root: Path, name: str, command: dict[str, Any]) -> StoredPlan | None:
    """Read the plan of the sweep of this name, if this very command left it unfinished."""
    if not plan_file(root, name).is_file():
        return None
    stored = PLAN.read(plan_file(root, name))
    return StoredPlan(command, stored["inputs"]) if stored["command"] == command else None


def inputs_digest(run: Run) -> str:
    """Hash all that a prepared run's stages will read, apart from each other's results.

    The fingerprints are among those files, and they cover the code and the sources.
    """
    nodes = run.graph.values()
    made = [path for node in nodes for path in node.outputs if path.name != "fingerprints"]
    read = {Path("dvc.yaml"), *(path for node in nodes for path in node.inputs)}
    given = [path for path in read if not any(map(path.is_relative_to, made))]
    hashes: dict[str, Any] = {str(path): output_hash(run.folder / path) for path in given}
    hashes.pop("params.yaml", None)
    for branch in run.params.branches:
        link = run.graph.get(f"link@{branch}")
        if link and link.always_runs:
            hashes |= _before_linking(run, branch)
    # Neither `runtime` nor the block of a branch that is switched off changes a result.
    used = {"version", "preset", "branches", "user", *run.params.branches}
    params = {key: value for key, value in run.params.raw.items() if key in used}
    text = json.dumps([hashes, params], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _before_linking(run: Run, name: str) -> dict[str, Any]:
    """Hash what is known so far of a branch whose source another stage has yet to make."""
    branch = run.params.branches[name]
    paths = branch.paths
    known: dict[Path, Any] = {paths.pins: output_hash(paths.pins)}
    for stage in STAGES:
        hashes = stage_code(branch, stage)
        for named in named_paths(branch, stage):
            if not outputs_behind(run.root, named.location):
                hashes |= path_hashes(named, stage)
        known[paths.fingerprint(stage)] = hashes
    return {str(path.relative_to(run.folder)): value for path, value in known.items()}
