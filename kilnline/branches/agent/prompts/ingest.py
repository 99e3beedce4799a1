"""From a file or a Hub data set to rows for training, for validation and for the scores."""

from dataclasses import asdict
from pathlib import Path

from kilnline.branches.agent.data.settings import PROMPTS, DataSettings
from kilnline.branches.agent.data.store import PROMPT_ROWS, Task, write_rows, write_task
from kilnline.branches.agent.prompts.reward import Reward
from kilnline.branches.agent.prompts.rows import COLUMN, Row, parse_row
from kilnline.branches.agent.sources.tables import open_rows
from kilnline.core.errors import KilnlineError
from kilnline.core.formats import write_manifest

_HELD_OUT_ONE_IN = 5
_VALIDATION_ONE_IN = 10
_TRIAL_REPLY = "I do not know."


def store_prompts(source: str, settings: DataSettings, folder: Path) -> str:
    """Store the rows in `folder`, and return what to tell the user."""
    assert settings.reward
    origin, records = open_rows(source, settings, [COLUMN])
    rows = [parse_row(place, record, settings.system) for place, record in records]
    splits = split_rows(rows, settings.held_out_cases)
    if not splits["validation"]:
        raise KilnlineError(
            f"agent.source: {origin} has too few different prompts to hold some out. Give it at "
            "least 3, and hundreds for a score that means something."
        )

    # A row that lacks a field shows now, and not when training or scoring comes to it.
    reward = Reward(settings.reward)
    first_of_each_shape = {_given_fields(row): row for row in reversed(rows)}
    for row in first_of_each_shape.values():
        reward(_TRIAL_REPLY, row)

    for split, own in splits.items():
        write_rows(folder, split, own)
    write_task(folder, Task(source, task=PROMPTS))
    write_manifest(
        folder,
        PROMPT_ROWS,
        source=source,
        description=f"Prompts from {origin}, rewarded by {settings.reward}.",
        params=asdict(settings) | {"task": PROMPTS},  # whatever params.yaml says
        counts={split: {"rows": len(own)} for split, own in splits.items()},
    )
    train, validation, held_out = map(len, splits.values())
    return f"{train:,} training rows, {validation:,} for validation and {held_out:,} held out"


def split_rows(rows: list[Row], most_held_out: int) -> dict[str, list[Row]]:
    """Split by the hash of the prompt, so that neither repeats nor the order of rows matter.

    Held-out prompts are those with the lowest hashes, so most stay held out when rows are added.
    """
    by_prompt: dict[bytes, list[Row]] = {}
    for row in rows:
        by_prompt.setdefault(row.prompt_hash, []).append(row)
    groups = [by_prompt[key] for key in sorted(by_prompt)]
    held_out = min(max(1, len(groups) // _HELD_OUT_ONE_IN), most_held_out)
    validation = min(max(1, len(groups) // _VALIDATION_ONE_IN), most_held_out)
    if held_out + validation >= len(groups):
        validation = 0
    splits = {
        "train": groups[held_out + validation :],
        "validation": groups[held_out : held_out + validation],
        "held_out": groups[:held_out],
    }
    return {split: [row for group in own for row in group] for split, own in splits.items()}


def _given_fields(row: Row) -> frozenset[tuple[str, type]]:
    """Return the row's shape: the name and the type of each field that is not empty."""
    return frozenset((key, type(value)) for key, value in row.fields.items() if value != "")
