"""The state of each folder of checkpoints, judged by the project as it is now."""

import functools
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kilnline.core.errors import listed
from kilnline.project.checkpoints import (
    WORKSPACE,
    Training,
    if_idle,
    list_trainings,
    training_inputs,
)
from kilnline.project.dependencies import take_fingerprint
from kilnline.project.fingerprint import Fingerprint
from kilnline.project.inputs import declared_inputs
from kilnline.project.params import load_params
from kilnline.project.retention import models_in_use, owners

RUNNING = "running"
FINISHED = "finished"
INTERRUPTED = "interrupted"
ABANDONED = "abandoned"


@dataclass(frozen=True)
class Leftover:
    training: Training
    name: str
    branch: str
    megabytes: float
    state: str
    note: str
    runs: list[str]  # those that own it, or would resume it

    @property
    def is_needed(self) -> bool:
        """Only a name clears checkpoints that are."""
        return bool(self.runs) or self.state in (RUNNING, INTERRUPTED)


def survey(root: Path) -> list[Leftover]:
    params = load_params(root)

    @functools.cache
    def inputs_now(branch: str) -> Fingerprint:
        fingerprint = take_fingerprint(params.branches[branch], "train")
        return training_inputs(fingerprint, declared_inputs(root, "train", branch, params.preset))

    @functools.cache
    def in_use(branch: str) -> dict[str, str | None]:
        return models_in_use(root, branch)

    def state_of(training: Training, branch: str) -> tuple[str, str, list[str]]:
        owning = owners(training, in_use(branch))
        waiting = training.notes.waiting
        runs = list(dict.fromkeys([*owning, *waiting]))
        with if_idle(training.folder) as is_idle:
            if not is_idle:
                return RUNNING, "", runs
        if not training.step:
            return ABANDONED, "", []
        if training.is_finished and (owning or not waiting):
            return FINISHED, "" if runs else "its run is gone", runs
        if set(waiting) - {WORKSPACE}:  # its overrides make it differ from the workspace
            return INTERRUPTED, "the same command resumes it", runs
        if branch not in params.branches:
            return INTERRUPTED, "its branch is switched off", runs
        if changed := training.differences(inputs_now(branch)):
            return ABANDONED, f"the workspace differs in {listed(changed)}", owning
        return INTERRUPTED, "`dvc repro` resumes it", runs

    found = []
    for training in list_trainings(root):
        folder = training.folder
        size = 0
        for file in filter(Path.is_file, folder.rglob("*")):
            with suppress(FileNotFoundError):  # a run that is at work replaces its files
                size += file.stat().st_size
        state = state_of(training, folder.parent.name)
        found.append(Leftover(training, folder.name, folder.parent.name, size / 1e6, *state))
    return found
