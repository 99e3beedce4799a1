"""Batches of work, on processes that stay ordered, bounded and tied to their parent."""

import contextlib
import ctypes
import itertools
import multiprocessing
import os
import platform
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

from kilnline.core.errors import KilnlineError

Item = TypeVar("Item")
Result = TypeVar("Result")

_POLL_SECONDS = 0.2
_M_TRIM_THRESHOLD = -1  # parameters of glibc's mallopt
_M_MMAP_MAX = -4


def exit_with_parent(parent: int | None = None) -> None:
    """End this process soon after its parent dies, even if that was by `kill -9`."""
    watched = parent or os.getppid()

    def watch() -> None:
        while os.getppid() == watched:
            time.sleep(_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def exit_with_dvc() -> None:
    """End this process soon after the DVC that started it dies.

    DVC may not be the parent: it runs a stage in a shell, and dash or cmd.exe stays between.
    """
    import psutil  # here, since a machine that only trains need not have it

    ancestors = []
    with contextlib.suppress(psutil.Error):
        for ancestor in psutil.Process().parents():
            ancestors.append(ancestor)
            if "DVC_STAGE" not in ancestor.environ():
                break

    def watch() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            while all(process.status() != psutil.STATUS_ZOMBIE for process in ancestors):
                time.sleep(_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def is_rank() -> bool:
    """Whether a launcher started this process, as one of several that train together."""
    return "TORCHELASTIC_RUN_ID" in os.environ or (
        "RANK" in os.environ and "WORLD_SIZE" in os.environ
    )


def keep_freed_memory() -> None:
    """Stop glibc returning each large array to the kernel, only to fault it in again soon after."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_MMAP_MAX, 0)


def _start_worker(parent: int, threads: int) -> None:
    os.environ["RAYON_NUM_THREADS"] = str(threads)  # `tokenizers` would take every core in each
    exit_with_parent(parent)
    keep_freed_memory()


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def parallel_map(
    work: Callable[[Item], Result], jobs: Iterable[Item], workers: int | None, ahead: int = 2
) -> Generator[Result, None, None]:
    """Like `map`, on several processes. Each is at most `ahead` jobs ahead, to bound memory."""
    cores = workers or available_cores()
    # Look at the first jobs, so as to start no more workers than there are jobs.
    jobs = iter(jobs)
    first_jobs = list(itertools.islice(jobs, cores))
    jobs = itertools.chain(first_jobs, jobs)
    workers = len(first_jobs)
    if workers <= 1:
        yield from map(work, jobs)
        return
    # Spawned, since forking a process that has threads can deadlock.
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (os.getpid(), cores // workers))
    pending: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(work, job))
            if len(pending) > ahead * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise KilnlineError(
            "a worker process died, perhaps out of memory. Lower runtime.workers and run again."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def batches_by_size(
    items: Iterable[Item], size_of: Callable[[Item], int], full: int, most_items: int | None = None
) -> Iterator[list[Item]]:
    """Yield batches that end once their size reaches `full`, or their length `most_items`."""
    batch: list[Item] = []
    size = 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= full or len(batch) == most_items:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch
