"""Locks that all runs of a project share. The system frees them when their process dies."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from kilnline.core.locations import STATE


def is_held(root: Path, resource: str) -> bool:
    """Whether some run of the project holds `resource` at this moment."""
    try:
        with _lock(root, resource).acquire(timeout=0):
            return False
    except Timeout:
        return True


@contextmanager
def project_lock(root: Path, resource: str, log: Callable[[str], None]) -> Iterator[None]:
    """Wait until no other run of the project holds `resource`."""
    lock = _lock(root, resource)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        log(f"waiting for its turn on {resource}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _lock(root: Path, resource: str) -> BaseFileLock:
    folder = root / STATE / "locks"
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / hashlib.sha256(resource.encode()).hexdigest()[:16])
