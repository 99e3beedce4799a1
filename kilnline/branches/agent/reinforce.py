"""REINFORCE (Williams, 1992) with a leave-one-out baseline (Kool et al., 2019)."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from kilnline.branches.agent.cost import row_cost, scored_tokens
from kilnline.branches.agent.environment import (
    TRAINING_SEEDS,
    VALIDATION_SEEDS,
    Environment,
    Episode,
    Prompt,
    act_at_random,
    play,
)
from kilnline.branches.agent.policy import Policy, Scored, inverse_cdf
from kilnline.branches.agent.settings import ReinforceSettings
from kilnline.core.progress import say
from kilnline.engine.cost import Cost
from kilnline.engine.objective import Batch, Loss, Objective
from kilnline.lm.objective import model_cost

NOTHING_TO_LEARN = (
    "All the episodes of each case got the same return, so there is nothing to learn from. Check "
    "that the reward depends on the action, or reward partial progress."
)
_ANY_PROMPT = Prompt(None, ("?",), ("?",))
_MEASURED_EPISODES = 32
_ALIKE_ROWS = 16  # on a CPU, padding costs more than another pass does


def leave_one_out(returns: torch.Tensor) -> torch.Tensor:
    """Subtract from each sample's return the mean of its case's others, which adds no bias."""
    others = (returns.sum(-1, keepdim=True) - returns) / (returns.shape[-1] - 1)
    return returns - others


class _Draw(NamedTuple):
    """One sampled action: where it lies in its forward pass, and whose it is."""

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


class Sampler:
    """An actor that keeps each forward pass, so that what drew an action is what is trained.

    A pass scores only the tokens of an action, never those that the environment wrote.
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
            uniforms = [self.uniforms(episodes[at]) for at in free]
            scored, written = self.policy.write([prompts[at] for at in free], uniforms)
            forward_pass = _Pass(scored, [])
            self.passes.append(forward_pass)
            for place, (at, texts) in enumerate(zip(free, written, strict=True)):
                actions[at] = texts
                self._record(forward_pass, place, range(len(texts)), episodes[at])
        return actions

    def _choose(self, episode: Episode, prompt: Prompt) -> list[str]:
        """Draw a legal action for each of the episode's samples."""
        forward_pass, place, log_probs = self._weighed[prompt]
        [paths] = inverse_cdf(log_probs[None], self.uniforms(episode)[None, :, 0]).tolist()
        self._record(forward_pass, place, paths, episode)
        return [prompt.legal[path] for path in paths]

    def uniforms(self, episode: Episode) -> np.ndarray:
        """Return this turn's only randomness, as (the episode's samples, max_action_tokens)."""
        rng = np.random.default_rng([*self.keys[episode.row], 1 + len(episode.actions)])
        return rng.random((self.samples, self.policy.max_action_tokens))[list(episode.samples)]

    def sums(self, reference: Policy | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """Sum each episode's log-probability and format loss over its turns, as (rows, samples).

        With `reference`, the same actions are scored by that policy instead.
        """
        total = torch.zeros(len(self.keys) * self.samples, 2, device=self.policy.model.device)
        for (prompts, trees, is_constrained, scores), draws in self.passes:
            if reference is not None:
                scores = reference.score(prompts, trees, is_constrained=is_constrained)
            places, paths, owners = torch.tensor(draws, device=total.device).T
            terms = torch.stack([scores.log_probs[places, paths], scores.format_loss[places]], 1)
            total = total.index_add(0, owners, terms)
        log_probs, format_loss = total.T.reshape(2, -1, self.samples)
        return log_probs, format_loss

    def free_surprise(self) -> torch.Tensor:
        """Sum minus the log-probabilities of freely written actions only, as (rows, samples)."""
        total = torch.zeros(len(self.keys) * self.samples, device=self.policy.model.device)
        for scored, draws in self.passes:
            if not scored.is_constrained:
                places, paths, owners = torch.tensor(draws, device=total.device).T
                log_probs = scored.scores.log_probs.detach()
                total = total.index_add(0, owners, -log_probs[places, paths])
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

    def _record(
        self, forward_pass: _Pass, place: int, paths: Sequence[int], episode: Episode
    ) -> None:
        for path, sample in zip(paths, episode.samples, strict=True):
            forward_pass.draws.append(_Draw(place, path, episode.row * self.samples + sample))


class Reinforce(Objective):
    compiles = False
    ignores_length = False  # the entropy bonus falls over the run
    rows_per_epoch = len(TRAINING_SEEDS)

    def __init__(
        self,
        policy: Policy,
        environment: Environment,
        settings: ReinforceSettings,
    ) -> None:
        """`settings.free_entropy` is taken as it is, so the caller resolves its `auto`."""
        super().__init__()
        self.policy = policy
        self.environment = environment
        self.settings = settings
        self.reference = None
        if settings.kl:  # it shares the weights that LoRA leaves as they are
            frozen = {
                id(weight): weight for weight in policy.parameters() if not weight.requires_grad
            }
            self.reference = copy.deepcopy(policy, frozen).requires_grad_(False)
        # Random play shows how large a row is.
        examples = play(environment, act_at_random, VALIDATION_SEEDS[:_MEASURED_EPISODES])
        prompts = [prompt for episode in examples for prompt in episode.prompts(environment.system)]
        prompts = prompts or [_ANY_PROMPT]
        self._prompt_tokens = round(np.mean([*map(len, policy.encoder.prompts(prompts))]))
        self._nodes = scored_tokens(replace(settings, constrained=False))
        if all(map(policy.chooses, prompts)):
            self._nodes = max(len(tree.sees) for tree in policy.legal_trees(prompts)[1])
        self._turns = max(len(prompts) / len(examples), 1)
        self.tokens_per_row = round(self._prompt_tokens * self._turns)
        self._has_only_tied = False  # since the first step

    @property
    def model(self) -> Any:
        return self.policy.model

    def batch(self, step: int, rows: range) -> Batch:
        """Name the rows only. `forward` draws their episodes with the pass that it then trains."""
        return {"step": torch.tensor(step), "rows": torch.tensor(rows)}

    def forward(self, batch: Batch) -> Loss:
        settings = self.settings
        step = int(batch["step"])
        rows = batch["rows"].tolist()
        keys = [(settings.seed, step, row) for row in rows]
        sampler = Sampler(self.policy, self.environment.system, keys, settings.samples)
        totals, validity = self._play(sampler)
        is_tied = np.ptp(totals, axis=1) == 0
        is_first_batch = step == 0 and rows[0] == 0
        self._has_only_tied = is_tied.all() and (self._has_only_tied or is_first_batch)

        log_probs, format_loss = sampler.sums()
        rewards = log_probs.new_tensor(totals)
        is_valid = log_probs.new_tensor(validity)
        surprise = -log_probs.detach()
        logged = {
            "reward": rewards.mean(),
            "valid_actions": is_valid.mean(),
            "entropy": surprise.mean(),
            "tied_cases": rewards.new_tensor(is_tied).mean(),
        }

        # As part of the return, the entropy bonus and the KL get an unbiased gradient.
        remaining = 1 - step / settings.steps
        free_surprise = sampler.free_surprise()
        bonus = settings.entropy * remaining * (surprise - free_surprise)
        if settings.free_entropy:
            bonus += settings.free_entropy * remaining * free_surprise
        returns = rewards / self.environment.reward_scale + bonus
        if self.reference is not None:
            with torch.no_grad():
                log_ratio = log_probs - sampler.sums(self.reference)[0]
            returns -= settings.kl * log_ratio
            logged["kl"] = log_ratio.mean()
        logged["format_loss"] = format_loss.mean()
        penalty = (settings.format_weight * format_loss - leave_one_out(returns) * log_probs).sum()
        if not sampler.passes:  # every episode was done at its reset
            penalty = 0 * self.policy.weigh([_ANY_PROMPT]).scores.format_loss.sum()
        # The surrogate's value means nothing, so the loss that is logged is minus the reward.
        return Loss(-rewards.sum(), rewards.new_tensor(rewards.numel()), penalty, logged)

    def _play(self, sampler: Sampler) -> tuple[np.ndarray, np.ndarray]:
        """Return the (rows, samples) returns of fresh episodes, and whether each stayed legal."""
        draws = [np.random.default_rng(key).integers(self.rows_per_epoch) for key in sampler.keys]
        seeds = [TRAINING_SEEDS[draw] for draw in draws]
        totals = np.zeros((len(seeds), sampler.samples), np.float32)
        validity = np.zeros_like(totals)
        for episode in play(self.environment, sampler, seeds, sampler.samples):
            totals[episode.row, episode.samples] = episode.total
            validity[episode.row, episode.samples] = episode.steps[-1].is_valid
        return totals, validity

    def validate(self) -> dict[str, float]:
        if self._has_only_tied:
            say(f"warning: {NOTHING_TO_LEARN}")
        size = max(1, self.settings.batch_size // self.settings.accumulation)
        actor = self.policy.decider(self.environment.system, size)
        episodes = play(self.environment, actor, VALIDATION_SEEDS[: self.settings.validation_cases])
        reward = round(float(np.mean([episode.total for episode in episodes])), 6)
        return {"loss": -reward, "reward": reward}

    def cost(self, size: int) -> Cost:
        settings = self.settings
        nodes = self._nodes
        recomputes = settings.activation_checkpointing
        block = self._prompt_tokens + nodes
        cost = model_cost(self.model, super().cost(size), block, size, recomputes, nodes)
        return row_cost(cost, settings, self._turns, self.environment.is_repeatable)

    def hidden_matrices(self) -> list[nn.Parameter]:
        head = self.model.get_output_embeddings()
        return [weight for weight in super().hidden_matrices() if weight is not head.weight]
