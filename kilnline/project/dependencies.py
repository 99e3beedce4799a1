"""Works out the params, code and data that a stage depends on, which make its fingerprint."""

import dataclasses
import json
import operator
import os
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from kilnline.config.schema import dotted
from kilnline.core.code import Module, home_of, loaded_modules, module_inputs
from kilnline.core.files import is_clutter, list_files
from kilnline.core.formats import EXPORT_FILE
from kilnline.core.hashes import file_hashes
from kilnline.core.hub import DATASET, MODEL
from kilnline.core.locations import hub_dataset, is_absent, local_path, model_location
from kilnline.core.plugins import is_plugin
from kilnline.engine.history import TRAINING_FILE
from kilnline.project.branch import STAGES, Branch
from kilnline.project.fingerprint import Fingerprint, digest, read_fingerprint
from kilnline.project.kinds import KINDS
from kilnline.project.pins import Pins, read_pins

SERVER = "server"
URLS = "urls"
_MOST_FILES_NAMED = 10_000  # git holds the list, so a larger source gets one hash
# What the stages read of a starting model's folder. None reads its card or its scores.
_RECORD_FILES = ("config.json", "kilnline.json", "trained_scenes.json")  # what it was trained on
_TOKENIZER_FILES = (
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "chat_template.*",
    "config.json",
    "codec.json",
    "lineage.index",
    "trained_scenes.json",
)
_MODEL_FILES = (*_TOKENIZER_FILES, "generation_config.json", "*.safetensors*", "*.pt*", "*.py")


class NamedPath(NamedTuple):
    """A local file or folder that a stage's params name."""

    key: str
    location: str
    model: str | None = None  # the name that stands for it, if it is a model
    endings: tuple[str, ...] = ()  # of the files that are read, if the params only lead there


class Remote(NamedTuple):
    """Something that a stage reads over the network."""

    key: str
    name: str  # as params spell it
    kind: str  # the Hub's MODEL or DATASET, SERVER, or the URLS of a table


def take_fingerprint(branch: Branch[Any], stage: str, pins: Pins | None = None) -> Fingerprint:
    """Nothing is asked over the network. Without `pins`, remote names count as `link` left them."""
    if pins is None:
        pins = read_pins(branch.paths.pins)
    data: dict[str, str] = {}
    for named in named_paths(branch, stage):
        data |= path_hashes(named, stage)
    data |= url_list_hash(branch, stage)
    for remote in remote_names(branch, stage):
        data |= _remote_hashes(remote, stage, pins)
    return Fingerprint(stage_params(branch, stage), stage_code(branch, stage), data)


# Params


def stage_params(branch: Branch[Any], stage: str) -> dict[str, Any]:
    """Return the values that the stage can read, by dotted key and as JSON would hold them."""
    settings = dataclasses.asdict(branch.settings)
    values = {section: settings[section] for section in STAGES[stage]}
    for key in branch.kind.borrowed.get(stage, ()):
        value = operator.attrgetter(key)(branch.settings)
        if value:
            values[key] = value
    return json.loads(json.dumps(dotted(values, branch.name)))


# Code


def stage_code(branch: Branch[Any], stage: str) -> dict[str, str]:
    """Hash every module that the stage loads, and the files that those say they read."""
    hashes = {}
    for module in stage_modules(branch, stage):
        if module.hash:
            hashes[module.path] = module.hash
        hashes |= _input_hashes(branch.paths.root, module)
    if stage == "report":  # it reads the terms of the kind's file, and nothing else there
        file = KINDS[branch.kind.name].replace(".", "/") + ".py"
        hashes[file] = digest(branch.kind.terms)
    return hashes


def stage_modules(branch: Branch[Any], stage: str) -> list[Module]:
    """Follow the imports of the stage's function, of its sections' classes and of its plug-ins.

    The code that merges params and starts the stage is left out, since all that it hands over is
    in the fingerprint already.
    """
    stages = branch.kind.stages
    function = getattr(stages, stage)
    others = {other.__name__ for other in stages if other is not function}
    sections = [getattr(branch.settings, section) for section in STAGES[stage]]
    names = [function.__module__]
    names += [type(section).__module__ for section in sections]
    names += [name.partition(":")[0] for name in branch.settings.modules().get(stage, ())]
    found = loaded_modules(branch.paths.root, names, {function.__module__: others})
    return list(found.values())


def plugin_names(branch: Branch[Any]) -> list[str]:
    """Return every MODULE:NAME that some stage of the branch loads."""
    by_stage = branch.settings.modules()
    return [name for names in by_stage.values() for name in names if is_plugin(name)]


def _input_hashes(root: Path, module: Module) -> dict[str, str]:
    """Key each file by its path from the project's folder, or as the module spells a full one."""
    hashes = {}
    for name, path in zip(module.inputs, module_inputs(root, module), strict=True):
        is_full = os.path.isabs(os.path.expanduser(name))
        shown = name if is_full else path.relative_to(home_of(root, module.name)).as_posix()
        files = list_files(path)
        for file, content in zip(files, file_hashes(files), strict=True):
            hashes[str(PurePosixPath(shown, *file.relative_to(path).parts))] = content[:16]
    return hashes


# Local data


def named_paths(branch: Branch[Any], stage: str) -> list[NamedPath]:
    """Return the local files and folders that the stage's params name."""
    found = []
    for key, value, is_model in _path_values(branch, stage):
        if is_model:
            location = _model_folder(branch, stage, key, value)
            if location:
                found.append(NamedPath(key, location, model=value))
        elif local_path(value):
            found.append(NamedPath(key, value))
    if stage == "ingest" and branch.kind.further_folders:
        for folder, endings in branch.kind.further_folders(branch.settings).items():
            found.append(NamedPath(f"{branch.name}.source", folder, endings=endings))
    return found


