"""The nightly schedule, and its one switch.

Prefect has two: a deployment can be paused, and so can each of its schedules. Its list of
deployments shows only the second, and calls the schedule of a paused deployment "Active". So we
use only the schedule's own switch, and never leave the deployment paused.
"""

from typing import Any

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.schedules import Cron, Schedule

from kilnline.config.runtime import Runtime
from kilnline.core.errors import KilnlineError

NIGHTLY = "nightly"  # the deployment's name, and the slug of the schedule that params give it
NIGHTLY_DEPLOYMENT = f"pipeline/{NIGHTLY}"


def nightly_schedule(runtime: Runtime) -> Schedule:
    """Return the schedule of params.yaml, switched off.

    Its parts are checked in turn, to name the wrong one.
    """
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
    return Cron(cron, timezone=timezone, slug=NIGHTLY, active=False)


def _is_schedule(**fields: str | None) -> bool:
    try:
        CronSchedule.model_validate(fields)
    except ValueError:
        return False
    return True


def set_times(client: SyncPrefectClient, nightly: DeploymentResponse, schedule: Schedule) -> None:
    """Set the times of the nightly schedule. Its switch, its parameters and any others stay."""
    cron = CronSchedule.model_validate({"cron": schedule.cron, "timezone": schedule.timezone})
    for entry in nightly.schedules:
        if entry.slug == NIGHTLY:
            client.update_deployment_schedule(nightly.id, entry.id, schedule=cron)
            return
    added = DeploymentScheduleCreate(schedule=cron, slug=NIGHTLY, active=False)
    client.create_deployment_schedules(nightly.id, [added])


def read_with_one_switch(client: SyncPrefectClient) -> DeploymentResponse:
    """Read the nightly deployment. If it is paused, first pause its schedules instead.

    Earlier releases left it paused, and so can an automation or a call of the API.
    """
    nightly = client.read_deployment_by_name(NIGHTLY_DEPLOYMENT)
    if not nightly.paused:
        return nightly
    for entry in nightly.schedules:
        client.update_deployment_schedule(nightly.id, entry.id, active=False)
    client.resume_deployment(nightly.id)  # last, so that nothing can fire in between
    return client.read_deployment(nightly.id)


def describe_switch(nightly: DeploymentResponse) -> str:
    """Say whether the deployment will fire, and when, in the words that the UI uses."""
    active = [entry for entry in nightly.schedules if entry.active]
    if active:
        return f"{NIGHTLY_DEPLOYMENT} ({_times(active)}) is on."
    if nightly.schedules:
        times = _times(nightly.schedules)
        return f"{NIGHTLY_DEPLOYMENT} ({times}) is paused; switch it on, on its page in the UI."
    return f"{NIGHTLY_DEPLOYMENT} has no schedule; add one on its page in the UI."


def _times(entries: list[Any]) -> str:
    described = []
    for entry in entries:
        schedule = entry.schedule
        rule = getattr(schedule, "cron", None) or getattr(schedule, "rrule", None)
        described.append(f"{rule or f'every {schedule.interval}'}, {schedule.timezone or 'UTC'}")
    return "; ".join(sorted(described))
