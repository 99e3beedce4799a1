"""Which checkpoints a train stage may resume from, and those that it has left behind.

DVC deletes a stage's outputs before running it, so checkpoints lie apart, in .kilnline.
"""

import hashlib
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import Timeout

from kilnline.core.errors import Wording, listed
from kilnline.core.hashes import output_hash
from kilnline.core.locations import STATE, origin
from kilnline.engine.checkpoints import FINISHED, Checkpoints
from kilnline.engine.settings import RESUMABLE_KEYS, SCHEDULE_KEYS
from kilnline.project.checkpoint_notes import Notes, editing_notes, read_notes
from kilnline.project.fingerprint import Fingerprint, read_fingerprint
from kilnline.project.forcing import is_forced
from kilnline.project.inputs import Declared

CHECKPOINTS = STATE / "checkpoints"
_INPUTS_FILE = "fingerprint.json"
_COMMIT = "the Hub model's commit"
WORKSPACE = "workspace"  # stands for the run of `dvc repro`, which has no name


@dataclass(frozen=True)
class Training:
    """One folder of checkpoints."""

    folder: Path
    inputs: Fingerprint | None  # release 0.1 recorded none
    step: int
    is_finished: bool
    notes: Notes

    @property
    def is_done(self) -> bool:
        """Whether its model was saved too. Until then the checkpoints are the only copy."""
        is_redoing = Checkpoints(self.folder).replaced.exists()
        return self.is_finished and bool(self.notes.results) and not is_redoing

    def differences(self, now: Fingerprint) -> list[str]:
        """What keeps a run with these inputs from resuming it."""
        if self.inputs is None:
            return [Wording("the release of kilnline")]
        if not self.folder.name.startswith("train-"):  # an earlier phase reads only some params
            now = replace(now, params={key: now.params.get(key) for key in self.inputs.params})
        known = {_COMMIT: self.inputs.data.get(_COMMIT, "")} if _COMMIT in self.inputs.data else {}
        return _decisive(self.inputs).changes(_decisive(replace(now, data=known | now.data)))


def training_inputs(fingerprint: Fingerprint, declared: Declared) -> Fingerprint:
    """The stage's fingerprint, with the outputs of earlier stages that it reads."""
    deps = [dep for dep in declared.deps if Path(dep).parent.name != "fingerprints"]
    outputs = {dep: output_hash(declared.root / dep)[:32] for dep in deps}
    return replace(fingerprint, data=fingerprint.data | outputs)


def open_checkpoints(
    branch: str,
    inputs: Fingerprint,
    declared: Declared,
    run: str,
    phase: str = "train",
    keys: tuple[str, ...] = ("",),
    commit: str | None = None,
    *,
    prepare: bool,
) -> Checkpoints:
    """Find the folder for one phase of training, and the relatives that it may go on from.

    `keys` are prefixes of the params that this phase reads. Only one rank may `prepare` the folder.
    """
    whole = replace(inputs, data=inputs.data | ({_COMMIT: commit} if commit else {}))
    prefixes = tuple(f"{branch}.{key}" for key in keys)
    params = {key: value for key, value in whole.params.items() if key.startswith(prefixes)}
    own = replace(whole, params=params)
    folder = _folder(branch, phase, own)
    if not prepare:
        return Checkpoints(folder)
    # The last phase speaks for the stage. If it was interrupted, the earlier ones are not redone.
    last = _read(_folder(branch, "train", whole))
    forced = is_forced(last.notes, inputs, declared)
    is_redone = forced and (last.is_done or not last.step)
    others = [] if forced else list_trainings(origin(), branch)
    relatives = tuple(other.folder for other in others if _can_lend(other, folder, own, phase))
    _prepare(folder, own, phase, relatives, is_redone=is_redone)
    with editing_notes(folder) as notes:
        notes.waiting = sorted({*notes.waiting, run})
    return Checkpoints(folder, relatives)


def note_model(folder: Path, model: str, result: dict[str, list[str]], waiting: list[str]) -> None:
    """A model was saved from these checkpoints, which so take the place of any that they redid."""
    with editing_notes(folder) as notes:
        notes.models = sorted({*notes.models, model})
        notes.results |= result
        notes.waiting = waiting
    with if_idle(folder) as is_idle:  # or another run is redoing them right now
        if is_idle:
            shutil.rmtree(Checkpoints(folder).replaced, ignore_errors=True)


