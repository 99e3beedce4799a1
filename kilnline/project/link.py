"""The link stage, which runs every time: `python -m kilnline.project.link BRANCH`.

It checks the whole project before any work starts, and writes the other stages' fingerprints.
"""

import argparse
import gc
import importlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from kilnline.branches.agent.settings import SMALL_CONTEXT
from kilnline.config.runtime import RUN_VARIABLE, Runtime
from kilnline.config.schema import dotted, value_at
from kilnline.core.errors import KilnlineError, listed, run_reporting_errors
from kilnline.core.files import read_json
from kilnline.core.locations import (
    absence,
    is_absent,
    local_path,
    missing_model,
    origin,
    outputs_behind,
)
from kilnline.core.packages import own_version, switch_off_telemetry
from kilnline.core.plugins import is_plugin, require_plugin
from kilnline.core.user_stages import PIPELINE_FILE
from kilnline.project.cache import cache_folder, locked_stages, made_with, repair_objects
from kilnline.project.fingerprint import (
    STAGES,
    Fingerprint,
    NamedPath,
    absent_paths,
    model_branch,
    named_paths,
    path_hashes,
    read_fingerprint,
    stage_code,
    stage_params,
    take_fingerprint,
)
from kilnline.project.layout import PIN_FILE, Layout
from kilnline.project.params import BRANCHES, Params, load_params
from kilnline.project.pins import Pins, write_pins
from kilnline.project.producers import (
    complete_folders,
    produced_inputs,
    reproduce,
    require_produced,
)
from kilnline.project.remotes import current_pins, reading_pinned, stage_pins
from kilnline.project.upgrade import remove_stand_ins


def check_project(root: Path, overrides: Iterable[str] = ()) -> Params:
    """Valid params, whose files and plug-ins are there. No data is read, and no plug-in is run."""
    overrides = tuple(overrides)
    params = load_params(root, overrides)
    is_workspace = not overrides and root.resolve() == origin().resolve()
    for branch, settings in params.branches.items():
        paths = Layout(root, branch)
        for stage in STAGES:
            _require_plugins(paths, stage, settings)
            for named in named_paths(paths, stage, settings):
                # A run with overrides writes elsewhere, so it can start from the workspace's model.
                writers = [*params.branches] * is_workspace if named.model else [branch]
                if not named.endings:  # no stage writes such files
                    _require_apart(named, writers)
            if not _reads_produced(paths, stage, settings):  # `link` checks once that is made
                _require_paths(paths, stage, settings, params.raw)
        _require_options(paths, settings)
    return params


def current_fingerprints(
    paths: Layout, settings: Any, pins: Pins | None = None
) -> dict[str, Fingerprint]:
    """A stage that lacks some data cannot run again, so it keeps the fingerprint of its result.

    The data that is there still counts as it is now, so that a change to it shows.
    """
    found = {}
    for stage in STAGES:
        last = absent_paths(paths, stage, settings) and read_fingerprint(paths.fingerprint(stage))
        if last:
            found[stage] = _with_present_data(last, paths, stage, settings)
        else:
            found[stage] = take_fingerprint(paths, stage, settings, pins)
    return found


def _with_present_data(last: Fingerprint, paths: Layout, stage: str, settings: Any) -> Fingerprint:
    named = named_paths(paths, stage, settings)
    absent = [path for path in named if is_absent(path.location)]
    present = [path for path in named if path not in absent]

    def is_kept(name: str) -> bool:
        return "://" in name or _lies_in(name, absent) or not _lies_in(name, present)

    data = {name: digest for name, digest in last.data.items() if is_kept(name)}
    for path in present:
        data |= path_hashes(path, stage)
    return last if data == last.data else replace(last, data=data)


def _lies_in(name: str, named: Iterable[NamedPath]) -> bool:
    return any(PurePosixPath(name).is_relative_to(path.location) for path in named)


def write_fingerprints(paths: Layout, settings: Any) -> bool:
    """Return whether any of them changed."""
    current = current_fingerprints(paths, settings)
    changed = [one.write(paths.fingerprint(stage)) for stage, one in current.items()]
    return any(changed)


