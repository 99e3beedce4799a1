"""Which params, code and data differ, and so which stages do."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, Literal

from kilnline.compare.version import NEVER_RAN, MissingArtifact, StageState, Version
from kilnline.config.schema import dotted
from kilnline.engine.history import TRAINING, TRAINING_FILE
from kilnline.project.branch import STAGES
from kilnline.report.params import in_effect
from kilnline.runs.records import WORKSPACE

_CODE_FOLDERS = ("kilnline/", "tasks/")
# The folders of code and the links to data that a dvc.lock of release 0.1 lists as dependencies.
_DEPENDENCY_OF_0_1 = re.compile(r"(kilnline|tasks|flows)(/.*)?|data/links/.*|data/[^/]+/linked")
ITS_COMMAND = "its command"  # a reason why a stage differs
ChangedPaths = dict[str, Literal["code", "data"]]


@dataclass(frozen=True)
class Change:
    name: str
    a: Any
    b: Any


@dataclass(frozen=True)
class InputChange:
    path: str
    kind: Literal["code", "data"]


@dataclass(frozen=True)
class StageChange:
    stage: str
    outputs: Literal["differ", "same", "out of date", "only in a", "only in b"]
    because: list[str]  # params, paths and earlier stages


def changed_values(a: dict[str, Any], b: dict[str, Any]) -> list[Change]:
    return [Change(key, a.get(key), b.get(key)) for key in a | b if a.get(key) != b.get(key)]


def changed_params(a: Version, b: Version) -> list[Change]:
    """Compare the values that were used, since `auto` can differ from `auto`."""
    old = params_as_used(a)
    new = params_as_used(b)
    # A default that only one side recorded is not known to differ.
    known = a.all_params.keys() | b.all_params.keys() | (old.keys() & new.keys())
    return [change for change in changed_values(old, new) if change.name in known]


def params_as_used(version: Version) -> dict[str, Any]:
    """Return the params that were set, and then the recorded values of those that were not."""
    params = version.all_params
    for key, value in _recorded_params(version).items():
        params.setdefault(key, value)
    return params


def _recorded_params(version: Version) -> dict[str, Any]:
    """Return what `auto` and absent keys came to, as far as up-to-date stages recorded it."""
    recorded: dict[str, Any] = {}
    for stage in version.stages.values():
        # Only the workspace's fingerprints are taken afresh.
        if stage.fingerprint and (version.label == WORKSPACE or not stage.is_stale):
            recorded |= stage.fingerprint.params
    for branch in version.branches:
        train = version.stages.get(f"train@{branch}")
        if train and train.is_stale:
            continue
        with suppress(MissingArtifact):
            model = version.locate(f"data/{branch}/model")
            if model:
                params = in_effect(TRAINING.read(model / TRAINING_FILE)["params"])
                sections = {name: params.get(name, {}) for name in STAGES["train"]}
                recorded |= dotted(sections, branch)
    return {key: value for key, value in recorded.items() if value is not None}


def changed_inputs(a: Version, b: Version) -> list[InputChange]:
    """Return the changed code and data that no stage makes.

    Exports have no stages, so for them it is the data that they were made from.
    """
    paths: ChangedPaths = dict.fromkeys(_changed_keys(a.data_hashes, b.data_hashes), "data")
    makers = _makers(a, b)
    for name in a.stages.keys() & b.stages.keys():
        changed = _changed_files(a.stages[name], b.stages[name])
        paths |= {path: kind for path, kind in changed.items() if not _maker_of(path, makers)}
    changes = [InputChange(path, kind) for path, kind in paths.items()]
    return sorted(changes, key=lambda change: (change.kind, change.path))


def changed_stages(a: Version, b: Version) -> list[StageChange]:
    """Return the stages whose inputs or outputs differ, each with its reasons."""
    params = _changed_keys(a.params, b.params)
    makers = _makers(a, b)
    stale_in_a = _stale(a)
    stale_in_b = _stale(b)
    changes = []
    for name in filter(_has_result, b.stages | a.stages):
        old = a.stages.get(name, NEVER_RAN)
        new = b.stages.get(name, NEVER_RAN)
        if not (old.outputs and new.outputs):
            if old.outputs or new.outputs:
                changes.append(StageChange(name, "only in a" if old.outputs else "only in b", []))
            continue
        because = [key for key in params if old.reads(key) or new.reads(key)]
        if old.command != new.command:
            because.append(ITS_COMMAND)
        changed = _changed_files(old, new)
        for path in [*old.inputs | new.inputs, *changed]:
            maker = _maker_of(path, makers)
            is_about_to_change = (maker in stale_in_a) != (maker in stale_in_b)
            if path in changed or is_about_to_change:
                because.append(maker or path)
        because = list(dict.fromkeys(because))
        if because and (name in stale_in_a or name in stale_in_b):
            changes.append(StageChange(name, "out of date", because))
        elif old.outputs != new.outputs:
            changes.append(StageChange(name, "differ", because))
        elif because:
            changes.append(StageChange(name, "same", because))
    return changes


def stale_stages(version: Version) -> list[str]:
    stale = _stale(version)
    return [name for name in version.stages if name in stale]


def _stale(version: Version) -> set[str]:
    """Return the stages that have yet to run on their inputs, and all that follow them."""
    makers = _makers(version)
    stale = {name for name, stage in version.stages.items() if stage.is_stale and _has_result(name)}
    while True:
        following = {
            name
            for name, stage in version.stages.items()
            if any(_maker_of(path, makers) in stale for path in stage.inputs)
        }
        if following <= stale:
            return stale
        stale |= following


def _changed_keys(a: dict[str, Any], b: dict[str, Any]) -> list[str]:
    return [change.name for change in changed_values(a, b)]


def _changed_files(a: StageState, b: StageState) -> ChangedPaths:
    """Return a stage's changed dependencies, with the files behind its fingerprint."""
    paths = _changed_keys(a.inputs, b.inputs)
    if (a.fingerprint is None) != (b.fingerprint is None):
        # Release 0.1 hashed folders and links, which cannot be compared with files.
        paths = ["kilnline/", *(path for path in paths if not _DEPENDENCY_OF_0_1.fullmatch(path))]
    changed: ChangedPaths = {path: "code" if _is_code(path) else "data" for path in paths}
    if a.fingerprint and b.fingerprint:
        for path in _changed_keys(a.fingerprint.code, b.fingerprint.code):
            changed[path] = "code"
        for path in _changed_keys(a.fingerprint.data, b.fingerprint.data):
            changed[path] = "data"
    return changed


def _has_result(name: str) -> bool:
    """A link stage only writes fingerprints, which count as the other stages' inputs."""
    return name.partition("@")[0] != "link"


def _makers(*versions: Version) -> dict[str, str]:
    """Map the path of each output to the stage that makes it."""
    return {
        path: name
        for version in versions
        for name, stage in version.stages.items()
        for path in stage.outputs
    }


def _maker_of(path: str, makers: dict[str, str]) -> str | None:
    """Name the stage that makes a path or a folder around it, such as an earlier export."""
    places = [path, *map(str, PurePosixPath(path).parents)]
    return next((makers[place] for place in places if place in makers), None)


def _is_code(path: str) -> bool:
    return path.startswith(_CODE_FOLDERS) or path.endswith(".py")
