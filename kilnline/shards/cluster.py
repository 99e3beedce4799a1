"""Shards on the Dask cluster that `runtime.cluster` names."""

import logging
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

from distributed import Client, KilledWorker

from kilnline.config.runtime import Runtime
from kilnline.core.code import INSTALLED, syntax_hash
from kilnline.core.errors import KilnlineError
from kilnline.core.packages import switch_off_telemetry

_IN_FLIGHT = 4096  # jobs name files and results are small, so the scheduler may see many


def cluster_map(
    work: Callable[[Any], Any],
    jobs: Sequence[Any],
    runtime: Runtime,
    shared: Path,
    code: dict[str, str],
) -> Iterator[Any]:
    """Like `map`. Dask gives the job of a worker that dies to another."""
    place = f"runtime.cluster: {runtime.cluster}"
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    try:
        client = Client(runtime.cluster, timeout=runtime.server_seconds, set_as_default=False)
    except (OSError, ValueError) as error:
        raise KilnlineError(
            f"{place}: no Dask scheduler answers ({error}). Check the address, or remove the key "
            "to work on this machine."
        ) from None
    with client:
        workers = client.nthreads()
        if not workers:
            print(f"{place} has no workers yet; waiting for them", file=sys.stderr, flush=True)
        elif runtime.progress:
            print(f"{len(jobs):,} shards go to {len(workers)} Dask workers", file=sys.stderr)
        own = {path: digest for path, digest in code.items() if _is_shared_module(path)}
        pending: deque[Any] = deque()
        try:
            for job in jobs:
                pending.append(client.submit(_run, work, (job,), shared, own, pure=False))
                if len(pending) >= _IN_FLIGHT:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        except KilledWorker:
            raise KilnlineError(
                f"{place}: one shard ended several workers, perhaps for lack of memory. Give them "
                "more, and run again; finished shards are kept."
            ) from None
        except ImportError as error:
            raise KilnlineError(
                f"{place}: a worker lacks a package ({error}). Start the scheduler and the workers "
                "in an environment with this version of kilnline."
            ) from None
        except (CancelledError, RuntimeError, ConnectionError) as error:
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            raise KilnlineError(
                f"{place}: the scheduler failed or went away ({reason}). Check that it has "
                "kilnline installed, and run again; finished shards are kept."
            ) from None


def _is_shared_module(path: str) -> bool:
    """Whether a worker must have this file. Not so stages.py, whose hash is of one stage only."""
    return path.startswith("kilnline/") and path.endswith(".py") and Path(path).name != "stages.py"


def _run(work: Callable[[Any], Any], job: tuple[Any], shared: Path, code: dict[str, str]) -> Any:
    """Do one job on a worker, if that sees the project's disk and has the same code."""
    switch_off_telemetry()
    host = os.uname().nodename
    if not shared.is_dir():
        raise KilnlineError(
            f"runtime.cluster: the worker on {host} does not see {shared}. The project and its "
            "source must be on a shared disk, at the same path on every machine."
        )
    for path, digest in code.items():
        file = INSTALLED / path
        if not file.is_file() or syntax_hash(file.read_bytes(), path, ours=True) != digest:
            raise KilnlineError(
                f"runtime.cluster: the worker on {host} has another {path}. Install the same "
                "version of kilnline there, and start the workers again."
            )
    return work(*job)