def absence_notes(root: Path, params: Params, branches: Iterable[str] = ()) -> list[str]:
    """What one of the user's stages makes is left out, since a run would make it."""
    return [
        note
        for branch in branches or params.branches
        for location, note in _absences(Layout(root, branch), params.branches[branch])
        if not outputs_behind(root, location)
    ]


def _absences(paths: Layout, settings: Any) -> Iterator[tuple[str, str]]:
    """Each absent path, with what to say of it."""
    for stage in STAGES:
        for key, location in absent_paths(paths, stage, settings).items():
            note = f"{key}: {location} is absent here, so {stage}@{paths.branch} keeps its result"
            last = read_fingerprint(paths.fingerprint(stage))
            is_old = last and last.code != stage_code(paths, stage, settings)
            yield location, f"{note}, although its code has changed." if is_old else f"{note}."


def link(root: Path, branch: str) -> None:
    params = check_project(root)
    if branch not in params.branches:
        raise KilnlineError(f"branches: {branch} is switched off. Add it in params.yaml.")
    paths, settings = Layout(root, branch), params.branches[branch]
    # `kilnline run` has asked the Hub already, and has run the stages of dvc.yaml that come first.
    if RUN_VARIABLE in os.environ:
        produced = produced_inputs(origin(), branch, settings)
        reproduce(origin(), branch, [out for out in produced if out.file != PIPELINE_FILE])
    else:
        reproduce(root, branch, produced_inputs(root, branch, settings))
        write_pins(paths.pins, current_pins(paths, settings, params.runtime))
    complete_folders(paths, settings)
    require_produced(paths, settings)
    for stage in STAGES:
        if _reads_produced(paths, stage, settings):
            _require_paths(paths, stage, settings, params.raw)
    has_changed = write_fingerprints(paths, settings)
    _require_exportable(paths, settings, params.runtime)
    notes = [note for _, note in _absences(paths, settings)]
    for note in notes + (_pin_notes(root) if has_changed else []):
        print(note, file=sys.stderr)
    # DVC is about to take objects from its cache, and would not notice damage. Finding that cache
    # takes longer than all of the above, so a run with nothing to do is spared it.
    if "DVC_STAGE" in os.environ and (has_changed or not all(map(Path.exists, paths.cached))):
        own = [one for name, one in locked_stages(root).items() if name.endswith(f"@{branch}")]
        outputs = [output for stage in own for output in stage.get("outs", [])]
        if outputs:
            repair_objects(root, cache_folder(root), outputs, trust_unchanged=True)


def _reads_produced(paths: Layout, stage: str, settings: Any) -> bool:
    named = named_paths(paths, stage, settings)
    return any(outputs_behind(origin(), path.location) for path in named)


def _require_plugins(paths: Layout, stage: str, settings: Any) -> None:
    values = stage_params(paths, stage, settings)
    for name in filter(is_plugin, settings.modules().get(stage, ())):
        for key, value in values.items():
            if name in (value if isinstance(value, list) else [value]):
                require_plugin(paths.root, name, key)


def _require_apart(named: NamedPath, branches: Iterable[str]) -> None:
    source = Path(os.path.realpath(local_path(named.location) or ""))
    fix = "Move or copy the data to a folder of its own."
    if named.model:
        fix = "Copy the model elsewhere, or make it with `kilnline run --name NAME` and give NAME."
    for own in (Layout(origin().resolve(), branch) for branch in branches):
        for output in (*own.cached, own.fingerprints, own.reports):
            if output.is_relative_to(source) or source.is_relative_to(output):
                raise KilnlineError(
                    f"{named.key}: {named.model or named.location!r} overlaps "
                    f"{output.relative_to(own.root)}, which the pipeline writes. {fix}"
                )


