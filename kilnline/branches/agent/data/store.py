"""The stored cases, episodes or rows, and what a stage needs to play more of them."""

import json
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from kilnline.branches.agent.audit.cases import Case
from kilnline.branches.agent.data.settings import AUDIT, FIXED, PROMPTS, DataSettings
from kilnline.branches.agent.environment import Episode, Prompt, Step
from kilnline.branches.agent.prompts.rows import Row
from kilnline.core.errors import RESTORE, KilnlineError
from kilnline.core.formats import MANIFEST_FILE, Format
from kilnline.core.text_files import read_lines

T = TypeVar("T")

CASES = Format("kilnline-cases", 1)
EPISODES = Format("kilnline-episodes", 1)
PROMPT_ROWS = Format("kilnline-prompts", 1)
ROW_SPLITS = ("train", "validation", "held_out")
TASK = Format("kilnline-agent-task", 2)
_TASK_V1_FIELDS = ("source", "questions")
_STEP_FIELDS = ("text", "legal", "reward", "done")  # those that are stored
TASK_FILE = "task.json"


class Task(NamedTuple):
    """Where episodes come from. The tokenize stage hands a copy on to the train stage."""

    source: str
    questions: Sequence[Sequence[str]] = ()  # [question, answer] pairs for the prompts
    task: str = AUDIT
    level: str = FIXED
    system: str | None = None
    prompt: str | None = None
    action_field: str = "message"
    max_turns: int = 1
    # What random play showed:
    repeatable: bool = True
    reward_scale: float = 1.0  # the returns' standard deviation
    lowest_return: float = 0.0


def write_task(folder: Path, task: Task) -> None:
    TASK.write(folder / TASK_FILE, task._asdict())


def read_task(folder: Path) -> Task:
    stored = TASK.read(folder / TASK_FILE)
    fields = _TASK_V1_FIELDS if stored["format_version"] == 1 else Task._fields
    return Task(**{name: stored[name] for name in fields})


def unplayed_task(source: str, settings: DataSettings) -> Task:
    """Return the task that params describe, without questions or what random play shows."""
    return Task(
        source,
        task=settings.task,
        level=settings.level,
        system=settings.system,
        prompt=settings.prompt,
        action_field=settings.action_field,
        max_turns=settings.max_turns,
    )


def read_examples(folder: Path, split: str) -> list[Any]:
    """Read a split's cases, episodes or rows, whichever the data set holds."""
    task = read_task(folder).task
    if task == AUDIT:
        return read_cases(folder, split)
    if task == PROMPTS:
        return read_rows(folder, split)
    return read_episodes(folder, split)


def write_cases(folder: Path, split: str, cases: Iterable[Case]) -> None:
    _write(folder, split, (case._asdict() for case in cases))


def read_cases(folder: Path, split: str) -> list[Case]:
    """`split` is "train" or "held_out"."""
    return _read(folder, split, CASES, Case)


def write_episodes(folder: Path, split: str, episodes: Iterable[Episode]) -> None:
    def fields(episode: Episode) -> dict[str, Any]:
        steps = [{name: getattr(step, name) for name in _STEP_FIELDS} for step in episode.steps]
        return {"seed": episode.seed, "steps": steps, "actions": episode.actions}

    _write(folder, split, map(fields, episodes))


def read_episodes(folder: Path, split: str) -> list[Episode]:
    """Read the episodes that random play stored."""

    def episode(seed: int, steps: list[dict[str, Any]], actions: list[str]) -> Episode:
        read = tuple(Step(**step)._replace(legal=tuple(step["legal"])) for step in steps)
        return Episode(0, seed, (0,), read, tuple(actions))

    return _read(folder, split, EPISODES, episode)


def write_rows(folder: Path, split: str, rows: Iterable[Row]) -> None:
    _write(folder, split, (row._asdict() for row in rows))


def read_rows(folder: Path, split: str) -> list[Row]:
    def row(place: str, prompt: list[Any], fields: dict[str, Any]) -> Row:
        system, turns, _ = prompt
        return Row(place, Prompt(system, tuple(turns)), fields)

    return _read(folder, split, PROMPT_ROWS, row)


def prompt_params(folder: Path) -> dict[str, Any]:
    """Return the `data` params with which these rows were stored."""
    return PROMPT_ROWS.read(folder / MANIFEST_FILE)["params"]


def copy_rows(dataset: Path, folder: Path) -> None:
    for name in (MANIFEST_FILE, *(f"{split}.jsonl" for split in ROW_SPLITS)):
        shutil.copyfile(dataset / name, folder / name)


def _write(folder: Path, split: str, rows: Iterable[dict[str, Any]]) -> None:
    with (folder / f"{split}.jsonl").open("wb") as lines:
        lines.writelines(json.dumps(row).encode() + b"\n" for row in rows)


def _read(folder: Path, split: str, kind: Format, build: Callable[..., T]) -> list[T]:
    expected = sum(kind.read(folder / MANIFEST_FILE)["counts"][split].values())
    path = folder / f"{split}.jsonl"
    try:
        rows = [build(**json.loads(line)) for _, line in read_lines(path)]
    except (ValueError, TypeError, KeyError):
        rows = []
    if len(rows) != expected:
        raise KilnlineError(f"{path} is damaged. {RESTORE}")
    return rows
