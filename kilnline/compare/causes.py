"""Which params, code and data differ, and so which stages do."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from kilnline.compare.version import MissingArtifact, StageState, Version
from kilnline.config.schema import dotted
from kilnline.engine.history import TRAINING, TRAINING_FILE
from kilnline.project.fingerprint import STAGES
from kilnline.project.upgrade import OLD_DEPENDENCY
from kilnline.report.params import in_effect
from kilnline.runs.records import WORKSPACE

_CODE_FOLDERS = ("kilnline/", "tasks/")
Kinds = dict[str, Literal["code", "data"]]  # by path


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
    """By the values that were used, so `auto` on both sides can differ, as with two optimisers."""
    typed, used = (a.all_params, b.all_params), (_used(a), _used(b))
    old, new = typed[0] | used[0] | typed[0], typed[1] | used[1] | typed[1]  # typed keys first
    # A default that only one side recorded is not known to differ.
    known = typed[0].keys() | typed[1].keys() | (old.keys() & new.keys())
    return [change for change in changed_values(old, new) if change.name in known]


def _used(version: Version) -> dict[str, Any]:
    """What `auto` and absent keys came to, as far as the version recorded it."""
    found: dict[str, Any] = {}
    for stage in version.stages.values():
        # Only the workspace's fingerprints are taken afresh.
        if stage.fingerprint and (version.label == WORKSPACE or not stage.is_stale):
            found |= stage.fingerprint.params
    for branch in version.branches:
        train = version.stages.get(f"train@{branch}")
        with suppress(MissingArtifact):
            if not (train and train.is_stale) and (model := version.locate(f"data/{branch}/model")):
                params = in_effect(TRAINING.read(model / TRAINING_FILE)["params"])
                found |= dotted({name: params.get(name, {}) for name in STAGES["train"]}, branch)
    return {key: value for key, value in found.items() if value is not None}


def changed_inputs(a: Version, b: Version) -> list[InputChange]:
    """What no stage makes. Exports have no stages, so they name the data that they came from."""
    kinds: Kinds = {one.name: "data" for one in changed_values(a.data_hashes, b.data_hashes)}
    makers = _makers(a, b)
    for name in a.stages.keys() & b.stages.keys():
        changed = _changed_files(a.stages[name], b.stages[name])
        kinds |= {path: kind for path, kind in changed.items() if path not in makers}
    return [
        InputChange(path, kinds[path]) for path in sorted(kinds, key=lambda one: (kinds[one], one))
    ]


def changed_stages(a: Version, b: Version) -> list[StageChange]:
    params = [change.name for change in changed_values(a.params, b.params)]
    makers, stale = _makers(a, b), [_stale(a), _stale(b)]
    changes = []
    for name in filter(_has_result, b.stages | a.stages):
        one, two = (side.stages.get(name, StageState("", (), {}, {})) for side in (a, b))
        if not (one.outputs and two.outputs):
            if one.outputs or two.outputs:
                changes.append(StageChange(name, "only in a" if one.outputs else "only in b", []))
            continue
        prefixes = tuple(f"{section}." for section in (*one.sections, *two.sections))
        # A fingerprint may hold keys of other stages' sections too.
        read = {key for side in (one, two) if side.fingerprint for key in side.fingerprint.params}
        because = [key for key in params if f"{key}.".startswith(prefixes) or key in read]
        because += ["its command"] * (one.command != two.command)
        changed = _changed_files(one, two)
        for path in [*one.inputs | two.inputs, *changed]:
            maker = makers.get(path)
            if path in changed or (maker in stale[0]) != (maker in stale[1]):
                because.append(maker or path)
        because = list(dict.fromkeys(because))
        if because and (name in stale[0] or name in stale[1]):
            changes.append(StageChange(name, "out of date", because))
        elif one.outputs != two.outputs:
            changes.append(StageChange(name, "differ", because))
        elif because:
            changes.append(StageChange(name, "same", because))
    return changes


def stale_stages(version: Version) -> list[str]:
    stale = _stale(version)
    return [name for name in version.stages if name in stale]


def _stale(version: Version) -> set[str]:
    """Stages that have yet to run on their inputs, and those after them."""
    makers = _makers(version)
    stale = {name for name, stage in version.stages.items() if stage.is_stale}
    stale = set(filter(_has_result, stale))
    while more := {
        name
        for name, stage in version.stages.items()
        for path in stage.inputs
        if name not in stale and makers.get(path) in stale
    }:
        stale |= more
    return stale


def _changed_files(a: StageState, b: StageState) -> Kinds:
    paths = [change.name for change in changed_values(a.inputs, b.inputs)]
    if (a.fingerprint is None) != (b.fingerprint is None):
        # Release 0.1 hashed folders and links, which cannot be compared with files.
        paths = ["kilnline/", *(one for one in paths if not OLD_DEPENDENCY.fullmatch(one))]
    kinds: Kinds = {path: "code" if _is_code(path) else "data" for path in paths}
    if a.fingerprint and b.fingerprint:
        kinds |= {
            one.name: "code" for one in changed_values(a.fingerprint.code, b.fingerprint.code)
        }
        kinds |= {
            one.name: "data" for one in changed_values(a.fingerprint.data, b.fingerprint.data)
        }
    return kinds


def _has_result(name: str) -> bool:
    """A link stage only writes fingerprints, which count as the other stages' inputs."""
    return name.partition("@")[0] != "link"


def _makers(*versions: Version) -> dict[str, str]:
    return {
        path: name
        for version in versions
        for name, stage in version.stages.items()
        for path in stage.outputs
    }


def _is_code(path: str) -> bool:
    return path.startswith(_CODE_FOLDERS) or path.endswith(".py")
