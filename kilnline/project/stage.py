"""What a task is handed, and the checks around it."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar

from kilnline.config.runtime import Runtime
from kilnline.core.code import is_ours, module_inputs, syntax_hash
from kilnline.core.errors import KilnlineError, listed
from kilnline.core.locations import absence, local_path, origin
from kilnline.core.plugins import imported_project_files, pointing_into_plugins
from kilnline.core.processes import is_rank
from kilnline.core.reads import watching_reads
from kilnline.project.fingerprint import (
    STAGES,
    Fingerprint,
    absent_paths,
    named_paths,
    read_fingerprint,
    stage_modules,
    take_fingerprint,
)
from kilnline.project.inputs import Declared, declared_inputs, require_sound_inputs, unchanged
from kilnline.project.layout import SHARDS, Layout
from kilnline.project.params import DATA_STAGES, SECTIONS, load_stage_params
from kilnline.project.pins import write_pins
from kilnline.project.remotes import reading_pinned, stage_pins

S = TypeVar("S")


@dataclass(frozen=True)
class Stage(Generic[S]):
    settings: S  # only the sections in its fingerprint can be read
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
        """Import statements are found by reading the code. A module loaded otherwise is not."""
        if all(is_ours(path.partition("/")[0]) for path in self.fingerprint.code):
            return  # no plug-in has run
        for path in sorted(
            imported_project_files() - self.imported_before - set(self.fingerprint.code)
        ):
            if syntax_hash((self.paths.root / path).read_bytes(), path):
                raise KilnlineError(
                    f"{path} was loaded without an import statement that names it from the "
                    "project's folder, so a change to it would go unnoticed. Import it that way, "
                    "or list it in the plug-in's __inputs__."
                )


@contextmanager
def running_stage(root: Path, branch: str, name: str) -> Iterator[Stage[Any]]:
    params, paths = load_stage_params(root, branch, name), Layout(root, branch)
    settings = params.branches[branch]
    for key, location in absent_paths(paths, name, settings).items():
        raise KilnlineError(
            f"{key}: {location!r} {absence(location)}. Put the data there, or fetch this stage's "
            "result with `dvc pull`. To skip stages whose results are elsewhere, add "
            "--allow-missing to `dvc repro`."
        )
    pins = stage_pins(paths, name, settings, params.runtime)
    fingerprint = take_fingerprint(paths, name, settings, pins)
    _require_same_data(paths, name, fingerprint)
    declared = declared_inputs(root, name, branch, params.preset)
    if not is_rank():
        write_pins(paths.pins, pins)
        fingerprint.write(paths.fingerprint(name))  # `dvc repro --single-item` skips link
        require_sound_inputs(branch, declared)
    stage = Stage(
        _only(name, settings), params.runtime, paths, declared, fingerprint, params.preset
    )
    fingerprints = iter([fingerprint])

    def state() -> dict[str, Any]:
        now = next(fingerprints, None) or take_fingerprint(paths, name, settings, pins)
        return declared.state() | now.code | now.data

    with (
        unchanged(state),
        reading_pinned(paths, name, settings, pins),
        _watching_plugins(paths, name, settings, declared),
        pointing_into_plugins(),
    ):
        yield stage
    stage.require_tracked_code()


def _watching_plugins(
    paths: Layout, name: str, settings: Any, declared: Declared
) -> AbstractContextManager[None]:
    """A plug-in may read whatever reruns the stage when it changes."""
    root = paths.root
    modules = [
        module for module in stage_modules(paths, name, settings) if not is_ours(module.name)
    ]
    inputs = [path for module in modules for path in module_inputs(root, module)]
    tracked = [
        *inputs,
        # A named run's plug-in may open the original of its copy, by a full path.
        *(origin() / path.relative_to(root) for path in inputs if path.is_relative_to(root)),
        *filter(None, (local_path(named.location) for named in named_paths(paths, name, settings))),
        *(root / dep for dep in declared.deps),
        *(root / file for file, _ in declared.params if file != "params.yaml"),
    ]
    return watching_reads(root, [module.file for module in modules], tracked)


def _require_same_data(paths: Layout, name: str, fingerprint: Fingerprint) -> None:
    """Otherwise a model that is replaced during a run would get the old one's tokenizer."""
    for earlier in itertools.takewhile(lambda stage: stage != name, STAGES):
        before = read_fingerprint(paths.fingerprint(earlier))
        hashes = before.data if before else {}
        changed = [
            path for path in hashes if fingerprint.data.get(path, hashes[path]) != hashes[path]
        ]
        if changed:
            raise KilnlineError(
                f"{listed(changed)} changed after {earlier}@{paths.branch} read it. Run the whole "
                "pipeline again, so that its stages belong together."
            )


class _Undeclared:
    def __init__(self, section: str) -> None:
        self._section = section

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"this stage reads {self._section}.{name}; add that to STAGES")


def _only(stage: str, settings: S) -> S:
    """Hide the sections whose changes would not rerun the stage."""
    sections = set(STAGES[stage])
    if stage in DATA_STAGES and stage in getattr(settings, "borrowed", dict)():
        sections.add("model")  # there it holds only the checkpoint, which they fingerprint
    visible = copy.copy(settings)
    for section in set(SECTIONS) - sections:
        object.__setattr__(visible, section, _Undeclared(section))
    return visible
