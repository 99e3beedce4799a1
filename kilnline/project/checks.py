"""The checks that a project must pass before any work starts."""

import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kilnline.config.schema import dotted, value_at
from kilnline.core.errors import KilnlineError, listed
from kilnline.core.hashes import remembering
from kilnline.core.locations import (
    SAVED_STEPS,
    absence,
    is_absent,
    local_path,
    missing_model,
    origin,
    outputs_behind,
)
from kilnline.core.plugins import is_plugin, require_plugin
from kilnline.project.absent import with_present_data
from kilnline.project.branch import STAGES, Branch
from kilnline.project.cache import locked_stages, made_with
from kilnline.project.dependencies import NamedPath, named_paths, stage_params
from kilnline.project.fingerprint import read_fingerprint
from kilnline.project.layout import Layout
from kilnline.project.params import Params, check_switched_off, load_params


def check_project(root: Path, overrides: Iterable[str] = ()) -> Params:
    """Return the params if they are valid and their files and plug-ins are there.

    No data is read, and no plug-in is run.
    """
    overrides = tuple(overrides)
    params = load_params(root, overrides)
    _check_switched_off_blocks(params)
    is_workspace = not overrides and root.resolve() == origin().resolve()
    # A run with overrides writes elsewhere, so it can start from the workspace's model.
    model_writers = list(params.branches) if is_workspace else []
    for branch in params.branches.values():
        for stage in STAGES:
            _require_plugins(branch, stage)
            for named in named_paths(branch, stage):
                if named.model and branch.after:
                    _require_saved_step(named, params.branches[branch.after])
                elif named.model:
                    _require_apart(named, model_writers)
                elif not named.model and not named.endings:  # no stage writes images to lead to
                    _require_apart(named, [branch.name])
            if not reads_produced(branch, stage):  # `link` checks once that has been made
                require_paths(branch, stage, params.raw)
        if branch.kind.check_params:
            branch.kind.check_params(branch)
    return params


def _require_saved_step(named: NamedPath, earlier: Branch[Any]) -> None:
    """Refuse BRANCH@STEP now, and not after training, if that branch would not keep the step."""
    folder = Path(named.location)
    if folder.parent.name != SAVED_STEPS or not folder.name.isdecimal():
        return
    step = int(folder.name)
    every = earlier.settings.train.save_every
    if not every or not step or step % every:
        raise KilnlineError(
            f"{named.key}: {earlier.name} keeps no model at step {step}. Give a step of 1 or more, "
            f"and set {earlier.name}.train.save_every to a number that divides it."
        )


def reads_produced(branch: Branch[Any], stage: str) -> bool:
    """Whether the stage reads what another branch, or one of the user's own stages, makes."""
    return any(
        (named.model and branch.after) or outputs_behind(origin(), named.location)
        for named in named_paths(branch, stage)
    )


def require_paths(branch: Branch[Any], stage: str, raw: Any) -> None:
    """Refuse a stage that would have to run without its files.

    DVC deletes a stage's result before it runs the stage, so this must stop it first.
    """
    for named in named_paths(branch, stage):
        if is_absent(named.location):
            _require_up_to_date(branch, stage, named, raw)
        elif named.model and not branch.kind.takes_bare_weights:
            config = Path(local_path(named.location) or "", "config.json")
            if not config.is_file():
                raise _missing_model(branch, named)


def _check_switched_off_blocks(params: Params) -> None:
    """A block that has passed is remembered, so that a run need not load its kind."""

    def check(name: str) -> str:
        check_switched_off(params, name)
        return "passed"

    with remembering(b"switched-off blocks") as answer:
        for name in params.switched_off:
            answer(repr((name, params.raw.get(name))).encode(), functools.partial(check, name))


def _require_up_to_date(branch: Branch[Any], stage: str, named: NamedPath, raw: Any) -> None:
    """A path may be absent, as in a clone, for as long as its stage's recorded result holds."""
    last = read_fingerprint(branch.paths.fingerprint(stage))
    now = stage_params(branch, stage)
    locked = locked_stages(branch.paths.root).get(f"{stage}@{branch.name}", {})
    missing = f"{named.key}: {named.model or named.location!r} {absence(named.location)}"
    if not last or last.params.get(named.key) != now[named.key] or not made_with(locked, last):
        if named.model:
            raise _missing_model(branch, named)
        others = ", builtin or hf://OWNER/NAME" if named.key.endswith(".source") else ""
        raise KilnlineError(f"{missing}. Give the path of your data{others}.")

    # DVC also compares the params as they are written, where `auto` differs from its value.
    written_then = locked.get("params", {}).get("params.yaml", {})
    written_now = {section: value_at(raw, section) for section in written_then}
    keys = _differing(last.params, now) + _differing(dotted(written_then), dotted(written_now))
    changed = keys[:1] or last.changes(with_present_data(last, branch, stage))
    if changed:
        raise KilnlineError(
            f"{missing}, so {stage}@{branch.name} cannot run again for the change to "
            f"{listed(changed)}. Put the data there, or undo that change."
        )


def _differing(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [key for key in old | new if key not in old or key not in new or old[key] != new[key]]


def _missing_model(branch: Branch[Any], named: NamedPath) -> KilnlineError:
    return KilnlineError(f"{named.key}: {missing_model(named.model or '', branch.kind.start_kind)}")


def _require_plugins(branch: Branch[Any], stage: str) -> None:
    values = stage_params(branch, stage)
    for name in filter(is_plugin, branch.settings.modules().get(stage, ())):
        for key, value in values.items():
            if name == value or (isinstance(value, list) and name in value):
                require_plugin(branch.paths.root, name, key)


def _require_apart(named: NamedPath, writers: Iterable[str]) -> None:
    """Refuse an input that overlaps an output of these branches, which DVC would delete."""
    source = Path(os.path.realpath(local_path(named.location) or ""))
    fix = "Move or copy the data to a folder of its own."
    if named.model:
        fix = "Copy the model elsewhere, or make it with `kilnline run --name NAME` and give NAME."
    for writer in writers:
        paths = Layout(origin().resolve(), writer)
        for output in (*paths.cached, paths.fingerprints, paths.reports):
            if output.is_relative_to(source) or source.is_relative_to(output):
                raise KilnlineError(
                    f"{named.key}: {named.model or named.location!r} overlaps "
                    f"{output.relative_to(paths.root)}, which the pipeline writes. {fix}"
                )
