"""How large a row of REINFORCE is, for its memory estimate."""

from dataclasses import replace

from kilnline.branches.agent.settings import ReinforceSettings
from kilnline.engine.cost import Cost

PROMPT_TOKENS = {"small": 160, "chat": 640}  # the most for a builtin case, before it is tokenized


def scored_tokens(settings: ReinforceSettings) -> int:
    """Estimate the nodes in a prompt's tree of actions. Legal actions share most of theirs."""
    return settings.max_action_tokens * (2 if settings.constrained else settings.samples)


def row_cost(one_pass: Cost, settings: ReinforceSettings, turns: float, shared: bool) -> Cost:
    """Scale the cost of one forward pass to a row of episodes, whose every pass is kept.

    The memory is for samples that all part after the first turn, or before it unless that turn is
    `shared`. The work is for samples that act alike.
    """
    shared_turns = 1 if shared else 0
    passes = settings.samples * (turns - shared_turns) + shared_turns
    return replace(
        one_pass,
        row_flops=turns * one_pass.row_flops,
        row_bytes=passes * one_pass.row_bytes,
        chunked_row_bytes=passes * one_pass.chunked_row_bytes,
    )
