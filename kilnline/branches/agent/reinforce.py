"""REINFORCE (Williams, 1992) with a leave-one-out baseline (Kool et al., 2019)."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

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
    """Each sample's return less the mean of its case's other samples, which leaves no bias."""
    others = (returns.sum(-1, keepdim=True) - returns) / (returns.shape[-1] - 1)
    return returns - others


class Sampler:
    """An actor that keeps each forward pass, so that what drew an action is what is trained.

    A pass scores only the tokens of an action, never those that the environment wrote.
    """

    def __init__(
        self, policy: Policy, system: str | None, keys: Sequence[Sequence[int]], samples: int
    ) -> None:
        """A row's (seed, step, row) fixes its random numbers, however the batch is split."""
        self.policy, self.system, self.keys, self.samples = policy, system, keys, samples
        # Each pass, with its draws as (prompt, path, row * samples + sample).
        self.passes: list[tuple[Scored, list[tuple[int, int, int]]]] = []
        self._weighed: dict[Prompt, tuple[int, int, torch.Tensor]] = {}  # pass, prompt, log-probs

    def __call__(self, episodes: Sequence[Episode]) -> list[list[str]]:
        prompts = [episode.prompt(self.system) for episode in episodes]
        self._weigh([one for one in dict.fromkeys(prompts) if self.policy.chooses(one)])
        actions: list[list[str]] = [[] for _ in episodes]
        for at, (episode, prompt) in enumerate(zip(episodes, prompts, strict=True)):
            if prompt in self._weighed:
                number, place, log_probs = self._weighed[prompt]
                [paths] = inverse_cdf(log_probs[None], self.uniforms(episode)[None, :, 0]).tolist()
                actions[at] = [prompt.legal[path] for path in paths]
                self._record(number, place, paths, episode)
        if free := [at for at, prompt in enumerate(prompts) if prompt not in self._weighed]:
            uniforms = [self.uniforms(episodes[at]) for at in free]
            scored, written = self.policy.write([prompts[at] for at in free], uniforms)
            self.passes.append((scored, []))
            for place, (at, texts) in enumerate(zip(free, written, strict=True)):
                actions[at] = texts
                self._record(-1, place, range(len(texts)), episodes[at])
        return actions

    def uniforms(self, episode: Episode) -> np.ndarray:
        """(the episode's samples, max_action_tokens): the only randomness of this turn."""
        rng = np.random.default_rng([*self.keys[episode.row], 1 + len(episode.actions)])
        return rng.random((self.samples, self.policy.max_action_tokens))[list(episode.samples)]

    def sums(self, reference: Policy | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """Each episode's log-probability and format loss over its turns: (rows, samples)."""
        total = torch.zeros(len(self.keys) * self.samples, 2, device=self.policy.model.device)
        for (prompts, trees, is_constrained, scores), draws in self.passes:
            if reference is not None:
                scores = reference.score(prompts, trees, is_constrained=is_constrained)
            places, paths, owners = torch.tensor(draws, device=total.device).T
            terms = torch.stack([scores.log_probs[places, paths], scores.format_loss[places]], 1)
            total = total.index_add(0, owners, terms)
        log_probs, format_loss = total.T.reshape(2, -1, self.samples)
        return log_probs, format_loss

    def _weigh(self, prompts: Sequence[Prompt]) -> None:
        new = [prompt for prompt in prompts if prompt not in self._weighed]
        new.sort(key=lambda prompt: sum(map(len, prompt.turns)))
        size = _ALIKE_ROWS if self.policy.model.device.type == "cpu" else len(new) + 1
        for start in range(0, len(new), size):
            scored = self.policy.weigh(some := new[start : start + size], self.keys[0][1])
            log_probs = scored.scores.log_probs.detach().cpu()
            for place, prompt in enumerate(some):
                self._weighed[prompt] = (
                    len(self.passes),
                    place,
                    log_probs[place, : len(prompt.legal)],
                )
            self.passes.append((scored, []))

    def _record(self, number: int, place: int, paths: Sequence[int], episode: Episode) -> None:
        first, pairs = episode.row * self.samples, zip(paths, episode.samples, strict=True)
        self.passes[number][1].extend((place, path, first + sample) for path, sample in pairs)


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
        super().__init__()
        self.policy, self.environment, self.settings = policy, environment, settings
        self.reference = None
        if settings.kl:  # it shares the weights that LoRA leaves as they are
            frozen = {id(one): one for one in policy.parameters() if not one.requires_grad}
            self.reference = copy.deepcopy(policy, frozen).requires_grad_(False)
        # Random play shows how large a row is.
        examples = play(environment, act_at_random, VALIDATION_SEEDS[:_MEASURED_EPISODES])
        prompts = [one for episode in examples for one in episode.prompts(environment.system)]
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
        """Only which episodes to play. `forward` draws them from the very numbers it returns."""
        return {"step": torch.tensor(step), "rows": torch.tensor(rows)}

    def forward(self, batch: Batch) -> Loss:
        settings, step, rows = self.settings, int(batch["step"]), batch["rows"].tolist()
        keys = [(settings.seed, step, row) for row in rows]
        seeds = [
            TRAINING_SEEDS[np.random.default_rng(key).integers(self.rows_per_epoch)] for key in keys
        ]
        sampler = Sampler(self.policy, self.environment.system, keys, settings.samples)
        outcomes = np.zeros((2, len(rows), settings.samples), np.float32)
        for episode in play(self.environment, sampler, seeds, settings.samples):
            outcomes[0, episode.row, episode.samples] = episode.total
            outcomes[1, episode.row, episode.samples] = episode.steps[-1].is_valid
        is_tied = np.ptp(outcomes[0], axis=1) == 0
        self._has_only_tied = is_tied.all() and (self._has_only_tied or (step, rows[0]) == (0, 0))
        log_probs, format_loss = sampler.sums()
        rewards, is_valid = log_probs.new_tensor(outcomes)
        surprise = -log_probs.detach()
        logged = {
            "reward": rewards.mean(),
            "valid_actions": is_valid.mean(),
            "entropy": surprise.mean(),
            "tied_cases": rewards.new_tensor(is_tied).mean(),
        }
        # As part of the return, both terms get an unbiased gradient over whole episodes.
        bonus = settings.entropy * (1 - step / settings.steps) * surprise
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

    def validate(self) -> dict[str, float]:
        if self._has_only_tied:
            say(f"warning: {NOTHING_TO_LEARN}")
        size = max(1, self.settings.batch_size // self.settings.accumulation)
        actor = self.policy.decider(self.environment.system, size)
        episodes = play(self.environment, actor, VALIDATION_SEEDS[: self.settings.validation_cases])
        reward = round(float(np.mean([episode.total for episode in episodes])), 6)
        return {"loss": -reward, "reward": reward}

    def cost(self, size: int) -> Cost:
        settings, nodes = self.settings, self._nodes
        recomputes = settings.activation_checkpointing
        block = self._prompt_tokens + nodes
        cost = model_cost(self.model, super().cost(size), block, size, recomputes, nodes)
        return row_cost(cost, settings, self._turns, self.environment.is_repeatable)

    def hidden_matrices(self) -> list[nn.Parameter]:
        head = self.model.get_output_embeddings()
        return [weight for weight in super().hidden_matrices() if weight is not head.weight]
