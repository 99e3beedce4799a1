"""What the reports of all tasks share."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from kilnline.branches.agent.reinforce import NOTHING_TO_LEARN
from kilnline.engine.history import TRAINING, TRAINING_FILE
from kilnline.scoring.evaluation import Chart

AFTER, BEFORE = "after REINFORCE", "before REINFORCE"


def reward_curves(model: Path, levels: Mapping[str, float]) -> list[Chart]:
    """`levels` are baselines' held-out rewards."""
    training = TRAINING.read(model / TRAINING_FILE)

    def curve(title: str, entries: list[dict[str, float]], name: str) -> Chart:
        series = {name: [entry["reward"] for entry in entries]}
        series |= {f"{one}, held out": [level] * len(entries) for one, level in levels.items()}
        return Chart(title, "step", "mean reward", [entry["step"] for entry in entries], series)

    return [
        curve("Reward while training", training["train"], "sampled actions"),
        curve("Reward on validation cases", training["validation"], "likeliest actions"),
    ]


def tie_warning(model: Path) -> str:
    """For the start of a verdict. Usually empty."""
    entries = TRAINING.read(model / TRAINING_FILE)["train"]
    return f"{NOTHING_TO_LEARN} " * all(entry.get("tied_cases") == 1 for entry in entries)


def shown_cases(rewards: np.ndarray, count: int) -> list[tuple[int, str]]:
    """The first cases, and then the worst, so that failures are on show too. Each has a note."""
    first = min((count + 1) // 2, len(rewards))
    worst = first + np.argsort(rewards[first:], kind="stable")[: count - first]
    return [(at, "") for at in range(first)] + [(int(at), ", among the worst") for at in worst]
