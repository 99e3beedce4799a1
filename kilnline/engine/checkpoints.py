"""A run's folder of checkpoints: one checksummed safetensors file each."""

import shutil
import sys
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from filelock import BaseFileLock, FileLock, Timeout

from kilnline.core.files import list_files
from kilnline.core.formats import LINEAGE_FILE

FINISHED = "finished"  # an empty file that marks a folder whose training has ended
_KEPT = 2  # the newest, and one to fall back on if that is damaged


@dataclass(frozen=True)
class Checkpoints:
    folder: Path
    relatives: tuple[Path, ...] = ()  # the folders of runs that differ only in their schedule
    missing: tuple[str, ...] = ()  # the names of such runs whose checkpoints are gone
    events: Path | None = None  # where the run's curves go, for TensorBoard
    reports: Path | None = None  # and for `dvc plots`

    def lock(self) -> BaseFileLock:
        """Return the lock that a run holds for as long as it trains from this folder."""
        return FileLock(self.folder.with_suffix(".lock"))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the lock. A second run with the same inputs waits here, then finds the work done."""
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = self.lock()
        try:
            lock.acquire(timeout=0)
        except Timeout:
            print("waiting for another run that trains the same model", file=sys.stderr, flush=True)
            lock.acquire()
        try:
            for leftover in self.folder.glob(".*.partial"):
                leftover.unlink()
            yield
        finally:
            lock.release()

    def name(self, step: int, crc: int) -> Path:
        """Name a checkpoint by its step and its CRC-32, which is 8 times quicker than SHA-256."""
        return self.folder / f"{step:09d}-{crc:08x}.safetensors"

    def files(self) -> list[Path]:
        """List the checkpoints, newest first."""
        return sorted(self.folder.glob("[0-9]*.safetensors"), reverse=True)

    def newest(self) -> Path | None:
        """Return the newest intact checkpoint, and delete the damaged ones after it."""
        files = self.files()
        for file in files:
            if is_sound(file):
                return file
            print(f"{file} is damaged; going back to the checkpoint before it", file=sys.stderr)
            file.unlink()
        if files:
            print("no sound checkpoint is left, so training starts afresh", file=sys.stderr)
        return None

    def at(self, step: int) -> Path | None:
        """Return the checkpoint of this step, or None if it is missing or damaged."""
        for file in self.files():
            if step_of(file) == step and is_sound(file):
                return file
        return None

    def remove(self, step: int) -> None:
        for file in self.files():
            if step_of(file) == step:
                file.unlink()

    def prune(self, spared: Collection[int], newest: int = _KEPT) -> None:
        """Delete all checkpoints but the `newest` few, and those of the `spared` steps."""
        for old in self.files()[newest:]:
            if step_of(old) not in spared:
                old.unlink()

    @property
    def replaced(self) -> Path:
        """Where `set_aside` puts the checkpoints, until a model is saved from new ones."""
        return self.folder.with_name(f"{self.folder.name}-replaced")

    def set_aside(self) -> None:
        """Start afresh but delete nothing: others may own these, and this run may not finish."""
        shutil.rmtree(self.replaced, ignore_errors=True)
        self.folder.rename(self.replaced)
        self.folder.mkdir()
        for record in self.replaced.glob("*.json"):
            shutil.copyfile(record, self.folder / record.name)

    def finish(self, spared: Collection[int]) -> None:
        """Keep the last checkpoint, for a longer run or in case the model is never saved."""
        self.prune(spared, newest=1)
        (self.folder / FINISHED).touch()


class Folders(NamedTuple):
    """What a train stage reads and writes, in any branch."""

    tokenizer: Path
    tokens: Path
    output: Path
    reports: Path
    checkpoints: Callable[..., Checkpoints]  # see `project.checkpoints.open_checkpoints`

    def add_tokenizer(self, model: Path) -> None:
        """Copy the tokenizer into a model's folder, so that it loads without being exported.

        The lineage stays behind, since it lists only what earlier runs were trained on.
        """
        for file in list_files(self.tokenizer):
            if file.parent == self.tokenizer and file.name != LINEAGE_FILE:
                shutil.copyfile(file, model / file.name)


def step_of(file: Path) -> int:
    return int(file.name.partition("-")[0])


def is_sound(file: Path) -> bool:
    """Whether the file still has the checksum that its name gives."""
    crc = 0
    with file.open("rb") as stream:
        while chunk := stream.read(2**20):
            crc = zlib.crc32(chunk, crc)
    return file.stem.endswith(f"-{crc:08x}")
