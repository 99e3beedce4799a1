"""Registers the deployments, and leaves alone what a user has saved on them in the UI."""

from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.client.schemas.responses import DeploymentResponse
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.schedules import Schedule
from prefect.types.entrypoint import EntrypointType

from flows.nightly import NIGHTLY, NIGHTLY_DEPLOYMENT, set_times
from flows.pipeline import pipeline, sweep

# Prefect updates only the fields that are marked as set, and the form of the parameters.
_OUR_FIELDS = {"name", "flow_name", "entrypoint", "version", "paused"}
_FROM_PARAMS = "params.yaml: "


def register(
    client: SyncPrefectClient, runner: Runner, schedule: Schedule, branches: list[str]
) -> list[UUID]:
    """Add the deployments to the runner, and return their ids.

    `schedule` is the nightly one of params.yaml. It wins over the UI's only if it has changed.
    The deployment's version notes the last one, to tell an edit of params from one in the UI.
    """
    version = f"{_FROM_PARAMS}{schedule.cron}, {schedule.timezone}"
    saved = _saved(client, NIGHTLY_DEPLOYMENT)
    # Earlier releases noted none, and then the schedule on the server stays.
    last = (saved.version or "") if saved else ""
    if saved and last.startswith(_FROM_PARAMS) and last != version:
        set_times(client, saved, schedule)
    by_module: dict[str, Any] = {"entrypoint_type": EntrypointType.MODULE_PATH}
    deployments: list[Any] = [
        pipeline.to_deployment("default", **by_module),
        pipeline.to_deployment(NIGHTLY, schedule=schedule, version=version, **by_module),
        sweep.to_deployment("default", **by_module),
    ]
    registered = []
    for deployment in deployments:
        added: Any = runner.add_deployment(_sparing_saved_settings(client, deployment))
        _offer_branches(client, client.read_deployment(added), branches)
        registered.append(added)
    return registered


def _saved(client: SyncPrefectClient, name: str) -> DeploymentResponse | None:
    try:
        return client.read_deployment_by_name(name)
    except ObjectNotFound:
        return None


def _sparing_saved_settings(
    client: SyncPrefectClient, deployment: RunnerDeployment
) -> RunnerDeployment:
    """Limit an update to our fields, or it would empty the saved parameters and schedules."""
    saved = _saved(client, deployment.full_name)
    if saved is None:
        return deployment
    update = deployment.model_copy(update={"paused": saved.paused, "schedules": None})
    update.model_fields_set.intersection_update(_OUR_FIELDS)
    return update


def _offer_branches(
    client: SyncPrefectClient, deployment: DeploymentResponse, branches: list[str]
) -> None:
    """Make the form's `branches` a choice among the project's, which no annotation can know."""
    # The server refuses a form that a saved value does not fit, such as a branch since renamed.
    saved = deployment.parameters.get("branches", [])
    form = deployment.parameter_openapi_schema
    assert form is not None
    form["properties"]["branches"]["items"]["enum"] = list(dict.fromkeys([*branches, *saved]))
    update = DeploymentUpdate.model_validate({"parameter_openapi_schema": form})
    client.update_deployment(deployment.id, update)
