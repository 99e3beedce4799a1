"""Serves the deployments: runs what is asked of them, and tidies up after an earlier server."""

import asyncio
import shlex
import shutil
import sys
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.client.schemas.sorting import FlowRunSort
from prefect.exceptions import ObjectNotFound, TerminationSignal
from prefect.runner import Runner
from prefect.settings import get_current_settings
from prefect.states import Cancelled, Crashed

from flows.access import CLIENT_SECRET_VARIABLE
from flows.nightly import describe_switch, nightly_schedule, read_with_one_switch
from flows.registration import register
from flows.server import LocalServer
from kilnline.core.errors import KilnlineError
from kilnline.project.params import Params

_POLL_SECONDS = 2
_MOST_RUNS = 4  # at once; further ones wait


def serve(params: Params, local: LocalServer | None) -> None:
    """Serve until interrupted, on the `local` server or the one that Prefect's settings name."""
    schedule = nightly_schedule(params.runtime)
    _require_server()
    # Shutting down must not pause the deployments, or nightly would forget that it was switched on.
    runner = Runner("kilnline", _POLL_SECONDS, limit=_MOST_RUNS, pause_on_shutdown=False)
    with get_client(sync_client=True) as client:
        registered = register(client, runner, schedule, [*params.branches, *params.switched_off])
        switch = describe_switch(read_with_one_switch(client))
        if local:
            _close_abandoned_runs(client, {"deployment_id": {"any_": registered}})
        for deployment in registered:
            _skip_missed_times(client, deployment)
        with suppress(KeyboardInterrupt, TerminationSignal):
            asyncio.run(_run(client, runner, local, switch))
        if local:
            _close_abandoned_runs(client, {"deployment_id": {"any_": registered}})


async def _run(
    client: SyncPrefectClient, runner: Runner, local: LocalServer | None, switch: str
) -> None:
    async def announce() -> None:
        while runner.last_polled is None:  # until then the UI calls the deployments not ready
            await asyncio.sleep(0.1)
        print(_banner(local, switch), flush=True)
        await _follow_switch(client, switch)

    announcing = asyncio.create_task(announce())
    await runner.start()
    announcing.cancel()


async def _follow_switch(client: SyncPrefectClient, said: str) -> None:
    """Print the banner's line about the nightly schedule again, whenever it is no longer true."""
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        try:
            nightly = await asyncio.to_thread(read_with_one_switch, client)
        except (httpx.HTTPError, ObjectNotFound):
            continue  # the runner reports a lost server, and the next start restores a deployment
        switch = describe_switch(nightly)
        if switch != said:
            print(switch, flush=True)
            said = switch


def _banner(local: LocalServer | None, switch: str) -> str:
    settings = get_current_settings()
    variables = ["DO_NOT_TRACK=1", f"PREFECT_API_URL={shlex.quote(str(settings.api.url))}"]
    if local:
        ui = local.link
        runs = f"All runs, their scores and their diffs are at {local.runs_link}"
        # The shell reads the secret, which so stays out of its history and of any log.
        variables.append(f'{CLIENT_SECRET_VARIABLE}="$(cat {shlex.quote(str(local.secret_file))})"')
    else:
        ui = str(settings.ui_url)
        runs = "`kilnline runs --html FILE` writes a page of all runs and their scores."
    prefect = shutil.which("prefect", path=Path(sys.executable).parent)
    command = [prefect] if prefect else [sys.executable, "-m", "prefect"]
    return (
        f"Prefect's UI is at {ui}\n"
        f"{runs}\n"
        f"{switch}\n"
        "Start a run in the UI, or in another shell:\n"
        f"  {' '.join(variables)} {shlex.join(command)} deployment run pipeline/default --watch"
    )


def _require_server() -> None:
    api = get_current_settings().api.url
    try:
        with get_client(sync_client=True) as client:
            client.hello().raise_for_status()
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        if isinstance(error, httpx.HTTPStatusError) and error.response.status_code == 401:
            raise KilnlineError(
                f"the Prefect server at {api} wants a login. Set {CLIENT_SECRET_VARIABLE} to its "
                "secret, or PREFECT_API_KEY for Prefect Cloud."
            ) from None
        raise KilnlineError(
            f"PREFECT_API_URL: no Prefect server answers at {api} ({error}). Correct it in "
            "the environment or your Prefect profile, or start a local server with "
            "`PREFECT_API_URL= kilnline serve`."
        ) from None


def _skip_missed_times(client: SyncPrefectClient, deployment_id: UUID) -> None:
    """Of a schedule's times that passed while nothing was served, only the latest gets a run.

    A schedule that has been switched off since gets none, though Prefect keeps its late runs.
    """
    deployment = client.read_deployment(deployment_id)
    needs_no_run: set[UUID | None] = {
        entry.id for entry in deployment.schedules if not entry.active
    }
    skipped: Any = Cancelled(name="Skipped", message="`kilnline serve` was not running then.")
    for run in _late_runs(client, deployment_id):
        schedule_id = run.created_by.id if run.created_by else None
        if schedule_id in needs_no_run:
            client.set_flow_run_state(run.id, skipped, force=True)
        needs_no_run.add(schedule_id)


def _late_runs(client: SyncPrefectClient, deployment_id: UUID) -> list[Any]:
    """List the runs that a deployment's schedules should have started by now, latest first."""
    late = {
        "deployment_id": {"any_": [deployment_id]},
        "state": {"type": {"any_": ["SCHEDULED"]}},
        "expected_start_time": {"before_": datetime.now(UTC)},
    }
    runs: list[Any] = []
    while True:
        page = client.read_flow_runs(
            flow_run_filter=FlowRunFilter.model_validate(late),
            sort=FlowRunSort.EXPECTED_START_TIME_DESC,
            offset=len(runs),
        )
        if not page:
            return [run for run in runs if run.auto_scheduled]
        runs += page


def _close_abandoned_runs(client: SyncPrefectClient, which: dict[str, Any]) -> None:
    """Mark runs that ended with `kilnline serve` as crashed, or they would stay Running.

    `which` is a filter of flow runs. Their subflows and tasks are closed too.
    """
    unfinished = {"state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}}
    crashed: Any = Crashed(message="`kilnline serve` ended. Run again to resume.")
    runs = FlowRunFilter.model_validate(unfinished | which)
    for run in client.read_flow_runs(flow_run_filter=runs):
        own = {"any_": [run.id]}
        _close_abandoned_runs(client, {"parent_flow_run_id": own})
        tasks = TaskRunFilter.model_validate(unfinished | {"flow_run_id": own})
        for task in client.read_task_runs(task_run_filter=tasks):
            client.set_task_run_state(task.id, crashed, force=True)
        client.set_flow_run_state(run.id, crashed, force=True)
