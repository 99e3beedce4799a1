"""Opens the workspace, a git revision, a named run, a sweep or an export folder as a `Version`."""

import functools
import shlex
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from kilnline.compare.causes import stale_stages
from kilnline.compare.revisions import find_commit, read_at
from kilnline.compare.standings import standings
from kilnline.compare.version import NEVER_RAN, MissingArtifact, StageState, Version
from kilnline.config.layers import AUTO, branch_layers
from kilnline.config.schema import dotted, value_at
from kilnline.core.errors import KilnlineError, listed
from kilnline.core.files import write_text
from kilnline.core.yaml_files import parse_yaml, read_yaml
from kilnline.export.folder import EXPORT, EXPORT_FILE
from kilnline.project.absent import absence_notes, current_fingerprints
from kilnline.project.cache import cache_folder, cached_files, made_with
from kilnline.project.fingerprint import Fingerprint, parse_fingerprint, read_fingerprint
from kilnline.project.kinds import KINDS, load_kind
from kilnline.project.layout import Layout
from kilnline.project.params import load_params
from kilnline.runs.records import RUN_FILE, RUNS, SWEEPS, WORKSPACE, read_record
from kilnline.runs.repository import open_repository, pipeline_stages
from kilnline.runs.results import kept_folder, without_seeds
from kilnline.runs.sweep import Sweep, find_sweep, list_sweeps

Read = Callable[[str], Any]  # a YAML file's content, or {} if there is no such file
ReadFingerprint = Callable[[str], Fingerprint | None]


def open_pair(root: Path, first: str, second: str, scratch: Path) -> tuple[Version, Version]:
    """Open both sides of a diff. Files of git revisions are put in `scratch`.

    Beside an export folder, the other side stands for its export of the same branch.
    """
    a = _open(root, first, scratch)
    b = _open(root, second, scratch)
    if not (a.data_hashes or b.data_hashes):
        return a, b
    export = a if a.data_hashes else b
    return _as_export(a, export), _as_export(b, export)


def _open(root: Path, name: str, scratch: Path) -> Version:
    folder = Path(name)
    if name == WORKSPACE:
        return _workspace(root)
    if (folder / EXPORT_FILE).is_file():
        return _export(folder, name)
    if (folder / RUN_FILE).is_file():
        return open_run(folder.resolve())
    is_run = (root / RUNS / name / RUN_FILE).is_file()
    commit = find_commit(root, name)
    if is_run and commit:
        raise KilnlineError(
            f"{name} is both a run and a git revision. Write {RUNS / name} or {name}^0."
        )
    if (is_run or commit) and (root / SWEEPS / name).is_dir():
        print(f"{name} is a sweep too. For that, write {SWEEPS / name}.", file=sys.stderr)
    if is_run:
        return open_run(root / RUNS / name)
    if commit:
        return _revision(root, name, commit, Path(tempfile.mkdtemp(dir=scratch)))
    sweep = find_sweep(root, name)
    if sweep:
        return open_best_group(root, sweep)
    if name == "HEAD":
        raise KilnlineError("there is no commit yet. Commit, or name two runs or export folders.")
    raise KilnlineError(
        f"{name} is no git revision, run or sweep (see `kilnline runs`) or export folder (one "
        f"with {EXPORT_FILE}), nor `{WORKSPACE}`. Check the name."
    )


def open_run(folder: Path) -> Version:
    record = read_record(folder)

    def locate(path: str) -> Path | None:
        if _output(record.stages, path) is None:
            return None
        if not (folder / path).exists():
            again = [word for override in record.overrides for word in ("--set", override)]
            raise MissingArtifact(record.name, path, shlex.join(["kilnline", "run", *again]))
        return folder / path

    return _from_files(
        record.name, _reader(folder), _fingerprint_reader(folder), record.stages, locate
    )


