"""Held-out cases and episodes beside what the policy, or the model it began as, trained on."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from kilnline.branches.agent.audit.cases import Case
from kilnline.branches.agent.audit.prompts import describe
from kilnline.branches.agent.data.store import read_examples
from kilnline.branches.agent.environment import Episode
from kilnline.branches.agent.prompts.rows import Row
from kilnline.core.errors import KilnlineError
from kilnline.scoring.lineage import Lineage, Record
from kilnline.scoring.seen_text import Document, record_text, seen_whole

Example = TypeVar("Example", Case, Episode, Row)


class Overlap:
    """An example is known by its opening: the first text that the policy is shown."""

    def __init__(self, dataset: Path, lineage: Lineage) -> None:
        self._lineage = lineage
        self._trained = set(_training_openings(dataset))

    def unseen(self, examples: Sequence[Example]) -> list[Example]:
        """Drop the examples that an earlier run trained on.

        An opening that this run trains on as well is the environment's own, and stays.
        """
        openings = [_opening(example) for example in examples]
        is_seen = seen_whole(openings, self._lineage.records)
        kept = [
            example
            for example, opening, seen in zip(examples, openings, is_seen, strict=True)
            if not seen or opening in self._trained
        ]
        if not kept:
            raise KilnlineError(
                f"agent.model.chat_model was trained on all {len(examples):,} held-out cases, so "
                "none is left to score on. Raise agent.data.held_out_cases, or train that model "
                "on the cases of training seeds only."
            )
        return kept

    def repeats(self, examples: Sequence[Example]) -> int:
        """Count the examples that begin as one of this run's stored training examples does."""
        return sum(_opening(example) in self._trained for example in examples)


def record_openings(dataset: Path) -> Record:
    """Record the stored training examples, which stand for those that REINFORCE draws."""
    return record_text((Document(text, "") for text in _training_openings(dataset)), size=0)


def _training_openings(dataset: Path) -> list[str]:
    return [_opening(example) for example in read_examples(dataset, "train")]


def _opening(example: Case | Episode | Row) -> str:
    if isinstance(example, Row):
        return example.text
    return describe(example) if isinstance(example, Case) else example.steps[0].text
