"""The flows. Their docstrings are the text of the UI's forms.

No parameter is optional by `None`, which the UI would show as a choice of types.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from prefect import State, flow, get_client, get_run_logger
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext

from flows.artifacts import publish_ranking, publish_run
from flows.gate import against_previous, previous_run
from flows.lifetime import end_with_worker
from flows.logs import hide_tracebacks_of_our_errors
from flows.stages import as_tasks
from kilnline.compare.ranking import rank
from kilnline.compare.sweep_page import keep_page
from kilnline.core.locations import origin
from kilnline.project.params import Preset
from kilnline.runs.records import free_name
from kilnline.runs.request import Request
from kilnline.runs.run import Run, prepare
from kilnline.runs.sweep import Sweep, expand, require_success, run_sweep, unfinished_name


@flow(persist_result=False)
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
        name: Its name here and in kilnline diff. Empty: the one that Prefect gave it.
        seeds: How many seeds to train with. Several are kept as NAME-seed0 and so on.
        fail_if_worse: End as Worse if the scores are worse than this deployment's last run's.
    """
    request = _request(preset, branches, target, overrides, force, name)
    if seeds == 1:
        name = _single_run(request)
        runs = [name]
    else:
        done = _sweep(request, [{}], seeds)
        name = done.name
        runs = [result.run for result in done.results]
    failure = against_previous(origin(), runs) if fail_if_worse else None
    return failure or name


@flow(persist_result=False)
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
        name: The runs are NAME-1, NAME-2 and so on. Empty: this flow run's name.
        seeds: How many seeds to train each combination with.
    """
    base = _request(preset, branches, target, overrides, force, name)
    return [result.run for result in _sweep(base, expand(grid), seeds).results]


def _single_run(request: Request) -> str:
    """Make and publish one run, and return its name."""
    root = origin()
    log = get_run_logger().info
    request = replace(request, name=request.name or free_name(root, _flow_run().name))
    _rename_flow_run(request.name)
    with prepare(root, request, log) as run:
        kept = run.execute(as_tasks)
    log(f"run {request.name} is in {kept}")
    previous = previous_run(root, [request.name])
    publish_run(kept, kept.with_name(previous) if previous else None)
    return request.name


def _sweep(base: Request, points: list[dict[str, str]], seeds: int) -> Sweep:
    root = origin()
    log = get_run_logger().info
    if not base.name:  # Retry and a repeated request go on with the sweep that they began
        wish = _flow_run().name
        name = unfinished_name(root, base, points, seeds, wish) or free_name(root, wish)
        base = replace(base, name=name)
    _rename_flow_run(base.name)
    done = run_sweep(root, base, points, seeds, _execute_as_subflow, log)
    ranking = rank(root, done)
    publish_ranking(ranking, keep_page(root, ranking), base.deployment)
    require_success(done.results)
    return done


def _execute_as_subflow(run: Run) -> Path:
    @flow(name="sweep-run", flow_run_name=run.request.name, persist_result=False)
    def sweep_run(overrides: list[str]) -> Path:
        kept = run.execute(as_tasks)
        publish_run(kept, None)
        return kept

    return sweep_run(list(run.request.overrides))


def _request(
    preset: str,
    branches: Sequence[str],
    target: str,
    overrides: Sequence[str],
    force: bool,
    name: str,
) -> Request:
    """Begin a flow run, and turn its form into a request, whose name may be empty."""
    end_with_worker()
    hide_tracebacks_of_our_errors()
    context = FlowRunContext.get()
    assert context and context.flow
    deployment = None
    if deployment_id := _flow_run().deployment_id:
        with get_client(sync_client=True) as client:
            deployment = f"{context.flow.name}/{client.read_deployment(deployment_id).name}"
    chosen = []
    if preset != "auto":
        chosen.append(f"preset={preset}")
    if branches:
        chosen.append(f"branches=[{','.join(branches)}]")
    return Request(name.strip(), (*chosen, *overrides), target.strip(), force, deployment)


def _flow_run() -> FlowRun:
    context = FlowRunContext.get()
    assert context and context.flow_run
    return context.flow_run


def _rename_flow_run(name: str) -> None:
    """Give the flow run the name of its result, so that the UI and `kilnline diff` agree."""
    if name != _flow_run().name:
        with get_client(sync_client=True) as client:
            client.set_flow_run_name(_flow_run().id, name)
