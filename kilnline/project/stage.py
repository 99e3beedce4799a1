"""Runs one stage: what its function is handed, and the checks around it."""

import itertools
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from kilnline.config.runtime import Runtime
from kilnline.core.code import is_ours, module_inputs
from kilnline.core.errors import KilnlineError, listed
from kilnline.core.locations import absence, local_path, origin
from kilnline.core.plugins import (
    imported_project_files,
    pointing_into_plugins,
    require_tracked_imports,
)
from kilnline.core.processes import is_rank
from kilnline.core.reads import watching_reads
from kilnline.project.branch import SECTIONS, STAGES, Branch, Kind
from kilnline.project.dependencies import absent_paths, named_paths, stage_modules, take_fingerprint
from kilnline.project.fingerprint import Fingerprint, read_fingerprint
from kilnline.project.inputs import (
    Declared,
    declared_inputs,
    require_sound_inputs,
    unchanged,
)
from kilnline.project.layout import SHARDS, Layout
from kilnline.project.params import load_params
from kilnline.project.pins import write_pins
from kilnline.project.remotes import reading_pinned, stage_pins

S = TypeVar("S")


@dataclass(frozen=True)
class Stage(Generic[S]):
    kind: Kind[Any]
    settings: S  # only the keys in its fingerprint can be read
    runtime: Runtime
    paths: Layout
    declared: Declared
    fingerprint: Fingerprint
    preset: str
    imported_before: set[str] = field(default_factory=imported_project_files)

    def shard_options(self, name: str) -> dict[str, Any]:
        """For `open_shards`. A run with overrides adds shards, but leaves the workspace's."""
        return {
            "runtime": self.runtime,
            "folder": origin() / SHARDS / self.paths.branch / name,
            "code": self.fingerprint.code,
            "prune": origin().resolve() == self.paths.root.resolve(),
        }

    def require_tracked_code(self) -> None:
        has_plugins = not all(is_ours(path.partition("/")[0]) for path in self.fingerprint.code)
        if has_plugins:
            require_tracked_imports(self.imported_before | set(self.fingerprint.code))


def run_stage(root: Path, branch_name: str, name: str) -> None:
    with running_stage(root, branch_name, name) as stage:
        getattr(stage.kind.stages, name)(stage)


@contextmanager
def running_stage(root: Path, branch_name: str, name: str) -> Iterator[Stage[Any]]:
    """Check the stage's inputs before the block, and that they stayed the same after it."""
    params = load_params(root, only=branch_name)
    branch = params.branches[branch_name]
    _require_present(branch, name)
    pins = stage_pins(branch, name, params.runtime)
    fingerprint = take_fingerprint(branch, name, pins)
    _require_same_data(branch.paths, name, fingerprint)
    declared = declared_inputs(root, name, branch_name, params.preset)
    if not is_rank():
        write_pins(branch.paths.pins, pins)
        fingerprint.write(branch.paths.fingerprint(name))  # `dvc repro --single-item` skips link
        require_sound_inputs(branch_name, declared)

    settings = _Readable(branch.settings, branch.kind.readable_keys(name))
    stage = Stage(
        branch.kind, settings, params.runtime, branch.paths, declared, fingerprint, params.preset
    )

    def inputs_now() -> dict[str, Any]:
        now = take_fingerprint(branch, name, pins)
        return declared.state() | now.code | now.data

    with (
        unchanged(inputs_now, before=declared.state() | fingerprint.code | fingerprint.data),
        _naming_keys_by_branch(branch),
        reading_pinned(branch, name, pins),
        _watching_plugins(branch, name, declared),
        pointing_into_plugins(),
    ):
        yield stage
    stage.require_tracked_code()


class _Readable:
    """Shows only some keys of the settings, since a change to another would not rerun the stage."""

    def __init__(self, section: Any, keys: tuple[str, ...], prefix: str = "") -> None:
        self._section = section
        self._keys = keys
        self._prefix = prefix

    def __getattr__(self, name: str) -> Any:
        key = f"{self._prefix}{name}"
        if key in self._keys:
            return getattr(self._section, name)
        if any(readable.startswith(f"{key}.") for readable in self._keys):
            return _Readable(getattr(self._section, name), self._keys, f"{key}.")
        raise AttributeError(f"this stage reads {key}; add that to its kind's `borrowed`")


@contextmanager
def _naming_keys_by_branch(branch: Branch[Any]) -> Iterator[None]:
    """A kind's errors say `text.data`, where the user of a branch called base must edit `base`."""
    try:
        yield
    except KilnlineError as error:
        key_start = rf"(?<![\w./-]){branch.kind.name}(?=\.({'|'.join(SECTIONS)})\b)"
        error.args = (re.sub(key_start, branch.name, str(error)),)
        raise


def _require_present(branch: Branch[Any], name: str) -> None:
    for key, location in absent_paths(branch, name).items():
        raise KilnlineError(
            f"{key}: {location!r} {absence(location)}. Put the data there, or fetch this stage's "
            "result with `dvc pull`. To skip stages whose results are elsewhere, add "
            "--allow-missing to `dvc repro`."
        )


def _watching_plugins(
    branch: Branch[Any], name: str, declared: Declared
) -> AbstractContextManager[None]:
    """Let a plug-in read only what reruns the stage when it changes."""
    root = branch.paths.root
    plugins = [module for module in stage_modules(branch, name) if not is_ours(module.name)]
    inputs = [path for module in plugins for path in module_inputs(root, module)]
    tracked = list(inputs)
    # A named run's plug-in may open the original of its copy, by a full path.
    tracked += [origin() / path.relative_to(root) for path in inputs if path.is_relative_to(root)]
    tracked += filter(None, (local_path(named.location) for named in named_paths(branch, name)))
    tracked += [root / dep for dep in declared.deps]
    tracked += [root / file for file, _ in declared.params if file != "params.yaml"]
    return watching_reads(root, [module.file for module in plugins], tracked)


def _require_same_data(paths: Layout, name: str, fingerprint: Fingerprint) -> None:
    """Refuse data that changed after an earlier stage read it.

    Otherwise a model that is replaced during a run would get the old one's tokenizer.
    """
    for earlier in itertools.takewhile(lambda stage: stage != name, STAGES):
        before = read_fingerprint(paths.fingerprint(earlier))
        if before is None:
            continue
        shared = [path for path in before.data if path in fingerprint.data]
        changed = [path for path in shared if before.data[path] != fingerprint.data[path]]
        if changed:
            raise KilnlineError(
                f"{listed(changed)} changed after {earlier}@{paths.branch} read it. Run the whole "
                "pipeline again, so that its stages belong together."
            )
