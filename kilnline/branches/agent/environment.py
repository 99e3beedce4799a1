"""What training and scoring know of an environment, and how they play its episodes."""

import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from random import Random
from typing import Any, NamedTuple

from kilnline.branches.agent.actions import ActionForm
from kilnline.branches.agent.connections import Connections

# Three ranges of seeds. The builtin audit keeps the first one's accounts to itself.
HELD_OUT_SEEDS = range(10**6)
VALIDATION_SEEDS = range(10**6, 2 * 10**6)
TRAINING_SEEDS = range(2 * 10**6, 2**31)


class Prompt(NamedTuple):
    """All that a policy acts on."""

    system: str | None
    turns: tuple[str, ...]  # the environment's texts and the policy's in turn
    legal: tuple[str, ...] = ()  # without any, the policy writes freely


class Step(NamedTuple):
    """An environment's answer to a reset or an action."""

    text: str
    legal: tuple[str, ...]
    reward: float | None
    done: bool
    is_valid: bool = True  # an invalid action is never sent, and ends its episode
    detail: Any = None  # what the environment needs in order to send the next action
    form: ActionForm | None = None  # of that action, if none are listed
    context: Prompt | None = None  # of a reset: a system message and turns that precede `text`


class Episode(NamedTuple):
    """One game, which the `samples` of a row share for as long as they act alike."""

    row: int
    seed: int
    samples: tuple[int, ...]
    steps: tuple[Step, ...] = ()  # the first answers the reset
    actions: tuple[str, ...] = ()
    slot: int = 0  # its place among the episodes that began together

    @property
    def total(self) -> float:
        """The episode's return: the sum of its rewards."""
        return sum(step.reward or 0.0 for step in self.steps)

    def prompt(self, system: str | None) -> Prompt:
        """Return the conversation so far, on which the next action is taken."""
        context = self.steps[0].context or Prompt(system, ())
        turns = list(context.turns)
        for step, action in zip(self.steps, self.actions, strict=False):
            turns += [step.text, action]
        last = self.steps[-1]
        return Prompt(context.system, (*turns, last.text), last.legal)

    def prompts(self, system: str | None) -> list[Prompt]:
        """Return the prompt on which each action was taken."""
        prompts = []
        for turn in range(len(self.actions)):
            past = self._replace(steps=self.steps[: turn + 1], actions=self.actions[:turn])
            prompts.append(past.prompt(system))
        return prompts


# For each episode, an action for each of its samples.
Actor = Callable[[Sequence[Episode]], Sequence[Sequence[str]]]


class Environment(ABC):
    system: str | None = None
    max_turns = 1
    is_repeatable = True  # whether a seed and the actions fix all that happens
    reward_scale = 1.0  # the unit of the entropy bonus and the KL penalty
    training_cases: int | None = None  # if only so many of TRAINING_SEEDS have a case
    validation_seeds = VALIDATION_SEEDS
    # Set this to count the keys of replies that go unread. Only the ingest stage does.
    notes: Counter[str] | None = None
    connections: Connections  # of an environment that speaks OpenEnv's messages

    @abstractmethod
    def advance(self, episodes: Sequence[Episode]) -> list[Step]:
        """Return the answer to each episode's last action, or to its reset if it has none."""


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+", text) or ["?"]


def act_at_random(episodes: Sequence[Episode]) -> list[list[str]]:
    """Draw a legal action, or where none is listed, make one from the observation's words."""

    def draw(episode: Episode, sample: int) -> str:
        last = episode.steps[-1]
        rng = Random(f"{episode.seed} {len(episode.actions)} {sample}")
        if last.legal:
            return rng.choice(last.legal)
        words = words_of(last.text)
        return last.form.draw(rng, words) if last.form else rng.choice(words)

    return [[draw(episode, sample) for sample in episode.samples] for episode in episodes]


def play(
    environment: Environment, actor: Actor, seeds: Sequence[int], samples: int = 1
) -> list[Episode]:
    """Play `samples` episodes of each seed to their end, and return them by row."""
    group = tuple(range(samples))
    if environment.is_repeatable:  # any connection can replay an episode, so all go at once
        waves = [[Episode(row, seed, group) for row, seed in enumerate(seeds)]]
    else:  # an episode keeps its connection
        size = environment.connections.count()
        alone = [
            Episode(row, seed, (sample,)) for row, seed in enumerate(seeds) for sample in group
        ]
        placed = [episode._replace(slot=at % size) for at, episode in enumerate(alone)]
        waves = [placed[at : at + size] for at in range(0, len(placed), size)]
    ended = []
    for wave in waves:
        ended += _play_together(environment, actor, wave)
    return sorted(ended, key=lambda episode: (episode.row, episode.samples))


def _play_together(environment: Environment, actor: Actor, going: list[Episode]) -> list[Episode]:
    """Play these episodes in step, so that the actor gets each turn's prompts as one batch."""
    ended = []
    while going:
        steps = environment.advance(going)
        waiting = []
        for episode, step in zip(going, steps, strict=True):
            answered = episode._replace(steps=(*episode.steps, step))
            if step.done or len(episode.actions) == environment.max_turns:
                ended.append(answered)
            else:
                waiting.append(answered)
        actions = actor(waiting) if waiting else []
        going = []
        for episode, sample_actions in zip(waiting, actions, strict=True):
            going += _branches(episode, sample_actions)
    return ended


def _branches(episode: Episode, actions: Sequence[str]) -> list[Episode]:
    """Split an episode into one for each distinct action that its samples took."""
    samples_by_action = defaultdict(list)
    for sample, action in zip(episode.samples, actions, strict=True):
        samples_by_action[action].append(sample)
    return [
        episode._replace(samples=tuple(samples), actions=(*episode.actions, action))
        for action, samples in samples_by_action.items()
    ]
