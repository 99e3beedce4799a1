"""Brings single stages up to date, each in a process group that cannot outlive its run."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import chdir, suppress
from dataclasses import asdict
from pathlib import Path

from kilnline.config.runtime import RUN_VARIABLE
from kilnline.core.errors import KilnlineError
from kilnline.core.locations import ORIGIN_VARIABLE
from kilnline.core.progress import RELAY_VARIABLE, relayed_bars
from kilnline.runs.graph import Graph
from kilnline.runs.repository import open_repository
from kilnline.runs.reuse import record_links, reuse
from kilnline.runs.warm import WARM_STAGES, warm_variables
from kilnline.runs.worker import StageOrder

Log = Callable[[str], None]


class Executor:
    """Any scheduler may call `run_stage`, from any thread, once the stage's upstream is done."""

    def __init__(self, root: Path, folder: Path, graph: Graph, name: str, *, force: bool) -> None:
        self.graph = graph
        self.ran: list[str] = []
        self.stopped = False
        self.successor: Executor | None = None  # the next run's, in a sweep
        self._root, self._folder, self._name, self._force = root, folder, name, force
        self._cached: set[str] = set()
        self._linked: set[str] = set()  # link stages that ran without a worker
        self._workers: set[subprocess.Popen[str]] = set()
        self._spare: subprocess.Popen[str] | None = None  # loads DVC while another stage runs
        self._guard = threading.Lock()

    def reuse_cached(self, links: Iterable[str]) -> None:
        """Settle at once all that needs no work, and the link stages whose work is done."""
        from dvc.lock import LockError

        if self._force:
            return
        # If another DVC process is at work on a stage, that stage's worker will wait for it.
        with (
            chdir(self._folder),  # DVC's run cache works only from inside the repository
            open_repository(self._folder) as repo,
            repo.scm_context(quiet=True),
            suppress(LockError),
        ):
            due = {name for name, node in self.graph.items() if node.always_runs}
            self._linked.update(record_links(repo, [name for name in links if name not in due]))
            left = (node for node in self.graph.values() if node.name not in self._linked | due)
            waits = {node.name: node.upstream for node in left}
            self._cached.update(reuse(repo, waits, done=self._linked))

    def run_stage(self, name: str, log: Log, *, bars: bool = False) -> bool:
        """Return whether the stage ran, rather than came from the cache.

        With `bars`, its progress is drawn on this process's terminal instead of being logged.
        """
        if name not in self._cached | self._linked:
            self._cached.update(self._work(name, log, bars))
        if name in self._cached:
            return False
        self.ran.append(name)
        return True

    def stop(self) -> None:
        with self._guard:
            self.stopped = True
            workers, spare, self._spare = list(self._workers), self._spare, None
            for worker in workers:
                assert worker.stdin
                worker.stdin.close()
        if spare:
            with spare:
                spare.kill()
        for worker in workers:
            worker.wait()

    def _followers(self, name: str) -> dict[str, list[str]]:
        done = {*self._cached, *self._linked, *self.ran}
        followers: dict[str, list[str]] = {}
        for node in self.graph.values():
            if node.always_runs:
                continue
            if any(parent == name or parent in followers for parent in node.upstream):
                followers[node.name] = [parent for parent in node.upstream if parent not in done]
        return followers

    def _work(self, name: str, log: Log, bars: bool) -> list[str]:
        with (
            tempfile.NamedTemporaryFile("r") as result,
            self._start(name, result.name, bars) as worker,
            relayed_bars(f"{name} | ") as draw,
        ):
            # A stage's stray child would otherwise live on, and hold the pipe open.
            threading.Thread(target=_end_group_after, args=(worker,), daemon=True).start()
            reason = ""  # the stage's own error, or else the last line
            try:
                assert worker.stdout
                for line in worker.stdout:
                    if line := draw(line).rstrip():
                        log(line)
                        reason = reason if reason.startswith("error: ") else line
                worker.wait()
            finally:
                with self._guard:
                    assert worker.stdin
                    worker.stdin.close()
                    self._workers.discard(worker)
            if worker.returncode == 0:
                return json.load(result)
        if self.stopped:
            raise KilnlineError(f"{name} was stopped. Run again to resume.")
        if worker.returncode < 0:
            reason = f"its process was ended by signal {-worker.returncode}. Run again to resume."
        raise KilnlineError(f"{name} failed: {reason.removeprefix('error: ')}")

    def _start(self, name: str, result_file: str, bars: bool) -> subprocess.Popen[str]:
        with self._guard:
            if self.stopped:
                raise KilnlineError(f"{name} did not start, since the run was stopped.")
            left = self.graph.keys() - self._cached - self._linked - set(self.ran)
            variables = {RELAY_VARIABLE: "1" if bars else ""}
            if any(one.partition("@")[0] in WARM_STAGES for one in left):
                variables |= warm_up()
            node = self.graph[name]
            order = StageOrder(
                stage=name,
                uses_device=node.uses_device,
                force=self._force,
                followers=self._followers(name),
                variables=variables,
                result_file=result_file,
                always_runs=node.always_runs,
            )
            worker, self._spare = self._spare or self._worker(), None
            if worker.poll() is not None:  # something ended it while it waited
                with worker:
                    worker = self._worker()
            print(json.dumps(asdict(order)), file=worker.stdin, flush=True)
            self._workers.add(worker)
            following = self if len(left) > len(self._workers) else self.successor
            if following and not following._spare:
                following._spare = following._worker()
        return worker

    def _worker(self) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [sys.executable, "-m", "kilnline.runs.worker"],
            cwd=self._folder,
            env=active_environment()
            | {ORIGIN_VARIABLE: str(self._root), RUN_VARIABLE: self._name, "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )


def _end_group_after(worker: subprocess.Popen[str]) -> None:
    worker.wait()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(worker.pid, signal.SIGKILL)


def active_environment() -> dict[str, str]:
    """The variables under which `python` in a command is this Python, activated or not."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    return {**os.environ, "PATH": path}


def warm_up() -> dict[str, str]:
    """Have torch imported in the background. Return the variables that lead a stage there."""
    return warm_variables(active_environment())


Scheduler = Callable[[Executor], None]


def in_threads(log: Log) -> Scheduler:
    """The scheduler that needs no server. Stages that do not depend on a failed one finish."""

    def schedule(executor: Executor) -> None:
        def run_stage(name: str, upstream: list[Future[None]]) -> None:
            for future in upstream:
                future.result()
            ran = executor.run_stage(
                name, lambda line: log(f"{name} | {line}"), bars=sys.stderr.isatty()
            )
            log(f"{name}: {'done' if ran else 'cached'}")

        futures: dict[str, Future[None]] = {}
        with ThreadPoolExecutor(len(executor.graph)) as pool:
            try:
                for name, node in executor.graph.items():
                    upstream = [futures[parent] for parent in node.upstream]
                    futures[name] = pool.submit(run_stage, name, upstream)
                errors = [future.exception() for future in futures.values()]
            finally:
                executor.stop()
        if error := next(filter(None, errors), None):
            raise error

    return schedule
