"""How the text that a policy writes becomes the action that an environment is sent."""

import json
from dataclasses import dataclass
from random import Random
from typing import Any

MAX_LEGAL_ACTIONS = 256


@dataclass(frozen=True)
class ActionForm:
    """An action with one field, which takes any text. openenv/schema.py reads other forms."""

    field: str

    def names(self) -> list[str]:
        """Return the fields that a policy fills."""
        return [self.field]

    def choices(self) -> list[Any]:
        """Return all the values that a policy can write, or none if they are too many to list."""
        return []

    def instruction(self) -> str:
        """Return what a policy that writes freely must be told about the form, if anything."""
        return ""

    def of_listed(self, value: Any) -> dict[str, Any]:
        """Return the action for one of the choices, or for an entry of `legal_actions`."""
        return {self.field: value}

    def of_written(self, text: str) -> dict[str, Any] | None:
        """Return the action for freely written text, or None if it does not fit the form."""
        return {self.field: text}

    def draw(self, rng: Random, words: list[str]) -> str:
        """Write an action at random, with any text in it taken from `words`."""
        return rng.choice(words)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