def open_with_its_seeds(root: Path, run: str) -> Version:
    """Open a kept run, together with those of its sweep that differ from it only in their seed."""
    for sweep in list_sweeps(root):
        for result in sweep.results:
            if result.run == run and result.group and kept_folder(root, result):
                seeds = [other for other in sweep.results if other.group == result.group]
                return open_best_group(root, replace(sweep, results=seeds))
    return open_run(root / RUNS / run)


def open_best_group(root: Path, sweep: Sweep) -> Version:
    """Open the group of seeds that scored best, in the first branch that the sweep varies."""
    varied = {key.partition(".")[0] for key in without_seeds(sweep.results[0].values)}
    branch = next((name for name in sweep.branches if name in varied), sweep.branches[0])
    found = standings(root, sweep, branch)
    groups = found.groups
    if not found.is_ranked and len(groups) > 1:
        raise KilnlineError(
            f"{sweep.name} has no best row, since the scores of its rows do not compare. Name one "
            f"of them: {listed([group.name for group in groups])}."
        )
    folders = {result.run: kept_folder(root, result) for result in groups[0].results}
    runs = [open_run(folder) for folder in folders.values() if folder]
    if not runs:
        raise KilnlineError(
            f"{sweep.name} has no run to compare: {listed([*folders])} failed or were "
            "deleted. Run it again; what is cached does not train again."
        )
    best = groups[0]
    rivals = max(1, sum(bool(group.scored) for group in groups))
    notes = []
    if len(groups) > 1:
        notes.append(f"{sweep.name} stands for {best.name}, the best of its {len(groups)} rows.")
    if rivals > 1:
        notes[0] += " Noise helps to choose a best, so the intervals are widened for that choice."
    if lost := [name for name, folder in folders.items() if not folder]:
        notes.append(f"{best.name} lacks {listed(lost)}, which failed or was deleted.")
    return replace(
        runs[0],
        label=best.name,
        repeats=tuple(runs[1:]),
        chosen_from=rivals,
        notes=tuple(notes),
    )


def _workspace(root: Path) -> Version:
    """Open the workspace with its inputs as they are now, which may be ahead of its outputs."""
    read = _reader(root)
    params = load_params(root)
    for note in absence_notes(params.branches.values()):
        print(note, file=sys.stderr)
    current = {
        Layout(Path(), name).fingerprint(stage).as_posix(): fingerprint
        for name, branch in params.branches.items()
        for stage, fingerprint in current_fingerprints(branch).items()
    }

    def locate(path: str) -> Path | None:
        if _output(locked, path) is None:
            return None
        if not (root / path).exists():
            raise MissingArtifact(WORKSPACE, path, f"dvc pull {path}")
        return root / path

    with open_repository(root) as repo:
        locked = read("dvc.lock").get("stages", {})
        version = _from_files(WORKSPACE, read, _fingerprint_reader(root), locked, locate)
        stages = {}
        for name, stage in pipeline_stages(repo).items():
            was = version.stages.get(name, NEVER_RAN)
            stages[name] = _present_state(stage, was, locked.get(name, {}), current)
    return replace(version, stages=stages)


def _present_state(
    stage: Any, was: StageState, entry: Mapping[str, Any], current: Mapping[str, Fingerprint]
) -> StageState:
    """Describe one of DVC's stages as it is now. `was` and `entry` are what dvc.lock says of it.

    `current` holds the fingerprints that `link` would write now, by their paths.
    """
    deps = [dep for dep in stage.deps if dep not in stage.params]
    inputs = _hashes([dep for dep in deps if dep.def_path not in current], was.inputs)
    if inputs.items() <= was.inputs.items():
        inputs = was.inputs  # DVC reruns nothing for a dependency that was only removed
    fingerprint = next((current[dep.def_path] for dep in deps if dep.def_path in current), None)
    outputs = _hashes(stage.outs, was.outputs) if was.outputs else {}
    command = str(stage.cmd)
    # With a fingerprint, only its hash in dvc.lock tells what the stage last ran on.
    is_stale = was.is_stale if fingerprint is None else not made_with(entry, fingerprint)
    is_stale |= command != was.command or inputs != was.inputs
    return StageState(command, was.sections, inputs, outputs, is_stale, fingerprint)