def absent_paths(branch: Branch[Any], stage: str) -> dict[str, str]:
    """Return the named paths that are not here, by key and as the params spell them."""
    absent = [named for named in named_paths(branch, stage) if is_absent(named.location)]
    return {named.key: named.model or named.location for named in absent}


def path_hashes(named: NamedPath, stage: str) -> dict[str, str]:
    """Hash the files that the stage reads there, keyed by the path that a user would type."""
    source = local_path(named.location)
    assert source is not None
    files = _files_near(source, named.endings) if named.endings else list_files(source)
    if named.model and source.is_dir():
        files = [file for file in files if file.parent == source and _is_read(file.name, stage)]
        # Only an export holds a record of its training data. For any other model of ours, the
        # training history stands for that.
        if (source / TRAINING_FILE).is_file() and not (source / EXPORT_FILE).is_file():
            files.append(source / TRAINING_FILE)
    readable = [file for file in files if file.is_file()]
    contents = dict(zip(readable, file_hashes(readable), strict=True))
    hashes = {}
    for file in files:
        typed = PurePosixPath(named.location, *file.relative_to(source).parts)
        hashes[str(typed)] = contents.get(file, "no file")[:32]
    return abridged(named.location, hashes)


def url_list_hash(branch: Branch[Any], stage: str) -> dict[str, str]:
    """Hash a table of URLs by what it lists, so that signing them again reruns nothing."""
    table = branch.url_list if stage == "ingest" else None
    return {str(PurePosixPath(table.location)): digest(table.content)} if table else {}


def abridged(name: str, hashes: dict[str, str]) -> dict[str, str]:
    """Give very many files one hash, under `name`."""
    return {name: digest(hashes)} if len(hashes) > _MOST_FILES_NAMED else hashes


def _model_folder(branch: Branch[Any], stage: str, key: str, name: str) -> str | None:
    """Return the folder that a model's name stands for, or None if the model is the Hub's."""
    location = model_location(name, branch.kind.start_kind)
    if location or not local_path(name):
        return location
    # `models/base` looks like a Hub name when the folder is absent, but the last run knew better.
    last = read_fingerprint(branch.paths.fingerprint(stage))
    was_folder = last and last.params.get(key) == name and f"{name}/config.json" in last.data
    return name if was_folder else None


def _path_values(branch: Branch[Any], stage: str) -> Iterator[tuple[str, str, bool]]:
    """Yield each path that the stage can read: its key, its text, and whether it is a model."""
    readable = tuple(f"{branch.name}.{key}." for key in branch.kind.readable_keys(stage))
    for key, value, marked_as in _marked_values(branch.settings, branch.name):
        if not f"{key}.".startswith(readable):
            continue
        for item in value if isinstance(value, tuple) else [value]:
            texts = [item] if isinstance(item, str) else item.paths()  # a corpus of a mixture
            for text in filter(None, texts):
                if not (is_plugin(text) and text in plugin_names(branch)):  # which counts as code
                    yield key, text, marked_as == "model"


def _marked_values(section: Any, prefix: str) -> Iterator[tuple[str, Any, Any]]:
    for field in dataclasses.fields(section):
        key = f"{prefix}.{field.name}"
        value = getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            yield from _marked_values(value, key)
        elif value and field.metadata.get("path"):
            yield key, value, field.metadata["path"]


def _files_near(folder: Path, endings: tuple[str, ...]) -> list[Path]:
    """Look in the folder and one level down. It may be the whole project, too much to walk."""
    return sorted(
        file
        for file in (*folder.glob("*"), *folder.glob("*/*"))
        if file.name.lower().endswith(endings) and not is_clutter(file.relative_to(folder))
    )


def _is_read(model_file: str, stage: str) -> bool:
    if stage == "ingest":
        patterns: tuple[str, ...] = _RECORD_FILES
    elif stage == "tokenizer":
        patterns = _TOKENIZER_FILES
    else:
        patterns = _MODEL_FILES
    return any(fnmatchcase(model_file, pattern) for pattern in patterns)


# Remote data


def remote_names(branch: Branch[Any], stage: str) -> list[Remote]:
    """Return the Hub's models and data sets, the server and the URLs that the stage reads."""
    local_models = {named.model for named in named_paths(branch, stage)}
    found = []
    for key, value, is_model in _path_values(branch, stage):
        if is_model and value not in local_models:
            found.append(Remote(key, value, MODEL))
        elif not is_model and hub_dataset(value):
            found.append(Remote(key, value, DATASET))
    server = branch.server
    if server and stage in server.stages:
        found.append(Remote(f"{branch.name}.source", server.url, SERVER))
    table = branch.url_list if stage == "ingest" else None
    if table:
        found.append(Remote(f"{branch.name}.source", table.location, URLS))
    return found


def hub_model_files(files: dict[str, str]) -> dict[str, str]:
    """Keep the files of a Hub model that some stage reads. Its code is never run."""
    return {
        name: content
        for name, content in files.items()
        if _is_read(name, "train") and "/" not in name and not name.endswith(".py")
    }


def _remote_hashes(remote: Remote, stage: str, pins: Pins) -> dict[str, str]:
    files = pins[remote.name].files if remote.name in pins else {}
    if remote.kind == URLS:
        return abridged(f"urls://{remote.name}", files)
    if remote.kind == MODEL:
        files = {name: content for name, content in files.items() if _is_read(name, stage)}
    # With the scheme, so that nothing takes a Hub model's files for a folder's.
    url = remote.name if "://" in remote.name else f"hf://{remote.name}"
    return {f"{url.rstrip('/')}/{name}": content for name, content in files.items()}
