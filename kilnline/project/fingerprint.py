"""A stage's fingerprint: the params, code and data that its result depends on.

DVC sees one small file a stage, which changes if, and only if, one of those does.
"""

import dataclasses
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, is_dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from kilnline.config.schema import dotted
from kilnline.core.code import Module, home_of, loaded_modules, module_inputs
from kilnline.core.errors import KilnlineError
from kilnline.core.files import is_clutter, list_files, write_text
from kilnline.core.formats import Format
from kilnline.core.hashes import file_hashes
from kilnline.core.hub import DATASET, MODEL
from kilnline.core.locations import hub_dataset, is_absent, local_path, model_location
from kilnline.project.layout import Layout
from kilnline.project.params import settings_module
from kilnline.project.pins import Pins, read_pins

FINGERPRINT = Format("kilnline-fingerprint", 1)
# The stages after `link`, in order, each with the sections of its branch's params that it reads.
STAGES = {
    "ingest": ("source", "data"),
    "tokenizer": ("tokenizer",),
    "tokenize": ("tokenize",),
    "train": ("model", "train"),
    "evaluate": ("evaluate",),
    "export": ("export",),
    "report": (),
}
_MOST_FILES_NAMED = 10_000  # git holds the list, so a larger source gets one hash
# What is read of a model's folder. Its card, scores and other formats are not.
_TOKENIZER_FILES = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("*.model", "chat_template.*", "config.json", "codec.json", "lineage.index"),
    "trained_scenes.json",
)
_RECORD_FILES = ("config.json", "kilnline.json", "trained_scenes.json")  # what it was trained on
_MODEL_FILES = (*_TOKENIZER_FILES, "generation_config.json", "*.safetensors*", "*.pt*", "*.py")
SERVER = "server"


class NamedPath(NamedTuple):
    key: str
    location: str
    model: str | None = None  # the name that stands for it, if it is a model
    endings: tuple[str, ...] = ()  # of the files that are read, if the params only lead there


class Remote(NamedTuple):
    key: str
    name: str  # as params spell it
    kind: str  # the Hub's MODEL or DATASET, or SERVER


@dataclass(frozen=True)
class Fingerprint:
    params: dict[str, Any]  # by dotted key, as the stage gets them
    code: dict[str, str]  # path -> hash
    data: dict[str, str]

    def text(self) -> str:
        return json.dumps(FINGERPRINT.stamp(asdict(self)), indent=1) + "\n"

    def write(self, path: Path) -> bool:
        """Return whether the file changed."""
        is_new = not path.is_file() or path.read_bytes() != self.text().encode()
        if is_new:
            write_text(path, self.text())
        return is_new

    def changes(self, other: "Fingerprint") -> list[str]:
        """The params and files that differ."""
        a, b = (one.params | one.data | one.code for one in (self, other))
        return [name for name in a | b if a.get(name) != b.get(name)]


def parse_fingerprint(text: str | bytes) -> Fingerprint | None:
    """None for a damaged one, as after a merge conflict. `link` simply writes it again."""
    with suppress(ValueError, KilnlineError):
        stored = FINGERPRINT.check(json.loads(text), "")
        return Fingerprint(stored["params"], stored["code"], stored["data"])
    return None


def read_fingerprint(path: Path) -> Fingerprint | None:
    return parse_fingerprint(path.read_bytes()) if path.is_file() else None


def take_fingerprint(
    paths: Layout, stage: str, settings: Any, pins: Pins | None = None
) -> Fingerprint:
    """Nothing is asked over the network. Without `pins`, remote names count as `link` left them."""
    data: dict[str, str] = {}
    for named in named_paths(paths, stage, settings):
        data |= path_hashes(named, stage)
    for remote in remote_names(paths, stage, settings):
        data |= _remote_hashes(remote, stage, read_pins(paths.pins) if pins is None else pins)
    code = stage_code(paths, stage, settings)
    return Fingerprint(stage_params(paths, stage, settings), code, data)


def path_hashes(named: NamedPath, stage: str) -> dict[str, str]:
    """Of the files that `list_files` gives the stage too, by the path that the user would type."""
    source = local_path(named.location)
    assert source is not None
    files = _files_near(source, named.endings) if named.endings else list_files(source)
    if named.model and source.is_dir():
        names = _model_files(stage)
        files = [file for file in files if file.parent == source and _matches(file.name, names)]
    readable = [file for file in files if file.is_file()]
    found = dict(zip(readable, file_hashes(readable), strict=True))
    hashes = {}
    for file in files:
        typed = PurePosixPath(named.location, *file.relative_to(source).parts)
        hashes[str(typed)] = found.get(file, "no file")[:32]
    return abridged(named.location, hashes)


def hub_model_files(files: dict[str, str]) -> dict[str, str]:
    """Those of a Hub model that some stage reads. Its code is never run."""
    return {
        name: digest
        for name, digest in files.items()
        if _matches(name, _MODEL_FILES) and "/" not in name and not name.endswith(".py")
    }


def abridged(name: str, hashes: dict[str, str]) -> dict[str, str]:
    """Very many files get one hash, under `name`."""
    if len(hashes) > _MOST_FILES_NAMED:
        return {name: hashlib.sha256(json.dumps(hashes).encode()).hexdigest()[:32]}
    return hashes


