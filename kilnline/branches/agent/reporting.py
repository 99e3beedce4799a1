"""What the reports of all tasks share."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from kilnline.branches.agent.reinforce import NOTHING_TO_LEARN
from kilnline.engine.history import TRAINING, TRAINING_FILE
from kilnline.scoring.evaluation import Chart

AFTER = "after REINFORCE"
BEFORE = "before REINFORCE"


def reward_curves(model: Path, levels: Mapping[str, float]) -> list[Chart]:
    """Chart the reward over training. `levels` are baselines' held-out rewards, drawn flat."""
    training = TRAINING.read(model / TRAINING_FILE)

    def curve(title: str, entries: list[dict[str, float]], name: str) -> Chart:
        series = {name: [entry["reward"] for entry in entries]}
        for baseline, level in levels.items():
            series[f"{baseline}, held out"] = [level] * len(entries)
        return Chart(title, "step", "mean reward", [entry["step"] for entry in entries], series)

    return [
        curve("Reward while training", training["train"], "sampled actions"),
        curve("Reward on validation cases", training["validation"], "likeliest actions"),
    ]


def tie_warning(model: Path) -> str:
    """Return a sentence to start the verdict with if every step's rewards tied, or else nothing."""
    entries = TRAINING.read(model / TRAINING_FILE)["train"]
    always_tied = all(entry.get("tied_cases") == 1 for entry in entries)
    return f"{NOTHING_TO_LEARN} " if always_tied else ""


def shown_cases(rewards: np.ndarray, count: int) -> list[tuple[int, str]]:
    """Pick the first cases and then the worst, so that failures show too. Each has a note."""
    first = min((count + 1) // 2, len(rewards))
    worst = first + np.argsort(rewards[first:], kind="stable")[: count - first]
    return [(at, "") for at in range(first)] + [(int(at), ", among the worst") for at in worst]