def _require_paths(paths: Layout, stage: str, settings: Any, raw: Any) -> None:
    """DVC deletes a stage's result before it runs the stage, so this must stop it first."""
    for key, location, model, _ in named_paths(paths, stage, settings):
        if not is_absent(location):
            needs_config = paths.branch != "mae"  # the MAE also takes bare weights
            config = Path(local_path(location) or "", "config.json")
            if model and needs_config and not config.is_file():
                raise KilnlineError(f"{key}: {missing_model(model, model_branch(paths.branch))}")
            continue
        last, now = read_fingerprint(paths.fingerprint(stage)), stage_params(paths, stage, settings)
        locked = locked_stages(paths.root).get(f"{stage}@{paths.branch}", {})
        missing = f"{key}: {model or location!r} {absence(location)}"
        if not last or last.params.get(key) != now[key] or not made_with(locked, last):
            if model:
                raise KilnlineError(f"{key}: {missing_model(model, model_branch(paths.branch))}")
            others = ", builtin or hf://OWNER/NAME" * key.endswith(".source")
            raise KilnlineError(f"{missing}. Give the path of your data{others}.")
        typed = locked.get("params", {}).get("params.yaml", {})
        sides = [
            (last.params, now),
            (dotted(typed), dotted({section: value_at(raw, section) for section in typed})),
        ]
        changed = [name for a, b in sides for name in a | b if a.get(name, ...) != b.get(name, ...)]
        changed = changed[:1] or last.changes(_with_present_data(last, paths, stage, settings))
        if changed:
            raise KilnlineError(
                f"{missing}, so {stage}@{paths.branch} cannot run again for the change to "
                f"{listed(changed)}. Put the data there, or undo that change."
            )


def _require_options(paths: Layout, settings: Any) -> None:
    """Only transformers knows its keys. That import takes seconds, so it is for new values only."""
    model = settings.model
    if not getattr(model, "options", None):
        return
    if is_agent := paths.branch == "agent":
        model = replace(model.small_policy(), checkpoint=model.chat_model)
    if is_plugin(model.architecture) or model.checkpoint:
        return
    last = read_fingerprint(paths.fingerprint("train"))
    sides = (last.params if last else {}, stage_params(paths, "train", settings))
    old, new = ({key: one[key] for key in one if ".model." in key} for one in sides)
    if old != new:
        check = importlib.import_module("kilnline.lm.models").checked_config
        block_size = SMALL_CONTEXT if is_agent else settings.tokenize.block_size
        check(model, block_size, f"{paths.branch}.model")


def _require_exportable(paths: Layout, settings: Any, runtime: Runtime) -> None:
    """Only a checkpoint's own files tell. For a Hub model, the small ones are fetched."""
    name, key = getattr(settings.model, "checkpoint", None), f"{paths.branch}.model.checkpoint"
    is_due = name and settings.export.formats and paths.branch in ("text", "physics")
    if is_due and key not in absent_paths(paths, "train", settings):
        find_model = importlib.import_module("kilnline.lm.locate").find_model
        pins = stage_pins(paths, "train", settings, runtime)
        with reading_pinned(paths, "train", settings, pins):
            folder = find_model(name, paths.branch, key, weights=()).folder
        family_of = importlib.import_module("kilnline.lm.settings").family_of
        family = family_of(read_json(folder / "config.json"))
        settings.export.require_support_for(folder, family, paths.branch)


def _pin_notes(root: Path) -> list[str]:
    text = (root / PIN_FILE).read_text("utf-8", "replace") if (root / PIN_FILE).is_file() else ""
    pinned = re.search(r"^kilnline==(\S+)", text, re.MULTILINE)
    if not pinned or pinned[1] == own_version():
        return []
    return [
        f"{PIN_FILE} pins kilnline {pinned[1]}, but this is {own_version()}. Stages whose code "
        "differs run again. To keep this version, delete that file and run `kilnline init .`."
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m kilnline.project.link", description=__doc__)
    parser.add_argument("branch", choices=BRANCHES)
    chosen = parser.parse_args().branch
    switch_off_telemetry()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

    def run() -> None:
        remove_stand_ins(Path.cwd())
        link(Path.cwd(), chosen)

    gc.disable()  # syntax trees are many small objects, and this process is short
    sys.exit(run_reporting_errors(run))