def stage_params(paths: Layout, stage: str, settings: Any) -> dict[str, Any]:
    values = asdict(settings)
    values = {name: values[name] for name in STAGES[stage]} | _borrowed(stage, settings)
    return json.loads(json.dumps(dotted(values, paths.branch)))


def stage_code(paths: Layout, stage: str, settings: Any) -> dict[str, str]:
    """Every module that the stage loads, and the files that those say they read."""
    hashes = {}
    for module in stage_modules(paths, stage, settings):
        if module.hash:
            hashes[module.path] = module.hash
        hashes |= _input_hashes(paths.root, module)
    return hashes


def stage_modules(paths: Layout, stage: str, settings: Any) -> list[Module]:
    task = f"tasks.{paths.branch}"
    named = [name.partition(":")[0] for name in settings.modules().get(stage, ())]
    names = ["tasks.__main__", task, settings_module(paths.branch, stage), *named]
    return list(loaded_modules(paths.root, names, {task: set(STAGES) - {stage}}).values())


def named_paths(paths: Layout, stage: str, settings: Any) -> list[NamedPath]:
    """The local files and folders that the stage's params name."""
    found, read = [], stage_params(paths, stage, settings)
    for key, kind, value in _path_values(settings, paths.branch):
        if key not in read:
            continue
        if kind != "model":
            found += [NamedPath(key, value)] if local_path(value) else []
        elif location := model_location(value, model_branch(paths.branch)):
            found.append(NamedPath(key, location, value))
        elif local_path(value):
            last = read_fingerprint(paths.fingerprint(stage))
            if last and last.params.get(key) == value and f"{value}/config.json" in last.data:
                found.append(NamedPath(key, value, value))  # a folder that is absent, and no Hub's
    if stage == "ingest" and hasattr(settings, "further_folders"):
        for folder, endings in settings.further_folders().items():
            found.append(NamedPath(f"{paths.branch}.source", folder, endings=endings))
    return found


def remote_names(paths: Layout, stage: str, settings: Any) -> list[Remote]:
    """The Hub's models and data sets, and the server, that the stage reads."""
    read = stage_params(paths, stage, settings)
    local = {named.model for named in named_paths(paths, stage, settings)}
    found = []
    for key, kind, value in _path_values(settings, paths.branch):
        if key not in read:
            continue
        if kind == "model" and value not in local:
            found.append(Remote(key, value, MODEL))
        elif kind != "model" and hub_dataset(value):
            found.append(Remote(key, value, DATASET))
    servers = settings.servers() if hasattr(settings, "servers") else {}
    if stage in servers:
        found.append(Remote(f"{paths.branch}.source", servers[stage], SERVER))
    return found


def absent_paths(paths: Layout, stage: str, settings: Any) -> dict[str, str]:
    """By key, as the params spell them."""
    named = named_paths(paths, stage, settings)
    return {one.key: one.model or one.location for one in named if is_absent(one.location)}


def model_branch(branch: str) -> str:
    """Whose export a run's name stands for. The agent's policy is a text model."""
    return "text" if branch == "agent" else branch


def _borrowed(stage: str, settings: Any) -> dict[str, Any]:
    """Single values from other sections, which the stage reads from its fingerprint."""
    return settings.borrowed().get(stage, {}) if hasattr(settings, "borrowed") else {}


def _path_values(settings: Any, prefix: str) -> Iterator[tuple[str, Any, str]]:
    """The key, the kind and each text of every field that is marked as a path."""
    for field in dataclasses.fields(settings):
        key, value = f"{prefix}.{field.name}", getattr(settings, field.name)
        if is_dataclass(value):
            yield from _path_values(value, key)
        elif kind := field.metadata.get("path"):
            for item in filter(None, value if isinstance(value, tuple) else [value]):
                texts = [item] if isinstance(item, str) else item.paths()
                yield from ((key, kind, text) for text in texts)


def _files_near(folder: Path, endings: tuple[str, ...]) -> list[Path]:
    """In the folder or one level down. It may be the whole project, which is too much to walk."""
    return sorted(
        file
        for file in (*folder.glob("*"), *folder.glob("*/*"))
        if file.name.lower().endswith(endings) and not is_clutter(file.relative_to(folder))
    )


def _model_files(stage: str) -> tuple[str, ...]:
    return {"ingest": _RECORD_FILES, "tokenizer": _TOKENIZER_FILES}.get(stage, _MODEL_FILES)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _remote_hashes(remote: Remote, stage: str, pins: Pins) -> dict[str, str]:
    files = pins[remote.name].files if remote.name in pins else {}
    if remote.kind == MODEL:
        files = {name: files[name] for name in files if _matches(name, _model_files(stage))}
    # With the scheme, so that nothing takes a Hub model's files for a folder's.
    url = remote.name if "://" in remote.name else f"hf://{remote.name}"
    return {f"{url.rstrip('/')}/{name}": digest for name, digest in files.items()}


def _input_hashes(root: Path, module: Module) -> dict[str, str]:
    """By the path from the project's folder, or as the module spells a full one."""
    hashes = {}
    for name, path in zip(module.inputs, module_inputs(root, module), strict=True):
        is_full = os.path.isabs(os.path.expanduser(name))
        shown = name if is_full else path.relative_to(home_of(root, module.name)).as_posix()
        files = list_files(path)
        for file, digest in zip(files, file_hashes(files), strict=True):
            hashes[str(PurePosixPath(shown, *file.relative_to(path).parts))] = digest[:16]
    return hashes
