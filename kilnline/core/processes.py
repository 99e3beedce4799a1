"""Worker processes that stay ordered, bounded and tied to their parent."""

import multiprocessing
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

from kilnline.core.errors import KilnlineError

Job = TypeVar("Job")
Result = TypeVar("Result")


def exit_with_parent(parent: int | None = None) -> None:
    """End this process soon after its parent dies, even if that was by `kill -9`."""
    watched = parent or os.getppid()

    def watch() -> None:
        while os.getppid() == watched:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def parallel_map(
    work: Callable[[Job], Result], jobs: Iterable[Job], workers: int | None
) -> Iterator[Result]:
    """Like `map`, on several processes. Only a few jobs are in flight, so memory stays flat."""
    workers = workers or available_cores()
    if workers == 1:
        yield from map(work, jobs)
        return
    # Spawned, since forking a process that has threads can deadlock.
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(workers, context, exit_with_parent, (os.getpid(),))
    pending: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(work, job))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise KilnlineError(
            "a worker process died, perhaps out of memory. Lower runtime.workers and run again."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
