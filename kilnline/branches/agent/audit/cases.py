"""A case, which is what a policy may know, and the actions that it can take on one."""

import json
from typing import Any, NamedTuple

from kilnline.core.errors import KilnlineError

FLAG = "FLAG"
APPROVE = "APPROVE"
REQUEST_INFO = "REQUEST_INFO"
DECISIONS = (FLAG, APPROVE, REQUEST_INFO)
NO_CITATION = "NONE"


class InvalidAction(KilnlineError):
    """Says what is wrong with an action."""


class Action(NamedTuple):
    # The id comes first, so that all of a case's actions begin with the same tokens.
    target_id: str
    action_type: str
    regulation_citation: str

    def text(self) -> str:
        return json.dumps(self._asdict())


def read_action(fields: Any) -> Action:
    if not isinstance(fields, dict) or set(fields) != set(Action._fields):
        raise InvalidAction(f"an action is an object with exactly {', '.join(Action._fields)}")
    if not all(isinstance(value, str) for value in fields.values()):
        raise InvalidAction("each field of an action is a string")
    if fields["action_type"] not in DECISIONS:
        raise InvalidAction(f"action_type is one of {', '.join(DECISIONS)}")
    return Action(**fields)


def parse_action(text: str, target_id: str) -> Action | None:
    """Parse a policy's text as an action on this account, or return None. Nothing is repaired."""
    try:
        pairs = json.loads(text, object_pairs_hook=tuple)  # so that a repeated key shows
        is_object = isinstance(pairs, tuple) and len(pairs) == len(Action._fields)
        action = read_action(dict(pairs) if is_object else None)
    except (ValueError, RecursionError, InvalidAction):
        return None
    return action if action.target_id == target_id else None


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
        """Pair every decision with every citation, so that the list does not hint at the answer."""
        citations = self.citations()
        return [
            Action(self.target_id, decision, cited) for decision in DECISIONS for cited in citations
        ]

    def legal_texts(self) -> tuple[str, ...]:
        return tuple(action.text() for action in self.legal_actions())
