"""The policy before and after REINFORCE on held-out seeds, beside random and constant play."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kilnline.branches.agent.environment import Actor, Environment, Episode, play
from kilnline.branches.agent.reporting import (
    AFTER,
    BEFORE,
    reward_change,
    reward_curves,
    reward_headline,
    shown_cases,
    standing,
)
from kilnline.branches.agent.saved import load_policy, scoring_precision
from kilnline.branches.agent.settings import EvaluateSettings
from kilnline.scoring.bootstrap import interval, resampled_means
from kilnline.scoring.evaluation import Cell, Chart, Evaluation, Item, Sample, Table

RANDOM = "random"
UNCONSTRAINED = f"{AFTER}, unconstrained"
_CONSTANTS = 12  # the actions that are tried, of those that are most often legal
_METRIC_KEYS = {
    BEFORE: "before_reinforce",
    UNCONSTRAINED: "after_reinforce_unconstrained",
    RANDOM: "random",
}
Played = dict[str, list[Episode]]  # by policy


def evaluate_episodes(
    environment: Environment,
    at_random: list[Episode],
    model: Path,
    settings: EvaluateSettings,
    device: torch.device,
) -> tuple[Evaluation, dict[str, Any], list[Any], list[Any]]:
    """Score every policy on the seeds of these held-out episodes, which random play stored.

    Return the evaluation, its metrics, and the observations and answers for users' metrics.
    """
    played = _play_policies(environment, at_random, model, settings, device)
    played[RANDOM] = at_random
    baselines = [RANDOM]
    metric_keys = dict(_METRIC_KEYS)
    constants = _play_constants(environment, at_random)
    if constants:
        best = max(constants, key=lambda name: _returns(constants[name]).sum())
        played[best] = constants[best]
        baselines.append(best)
        metric_keys[best] = "best_constant"

    scores = {name: _scores(episodes) for name, episodes in played.items()}
    others = {key: scores[name] for name, key in metric_keys.items() if name in scores}
    trained = played[AFTER]
    evaluation = Evaluation(
        headline=reward_headline(_returns(trained)),
        verdict=_verdict(played, scores, baselines),
        tables=[_table(scores)],
        charts=_charts(scores, baselines, model),
        item_metric="reward",
        items=[Item(_identity(episode), "all", episode.total) for episode in trained],
        samples=_transcripts(played, settings.transcripts),
    )
    observations = [[step.text for step in episode.steps] for episode in trained]
    answers = [list(episode.actions) for episode in trained]
    return evaluation, scores[AFTER] | others, observations, answers


def _play_policies(
    environment: Environment,
    at_random: list[Episode],
    model: Path,
    settings: EvaluateSettings,
    device: torch.device,
) -> Played:
    """Play the policy after and before REINFORCE, and the former without constraints too."""
    seeds = [episode.seed for episode in at_random]
    lists_actions = any(step.legal for episode in at_random for step in episode.steps)
    free_seeds = seeds[: settings.unconstrained_cases] if lists_actions else []
    played = Played()
    for name in (AFTER, BEFORE):
        policy = load_policy(model, before=name == BEFORE).to(device)
        actor = policy.decider(environment.system, settings.batch_size)
        with scoring_precision(model, device):
            played[name] = play(environment, actor, seeds)
            if name == AFTER and policy.constrained and free_seeds:
                policy.constrained = False
                played[UNCONSTRAINED] = play(environment, actor, free_seeds)
    return played


def _play_constants(environment: Environment, at_random: list[Episode]) -> Played:
    """Play a constant policy for each of the actions that are most often legal."""
    seeds = [episode.seed for episode in at_random]
    steps = [step for episode in at_random for step in episode.steps]
    counts = Counter(action for step in steps for action in step.legal)
    played = Played()
    for action, _ in counts.most_common(_CONSTANTS):
        played[f"always {action!r:.40}"] = play(environment, _always(action), seeds)
    return played


def _charts(scores: dict[str, dict[str, Any]], baselines: list[str], model: Path) -> list[Chart]:
    names = [*baselines, BEFORE, AFTER]
    rewards = [scores[name]["reward"] for name in names]
    bars = Chart("Held-out reward", "policy", "mean reward", names, {"reward": rewards})
    return [bars, *reward_curves(model, {name: scores[name]["reward"] for name in baselines})]


def _always(action: str) -> Actor:
    """Return an actor that takes this action, or where that is not legal the first that is."""

    def choose(legal: Sequence[str]) -> str:
        return action if action in legal or not legal else legal[0]

    return lambda episodes: [[choose(episode.steps[-1].legal)] for episode in episodes]


def _returns(episodes: Sequence[Episode]) -> np.ndarray:
    return np.array([episode.total for episode in episodes])


def _scores(episodes: Sequence[Episode]) -> dict[str, Any]:
    low, high = interval(resampled_means(_returns(episodes)))
    means = {
        "reward": _returns(episodes).mean(),
        "reward_low": low,
        "reward_high": high,
        "turns": np.mean([len(episode.actions) for episode in episodes]),
        "cut_off_rate": np.mean([not episode.steps[-1].done for episode in episodes]),
        "valid_action_rate": np.mean([episode.steps[-1].is_valid for episode in episodes]),
    }
    return {"episodes": len(episodes)} | {key: round(float(mean), 6) for key, mean in means.items()}


def _table(scores: dict[str, dict[str, Any]]) -> Table:
    columns = ["policy", "episodes", "mean reward", "95% interval", "turns", "cut off", "valid"]
    rows: list[list[Cell]] = [
        [
            name,
            found["episodes"],
            round(found["reward"], 3),
            "{reward_low:.3f} to {reward_high:.3f}".format(**found),
            *(round(found[key], 3) for key in ("turns", "cut_off_rate", "valid_action_rate")),
        ]
        for name, found in scores.items()
    ]
    return Table("Held-out episodes", columns, rows)


def _verdict(played: Played, scores: dict[str, dict[str, Any]], baselines: list[str]) -> str:
    text = reward_change(_returns(played[BEFORE]), _returns(played[AFTER]))
    decimals = reward_headline(_returns(played[AFTER])).decimals
    text += f" Random play gets {scores[RANDOM]['reward']:.{decimals}f}"
    for best in baselines[1:]:
        text += f", and the best constant policy, {best}, {scores[best]['reward']:.{decimals}f}"
    others = {name: _returns(played[name]) for name in (BEFORE, *baselines)}
    return f"{text}. {standing(_returns(played[AFTER]), others)}"


def _identity(episode: Episode) -> str:
    opening = json.dumps([episode.seed, episode.steps[0].text])
    return hashlib.sha256(opening.encode()).hexdigest()[:16]


def _transcripts(played: Played, count: int) -> list[Sample]:
    samples = []
    for at, note in shown_cases(_returns(played[AFTER]), count):
        parts = [
            f"{name}, with a return of {played[name][at].total:g}:\n{_transcript(played[name][at])}"
            for name in (AFTER, BEFORE)
        ]
        samples.append(Sample(f"Seed {played[AFTER][at].seed}{note}", "\n\n".join(parts)))
    return samples


def _transcript(episode: Episode) -> str:
    lines = [f"environment: {episode.steps[0].text}"]
    for action, step in zip(episode.actions, episode.steps[1:], strict=True):
        line = f"policy: {action}"
        if step.reward is not None:
            line += f" (reward {step.reward:g})"
        if not step.is_valid:
            line += ", which is not legal"
        lines.append(line)
        if step.text:
            lines.append(f"environment: {step.text}")
    if not episode.steps[-1].done:
        lines.append("(cut off at agent.data.max_turns)")
    return "\n".join(lines)
