"""What the stages read from elsewhere: a Hub data set's questions, and a server's episodes."""

from contextlib import closing
from dataclasses import replace
from typing import Any

from kilnline.branches.agent.data.settings import AUDIT, DataStages
from kilnline.branches.agent.data.store import unplayed_task
from kilnline.branches.agent.environment import HELD_OUT_SEEDS, TRAINING_SEEDS, act_at_random, play
from kilnline.branches.agent.environments import open_environment
from kilnline.branches.agent.openenv.client import RemoteConnection
from kilnline.branches.agent.text.environment import NotRepeatable
from kilnline.config.runtime import Runtime
from kilnline.core.errors import KilnlineError
from kilnline.core.hub_datasets import split_files
from kilnline.core.locations import HubDataset

_SAMPLED_SEEDS = [*HELD_OUT_SEEDS[:16], *TRAINING_SEEDS[:16]]


def hub_files(dataset: HubDataset, settings: DataStages) -> dict[str, str]:
    keys = ("agent.data.hub_config", "agent.data.hub_split")
    return split_files(dataset, settings.data.hub_split, settings.data.hub_config, keys)


def server_sample(settings: DataStages, runtime: Runtime, *, hurry: bool) -> list[Any] | None:
    """The server's replies on a few seeds, since OpenEnv gives an environment no version.

    None if the same seeds and actions give other replies each time. With `hurry`, a server that is
    down or full gets only one try.
    """
    if settings.data.repeatable is False:
        return None
    if hurry:
        with closing(RemoteConnection(settings.source, runtime.server_seconds)) as connection:
            if not connection.is_available():
                raise KilnlineError(
                    f"agent.source: {settings.source} cannot be reached, is full or refuses us. "
                    "Run again when it answers."
                )
    task = unplayed_task(settings.source, settings.data)
    with open_environment(task, replace(runtime, server_connections=1)) as environment:
        if task.task == AUDIT:
            return _audit_sample(environment)
        try:
            first = _episode_sample(environment)
            second = _episode_sample(environment)
        except NotRepeatable:
            return None
        return first if first == second else None


def _audit_sample(environment: Any) -> list[Any]:
    """Return each sampled case, and the reward of every legal action on it."""
    cases = environment.cases(_SAMPLED_SEEDS)
    pairs = [(case, action) for case in cases for action in case.legal_actions()]
    return [cases, environment.rewards(pairs)]


def _episode_sample(environment: Any) -> list[Any]:
    episodes = play(environment, act_at_random, _SAMPLED_SEEDS)
    steps = (step for episode in episodes for step in episode.steps)
    return [[step.text, step.legal, step.reward, step.done] for step in steps]
