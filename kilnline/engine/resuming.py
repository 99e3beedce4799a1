"""Choosing the checkpoint from which a run goes on: its own newest, or a related run's."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError

from kilnline.core.errors import KilnlineError, Wording, listed
from kilnline.engine.checkpoints import Checkpoints, is_sound, step_of
from kilnline.engine.history import History
from kilnline.engine.learner import Learner
from kilnline.engine.saved_steps import SavedSteps
from kilnline.engine.schedules import validation_steps
from kilnline.engine.settings import TrainSettings
from kilnline.engine.snapshots import read_alone


def starting_point(
    learner: Learner, checkpoints: Checkpoints, say: Callable[[str], None]
) -> Path | None:
    """Return the checkpoint to resume from, or None. `say` gets the reasons for starting afresh."""
    own = checkpoints.newest()
    saved_steps = SavedSteps(checkpoints.folder, learner.settings.save_every)
    if own and not saved_steps.are_complete(step_of(own)):
        say("starting afresh, because weights that train.save_every kept are missing")
        checkpoints.set_aside()
        own = None
    keeps_best = learner.settings.keep == "best"
    needed = _changes_needed_to_extend(learner.settings)
    can_extend = learner.objective.ignores_length and not needed
    if checkpoints.missing and not own and (can_extend or keeps_best):
        say(
            f"the checkpoints of run {listed([*checkpoints.missing])} are missing, so "
            "this run cannot go on from them"
        )
    if keeps_best and own and not _knows_best_weights(learner, checkpoints, own):
        say("starting afresh, because the best weights are not among the checkpoints")
        checkpoints.set_aside()
        return None
    if keeps_best or not learner.objective.ignores_length:
        return own

    shared = _adopt_shared_checkpoint(learner, checkpoints, after=step_of(own) if own else 0)
    if shared or own:
        return shared or own
    if checkpoints.relatives:
        if needed:
            reason = f"their learning rates differ. To extend runs, set {' and '.join(needed)}."
        else:
            reason = "a checkpoint from the steps that they share is missing, or was never kept."
        say(
            "starting afresh. An earlier run differs only in its train.steps or schedule, "
            f"but {reason}"
        )
    return None


def _adopt_shared_checkpoint(learner: Learner, checkpoints: Checkpoints, after: int) -> Path | None:
    """Return a related run's latest checkpoint whose steps all had this run's learning rates.

    The weights that it kept on the way there are copied, to be this run's too.
    """
    every = learner.settings.save_every
    saved_steps = SavedSteps(checkpoints.folder, every)
    files = [file for folder in checkpoints.relatives for file in Checkpoints(folder).files()]
    for file in sorted(files, key=step_of, reverse=True):
        step = step_of(file)
        if not after < step < learner.steps:
            continue
        # The other run may be pruning this file, and its damage must not stop our run.
        with suppress(OSError, SafetensorError, ValueError, KilnlineError):
            has_our_rates = read_alone(file).record["rates"] == learner.schedule.digest(step)
            if has_our_rates and is_sound(file):
                saved_steps.copy_from(SavedSteps(file.parent, every), step)
                return file
    return None


def _changes_needed_to_extend(settings: TrainSettings) -> list[Wording]:
    """List the changes after which the first steps' rates would not depend on the run's length."""
    needed = []
    if settings.schedule not in ("wsd", "constant"):
        needed.append(Wording("train.schedule to wsd or constant"))
    if settings.warmup != 0 and settings.wsd_warmup is None:
        needed.append(Wording("train.wsd_warmup to a number of steps"))
    if settings.warmup:
        needed.append(Wording("train.warmup to auto"))
    return needed


def _knows_best_weights(learner: Learner, checkpoints: Checkpoints, file: Path) -> bool:
    """Whether the run in `file` made every validation so far, and its best checkpoint is kept.

    A run that went on from another has validated at that run's steps, and not at its own.
    """
    history = History(**read_alone(file).record["history"])
    planned = validation_steps(learner.settings, learner.steps)
    due = {step for step in planned if step <= history.steps}
    if {entry["step"] for entry in history.validation} != due:
        return False
    return not history.best_step or checkpoints.at(history.best_step) is not None