def _hashes(entries: list[Any], recorded: Mapping[str, Any]) -> dict[str, Any]:
    """Hash DVC's dependencies or outputs. An absent one is unchanged, as `dvc pull` brings it."""
    return {
        entry.def_path: entry.get_hash().value if entry.exists else recorded.get(entry.def_path)
        for entry in entries
    }


def _revision(root: Path, label: str, commit: str, scratch: Path) -> Version:
    @functools.cache
    def read(path: str) -> Any:
        return parse_yaml(read_at(root, commit, path) or "", f"{path} of {label}") or {}

    @functools.cache
    def locate(path: str) -> Path | None:
        output = _output(locked, path)
        if output is None:
            return None
        text = read_at(root, commit, path)
        if text is not None:  # metrics are in git
            write_text(scratch / path, text)
            return scratch / path
        files = cached_files(cache(), output)
        if files is None:
            if path.startswith("reports/"):  # a metric that was not committed; no fetch brings it
                return None
            raise MissingArtifact(label, path, f"dvc fetch --all-commits {path}")
        for name, stored in files.items():
            if name.is_absolute() or ".." in name.parts:
                raise KilnlineError(f"{path} of {label} lists {name}, outside the project.")
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).symlink_to(stored)
        return scratch / path

    cache = functools.cache(lambda: cache_folder(root))
    locked = read("dvc.lock").get("stages", {})

    def fingerprints(path: str) -> Fingerprint | None:
        return parse_fingerprint(read_at(root, commit, path) or "")

    return _from_files(label, read, fingerprints, locked, locate)


def _export(folder: Path, label: str) -> Version:
    manifest = EXPORT.read(folder / EXPORT_FILE)
    branch = manifest["branch"]
    params = dotted({"source": manifest["dataset"]["source"], **manifest["params"]}, branch)
    hashes = {f"data/{branch}/{name}": digest for name, digest in manifest["hashes"].items()}
    return Version(
        label=label,
        branches=[branch],
        params={key: value for key, value in params.items() if value is not None},
        stages={},
        # An export holds, side by side, the files of the outputs that it was made from.
        locate=lambda path: folder if path.startswith("data/") else None,
        data_hashes=hashes,
    )


def _as_export(version: Version, export: Version) -> Version:
    """Return the export of `version` that can be set beside the export folder `export`."""
    [kind] = export.branches  # an export records its kind, and not its branch's name
    branches = [
        name for name in version.branches if version.params.get(f"{name}.kind", name) == kind
    ]
    lies_in = Path(export.label).absolute().parent.name  # as in data/BRANCH/export
    if lies_in in branches:
        branches = [lies_in]
    if len(branches) > 1:
        raise KilnlineError(
            f"{version.label} has several {kind} exports: {listed(branches)}. Name the folder of "
            "the one that you mean, data/BRANCH/export."
        )
    folder = version.locate(f"data/{branches[0]}/export") if branches else None
    if folder is None:
        raise KilnlineError(
            f"{version.label} has no {kind} export. Compare two exports of the same branch."
        )
    return replace(
        _export(folder, version.label),
        repeats=tuple(_as_export(run, export) for run in version.repeats),
        chosen_from=version.chosen_from,
        notes=version.notes,
        is_out_of_date=f"evaluate@{branches[0]}" in stale_stages(version),
    )