def are_relatives(first: Fingerprint, second: Fingerprint) -> bool:
    """Whether two runs take the same steps for as long as their learning rates agree."""
    return _without(first, SCHEDULE_KEYS) == _without(second, SCHEDULE_KEYS)


def list_trainings(root: Path, branch: str = "*") -> list[Training]:
    """List the folders of checkpoints, newest first."""
    found = []
    for folder in filter(Path.is_dir, (root / CHECKPOINTS).glob(f"{branch}/*")):
        with suppress(FileNotFoundError):  # a run that has just ended prunes old ones
            found.append((-folder.stat().st_mtime_ns, folder, _read(folder)))
    return [training for *_, training in sorted(found)]


@contextmanager
def if_idle(folder: Path) -> Iterator[bool]:
    """Whether no run trains from this folder. If so, none starts to until the block ends."""
    try:
        held = Checkpoints(folder).lock().acquire(timeout=0)
    except Timeout:
        yield False
        return
    with held:
        yield True


def remove(training: Training) -> bool:
    with if_idle(training.folder) as is_idle:
        if is_idle:
            shutil.rmtree(training.folder, ignore_errors=True)
        return is_idle


def _folder(branch: str, phase: str, inputs: Fingerprint) -> Path:
    digest = hashlib.sha256(_decisive(inputs).text().encode()).hexdigest()
    return origin() / CHECKPOINTS / branch / f"{phase}-{digest[:12]}"


def _can_lend(other: Training, folder: Path, inputs: Fingerprint, phase: str) -> bool:
    """Whether the training in `folder` could go on from one of the other's checkpoints."""
    if other.folder == folder or not other.folder.name.startswith(phase):
        return False
    if other.is_finished and other.folder == Checkpoints(folder).replaced:
        return False  # the very result that is being redone
    has_trained = other.step > 0 or other.is_finished
    return has_trained and other.inputs is not None and are_relatives(other.inputs, inputs)


def _prepare(
    folder: Path, inputs: Fingerprint, phase: str, relatives: tuple[Path, ...], *, is_redone: bool
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with if_idle(folder) as is_idle:
        if not is_idle:
            return
        own = _read(folder)
        # A change that keeps the result, such as another accumulation, trains again all the same.
        # Otherwise the new run would report the old one's speed.
        changed = own.inputs.changes(inputs) if own.inputs else [""]
        is_altered = not all(key.endswith(".train.keep") for key in changed)
        if own.is_done and (is_redone or is_altered):
            Checkpoints(folder).set_aside()
        elif not own.step and not relatives:  # the loop knows whether it can go on from those
            _say_why_afresh(folder, inputs, phase)
        inputs.write(folder / _INPUTS_FILE)


def _say_why_afresh(folder: Path, inputs: Fingerprint, phase: str) -> None:
    interrupted = []
    for other in list_trainings(origin(), folder.parent.name):
        is_same_phase = other.folder.name.startswith(phase) if other.inputs else phase == "train"
        if other.step and is_same_phase and not other.is_finished:
            with if_idle(other.folder) as is_idle:
                if is_idle:
                    interrupted.append(other)
    if interrupted:
        nearest = min(interrupted, key=lambda other: len(other.differences(inputs)))
        print(
            f"{phase}: starting afresh, because {listed(nearest.differences(inputs))} changed "
            f"since the run that stopped at step {nearest.step:,}. Undo that to go on with it. "
            "`kilnline checkpoints` lists and clears such runs.",
            file=sys.stderr,
            flush=True,
        )


def _read(folder: Path) -> Training:
    names = (re.match(r"(?:checkpoint-)?(\d+)", entry.name) for entry in folder.glob("*"))
    step = max((int(name[1]) for name in names if name), default=0)
    inputs = read_fingerprint(folder / _INPUTS_FILE)
    return Training(folder, inputs, step, (folder / FINISHED).exists(), read_notes(folder))


def _decisive(inputs: Fingerprint) -> Fingerprint:
    """Keep only the inputs that change the weights."""
    return _without(inputs, ())


def _without(inputs: Fingerprint, train_keys: tuple[str, ...]) -> Fingerprint:
    """Drop these keys of `train`, and those that leave the result as it is."""
    dropped = {f"train.{key}" for key in (*RESUMABLE_KEYS, *train_keys)}
    keys = sorted(key for key in inputs.params if key.partition(".")[2] not in dropped)
    return replace(inputs, params={key: inputs.params[key] for key in keys})
