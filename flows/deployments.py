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
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.client.schemas.schedules import CronSchedule
from prefect.client.schemas.sorting import FlowRunSort
from prefect.exceptions import TerminationSignal
from prefect.runner import Runner
from prefect.schedules import Cron
from prefect.settings import get_current_settings
from prefect.states import Cancelled, Crashed

from flows.access import CLIENT_SECRET_VARIABLE
from flows.registration import NIGHTLY, describe_nightly, register
from flows.server import LocalServer
from kilnline.config.runtime import Runtime
from kilnline.core.errors import KilnlineError

_POLL_SECONDS = 2
_MOST_RUNS = 4  # at once; further ones wait


def serve(runtime: Runtime, local: LocalServer | None) -> None:
    """Serve until interrupted, on the `local` server or the one that Prefect's settings name."""
    schedule = nightly_schedule(runtime)
    _require_server()
    # Shutting down must not pause the deployments, or nightly would forget that it was switched on.
    runner = Runner("kilnline", _POLL_SECONDS, limit=_MOST_RUNS, pause_on_shutdown=False)
    registered = register(runner, schedule)
    if local:
        _close_abandoned_runs(registered)
    _skip_missed_schedules(registered)
    with suppress(KeyboardInterrupt, TerminationSignal):
        asyncio.run(_run(runner, _banner(local)))
    if local:
        _close_abandoned_runs(registered)


def _banner(local: LocalServer | None) -> str:
    settings = get_current_settings()
    variables = ["DO_NOT_TRACK=1", f"PREFECT_API_URL={shlex.quote(str(settings.api.url))}"]
    if local:  # the shell reads the secret, which so stays out of its history and of any log
        variables.append(f'{CLIENT_SECRET_VARIABLE}="$(cat {shlex.quote(str(local.secret_file))})"')
    prefect = shutil.which("prefect", path=Path(sys.executable).parent)
    command = [prefect] if prefect else [sys.executable, "-m", "prefect"]
    return (
        f"Prefect's UI is at {local.link if local else settings.ui_url}\n"
        f"{describe_nightly()}\n"
        "Start a run there, or in another shell:\n"
        f"  {' '.join(variables)} {shlex.join(command)} deployment run pipeline/default --watch"
    )


async def _run(runner: Runner, banner: str) -> None:
    async def announce() -> None:
        while runner.last_polled is None:  # until then the UI calls the deployments not ready
            await asyncio.sleep(0.1)
        print(banner, flush=True)

    announcing = asyncio.create_task(announce())
    await runner.start()
    announcing.cancel()


def nightly_schedule(runtime: Runtime) -> Any:
    """Return the schedule of params.yaml. Its parts are checked in turn, to name the wrong one."""
    cron = runtime.nightly_cron
    timezone = runtime.nightly_timezone
    if not _is_schedule(cron=cron):
        raise KilnlineError(
            f'runtime.nightly_cron: cannot read {cron!r}. Write five fields, as in "0 2 * * *".'
        )
    if not _is_schedule(cron=cron, timezone=timezone):
        raise KilnlineError(
            f"runtime.nightly_timezone: cannot read {timezone!r}. Write a name such as "
            "Europe/Paris."
        )
    return Cron(cron, timezone=timezone, slug=NIGHTLY)


def _is_schedule(**fields: str | None) -> bool:
    try:
        CronSchedule.model_validate(fields)
    except ValueError:
        return False
    return True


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


def _skip_missed_schedules(deployments: list[UUID]) -> None:
    """Of a schedule's times that passed while nothing was served, only the latest gets a run."""
    late = {
        "deployment_id": {"any_": deployments},
        "state": {"type": {"any_": ["SCHEDULED"]}},
        "expected_start_time": {"before_": datetime.now(UTC)},
    }
    skipped: Any = Cancelled(name="Skipped", message="`kilnline serve` was not running then.")
    with get_client(sync_client=True) as client:
        runs: list[Any] = []
        while True:
            page = client.read_flow_runs(
                flow_run_filter=FlowRunFilter.model_validate(late),
                sort=FlowRunSort.EXPECTED_START_TIME_DESC,
                offset=len(runs),
            )
            if not page:
                break
            runs += page
        made_up_for = set()
        for run in (run for run in runs if run.auto_scheduled):
            schedule = (run.deployment_id, run.created_by.id if run.created_by else None)
            if schedule in made_up_for:
                client.set_flow_run_state(run.id, skipped, force=True)
            made_up_for.add(schedule)


def _close_abandoned_runs(deployments: list[UUID]) -> None:
    """Mark runs that ended with `kilnline serve` as crashed, or they would stay Running."""
    unfinished = {"state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}}
    crashed: Any = Crashed(message="`kilnline serve` ended. Run again to resume.")

    def close(client: Any, which: dict[str, Any]) -> None:
        runs = FlowRunFilter.model_validate(unfinished | which)
        for run in client.read_flow_runs(flow_run_filter=runs):
            own = {"any_": [run.id]}
            close(client, {"parent_flow_run_id": own})
            tasks = TaskRunFilter.model_validate(unfinished | {"flow_run_id": own})
            for task in client.read_task_runs(task_run_filter=tasks):
                client.set_task_run_state(task.id, crashed, force=True)
            client.set_flow_run_state(run.id, crashed, force=True)

    with get_client(sync_client=True) as client:
        close(client, {"deployment_id": {"any_": deployments}})
