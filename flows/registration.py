"""Registers the deployments, and leaves alone what a user has saved on them in the UI."""

from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.schedules import Schedule
from prefect.types.entrypoint import EntrypointType

from flows.pipeline import pipeline, sweep

NIGHTLY = "nightly"  # the deployment's name, and the slug of the schedule that params give it
# Prefect updates only the fields that are marked as set, and the form of the parameters.
_OUR_FIELDS = {"name", "flow_name", "entrypoint", "version", "paused"}
_FROM_PARAMS = "params.yaml: "


def register(runner: Runner, schedule: Schedule) -> list[UUID]:
    """Add the deployments to the runner, and return their ids.

    `schedule` is the nightly one of params.yaml. It wins over the UI's only if it has changed.
    The deployment's version notes the last one, to tell an edit of params from one in the UI.
    """
    version = f"{_FROM_PARAMS}{schedule.cron}, {schedule.timezone}"
    saved = _saved(f"pipeline/{NIGHTLY}")
    # Earlier releases noted none, and then the schedule on the server stays.
    last = (saved.version or "") if saved else ""
    if saved and last.startswith(_FROM_PARAMS) and last != version:
        _set_schedule(saved, schedule)
    by_module: dict[str, Any] = {"entrypoint_type": EntrypointType.MODULE_PATH}
    deployments: list[Any] = [
        pipeline.to_deployment("default", **by_module),
        pipeline.to_deployment(
            NIGHTLY, schedule=schedule, paused=True, version=version, **by_module
        ),
        sweep.to_deployment("default", **by_module),
    ]
    registered: list[Any] = []
    for deployment in deployments:
        registered.append(runner.add_deployment(_sparing_saved_settings(deployment)))
    return registered


def describe_nightly() -> str:
    nightly = _saved(f"pipeline/{NIGHTLY}")
    assert nightly is not None
    times = [_describe(entry.schedule) for entry in nightly.schedules if entry.active]
    state = "paused; switch it on there" if nightly.paused else "on"
    return f"pipeline/{NIGHTLY} ({'; '.join(times) or 'no active schedule'}) is {state}."


def _describe(schedule: Any) -> str:
    rule = getattr(schedule, "cron", None) or getattr(schedule, "rrule", None)
    return f"{rule or f'every {schedule.interval}'}, {schedule.timezone or 'UTC'}"


def _saved(name: str) -> DeploymentResponse | None:
    with get_client(sync_client=True) as client:
        try:
            return client.read_deployment_by_name(name)
        except ObjectNotFound:
            return None


def _sparing_saved_settings(deployment: RunnerDeployment) -> RunnerDeployment:
    """Limit an update to our fields, or it would empty the saved parameters and schedules."""
    saved = _saved(deployment.full_name)
    if saved is None:
        return deployment
    update = deployment.model_copy(update={"paused": saved.paused, "schedules": None})
    update.model_fields_set.intersection_update(_OUR_FIELDS)
    return update


def _set_schedule(nightly: DeploymentResponse, schedule: Schedule) -> None:
    """Set the times of the nightly schedule. Its parameters and any other schedules stay."""
    cron = CronSchedule.model_validate({"cron": schedule.cron, "timezone": schedule.timezone})
    with get_client(sync_client=True) as client:
        for entry in nightly.schedules:
            if entry.slug == NIGHTLY:
                client.update_deployment_schedule(nightly.id, entry.id, schedule=cron)
                return
        added = DeploymentScheduleCreate(schedule=cron, slug=NIGHTLY)
        client.create_deployment_schedules(nightly.id, [added])
