"""Work in fixed shards, on this machine's cores or on a cluster. Finished shards are kept.

A shard is a folder, named by the hash of all that determines its files. So a stage that was killed,
or whose source has gained a file, makes only the shards that are not there yet.
"""

import hashlib
import importlib
import json
import os
import secrets
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from filelock import FileLock, Timeout

from kilnline.config.runtime import Runtime
from kilnline.core.files import content_hash
from kilnline.core.hashes import file_hashes
from kilnline.core.processes import parallel_map
from kilnline.core.progress import Progress

Item = TypeVar("Item")
Work = Callable[[Any, Path], Any]  # writes files into the folder, and returns JSON values
_RECORD = "shard.json"
_JOBS_AHEAD = 64  # results wait on disk, so a slow shard need not hold up the other workers
_LONGEST_BATCH = 8  # times the mean


class Job(NamedTuple):
    argument: Any
    key: Any  # JSON values that stand for the argument, and for the content of the files it names
    size: int  # in the progress bar's unit


class Shard(NamedTuple):
    folder: Path
    result: Any
    hashes: dict[str, str]  # of its files, by name


@dataclass(frozen=True)
class Shards:
    runtime: Runtime
    folder: Path
    code: dict[str, str]  # the hashes of the stage's modules
    used: set[str] = field(default_factory=set)

    def map(
        self, work: Work, jobs: Sequence[Job], label: str, unit: str, *, light: bool = False
    ) -> Iterator[Shard]:
        """Yield each job's shard, in order, making those that are not there yet.

        `light` work costs less than starting processes would, so it is done in this one.
        """
        folders = [self._folder_of(work, job) for job in jobs]
        self.used.update(folder.name for folder in folders)
        kept: dict[Path, Shard] = {}
        due: dict[Path, Any] = {}
        done = 0
        for folder, job in zip(folders, jobs, strict=True):
            shard = _read_shard(folder)
            if shard:
                kept[folder] = shard
                done += job.size
            else:
                shutil.rmtree(folder, ignore_errors=True)  # a damaged one
                due[folder] = job.argument
        if kept and len(jobs) > 1 and self.runtime.progress:
            print(f"{label}: {len(kept):,} of {len(jobs):,} shards are done", file=sys.stderr)
        total = sum(job.size for job in jobs)
        shown = self.runtime.progress and bool(due)
        with (
            closing(self._made(partial(_make, work), list(due.items()), light)) as made,
            Progress(label, total, unit, shown=shown, done=done) as progress,
        ):
            for folder, job in zip(folders, jobs, strict=True):
                if folder not in kept:
                    kept[folder] = next(made)
                    progress.advance(job.size)
                yield kept[folder]

    def _folder_of(self, work: Work, job: Job) -> Path:
        identity = [[self.code, work.__module__, work.__name__], job.key]
        return self.folder / hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]

    def _made(self, make: Callable[[Any], Shard], due: list[Any], light: bool) -> Any:
        if self.runtime.cluster:  # by name, since no result depends on where it was made
            on_cluster = importlib.import_module("kilnline.shards.cluster").cluster_map
            return on_cluster(make, due, self.runtime, self.folder, self.code)
        return parallel_map(make, due, 1 if light else self.runtime.workers, ahead=_JOBS_AHEAD)


@contextmanager
def open_shards(
    runtime: Runtime,
    folder: Path | None = None,
    code: dict[str, str] | None = None,
    *,
    prune: bool = False,
) -> Iterator[Shards]:
    """Lock a folder of shards for this block. Without a folder, nothing is kept.

    `prune` removes every shard that was not used, if the block succeeds.
    """
    with ExitStack() as stack:
        folder = folder or Path(stack.enter_context(tempfile.TemporaryDirectory()), "shards")
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_suffix(".lock"))
        try:
            stack.enter_context(lock.acquire(timeout=0))
        except Timeout:
            print("waiting for another run of this stage", file=sys.stderr, flush=True)
            stack.enter_context(lock)
        for leftover in folder.glob(".*.partial"):
            shutil.rmtree(leftover, ignore_errors=True)
        shards = Shards(runtime, folder, code or {})
        yield shards
        if prune:
            for entry in folder.iterdir():
                if entry.name not in shards.used:
                    shutil.rmtree(entry, ignore_errors=True)


def stable_batches(
    items: Iterable[Item], name_of: Callable[[Item], str], mean: int
) -> Iterator[list[Item]]:
    """Yield batches of about `mean` items.

    The items' names decide where batches end, so a new item changes one batch and not all later.
    """
    batch: list[Item] = []
    for item in items:
        batch.append(item)
        if (
            zlib.crc32(os.fsencode(name_of(item))) % mean == 0
            or len(batch) == _LONGEST_BATCH * mean
        ):
            yield batch
            batch = []
    if batch:
        yield batch


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # they lie on different disks
        shutil.copyfile(source, target)


def _make(work: Work, order: tuple[Path, Any]) -> Shard:
    folder, argument = order
    scratch = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}.partial")
    scratch.mkdir()
    try:
        result = json.loads(json.dumps(work(argument, scratch)))  # as it will be when read back
        hashes = {file.name: content_hash(file) for file in sorted(scratch.iterdir())}
        text = json.dumps([result, hashes])
        (scratch / _RECORD).write_text(f"{zlib.crc32(text.encode())} {text}")
        try:
            scratch.rename(folder)
        except OSError:
            if not folder.exists():  # otherwise a worker that was thought lost had finished it
                raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return Shard(folder, result, hashes)


def _read_shard(folder: Path) -> Shard | None:
    """Return the shard in this folder, or None if it is missing or damaged."""
    with suppress(OSError, ValueError):
        checksum, text = (folder / _RECORD).read_bytes().split(b" ", 1)
        if int(checksum) != zlib.crc32(text):
            return None
        result, hashes = json.loads(text)
        found = file_hashes([folder / name for name in hashes], linked=True)
        if found == list(hashes.values()):
            return Shard(folder, result, hashes)
    return None
