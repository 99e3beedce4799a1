"""Rows of prompts as an environment: an episode is one reply to one row."""

from collections.abc import Callable, Sequence, Sized
from pathlib import Path

from kilnline.branches.agent.data.store import prompt_params, read_rows
from kilnline.branches.agent.environment import (
    TRAINING_SEEDS,
    VALIDATION_SEEDS,
    Environment,
    Episode,
    Prompt,
    Step,
)
from kilnline.branches.agent.prompts.reward import Reward
from kilnline.branches.agent.prompts.rows import Row
from kilnline.core.errors import KilnlineError

_ENCODED_AT_ONCE = 1024


class PromptEnvironment(Environment):
    """A seed stands for a training or a validation row. No seed leads to a held-out one."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._reward = Reward(prompt_params(folder)["reward"])
        training = read_rows(folder, "train")
        validation = read_rows(folder, "validation")
        self._rows = dict(zip(TRAINING_SEEDS, training, strict=False))
        self._rows |= zip(VALIDATION_SEEDS, validation, strict=False)
        self.training_cases = len(training)
        self.validation_seeds = VALIDATION_SEEDS[: len(validation)]

    def advance(self, episodes: Sequence[Episode]) -> list[Step]:
        return [self._step(self._rows[episode.seed], episode.actions) for episode in episodes]

    def _step(self, row: Row, actions: Sequence[str]) -> Step:
        if actions:
            return Step("", (), self._reward(actions[0], row), True)
        *earlier, question = row.prompt.turns
        return Step(question, (), None, False, context=row.prompt._replace(turns=tuple(earlier)))

    def require_room(
        self, encode: Callable[[Sequence[Prompt]], Sequence[Sized]], room: float
    ) -> None:
        """Refuse a prompt of more than `room` tokens before training, also a held-out one."""
        rows = [*self._rows.values(), *read_rows(self._folder, "held_out")]
        for start in range(0, len(rows), _ENCODED_AT_ONCE):
            batch = rows[start : start + _ENCODED_AT_ONCE]
            for row, tokens in zip(batch, encode([row.prompt for row in batch]), strict=True):
                if len(tokens) > room:
                    raise KilnlineError(
                        f"{row.place}: the prompt has {len(tokens):,} tokens, and the model has "
                        f"room for {room:,} beside agent.train.max_action_tokens. Shorten or "
                        "remove the row, or lower that setting."
                    )
