"""The flows. Their docstrings are the text of the UI's forms.

No parameter is optional by `None`, which the UI would show as a choice of types. The flows
read most parameters from Prefect's context, as `_result_name` must before they start.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from prefect import State, flow, get_client, get_run_logger
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.exceptions import TerminationSignal

from flows.artifacts import publish_diff, publish_ranking, publish_run, publish_runs_link
from flows.gate import against_previous, previous_run
from flows.lifetime import end_with_worker
from flows.logs import hide_tracebacks_of_our_errors
from flows.stages import as_tasks
from kilnline.compare.ranking import rank
from kilnline.compare.sources import open_with_its_seeds
from kilnline.compare.sweep_page import keep_page
from kilnline.core.advice import address_the_form
from kilnline.core.errors import KilnlineError
from kilnline.core.locations import origin
from kilnline.project.params import Preset
from kilnline.runs.records import SWEEPS, free_name
from kilnline.runs.request import Request
from kilnline.runs.results import kept_folder
from kilnline.runs.run import Run, prepare
from kilnline.runs.sweep import (
    SWEEP_FILE,
    Sweep,
    expand,
    read_sweep,
    require_success,
    run_sweep,
    unfinished_name,
)


def _result_name() -> str:
    """Choose the name that a flow run shares with its result, before Prefect logs anything of it.

    It is the parameter `name`, or else the free name nearest to the form's Run Name. Retry and a
    repeated request take the name of the sweep that they left unfinished, and so go on with it.
    """
    form = _context().parameters or {}
    if form["name"].strip():
        return form["name"].strip()
    root = origin()
    wish = _flow_run().name
    if "grid" not in form and form["seeds"] == 1:
        return free_name(root, wish)
    try:
        points = expand(form["grid"]) if "grid" in form else [{}]
        unfinished = unfinished_name(root, _request(form), points, form["seeds"], wish)
    except KilnlineError:
        return wish  # the flow meets this error again, and can then fail with its message
    return unfinished or free_name(root, wish)


@flow(flow_run_name=_result_name, persist_result=False)
def pipeline(
    preset: Literal["auto", Preset] = "auto",
    branches: Sequence[str] = (),
    target: str = "",
    overrides: Sequence[str] = (),
    force: bool = False,
    name: str = "",
    seeds: int = 1,
    fail_if_worse: bool = False,
) -> str | State:
    """Bring the stages of dvc.yaml up to date, and keep the result under a name.

    Args:
        preset: The size of the run. auto: as in params.yaml.
        branches: The names of the branches to run. Empty: as in params.yaml.
        target: The last stage to run, such as train or train@text. Empty: all.
        overrides: Each is KEY=VALUE, such as physics.train.lr=0.01.
        force: Rerun cached stages too.
        name: Its name here and in kilnline diff. Empty: the Run Name.
        seeds: How many seeds to train with. Several are kept as NAME-seed0 and so on.
        fail_if_worse: End as Worse if the scores are worse than this deployment's last run's.
    """
    request = _begin()
    runs = _single_run(request) if seeds == 1 else _run_with_seeds(request, seeds)
    failure = against_previous(origin(), runs) if fail_if_worse else None
    return failure or request.name


@flow(flow_run_name=_result_name, persist_result=False)
def sweep(
    grid: list[str],
    preset: Literal["auto", Preset] = "auto",
    branches: Sequence[str] = (),
    target: str = "",
    overrides: Sequence[str] = (),
    force: bool = False,
    name: str = "",
    seeds: int = 1,
) -> list[str]:
    """Run every combination in a grid, and rank the results.

    Args:
        grid: Each is KEY=VALUE,VALUE, such as physics.train.lr=0.003,0.01.
        preset: The size of the runs. auto: as in params.yaml.
        branches: The names of the branches to run. Empty: as in params.yaml.
        target: The last stage to run, such as evaluate. Empty: all.
        overrides: Each is KEY=VALUE, for all the runs.
        force: Rerun cached stages too.
        name: The runs are NAME-1, NAME-2 and so on. Empty: NAME is the Run Name.
        seeds: How many seeds to train each combination with.
    """
    return [result.run for result in _sweep(_begin(), expand(grid), seeds).results]


def _single_run(request: Request) -> list[str]:
    """Make and publish one run. Return its name, as `_run_with_seeds` returns several."""
    root = origin()
    log = get_run_logger().info
    with prepare(root, request, log) as run:
        kept = run.execute(as_tasks)
    log(f"run {request.name} is in {kept}")
    previous = previous_run(root, [request.name])
    publish_run(kept, kept.with_name(previous) if previous else None)
    return [request.name]


def _run_with_seeds(request: Request, seeds: int) -> list[str]:
    """Make a run for each seed, publish one diff for them all, and return their names."""
    root = origin()
    runs = [result.run for result in _sweep(request, [{}], seeds).results]
    previous = previous_run(root, runs)
    if previous:
        earlier = open_with_its_seeds(root, previous)
        publish_diff(earlier, open_with_its_seeds(root, runs[0]), request.deployment)
    return runs


def _sweep(base: Request, points: list[dict[str, str]], seeds: int) -> Sweep:
    root = origin()
    try:
        done = run_sweep(root, base, points, seeds, _execute_as_subflow, get_run_logger().info)
    except TerminationSignal:  # Cancel in the UI, after which Prefect allows 30 seconds
        _publish_finished_part(base)
        raise
    _publish_sweep(done, base.deployment)
    require_success(done.results)
    return done


def _publish_finished_part(base: Request) -> None:
    root = origin()
    file = root / SWEEPS / base.name / SWEEP_FILE
    if not file.is_file():
        return
    stored = read_sweep(file)
    # With no kept run, the file may be that of a deleted sweep which had this name.
    if any(kept_folder(root, result) for result in stored.results):
        _publish_sweep(stored, base.deployment)


def _publish_sweep(done: Sweep, deployment: str | None) -> None:
    root = origin()
    ranking = rank(root, done)
    publish_ranking(ranking, keep_page(root, ranking), deployment)


def _execute_as_subflow(run: Run) -> Path:
    @flow(name="sweep-run", flow_run_name=run.request.name, persist_result=False)
    def sweep_run(overrides: list[str]) -> Path:
        publish_runs_link(run.request.deployment)
        kept = run.execute(as_tasks)
        publish_run(kept, None)
        return kept

    return sweep_run(list(run.request.overrides))


def _begin() -> Request:
    """Begin a flow run, and return what its parameters ask for."""
    end_with_worker()
    hide_tracebacks_of_our_errors()
    address_the_form()
    request = _request(_context().parameters or {})
    publish_runs_link(request.deployment)
    return request


def _request(form: dict[str, Any]) -> Request:
    """Turn the parameters that both flows have into a request."""
    overrides = []
    if form["preset"] != "auto":
        overrides.append(f"preset={form['preset']}")
    if form["branches"]:
        overrides.append(f"branches=[{','.join(form['branches'])}]")
    overrides += form["overrides"]
    name = form["name"].strip() or _flow_run().name
    return Request(name, tuple(overrides), form["target"].strip(), form["force"], _deployment())


def _deployment() -> str | None:
    """Name the flow run's deployment, as in pipeline/nightly. A direct call has none."""
    deployment_id = _flow_run().deployment_id
    if deployment_id is None:
        return None
    called = _context().flow
    assert called
    with get_client(sync_client=True) as client:
        return f"{called.name}/{client.read_deployment(deployment_id).name}"


def _context() -> FlowRunContext:
    context = FlowRunContext.get()
    assert context
    return context


def _flow_run() -> FlowRun:
    flow_run = _context().flow_run
    assert flow_run
    return flow_run
