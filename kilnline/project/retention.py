"""Which runs still need each folder of checkpoints, and removing the folders that none needs."""

from dataclasses import replace
from pathlib import Path

from kilnline.core.hashes import file_hashes
from kilnline.core.locations import RUNS
from kilnline.engine.history import TRAINING_FILE
from kilnline.project.checkpoint_notes import editing_notes
from kilnline.project.checkpoints import (
    WORKSPACE,
    Training,
    are_relatives,
    if_idle,
    list_trainings,
    remove,
    training_inputs,
)
from kilnline.project.fingerprint import Fingerprint, read_fingerprint
from kilnline.project.inputs import Declared
from kilnline.project.layout import Layout

_SPARES = 4  # of each branch, for going back to an earlier state of the workspace


def model_id(paths: Layout) -> str | None:
    """A model's record has its params and every loss, so it stands for the far larger weights."""
    record = paths.model / TRAINING_FILE
    return file_hashes([record], linked=True)[0][:32] if record.is_file() else None


def models_in_use(root: Path, branch: str) -> dict[str, str | None]:
    """Map each run to its model. Runs that took a model from the cache share it."""
    folders = {WORKSPACE: root} | {folder.name: folder for folder in _kept_runs(root)}
    return {name: model_id(Layout(folder, branch)) for name, folder in folders.items()}


def owners(training: Training, in_use: dict[str, str | None]) -> list[str]:
    return [name for name, model in in_use.items() if model in training.notes.models]


def tidy(root: Path, branch: str) -> None:
    """Remove the finished checkpoints whose runs are gone, apart from the newest few."""
    in_use = models_in_use(root, branch)
    unowned = []
    for training in list_trainings(root, branch):
        runs = owners(training, in_use)
        if training.is_finished and not runs and not training.notes.waiting:
            unowned.append(training)
        elif training.is_finished and training.notes.waiting and set(runs) - {WORKSPACE}:
            _stop_waiting(training)
    for training in unowned[_SPARES:]:
        remove(training)


def runs_without_checkpoints(
    branch: str, root: Path, inputs: Fingerprint, declared: Declared
) -> list[str]:
    """The kept runs from which one with these inputs might go on, if their checkpoints existed."""
    stored = {
        model
        for training in list_trainings(root, branch)
        if training.step
        for model in training.notes.models
    }
    found = []
    for folder in _kept_runs(root):
        paths = Layout(folder, branch)
        theirs = read_fingerprint(paths.fingerprint("train"))
        if theirs is None or model_id(paths) in stored:
            continue
        if not are_relatives(replace(theirs, data={}), replace(inputs, data={})):
            continue  # which saves hashing that run's tokens
        if are_relatives(training_inputs(theirs, replace(declared, root=folder)), inputs):
            found.append(folder.name)
    return found


def _stop_waiting(training: Training) -> None:
    """A kept run has the model now, under whatever name the interrupted one was repeated."""
    with if_idle(training.folder) as is_idle:
        if is_idle:
            with editing_notes(training.folder) as notes:
                notes.waiting.clear()


def _kept_runs(root: Path) -> list[Path]:
    return sorted((root / RUNS).glob("[!.]*"))
