"""What a folder of checkpoints records about the runs that use it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from filelock import FileLock

from kilnline.core.errors import KilnlineError
from kilnline.core.formats import Format

NOTES = Format("kilnline-checkpoint-notes", 1)
NOTES_FILE = "notes.json"


@dataclass
class Notes:
    # The runs that have started on it, and whose result is not safe elsewhere yet.
    waiting: list[str] = field(default_factory=list)
    # The models that were saved from it. A run that holds one of them owns the checkpoints.
    models: list[str] = field(default_factory=list)
    # The MD5 of each file of the saved model, by a digest of the inputs that DVC compares.
    results: dict[str, list[str]] = field(default_factory=dict)


def read_notes(folder: Path) -> Notes:
    """Empty for a folder of an earlier release. Damaged notes must not stop training either."""
    try:
        stored = NOTES.read(folder / NOTES_FILE)
        return Notes(stored["waiting"], stored["models"], stored["results"])
    except KilnlineError:
        return Notes()


@contextmanager
def editing_notes(folder: Path) -> Iterator[Notes]:
    """Under a lock of their own, since another run may hold the folder's for hours."""
    with FileLock(folder.parent / ".notes.lock"):
        notes = read_notes(folder)
        yield notes
        NOTES.write(folder / NOTES_FILE, asdict(notes))
