"""From an environment to the stored cases or episodes."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path

import numpy as np

from kilnline.branches.agent.audit.varied import generate_varied
from kilnline.branches.agent.data.settings import AUDIT, FIXED, VARIED, DataSettings
from kilnline.branches.agent.data.store import (
    CASES,
    EPISODES,
    Task,
    unplayed_task,
    write_cases,
    write_episodes,
    write_task,
)
from kilnline.branches.agent.environment import (
    HELD_OUT_SEEDS,
    TRAINING_SEEDS,
    Episode,
    act_at_random,
    play,
)
from kilnline.branches.agent.environments import open_environment
from kilnline.branches.agent.prompts.ingest import store_prompts
from kilnline.branches.agent.sources.questions import read_questions
from kilnline.branches.agent.text.environment import NotRepeatable, TextEnvironment
from kilnline.config.runtime import Runtime
from kilnline.core.errors import Wording
from kilnline.core.formats import write_manifest
from kilnline.core.locations import BUILTIN
from kilnline.core.plugins import is_plugin
from kilnline.core.unread import print_notes

_SYNTHETIC = "Synthetic audit cases under invented regulations. They are no compliance advice."
_REPLAYED = 200  # episodes, to see whether they repeat


def ingest(source: str, settings: DataSettings, runtime: Runtime, folder: Path) -> str:
    """Store training and held-out examples in `folder`, and return what to tell the user."""
    if settings.reward:
        return store_prompts(source, settings, folder)
    seeds = {
        "train": TRAINING_SEEDS[: settings.warm_cases],
        "held_out": HELD_OUT_SEEDS[: settings.held_out_cases],
    }
    store = _store_cases if settings.task == AUDIT else _store_episodes
    return store(source, settings, runtime, seeds, folder)


def _store_cases(
    source: str, settings: DataSettings, runtime: Runtime, seeds: dict[str, range], folder: Path
) -> str:
    questions, provenance = read_questions(settings)
    task = Task(source, questions, level=settings.level)
    with open_environment(task, runtime) as environment:
        environment.notes = Counter()
        splits = {split: environment.cases(seeds[split]) for split in seeds}
        print_notes(environment.notes, "warning: ")
        first = splits["train"][0]
        environment.rewards([(first, first.legal_actions()[0])])  # a fault shows before training
    for split, cases in splits.items():
        write_cases(folder, split, cases)
    # The level is a property of the cases, so a server's own get none of the varied level's aids.
    is_varied = first == generate_varied(first.seed)[0]
    write_task(folder, task._replace(level=VARIED if is_varied else FIXED))
    about = _SYNTHETIC if source == BUILTIN else f"Audit cases from {_origin(source)}."
    write_manifest(
        folder,
        CASES,
        source=source,
        description=about + provenance,
        params=asdict(settings),
        counts={split: Counter(case.tier for case in cases) for split, cases in splits.items()},
    )
    seen = {case.target_id for case in splits["train"]}
    shared = sum(case.target_id in seen for case in splits["held_out"])
    return f"{settings.held_out_cases:,} held-out cases, {shared:,} of them on a training account"


def _store_episodes(
    source: str, settings: DataSettings, runtime: Runtime, seeds: dict[str, range], folder: Path
) -> str:
    task = unplayed_task(source, settings)
    with open_environment(task, runtime) as environment:
        repeats = settings.repeatable
        if repeats is None:
            repeats = _repeats(environment, seeds["train"][:_REPLAYED])
        environment.is_repeatable = repeats
        environment.notes = Counter()
        splits = {split: play(environment, act_at_random, seeds[split]) for split in seeds}
        print_notes(environment.notes, "warning: ")
        _require_game(environment, splits["train"])
        if environment.form.names() != [settings.action_field]:
            print(f"by the server's /schema, an action has {environment.form.names()}")
    returns = [episode.total for episode in splits["train"]]
    is_tied = min(returns) == max(returns)
    scale = 1.0 if is_tied else float(f"{np.std(returns):.3g}")
    write_task(
        folder, task._replace(repeatable=repeats, reward_scale=scale, lowest_return=min(returns))
    )
    for split, episodes in splits.items():
        write_episodes(folder, split, episodes)
    write_manifest(
        folder,
        EPISODES,
        source=source,
        description=f"Episodes of {_origin(source)}.",
        params=asdict(settings),
        counts={split: {"episodes": len(episodes)} for split, episodes in splits.items()},
    )
    return _describe_episodes(splits, is_found_unseeded=not repeats and settings.repeatable is None)


def _describe_episodes(splits: dict[str, list[Episode]], is_found_unseeded: bool) -> Wording:
    returns = [episode.total for episode in splits["train"]]
    seen = {episode.steps[0].text for episode in splits["train"]}
    shared = sum(episode.steps[0].text in seen for episode in splits["held_out"])
    lines = [
        f"{len(splits['held_out']):,} held-out episodes, {shared:,} of which begin as a training "
        f"one does; random play earns from {min(returns):g} to {max(returns):g}"
    ]
    if is_found_unseeded:
        lines.append(
            "the same seed and actions gave another episode, so runs will not repeat exactly, and "
            "training is slower. To fix that, draw the environment's random numbers from the seed."
        )
    return "\n".join(lines)


def _repeats(environment: TextEnvironment, seeds: range) -> bool:
    """Whether the same seeds and actions give the same episodes twice."""
    try:
        first = play(environment, act_at_random, seeds)
        second = play(environment, act_at_random, seeds)
    except NotRepeatable:
        return False
    return first == second


def _require_game(environment: TextEnvironment, episodes: list[Episode]) -> None:
    error = environment.connections.error
    if not any(episode.actions for episode in episodes):
        raise error("every episode was done at its reset. Return `done: false` there")
    if all(step.reward is None for episode in episodes for step in episode.steps):
        raise error(
            f"{len(episodes):,} random episodes gave no reward. Return a number as `reward`, or "
            "raise agent.data.max_turns if it comes later"
        )


def _origin(source: str) -> str:
    if source == BUILTIN:
        return "the builtin treasure hunt, a synthetic game"
    if is_plugin(source):
        return f"the project's environment {source}"
    return f"the OpenEnv server {source}"
