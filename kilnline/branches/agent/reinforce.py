"""REINFORCE (Williams, 1992) with a leave-one-out baseline (Kool et al., 2019)."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from kilnline.branches.agent.cost import row_cost, scored_tokens
from kilnline.branches.agent.environment import (
    TRAINING_SEEDS,
    Environment,
    Prompt,
    act_at_random,
    play,
)
from kilnline.branches.agent.policy import Policy
from kilnline.branches.agent.sampler import Sampler
from kilnline.branches.agent.settings import ReinforceSettings
from kilnline.core.progress import say
from kilnline.engine.cost import Cost
from kilnline.engine.objective import Batch, Loss, Objective, shuffled_rows
from kilnline.lm.objective import model_cost

NOTHING_TO_LEARN = (
    "All the episodes of each case got the same return, so there is nothing to learn from. Check "
    "that the reward depends on the action, or reward partial progress."
)
_ANY_PROMPT = Prompt(None, ("?",), ("?",))
_MEASURED_EPISODES = 32
_FEWEST_VALIDATED = 32  # at once. Without samples or gradients, they take little memory.


def leave_one_out(returns: torch.Tensor) -> torch.Tensor:
    """Subtract from each sample's return the mean of its case's others, which adds no bias."""
    others = (returns.sum(-1, keepdim=True) - returns) / (returns.shape[-1] - 1)
    return returns - others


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
        seeds = environment.validation_seeds[:_MEASURED_EPISODES]
        examples = play(environment, act_at_random, seeds)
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

        chosen, format_loss = sampler.chosen()
        rewards = chosen.new_tensor(totals)
        is_valid = chosen.new_tensor(validity)
        surprise = -chosen.detach()
        free_surprise = chosen.new_tensor(sampler.free_surprise())
        logged = {
            "reward": rewards.mean(),
            "valid_actions": is_valid.mean(),
            "entropy": (surprise + free_surprise).mean(),
            "tied_cases": rewards.new_tensor(is_tied).mean(),
        }

        # As part of the return, the entropy bonus and the KL get an unbiased gradient.
        remaining = 1 - step / settings.steps
        bonus = settings.entropy * remaining * surprise
        if settings.free_entropy:
            bonus += settings.free_entropy * remaining * free_surprise
        returns = rewards / self.environment.reward_scale + bonus

        # Where a row's returns are all equal, no sample has an advantage, and no pass is needed.
        has_advantage = (returns != returns[:, :1]).any(1).cpu().numpy()
        is_wanted = has_advantage | (self.reference is not None)
        log_probs = chosen + sampler.written(self.policy, is_wanted)
        if self.reference is not None:
            with torch.no_grad():
                at_start = sampler.chosen(self.reference)[0]
                at_start += sampler.written(self.reference, is_wanted)
                log_ratio = log_probs - at_start
            returns -= settings.kl * log_ratio
            logged["kl"] = log_ratio.mean()
        logged["format_loss"] = format_loss.mean()
        penalty = (settings.format_weight * format_loss - leave_one_out(returns) * log_probs).sum()
        if not penalty.requires_grad:  # the loop and the other processes still expect a gradient
            penalty = 0 * self.policy.weigh([_ANY_PROMPT]).scores.format_loss.sum()
        # The surrogate's value means nothing, so the loss that is logged is minus the reward.
        return Loss(-rewards.sum(), rewards.new_tensor(rewards.numel()), penalty, logged)

    def _play(self, sampler: Sampler) -> tuple[np.ndarray, np.ndarray]:
        """Return the (rows, samples) returns of fresh episodes, and whether each stayed legal."""
        seeds = [TRAINING_SEEDS[self._case(*key)] for key in sampler.keys]
        totals = np.zeros((len(seeds), sampler.samples), np.float32)
        validity = np.zeros_like(totals)
        for episode in play(self.environment, sampler, seeds, sampler.samples):
            totals[episode.row, episode.samples] = episode.total
            validity[episode.row, episode.samples] = episode.steps[-1].is_valid
        return totals, validity

    def _case(self, seed: int, step: int, row: int) -> int:
        """Return which training case a row plays. A finite set is gone through in epochs."""
        count = self.environment.training_cases
        if count is None:
            return int(np.random.default_rng((seed, step, row)).integers(len(TRAINING_SEEDS)))
        [case] = shuffled_rows(seed, step, range(row, row + 1), self.settings.batch_size, count)
        return int(case)

    def validate(self) -> dict[str, float]:
        if self._has_only_tied:
            say(f"warning: {NOTHING_TO_LEARN}")
        size = max(_FEWEST_VALIDATED, self.settings.batch_size // self.settings.accumulation)
        actor = self.policy.decider(self.environment.system, size)
        seeds = self.environment.validation_seeds[: self.settings.validation_cases]
        episodes = play(self.environment, actor, seeds)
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
