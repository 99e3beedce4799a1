"""Drawing the actions of a training step, and finding their log-probabilities afterwards."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from kilnline.branches.agent.chat import Tokens
from kilnline.branches.agent.environment import Episode, Prompt
from kilnline.branches.agent.policy import Policy, Scored, Written, inverse_cdf

_ALIKE_ROWS = 16  # on a CPU, padding costs more than another pass does


class _Draw(NamedTuple):
    """One chosen action: where it lies in its forward pass, and whose it is."""

    prompt: int
    path: int
    owner: int  # row * samples + sample


class _Pass(NamedTuple):
    scored: Scored
    draws: list[_Draw]


class _Weighed(NamedTuple):
    """A prompt whose legal actions have been scored."""

    forward_pass: _Pass
    place: int  # among that pass's prompts
    log_probs: torch.Tensor  # (legal actions,), detached


class _Group(NamedTuple):
    """The texts that an episode's samples wrote in one turn."""

    row: int
    prompt: Tokens
    written: list[Written]
    owners: list[int]


class Sampler:
    """An actor that remembers what it drew, so that exactly that is trained.

    Choosing a listed action takes a forward pass, which is kept. Free text is written without
    gradients, and scored once the rewards show which of it is worth a pass. Only the tokens of an
    action are scored, never those that the environment wrote.
    """

    def __init__(
        self, policy: Policy, system: str | None, keys: Sequence[Sequence[int]], samples: int
    ) -> None:
        """A row's (seed, step, row) fixes its random numbers, however the batch is split."""
        self.policy = policy
        self.system = system
        self.keys = keys
        self.samples = samples
        self.passes: list[_Pass] = []
        self._groups: list[_Group] = []
        self._weighed: dict[Prompt, _Weighed] = {}

    def __call__(self, episodes: Sequence[Episode]) -> list[list[str]]:
        prompts = [episode.prompt(self.system) for episode in episodes]
        self._weigh([prompt for prompt in dict.fromkeys(prompts) if self.policy.chooses(prompt)])
        actions: list[list[str]] = [[] for _ in episodes]
        free = []
        for at, (episode, prompt) in enumerate(zip(episodes, prompts, strict=True)):
            if prompt in self._weighed:
                actions[at] = self._choose(episode, prompt)
            else:
                free.append(at)
        if free:
            tokens = self.policy.tokens([prompts[at] for at in free])
            groups = self.policy.write(tokens, [self.uniforms(episodes[at]) for at in free])
            for at, prompt_tokens, written in zip(free, tokens, groups, strict=True):
                episode = episodes[at]
                actions[at] = [self.policy.encoder.decode(action.tokens) for action in written]
                self._groups.append(
                    _Group(episode.row, prompt_tokens, written, self._owners(episode))
                )
        return actions

    def _choose(self, episode: Episode, prompt: Prompt) -> list[str]:
        """Draw a legal action for each of the episode's samples."""
        forward_pass, place, log_probs = self._weighed[prompt]
        uniforms = self.uniforms(episode)[None, :, 0]
        [paths] = inverse_cdf(log_probs[None].double(), uniforms).tolist()
        for path, owner in zip(paths, self._owners(episode), strict=True):
            forward_pass.draws.append(_Draw(place, path, owner))
        return [prompt.legal[path] for path in paths]

    def uniforms(self, episode: Episode) -> np.ndarray:
        """Return this turn's only randomness, as (the episode's samples, max_action_tokens)."""
        rng = np.random.default_rng([*self.keys[episode.row], 1 + len(episode.actions)])
        return rng.random((self.samples, self.policy.max_action_tokens))[list(episode.samples)]

    def chosen(self, reference: Policy | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """Sum the log-probability and format loss of each episode's choices, as (rows, samples).

        With `reference`, the same actions are scored by that policy instead.
        """
        total = torch.zeros(len(self.keys) * self.samples, 2, device=self.policy.model.device)
        for (prompts, trees, scores), draws in self.passes:
            if reference is not None:
                scores = reference.score(prompts, trees)
            places, paths, owners = torch.tensor(draws, device=total.device).T
            terms = torch.stack([scores.log_probs[places, paths], scores.format_loss[places]], 1)
            total = total.index_add(0, owners, terms)
        log_probs, format_loss = total.T.reshape(2, -1, self.samples)
        return log_probs, format_loss

    def written(self, policy: Policy, is_wanted: np.ndarray) -> torch.Tensor:
        """Sum the log-probability of each episode's free text, as (rows, samples).

        Rows that are not wanted cost nothing, and get 0.
        """
        total = torch.zeros(len(self.keys) * self.samples, device=policy.model.device)
        groups = [group for group in self._groups if is_wanted[group.row]]
        if groups:
            texts = [[action.tokens for action in group.written] for group in groups]
            log_probs = policy.score_written([group.prompt for group in groups], texts)
            owners = [owner for group in groups for owner in group.owners]
            total = total.index_add(0, torch.tensor(owners, device=total.device), log_probs)
        return total.reshape(-1, self.samples)

    def free_surprise(self) -> np.ndarray:
        """Sum minus the log-probabilities with which free text was drawn, as (rows, samples)."""
        total = np.zeros(len(self.keys) * self.samples)
        for group in self._groups:
            total[group.owners] += [action.surprise for action in group.written]
        return total.reshape(-1, self.samples)

    def _weigh(self, prompts: Sequence[Prompt]) -> None:
        """Score the legal actions of the prompts that are new, in batches of like length."""
        new = [prompt for prompt in prompts if prompt not in self._weighed]
        new.sort(key=lambda prompt: sum(map(len, prompt.turns)))
        size = _ALIKE_ROWS if self.policy.model.device.type == "cpu" else max(len(new), 1)
        step = self.keys[0][1]
        for start in range(0, len(new), size):
            batch = new[start : start + size]
            forward_pass = _Pass(self.policy.weigh(batch, step), [])
            self.passes.append(forward_pass)
            log_probs = forward_pass.scored.scores.log_probs.detach().cpu()
            for place, prompt in enumerate(batch):
                of_legal = log_probs[place, : len(prompt.legal)]
                self._weighed[prompt] = _Weighed(forward_pass, place, of_legal)

    def _owners(self, episode: Episode) -> list[int]:
        return [episode.row * self.samples + sample for sample in episode.samples]