def _from_files(
    label: str,
    read: Read,
    fingerprints: ReadFingerprint,
    locked: Mapping[str, Any],
    locate: Callable[[str], Path | None],
) -> Version:
    """Build a version from its params, presets and the stages of its dvc.lock.

    Nothing is validated, since an old revision need not fit this release's schema.
    """
    raw = read("params.yaml")
    branches = list(raw.get("branches") or [])
    params = {"preset": raw.get("preset"), "branches": branches}
    for branch in branches:
        params |= _branch_params(read, branch)
    stages = {}
    for name, entry in locked.items():
        branch = name.partition("@")[2]
        if branch not in branches and (branch in raw or f"link@{branch}" in locked):
            continue  # dvc.lock keeps the stages of branches that were switched off or renamed
        tracked, has_changed = _tracked_params(read, entry)
        for section, value in tracked.items():
            if section.partition(".")[0] not in branches:  # read by a user's own stage
                params |= dotted(value, section)
        state = _locked_state(name, locked, fingerprints)
        is_stale = state.is_stale or has_changed
        stages[name] = replace(state, sections=tuple(tracked), is_stale=is_stale)
    return Version(label, branches, params, stages, locate)


def _branch_params(read: Read, branch: str) -> dict[str, Any]:
    """Return a branch's block of params.yaml over its kind's preset, by dotted key."""
    raw = read("params.yaml")
    block = raw.get(branch) or {}
    kind = block.get("kind", branch)
    preset_name = raw.get("preset")
    preset = read(f"presets/{kind}.yaml").get(preset_name) or {}
    layers = [preset, block]
    if kind in KINDS:  # a run of another release may be of a kind that this one lacks
        settings = load_kind(kind).settings
        layers = [layer.values for layer in branch_layers(settings, preset_name, preset, block)]
    params: dict[str, Any] = {}
    for layer in layers:
        given = dotted(layer, branch)
        params |= {key: value for key, value in given.items() if value not in (AUTO, None)}
    return params


def _tracked_params(read: Read, entry: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
    """Return the present values of the params that a stage tracks, and whether any changed."""
    tracked = {}
    has_changed = False
    for file, values in entry.get("params", {}).items():
        for key, was in values.items():
            if PurePosixPath(file).parent.name == "presets":
                # Release 0.1 tracked sections. Take the same one of the preset chosen now.
                section = key.partition(".")[2]
                preset = read("params.yaml").get("preset")
                if section and was != value_at(read(file), f"{preset}.{section}"):
                    has_changed = True
                continue
            is_readable = file.endswith((".yaml", ".yml", ".json")) and read(file)
            now = value_at(read(file), key) if is_readable else was
            has_changed |= was != now
            tracked[key if file == "params.yaml" else f"{file}:{key}"] = now
    return tracked, has_changed


def _locked_state(
    name: str, locked: Mapping[str, Any], fingerprints: ReadFingerprint
) -> StageState:
    """Describe a stage by its entry in dvc.lock, apart from its params."""
    entry = locked[name]
    stage, _, branch = name.partition("@")
    used = {dep["path"]: dep.get("md5") for dep in entry.get("deps", [])}
    fingerprint_path = Layout(Path(), branch).fingerprint(stage).as_posix()
    fingerprint = None
    if fingerprint_path in used:
        del used[fingerprint_path]
        fingerprint = fingerprints(fingerprint_path)
    has_other_fingerprint = fingerprint is not None and not made_with(entry, fingerprint)
    # An earlier stage may have run again since this one did.
    inputs = {path: (_output(locked, path) or {}).get("md5", used[path]) for path in used}
    return StageState(
        command=str(entry["cmd"]),
        sections=(),
        inputs=inputs,
        outputs={out["path"]: out.get("md5") for out in entry.get("outs", [])},
        is_stale=has_other_fingerprint or inputs != used,
        fingerprint=fingerprint,
    )


def _reader(folder: Path) -> Read:
    @functools.cache
    def read(path: str) -> Any:
        if not (folder / path).exists():
            return {}
        return read_yaml(folder / path) or {}

    return read


def _fingerprint_reader(folder: Path) -> ReadFingerprint:
    return lambda path: read_fingerprint(folder / path)


def _output(locked: Mapping[str, Any], path: str) -> Any:
    """Return dvc.lock's entry for an output, or None if no stage has made it."""
    outputs = (out for entry in locked.values() for out in entry.get("outs", []))
    return next((out for out in outputs if out["path"] == path), None)
