"""One run, from a checked request to its kept result. A scheduler orders the stages."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from kilnline.config.layers import with_overrides
from kilnline.core.errors import KilnlineError
from kilnline.core.user_stages import PIPELINE_FILE
from kilnline.core.yaml_files import read_yaml
from kilnline.project.absent import absence_notes
from kilnline.project.chains import follow_branches
from kilnline.project.link import write_fingerprints
from kilnline.project.params import Params, load_params
from kilnline.project.pins import write_pins
from kilnline.project.producers import produced_inputs
from kilnline.project.remotes import asking_once, current_pins
from kilnline.runs.executor import Executor, Log, Scheduler
from kilnline.runs.graph import Graph, after_producers, read_graph, up_to
from kilnline.runs.locks import project_lock
from kilnline.runs.records import Record, check_name, keep
from kilnline.runs.repair import repair_records
from kilnline.runs.repository import open_repository
from kilnline.runs.request import Request, check
from kilnline.runs.snapshot import copy_inputs, copy_plugins, snapshot


@dataclass(frozen=True)
class Run:
    root: Path
    folder: Path  # the workspace or a snapshot
    request: Request
    params: Params
    graph: Graph
    executor: Executor

    def execute(self, scheduler: Scheduler) -> Path:
        """Bring the stages up to date, and return the folder that keeps the result."""
        executor = self.executor
        links = [  # `prepare` has done all that they do, unless there is a checkpoint to inspect
            f"link@{name}"
            for name, branch in self.params.branches.items()
            if f"link@{name}" in self.graph and not branch.has_start
        ]
        try:
            executor.reuse_cached(links)
            scheduler(executor)
        finally:
            executor.stop()
        if load_params(self.folder).branches != self.params.branches:
            raise KilnlineError(
                "params changed during the run, so its stages may not belong together. "
                "Run again; what is still valid is cached."
            )
        with open_repository(self.folder) as repo:
            locked = read_yaml(self.folder / "dvc.lock")["stages"]
            record = Record(
                name=self.request.name,
                finished=datetime.now(UTC).isoformat(timespec="milliseconds"),
                deployment=self.request.deployment,
                overrides=list(self.request.overrides),
                branches=list(self.params.branches),
                ran=executor.ran,
                stages={name: locked[name] for name in self.graph},
            )
            cache = Path(repo.cache.local_cache_dir)
            return keep(self.root, self.folder, cache, self.graph, record)


@contextmanager
def prepare(root: Path, request: Request, log: Log) -> Iterator[Run]:
    """Refuse a bad request, then take a snapshot or wait for the workspace."""
    check(root, request)
    repair_records(root)
    with ExitStack() as stack:
        stack.enter_context(project_lock(root, f"the name {request.name}", log))
        if request.overrides:
            raw = with_overrides(read_yaml(root / "params.yaml"), request.overrides)
            folder = stack.enter_context(snapshot(root, raw))
        else:
            stack.enter_context(project_lock(root, "the workspace", log))
            folder = root
        check_name(root, request.name)
        for note in follow_branches(folder, load_params(folder)):
            if folder == root:
                log(note)
        params = load_params(folder)
        graph = read_graph(folder)
        if folder != root:
            copy_inputs(root, folder, graph)
            copy_plugins(root, folder, params)
        graph = up_to(_with_producers(graph, root, folder, params), request.target)
        linked = [branch for name, branch in params.branches.items() if f"link@{name}" in graph]
        stack.enter_context(asking_once())
        for branch in linked:
            write_pins(branch.paths.pins, current_pins(branch, params.runtime, log))
            if graph[f"link@{branch.name}"].always_runs:  # what it must hash has yet to be made
                continue
            has_changed = write_fingerprints(branch)
            notes = absence_notes([branch])
            if has_changed:
                notes += branch.left_out_notes()
            for note in notes:
                log(note)
        executor = Executor(root, folder, graph, request.name, force=request.force)
        stack.callback(executor.stop)
        yield Run(root, folder, request, params, graph, executor)


def _with_producers(graph: Graph, root: Path, folder: Path, params: Params) -> Graph:
    """Put the user's stages that make a branch's inputs before that branch's `link`.

    A snapshot holds only the top dvc.yaml. `link` has DVC run the stages of any other.
    """
    for name, branch in params.branches.items():
        if f"link@{name}" not in graph:
            continue
        outputs = produced_inputs(folder, branch)
        producers = [output.stage for output in outputs if output.file == PIPELINE_FILE]
        if outputs or (folder != root and produced_inputs(root, branch)):
            graph = after_producers(graph, name, producers)
    return graph
