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
from kilnline.branches.agent.reporting import AFTER, BEFORE, reward_curves, shown_cases, tie_warning
from kilnline.branches.agent.saved import load_policy, scoring_precision
from kilnline.branches.agent.settings import EvaluateSettings
from kilnline.scoring.bootstrap import interval, resampled_means
from kilnline.scoring.evaluation import Cell, Chart, Evaluation, Headline, Item, Sample, Table

RANDOM, UNCONSTRAINED = "random", f"{AFTER}, unconstrained"
_CONSTANTS = 12  # the actions that are tried, of those that are most often legal
Played = dict[str, list[Episode]]  # by policy


def evaluate_episodes(
    environment: Environment,
    at_random: list[Episode],
    model: Path,
    settings: EvaluateSettings,
    device: torch.device,
) -> tuple[Evaluation, dict[str, Any], list[Any], list[Any]]:
    """On the seeds of these held-out episodes, which random play stored.

    Also returns each episode's observations and answers, for the user's own metrics.
    """
    seeds, played = [episode.seed for episode in at_random], Played()
    counts = Counter(one for episode in at_random for step in episode.steps for one in step.legal)
    for name in (AFTER, BEFORE):
        policy = load_policy(model, before=name == BEFORE).to(device)
        actor = policy.decider(environment.system, settings.batch_size)
        with scoring_precision(model, device):
            played[name] = play(environment, actor, seeds)
            if name == AFTER and counts and policy.constrained and settings.unconstrained_cases:
                policy.constrained = False
                played[UNCONSTRAINED] = play(
                    environment, actor, seeds[: settings.unconstrained_cases]
                )
    played[RANDOM] = at_random
    constants = {
        f"always {action!r:.40}": play(environment, _always(action), seeds)
        for action, _ in counts.most_common(_CONSTANTS)
    }
    best = max(constants, key=lambda name: _returns(constants[name]).sum(), default=None)
    played |= {best: constants[best]} if best else {}

    scores = {name: _scores(episodes) for name, episodes in played.items()}
    rewards = {name: found["reward"] for name, found in scores.items()}
    baselines = [name for name in (RANDOM, best) if name]
    keys = {BEFORE: "before_reinforce", UNCONSTRAINED: "after_reinforce_unconstrained"}
    keys |= {RANDOM: RANDOM} | ({best: "best_constant"} if best else {})
    metrics = scores[AFTER] | {key: scores[name] for name, key in keys.items() if name in scores}
    bars = [*baselines, BEFORE, AFTER]
    evaluation = Evaluation(
        headline=Headline("mean reward", rewards[AFTER], lower_is_better=False),
        verdict=tie_warning(model) + _verdict(played, scores, baselines),
        tables=[_table(scores)],
        charts=[
            Chart(
                "Held-out reward",
                "policy",
                "mean reward",
                bars,
                {"reward": [*map(rewards.__getitem__, bars)]},
            ),
            *reward_curves(model, {name: rewards[name] for name in baselines}),
        ],
        item_metric="reward",
        items=[Item(_identity(episode), "all", episode.total) for episode in played[AFTER]],
        samples=_transcripts(played, settings.transcripts),
    )
    observations = [[step.text for step in episode.steps] for episode in played[AFTER]]
    return evaluation, metrics, observations, [list(one.actions) for one in played[AFTER]]


def _always(action: str) -> Actor:
    """Where the action is not legal, it takes the first that is."""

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
    return {"episodes": len(episodes)} | {key: round(float(one), 6) for key, one in means.items()}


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
    text = (
        "Mean held-out reward went from {before:.3f} before REINFORCE to {reward:.3f} after (95% "
        "interval {reward_low:.3f} to {reward_high:.3f}). Random play gets {random:.3f}"
    ).format(before=scores[BEFORE]["reward"], random=scores[RANDOM]["reward"], **scores[AFTER])
    for best in baselines[1:]:
        text += f", and the best constant policy, {best}, {scores[best]['reward']:.3f}"
    gains = {one: _returns(played[AFTER]) - _returns(played[one]) for one in (BEFORE, *baselines)}
    if level := [name for name, gain in gains.items() if interval(resampled_means(gain))[0] <= 0]:
        return f"{text}. The policy is not clearly better than these: {'; '.join(level)}."
    return f"{text}. The policy is clearly better than each of them."


def _identity(episode: Episode) -> str:
    return hashlib.sha256(json.dumps([episode.seed, episode.steps[0].text]).encode()).hexdigest()[
        :16
    ]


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
        note = "" if step.reward is None else f" (reward {step.reward:g})"
        lines.append(f"policy: {action}{note}{'' if step.is_valid else ', which is not legal'}")
        lines += [f"environment: {step.text}"] * bool(step.text)
    return "\n".join(lines + ["(cut off at agent.data.max_turns)"] * (not episode.steps[-1].done))
