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
        self._root = root
        self._folder = folder
        self._name = name
        self._force = force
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
            recorded = record_links(repo, [name for name in links if name not in due])
            self._linked.update(recorded)
            left = (node for node in self.graph.values() if node.name not in self._linked | due)
            waits = {node.name: node.upstream for node in left}
            reused = reuse(repo, waits, done=self._linked)
            self._cached.update(reused)

    def run_stage(self, name: str, log: Log, *, bars: bool = False) -> bool:
        """Return whether the stage ran, rather than came from the cache.

        With `bars`, its progress is drawn on this process's terminal instead of being logged.
        """
        if name not in self._cached | self._linked:
            reused = self._work(name, log, bars)
            self._cached.update(reused)
        if name in self._cached:
            return False
        self.ran.append(name)
        return True

    def stop(self) -> None:
        """End every worker and wait for it. A worker ends when its stdin closes."""
        with self._guard:
            self.stopped = True
            workers = list(self._workers)
            spare = self._spare
            self._spare = None
            for worker in workers:
                assert worker.stdin
                worker.stdin.close()
        if spare:
            with spare:
                spare.kill()
        for worker in workers:
            worker.wait()

    def _done(self) -> set[str]:
        return {*self._cached, *self._linked, *self.ran}

    def _followers(self, name: str) -> dict[str, list[str]]:
        """Return the stages downstream of this one, each with those that it still waits for."""
        done = self._done()
        followers: dict[str, list[str]] = {}
        for node in self.graph.values():
            if node.always_runs:
                continue
            if any(parent == name or parent in followers for parent in node.upstream):
                followers[node.name] = [parent for parent in node.upstream if parent not in done]
        return followers

    def _work(self, name: str, log: Log, bars: bool) -> list[str]:
        """Have a worker bring the stage up to date. Return the stages that came from the cache."""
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
                for output in worker.stdout:
                    line = draw(output).rstrip()
                    if not line:
                        continue
                    log(line)
                    if not reason.startswith("error: "):
                        reason = line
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
            left = self.graph.keys() - self._done()
            variables = {RELAY_VARIABLE: "1" if bars else ""}
            if any(stage.partition("@")[0] in WARM_STAGES for stage in left):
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
            worker = self._take_worker()
            print(json.dumps(asdict(order)), file=worker.stdin, flush=True)
            self._workers.add(worker)
            # A spare for the next stage of this run, or else for the next run of a sweep.
            following = self if len(left) > len(self._workers) else self.successor
            if following and not following._spare:
                following._spare = following._new_worker()
        return worker

    def _take_worker(self) -> subprocess.Popen[str]:
        spare = self._spare
        self._spare = None
        if spare is None:
            return self._new_worker()
        if spare.poll() is None:
            return spare
        with spare:  # something ended it while it waited, so close its pipes
            return self._new_worker()

    def _new_worker(self) -> subprocess.Popen[str]:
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
    """Return the variables under which `python` in a command is this Python, activated or not."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    return {**os.environ, "PATH": path}


def warm_up() -> dict[str, str]:
    """Have torch imported in the background. Return the variables that lead a stage there."""
    return warm_variables(active_environment())


Scheduler = Callable[[Executor], None]


def in_threads(log: Log) -> Scheduler:
    """Return the scheduler that needs no server. A failed stage stops only those that need it."""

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
        for error in errors:
            if error:
                raise error

    return schedule
