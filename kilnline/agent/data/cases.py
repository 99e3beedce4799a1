"""A case: what a policy may know when it acts."""

from typing import Any, NamedTuple

from kilnline.agent.data.actions import DECISIONS, NO_CITATION, Action

# Three ranges of seeds. The builtin environment keeps the first one's accounts to itself.
HELD_OUT_SEEDS = range(10**6)
VALIDATION_SEEDS = range(10**6, 2 * 10**6)
TRAINING_SEEDS = range(2 * 10**6, 2**31)


class Case(NamedTuple):
    seed: int
    tier: str
    observation: dict[str, Any]  # transactions, account_metadata and retrieved_regs

    @property
    def target_id(self) -> str:
        return self.observation["account_metadata"]["target_id"]

    def citations(self) -> tuple[str, ...]:
        """A regulation is cited by what stands before its first colon."""
        names = {text.partition(":")[0].strip() for text in self.observation["retrieved_regs"]}
        return tuple(sorted(names | {NO_CITATION}))

    def legal_actions(self) -> list[Action]:
        return actions_on(self.target_id, self.citations())


def actions_on(target_id: str, citations: tuple[str, ...]) -> list[Action]:
    """Every decision with every citation, so the list says nothing about the answer."""
    return [Action(target_id, decision, cited) for decision in DECISIONS for cited in citations]
