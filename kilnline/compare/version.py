"""One side of a comparison."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kilnline.core.errors import KilnlineError
from kilnline.project.fingerprint import Fingerprint


class MissingArtifact(KilnlineError):
    def __init__(self, version: str, path: str, command: str) -> None:
        super().__init__(f"{path} of {version} is missing. Fetch it with `{command}`.")
        self.version = version
        self.path = path
        self.command = command


@dataclass(frozen=True)
class StageState:
    command: str
    sections: tuple[str, ...]  # the params that it reads, as prefixes of dotted keys
    inputs: dict[str, str | None]  # path -> hash
    outputs: dict[str, str]  # path -> hash; empty if the stage has not run
    is_stale: bool = False  # its outputs were made from other inputs than these
    fingerprint: Fingerprint | None = None  # a user's own stage has none, nor one of release 0.1

    def reads(self, key: str) -> bool:
        """Whether the stage depends on a param. A fingerprint may add keys of other sections."""
        if self.fingerprint and key in self.fingerprint.params:
            return True
        return any(f"{key}.".startswith(f"{section}.") for section in self.sections)


NEVER_RAN = StageState(command="", sections=(), inputs={}, outputs={})


@dataclass(frozen=True)
class Version:
    """The workspace, a revision, a run, a group of seeds or an export, in one shape."""

    label: str
    branches: list[str]
    params: dict[str, Any]  # by dotted key, with presets filled in
    stages: dict[str, StageState]
    # A stage's output, by its path in a project. None if this version never made it.
    locate: Callable[[str], Path | None]
    data_hashes: dict[str, str] = field(default_factory=dict)  # an export's, which has no stages
    is_out_of_date: bool = False  # for an export: its project has changed since it was scored
    # For a group of seeds: the runs after the first, which stands for it in all but the scores.
    repeats: tuple["Version", ...] = ()
    chosen_from: int = 1  # the groups of which this one scored best
    notes: tuple[str, ...] = ()

    @property
    def all_params(self) -> dict[str, Any]:
        """The params, with a list in place of a seed where the runs have several."""
        seeds = {f"{branch}.train.seed": sorted(self.by_seed(branch)) for branch in self.branches}
        return self.params | {key: own for key, own in seeds.items() if len(own) > 1}

    def by_seed(self, branch: str) -> dict[int, "Version"]:
        """Return a run for each training seed. Runs that share a seed count once."""
        return {run.params.get(f"{branch}.train.seed", 0): run for run in (self, *self.repeats)}

    def output_hash(self, path: str) -> str | None:
        hashes = (stage.outputs.get(path) for stage in self.stages.values())
        return next(filter(None, hashes), None)
