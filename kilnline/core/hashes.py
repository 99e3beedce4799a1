"""Hashes and other small answers, remembered so that what has not changed is not read again."""

import hashlib
import os
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from kilnline.core.files import hash_of_listing, list_files
from kilnline.core.locations import STATE, origin

_WORTH_SAYING_BYTES = 2**30
_COMMIT_SECONDS = 1.0
_SECOND_NS = 10**9
_COARSE_TICK_NS = 2 * _SECOND_NS  # of file systems that store whole seconds, such as FAT
_FINE_TICK_NS = _SECOND_NS // 50


def file_hashes(
    files: Sequence[Path], algorithm: str = "sha256", *, linked: bool = False
) -> list[str]:
    """Return each file's hash, reading only those that changed since they were last hashed.

    `linked` is for stages' outputs, which runs share as hard links under many paths.
    """
    if not files:
        return []
    keys = [_key(file, algorithm, linked) for file in files]
    with _remembered() as table:
        known: dict[bytes, str] = {}
        new: dict[bytes, Path] = {}
        for key, file in zip(keys, files, strict=True):
            if digest := _look_up(table, key):
                known[key] = digest
            else:
                new[key] = file
        size = sum(file.stat().st_size for file in new.values())
        if size > _WORTH_SAYING_BYTES:
            print(f"reading {size / 1e9:,.1f} GB once, to hash it", file=sys.stderr, flush=True)
        unsaved: dict[bytes, str] = {}
        last_saved = time.monotonic()
        for key, file in new.items():
            was_settled = _is_settled(file)
            known[key] = _read_hash(file, algorithm)
            if was_settled and _key(file, algorithm, linked) == key:  # not edited meanwhile
                unsaved[key] = known[key]
            if time.monotonic() - last_saved > _COMMIT_SECONDS:  # so that a kill loses little
                _save(table, unsaved)
                unsaved.clear()
                last_saved = time.monotonic()
        _save(table, unsaved)
    return [known[key] for key in keys]


def output_hash(path: Path) -> str:
    """Return the `content_hash` of a stage's output, from remembered hashes where possible."""
    files = list_files(path)
    hashes = file_hashes(files, linked=True)
    if not path.is_dir():
        return "".join(hashes)
    return hash_of_listing(path, zip(files, hashes, strict=True))


@contextmanager
def remembering(method: bytes) -> Iterator[Callable[[bytes, Callable[[], str]], str]]:
    """Yield `answer(question, work)`, which calls `work` only if this project never has.

    `method` names all else that an answer depends on.
    """
    prefix = hashlib.sha256(method).digest()
    new: dict[bytes, str] = {}
    with _remembered() as table:

        def answer(question: bytes, work: Callable[[], str]) -> str:
            key = prefix + hashlib.sha256(question).digest()
            known = _look_up(table, key)
            if known is not None:
                return known
            new[key] = work()
            return new[key]

        yield answer
        _save(table, new)


def _read_hash(file: Path, algorithm: str) -> str:
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, lambda: hashlib.new(algorithm, usedforsecurity=False))
    return digest.hexdigest()


def _look_up(table: sqlite3.Connection, key: bytes) -> str | None:
    try:
        row = table.execute("SELECT hash FROM hashes WHERE key = ?", (key,)).fetchone()
    except sqlite3.Error:
        return None
    return row[0] if row else None


def _save(table: sqlite3.Connection, answers: dict[bytes, str]) -> None:
    if answers:
        with suppress(sqlite3.Error), table:
            table.executemany("REPLACE INTO hashes VALUES (?, ?)", answers.items())


def _key(file: Path, algorithm: str, linked: bool) -> bytes:
    """Return what identifies this version of the file.

    The change time catches an edit that keeps the size and date. Each new hard link moves it too,
    so it is left out for linked files.
    """
    status = file.stat()
    place = file.name if linked else f"{status.st_ctime_ns} {os.path.realpath(file)}"
    return os.fsencode(f"{algorithm} {status.st_ino} {status.st_size} {status.st_mtime_ns} {place}")


def _is_settled(file: Path) -> bool:
    """Whether the file system's clock has ticked since the last change, so an edit would show."""
    changed = file.stat().st_ctime_ns
    tick = _COARSE_TICK_NS if changed % _SECOND_NS == 0 else _FINE_TICK_NS
    return time.time_ns() - changed > tick


@contextmanager
def _remembered() -> Iterator[sqlite3.Connection]:
    """Open the project's table. It only saves time, so one in memory will do if that fails."""
    path = origin() / STATE / "hashes.sqlite"
    try:
        path.parent.mkdir(exist_ok=True)
        table = _opened(path)
    except (OSError, sqlite3.Error) as error:
        if type(error) is sqlite3.DatabaseError:  # damaged, while its subclasses mean busy or full
            path.unlink(missing_ok=True)
        table = _opened(":memory:")
    with closing(table):
        yield table


def _opened(path: Path | str) -> sqlite3.Connection:
    table = sqlite3.connect(path, timeout=60)
    table.execute("CREATE TABLE IF NOT EXISTS hashes (key BLOB PRIMARY KEY, hash TEXT)")
    return table
